"""Small job functions and objects that the core tests share."""


def same(value=None):
    return value


def boom(value=None):
    raise ValueError(f"boom {value}")


class Flaky:
    """Fails `failures` times, then returns how many calls it took."""

    def __init__(self, failures, error=ConnectionError):
        self.failures, self.error, self.calls = failures, error, 0

    def __call__(self):
        self.calls += 1
        if self.calls <= self.failures:
            raise self.error(self.calls)
        return self.calls


class Payload:
    """Something to hold a weak reference to."""

"""Never run: mypy checks it. Each `type: ignore` marks a call that must be an error."""

from collections.abc import Iterator
from typing import assert_type

from glasspool import Job, Pool, RateLimit

pool = Pool(retries=3)
Pool(retrys=3)  # type: ignore[call-arg]
assert_type(pool.name, str)
assert_type(pool.closed, bool)


@pool.task
def size(text: str) -> int:
    return len(text)


@pool.task(retries=1, rate_limit=RateLimit(1))
def join(first: str, *, second: int) -> str:
    return first * second


assert_type(size("a"), int)
assert_type(size.call("a"), int)
assert_type(size.options(priority=1).submit("a"), Job[int])
assert_type(pool.submit(len, "a"), Job[int])
assert_type(join.try_submit("a", second=1), Job[str])
assert_type(size.imap(["a"]), Iterator[int])
assert_type(size.imap(["a"], with_inputs=True), Iterator[tuple[str, int]])
assert_type(size.imap(["a"], return_exceptions=True), Iterator[int | Exception])
size.push_many(["a"])

size.push(1)  # type: ignore[arg-type]
join.push("a")  # type: ignore[call-arg]
size.push_many([1])  # type: ignore[list-item]
join.imap(["a"])  # type: ignore[misc, arg-type]
size.options(retries="3")  # type: ignore[arg-type]
size.options(max_concurrency=1)  # type: ignore[call-arg]


@pool.task
async def fetch(url: str) -> bytes:
    return b""


@pool.task(rate_limit="500/min")
async def count(url: str) -> int:
    return 0


assert_type(fetch.submit("a"), Job[bytes])
assert_type(count.imap(["a"]), Iterator[int])


async def main() -> None:
    assert_type(await fetch("a"), bytes)
    assert_type(await count.acall("a"), int)
    await count.apush(1)  # type: ignore[arg-type]
    assert_type(await size.acall("a"), int)

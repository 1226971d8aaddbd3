"""What "auto" believes about a service: how its throughput answers to concurrency.

Every service gives throughput in proportion to concurrency up to some knee. Past the knee it
queues, or slows down. A guess is one knee and one of those shapes, and each measurement makes
some guesses likelier than others. So all that was measured, at any limit, bears on every choice,
which matters because a small service with uneven jobs gives few and noisy measurements.
"""

import math
from array import array
from collections.abc import Callable
from operator import mul

#: Limits and knees lie on a ladder with this many rungs to each doubling, from 1 to 2,048.
OCTAVE = 8
RUNGS = 11 * OCTAVE + 1

#: Throughput as a share of the best, at a multiple of the knee.
SHAPES: tuple[Callable[[float], float], ...] = (
    lambda load: min(load, 1),  # It queues.
    lambda load: min(load, load**-0.35),  # It slows down.
    lambda load: min(load, load**-0.9),  # It thrashes.
    lambda load: 2.7 * load / (1 + 0.7 * load + load**2),  # It bends gradually.
)

PRICE = 0.08  # the share of throughput that a doubling must add to be worth it
STAKE = 0.045  # the share that a trial is expected to lose, at most
MEMORY = 35  # rounds
SURPRISE = 4.0  # the standard errors, beyond one a round, that show that the service has changed
FIRST_GUESS = 24  # the concurrency at which throughput is assumed to level off, until measured
DOUBT = 1.4  # how many doublings a guess is likely to be out by
TRIFLE = 0.005  # the share of throughput that is not worth a change of limit

# Each table has an entry for each shape at each distance from the limit to the knee, so the
# entries of all the guesses at one limit are one slice.
_LOADS = [2 ** (distance / OCTAVE) for distance in range(RUNGS - 1, -RUNGS, -1)]
_SHARES = [shape(load) for load in _LOADS for shape in SHAPES]
_SPEEDS = [shape(load) / load for load in _LOADS for shape in SHAPES]
_LOG_SPEEDS = [math.log(speed) for speed in _SPEEDS]
# How unlikely each guess is beforehand. The top of a gradual bend also fits a queue, but puts its
# knee at twice the height, so that shape needs more evidence.
_HANDICAPS = [
    (math.log2(load) / DOUBT) ** 2 / 2 + handicap for load in _LOADS for handicap in (0, 0, 0, 1.5)
]


def _at(table: list[float], rung: int) -> list[float]:
    return table[(RUNGS - 1 - rung) * len(SHAPES) : (2 * RUNGS - 1 - rung) * len(SHAPES)]


def _rung(limit: float) -> int:
    return min(round(math.log2(limit) * OCTAVE), RUNGS - 1)


def _limit(rung: int) -> int:
    return round(math.pow(2, rung / OCTAVE))


class Curve:
    """Fits every guess to the latencies seen, by maximum likelihood, and chooses limits by them."""

    __slots__ = ("_drift", "_expected", "_idle", "_log_speeds", "_odds", "_weight")

    def __init__(self, guess: float) -> None:
        self._expected = float(_rung(max(guess, FIRST_GUESS)))  # the knee, if no measurement says
        # A pool may have thousands of curves, and lists would take four times the room.
        self._odds = array("d")
        self._forget()

    def _forget(self) -> None:
        self._weight = self._drift = 0.0
        # For each guess, weighted sums of the idle latency that it implies, and of its log speed.
        self._idle = self._log_speeds = array("d", [0]) * (RUNGS * len(SHAPES))

    def learn(self, limit: int, latency: float, variance: float) -> None:
        """Take in one round's mean latency. `variance` is that of its relative error."""
        rung, weight, keep = _rung(limit), 1 / variance, 1 - 1 / MEMORY
        speeds, logs = _at(_SPEEDS, rung), _at(_LOG_SPEEDS, rung)
        total = self._weight = self._weight * keep + weight
        seconds = weight * latency
        self._idle = array(
            "d", [a * keep + seconds * b for a, b in zip(self._idle, speeds, strict=True)]
        )
        self._log_speeds = array(
            "d", [a * keep + weight * b for a, b in zip(self._log_speeds, logs, strict=True)]
        )
        handicaps = _at(_HANDICAPS, round(self._expected))
        fits = [
            log_speed - total * math.log(idle) - handicap
            for log_speed, idle, handicap in zip(
                self._log_speeds, self._idle, handicaps, strict=True
            )
        ]
        top = max(fits)
        odds = [math.exp(fit - top) if fit > top - 9 else 0.0 for fit in fits]
        scale = 1 / sum(odds)
        self._odds = array("d", [odd * scale for odd in odds])

        # Errors that keep to one side of even the best guess mean that the service has changed.
        guess = fits.index(top)
        predicted = self._idle[guess] / total / speeds[guess]
        drift = self._drift + math.log(latency / predicted) * math.sqrt(weight)
        self._drift = math.copysign(max(0, abs(drift) - 1), drift)
        if abs(self._drift) > SURPRISE:
            self._expected = max(0, min(rung - math.copysign(OCTAVE / 2, drift), RUNGS - 1))
            self._forget()
            self.learn(limit, latency, variance)

    def _worth(self, rung: int) -> float:
        """Score a limit: its expected throughput, less a price for each doubling.

        The score is a logarithm, so that a doubling is worth as much far below the knee as near it.
        """
        return math.log(sum(map(mul, self._odds, _at(_SHARES, rung)))) - PRICE * rung / OCTAVE

    def _walk(self, rung: int, way: int, near: int, stake: float) -> int:
        """Go on while the worth stays within `stake` of its highest, up to a doubling of `near`."""
        highest = self._worth(rung)
        while 0 <= rung + way < RUNGS and way * (rung + way - near) <= OCTAVE:
            worth = self._worth(rung + way)
            if worth < highest - stake:
                break
            rung, highest = rung + way, max(highest, worth)
        return rung

    def best(self, limit: int) -> int:
        """The limit that is expected to be worth most, from a quarter of `limit` to twice it."""
        here = _rung(limit)
        best = self._walk(here, 1, here, 0)
        if best == here:
            best = self._walk(here, -1, here - OCTAVE, 0)
        if best < here + OCTAVE or best > self._expected:
            self._expected += (best - self._expected) * 0.3
        # A change of limit disturbs the next measurement, so a small gain is not worth one.
        return _limit(best) if self._worth(best) - self._worth(here) > TRIFLE else limit

    def trial(self, best: int, way: int) -> int:
        """The furthest limit above or below `best` that is cheap to try. It is never `best`."""
        start = _rung(best)
        rung = self._walk(start, way, start, STAKE)
        limit = _limit(max(rung, start + 1) if way > 0 else min(rung, start - 1))
        return max(limit, best + 1) if way > 0 else min(limit, best - 1)

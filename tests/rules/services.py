"""Seeded services of many kinds, and how "auto" does on each beside the best fixed size.

Run `python -m tests.rules.services --seeds 200` for a table over thousands of services.
"""

import argparse
import math
import random
from dataclasses import replace
from statistics import mean, quantiles
from typing import NamedTuple

from glasspool.rules.auto import AutoConcurrency
from tests.rules.simulator import Fixed, Paced, Service, Simulation

LENGTHS = 200  # how long a run lasts, in job lengths

SIZES = {
    "even": lambda rng: rng.uniform(0.97, 1.03),
    "varied": lambda rng: rng.lognormvariate(-0.045, 0.3),
    "tenfold": lambda rng: 10 ** rng.random() / 3.909,
    "two sizes": lambda rng: (10 if rng.random() < 0.3 else 1) / 3.7,
}


def _slows(rng):
    loss = rng.uniform(0.2, 1)
    return lambda load: load if load <= 1 else max(0.25, 1 / (1 + loss * (load - 1)))


def _smooth(rng):
    """The universal scalability law, with its peak at a load of 1."""
    contention = rng.uniform(0, 1.5)
    return lambda load: load / (1 + contention * load + load * load)


def _full(load):
    return load > 1


def _shifts(base, rng):
    other = max(4, min(150, round(base.capacity * rng.choice([1 / 3, 1 / 2, 2, 3]))))
    return replace(base, changes=((LENGTHS / 2 * base.length, other),))


KINDS = {
    "queues": lambda base, rng: base,
    "unfair": lambda base, rng: replace(base, fair=False),
    "shares": lambda base, rng: replace(base, curve=lambda load: min(load, 1)),
    "slows": lambda base, rng: replace(base, curve=_slows(rng)),
    "smooth": lambda base, rng: replace(base, curve=_smooth(rng)),
    "refuses": lambda base, rng: replace(base, refuses=_full, refusal=rng.choice([0.01, 0.1, 1])),
    "times out": lambda base, rng: replace(base, curve=_slows(rng), timeout=5),
    "flaky": lambda base, rng: replace(
        base, refuses=lambda load: 0.03, kind="failed", hangs=0.01, timeout=10
    ),
    "shifts": _shifts,
    "shifts, slows": lambda base, rng: _shifts(replace(base, curve=_slows(rng)), rng),
    "shifts, refuses": lambda base, rng: _shifts(replace(base, refuses=_full), rng),
    "rate limit": lambda base, rng: base,
}

#: The rule's constants were chosen without looking at these.
HELD_OUT = {
    "sheds": lambda base, rng: replace(
        base, refuses=lambda load: max(0, 1 - 1 / load), kind="failed"
    ),
    "short queue": lambda base, rng: replace(base, refuses=lambda load: load > 1.5),
    "cliff": lambda base, rng: replace(base, curve=lambda load: load if load <= 1.2 else 0.6),
    "soft knee": lambda base, rng: replace(base, curve=lambda load: math.tanh(2 * load) / 2),
    "long tail": lambda base, rng: replace(base, size=lambda rng: rng.lognormvariate(-0.5, 1)),
    "server quota": lambda base, rng: replace(base, quota=0.6 * base.capacity / base.length),
    "drifts": lambda base, rng: replace(
        base,
        changes=tuple(
            (step * base.length, round(base.capacity * (1 + 0.4 * math.sin(step / 25))))
            for step in range(5, LENGTHS, 5)
        ),
    ),
}


class Score(NamedTuple):
    speed: float  # as a share of the best fixed size's
    size: float  # the mean concurrency, as a multiple of what the service needs
    dead: int


def service_for(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    base = Service(
        capacity=round(5 * 30 ** rng.random()),
        length=rng.choice([0.005, 0.05, 0.2, 1, 30]),
        size=rng.choice(list(SIZES.values())),
    )
    return (KINDS | HELD_OUT)[kind](base, rng)


def simulate(kind, seed, rule):
    service = service_for(kind, seed)
    rules = [rule]
    if kind == "rate limit":
        rules.append(Paced(service.capacity * 5, 10 * service.length))
    return Simulation(service, rules, seed).run(10**9, until=LENGTHS * service.length)


def best_fixed(kind, seed):
    """The jobs that the best fixed size does, and the concurrency that 98% of that takes."""
    service = service_for(kind, seed)
    capacities = [service.capacity, *(capacity for _, capacity in service.changes)]
    shares = {"rate limit": (0.5, 0.6, 1), "server quota": (0.55, 0.6)}.get(kind, (1, 1.2, 1.5))
    sizes = {round(c * share) for c in (min(capacities), max(capacities)) for share in shares}
    limits = [lambda now, size=size: size for size in sorted(sizes)]
    if service.refuses is _full:  # No fixed size suits it if it shifts, so this one shifts with it.
        limits = [lambda now: capacities[-1 if now >= LENGTHS / 2 * service.length else 0]]
    runs = [simulate(kind, seed, Fixed(limit)) for limit in limits]
    # A size that is refused most of the time does not finish its jobs, however many succeed.
    runs = [run for run in runs if len(run.dead) <= run.succeeded / 1000] or runs[:1]
    best = max(run.succeeded for run in runs)
    enough = next(run for run in runs if run.succeeded >= 0.98 * best)
    return best, max(enough.busy / enough.now, mean(capacities) if service.changes else 0)


def score(kind, seed):
    best, needed = best_fixed(kind, seed)
    service = service_for(kind, seed)
    rate = service.capacity / service.length / 2 if kind == "rate limit" else 0
    run = simulate(kind, seed, AutoConcurrency(rate))
    return Score(run.succeeded / best, run.busy / run.now / needed, len(run.dead))


def report(kinds, seeds):
    print(f"{'Service':16} speed: mean  worst tenth  worst  under 0.9   size: mean  worst   dead")
    for kind in kinds:
        speeds, sizes, dead = zip(*(score(kind, seed) for seed in seeds), strict=True)
        # The default method extrapolates from a few seeds, to a speed that no service had.
        tenth = quantiles(speeds, n=10, method="inclusive")[0] if len(speeds) > 1 else speeds[0]
        print(
            f"{kind:16}{mean(speeds):12.3f}{tenth:13.3f}{min(speeds):7.2f}"
            f"{mean(speed < 0.9 for speed in speeds):11.0%}"
            f"{mean(sizes):13.2f}{max(sizes):7.2f}{sum(dead):7}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=[*KINDS, *HELD_OUT])
    parser.add_argument("--seeds", type=int, default=20, help="services of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    report(options.kinds, range(options.first, options.first + options.seeds))

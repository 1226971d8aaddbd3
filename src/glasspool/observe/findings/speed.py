"""Findings about why jobs are slow: a lock, the CPU, or a service that has slowed down."""

from glasspool.model.findings import Finding
from glasspool.model.profile import Profile
from glasspool.observe.cpu import usable_cores
from glasspool.observe.findings.case import NO_TASK, Case, detector, waits_for_lock
from glasspool.observe.wording.words import command, mostly_at, name, plural, seconds, where
from glasspool.threads.identity import has_gil

CONVOY_SHARE = 1 / 3  # of the workers' time
SLOWER_FACTOR = 3
SLOWER_BY = 0.02  # seconds; less than this is the machine's noise

_HUNG = ("handler_stuck", "loop_blocked", "wedged", "stalled")


@detector("lock_convoy", unless=_HUNG)
def lock_convoy(case: Case) -> Finding | None:
    """Find a line on which much of the workers' time goes in waiting for a lock."""
    if len(case.pressed) < 3 or case.now.max_workers == 1:
        return None
    # Whole stacks are judged, since one line may both wait for a pooled connection and use it.
    stacks = case.profile.stacks
    if not (waits := [one for one in stacks if waits_for_lock(one.frames)]):
        return None
    task = Profile(stacks=tuple(waits)).tasks()[0]
    share = task.lines[0].seconds / sum(one.seconds for one in stacks)
    if share < (CONVOY_SHARE / 2 if case.knows("lock_convoy") else CONVOY_SHARE):
        return None
    rest = (one for one in stacks if one.task == task.task and not waits_for_lock(one.frames))
    others = next((f" The others are{where(one.frames)}." for one in rest if one.frames), "")
    return Finding(
        "lock_convoy",
        "warning",
        "Workers queue for a lock, so more will not help",
        f"About {max(1, round(case.now.in_flight * share)):,} workers of {name(task.task)} wait "
        f"for a lock, a semaphore or a pooled connection{where(task.lines[0].stack)}.{others}",
        "Do less while holding it, or let more threads hold it at once.",
        task.task,
    )


@detector("cpu_bound", unless=[*_HUNG, "lock_convoy"])
def cpu_bound(case: Case) -> Finding | None:
    """Say that the workers use all that the interpreter lock or the machine allows."""
    now, uses = case.now, [sample.cpu for sample in case.pressed[-3:]]
    if len(uses) < 3:
        return None
    cores = sorted(use.cores for use in uses)[1]
    takes_turns = has_gil() and cores <= 1.2 and now.max_workers > 1
    available = 1 if takes_turns else usable_cores()
    # On a crowded machine the workers get less than a core, however much they want.
    computing = sum(one.computing for one in case.profile.stacks)
    starved = any(use.crowded for use in uses) and (
        computing > 0.4 * sum(one.seconds for one in case.profile.stacks)
    )
    enough = 0.6 if case.knows("cpu_bound") else 0.85
    if cores < enough * available and not (starved and cores):
        return None
    ceiling = "and they take turns at the interpreter lock"
    if not takes_turns:
        ceiling = f"with little to spare on {plural(available, 'core')}"
    remedy = "Make that line cheaper, or spread the jobs over more processes or machines."
    if now.max_workers > 16 * available and not now.auto:
        remedy += f" Fewer workers would do as much: {command('resize', now, 'auto')}."
    return Finding(
        "cpu_bound",
        "warning",
        "CPU-bound, so more threads will not help",
        f"The workers use {cores:.0%} of a core, {ceiling}.{mostly_at(case.heaviest_line())}",
        remedy,
    )


@detector("slower", unless=["loop_blocked", "lock_convoy", "cpu_bound"])
def slower(case: Case) -> Finding | None:
    """Find a task nearly all of whose recent runs are far slower than those of the hour before."""
    now, raised = case.now, case.knows("slower")
    if now.max_workers > case.back(10).stats.max_workers and not raised:
        return None  # The new workers may only be queueing somewhere else.
    for task, counts in now.tasks.items():
        if counts.run is case.back(5).stats.tasks.get(task, NO_TASK).run and not raised:
            continue
        # Where jobs already pile up, less evidence is needed to say why.
        if not (means := _slowdown(case, task, 8 if case.pressed else 20, raised)):
            continue
        remedy = "Look at the service or the input behind that time."
        if case.pressed and not now.auto:
            remedy += f" Meanwhile {command('resize', now, 'auto')} finds the size that suits it."
        return Finding(
            "slower",
            "warning",
            f"{name(task)} is much slower than it was",
            f"Its mean run has gone from {seconds(means[0])} to {seconds(means[1])}."
            + mostly_at(case.heaviest_line(task)),
            remedy,
            task,
        )
    return None


def _slowdown(case: Case, name: str, enough: int, raised: bool) -> tuple[float, float] | None:
    """Return the mean run before and now, if the median has grown by `SLOWER_FACTOR`."""
    runs = [sample.stats.tasks.get(name, NO_TASK).run for sample in (*case.earlier, *case.samples)]
    total = runs[-1].count
    starts = (at for at in range(len(runs) - 3, 0, -1) if total - runs[at].count >= enough)
    if (start := next(starts, None)) is None or runs[-1] is runs[-len(case.samples)]:
        return None
    # The seconds just before are left out, since the slowdown may have begun in them.
    recent, usual = runs[-1] - runs[start], runs[max(0, start - 3)] - runs[0]
    if usual.count < 20:
        return None
    means = usual.sum / usual.count, recent.sum / recent.count
    if means[1] < 1.5 * means[0]:  # A mean is far cheaper to work out than a median.
        return None
    was, now = usual.quantile(0.5) or 0.0, recent.quantile(0.5) or 0.0
    apart = raised or (recent.quantile(0.2) or 0.0) > (usual.quantile(0.8) or 0.0)
    factor = SLOWER_FACTOR - raised
    return means if apart and now > max(factor * was, was + SLOWER_BY) else None

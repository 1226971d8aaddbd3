"""The findings about jobs that something holds back. A rule describes itself."""

from collections.abc import Sequence

from glasspool.model.findings import Finding
from glasspool.model.stats import Hold, LimitStats, Stats
from glasspool.model.text import clip
from glasspool.observe.wording import words
from glasspool.observe.wording.words import command, plural, seconds


def paused(now: Stats, waiting: int) -> Finding:
    oldest = f", the oldest for {seconds(now.oldest_queued_age)}" if now.queued else ""
    return Finding(
        "paused",
        "warning",
        "Paused with work waiting",
        f"{plural(waiting, 'job')} queued{oldest}.",
        f"{command('resume', now)} starts them.",
    )


def limit_tripped(now: Stats, limits: Sequence[LimitStats]) -> Finding:
    limit = limits[0]
    others = f" So have {len(limits) - 1:,} more." if len(limits) > 1 else ""
    if limit.rule == "breaker":
        did = "has tripped"
        remedy = "Fix what its jobs depend on. The pool needs no steering: it carries on by itself."
    else:
        did, remedy = "has raised an alarm", "That rule decides when its jobs start, not the pool."
    return Finding(
        "limit_tripped",
        "error",
        f"The {words.limit(limit)} of {words.held(limit)} {did}",
        f"Its state: {clip(limit.detail, 240)}.{others}",
        remedy,
        limit.task,
    )


def held(now: Stats, hold: Hold) -> Finding:
    jobs = plural(hold.waiting, "job")
    whose = "" if hold.task is None else f" of {words.held(hold)}"
    evidence = (
        f"{jobs}{whose} waiting on {words.held_by(hold)}; the next starts {words.opens(hold)}."
    )
    kind, title, remedy = _advice(now, hold)
    return Finding(kind, "warning", title, evidence, remedy, hold.task)


def producers_blocked(now: Stats, rejected: int, span: float) -> Finding:
    harm = f"with {plural(max(1, now.blocked_producers), 'thread')} waiting to submit"
    if rejected:
        harm = f"and refused {plural(rejected, 'job')} in {seconds(span)}"
    return Finding(
        "producers_blocked",
        "warning",
        "Producers are turned away" if rejected else "Producers are blocked",
        f"The queue is full at max_queue={now.max_queue}, {harm}.",
        f"If that is not meant, {command('resize', now, 'auto')} adds workers as long as they "
        "help. A larger max_queue only absorbs a burst.",
    )


def _advice(now: Stats, hold: Hold) -> tuple[str, str, str]:
    """A kind, a title and a remedy. A rule that is not named here gets the last."""
    match hold.reason:
        case "rate_limit" if hold.weighted:
            remedy = "More workers will not help. Only the program can raise a limit with a cost."
            return "rate_limited", "Held by a quota", remedy
        case "rate_limit":
            how = command("rate", now, "RATE", task=hold.task)
            remedy = f"More workers will not help. If it is safe, raise the limit with {how}."
            return "rate_limited", "Held by a rate limit", remedy
        case "retry_after":
            remedy = "The other side asked for a pause: send it less."
            return "rate_limited", "Held by a RetryAfter", remedy
        case "max_concurrency":
            how = command("resize", now, "auto", task=hold.task)
            remedy = f"If more may run at once, {how} raises the limit as long as that helps."
            return "concurrency_limited", "Held by max_concurrency", remedy
        case "auto":
            remedy = "It goes no higher than helps. Give the service more capacity, or submit less."
            return "held", "The backlog grows behind an automatic limit", remedy
    remedy = "More workers will not help these jobs: they start when that rule lets them."
    return "held", f"Held by {words.limit(hold)}", remedy

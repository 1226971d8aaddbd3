"""One pool's life under every kind of interference at once."""

import gc
import random
import signal
import threading
import time
from concurrent.futures import CancelledError, as_completed, wait
from contextlib import suppress

from glasspool import Breaker, Pool, PoolClosed, PoolDeadlock, QueueFull, RateLimit
from tests.stress.tally import ENDS, Ticket, check

PATIENCE = 10
PRODUCERS = 3  # the main thread is one of them
ENDINGS = {
    "drain": lambda pool: pool.drain(),
    "drain with a timeout": lambda pool: pool.drain(0.002),
    "stop": lambda pool: pool.stop(),
    "shutdown": lambda pool: pool.shutdown(),
    "cancel_futures": lambda pool: pool.shutdown(cancel_futures=True),
}


class Interrupt(KeyboardInterrupt):
    """Raised by the signal handler inside a submit."""


class Garbage:
    """A cycle, so that its finalizer fires on whichever thread next collects, wherever that is."""

    def __init__(self, meddle):
        self.meddle, self.cycle = meddle, self

    def __del__(self):
        self.meddle()


class Faults:
    """A logger that keeps the pool's reports of raising callbacks, which hide failed checks."""

    def __init__(self, found):
        self.found = found

    def is_enabled_for(self, level):
        return level >= 40

    def error(self, name, **fields):
        if name == "pool.callback_failed":
            self.found.append(AssertionError(fields))

    debug = info = warning = error


def answer(outcome):
    if isinstance(outcome, CancelledError):
        return "cancelled"
    return type(outcome) if isinstance(outcome, BaseException) else outcome


class Round:
    def __init__(self, seed, jobs):
        self.seed, self.jobs = seed, jobs
        self.rng = rng = random.Random(seed)
        self.tickets, self.futures, self.faults = [], [], []
        self.over = self.interruptible = False
        self.calm = rng.choice([0, 0.9, 0.999])  # the share of a run's jobs that simply succeed
        self.produced, self.one_run = threading.Event(), threading.Lock()
        self.options = {
            "max_workers": rng.choice([1, 2, 4, 8]),
            "max_queue": rng.choice([None, None, None, 0, 3, 200]),
            "ending": rng.choice([*ENDINGS, "drain", "drain"]),
            "ends_after": rng.choice([jobs, rng.randrange(jobs)]),
            "signals": rng.random() < 0.6,
            "finalizers": rng.random() < 0.6,
            "subscribed": rng.random() < 0.15,
            "coroutines": rng.random() < 0.5,
            "mix": rng.choice(["everything", "everything", "runs", "limits"]),
        }
        if self.options["mix"] == "runs":
            self.options.update(max_queue=None, subscribed=False)
        self.pool = pool = Pool(
            self.options["max_workers"],
            name="race",
            max_queue=self.options["max_queue"],
            on_dead_letter=lambda letter: letter.args[0].letters.append(letter.attempts),
            logger=Faults(self.faults),
        )
        if self.options["subscribed"]:
            pool.subscribe(lambda event: None)
        self.inside = [[], [], []]
        run = self.either if self.options["coroutines"] else Ticket.run
        plain, retried = pool.task(run), pool.task(run, retries=2, backoff=0)
        limited = [
            pool.task(self.limited, retries=1, backoff=0, max_concurrency=2, key=lambda t: t.key),
            pool.task(Ticket.run, rate_limit=RateLimit(50, per=0.002)),
            pool.task(
                Ticket.run,
                retries=2,
                backoff=0,
                max_concurrency="auto",
                breaker=Breaker(2, on=Exception, give_up_after=0.01),
                rate_limit=[RateLimit(100, per=0.002), RateLimit(60, 0.002, lambda t: t.key)],
            ),
        ]
        self.idempotent = retried.options(attempt_timeout=0.0005, idempotent=True)
        self.tasks = [
            *(plain, plain, retried, retried, *limited),
            retried.options(backoff=0.0005, priority=1),
            retried.options(attempt_timeout=0.001),
            retried.options(total_timeout=0.01, copy_context=True),
            plain.options(delay=0.001, submit_timeout=0.001),
        ]
        if self.options["mix"] == "runs":
            self.tasks = [plain, retried, pool.task(Ticket.run)]
        elif self.options["mix"] == "limits":
            limited.append(pool.task(Ticket.run, retries=2, backoff=0, max_concurrency=1))
            self.tasks = [
                task.options(priority=priority, total_timeout=timeout)
                for task in (*limited, retried)
                for priority, timeout in ((-1, None), (0, None), (0, 0.01), (1, None), (2.5, 0.01))
            ]

    def either(self, ticket):
        return ticket.run_on_the_loop() if ticket.awaits else ticket.run()

    def limited(self, ticket):
        inside = self.inside[ticket.key]
        inside.append(ticket)
        try:
            if len(inside) > 2:
                self.faults.append(AssertionError("max_concurrency was exceeded"))
            return ticket.run()
        finally:
            inside.pop()

    def ticket(self, rng):
        calm = self.options["mix"] == "runs" and rng.random() < self.calm
        ticket = Ticket(rng, calm)
        self.tickets.append(ticket)
        if calm:
            return ticket
        if rng.random() < 0.01:
            ticket.child = lambda on_the_loop=False: self.guarded(self.from_a_job, rng, on_the_loop)
        if self.options["finalizers"] and rng.random() < 0.02:
            Garbage(lambda: self.guarded(self.meddle, rng))
        return ticket

    def guarded(self, fn, *args):
        try:
            fn(*args)
        except Exception as error:
            self.faults.append(error)

    # The verbs.

    def one(self, rng, verbs, interruptible=False, task=None):
        ticket = self.ticket(rng)
        if task is None and rng.random() < 0.05:
            task, ticket.idempotent = self.idempotent, True
            ticket.nap = rng.choice([0, 0, 0.001])
        verb = getattr(task or rng.choice(self.tasks), rng.choice(verbs))
        try:
            try:
                if interruptible:
                    self.interruptible = True
                future = verb(ticket)
            finally:
                if interruptible:
                    self.interruptible = False
        except Interrupt:
            return None
        except (PoolClosed, QueueFull):
            ticket.accepted = False
            return None
        ticket.accepted = True
        if future is not None:
            ticket.future = future
            future.add_done_callback(
                lambda done: ticket.answers.append(
                    "cancelled" if done.cancelled() else answer(done.exception() or done.result())
                )
            )
            self.futures.append(ticket)
        return future

    def run_of_pushes(self, rng, interruptible):
        """Many like jobs are queued behind a pause, and then left alone."""
        task = rng.choice(self.tasks)
        with self.one_run:
            with suppress(PoolClosed):
                self.pool.pause()
            for _ in range(rng.choice([3, 50, 400, 1500])):
                self.one(rng, ["push"], interruptible, task)
            self.pool.resume()
            self.pool.wait_idle(0.05)

    def reading(self, rng, read):
        for _ in range(rng.choice([1, 10, 150])):
            read.append(self.ticket(rng))
            yield read[-1]

    def push_many(self, rng):
        read = []
        try:
            accepted = rng.choice(self.tasks).push_many(self.reading(rng, read))
        except (PoolClosed, QueueFull) as error:
            accepted = error.accepted
        for index, ticket in enumerate(read):
            ticket.accepted = index < accepted

    def imap(self, rng):
        read, given = [], []
        ordered, leaves = rng.random() < 0.5, rng.random() < 0.2
        results = rng.choice(self.tasks).imap(
            self.reading(rng, read), ordered=ordered, return_exceptions=True, with_inputs=True
        )
        last = None
        try:
            for ticket, outcome in results:
                given.append(ticket)
                ticket.answers.append(answer(outcome))
                if leaves:
                    results.close()
            last = None if leaves else True
        except (PoolClosed, QueueFull):
            last = False
        for ticket in read:
            ticket.accepted, ticket.abandoned = True, leaves
        read[-1].accepted = last
        assert leaves or len(given) == len(read) - (not last), "imap skipped a result"
        assert not ordered or given == read[: len(given)], "imap lost the order"

    def cancel(self, rng):
        if self.futures:
            ticket = self.futures[-1 - rng.randrange(min(len(self.futures), 8))]
            if ticket.future.cancel():
                ticket.withdrawn = True

    def wait(self, rng):
        futures, began = [ticket.future for ticket in self.futures[-5:]], time.monotonic()
        if rng.random() < 0.5:
            wait(futures, PATIENCE)
        else:
            with suppress(TimeoutError):
                list(as_completed(futures, PATIENCE))
        assert time.monotonic() - began < PATIENCE, f"wait() slept through {futures}"

    def look(self):
        stats = self.pool.stats()
        for counts in (stats, *stats.tasks.values()):
            parts = [getattr(counts, name) for name in ("queued", "scheduled", "in_flight", *ENDS)]
            assert min(parts) >= 0, stats
            assert sum(parts) == counts.submitted, stats

    # Those who use them.

    def from_a_job(self, rng, on_the_loop):
        if (future := self.one(rng, ["push", "submit"])) and not on_the_loop:
            with suppress(PoolDeadlock, CancelledError):
                future.exception()

    def meddle(self, rng):
        """What a signal handler or a finalizer does."""
        if self.over:
            return
        self.interruptible = False
        dice = rng.random()
        if dice < 0.5:
            self.one(rng, ["try_push", "try_submit"])
        elif dice < 0.8:
            self.cancel(rng)
        elif dice < 0.9:
            self.pool.resize(rng.randint(1, 8))
        else:
            self.look()

    def on_signal(self, signum, frame):
        interrupts, self.interruptible = self.interruptible, False
        self.guarded(self.meddle, self.rng)
        if not self.over:
            signal.setitimer(signal.ITIMER_REAL, 0.0001 + self.rng.random() * 0.002)
        if interrupts:
            raise Interrupt

    def produce(self, number):
        rng = random.Random(f"{self.seed}/{number}")
        while len(self.tickets) < self.jobs:
            dice = rng.random()
            if dice < 0.01:
                self.push_many(rng)
            elif dice < 0.02:
                self.imap(rng)
            elif dice < 0.12:
                self.cancel(rng)
            elif dice < 0.125:
                self.wait(rng)
            elif dice < 0.6 and self.options["mix"] == "runs":
                self.run_of_pushes(rng, number == 0)
            else:
                self.one(rng, ["submit", "push", "try_submit", "try_push"], number == 0)
                if self.pool.closed and rng.random() < 0.1:
                    return

    def steer(self):
        rng, pool = random.Random(f"{self.seed}/steer"), self.pool
        while not self.produced.wait(0.001):
            dice = rng.random()
            if dice < 0.15:
                with suppress(PoolClosed):
                    pool.pause()
                time.sleep(0.0003)
                pool.resume()
            elif dice < 0.3:
                pool.resize(rng.randint(1, 8))
            elif dice < 0.32:
                self.tasks[-1].set_rate_limit(rng.choice([None, RateLimit(50, 0.002)]))
            elif dice < 0.4 and self.options["mix"] != "runs":
                pool.set_rate_limit(rng.choice([None, None, RateLimit(100, per=0.002)]))
            elif dice < 0.7:
                if job := pool.pop():
                    job.args[0].withdrawn = True
            else:
                self.look()
                pool.running()
                pool._engine.waiting()

    def end(self):
        while len(self.tickets) <= self.options["ends_after"] and not self.produced.wait(0.002):
            pass
        report = ENDINGS[self.options["ending"]](self.pool)
        if report is not None and report.complete:
            unresolved = [ticket for ticket in self.futures.copy() if not ticket.future.done()]
            assert not unresolved, f"complete, with a future unresolved: {unresolved[0]}"

    def start(self, fn, *args):
        thread = threading.Thread(target=self.guarded, args=(fn, *args), name=fn.__name__)
        thread.start()
        return thread

    def play(self):
        """Returns how many jobs ended in each way, or raises the first fault."""
        producers = [self.start(self.produce, number) for number in range(1, PRODUCERS)]
        others = [self.start(self.steer), self.start(self.end)]
        if self.options["signals"]:
            signal.signal(signal.SIGALRM, self.on_signal)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        self.guarded(self.produce, 0)
        for thread in producers:
            thread.join()
        self.produced.set()
        for thread in others:
            thread.join()
        self.pool.drain()
        self.over = True
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect(1)
        while (stats := self.pool.stats()).overdue:
            time.sleep(0.001)
        if self.faults:
            raise self.faults[0]
        return check(self.tickets, self.pool.drain(), stats)

"""All the live pools of one name, across processes, read and steered as one."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

from glasspool.attach import steering, sums
from glasspool.attach.client import STEER_TIMEOUT, Follower, Process, RemotePool
from glasspool.attach.discovery import ask_each, processes
from glasspool.attach.errors import ControlError, Gone, NotAnswering, Refused
from glasspool.attach.reader import TIMEOUT, Following, Reader
from glasspool.attach.together import Together
from glasspool.attach.wire import Ending, Order, Outcome, Selection, Snapshot
from glasspool.observe.history import KEPT
from glasspool.observe.wording import outcomes

T = TypeVar("T")

PROMPT = 1.0  # seconds; a process that takes longer is not waited for until it is prompt again
SILENT_AFTER = 2.5  # seconds without an answer


@dataclass(slots=True)
class _Peer:
    """What one process last said. At most one request to it is under way."""

    pools: list[Snapshot] | None = None
    error: ControlError | None = None
    waiting_since: float | None = None  # when the oldest request with no answer was made
    prompt: bool = True
    asking: threading.Thread | None = None

    def silent_for(self) -> float:
        since = self.waiting_since
        waited = 0.0 if since is None else time.monotonic() - since
        return waited if waited > SILENT_AFTER else 0.0


class NamedPools(Together):
    """With `stand`, a pause, size or rate also holds in pools of the name that start later."""

    members: Mapping[str, RemotePool]

    def __init__(self, name: str, stand: bool = True) -> None:
        super().__init__(name, {})
        self._stand = stand
        self._peers: dict[Process, _Peer] = {}
        self._followers: _Followers | None = None
        self._seen = False

    @property
    def live(self) -> bool:
        return True

    def snapshot(self, points_after: float | None = None, timeout: float = TIMEOUT) -> Snapshot:
        back = None if points_after is None else time.time() - points_after + sums.POINT_LASTS
        peers = self._refresh(back and min(back, KEPT), timeout)
        found = {
            RemotePool(process, shot.id, self.name): replace(shot, silent_for=peer.silent_for())
            for process, peer in peers.items()
            for shot in peer.pools or ()
        }
        self.members = {pool.origin: pool for pool in found}
        unread = {one: peer for one, peer in peers.items() if peer.pools is None}
        if not found and (self._seen or not unread):
            raise Gone(f"no pool named {self.name} is left")
        if all(shot.silent_for for shot in found.values()):
            process = next(iter(found)).process if found else next(iter(unread))
            raise peers[process].error or NotAnswering(f"process {process.pid} does not answer")
        self._seen = True
        total = sums.snapshots(list(found.values()), points_after)
        return replace(total, unread=tuple(process.pid for process in unread))

    def _refresh(self, points_for: float | None, timeout: float) -> dict[Process, _Peer]:
        began = time.monotonic()
        peers = self._peers = {one: self._peers.get(one) or _Peer() for one in processes()}
        asking = []
        for process, peer in peers.items():
            if not (peer.asking and peer.asking.is_alive()):
                peer.waiting_since = peer.waiting_since or began
                arguments = process, peer, points_for
                thread = threading.Thread(target=self._fetch, args=arguments, daemon=True)
                thread.start()
                peer.asking = thread
            asking.append((peer, peer.asking))
        for peer, thread in asking:
            if peer.prompt:
                thread.join(max(0, began + min(PROMPT, timeout) - time.monotonic()))
                peer.prompt = not thread.is_alive()
        for _, thread in asking:  # with nothing to show yet, the slow ones are worth waiting for
            if not (self._seen or any(peer.pools for peer in peers.values())):
                thread.join(max(0, began + timeout - time.monotonic()))
        return peers

    def _fetch(self, process: Process, peer: _Peer, points_for: float | None) -> None:
        began = time.monotonic()
        try:
            pools = process.named(self.name, points_for, STEER_TIMEOUT)
        except Gone:
            pools = []
        except ControlError as error:
            peer.error = error
            return
        peer.pools, peer.error, peer.waiting_since = pools, None, None
        peer.prompt = time.monotonic() - began < PROMPT
        if followers := self._followers:
            for shot in pools:
                with suppress(ControlError):  # it is tried again with the next answer
                    followers.add_newcomer(RemotePool(process, shot.id, self.name))

    def _silent(self) -> set[Process]:
        return {one for one, peer in self._peers.items() if peer.silent_for() or peer.pools is None}

    def _heard(self) -> list[RemotePool]:
        if not self._seen:
            self.snapshot()
        silent = self._silent()
        return [pool for pool in self.members.values() if pool.process not in silent]

    def _ask(self, ask: Callable[[str, Reader], T]) -> dict[str, T]:
        """Those that do not answer are left out, unless none does."""
        answers = ask_each(self._heard(), lambda pool: ask(pool.origin, pool), SILENT_AFTER)
        errors = [one for one in answers.values() if isinstance(one, ControlError)]
        for error in errors:
            if isinstance(error, Refused) or len(errors) == len(answers):
                raise error
        return {p.origin: one for p, one in answers.items() if not isinstance(one, ControlError)}

    def steer(self, order: Order) -> Outcome:
        self.snapshot()
        pools, silent = self._heard(), self._silent()
        return self._sum(steering.order_all(pools, order, stand=self._stand, silent=silent))

    def cancel(self, job: int) -> Outcome:
        if len(pools := self._heard()) != 1:
            raise Refused("each process numbers its own jobs: cancel it in one of them")
        return pools[0].cancel(job)

    def replay(self, letters: Selection) -> Outcome:
        answers = dict(steering.each_in_turn(self._heard(), RemotePool.replay, letters))
        return self._sum(answers, "replayed")

    def purge(self, letters: Selection) -> Outcome:
        answers = dict(steering.each_in_turn(self._heard(), RemotePool.purge, letters))
        return self._sum(answers, "purged")

    def _sum(self, answers: steering.Answers, counted: str | None = None) -> Outcome:
        """It is complete only if every pool, silent ones included, did all that was asked."""
        asked = {pool.process for pool in answers}
        silent = [one for one in self._silent() - asked if self._peers[one].pools != []]
        every = [
            *answers.values(),
            *(NotAnswering(f"process {x.pid} does not answer") for x in silent),
        ]
        done = [one for one in every if isinstance(one, Outcome)]
        if not done:
            errors = (one for one in every if isinstance(one, ControlError))
            raise next(errors, Gone(f"no pool named {self.name} is left"))
        complete = len(done) == len(every) and all(one.complete for one in done)
        if complete and counted:
            return Outcome(outcomes.letters(counted, sum(one.letters for one in done), 0, "", ()))
        said = Counter(one.message if isinstance(one, Outcome) else str(one) for one in every)
        parts = (outcomes.in_processes(*pair, len(every)) for pair in said.most_common(4))
        return Outcome("; ".join(parts), complete)

    def follow(self) -> Following:
        """Pools of the name that `snapshot` finds later are followed too."""
        self._followers = followers = _Followers()
        ask_each(self._heard(), lambda pool: followers.add(pool, pool.follow()), PROMPT)
        return followers

    def shut_down(self, how: Literal["drain", "stop"], timeout: float | None = None) -> Following:
        followers = _Followers()

        def ask(pool: RemotePool) -> Outcome:
            followers.add(pool, pool.shut_down(how, timeout))
            return Outcome(outcomes.asked(how, timeout))

        self.snapshot()
        with ExitStack() as on_failure:
            on_failure.enter_context(followers)
            outcome = self._sum(ask_each(self._heard(), ask, STEER_TIMEOUT))
            if not outcome.complete:
                raise Refused(outcome.message, 409)
            on_failure.pop_all()
        return followers


class _Followers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[RemotePool, Follower] = {}
        self._endings: list[Ending] = []
        self._vanished: Gone | None = None
        self._closed = False

    def add(self, pool: RemotePool, follower: Follower) -> None:
        with self._lock:
            if self._closed or self._open.setdefault(pool, follower) is not follower:
                follower.close()

    def add_newcomer(self, pool: RemotePool) -> None:
        """Pools that ended before it came were replaced, and are no part of the ending."""
        if pool not in self._open and not self._closed:
            self.add(pool, pool.follow())
            with self._lock:
                self._take_endings(0)
                if pool in self._open:
                    self._endings, self._vanished = [], None

    def _take_endings(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for pool, follower in list(self._open.items()):
            try:
                if not (ending := follower.wait(max(0, deadline - time.monotonic()))):
                    continue
                self._endings.append(ending)
            except Gone as error:
                self._vanished = error
            self._open.pop(pool).close()

    def wait(self, timeout: float) -> Ending | None:
        with self._lock:
            self._take_endings(timeout)
            if self._open:
                return None
            if not self._endings:
                raise self._vanished or Gone("the pools ended before they were followed")
            return sums.endings(self._endings, vanished=self._vanished is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._closed = True
            while self._open:
                self._open.popitem()[1].close()

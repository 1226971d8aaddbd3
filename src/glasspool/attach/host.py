"""Reading and steering this user's live pools on this machine, through their sockets."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar

from glasspool.attach import folder, merge, messages, order_file, record_files, records, verbs
from glasspool.attach.client import Follower, Process, RemotePool, processes
from glasspool.attach.errors import ControlError, Gone, NotAnswering
from glasspool.attach.poller import Peer, Poller
from glasspool.attach.reader import Member, Reader
from glasspool.attach.records import Ended
from glasspool.attach.verbs import READ_TIMEOUT, STEER_TIMEOUT, Q, T, Verb
from glasspool.attach.wire import FinalReport, Order, Query, Reply, ShutdownRequest, Snapshot
from glasspool.observe.history import KEPT
from glasspool.observe.ledger import Total

PROMPT = 1.0  # seconds that a process is waited for, once there are figures to show without it
SILENT_AFTER = 2.5  # seconds without an answer before a process's last figures count as old


class HostReader(Reader):
    """The pools that `target` names. With `name`, only the pools of that name among them."""

    live = True

    def __init__(self, target: str | None = None, name: str = "") -> None:
        super().__init__((), target)
        self.name, self.place = name, folder.runtime_folder()
        self.peers: dict[Process, Peer[Any]] = {}
        self._poller: Poller[Process, Any] = Poller()
        self._following: dict[str, Follower] = {}  # by origin

    def __exit__(self, *error: object) -> None:
        while self._following:
            self._following.popitem()[1].close()

    def narrow(self, name: str, origin: str | None = None) -> Self:
        part = super().narrow(name, origin)
        part.members = [one for one in part.members if one.live]
        part._poller, part._following = Poller(), {}
        if origin:
            part.silent = {}
        return part

    def refresh(self, timeout: float = READ_TIMEOUT, points_for: float | None = None) -> Self:
        """Find the pools again. One that has fallen silent stays, with its last figures."""
        query = Query(name=self.name or None, points_for=points_for)

        def ask(process: Process) -> list[Snapshot]:
            return process.ask(list[Snapshot], "GET", "/pools", query, STEER_TIMEOUT)

        heard_before = any(peer.answer for peer in self.peers.values())
        self._poll(ask, min(PROMPT, timeout) if heard_before else timeout)
        found = (
            RemotePool(process, replace(shot, silent_for=_silence(peer)))
            for process, peer in self.peers.items()
            for shot in peer.answer or ()
        )
        pools = [one for one in found if one.matches(self.target)]
        self.members = [*sorted(pools, key=lambda one: (one.name, one.last.pid, one.last.id))]
        return self

    def totals(self, timeout: float) -> dict[tuple[str, int], list[Total]]:
        peers = self._poll(lambda process: process.ask(list[Total], "GET", "/totals"), timeout)
        return {(one.instance, one.pid): peer.answer or [] for one, peer in peers.items()}

    def _poll(self, ask: Callable[[Process], object], timeout: float) -> dict[Process, Peer[Any]]:
        among, pid = processes(), records.pid_in(self.target)
        owners = [process for process in among if process.pid == pid]
        if owners or (pid and any(one.pid == pid for one in folder.search(record_files.sweep))):
            among = owners  # so that no other process can hold this up
        peers = self.peers = self._poller.poll(among, ask, timeout)
        self.silent = {
            process.pid: peer.error or _no_answer(process.pid, peer)
            for process, peer in peers.items()
            if peer.answer is None or _silence(peer)
        }
        return peers

    def snapshot(
        self, points_after: float | None = None, timeout: float = READ_TIMEOUT
    ) -> Snapshot:
        back = None if points_after is None else time.time() - points_after + merge.POINT_LASTS
        every = [one.last for one in self.refresh(timeout, back and min(back, KEPT)).members]
        unread = tuple(one.pid for one, peer in self.peers.items() if peer.answer is None)
        if not every and (self._following or self.reports or not unread):
            raise Gone(f"no pool named {self.name} is left")
        if all(shot.silent_for for shot in every):
            raise self.silent[every[0].pid if every else unread[0]]
        return replace(merge.snapshots(every, points_after), unread=unread)

    def _asked(self, verb: Verb[Any, Any]) -> Sequence[Member]:
        """Pools that have ended still give their last events, and stand in once none is left."""
        heard = [one for one in self.members if not (one.live and one.last.silent_for)]
        reports = (one for one in self.reports.values() if isinstance(one, FinalReport))
        return [*heard, *map(Ended, reports)] if verb is verbs.EVENTS or not heard else heard

    def _send(self, verb: Verb[Q, T], requests: dict[Member, Q]) -> dict[Member, T | ControlError]:
        return _ask_all(list(requests), lambda one: one.ask(verb, requests[one]), verb.timeout)

    def _missed(self) -> list[ControlError]:
        others = {one.pid for one, peer in self.peers.items() if peer.answer is not None}
        others -= {one.last.pid for one in self.members}
        return [error for pid, error in self.silent.items() if pid not in others]

    def steer(self, order: Order) -> Reply:
        """Give an order. One to a name is kept in its store, which one process writes it to.

        With no store it is kept in the name's file, if it is to `hold` or earlier ones do.
        """
        if self.target is not None and self.target.strip() != self.name:
            return super().steer(replace(order, hold=False))
        if stored := [one for one in self._reachable() if one.last.stats.stores]:
            keepers = {one.last.stats.stores[0].address: one for one in stored}.values()
            asked = [*keepers, *(one for one in self._reachable() if one not in stored)]
            verb, order = verbs.ORDERS[order.verb], replace(order, hold=True)
            return self._reply(verb.merge, self._send(verb, dict.fromkeys(asked, order)).values())
        path = order_file.path_of(self.place, self.name)
        try:
            held = order_file.OrderFile.for_client(path, create=order.hold)
            if held is None:
                return super().steer(order)
            try:
                return self._steer_and_keep(replace(order, hold=True), held)
            finally:
                held.release()
        except (OSError, ValueError) as error:
            raise ControlError(f"cannot keep the order in {path}: {error}") from None

    def _steer_and_keep(self, order: Order, held: order_file.OrderFile) -> Reply:
        verb = verbs.ORDERS[order.verb]
        answers = self.each(verb, order)
        if any(isinstance(answer, Reply) for answer in answers.values()):
            held.add(self.name, order)
            # A pool joins its socket before it reads the file, so one that has started meanwhile
            # either reads the order there or is found now.
            asked = {one.last.origin for one in self.members}
            found = HostReader(self.target, self.name).refresh(
                PROMPT if self.silent else READ_TIMEOUT
            )
            answers |= self._send(
                verb, {x: order for x in found.members if x.last.origin not in asked}
            )
        return self._reply(verb.merge, answers.values())

    def shut_down(self, how: Literal["drain", "stop"], timeout: float | None = None) -> Reply:
        def ask(pool: RemotePool) -> Reply:
            self._keep(Follower(pool, verbs.SHUTDOWNS[how], ShutdownRequest(timeout)))
            return Reply(messages.asked(how, timeout))

        answers = _ask_all(self._reachable(), ask, STEER_TIMEOUT)
        return self._reply(merge.replies, answers.values())

    def follow(self) -> None:
        """Pools that ended before a newcomer came were replaced, and leave no final report."""
        if new := [one for one in self._reachable() if one.last.origin not in self._following]:
            self.wait(0)
            self.reports = {}
            _ask_all(new, lambda pool: self._keep(Follower(pool, verbs.END, Query())), PROMPT)

    def _reachable(self) -> list[RemotePool]:
        return [x for x in self.members if isinstance(x, RemotePool) and not x.last.silent_for]

    def _keep(self, follower: Follower) -> None:
        if self._following.setdefault(follower.pool.last.origin, follower) is not follower:
            follower.close()

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        for origin, follower in list(self._following.items()):
            try:
                if not (report := follower.wait(max(0, deadline - time.monotonic()))):
                    continue
                self.reports[follower.pool] = report
            except ControlError as error:
                self.reports[follower.pool] = error
            self._following.pop(origin).close()
            self.members = [one for one in self.members if one.last.origin != origin]
        return bool(self._following)


def _silence(peer: Peer[Any]) -> float:
    silent_for = peer.silent_for
    return silent_for if silent_for > SILENT_AFTER else 0.0


def _no_answer(pid: int, peer: Peer[Any]) -> NotAnswering:
    return NotAnswering(f"process {pid} did not answer in {max(1, peer.silent_for):.0f} s")


M = TypeVar("M", bound=Member)


def _ask_all(
    members: Sequence[M], ask: Callable[[M], T], timeout: float
) -> dict[Member, T | ControlError]:
    """Ask all at once, so that frozen ones cost one timeout in all. Ended ones are left out."""
    answers: dict[Member, T | ControlError] = {}
    for member, peer in Poller[M, T]().poll(members, ask, timeout).items():
        if peer.answer is not None:
            answers[member] = peer.answer
        elif peer.silent_for:
            answers[member] = peer.error or _no_answer(member.last.pid, peer)
    return answers

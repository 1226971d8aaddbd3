"""A process's socket, and the one thread that listens on it and samples the pools.

That thread never waits for a client: it gives each request a short-lived thread, since a client
may be slow, and answering may run a user's log or ask a stream's server.
"""

import contextvars
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from glasspool.attach import final_totals, order_file, record_files, routes, sockets
from glasspool.attach.errors import ControlError, Refused
from glasspool.attach.exchange import Exchange
from glasspool.attach.recorder import Recorder
from glasspool.attach.session import Session
from glasspool.model.protocols import Watched
from glasspool.observe import totals
from glasspool.threads.clock import clock

LINGER = 0.1  # the least time, in seconds, that the socket outlives the last pool
BEAT = 1.0  # seconds between samples, and between looks at whether to retire
MAX_REQUESTS = 128  # under way at once
MAX_RECORDED = 32  # pools


def _start(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    contextvars.Context().run(thread.start)  # so that it inherits, and pins, nothing
    return thread


class Server:
    """Serves a process's pools. Its thread calls `retire` to close it once none is left."""

    def __init__(
        self, home: str, instance: str, retire: Callable[["Server"], None], records: bool
    ) -> None:
        self.pools: dict[int, Session] = {}
        self._recorders: dict[int, Recorder] = {}
        self._records = records
        self.used = clock()
        self.closed = False
        self.home = home
        self._instance = instance
        self._retire = retire
        self._answering: list[threading.Thread] = []
        self._listener = sockets.Listener(sockets.path_of(home, os.getpid(), instance))
        try:
            _start("glasspool-attach", self._run)
        except BaseException:
            self.close()
            self._listener.close()
            raise

    def close(self) -> None:
        """Remove the socket now. The thread ends at its next beat."""
        if not self.closed:
            self.closed = True
            self._listener.unlink()

    def add(self, pool: Watched) -> Session:
        session = Session(pool, self.home)
        self.pools[session.id] = session
        totals.attached.watch(pool)
        return session

    def end(self, session: Session) -> None:
        """Tell the pool's followers and its record that it has ended."""
        try:
            session.end()
        finally:
            if recorder := self._recorders.pop(session.id, None):
                recorder.end()

    def hand_over(self, last: bool) -> None:
        final_totals.hand_over(self.home, self._instance, last=last)

    def finish_answers(self) -> None:
        """Wait at exit for the answers under way, one of which may have let the program end."""
        deadline = clock() + BEAT
        for thread in self._answering:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - clock()))

    def disown(self) -> None:
        """Leave the socket and the files of orders to the parent, in a forked child."""
        self.closed = True
        for session in self.pools.values():
            session.disown()

    def _run(self) -> None:
        beats, due = 0, clock() + BEAT
        while not self.closed:
            if self._listener.wait(due - clock()) and (connection := self._listener.accept()):
                self._answer(Exchange(connection))
            if (now := clock()) >= due:
                beats += 1
                self._beat(beats, now, late=now - due)
                due = max(due + BEAT, now + BEAT / 2)
        self._listener.close()

    def _beat(self, beats: int, now: float, late: float) -> None:
        if not self.pools and now - self.used > LINGER:
            self._retire(self)
        for session in list(self.pools.values()):
            with suppress(Exception):  # one pool's fault must not cost the others their socket
                session.tick(late)
                self._record(session)
        if beats == 1:
            with suppress(OSError, ControlError):
                record_files.sweep(self.home)
                order_file.sweep(self.home)
        if beats % 2 == 0 and self.pools:
            self._listener.restore()

    def _record(self, session: Session) -> None:
        """Record a pool. Its recorder is made here, so a pool that ends sooner pays nothing."""
        recorders = self._recorders
        if self._records and session.id not in recorders and len(recorders) < MAX_RECORDED:
            recorders[session.id] = Recorder(session, self.home, self._instance)
        if session.ended:
            self.end(session)  # it ended just now, perhaps before its recording was there
        elif recorder := recorders.get(session.id):
            recorder.tick(len(recorders))

    def _answer(self, exchange: Exchange) -> None:
        self._answering = [thread for thread in self._answering if thread.is_alive()]
        if len(self._answering) >= MAX_REQUESTS:
            return exchange.refuse(Refused("the process is busy with other requests", 503))
        try:
            thread = _start("glasspool-answer", lambda: routes.handle(exchange, self.pools))
        except RuntimeError:  # no thread to be had, as while Python 3.12 exits
            routes.handle(exchange, self.pools)
        else:
            self._answering.append(thread)

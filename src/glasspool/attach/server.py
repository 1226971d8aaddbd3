"""A process's socket, and the one thread that listens on it and samples the pools.

That thread never waits for a client: it reads requests as they arrive, and gives each whole
one a short-lived thread, since answering may run a user's log or ask a stream's server.
"""

import contextvars
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from glasspool.attach import final_totals, folder, order_file, routes
from glasspool.attach.errors import ControlError, Refused
from glasspool.attach.exchange import Exchange
from glasspool.attach.recorder import Recorder
from glasspool.attach.session import Session
from glasspool.model.protocols import Watched
from glasspool.observe import totals
from glasspool.threads.clock import clock

LINGER = 0.1  # the least time, in seconds, that the socket outlives the last pool
BEAT = 1.0  # seconds between samples, and between looks at whether to retire
MAX_READING = 64  # requests that have not arrived whole
MAX_ANSWERING = 32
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
        self._path = folder.socket_path(home, instance)
        self._retire = retire
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._reading: dict[int, Exchange] = {}
        self._answering: list[threading.Thread] = []
        self._poll = select.poll()
        self._listener = self._listen()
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
            with suppress(OSError):
                os.unlink(self._path)

    def add(self, pool: Watched) -> Session:
        session = Session(pool, self.home)
        self.pools[session.id] = session
        totals.watch(pool)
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
        """Close a forked child's copies of the parent's sockets, and leave the parent's file."""
        self.closed = True
        for inherited in list(self._sockets):
            inherited.close()
        for session in self.pools.values():
            session.disown()

    def _listen(self) -> socket.socket:
        folder.prepare(self.home)
        listener = socket.socket(socket.AF_UNIX)
        self._sockets.add(listener)
        # Under its real name it always listens, or a client would take it for a dead one.
        unborn = self._path.removesuffix("sock") + "new"
        try:
            listener.bind(unborn)
            listener.listen(128)
            os.rename(unborn, self._path)
        except BaseException:
            listener.close()
            with suppress(OSError):
                os.unlink(unborn)
            raise
        listener.setblocking(False)
        self._poll.register(listener, select.POLLIN)
        return listener

    def _run(self) -> None:
        beats, due = 0, clock() + BEAT
        while not self.closed:
            for descriptor, _ in self._poll.poll(max(0, due - clock()) * 1000):
                if descriptor in self._reading:
                    self._read(descriptor)
                elif descriptor == self._listener.fileno():
                    self._accept()
            if (now := clock()) >= due:
                beats += 1
                self._beat(beats, now, late=now - due)
                due = max(due + BEAT, now + BEAT / 2)
        self._listener.close()
        for exchange in self._reading.values():
            exchange.connection.close()

    def _beat(self, beats: int, now: float, late: float) -> None:
        for descriptor, exchange in list(self._reading.items()):
            if now > exchange.deadline and not self._read(descriptor):
                self._take(descriptor).refuse(Refused("the request took too long to arrive", 408))
        if not self.pools and now - self.used > LINGER:
            self._retire(self)
        for session in list(self.pools.values()):
            with suppress(Exception):  # one pool's fault must not cost the others their socket
                session.tick(late)
                self._record(session)
        with suppress(OSError, ControlError):
            if beats == 1:
                folder.sweep(self.home)
                order_file.sweep(self.home)
            if beats % 2 == 0 and self.pools and not os.path.exists(self._path):
                self._listen_again()

    def _record(self, session: Session) -> None:
        """Record a pool. Its recorder is made here, so a pool that ends sooner pays nothing."""
        recorders = self._recorders
        if self._records and session.id not in recorders and len(recorders) < MAX_RECORDED:
            recorders[session.id] = Recorder(session, self.home, self._instance)
        if session.ended:
            self.end(session)  # it ended just now, perhaps before its recording was there
        elif recorder := recorders.get(session.id):
            recorder.tick(len(recorders))

    def _listen_again(self) -> None:
        """Something that tidies temporary files has removed the socket."""
        lost, self._listener = self._listener, self._listen()
        self._poll.unregister(lost)
        lost.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(0.05)  # out of descriptors, most likely: do not spin
            return
        self._sockets.add(connection)
        if len(self._reading) >= MAX_READING:
            self._take(next(iter(self._reading))).refuse(Refused("too many slow requests", 408))
        self._reading[connection.fileno()] = Exchange(connection)
        self._poll.register(connection, select.POLLIN)
        self._read(connection.fileno())

    def _take(self, descriptor: int) -> Exchange:
        self._poll.unregister(descriptor)
        return self._reading.pop(descriptor)

    def _read(self, descriptor: int) -> bool:
        """Read what has arrived of a request. Returns True once it has been dealt with."""
        try:
            if not self._reading[descriptor].receive():
                return False
        except Refused as refusal:
            self._take(descriptor).refuse(refusal)
        except OSError:
            self._take(descriptor).connection.close()
        else:
            self._answer(self._take(descriptor))
        return True

    def _answer(self, exchange: Exchange) -> None:
        self._answering = [thread for thread in self._answering if thread.is_alive()]
        if len(self._answering) >= MAX_ANSWERING:
            return exchange.refuse(Refused("the process is busy with other requests", 503))
        try:
            thread = _start("glasspool-answer", lambda: routes.handle(exchange, self.pools))
        except RuntimeError:  # no thread to be had, as while Python 3.12 exits
            routes.handle(exchange, self.pools)
        else:
            self._answering.append(thread)

"""Putting a pool on its process's socket.

One server serves every pool, and lingers a moment after the last, so a program that makes many
short-lived pools pays for it once. A pool's end takes no lock: it may come from a finalizer.
"""

import os
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from glasspool.model.events import WARNING
from glasspool.model.protocols import Watched
from glasspool.model.text import describe
from glasspool.threads import hooks
from glasspool.threads.clock import clock

if TYPE_CHECKING:
    from glasspool.attach.server import Server
    from glasspool.attach.session import Session

_OFF = ("0", "false", "no", "off")


def _is_off(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in _OFF


class _Process:
    def __init__(self) -> None:
        self.instance = os.urandom(6).hex()  # tells this process from another with its pid
        self.lock = threading.RLock()
        self.servers: dict[str | None, Server] = {}  # by GLASSPOOL_RUNTIME_DIR
        self.warned: set[str | None] = set()
        self.exiting = False

    def serve(self, pool: Watched, setting: str | None) -> None:
        with self.lock:
            server = self.servers.get(setting)
            if server is None or server.closed:
                server = self.servers[setting] = self._start()
            session = server.add(pool)
        pool.on_end(partial(self.ended, server, session))
        session.obey_standing_orders()

    def _start(self) -> "Server":
        # Imported with the first pool, on its thread. On the server's thread an import would
        # crawl in a busy process.
        with hooks.no_fork():
            from glasspool.attach.folder import runtime_folder
            from glasspool.attach.server import Server

        return Server(runtime_folder(), self.instance, self.retire, not _is_off("GLASSPOOL_RECORD"))

    def ended(self, server: "Server", session: "Session") -> None:
        if self is not _process:  # a parent's pool, seen from its forked child
            return
        try:
            server.end(session)
        finally:
            server.used = clock()
            server.pools.pop(session.id, None)
            if self.exiting:
                self.leave(server)
            elif not server.pools:  # a signal may end the process before the server retires
                server.hand_over(last=False)

    def retire(self, server: "Server") -> None:
        with self.lock:
            if server.pools or server.closed:
                return
            server.close()
        server.hand_over(last=True)

    def leave(self, server: "Server") -> None:
        self.retire(server)
        if server.closed:
            server.finish_answers()


_process = _Process()


def watch(pool: Watched) -> None:
    """Serve `pool` until it ends. Where that cannot be done, warn once and carry on."""
    if sys.platform == "win32" or _is_off("GLASSPOOL_ATTACH"):
        return
    setting = os.environ.get("GLASSPOOL_RUNTIME_DIR")
    try:
        _process.serve(pool, setting)
    except Exception as error:
        if setting not in _process.warned and not _process.exiting:
            _process.warned.add(setting)
            detail = (
                "the pool works, but `glasspool top` cannot see it. Set GLASSPOOL_RUNTIME_DIR "
                "to a short, private, writable folder, or GLASSPOOL_ATTACH=0 to hide this"
            )
            pool.events.emit("pool.attach_failed", WARNING, detail=detail, error=describe(error))


@hooks.at_exit
def _exited() -> None:
    """Close the sockets at exit, after each pool that has not ended has reported how it stands."""
    _process.exiting = True
    for server in list(_process.servers.values()):
        for session in list(server.pools.values()):
            with suppress(Exception):
                _process.ended(server, session)
        _process.leave(server)


@hooks.after_fork
def _forked() -> None:
    global _process
    parent, _process = _process, _Process()
    for server in parent.servers.values():
        server.disown()

"""Taking records out of a file that others append to, in a way that a crash cannot hurt.

The file itself is always right: a finished record is blanked where it stands, at once. Meanwhile
the lines that stay are gathered in a draft, which replaces the file at the end. If anything goes
wrong, the draft is dropped, and all that is lost is tidiness and the newest error texts.

The draft's lock is also what lets only one replay work on a file at a time.
"""

import codecs
import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from glasspool.durable.letterfile import disk

#: Starts a line while it is being blanked, where a kill could cut that write short.
_ERASING = b"\x18"
_PAGE = 4096
_BUFFER = 1 << 16


class FileLine(NamedTuple):
    number: int
    offset: int
    text: bytes  # without its line ending or a byte-order mark


class Edit:
    """One replay's changes to its file. Only that replay's feeder thread uses this."""

    def __init__(self, path: str, wait: Callable[[], object]) -> None:
        """Open the file and claim its draft, calling `wait` while another replay has that."""
        self.path = path
        #: Why the draft cannot replace the file.
        self.fault: OSError | None = None
        self.changed = self.blanks = False
        self.kept = 0  # lines in the draft
        self._buffer = bytearray()
        self._offset = self._number = 0  # how far the file has been read
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(errno.EINVAL, "A dead-letter file must be a regular file", path)
        folder, name = os.path.split(path)
        self._draft_path = os.path.join(folder, f".{name}.glasspool-replay")
        with ExitStack() as stack:
            self._draft = _claim(self._draft_path, wait)
            stack.callback(self._drop_draft)
            self._fd = os.open(path, os.O_RDWR)
            stack.callback(os.close, self._fd)
            self._searched = stack.enter_context(open(path, "rb"))
            self.close = stack.pop_all().close

    def lines(self) -> Iterator[FileLine]:
        """Yield the unread lines that are in the file by now. Each must be kept or erased."""
        with disk.locked(self._fd):
            return self._read(os.fstat(self._fd).st_size)

    def _read(self, end: int) -> Iterator[FileLine]:
        with open(self._fd, "rb", _BUFFER, closefd=False) as file:
            file.seek(self._offset)
            while self._offset < end and (raw := file.readline(end - self._offset)):
                text = raw.removeprefix(codecs.BOM_UTF8)
                offset = self._offset + len(raw) - len(text)
                self._offset += len(raw)
                self._number += 1
                if text.strip() and not text.startswith(_ERASING):
                    yield FileLine(self._number, offset, text.rstrip(b"\r\n"))
                else:
                    self.blanks = True

    def search(self, word: bytes) -> Iterator[bytes]:
        """Yield the lines that hold `word`, from where the last search ended."""
        for raw in self._searched:
            if word in raw:
                yield raw
            if not raw.endswith(b"\n"):  # A writer may be half-way through this line.
                self._searched.seek(-len(raw), os.SEEK_CUR)
                return

    def erase(self, line: FileLine) -> None:
        fd, offset, size = self._fd, line.offset, len(line.text)
        self.changed = True
        if os.pread(fd, size, offset) != line.text:
            self.fault = self._meddled()
            raise self.fault
        if offset // _PAGE == (offset + size - 1) // _PAGE:
            os.pwrite(fd, b" " * size, offset)
        else:
            os.pwrite(fd, _ERASING, offset)
            if os.pwrite(fd, b" " * (size - 1), offset + 1) == size - 1:
                os.pwrite(fd, b" ", offset)

    def keep(self, text: bytes) -> None:
        self.kept += 1
        self._buffer += text + b"\n"
        if len(self._buffer) > _BUFFER:
            self._flush()

    def _flush(self) -> None:
        try:
            if self.fault is None:
                disk.write_all(self._draft, self._buffer)
        except OSError as error:
            self.fault = error
            with suppress(OSError):
                os.ftruncate(self._draft, 0)  # This gives the space back to those who append.
        self._buffer = bytearray()

    def commit(self) -> None:
        """Put the draft, and every line not yet read, in the file's place. Or raise `OSError`."""
        self._catch_up(self.lines())  # Most lines are copied while others can still append.
        with disk.locked(self._fd):
            old, new = os.fstat(self._fd), os.fstat(self._draft)
            if old.st_size < self._offset or not disk.is_at(self._fd, self.path):
                raise self._meddled()
            if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                os.fchown(self._draft, old.st_uid, old.st_gid)
            os.fchmod(self._draft, stat.S_IMODE(old.st_mode))
            self._catch_up(self._read(old.st_size))
            os.replace(self._draft_path, self.path)
        with suppress(OSError):  # The draft is in place, even if the folder cannot be synced.
            disk.sync_folder(self.path)

    def _catch_up(self, lines: Iterator[FileLine]) -> None:
        for line in lines:
            self.keep(line.text)
        self._flush()
        if self.fault is not None:
            raise self.fault
        os.fsync(self._draft)

    def _meddled(self) -> OSError:
        return OSError(errno.ESTALE, "Something else changed the file during the replay", self.path)

    def _drop_draft(self) -> None:
        try:
            if disk.is_at(self._draft, self._draft_path):
                os.unlink(self._draft_path)
        finally:
            disk.unlock_and_close(self._draft)


def _claim(path: str, wait: Callable[[], object]) -> int:
    """Make a new draft and lock it. One that nobody has locked was left by a crash."""
    while True:
        try:
            fd, mine = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), True
        except FileExistsError:
            try:
                fd, mine = os.open(path, os.O_RDWR | os.O_NOFOLLOW), False
            except FileNotFoundError:
                continue
        with ExitStack() as stack:
            stack.callback(disk.unlock_and_close, fd)
            while not disk.try_lock(fd):
                wait()
            if disk.is_at(fd, path):
                if mine:
                    stack.pop_all()
                    return fd
                os.unlink(path)

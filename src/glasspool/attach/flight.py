"""A record on disk: a line that names the format, and then chunks, each compressed by itself.

Chunks are only appended, so a kill can tear the last one and no other. When the file reaches its
limit, a thinner copy replaces it in one step.
"""

import json
import math
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

FORMAT = "glasspool-record"
VERSION = 1
KEPT = 86_400.0  # seconds of history
MAX_BYTES = 1 << 20
DENSITY = 16  # moments kept for each doubling of age

#: The series of chunks. Each name of an event is a further series, so none crowds out another.
MOMENTS, POINTS, PROFILES, FIRST_EVENT = range(4)

_FIRST_LINE = f"{FORMAT} {VERSION}\n".encode()
_HEAD = struct.Struct("<dIBI")
_SHARE = {MOMENTS: 1.0, POINTS: 4.0, PROFILES: 0.25}


class Chunk(NamedTuple):
    time: float  # seconds since the epoch
    series: int
    rank: int  # of the chunks that are close in time, the highest is kept longest
    data: bytes

    @classmethod
    def of(cls, time: float, series: int, value: object, rank: int = 0) -> "Chunk":
        text = json.dumps(value, separators=(",", ":"))
        return cls(time, series, min(rank, 255), zlib.compress(text.encode(), 3))

    def value(self) -> Any:
        """Unpack the chunk. Raises `ValueError` if it is damaged."""
        try:
            return json.loads(zlib.decompress(self.data))
        except zlib.error:
            raise ValueError("a chunk fails its checksum") from None


def series_of(event_name: str) -> int:
    return max(FIRST_EVENT, zlib.crc32(event_name.encode()))


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"it is a record of format {version}, and this glasspool reads format {VERSION}"
        )


def parse(content: bytes) -> tuple[list[Chunk], bool]:
    """Split a record into chunks, and say if its end is torn. Raises `ValueError` for no record."""
    name, _, version = content[:40].partition(b"\n")[0].partition(b" ")
    if name != FORMAT.encode() or not version.isdigit():
        raise ValueError("it is not a glasspool record")
    check_version(int(version))
    chunks, at = [], len(_FIRST_LINE)
    while at + _HEAD.size <= len(content):
        time, series, rank, length = _HEAD.unpack_from(content, at)
        start = at + _HEAD.size
        if start + length > len(content) or not (length and 0 < time < 1e11):
            break
        chunks.append(Chunk(time, series, rank, content[start : start + length]))
        at = start + length
    return chunks, at != len(content)


def thin(chunks: Sequence[Chunk], density: float = DENSITY) -> list[Chunk]:
    """Keep fewer chunks the older they are, and the newest of each series but events.

    A slot is a power of two seconds wide and starts at a multiple of its width. So slots merge in
    pairs as they age, and thinning again and again keeps what thinning once would.
    """
    now = chunks[-1].time if chunks else 0.0
    seen: Counter[int] = Counter()
    slots: dict[object, int] = {}
    for index, chunk in reversed(list(enumerate(chunks))):
        age, newer = abs(now - chunk.time), seen[chunk.series]
        seen[chunk.series] += 1
        if chunk.series >= FIRST_EVENT:
            if newer < 4 * density and age < KEPT:
                slots[index] = index
        elif not newer:
            slots[index] = index
        elif age < KEPT:
            width = 2 ** int(math.log2(max(1.0, age / density / _SHARE[chunk.series])))
            slot = chunk.series, width, chunk.time // width
            if chunk.rank > chunks[slots.setdefault(slot, index)].rank:
                slots[slot] = index
    return [chunks[index] for index in sorted(slots.values())]


def append(path: str, chunks: Iterable[Chunk]) -> None:
    """Append all of `chunks` or raise `OSError`. The file is reopened, so forks inherit nothing."""
    with open(path, "a+b", buffering=0, opener=_private) as file:
        size, data = file.tell(), _pack(chunks)
        disk = os.fstatvfs(file.fileno())
        limit = min(MAX_BYTES, disk.f_blocks * disk.f_frsize // 256 or MAX_BYTES)
        if not size or size + len(data) > limit:  # a container's /dev/shm has only 64 MB
            file.seek(0)
            return _replace(path, (file.readall() or _FIRST_LINE) + data, limit // 2)
        if file.write(data) != len(data):
            file.truncate(size)
            raise OSError("the disk is full")


def _replace(path: str, content: bytes, limit: int) -> None:
    chunks, density = parse(content)[0], float(DENSITY)
    while len(content) > limit and density > 0.01:
        chunks = thin(chunks, density)
        content, density = _FIRST_LINE + _pack(chunks), density * 0.7
    try:
        with open(path + ".new", "wb", opener=_private) as file:
            file.write(content)
        os.replace(path + ".new", path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path + ".new")


def _pack(chunks: Iterable[Chunk]) -> bytes:
    return b"".join(_HEAD.pack(*chunk[:3], len(chunk.data)) + chunk.data for chunk in chunks)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)

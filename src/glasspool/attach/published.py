"""What a process publishes to its store, so that it can be watched from any machine."""

import base64
import json
import socket
import zlib
from dataclasses import dataclass, replace

from glasspool.attach.codec import plain, typed
from glasspool.attach.wire import Moment
from glasspool.model.events import Event

MAX_BYTES = 32 * 1024
MAX_UNPACKED = 4 << 20
RUNNING = 32  # the oldest jobs
EVENTS = 20
#: A summary has this many seconds of chart points, which a watcher appends to its own.
POINTS_FOR = 12.0

_FORMAT = "1:"  # then compressed JSON, in base64


@dataclass(frozen=True, slots=True)
class Summary:
    moment: Moment
    events: tuple[Event, ...] = ()


def pack(moment: Moment, events: tuple[Event, ...]) -> str:
    """Encode a summary, with as much of its detail as fits in `MAX_BYTES`."""
    shot = moment.snapshot
    # A reader counts the backlog itself, and only needs to know how this process is linked to it.
    links = tuple(replace(one, tasks={}) for one in shot.stats.sources)
    stats = replace(shot.stats, sources=links, limits=shot.stats.limits[:20])
    shot = replace(shot, host=socket.gethostname(), stats=stats)
    bare = replace(shot.brief(), stats=replace(stats, tasks={}, limits=(), holds=()))
    for summary in (
        Summary(replace(moment, snapshot=shot), tuple(x._replace(traceback=None) for x in events)),
        Summary(Moment(shot, (), (), (), ())),
        Summary(Moment(bare, (), (), (), ())),
    ):
        packed = zlib.compress(json.dumps(plain(summary), separators=(",", ":")).encode(), 3)
        if len(text := _FORMAT + base64.b64encode(packed).decode()) <= MAX_BYTES:
            return text
    return ""


def unpack(text: str) -> Summary | None:
    """Decode a summary. Returns None for one that is damaged, or of a later format."""
    try:
        packed = base64.b64decode(text.removeprefix(_FORMAT), validate=True)
        return typed(Summary, json.loads(zlib.decompressobj().decompress(packed, MAX_UNPACKED)))
    except (TypeError, ValueError, RecursionError, zlib.error):
        return None

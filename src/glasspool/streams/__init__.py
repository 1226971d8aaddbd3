"""Run a task for each entry of a Redis stream, on as many hosts as it takes."""

import glasspool.durable.redis_connection  # noqa: F401  (first, since it explains a missing redis-py)
from glasspool.streams.consumer import Consumer
from glasspool.streams.dead import StreamError
from glasspool.streams.message import Message

__all__ = ["Consumer", "Message", "StreamError"]

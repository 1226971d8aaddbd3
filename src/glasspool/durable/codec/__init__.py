"""A job's arguments and results as JSON, for the store, the checkpoint and the dead-letter file.

A value comes back exactly or is refused. Nothing is unpickled, and data never names code to import.
`values` walks a value, `tags` writes the standard types and `objects` the user's, `classes` reads
a function's annotations, and `identity` tells one function from another.
"""

from glasspool.durable.codec.calls import CallCodec, fingerprint
from glasspool.durable.codec.identity import function_id

__all__ = ["CallCodec", "fingerprint", "function_id"]

"""Moved to `glasspool.control.past`."""

from glasspool.control.past import Past, Record

__all__ = ["Past", "Record"]

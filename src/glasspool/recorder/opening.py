"""Moved to `glasspool.control.opening`."""

from glasspool.control.opening import ended, find, load, open_target, record_of

__all__ = ["ended", "find", "load", "open_target", "record_of"]

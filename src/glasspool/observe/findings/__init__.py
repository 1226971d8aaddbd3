"""Telling what is wrong with a pool from its recent past.

A detector reads a `Case` and returns a finding or None. The `Tracker` runs them all once a second,
and steadies their answers. The sentences are in `glasspool.observe.wording`.
"""

"""The engine, on the standard library alone. docs/internals.md follows one job through it."""

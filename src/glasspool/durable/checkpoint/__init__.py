"""The results of an `imap` in an SQLite file, so that a batch resumes where it stopped."""

from glasspool.durable.checkpoint.results import Checkpoint

__all__ = ["Checkpoint"]

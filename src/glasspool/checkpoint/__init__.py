"""The results of an `imap` in an SQLite file, so that a batch resumes where it stopped."""

from glasspool.checkpoint.results import Checkpoint
from glasspool.records.errors import CheckpointError

__all__ = ["Checkpoint", "CheckpointError"]

"""The results of an `imap` in an SQLite file, so that a batch resumes where it stopped."""

from glasspool.durable.checkpoint.results import Checkpoint
from glasspool.model.errors import CheckpointError

__all__ = ["Checkpoint", "CheckpointError"]

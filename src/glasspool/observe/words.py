"""The old name of `glasspool.wording.words`."""

from glasspool.wording.words import *  # noqa: F403

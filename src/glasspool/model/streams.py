"""The former name of `SourceStats`, for as long as the consumer imports it."""

from glasspool.model.sources import SourceStats

StreamStats = SourceStats

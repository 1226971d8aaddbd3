"""The former name of `SourceStats`, for as long as the store imports it."""

from glasspool.model.sources import SourceStats

StoreStats = SourceStats

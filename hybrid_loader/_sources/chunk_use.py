"""What a loader's reads tell the chunk cache."""

import dataclasses

from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._sources.chunk_cache import AccessPattern, ChunkCache
from hybrid_loader._sources.chunks import Reading


@dataclasses.dataclass(frozen=True)
class ChunkUse:
    """A loader's cache, and how its steps and its passes go through the chunks."""

    cache: ChunkCache
    in_steps: AccessPattern
    in_passes: AccessPattern
    in_parts: tuple[AccessPattern, ...] = ()
    """One for each source of a mixture, unless all are read at random."""

    def reading(self, series: Series) -> Reading:
        pattern = self.in_steps if series.purpose is Purpose.STEPS else self.in_passes
        return Reading(self.cache, self.cache.window(series, pattern), self.in_parts)

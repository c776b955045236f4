"""What a loader's reads tell the chunk cache."""

import dataclasses

from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._sources.chunk_cache import Access, ChunkCache
from hybrid_loader._sources.chunks import Reading


@dataclasses.dataclass(frozen=True)
class ChunkUse:
    cache: ChunkCache
    in_steps: Access
    in_passes: Access
    in_parts: tuple[Access, ...] = ()
    """For each source of a mixture, unless all are read at random."""

    def reading(self, series: Series) -> Reading:
        access = self.in_steps if series.purpose is Purpose.STEPS else self.in_passes
        return Reading(self.cache, self.cache.run(series, access), self.in_parts)

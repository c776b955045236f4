"""A data loader for JAX: the same batches as a Python iterator or inside `jit`."""

from hybrid_loader import datasets
from hybrid_loader._device import cpu_threads as _cpu_threads
from hybrid_loader._device.state import State
from hybrid_loader._device.transforms import DeviceMap, HostCallback
from hybrid_loader._host.by_length import by_length
from hybrid_loader._host.combined.concat import concat
from hybrid_loader._host.combined.mapped import mapped
from hybrid_loader._host.combined.mix import mix
from hybrid_loader._host.combined.pack import pack
from hybrid_loader._host.combined.split import split
from hybrid_loader._host.combined.subset import subset
from hybrid_loader._host.errors import RecordError
from hybrid_loader._host.formats.array_records import array_records
from hybrid_loader._host.formats.decode_image import DecodeImage
from hybrid_loader._host.formats.image_folder import image_folder
from hybrid_loader._host.formats.json_lines import json_lines
from hybrid_loader._host.formats.parquet import parquet
from hybrid_loader._host.formats.tar_shards import tar_shards
from hybrid_loader._host.reading.transforms import BatchMap, RandomMap
from hybrid_loader._host.sources.windows import windows
from hybrid_loader._host.stats import Stats
from hybrid_loader._loader.loader import Loader
from hybrid_loader._order.chunks import ChunkShuffle

_cpu_threads.reserve_spare_threads()

__all__ = [
    "BatchMap",
    "ChunkShuffle",
    "DecodeImage",
    "DeviceMap",
    "HostCallback",
    "Loader",
    "RandomMap",
    "RecordError",
    "State",
    "Stats",
    "array_records",
    "by_length",
    "concat",
    "datasets",
    "image_folder",
    "json_lines",
    "mapped",
    "mix",
    "pack",
    "parquet",
    "split",
    "subset",
    "tar_shards",
    "windows",
]

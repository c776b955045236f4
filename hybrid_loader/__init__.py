"""A data loader for JAX: the same batches as a Python iterator or inside `jit`."""

from hybrid_loader import datasets
from hybrid_loader._combine.concat import concat
from hybrid_loader._combine.mapped import mapped
from hybrid_loader._combine.mix import mix
from hybrid_loader._combine.pack import pack
from hybrid_loader._combine.split import split
from hybrid_loader._combine.subset import subset
from hybrid_loader._combine.windows import windows
from hybrid_loader._core.errors import RecordError, StorageError
from hybrid_loader._device import cpu_threads as _cpu_threads
from hybrid_loader._device.state import State
from hybrid_loader._device.transforms import DeviceMap, HostCallback
from hybrid_loader._engine.stats import Stats
from hybrid_loader._formats.array_records import array_records
from hybrid_loader._formats.image_folder import image_folder
from hybrid_loader._formats.json_lines import json_lines
from hybrid_loader._formats.megatron import megatron
from hybrid_loader._formats.parquet import parquet
from hybrid_loader._formats.tar_shards import tar_shards
from hybrid_loader._loader.loader import Loader
from hybrid_loader._order.by_length import by_length
from hybrid_loader._order.chunks import ChunkShuffle
from hybrid_loader._prepare.prepare import prepare
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.decode_image import DecodeImage
from hybrid_loader._transforms.host import BatchMap, RandomMap

_cpu_threads.reserve_spare_threads()

__all__ = [
    "BatchMap",
    "ChunkShuffle",
    "ChunkedSource",
    "DecodeImage",
    "DeviceMap",
    "HostCallback",
    "Loader",
    "RandomMap",
    "RecordError",
    "Source",
    "State",
    "Stats",
    "StorageError",
    "array_records",
    "by_length",
    "concat",
    "datasets",
    "image_folder",
    "json_lines",
    "mapped",
    "megatron",
    "mix",
    "pack",
    "parquet",
    "prepare",
    "split",
    "subset",
    "tar_shards",
    "windows",
]

"""Reading the one record from which a loader learns its shapes."""

import functools
import math
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np

from hybrid_loader._host.reading.first_record import candidates, probe
from hybrid_loader._host.reading.plan import Schemas
from hybrid_loader._host.sources.columns import Columns
from hybrid_loader._host.sources.detection import Source
from hybrid_loader._host.sources.records import Records
from hybrid_loader._host.sources.stream import Stream
from hybrid_loader._loader.options import Options

_GRACE_SECONDS = 0.5
"""Lets a search through failing records end by itself, with their error."""


def learn_form(source: Source, options: Options) -> Schemas:
    listed = isinstance(source, Records) and source.in_memory
    read = functools.partial(
        probe,
        _numbered_records(source, options),
        options.host,
        file_of=source.file_of,
        prebatched=options.batch_size is None,
        seed=options.seed,
        x64=bool(jax.dtypes.canonicalize_dtype(np.int64) == np.int64),
        skip=options.skip,
        deadline=time.monotonic() + (options.timeout or math.inf),
        in_memory=getattr(source, "dataset", None) if listed else None,
    )
    if options.timeout is None or not options.num_threads:
        return read()
    result: Future[Schemas] = Future()

    def run() -> None:
        try:
            result.set_result(read())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="hybrid-loader-probe", daemon=True).start()
    if not wait([result], min(options.timeout + _GRACE_SECONDS, threading.TIMEOUT_MAX)).done:
        raise TimeoutError(
            f"the first record did not come within timeout={options.timeout:g} s. Check the "
            "source, or raise timeout."
        )
    return result.result()


def _numbered_records(source: Source, options: Options) -> Iterable[tuple[int, Any]]:
    if isinstance(source, Stream):
        return source.peek()
    if isinstance(source, Columns) and not (options.host or source.ragged):
        return [(0, source.blank())]
    read = source.read_copies if options.host else source.read
    return ((index, next(read([index]))) for index in candidates(source.num_records))

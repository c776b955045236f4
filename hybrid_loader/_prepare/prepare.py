"""`hl.prepare`, which imports pyarrow only when called, since that is slow."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Literal

from hybrid_loader._combine.base import finite
from hybrid_loader._core.arguments import integer
from hybrid_loader._storage.folders import folder_at

if TYPE_CHECKING:
    from hybrid_loader._prepare.source import Prepared

_MOST_WORKERS = 1024


def prepare(
    source: Any,
    fn: Callable[[Any], Any],
    folder: str | os.PathLike[str],
    *,
    batched: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    num_workers: int = 0,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Prepared":
    """Runs `fn` over a finite source once, stores the results as Parquet, and returns them.

    The result is a source, in the order of the original. A later call opens what is stored, after
    it has checked that the source and `fn` still give the same. A call that was killed goes on
    where it stopped, and processes that call it on one folder at once share the work.

    Args:
        source: Any finite source.
        fn: It takes a record and returns one, or None to drop it.
        folder: A local folder or a URL. It must be new, empty, or made by an earlier call.
        batched: If true, `fn` takes a list of up to 1,000 neighbouring records, and returns any
            number of records: an iterable, a dict of columns, or a source such as `hl.pack`'s.
        on_error: With "skip", a record that raises is left out, and the result's `.skipped` lists
            its index.
        num_workers: The number of local processes. With 0, the work is done in this one.
        executor: A `concurrent.futures.Executor` to do the work, such as a Dask client's
            `get_executor()`. Its workers must reach the source and the folder.
        storage_options: Passed to fsspec if `folder` is a URL.
    """
    opened = finite(source, "the source of hl.prepare")
    if not callable(fn):
        raise TypeError(f"hl.prepare needs a function as its second argument, but got {fn!r}.")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path or a URL, but is {folder!r}.")
    if not isinstance(batched, bool):
        raise TypeError(f"batched must be True or False, but is {batched!r}.")
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', but is {on_error!r}.")
    num_workers = integer("num_workers", num_workers, 0, _MOST_WORKERS)
    if not isinstance(executor, Executor | None):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, but is a {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    if num_workers and executor:
        raise ValueError("num_workers and executor both say where the work runs. Pass only one.")
    from hybrid_loader._prepare.calls import Function
    from hybrid_loader._prepare.layout import Layout
    from hybrid_loader._prepare.run import Run

    layout = Layout(folder_at(folder, storage_options, what="hl.prepare"))
    run = Run(layout, opened, Function(fn, batched), skips=on_error == "skip")
    return run.result(num_workers, executor)

"""The part of a checkpoint that identifies its data and its process."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import digest
from hybrid_loader._sources.source import Source


@dataclasses.dataclass(frozen=True)
class DataCheck:
    """What a loader records about its data, and compares when it loads a checkpoint."""

    data: str | None
    """A digest of the source's fingerprint, if it has one."""
    name: str
    """The source's name, for error messages."""
    process: list[Any] | None
    """This process's index, seed and stream, if each process has a loader of its own."""

    @classmethod
    def of(cls, source: Source | None, first_record: str, options: Options) -> "DataCheck":
        """`source` is None for a stream, which is identified by its first record's digest."""
        found = None if source is None else source.fingerprint()
        if not isinstance(found, str | None):
            raise TypeError(f"fingerprint() must return a str or None, but returned {found!r}.")
        data = None if found is None else digest(found.encode(errors="surrogatepass"))
        process = None
        is_distributed = jax.distributed.is_initialized() and jax.process_count() > 1
        if is_distributed and not options.spans_processes:
            stream = first_record[:32] if source is None else None
            process = [jax.process_index(), options.seed, stream]
        return cls(data, "a stream" if source is None else repr(source)[:200], process)

    def keys(self) -> dict[str, Any]:
        entries = {"data": self.data, "process": self.process and list(self.process)}
        return {name: value for name, value in entries.items() if value}

    def check(self, saved: Mapping[str, Any]) -> None:
        if saved.get("data", self.data) != self.data:
            raise ValueError(
                f"the checkpoint was made on other data than {self.name}: its files, their order, "
                "the parts of a concat or mix, or a fingerprint() differ. Continuing would lose, "
                "repeat or leak records. Give the loader the same data in the same order, or pass "
                "check_data=False if you know that the data is the same."
            )
        match saved.get("process"), self.process:
            case [index, *theirs], [own_index, *own] if index != own_index and theirs != own:
                raise ValueError(
                    f"the checkpoint was saved by process {index}, whose loader had a different "
                    f"seed or stream than this one, process {own_index}. Orbax's JsonSave writes "
                    "only the checkpoint of process 0. Save one for each process, as "
                    "grain.checkpoint.CheckpointSave does, or pass check_data=False."
                )

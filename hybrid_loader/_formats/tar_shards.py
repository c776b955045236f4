"""Tar files whose members make up samples, by WebDataset's conventions."""

import collections
import dataclasses
import hashlib
import json
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedReader
from typing import Any

import numpy as np

from hybrid_loader._core import limits
from hybrid_loader._formats.file_index import Location, Scanner, index_files
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._storage.paths import Paths, find

_METADATA = re.compile(r"__[^/]*__(/|$)|(.*/)?__MACOSX/")
_HEADER_LIMIT = 2**24
"""The most bytes of one member's long name or extended attributes."""
_DIGESTED = 2**12
"""So many bytes of each member go into the fingerprint. They are fetched with its header."""
_SUSPECT_FIELDS = 10
"""So many fields with one ending were probably meant to be samples."""
_STOPS = 2**31
"""No field stops this far into its sample."""
_END_MARKER = 2 * tarfile.BLOCKSIZE


class TarShards(IndexedFiles):
    """The samples of several shards in turn.

    A record's label is the sample as JSON, with one number in the place of each field's bytes:
    their start times `_STOPS`, plus their stop. A pair of numbers is slower to parse.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return TarShards, (self._indexes,)

    def __repr__(self) -> str:
        return f"tar_shards({self._paths!r})"

    @staticmethod
    def _raw_records(contents: list[bytes], labels: Iterable[bytes]) -> list[tuple[bytes, bytes]]:
        return list(zip(contents, labels, strict=True))

    def _parse(self, raw_records: list[tuple[bytes, bytes]], indices: np.ndarray) -> list[Any]:
        samples = json.loads(b"[%s]" % b",".join([label for _, label in raw_records]))
        for (data, _), sample in zip(raw_records, samples, strict=True):
            for suffix, place in sample.items():
                if suffix != "__key__":
                    sample[suffix] = data[place // _STOPS : place % _STOPS]
        return samples

    def _place(self, label: bytes) -> str:
        members = json.loads(label)
        key = members.pop("__key__")
        endings = collections.Counter(suffix.rpartition(".")[2] for suffix in members)
        ((ending, count),) = endings.most_common(1)
        if count < _SUSPECT_FIELDS:
            return f"sample {key!r}"
        return (
            f"sample {key!r}, which has {count} fields that end in .{ending}, since a key ends at "
            "the first dot of a file name. If they are samples, write them without that dot"
        )


def tar_shards(paths: Paths, *, storage_options: Mapping[str, Any] | None = None) -> TarShards:
    """WebDataset shards as a source of samples such as `{"__key__": str, "jpg": bytes}`.

    The first use of a shard reads its headers, to build an index that is cached on disk.

    Args:
        paths: A path, folder, glob, range such as "shard-{000..012}.tar" or URL, or a list of
            those. A shard may be compressed with gzip, zstd, bzip2 or xz, and is then one chunk.
        storage_options: Passed to fsspec for URLs.
    """
    indexes, _ = index_files(find(paths, storage_options, what="hl.tar_shards"), _SCANNER)
    return TarShards(indexes)


def _scan(path: str, file: BufferedReader, notes: dict[str, Any]) -> Iterator[Location]:
    digest, has_members = hashlib.sha256(), False

    def digested(members: Iterator[tarfile.TarInfo]) -> Iterator[tarfile.TarInfo]:
        nonlocal has_members
        for member in members:
            has_members |= not member.isdir()
            if _is_field(member):
                digest.update(
                    b"%s\0%d\0" % (member.name.encode(errors="surrogateescape"), member.size)
                )
                digest.update(file.read(min(member.size, _DIGESTED)))
                yield member

    count = 0
    for members in _archives(path, file):
        for location in _samples(path, digested(members)):
            count += 1
            yield location
    if has_members and not count:
        raise ValueError(f"{path} holds no samples, whose members have names such as '001.jpg'.")
    notes["digest"] = digest.hexdigest()


def _is_field(member: tarfile.TarInfo) -> bool:
    stem, dot, _ = member.name.rpartition("/")[2].partition(".")
    return bool(stem and dot) and not member.isdir() and not _METADATA.match(member.name)


def _samples(path: str, members: Iterator[tarfile.TarInfo]) -> Iterator[Location]:
    seen: set[str] = set()
    key, start, stop, ranges = "", 0, 0, dict[str, int]()

    def sample() -> Location:
        return start, stop, json.dumps({"__key__": key, **ranges}, separators=(",", ":")).encode()

    for member in members:
        folder, slash, name = member.name.rpartition("/")
        stem, _, suffix = name.partition(".")
        where = f"{path}, member {member.name!r}"
        if not member.isreg() or member.issparse():
            raise ValueError(
                f"{where}: it is a link, a device or a sparse file. Write the shard with "
                "`tar --dereference --hard-dereference`, and without --sparse."
            )
        if folder + slash + stem != key:
            if ranges:
                yield sample()
            key, start, ranges = folder + slash + stem, member.offset_data, {}
            if key in seen:
                raise ValueError(
                    f"{where}: the sample {key!r} came earlier too. Give each sample its own "
                    "key, and keep its members together, as `tar --sort=name` does."
                )
            seen.add(key)
        if (suffix := suffix.lower()) in ranges or suffix == "__key__":
            raise ValueError(f"{where}: the sample has {suffix!r} already. Rename or drop one.")
        stop = member.offset_data + member.size
        if stop - start > limits.RECORD_LIMIT:
            raise ValueError(
                f"{where}: its sample takes {stop - start:,} bytes, and a record may take "
                f"{limits.RECORD_LIMIT:,}. Split it into smaller samples."
            )
        ranges[suffix] = (member.offset_data - start) * _STOPS + stop - start
    if ranges:
        yield sample()


def _archives(path: str, file: BufferedReader) -> Iterator[Iterator[tarfile.TarInfo]]:
    """The members of each archive in the file. There are several if they were joined with `cat`."""
    if not file.peek(1):
        raise ValueError(f"{path} is empty, which no tar file is. Copy or write it again.")
    while file.peek(1):
        yield _members(path, file)


def _members(path: str, file: BufferedReader) -> Iterator[tarfile.TarInfo]:
    start = file.tell()
    name = None
    try:
        with tarfile.TarFile(fileobj=_Headers(file), encoding="utf-8") as tar:  # type: ignore[arg-type]
            while member := tar.next():
                if member.size < 0:
                    raise tarfile.ReadError("a negative size")
                name = member.name
                yield member
            # tarfile takes a missing or damaged header for the end.
            file.seek(tar.offset)
        _pass_end(file, start)
    except (tarfile.TarError, OverflowError, RecursionError) as error:
        if name is None and not start:
            raise ValueError(
                f"{path} is not a tar file ({error}). Leave it out of the paths, as with a glob "
                "such as '*.tar'."
            ) from None
        where = f"at byte {start:,}" if name is None else f"in or after member {name!r}"
        raise ValueError(
            f"{path} is cut short or damaged, {where} ({error}). Copy or write it again, and "
            "close the writer."
        ) from None


def _pass_end(file: BufferedReader, start: int) -> None:
    """Reads the zeros that end the archive which began at `start`."""
    zeros = 0
    while (ahead := file.peek(1)) and not ahead[0]:
        zeros += len(file.read(len(ahead) - len(ahead.lstrip(b"\0"))))
    if not ahead:
        if zeros < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("no end marker")
        return
    # Zeros of another length than a writer leaves are a hole, in which samples were lost.
    padding = -(file.tell() - zeros + _END_MARKER - start) % tarfile.RECORDSIZE
    if zeros not in (_END_MARKER, _END_MARKER + padding):
        raise tarfile.ReadError("a bad header, or data after the end marker")


@dataclasses.dataclass
class _Headers:
    """The file as tarfile gets it, since tarfile would allocate whatever size a header claims."""

    file: BufferedReader

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _HEADER_LIMIT:
            raise tarfile.ReadError(f"a header of {size:,} bytes")
        return self.file.read(size)

    def seek(self, position: int) -> int:
        return self.file.seek(position)

    def tell(self) -> int:
        return self.file.tell()


_SCANNER = Scanner("tar shards 4", _scan)

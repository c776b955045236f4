"""Tar files whose members make up samples, by WebDataset's conventions."""

import collections
import hashlib
import json
import os
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedReader
from typing import Any

import numpy as np

from hybrid_loader._core import limits
from hybrid_loader._formats.file_index import Location, Scanner
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._formats.tar_members import Member, archives
from hybrid_loader._storage.index_cache import files_and_folder
from hybrid_loader._storage.paths import Paths, listed

_METADATA = re.compile(r"__[^/]*__(/|$)|(.*/)?__MACOSX/")
_DIGESTED = 2**12
"""How many of each member's first bytes go into the fingerprint."""
_CHECKED = 2**6
"""A read checks each member's header, which has its name and size, and this many of its bytes."""
_SUSPECT_FIELDS = 10
"""If a sample has this many fields with one ending, they were probably meant to be samples."""
_STOPS = 2**31
"""This is greater than the offset at which any field ends in its sample."""
_HEADER = tarfile.BLOCKSIZE


class TarShards(IndexedFiles):
    """The samples of several shards in turn.

    A record's bytes run from its first member's header to the end of its last member.
    Its label is the sample as JSON, with one number in the place of each field's bytes:
    their start times `_STOPS`, plus their stop. A pair of numbers is slower to parse.
    """

    def __repr__(self) -> str:
        return f"tar_shards({self._paths!r})"

    def _parse(self, raw_records: list[dict[str, Any]], indices: np.ndarray) -> list[Any]:
        return list(map(dict.copy, raw_records))  # The chunk cache may hold the originals.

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


def tar_shards(
    paths: Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    index_dir: str | os.PathLike[str] | None = None,
) -> TarShards:
    """WebDataset shards as a source of samples such as `{"__key__": str, "jpg": bytes}`.

    When the samples are first counted or read, each shard's headers are read to build its index,
    which is then kept on disk.

    Args:
        paths: A path, folder, glob, range such as "shard-{000..012}.tar" or URL, or a list of
            those. A shard may be compressed with gzip, zstd, bzip2 or xz, and is then one chunk.
        storage_options: Passed to fsspec for URLs. `index_dir` gets them too, unless the files
            are at URLs of another kind.
        index_dir: A folder or URL in which hosts share the indexes, in place of their own caches.
    """
    paths = listed(paths, what := "hl.tar_shards")
    return TarShards(*files_and_folder(paths, index_dir, storage_options, what), _SCANNER)


def _unpack(contents: list[bytes], labels: Iterable[bytes]) -> tuple[list[Any], list[int]]:
    samples, checksums, crc32 = json.loads(b"[%s]" % b",".join(labels)), [], zlib.crc32
    for data, sample in zip(contents, samples, strict=True):
        checksum = 0
        for suffix, place in sample.items():
            if suffix != "__key__":
                start, stop = place // _STOPS, place % _STOPS
                sample[suffix] = data[start:stop]
                stop = stop if stop - start < _CHECKED else start + _CHECKED
                checksum ^= crc32(data[start - _HEADER : stop])
        checksums.append(checksum)
    return samples, checksums


def _scan(path: str, file: BufferedReader, notes: dict[str, Any]) -> Iterator[Location]:
    digest, has_members = hashlib.sha256(), False

    def fields(members: Iterator[Member]) -> Iterator[tuple[tarfile.TarInfo, int]]:
        """Each member that is a field of a sample, with its checksum."""
        nonlocal has_members
        for member, header in members:
            has_members |= not member.isdir()
            if _is_field(member):
                digest.update(
                    b"%s\0%d\0" % (member.name.encode(errors="surrogateescape"), member.size)
                )
                digest.update(data := file.read(min(member.size, _DIGESTED)))
                yield member, zlib.crc32(header + data[:_CHECKED])

    count = 0
    for members in archives(path, file):
        for location in _samples(path, fields(members)):
            count += 1
            yield location
    if has_members and not count:
        raise ValueError(f"{path} holds no samples, whose members have names such as '001.jpg'.")
    notes["digest"] = digest.hexdigest()


def _is_field(member: tarfile.TarInfo) -> bool:
    stem, dot, _ = member.name.rpartition("/")[2].partition(".")
    return bool(stem and dot) and not member.isdir() and not _METADATA.match(member.name)


def _samples(path: str, members: Iterator[tuple[tarfile.TarInfo, int]]) -> Iterator[Location]:
    seen: set[str] = set()
    key, start, stop, checksum, ranges = "", 0, 0, 0, dict[str, int]()

    def sample() -> Location:
        label = json.dumps({"__key__": key, **ranges}, separators=(",", ":"))
        return start, stop, checksum, label.encode()

    for member, member_checksum in members:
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
            key, checksum, ranges = folder + slash + stem, 0, {}
            start = member.offset_data - _HEADER
            if key in seen:
                raise ValueError(
                    f"{where}: the sample {key!r} came earlier too. Give each sample its own "
                    "key, and keep its members together, as `tar --sort=name` does."
                )
            seen.add(key)
        if (suffix := suffix.lower()) in ranges or suffix == "__key__":
            raise ValueError(f"{where}: the sample has {suffix!r} already. Rename or drop one.")
        stop = member.offset_data + member.size
        if (size := stop - start - _HEADER) > limits.RECORD_LIMIT:
            raise ValueError(
                f"{where}: its sample takes {size:,} bytes, and a record may take "
                f"{limits.RECORD_LIMIT:,}. Split it into smaller samples."
            )
        ranges[suffix] = (member.offset_data - start) * _STOPS + stop - start
        checksum ^= member_checksum
    if ranges:
        yield sample()


_SCANNER = Scanner("tar shards 5", _scan, _unpack, parses_everything=False)

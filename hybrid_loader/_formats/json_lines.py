"""Files with one JSON value on each line."""

import codecs
import hashlib
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedReader
from typing import Any, NamedTuple

import jax
import numpy as np

from hybrid_loader._core import limits
from hybrid_loader._formats import json_numbers
from hybrid_loader._formats.file_index import Indexed, Location, Scanner
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._storage.files import File
from hybrid_loader._storage.folders import Folder
from hybrid_loader._storage.index_cache import files_and_folder
from hybrid_loader._storage.paths import Paths, listed

_TRIAL = 100
"""A file is refused if its first line, and most of this many first lines, are not JSON."""
_DESCRIPTION = re.compile(
    r"_?(meta(data)?|manifest|config|info|stat[es]|schema|index|features)\.json"
)
_decode = json.JSONDecoder().raw_decode


class JsonLines(IndexedFiles):
    """The parsed lines of several files in turn. A record's label is its line's number."""

    def __init__(self, files: list[File], index_folder: Folder | None, paths: list[str]) -> None:
        super().__init__(files, index_folder, _SCANNER)
        self._suspects = _possible_descriptions(files, paths)
        x64 = jax.config.read("jax_enable_x64")
        self._float_bits = json_numbers.FLOAT64_BITS if x64 else json_numbers.FLOAT32_BITS

    def __repr__(self) -> str:
        return f"json_lines({self._paths!r})"

    def _take_notes(self, found: list[Indexed]) -> None:
        for index, _ in found:
            if index.file.path in self._suspects and sum(x.records for x in index.chunks) == 1:
                raise ValueError(
                    f"{index.file.path} is one JSON value, and seems to describe the files beside "
                    "it. Leave it out, as with a glob such as '*.jsonl', or if it is data, list it "
                    "by name."
                )
        notes = [notes for _, notes in found]
        self._all_valid = not any("has bad lines" in x for x in notes)
        self._mixed_fields = json_numbers.mixed_fields(notes)

    def _parse(self, lines: list[bytes], indices: np.ndarray) -> list[Any]:
        # Parsing all lines as one array is faster, but two bad lines could join into a valid one.
        if self._all_valid and len(lines) > 1:
            records = _parse_line(b"[%s]" % b",".join(lines))
        else:
            records = list(map(self._parse_alone, lines, indices.tolist()))
        for field, kind in self._mixed_fields:
            records = [json_numbers.make_floats(x, field, kind, self._float_bits) for x in records]
        return records

    def _parse_alone(self, line: bytes, index: int) -> Any:
        try:
            return _parse_line(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.file_of(index)}, {self.place_of(index)}: {error}") from None

    def _place(self, label: bytes) -> str:
        return f"line {int(label)}"


def json_lines(
    paths: Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    index_dir: str | os.PathLike[str] | None = None,
) -> JsonLines:
    """JSON lines files as a source whose records are the parsed lines.

    When the records are first counted or read, each file is parsed once to build its index, which
    is then kept on disk.

    Args:
        paths: A path, folder, glob or URL, or a list of those. A file may be compressed with
            gzip, zstd, bzip2 or xz, and is then one chunk.
        storage_options: Passed to fsspec for URLs. `index_dir` gets them too, unless the files
            are at URLs of another kind.
        index_dir: A folder or URL in which hosts share the indexes, in place of their own caches.
    """
    paths = listed(paths, what := "hl.json_lines")
    return JsonLines(*files_and_folder(paths, index_dir, storage_options, what), paths)


def _possible_descriptions(files: list[File], paths: list[str]) -> set[str]:
    """The files, such as `metadata.json`, that are taken for descriptions if they have one line."""
    named = {path.partition("?")[0].rpartition("/")[2] for path in paths}
    names = {file.path: os.path.basename(file.path) for file in files if file.size}
    all_json = all(name.endswith(".json") for name in names.values())
    return {
        path
        for path, name in names.items()
        if len(names) > 1 and name.endswith(".json") and name not in named
        if not all_json or _DESCRIPTION.fullmatch(name)
    }


def _parse_line(data: bytes) -> Any:
    try:
        text = data.decode()
        value, end = _decode(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"the line is not UTF-8, at byte {error.start + 1}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"the line is not JSON ({error.msg}: character {error.pos + 1})") from None
    if end < len(text):
        if text[end] == "\r":
            raise ValueError("its lines end in a carriage return alone, and not in LF or CRLF")
        raise ValueError(f"the line goes on after its JSON value, at character {end + 1}")
    return value


class _TrialLine(NamedTuple):
    number: int
    start: bytes
    error: Exception | None


def _scan(path: str, file: BufferedReader, notes: dict[str, Any]) -> Iterator[Location]:
    start = file.peek(512)[:512]
    if start.startswith(b"PK\x03\x04") or start[257:].startswith((b"ustar\0", b"ustar  \0")):
        raise ValueError(
            f"{path} is a tar or zip archive, not JSON lines. Unpack it, and give the files in it."
        )
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start[:4]:
        raise ValueError(f"{path} is UTF-16 or binary, not JSON lines. Save it as UTF-8.")
    survey, digest = json_numbers.Survey(), hashlib.sha256()
    trial: list[_TrialLine] = []
    for number, offset, text, is_ended in _lines(path, file):
        error = None
        try:
            survey.add(_parse_line(text))
        except (ValueError, RecursionError) as raised:
            error, notes["has bad lines"] = raised, True
        if len(trial) < _TRIAL:
            trial.append(_TrialLine(number, text[:64], error))
            if len(trial) == _TRIAL or not is_ended:
                _check_kind(path, trial)
        if error and not is_ended:
            raise ValueError(
                f"{path} is cut short at line {number}: {error}. Copy or write it again, or "
                "delete that line."
            )
        digest.update(text + b"\n")
        yield offset, offset + len(text), zlib.crc32(text), b"%d" % number
    if trial:
        _check_kind(path, trial)
    notes.update(survey.notes(), digest=digest.hexdigest())


def _lines(path: str, file: BufferedReader) -> Iterator[tuple[int, int, bytes, bool]]:
    """For each line that is not blank: its number, offset and text, and whether it is ended."""
    offset, limit = 0, limits.RECORD_LIMIT
    for number in itertools.count(1):
        if not (line := file.readline(limit + 1)):
            return
        if len(line) > limit:
            raise ValueError(
                f"{path}, line {number}: it is longer than the {limit:,} bytes that a record "
                "may take. Write one record on each line."
            )
        offset += len(line)
        rest = line.removeprefix(codecs.BOM_UTF8).lstrip()  # `cat` leaves marks inside a file.
        if text := rest.rstrip():
            yield number, offset - len(rest), text, line.endswith(b"\n")


def _check_kind(path: str, trial: list[_TrialLine]) -> None:
    """Raises if the file's first lines show that it is not JSON lines."""
    number, first, error = trial[0]
    start = b"".join(first.split())
    is_array = start.startswith(b"[{") or (start.startswith(b"[") and path.endswith(".json"))
    if start in (b"[", b"{") or (is_array and (error or len(trial) == 1)):
        raise ValueError(
            f"{path} is one JSON document, not JSON lines. Pass json.load(file) to the loader, "
            "or write one record on each line, as `jq -c '.[]'` does."
        )
    if error and 2 * sum(x.error is not None for x in trial) > len(trial):
        raise ValueError(
            f"{path} is not a JSON lines file. At line {number}, {error}. Leave it out of the "
            "paths, as with a glob such as '*.jsonl'."
        )


def _unpack(lines: list[bytes], labels: Iterable[bytes]) -> tuple[list[bytes], list[int]]:
    """The lines stay unparsed, since they are then smaller, and a bad one fails alone."""
    return lines, list(map(zlib.crc32, lines))


_SCANNER = Scanner("json lines 6", _scan, _unpack, parses_everything=True)

"""Files with one JSON value on each line."""

import codecs
import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BufferedReader
from typing import Any

import jax

from hybrid_loader._core import limits
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._formats import json_numbers
from hybrid_loader._formats.file_index import FileIndex, Found, Layout
from hybrid_loader._formats.indexed_files import IndexedFiles, index_files
from hybrid_loader._storage.paths import Paths, find

_TRIAL = 100
"""If the first line is not JSON, nor are most of so many, the file is of another kind."""
_decode = json.JSONDecoder().raw_decode


class JsonLines(IndexedFiles):
    """The parsed lines of several files in turn. A record's label is its line's number."""

    def __init__(
        self,
        indices: Sequence[FileIndex],
        all_valid: bool,
        mixed: Sequence[json_numbers.Field],
        rounded: Mapping[int, json_numbers.Rounded],
    ) -> None:
        super().__init__(indices)
        self._all_valid, self._mixed, self._rounded = all_valid, mixed, rounded

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonLines, (self._indices, self._all_valid, self._mixed, self._rounded)

    def __repr__(self) -> str:
        return f"json_lines({self._paths!r})"

    def check_plain(self, x64: bool) -> None:
        if found := self._rounded.get(json_numbers.FLOAT64 if x64 else json_numbers.FLOAT32):
            field = "".join(f"[{key!r}]" for key in found.field)
            raise MismatchError(
                f"{found.path}, line {found.line}: record{field} holds floats and the integer "
                f"{found.value}, which float{64 if x64 else 32} would round. Convert or drop it "
                f"in a record transform{'' if x64 else ', or turn on jax_enable_x64'}."
            )

    def _parse(self, contents: list[bytes], labels: Iterable[bytes]) -> list[Any]:
        if self._all_valid:  # Joined, two bad lines could make a good one.
            records = _parse_line(b"[%s]" % b",".join(contents))
        else:
            records = list(map(_parse_line, contents))
        for field in self._mixed:
            records = [json_numbers.promote(record, field) for record in records]
        return records

    def _place(self, label: bytes) -> str:
        return f"line {int(label)}"


def json_lines(paths: Paths, *, storage_options: Mapping[str, Any] | None = None) -> JsonLines:
    """JSON lines files as a source whose records are the parsed lines.

    The first use of a file reads all of it, to build an index that is cached on disk.

    Args:
        paths: A path, folder, glob or URL, or a list of those. A file may be compressed with
            gzip, zstd, bzip2 or xz, and is then one chunk.
        storage_options: Passed to fsspec for URLs.
    """
    files = find(paths, storage_options, what="hl.json_lines")
    indices, notes = index_files(files, _LAYOUT)
    all_valid = not any("has bad lines" in x for x in notes)
    source = JsonLines(
        indices, all_valid, *json_numbers.combine(notes, [file.path for file in files])
    )
    try:
        source.check_plain(jax.config.read("jax_enable_x64"))
    except MismatchError as error:  # A loader with transforms does not ask.
        warnings.warn(str(error), stacklevel=2)
    return source


def _parse_line(data: bytes) -> Any:
    try:
        text = data.decode()
        value, end = _decode(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"the line is not UTF-8, at byte {error.start + 1}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"the line is not JSON ({error.msg}: character {error.pos + 1})") from None
    if end < len(text):
        raise ValueError(f"the line goes on after its JSON value, at character {end + 1}")
    return value


def _scan(path: str, stream: BufferedReader, notes: dict[str, Any]) -> Iterator[Found]:
    start = stream.peek(4)[:4]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start:
        raise ValueError(f"{path} is UTF-16 or binary, not JSON lines. Save it as UTF-8.")
    survey, trial = json_numbers.Survey(), list[tuple[int, bytes, Exception | None]]()
    for number, offset, text, is_ended in _lines(path, stream):
        error = None
        try:
            survey.add(_parse_line(text), number)
        except (ValueError, RecursionError) as raised:
            error, notes["has bad lines"] = raised, True
        if len(trial) < _TRIAL:
            trial.append((number, b"" if trial else text[:64], error))
            if len(trial) == _TRIAL or not is_ended:
                _check_kind(path, trial)
        if error and not is_ended:
            raise ValueError(
                f"{path} is cut short at line {number}: {error}. Copy or write it again, or "
                "delete that line."
            )
        yield offset, offset + len(text), b"%d" % number
    if trial:
        _check_kind(path, trial)
    notes.update(survey.notes())


def _lines(path: str, stream: BufferedReader) -> Iterator[tuple[int, int, bytes, bool]]:
    """For each line that is not blank: its number, offset and text, and whether it is ended."""
    offset, limit = 0, limits.RECORD_LIMIT
    for number in itertools.count(1):
        if not (line := stream.readline(limit + 1)):
            return
        if len(line) > limit:
            raise ValueError(
                f"{path}, line {number}: it is longer than the {limit:,} bytes that a record "
                "may take. Write one record on each line."
            )
        offset += len(line)
        rest = line.removeprefix(codecs.BOM_UTF8).lstrip()  # Joined files have several marks.
        if text := rest.rstrip():
            yield number, offset - len(rest), text, line.endswith(b"\n")


def _check_kind(path: str, trial: list[tuple[int, bytes, Exception | None]]) -> None:
    """Refuses a file that its first lines show to be something else."""
    number, first, error = trial[0]
    start = b"".join(first.split())
    is_array = start.startswith(b"[{") or (start.startswith(b"[") and path.endswith(".json"))
    if start in (b"[", b"{") or (is_array and (error or len(trial) == 1)):
        raise ValueError(
            f"{path} is one JSON document, not JSON lines. Pass json.load(file) to the loader, "
            "or write one record on each line, as `jq -c '.[]'` does."
        )
    if error and 2 * sum(x[2] is not None for x in trial) > len(trial):
        raise ValueError(
            f"{path} is not a JSON lines file. At line {number}, {error}. Leave it out of the "
            "paths, as with a glob such as '*.jsonl'."
        )


_LAYOUT = Layout("json lines 2", _scan)

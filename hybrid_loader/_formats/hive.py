"""The columns that folders such as `year=2024` stand for."""

import itertools
import re
from collections.abc import Sequence
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"

Keys = dict[str, int | str | None]


def partition_keys(paths: Sequence[str]) -> list[Keys]:
    """The keys of each file. A key is an integer in all of them, or else a string in all."""
    folders = list(map(_folders, paths))
    levels = zip(*folders, strict=False)
    shared = [x[0] for x in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
    # A folder above the table's root, as in `lr=0.1/data/year=2024`, is not a column.
    start = len(shared) - len(list(itertools.takewhile(_is_key, reversed(shared))))
    found: list[Keys] = []
    for names in folders:
        pairs = (name.split("=", 1) for name in names[start:] if _is_key(name))
        found.append({unquote(key): None if x == _NULL else unquote(x) for key, x in pairs})
    for key in {key for keys in found for key in keys}:
        texts = {str(keys[key]) for keys in found if keys.get(key) is not None}
        numbers = {int(text) for text in texts if re.fullmatch(r"-?[0-9]{1,18}", text)}
        if len(numbers) == len(texts):  # "1" beside "01" must stay two values.
            for keys in found:
                if (text := keys.get(key)) is not None:
                    keys[key] = int(text)
    return found


def _folders(path: str) -> list[str]:
    if re.match(r"https?://", path):
        return [unquote(name) for name in path.partition("?")[0].split("/")[:-1]]
    return path.split("/")[:-1]


def _is_key(name: str) -> bool:
    return name.find("=") > 0

"""The files of a prepared folder, which "The folder's format" in docs/prepare.md describes."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

from hybrid_loader._storage.folders import Folder

VERSION = 1
PLAN, CHECK, MANIFEST = "plan.json", "check.json", "manifest.json"
OWN_FOLDER = "_prepare"
"""Readers of Parquet folders ignore a name that starts with an underscore."""
PART = re.compile(r"(\d{7})-\d{4,}-[0-9a-f]{16}\.parquet")
NAME_KEY = b"hybrid_loader.name"
"""A part's footer holds its own name under this key, so that a swapped file is noticed."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each file lies. The Parquet files, called parts, are in `root` itself."""

    root: Folder

    @property
    def own(self) -> Folder:
        return self.root / OWN_FOLDER

    @property
    def units(self) -> Folder:
        return self.own / "units"

    @property
    def lengths(self) -> Folder:
        return self.own / "lengths"

    @property
    def indexes(self) -> Folder:
        return self.own / "indexes"

    def read(self, folder: Folder, name: str) -> dict[str, Any] | None:
        """One of our JSON files, or None if it does not exist."""
        if (data := folder.read(name)) is None:
            return None
        try:
            content = json.loads(data)
            version = content["version"]
        except (ValueError, TypeError, KeyError):
            raise self.refusal(f"holds a damaged {folder.path}/{name}") from None
        if version != VERSION:
            raise ValueError(
                f"{self.root.path} is in version {version} of hl.prepare's format, but this "
                f"release reads version {VERSION}. Upgrade hybrid-loader, or use another folder."
            )
        return dict(content)

    def require(self, folder: Folder, name: str) -> dict[str, Any]:
        if (content := self.read(folder, name)) is None:
            raise self.refusal(f"has lost {folder.path}/{name}")
        return content

    def write(self, folder: Folder, name: str, content: dict[str, Any]) -> None:
        text = json.dumps({"version": VERSION, **content}, separators=(",", ":"))
        folder.write(name, text.encode())

    def refusal(self, finding: str) -> ValueError:
        return ValueError(
            f"{self.root.path} {finding}. Give hl.prepare another folder, or delete this one."
        )

    def refuse_foreign(self, names: Iterable[str]) -> None:
        """Raises if there are any names, other than hidden ones such as a file browser leaves."""
        if found := [x for x in names if not x.startswith(".") and x != "lost+found"]:
            others = f" and {len(found) - 1} more" if len(found) > 1 else ""
            raise ValueError(
                f"{self.root.path} holds {found[0]}{others}, which hl.prepare did not write for "
                "this result. Give it another folder that is new or empty, or move those files."
            )


def unit_name(unit: int) -> str:
    return f"{unit:07}.json"


def part_name(unit: int, number: int, digest: str) -> str:
    """The names sort in the order of the records. A part of other records has another name."""
    return f"{unit:07}-{number:04}-{digest[:16]}.parquet"


def lengths_name(part: str) -> str:
    return part.removesuffix(".parquet") + ".npy"

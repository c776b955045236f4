"""Refusing to join image folders in which one label means different classes."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from hybrid_loader._combine.base import Combined
from hybrid_loader._formats.image_folder import ImageFolder
from hybrid_loader._sources.source import Source


def check_same_classes(parts: Mapping[Any, Source], caller: str) -> None:
    """Raises if two lists of classes disagree on a label. One list may be a prefix of another."""
    found = [(key, classes) for key, source in parts.items() for classes in _classes(source)]
    found.sort(key=lambda entry: len(entry[1]))
    for (key, classes), (other_key, others) in itertools.pairwise(found):
        for label, (name, other) in enumerate(zip(classes, others, strict=False)):
            if name != other:
                raise ValueError(
                    f"the image folders of {caller} have different classes: the label {label} is "
                    f"{name!r} in part {key!r}, but {other!r} in part {other_key!r}. Pass the same "
                    "classes= to each hl.image_folder. Or renumber the labels with hl.mapped, and "
                    "set `.classes` on its result: to the shared list, or to None if you use no "
                    "labels."
                )


def _classes(source: Source) -> Iterator[list[Any]]:
    """The classes of each image folder in a source, or those that the user set on a wrapper."""
    if isinstance(source, ImageFolder | Combined) and hasattr(source, "classes"):
        if source.classes is not None:
            yield list(source.classes)
        return
    for inner in source.inner_sources():
        yield from _classes(inner)

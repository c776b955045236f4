"""Decoding the Pillow images that the user keeps in a list, so that they can be copied."""

import dataclasses
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

_decoding = threading.Lock()


def holds_images(record: Any) -> bool:
    return "PIL.Image" in sys.modules and any(True for _ in _images(record))


def decode_images(records: Any) -> None:
    """`copy_record` does not copy an undecoded image, so a transform could change the user's."""
    with _decoding:  # Two threads must not read one image's file at once.
        for image in _images(records):
            if not getattr(image, "is_animated", False):
                image.load()


def _images(node: Any) -> Iterator[Any]:
    if isinstance(node, sys.modules["PIL.Image"].Image):
        yield node
        return
    if isinstance(node, types.SimpleNamespace):
        node = vars(node)
    elif dataclasses.is_dataclass(type(node)):
        node = [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    if isinstance(node, dict | list | tuple):
        for item in node.values() if isinstance(node, Mapping) else node:
            yield from _images(item)

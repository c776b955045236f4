"""The record transform from an encoded image to an array of one size."""

import copy
import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import grain
import numpy as np

from hybrid_loader._core import extras
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._transforms.image_crops import center_box, random_box


class DecodeImage(grain.transforms.RandomMap):
    """A record transform that decodes an image, and crops it to `uint8[height, width, 3]`.

    The image is encoded bytes, Hugging Face's `{"bytes": ...}` or a PIL image. It comes out
    antialiased, upright by its EXIF, and with any transparency over white. With no random
    option, the transform is also a plain function of a record.

    Args:
        size: `(height, width)`, or one int for both.
        key: Where the image is in a dict, tuple or dataclass. The rest of the record is kept.
            A record that is only an image needs none.
        crop: "center" for the largest centred crop of the aspect of `size`, or "random" for
            8 to 100% of the area at an aspect of 3/4 to 4/3.
        flip: Whether to mirror half of the images, at random, from left to right.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        key: str | int = "image",
        crop: Literal["center", "random"] = "center",
        flip: bool = False,
    ) -> None:
        self._size = _height_and_width(size)
        if not isinstance(key, str | numbers.Integral):
            raise TypeError(f"key must be a name or a position, but is {key!r}.")
        if crop not in ("center", "random"):
            raise ValueError(f"crop must be 'center' or 'random', but is {crop!r}.")
        if not isinstance(flip, bool | np.bool_):
            raise TypeError(f"flip must be True or False, but is {flip!r}.")
        self._key, self._crop, self._flip = key, crop, bool(flip)
        _module("image_pixels")
        if self._size[0] * self._size[1] > (limit := _module("image_files").PIXEL_LIMIT):
            raise ValueError(f"size is {size!r}, but an image may have at most {limit:,} pixels.")

    def __repr__(self) -> str:
        options = f"key={self._key!r}, crop={self._crop!r}, flip={self._flip}"
        return f"DecodeImage({self._size}, {options})"

    @property
    def is_random(self) -> bool:
        return self._crop == "random" or self._flip

    def __call__(self, record: Any) -> Any:
        if self.is_random:
            raise MismatchError(
                f"{self!r} needs random numbers. Put it in a loader's transforms, or call its "
                "random_map(record, rng)."
            )
        return self.random_map(record, None)

    def random_map(self, record: Any, rng: Any) -> Any:
        return _replace(record, self._key, lambda value: self._decode(value, rng))

    def _decode(self, value: Any, rng: np.random.Generator) -> np.ndarray:
        height, width = self._size
        picture = _module("image_pixels").Picture(value)
        if self._crop == "random":
            box = random_box(picture.width, picture.height, rng)
        else:
            box = center_box(picture.width, picture.height, width / height)
        return picture.render(box, width, height, self._flip and rng.random() < 0.5)


@functools.cache
def _module(name: str) -> Any:
    """Imports a module of ours that needs the `images` extra."""
    return extras.require(f"{__package__}.{name}", "images", "hl.DecodeImage")


def _height_and_width(size: Any) -> tuple[int, int]:
    pair = tuple(size) if np.iterable(size) and not isinstance(size, str) else (size, size)
    if len(pair) != 2 or not all(np.issubdtype(type(x), np.integer) for x in pair):
        raise TypeError(f"size must be an int or a pair (height, width), but is {size!r}.")
    if min(pair) < 1:
        raise ValueError(f"size must be at least 1, but is {size!r}.")
    return int(pair[0]), int(pair[1])


def _replace(record: Any, key: Any, change: Callable[[Any], Any]) -> Any:
    """A new record of the same kind, with `change` applied to the value at the key."""
    keys: list[Any]
    if isinstance(record, Mapping):
        if key in record:
            return {**record, key: change(record[key])}
        keys = list(record)
    elif isinstance(record, tuple | list):
        names = list(record._asdict()) if hasattr(record, "_asdict") else []
        position = names.index(key) if key in names else key
        if not isinstance(position, str) and -len(record) <= position < len(record):
            items = list(record)
            items[position] = change(items[position])
            return type(record)(*items) if names else type(record)(items)
        keys = list(names or range(len(record)))
    elif dataclasses.is_dataclass(record):
        keys = [field.name for field in dataclasses.fields(record)]
        if key in keys:
            new = copy.copy(record)  # `dataclasses.replace` would run `__post_init__` again.
            object.__setattr__(new, key, change(getattr(record, key)))
            return new
    else:
        return change(record)
    raise MismatchError(
        f"hl.DecodeImage looks for the image at key={key!r}, but the record has {keys}. "
        "Pass one of those as key."
    )

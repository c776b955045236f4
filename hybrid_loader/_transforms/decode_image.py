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

_SCALE = 0.08, 1.0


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
            a random one at an aspect of 3/4 to 4/3.
        flip: Whether to mirror half of the images, at random, from left to right.
        scale: The least and the most of the image's area that a random crop covers.
        crop_fraction: The sides of a centre crop, as a fraction of the largest one's. The usual
            evaluation takes 0.875.
        masks: The keys of segmentation masks. Each gets the image's own orientation, crop and flip,
            by nearest neighbour, and becomes `int32[height, width]` class ids.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        key: str | int = "image",
        crop: Literal["center", "random"] = "center",
        flip: bool = False,
        scale: tuple[float, float] = _SCALE,
        crop_fraction: float = 1.0,
        masks: Sequence[str | int] = (),
    ) -> None:
        self._size = _height_and_width(size)
        if not isinstance(key, str | numbers.Integral):
            raise TypeError(f"key must be a name or a position, but is {key!r}.")
        if crop not in ("center", "random"):
            raise ValueError(f"crop must be 'center' or 'random', but is {crop!r}.")
        if not isinstance(flip, bool | np.bool_):
            raise TypeError(f"flip must be True or False, but is {flip!r}.")
        self._key, self._crop, self._flip = key, crop, bool(flip)
        self._scale, self._masks = _checked_scale(scale), _checked_masks(masks, key)
        self._crop_fraction = _fraction("crop_fraction", crop_fraction)
        if crop == "center" and self._scale != _SCALE:
            raise ValueError("scale needs crop='random'. For a centre crop, use crop_fraction.")
        if crop == "random" and self._crop_fraction != 1:
            raise ValueError("crop_fraction needs crop='center'. For a random crop, use scale.")
        _module("image_pixels")
        if self._size[0] * self._size[1] > (limit := _module("image_files").PIXEL_LIMIT):
            raise ValueError(f"size is {size!r}, but an image may have at most {limit:,} pixels.")

    def __repr__(self) -> str:
        options = f"key={self._key!r}, crop={self._crop!r}, flip={self._flip}"
        options += f", scale={self._scale}" if self._scale != _SCALE else ""
        options += f", crop_fraction={self._crop_fraction}" if self._crop_fraction != 1 else ""
        options += f", masks={self._masks}" if self._masks else ""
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
        height, width = self._size
        value, replace = _find(record, self._key, "key")
        if self._masks and value is record:
            raise MismatchError(
                f"hl.DecodeImage has masks={self._masks}, but the record is a "
                f"{type(record).__name__}. Give it a dict that holds the image and the masks."
            )
        picture = _module("image_pixels").Picture(value)
        if self._crop == "random":
            box = random_box(picture.width, picture.height, self._scale, rng)
        else:
            box = center_box(picture.width, picture.height, width / height, self._crop_fraction)
        crop = box, width, height, self._flip and rng.random() < 0.5
        record = replace(picture.render(*crop))
        for key in self._masks:
            value, replace = _find(record, key, "masks")
            record = replace(_module("image_masks").Mask(value, key, picture).render(*crop))
        return record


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


def _fraction(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if not 0 < float(value) <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, but is {value}.")
    return float(value)


def _checked_scale(scale: Any) -> tuple[float, float]:
    if not np.iterable(scale) or len(pair := tuple(scale)) != 2:
        raise TypeError(f"scale must be a pair, such as (0.08, 1.0), but is {scale!r}.")
    least, most = (_fraction(f"scale[{place}]", x) for place, x in enumerate(pair))
    if least > most:
        raise ValueError(f"scale must have the smaller area first, but is {scale!r}.")
    return least, most


def _checked_masks(masks: Any, image_key: Any) -> tuple[Any, ...]:
    keys = tuple(masks) if np.iterable(masks) and not isinstance(masks, str | bytes) else (masks,)
    if not all(isinstance(x, str | numbers.Integral) and not isinstance(x, bool) for x in keys):
        raise TypeError(f"masks must be keys of the record, such as ['mask'], but is {masks!r}.")
    if len({image_key, *keys}) <= len(keys):
        raise ValueError(
            f"masks must name each key once, and not the image's ({image_key!r}), but is {masks!r}."
        )
    return keys


def _find(record: Any, key: Any, option: str) -> tuple[Any, Callable[[Any], Any]]:
    """Returns the value at `key`, and a function that copies the record with a new value there.

    `option` names the argument that gave the key, for errors.
    """
    keys: list[Any]
    if isinstance(record, Mapping):
        if key in record:
            return record[key], lambda value: {**record, key: value}
        keys = list(record)
    elif isinstance(record, tuple | list):
        names = list(record._asdict()) if hasattr(record, "_asdict") else []
        position = names.index(key) if key in names else key
        if not isinstance(position, str) and -len(record) <= position < len(record):
            return record[position], functools.partial(_with_item, record, position)
        keys = list(names or range(len(record)))
    elif dataclasses.is_dataclass(record):
        keys = [field.name for field in dataclasses.fields(record)]
        if key in keys:
            return getattr(record, key), functools.partial(_with_field, record, key)
    else:
        return record, lambda value: value
    what = f"the image at key={key!r}" if option == "key" else f"a mask at {key!r}"
    raise MismatchError(
        f"hl.DecodeImage looks for {what}, but the record has {keys}. "
        f"Pass one of those as {option}."
    )


def _with_item(record: Any, position: int, value: Any) -> Any:
    items = list(record)
    items[position] = value
    return type(record)(*items) if hasattr(record, "_asdict") else type(record)(items)


def _with_field(record: Any, name: str, value: Any) -> Any:
    new = copy.copy(record)  # `dataclasses.replace` would run `__post_init__` again.
    object.__setattr__(new, name, value)
    return new

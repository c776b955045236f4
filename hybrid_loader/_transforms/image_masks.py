"""Decoding segmentation masks, with the same orientation, crop and flip as their image."""

from typing import Any

import numpy as np
from PIL import Image

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._transforms import image_files
from hybrid_loader._transforms.image_crops import Box
from hybrid_loader._transforms.image_orientation import UPRIGHT, Orientation, load, load_lock
from hybrid_loader._transforms.image_pixels import Picture

_EXACT_FORMATS = "PNG", "TIFF", "GIF", "BMP"
"""Other formats may be lossy, or have values that Pillow rescales."""
_STRETCHED = {"L;2": 85, "L;4": 17}
"""Pillow multiplies grey values of 2 and 4 bits by these, so that they reach 255."""
_INT32 = np.iinfo(np.int32)


class Mask:
    """The class id of each pixel of a picture."""

    def __init__(self, value: Any, key: Any, picture: Picture) -> None:
        """`key` is the mask's key in its record, for errors."""
        self._name = f"the mask {key!r}"
        ids, orientation = self._decode(value)
        swaps, mirrors_x, mirrors_y = orientation or picture.file_orientation
        upright = (ids.T if swaps else ids)[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1]
        if upright.shape != (picture.height, picture.width):
            remedy = "Resize it by nearest neighbour in an earlier transform."
            if swaps and not orientation and ids.shape == (picture.height, picture.width):
                remedy = (
                    "The mask is turned by its image's EXIF orientation. If your masks are upright "
                    "already, pass the image through ImageOps.exif_transpose first."
                )
            raise MismatchError(
                f"{self._name} is {upright.shape[1]} x {upright.shape[0]} pixels, but its image is "
                f"{picture.width} x {picture.height}. {remedy}"
            )
        self._ids = upright

    def render(self, box: Box, width: int, height: int, flip: bool) -> np.ndarray:
        """The box as `int32[height, width]`."""
        rows = _nearest(box.top, box.height, height, self._ids.shape[0])
        columns = _nearest(box.left, box.width, width, self._ids.shape[1])
        ids = self._ids[rows][:, columns[:: -1 if flip else 1]]
        return np.ascontiguousarray(ids, np.int32)

    def _decode(self, value: Any) -> tuple[np.ndarray, Orientation | None]:
        """The class ids, and how to turn them upright, or None if their file has no orientation."""
        if isinstance(value, Image.Image):
            image_files.check_size(*value.size)
            with load_lock(value):
                return self._pixels(value)
        if value is None:
            raise ValueError(f"{self._name} is None. Drop such records, or pass on_error='skip'.")
        if isinstance(value, list) or len(getattr(value, "shape", ())) > 1:
            return self._checked(np.asarray(value)), None
        try:
            image = image_files.open_image(image_files.encoded(value))
        except ValueError as error:
            raise type(error)(f"in {self._name}, {error}") from None
        if image.format not in _EXACT_FORMATS:
            raise MismatchError(
                f"{self._name} is a {image.format}, which may not keep class ids exactly. Store it "
                "as a PNG, or make an array of ids from it in an earlier transform."
            )
        return self._pixels(image)

    def _pixels(self, image: Image.Image) -> tuple[np.ndarray, Orientation | None]:
        stretch = _stretch(image)
        of_file, remaining = load(image)
        ids = self._checked(np.asarray(image))
        return ids if stretch == 1 else ids // stretch, None if of_file == UPRIGHT else remaining

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if ids.ndim != 2 or ids.dtype.kind not in "biu":
            raise MismatchError(
                f"{self._name} has the shape {ids.shape} and the dtype {ids.dtype}, but needs one "
                "integer for each pixel, as in a grey or palette PNG. Make a [height, width] array "
                "of class ids from it in an earlier transform."
            )
        if ids.dtype.kind == "b":
            return ids.view(np.uint8) != 0  # Pillow stores true as the byte 255.
        if not np.can_cast(ids.dtype, np.int32) and ids.size:
            for extreme in int(ids.min()), int(ids.max()):
                if not _INT32.min <= extreme <= _INT32.max:
                    raise MismatchError(
                        f"{self._name} holds {extreme}, which does not fit int32. Renumber its "
                        "classes in an earlier transform."
                    )
        return ids


def _stretch(image: Image.Image) -> int:
    """The factor by which Pillow will multiply the stored values. Call it before loading."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0][3] if tiles else None
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return _STRETCHED.get(str(raw_mode)[:3], 1)


def _nearest(start: float, length: float, wanted: int, size: int) -> np.ndarray:
    """Along one axis, the pixel that each pixel of the result is taken from.

    Pillow chooses them, so that a tie goes the way that it does in `Image.resize`.
    """
    box = max(0, start), 0, min(size, start + length), 1
    numbers = Image.fromarray(np.arange(size, dtype=np.int32)[None])
    return np.asarray(numbers.resize((wanted, 1), Image.Resampling.NEAREST, box))[0]

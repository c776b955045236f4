"""Cropping and resizing an image, and turning it upright. It imports the optional libraries."""

import math
import threading
from typing import Any

import cykooz_resizer as resizer
import numpy as np
from PIL import Image

from hybrid_loader._transforms import image_files, image_jpegs
from hybrid_loader._transforms.image_colours import grey_or_rgb
from hybrid_loader._transforms.image_crops import Box
from hybrid_loader._transforms.image_orientation import (
    BY_EXIF,
    UPRIGHT,
    exif_orientation,
    load,
    load_lock,
)

_BILINEAR = resizer.ResizeAlg.convolution(resizer.FilterType.bilinear)
_LEAST_SHRINK = 2
"""A JPEG decoder's own scaling causes aliasing, so this much shrinking is left to the filter."""
_LEAST_SCALED = 16
"""An image with a shorter side than this is decoded at full size.

simplejpeg chooses a scale by the size that it gives, and in a tiny image two scales may give the
same size.
"""


class _Local(threading.local):
    def __init__(self) -> None:
        self.resizer = resizer.Resizer()  # It keeps its scratch memory from one image to the next.


_local = _Local()


class Picture:
    """An image as a viewer shows it: `width`, `height` and boxes refer to the upright image.

    Attributes:
        file_orientation: How to turn the pixels in the image's file upright.
    """

    def __init__(self, value: Any) -> None:
        self._image: Image.Image | None = None
        if isinstance(value, Image.Image):
            image_files.check_size(*value.size)
            with load_lock(value):
                size = self._load(value)
        else:
            size = self._open(image_files.encoded(value))
        self.width, self.height = size[:: -1 if self._orientation.swaps else 1]

    def render(self, box: Box, width: int, height: int, flip: bool) -> np.ndarray:
        """The box as `uint8[height, width, 3]`. Only this small result is turned upright."""
        swaps, mirrors_x, mirrors_y = self._orientation
        left = self.width - box.left - box.width if mirrors_x else box.left
        top = self.height - box.top - box.height if mirrors_y else box.top
        if swaps:
            result = self._decode_and_resize(Box(top, left, box.height, box.width), height, width)
            result = result.swapaxes(0, 1)
        else:
            result = self._decode_and_resize(Box(left, top, box.width, box.height), width, height)
        result = result[:: -1 if mirrors_y else 1, :: -1 if mirrors_x != flip else 1]
        if result.flags.c_contiguous and result.shape[2] == 3:
            return result.copy()
        # A plain copy would go three bytes at a time, which is several times as slow.
        channels = [result[..., x % result.shape[2]] for x in range(3)]
        return np.stack(channels, -1, out=np.empty((height, width, 3), np.uint8))

    def _load(self, image: Image.Image) -> tuple[int, int]:
        self._image = image
        self.file_orientation, self._orientation = load(image)
        return image.size

    def _open(self, data: bytes) -> tuple[int, int]:
        if size := image_jpegs.size_of(data):
            image_files.check_size(*size)
            self._jpeg, self._jpeg_size = data, size  # It is decoded once its scale is known.
            exif: Any = None
            if image_jpegs.may_be_turned(data):
                exif = exif_orientation(image_files.open_image(data))
            self.file_orientation = self._orientation = BY_EXIF.get(exif, UPRIGHT)
            return size
        image = image_files.open_image(data)
        if image.format in ("JPEG", "MPO"):
            image_jpegs.refuse_damage(data)
        return self._load(image)

    def _decode_and_resize(self, box: Box, width: int, height: int) -> np.ndarray:
        if self._image is not None:
            return _resize(grey_or_rgb(self._image), box, width, height)
        shrink = max(1, int(min(box.width / width, box.height / height) / _LEAST_SHRINK))
        size = self._jpeg_size
        most = min(x // (x // shrink) for x in size) if min(size) >= _LEAST_SCALED else 1
        scale = max(x for x in (1, 2, 4, 8) if x <= most)
        pixels = image_jpegs.decode(self._jpeg, *(math.ceil(x / scale) for x in size))
        if pixels is not None:
            return _resize(pixels, Box(*(x / scale for x in box)), width, height)
        image = image_files.open_image(self._jpeg)
        if scaled := image.draft(None, (size[0] // scale, size[1] // scale)):
            box = Box(*(x * scaled[1][2] / size[0] for x in box))
        return _resize(image, box, width, height)


def _resize(image: Image.Image | np.ndarray, box: Box, width: int, height: int) -> np.ndarray:
    """The box as a read-only `uint8[height, width, 1 or 3]`.

    The resizer copies its input, so it gets only the pixels that it reads. Otherwise a crop of a
    large photo takes half as long again.
    """
    across, down = image.size if isinstance(image, Image.Image) else image.shape[1::-1]
    left, right, box_left, box_width = _reach(box.left, box.width, width, across)
    top, bottom, box_top, box_height = _reach(box.top, box.height, height, down)
    if isinstance(image, Image.Image):
        is_grey, data = image.mode == "L", image.crop((left, top, right, bottom)).tobytes()
    else:
        is_grey, data = False, image[top:bottom, left:right].tobytes()
    kind = resizer.PixelType.U8 if is_grey else resizer.PixelType.U8x3
    source = resizer.ImageData(right - left, bottom - top, kind, data)
    result = resizer.ImageData(width, height, kind)
    crop = resizer.CropBox(box_left, box_top, box_width, box_height)
    _local.resizer.resize(source, result, resizer.ResizeOptions(_BILINEAR, crop_box=crop))
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(height, width, -1)


def _reach(start: float, length: float, wanted: int, size: int) -> tuple[int, int, float, float]:
    """Along one axis: the pixels that the filter reads, and the box's start and length in them."""
    margin = max(1, length / wanted)
    first, stop = max(0, int(start - margin)), min(size, math.ceil(start + length + margin))
    # Rounding may have put an edge just outside, which the resizer refuses.
    start = max(0, start - first)
    return first, stop, start, min(length, stop - first - start)

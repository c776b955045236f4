"""From an encoded image to the pixels that a viewer shows. Import it only when it is needed."""

import contextlib
import io
import os
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import cykooz_resizer
import numpy as np
from PIL import ExifTags, Image

from hybrid_loader._host.errors import MismatchError
from hybrid_loader._host.formats.image_crops import Box

PIXEL_LIMIT = 2**27
_FORMATS = "JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000"
"""Of Pillow's others, some start a program, and some decode before their size is known."""
_BILINEAR = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.bilinear)
_LEAST_SHRINK = 2
"""A JPEG decoder's own scaling aliases, so the filter is left this much to do after it."""
_LOADING = [threading.Lock() for _ in range(61)]
"""Two threads must not load one lazy image of the user's at once."""


class Orientation(NamedTuple):
    """What turns the stored image upright: a swap of its axes, and then two mirrorings."""

    swaps: bool
    mirrors_x: bool
    mirrors_y: bool


_BY_EXIF = {
    1: Orientation(False, False, False),
    2: Orientation(False, True, False),
    3: Orientation(False, True, True),
    4: Orientation(False, False, True),
    5: Orientation(True, False, False),
    6: Orientation(True, True, False),
    7: Orientation(True, True, True),
    8: Orientation(True, False, True),
}
_TRANSPOSES = {
    _BY_EXIF[2]: Image.Transpose.FLIP_LEFT_RIGHT,
    _BY_EXIF[3]: Image.Transpose.ROTATE_180,
    _BY_EXIF[4]: Image.Transpose.FLIP_TOP_BOTTOM,
    _BY_EXIF[5]: Image.Transpose.TRANSPOSE,
    _BY_EXIF[6]: Image.Transpose.ROTATE_270,
    _BY_EXIF[7]: Image.Transpose.TRANSVERSE,
    _BY_EXIF[8]: Image.Transpose.ROTATE_90,
}


class Picture:
    """An image to be rendered once. `width`, `height` and boxes are those of the upright image."""

    def __init__(self, image: Image.Image) -> None:
        self._image, self._orientation = image, _orientation_of(image)
        self.width, self.height = image.size[:: -1 if self._orientation.swaps else 1]

    def render(self, box: Box, width: int, height: int, flip: bool) -> np.ndarray:
        """The box as `uint8[height, width, 3]`. Only this small result is turned upright."""
        swaps, mirrors_x, mirrors_y = self._orientation
        left = self.width - box.left - box.width if mirrors_x else box.left
        top = self.height - box.top - box.height if mirrors_y else box.top
        if swaps:
            result = _resize(self._image, Box(top, left, box.height, box.width), height, width)
        else:
            result = _resize(self._image, Box(left, top, box.width, box.height), width, height)
        method = _TRANSPOSES.get(Orientation(swaps, mirrors_x != flip, mirrors_y))
        result = result if method is None else result.transpose(method)
        return np.array(result if result.mode == "RGB" else result.convert("RGB"))


@contextlib.contextmanager
def open_picture(value: Any) -> Iterator[Picture]:
    if isinstance(value, Image.Image):
        _check_size(value)
        with _LOADING[id(value) % len(_LOADING)]:
            value.load()
            picture = Picture(value)
        yield picture
        return
    with _file_of(value) as file:
        image = _open(file)
        _check_size(image)
        # A JPEG waits for its scale. Others may turn themselves, or find their EXIF, as they load.
        if image.format not in ("JPEG", "MPO"):
            image.load()
        yield Picture(image)


def _file_of(value: Any) -> IO[bytes]:
    if isinstance(value, Mapping) and "bytes" in value:
        if value["bytes"] is None and value.get("path"):
            return open(value["path"], "rb")
        value = value["bytes"]
    if value is None:
        raise ValueError("the image is None. Drop such records, or pass on_error='skip'.")
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, bytes | bytearray | memoryview):
        return io.BytesIO(value)
    if is_array and value.ndim == 1 and value.dtype == np.uint8:
        return io.BytesIO(value.tobytes())
    hint = "Check its key."
    if is_array:
        hint = "Wrap decoded pixels in PIL.Image.fromarray."
    elif isinstance(value, str | os.PathLike):
        hint = "Read a path in a transform before it."
    raise MismatchError(
        "hl.DecodeImage takes encoded bytes, {'bytes': ...} or a PIL image, but got "
        f"{type(value).__name__}. {hint}"
    )


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise _too_large("more pixels than Pillow opens") from error
    except Image.UnidentifiedImageError:
        file.seek(0)
        start = file.read(16)
        raise ValueError(
            f"the image {f'starts with {start!r}' if start else 'is empty'}, so it is cut short "
            f"or is none of {', '.join(_FORMATS)}. Replace it, or pass on_error='skip'."
        ) from None


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > PIXEL_LIMIT:
        raise _too_large(f"{image.width} x {image.height} pixels")
    if not image.width * image.height:
        raise ValueError("the image has no pixels. Replace it, or pass on_error='skip'.")


def _too_large(pixels: str) -> ValueError:
    return ValueError(
        f"the image has {pixels}, and hl.DecodeImage takes at most {PIXEL_LIMIT:,}. "
        "Store a smaller copy, or cut it into tiles."
    )


def _orientation_of(image: Image.Image) -> Orientation:
    try:
        number = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers pass over damaged EXIF.
        number = 1
    return _BY_EXIF.get(number, _BY_EXIF[1])


def _resize(image: Image.Image, box: Box, width: int, height: int) -> Image.Image:
    shrink = int(min(box.width / width, box.height / height) / _LEAST_SHRINK)
    full_width = image.width
    # Only a JPEG that is not yet loaded has both a tile and a draft.
    if shrink > 1 and getattr(image, "tile", None):
        scaled = image.draft(None, (image.width // shrink, image.height // shrink))
        if scaled:
            box = Box(*(x * scaled[1][2] / full_width for x in box))
    image = _grey_or_rgb(image)
    # Rounding may have put an edge just outside, which the resizer refuses.
    left, top = max(0, box.left), max(0, box.top)
    crop = cykooz_resizer.CropBox(
        left, top, min(box.width, image.width - left), min(box.height, image.height - top)
    )
    result = Image.new(image.mode, (width, height), None)
    options = cykooz_resizer.ResizeOptions(_BILINEAR, crop_box=crop)
    cykooz_resizer.Resizer().resize_pil(image, result, options)
    return result


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        values = np.asarray(image)  # Pillow's own conversion clips at 255.
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.mode in ("I", "F"):
        raise ValueError(
            f"the image holds 32-bit or signed numbers (Pillow's mode {image.mode}), which have "
            "no agreed black and white. Scale it to 8 bits in a transform before hl.DecodeImage."
        )
    if image.has_transparency_data:
        image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode in ("L", "RGB") else image.convert("RGB")

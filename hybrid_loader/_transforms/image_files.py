"""Opening an image with Pillow, and giving it the colours that a viewer shows."""

import io
import os
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._core.limits import RECORD_LIMIT
from hybrid_loader._storage.files import LocalFile

PIXEL_LIMIT = 2**27
_FORMATS = "JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000"
"""Of Pillow's others, some start a program, and some decode before their size is known."""


def encoded(value: Any) -> bytes:
    """The bytes of an image. Hugging Face leaves those of a local file where they are."""
    if isinstance(value, Mapping) and "bytes" in value:
        if value["bytes"] is None and value.get("path"):
            return _read(os.fsdecode(value["path"]))
        value = value["bytes"]
    if value is None:
        raise ValueError("the image is None. Drop such records, or pass on_error='skip'.")
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if is_array and value.ndim == 1 and value.dtype == np.uint8:
        return value.tobytes()
    hint = "Check its key."
    if is_array:
        hint = "Wrap decoded pixels in PIL.Image.fromarray."
    elif isinstance(value, str | os.PathLike):
        hint = "Read a path in a transform before it."
    raise MismatchError(
        "hl.DecodeImage takes encoded bytes, {'bytes': ...} or a PIL image, but got "
        f"{type(value).__name__}. {hint}"
    )


def _read(path: str) -> bytes:
    file = LocalFile.at(path)
    if file.size > RECORD_LIMIT:
        raise ValueError(f"{path} has over {RECORD_LIMIT:,} bytes. Store a smaller copy.")
    return file.read(0, file.size)


def open_image(data: bytes) -> Image.Image:
    """Opens an image and checks its size. This reads only the header."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise _too_large("more pixels than Pillow opens") from error
    except Image.UnidentifiedImageError:
        start = data[:16]
        raise ValueError(
            f"the image {f'starts with {start!r}' if start else 'is empty'}, so it is cut short "
            f"or is none of {', '.join(_FORMATS)}. Replace it, or pass on_error='skip'."
        ) from None
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > PIXEL_LIMIT:
        raise _too_large(f"{width} x {height} pixels")
    if not width * height:
        raise ValueError("the image has no pixels. Replace it, or pass on_error='skip'.")


def _too_large(pixels: str) -> ValueError:
    return ValueError(
        f"the image has {pixels}, and hl.DecodeImage takes at most {PIXEL_LIMIT:,}. "
        "Store a smaller copy, or cut it into tiles."
    )


def exif_orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers pass over damaged EXIF.
        return None


def grey_or_rgb(image: Image.Image) -> Image.Image:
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

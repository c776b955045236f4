"""Getting the bytes of an encoded image, checking them, and opening them with Pillow."""

import functools
import io
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._core.limits import RECORD_LIMIT
from hybrid_loader._storage import urls
from hybrid_loader._storage.files import LocalFile

PIXEL_LIMIT = 2**27
_FORMATS = "JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000"
"""Pillow's other formats are left out: some start a program, or decode before the size is known."""
_PNG = b"\x89PNG\r\n\x1a\n"
_ORIENTING_TEXTS = b"XML:com.adobe.xmp\0", b"Raw profile type exif\0"
_IN_ZIP = re.compile(r"zip://(.+?)::(?:file://)?(.+)", re.DOTALL)


def encoded(value: Any) -> bytes:
    """The bytes of an encoded image. For a local file, Hugging Face gives only its path."""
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
    in_zip = _IN_ZIP.fullmatch(path)
    if urls.is_url(stored := in_zip[2] if in_zip else path):
        raise MismatchError(
            f"the image is at {urls.shown(path)}, and hl.DecodeImage reads only local files and "
            "zips. Let Hugging Face decode it, with datasets.Image(decode=True)."
        )
    file = LocalFile.at(stored)
    if (_zip(file).getinfo(in_zip[1]).file_size if in_zip else file.size) > RECORD_LIMIT:
        raise ValueError(f"{path} has over {RECORD_LIMIT:,} bytes. Store a smaller copy.")
    return _zip(file).read(in_zip[1]) if in_zip else file.read(0, file.size)


@functools.lru_cache(64)
def _zip(file: LocalFile) -> zipfile.ZipFile:
    """An open zip, cached because fsspec would read its whole directory again for each image.

    It holds no file descriptor.
    """
    return zipfile.ZipFile(file.open())


def _checked_png(data: bytes) -> bytes:
    """Verifies the checksums of the pixels, which Pillow skips, and removes unneeded metadata.

    Pillow would refuse a large colour profile or text.
    """
    view, place = memoryview(data), len(_PNG)
    kept = [view[:place]]
    while (end := place + 12 + int.from_bytes(view[place : place + 4])) <= len(data):
        kind = data[place + 4 : place + 8]
        if kind == b"IDAT" and zlib.crc32(view[place + 4 : end - 4]) != int.from_bytes(
            view[end - 4 : end]
        ):
            raise ValueError(
                "the PNG is damaged: its pixels fail their checksum. Replace it, or pass "
                "on_error='skip'."
            )
        if kind == b"IEND" or not kind.isalpha():
            break
        if kind not in (b"iCCP", b"zTXt", b"iTXt") or data.startswith(_ORIENTING_TEXTS, place + 8):
            kept.append(view[place:end])
        place = end
    return b"".join([*kept, view[place:]])


def open_image(data: bytes) -> Image.Image:
    """Opens an image and checks its size. This decodes only the header."""
    data = _checked_png(data) if data.startswith(_PNG) else data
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

"""Decoding JPEGs with simplejpeg.

It gives the same pixels as Pillow, which takes about 30% longer for a photo. Unlike Pillow, it
reports damage instead of filling in what is missing. It also refuses some flaws that affect no
pixel, so when a function here returns None, the caller uses Pillow.
"""

import re

import numpy as np
import simplejpeg

_APP1, _START_OF_SCAN, _FILL = b"\xff\xe1", b"\xff\xda", b"\xff\xff"
_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_DAMAGE = re.compile(r"premature end|bad \w+ code|instead of RST|\d\d+ extraneous", re.IGNORECASE)
"""libjpeg's messages for damage. Some cameras leave a few extraneous bytes, damage leaves many."""


def size_of(data: bytes) -> tuple[int, int] | None:
    """The width and height of a grey or RGB JPEG."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, LookupError):
        return None
    return (width, height) if colours in ("YCbCr", "Gray") else None


def may_be_turned(data: bytes) -> bool:
    """False if the JPEG has no APP1 segment, and so no EXIF or XMP that could rotate it."""
    place = 2
    while (marker := data[place : place + 2]) != _START_OF_SCAN:
        if marker in (_APP1, _FILL) or not marker.startswith(b"\xff"):
            return True
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    return False


def decode(data: bytes, width: int, height: int) -> np.ndarray | None:
    """Decodes at the smallest scale that gives at least this size. Raises if there is damage."""
    try:
        return simplejpeg.decode_jpeg(data, min_width=width, min_height=height)
    except (ValueError, LookupError):
        refuse_damage(data)
        return None


def refuse_damage(data: bytes) -> None:
    try:
        simplejpeg.decode_jpeg(_without_harmless_flaws(data), min_width=1, min_height=1)
    except (ValueError, LookupError) as error:
        if _DAMAGE.search(str(error)):
            raise ValueError(
                f"the JPEG is cut short or damaged ({error}). Replace it, or pass on_error='skip'."
            ) from None


def _without_harmless_flaws(data: bytes) -> bytes:
    """Removes the metadata, stray bytes between the segments, and padding before the end.

    libjpeg reports only the first problem that it finds, so one of these would hide real damage.
    """
    kept, place = [data[:2]], 2
    while (found := _SEGMENT.search(data, place)) and found[0] != _START_OF_SCAN:
        place = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        if found[0][1] < 0xE0:
            kept.append(data[found.start() : place])
    scans = data[found.start() if found else place :]
    scans, end, _ = scans.rpartition(_END) if _END in scans else (scans, b"", b"")
    # The last few zeros may be the image's own.
    return b"".join([*kept, scans[: len(scans.rstrip(b"\0")) + 4], end])

"""Ordinary JPEGs, through simplejpeg.

It gives the same pixels as Pillow, with which a photo takes about 30% longer. It refuses flaws
that viewers and Pillow overlook, so where a function here gives None, the caller uses Pillow.
"""

import numpy as np
import simplejpeg

_APP1, _START_OF_SCAN, _FILL = b"\xff\xe1", b"\xff\xda", b"\xff\xff"


def size_of(data: bytes) -> tuple[int, int] | None:
    """The width and height of a grey or RGB JPEG."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, LookupError):
        return None
    return (width, height) if colours in ("YCbCr", "Gray") else None


def may_be_turned(data: bytes) -> bool:
    """False if it has neither EXIF nor XMP, both of which lie in an APP1 segment."""
    place = 2
    while (marker := data[place : place + 2]) != _START_OF_SCAN:
        if marker in (_APP1, _FILL) or not marker.startswith(b"\xff"):
            return True
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    return False


def decode(data: bytes) -> np.ndarray | None:
    try:
        return simplejpeg.decode_jpeg(data)
    except (ValueError, LookupError):
        return None

"""Loading an image with Pillow, and finding from its EXIF how to turn it upright."""

import struct
import threading
from typing import Any, NamedTuple

from PIL import ExifTags, Image

_LOAD_LOCKS = [threading.Lock() for _ in range(61)]
"""Two threads must not load one lazy PIL image at once. An image's id picks its lock."""


class Orientation(NamedTuple):
    """How to turn a stored image upright: first swap its axes, and then mirror it."""

    swaps: bool
    mirrors_x: bool
    mirrors_y: bool


BY_EXIF = {
    1: Orientation(False, False, False),
    2: Orientation(False, True, False),
    3: Orientation(False, True, True),
    4: Orientation(False, False, True),
    5: Orientation(True, False, False),
    6: Orientation(True, True, False),
    7: Orientation(True, True, True),
    8: Orientation(True, False, True),
}
UPRIGHT = BY_EXIF[1]


def load_lock(image: Image.Image) -> threading.Lock:
    """The lock to hold while loading an image that other threads may share."""
    return _LOAD_LOCKS[id(image) % len(_LOAD_LOCKS)]


def load(image: Image.Image) -> tuple[Orientation, Orientation]:
    """Decodes an image. Returns its file's orientation, and the part that is not applied yet.

    The two differ for a TIFF, which Pillow turns upright as it loads. It then deletes the tag, so
    the orientation is kept on the image, which may come again in the next epoch.
    """
    if image.format == "TIFF" and getattr(image, "tile", None):
        vars(image)["_hl_orientation"] = exif_orientation(image)
    before: Any = vars(image).get("_hl_orientation")
    image.load()  # Some formats find their EXIF only as they load.
    remaining = BY_EXIF.get(exif_orientation(image), UPRIGHT)
    return BY_EXIF.get(before, remaining), remaining


def exif_orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers pass over damaged EXIF.
        return None

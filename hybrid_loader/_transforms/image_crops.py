"""Which part of an image to keep."""

import math
from typing import NamedTuple

import numpy as np

_WIDEST, _ATTEMPTS = 4 / 3, 10


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float


def center_box(width: int, height: int, aspect: float, fraction: float = 1.0) -> Box:
    """The largest centred box with this aspect ratio, its sides multiplied by `fraction`."""
    across, down = fraction * min(width, height * aspect), fraction * min(height, width / aspect)
    return Box((width - across) / 2, (height - down) / 2, across, down)


def random_box(
    width: int, height: int, scale: tuple[float, float], rng: np.random.Generator
) -> Box:
    """A random box that covers a fraction of the image's area within `scale`.

    Among the boxes that fit, the area is uniform, and so is the logarithm of the aspect ratio. If
    no attempt fits, it returns the largest centred box with an allowed aspect ratio and area.
    """
    least, most = scale
    for _ in range(_ATTEMPTS):
        extent, shape, x, y = rng.random(4).tolist()
        area = width * height * (least + (most - least) * extent)
        aspect = _WIDEST ** (2 * shape - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return Box(int(x * (width - across + 1)), int(y * (height - down + 1)), across, down)
    aspect = min(max(width / height, 1 / _WIDEST), _WIDEST)
    largest = center_box(width, height, aspect)
    excess = largest.width * largest.height / (most * width * height)
    return center_box(width, height, aspect, 1 / math.sqrt(max(1, excess)))

"""Which part of an image to keep."""

import math
from typing import NamedTuple

import numpy as np

_LEAST_AREA, _WIDEST, _ATTEMPTS = 0.08, 4 / 3, 10


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float


def center_box(width: int, height: int, aspect: float) -> Box:
    """The largest centred box whose width over its height is `aspect`."""
    across, down = min(width, height * aspect), min(height, width / aspect)
    return Box((width - across) / 2, (height - down) / 2, across, down)


def random_box(width: int, height: int, rng: np.random.Generator) -> Box:
    """The area is uniform, and so is the logarithm of the aspect, among the boxes that fit."""
    for _ in range(_ATTEMPTS):
        share, shape, x, y = rng.random(4).tolist()
        area = width * height * (_LEAST_AREA + (1 - _LEAST_AREA) * share)
        aspect = _WIDEST ** (2 * shape - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return Box(int(x * (width - across + 1)), int(y * (height - down + 1)), across, down)
    return center_box(width, height, min(max(width / height, 1 / _WIDEST), _WIDEST))

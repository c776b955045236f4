"""MNIST's IDX files."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np

_PREFIXES = {"train": "train", "test": "(?:t10k|test)"}


def mnist(directory: str | os.PathLike[str], split: str = "train") -> dict[str, np.ndarray]:
    """Reads a folder in the format of MNIST, such as Fashion-MNIST or KMNIST.

    Args:
        directory: Holds files named like `train-images-idx3-ubyte`, gzipped or not.
        split: "train" or "test".

    Returns:
        The columns `{"image": uint8[N, 28, 28, 1], "label": int32[N]}`.
    """
    if split not in _PREFIXES:
        raise ValueError(f"split must be 'train' or 'test', but is {split!r}.")
    folder = Path(directory).expanduser()
    image_file, label_file = _find(folder, split, "images", 3), _find(folder, split, "labels", 1)
    images, labels = _read(image_file, 3), _read(label_file, 1)
    if len(images) != len(labels):
        raise ValueError(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} "
            "labels. Take both from one data set."
        )
    return {"image": images[..., None].copy(), "label": labels.astype(np.int32)}


def _find(folder: Path, split: str, kind: str, rank: int) -> Path:
    pattern = rf"{_PREFIXES[split]}-{kind}[-.]idx{rank}-ubyte(\.gz)?"
    for path in sorted(folder.iterdir()):
        if re.fullmatch(pattern, path.name) and path.is_file():
            return path
    name = f"{'train' if split == 'train' else 't10k'}-{kind}-idx{rank}-ubyte"
    raise FileNotFoundError(
        f"{folder} has no {name} or {name}.gz. Give the folder that holds the IDX files."
    )


def _read(path: Path, rank: int) -> np.ndarray:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    header = 4 + 4 * rank
    if len(data) < header or data[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(
            f"{path} is {'not' if data else 'empty, not'} an IDX file of bytes with {rank} "
            "axes. Download it again."
        )
    shape = np.frombuffer(data, ">u4", rank, offset=4).tolist()
    if len(data) - header != math.prod(shape):
        raise ValueError(
            f"{path} is truncated or damaged: its header promises {math.prod(shape)} bytes, "
            f"but {len(data) - header} follow. Download it again."
        )
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)

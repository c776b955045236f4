"""JPEGs decoded by two workers: by the same function, and by each loader's usual means."""

import io
import math
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import grain
import numpy as np
import peers
import psutil
from harness import Race, Results, loop, mixed_checksum, stored, wait_until_idle
from on_storage import cold_epochs, write_shards
from PIL import Image

import hybrid_loader as hl

OPTIONS = {"batch_size": 64, "shuffle": True, "num_workers": 2}
TEAMS = 3
"""Each loader races with this many pairs of workers, since one worker can decode up to 7% faster
than another for its whole life, by the chance alignment of its buffers."""


def decode(record: bytes) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(record)).resize((96, 96), Image.Resampling.BILINEAR))


def make_jpeg(rng: np.random.Generator) -> bytes:
    smooth = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).resize((256, 256))
    file = io.BytesIO()
    smooth.save(file, "JPEG", quality=90)
    return file.getvalue()


class Decoded:
    """The PyTorch dataset, with the same bulk reads as ours."""

    def __init__(self, paths: list[str]) -> None:
        self.records = hl.array_records(paths)

    def __len__(self) -> int:
        return len(self.records)

    def __getitems__(self, indices: list[int]) -> list[np.ndarray]:
        return [decode(record) for record in self.records.__getitems__(indices)]


def with_torch(paths: list[str]) -> Any:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "os.fork")  # PyTorch forks, as it does for its users.
    return DataLoader(Decoded(paths), persistent_workers=True, **OPTIONS)


def with_grain(paths: list[str]) -> Any:
    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths))
    decoded = source.shuffle(0).map(decode).to_iter_dataset(grain.ReadOptions(0, 0))
    workers = grain.MultiprocessingOptions(OPTIONS["num_workers"])
    return iter(decoded.batch(OPTIONS["batch_size"]).mp_prefetch(workers))


def with_ours(paths: list[str]) -> hl.Loader:
    return hl.Loader(hl.array_records(paths), transforms=[decode], **OPTIONS)


def jpegs(results: Results, _: peers.Columns) -> None:
    import torch.utils.data  # noqa: F401  # Not to be timed with the first batch.

    rng = np.random.default_rng(0)
    distinct, copies = [make_jpeg(rng) for _ in range(128)], 1 if results.smoke else 32
    in_order = copies * stored(np.stack(list(map(decode, distinct))), OPTIONS["batch_size"])
    starts: dict[str, list[float]] = {}
    workers: dict[str, set[psutil.Process]] = {}

    def started(name: str, make: Callable[[list[str]], Any]) -> Any:
        wait_until_idle()
        others, before = set(psutil.Process().children()), time.perf_counter()
        made = make(paths)
        next(iter(made))
        starts.setdefault(name, []).append(time.perf_counter() - before)
        workers[name] = set(psutil.Process().children()) - others
        return made

    def race_new_workers() -> Race:
        theirs = started("PyTorch", with_torch)
        with started("hybrid-loader", with_ours) as ours:
            runs = {
                "hybrid-loader": cold_epochs(ours),
                "PyTorch": lambda: loop(batch.numpy() for batch in theirs),
            }
            race = results.race(f"{128 * copies:,} JPEGs, 2 workers", runs, in_order, rounds=2)
            for name in runs:
                size = sum(worker.memory_full_info().uss for worker in workers[name]) / 2**20
                results.facts[f"Private memory of 2 JPEG workers: {name}"] = f"{size:.0f} MiB"
        return race

    with tempfile.TemporaryDirectory() as folder:
        paths = write_shards(folder, distinct * copies)
        started("Grain", with_grain).close()
        for _ in range(1 if results.smoke else TEAMS):
            race = race_new_workers()
    results.at_least("JPEGs, speed over PyTorch", race.ratio("PyTorch", "hybrid-loader"), 0.8, 1.5)
    for name, seconds in starts.items():
        results.facts[f"First JPEG batch with 2 workers: {name}"] = f"{np.median(seconds):.2f} s"


def write_photos(folder: Path, count: int) -> None:
    """500 x 375 cuts of scikit-learn's two photos. Each is a class, so its label is its number."""
    from sklearn.datasets import load_sample_images

    rng, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(count):
        photo = photos[number % 2]
        top, left = rng.integers(np.subtract(photo.shape[:2], (375, 500)))
        (folder / f"{number:05}").mkdir()
        cut = Image.fromarray(photo[top : top + 375, left : left + 500])
        cut.save(folder / f"{number:05}" / "photo.jpg", quality=90)


class CroppedPhotos:
    """The Pillow calls of torchvision's ImageFolder with RandomResizedCrop. It stays in uint8."""

    def __init__(self, folder: Path) -> None:
        self.samples = [(str(path), int(path.parent.name)) for path in sorted(folder.glob("*/*"))]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB")
        width = height = math.inf
        while width > image.width or height > image.height:
            area = image.width * image.height * random.uniform(0.08, 1)
            aspect = (4 / 3) ** random.uniform(-1, 1)
            width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        return {"image": np.array(image), "label": label}


def label_checksum(batches: Iterable[Any]) -> np.ndarray:
    """The crops differ from loader to loader, so only the labels can be checked."""
    numbers = []
    for batch in batches:
        assert batch["image"].shape[1:] == (224, 224, 3)
        numbers.append(np.asarray(batch["label"]) + 1)
    return mixed_checksum(numbers)


def photos(results: Results, _: peers.Columns) -> None:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "os.fork")
    count, crop = 128 if results.smoke else 1536, hl.DecodeImage(224, crop="random")

    in_order = stored(np.arange(1, count + 1), OPTIONS["batch_size"])

    def race_new_workers(folder: Path) -> Race:
        theirs = DataLoader(CroppedPhotos(folder), persistent_workers=True, **OPTIONS)
        with hl.Loader(hl.image_folder(folder), transforms=[crop], **OPTIONS) as ours:

            def cold_epoch() -> np.ndarray:
                ours.epoch += 10
                return label_checksum(ours)

            runs = {"PyTorch": lambda: label_checksum(theirs), "hybrid-loader": cold_epoch}
            work = f"{count:,} photos, random crop to 224, 2 workers"
            return results.race(work, runs, in_order, rounds=3)

    with tempfile.TemporaryDirectory() as name:
        write_photos(Path(name), count)
        for _ in range(1 if results.smoke else 2):
            race = race_new_workers(Path(name))
    results.at_least("photos, speed over PyTorch", race.ratio("PyTorch", "hybrid-loader"), 1.4, 2)


BENCHMARKS = (jpegs, photos)

"""Writes ArrayRecord shards of JPEGs, and trains from them with two workers and random crops."""

import io
import tempfile
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

import hybrid_loader as hl


def write_shards(folder):
    """Noisy pictures with a red, green or blue tint. A record is a label byte and a JPEG."""
    rng = np.random.default_rng(0)
    for shard in range(4):
        writer = ArrayRecordWriter(str(folder / f"train-{shard}.array_record"), "group_size:1")
        for label in rng.integers(3, size=150):
            pixels = rng.integers(0, 200, (48, 48, 3)) + 40 * np.eye(3)[label]
            file = io.BytesIO()
            Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG")
            writer.write(bytes([label]) + file.getvalue())
        writer.close()


def decode(record):
    return {"label": record[0], "image": Image.open(io.BytesIO(record[1:]))}


class RandomCrop(grain.transforms.RandomMap):
    def random_map(self, record, rng):
        left, top = rng.integers(17, size=2)
        return {**record, "image": record["image"].crop((left, top, left + 32, top + 32))}


def train_step(weights, batch, mask):
    def loss(weights):
        logits = jnp.tensordot(batch["image"] / 255 - 0.45, weights, 3)
        right = (logits.argmax(1) == batch["label"]).mean(where=mask)
        likelihood = (jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["label"], 3)).sum(1)
        return -likelihood.mean(where=mask), right

    grads, right = jax.grad(loss, has_aux=True)(weights)
    return weights - 0.02 * grads, right


def main():
    with tempfile.TemporaryDirectory() as name:
        write_shards(Path(name))
        source = hl.array_records(Path(name) / "train-*.array_record")
        transforms = [decode, RandomCrop()]
        with hl.Loader(source, 32, shuffle=True, transforms=transforms, num_workers=2) as loader:
            weights, state = jnp.zeros((32, 32, 3, 3)), loader.init_state()
            for epoch in range(3):
                weights, right, state = loader.scan(train_step, weights, state, progress=True)
                print(f"epoch {epoch}: training accuracy {right.mean():.2%}")
            print(loader.stats())


if __name__ == "__main__":
    main()

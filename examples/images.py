"""Writes scikit-learn's digits as a folder of PNGs, and trains from it with two workers."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import hybrid_loader as hl


def write_folders(root):
    """As in train/7/0017.png, with every fifth image under test."""
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("train" if number % 5 else "test") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels * 255 / 16)).save(folder / f"{number:04}.png")


def predict(weights, batch):
    return jnp.tensordot(batch["image"] / 255 - 0.3, weights, 3)


def train_step(weights, batch, mask):
    def loss(weights):
        chances = jax.nn.log_softmax(predict(weights, batch))
        return -jnp.take_along_axis(chances, batch["label"][:, None], 1)[:, 0].mean(where=mask)

    value, grads = jax.value_and_grad(loss)(weights)
    return weights - 0.2 * grads, value


def train_and_test(root):
    train, test = hl.image_folder(root / "train"), hl.image_folder(root / "test")
    decode = hl.DecodeImage(16)  # For photos: hl.DecodeImage(224, crop="random", flip=True)

    with hl.Loader(train, 32, shuffle=True, transforms=[decode], num_workers=2) as loader:
        weights, state = jnp.zeros((16, 16, 3, len(train.classes))), loader.init_state()
        for epoch in range(5):
            weights, losses, state = loader.scan(train_step, weights, state)
            print(f"epoch {epoch}: loss {losses.mean():.3f}")

    with hl.Loader(test, 32, transforms=[decode]) as loader:
        guesses = loader.map(lambda batch: predict(weights, batch).argmax(1))
    print(f"test accuracy {np.mean(guesses == test.labels):.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_folders(Path(name))
        train_and_test(Path(name))

"""Trains a small classifier twice: in a `for` loop, and in compiled epochs.

python examples/quickstart.py                  # scikit-learn's digits
python examples/quickstart.py --data FOLDER    # any MNIST-format folder
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import hybrid_loader as hl


def digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    data = {"image": (images * 255 / 16).astype(np.uint8), "label": labels}
    is_test = np.arange(len(labels)) % 5 == 0
    return [{name: x[rows] for name, x in data.items()} for rows in (~is_test, is_test)]


def init(batch):
    first, second = jax.random.split(jax.random.key(0))
    pixels = batch["image"][0].size
    return {
        "hidden": jax.random.normal(first, (pixels, 128)) * (2 / pixels) ** 0.5,
        "output": jax.random.normal(second, (128, 10)) * 0.05,
    }


def logits(params, batch):
    pixels = batch["image"].reshape(len(batch["image"]), -1) / 255 - 0.3
    return jax.nn.relu(pixels @ params["hidden"]) @ params["output"]


@jax.jit
def train_step(params, batch, mask=None):
    def loss(params):
        likelihood = jax.nn.log_softmax(logits(params, batch))
        return -jnp.mean((likelihood * jax.nn.one_hot(batch["label"], 10)).sum(1), where=mask)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def with_for_loop(loader, params, epochs):
    for _ in range(epochs):
        for batch in loader:
            params, _ = train_step(params, batch)
    return params


def with_scan(loader, params, epochs):
    state = loader.init_state()
    for _ in range(epochs):
        params, _, state = loader.scan(train_step, params, state)
    return params


def accuracy(params, test):
    with hl.Loader(test, 256) as loader:
        return loader.map(lambda batch: logits(params, batch).argmax(1) == batch["label"]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of MNIST-format files")
    folder = parser.parse_args().data
    if folder:
        train, test = hl.datasets.mnist(folder, "train"), hl.datasets.mnist(folder, "test")
    else:
        train, test = digits()
    batch_size, epochs = (128, 5) if folder else (32, 10)

    for name, fit in ("for loop", with_for_loop), ("compiled", with_scan):
        with hl.Loader(train, batch_size, shuffle=True) as loader:
            params = jax.block_until_ready(init(loader.zeros()))
            started = time.perf_counter()
            params = jax.block_until_ready(fit(loader, params, epochs))
            seconds = time.perf_counter() - started
            score = accuracy(params, test)
            print(f"{name}: test accuracy {score:.2%}, {epochs} epochs in {seconds:.2f} s")
            print(f"  {loader.stats()}")


if __name__ == "__main__":
    main()

"""Writes scikit-learn's breast cancer table to Parquet, and trains a classifier from the files."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_breast_cancer

import hybrid_loader as hl


def write_tables(folder):
    """One folder for each split and label, as in `train/benign=1/`, with small row groups."""
    x, y = load_breast_cancer(return_X_y=True)
    is_test = np.arange(len(y)) % 5 == 0
    x = (x - x[~is_test].mean(0)) / x[~is_test].std(0)
    table = pa.table({"measures": list(x), "benign": y})
    for split, rows in ("train", ~is_test), ("test", is_test):
        pq.write_to_dataset(table.filter(rows), f"{folder}/{split}", ["benign"], row_group_size=16)


def logits(params, batch):
    return batch["measures"] @ params["weights"] + params["bias"]


def train_step(params, batch, mask):
    def loss(params):
        signs = 2 * batch["benign"] - 1
        return -jax.nn.log_sigmoid(signs * logits(params, batch)).mean(where=mask)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda x, grad: x - 0.2 * grad, params, grads), value


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_tables(folder)
        train = hl.Loader(hl.parquet(f"{folder}/train"), 32, shuffle=hl.ChunkShuffle())
        test = hl.Loader(hl.parquet(f"{folder}/test"), 32)

        params, state = {"weights": jnp.zeros(30), "bias": jnp.zeros(())}, train.init_state()
        for epoch in range(5):
            params, losses, state = train.scan(train_step, params, state)
            print(f"epoch {epoch}: loss {losses.mean():.3f}")
        right = test.map(lambda batch: (logits(params, batch) > 0) == batch["benign"])
        print(f"test accuracy {right.mean():.2%}")


if __name__ == "__main__":
    main()

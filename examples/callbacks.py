"""Augments on the device, and logs and changes batches on the host, inside a compiled epoch."""

import jax
import jax.numpy as jnp
import numpy as np

import hybrid_loader as hl

rng = np.random.default_rng(0)
data = {"image": rng.integers(0, 256, (1000, 28, 28), np.uint8), "label": np.arange(1000) % 10}
seen = np.zeros(10, int)


def augment(batch, mask, key):
    """Runs after the cache, which still holds bytes."""
    flip = jax.random.bernoulli(key, shape=(len(mask), 1, 1))
    image = jnp.where(flip, batch["image"][:, :, ::-1], batch["image"])
    return {**batch, "image": image / 255}


def log_and_relabel(batch, mask):
    """Ordinary Python, with NumPy arrays and side effects."""
    np.add.at(seen, batch["label"][mask], 1)
    print(f"{mask.sum()} rows, mean pixel {batch['image'][mask].mean():.3f}")
    return {**batch, "label": np.where(batch["label"] == 9, 0, batch["label"])}


def count_labels(counts, batch, mask):
    return counts.at[batch["label"]].add(mask.astype(int)), None


transforms = [hl.DeviceMap(augment), hl.HostCallback(log_and_relabel)]
with hl.Loader(data, 256, shuffle=True, transforms=transforms) as loader:
    counts, _, _ = loader.scan(count_labels, jnp.zeros(10, int), loader.init_state())
    print("labels that the step got:", counts.tolist())
    print("labels that the host saw:", seen.tolist())

"""Exact evaluation on several devices, when the records do not fill the last batch."""

import functools

import jax
import numpy as np

jax.config.update("jax_num_cpu_devices", 4)  # Stands in for accelerators.

import hybrid_loader as hl  # noqa: E402

rng = np.random.default_rng(0)
weights = rng.integers(-9, 10, (20, 5)).astype(np.float32)
x = rng.integers(-9, 10, (1003, 20)).astype(np.float32)
labels = (x @ weights + rng.normal(scale=80, size=(1003, 5))).argmax(1)

mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
sharding = jax.NamedSharding(mesh, jax.P("data"))
loader = hl.Loader({"x": x, "label": labels}, 64, pad_value={"label": -1}, sharding=sharding)


def score(batch):
    """No prediction is -1, so padded rows count neither as right nor as rows."""
    right = (batch["x"] @ weights).argmax(-1) == batch["label"]
    return jax.numpy.stack([right.sum(), (batch["label"] >= 0).sum()])


def show(name, right, count):
    print(f"{name}: accuracy {right / count:.6f} on {count} records")


show("NumPy", *score({"x": x, "label": labels}).tolist())
totals = loader.reduce(lambda totals, batch, mask: totals + score(batch), np.zeros(2, np.int32))
show("reduce", *totals.tolist())


@functools.partial(jax.pmap, axis_name="data")
def pmap_step(batch):
    return jax.lax.psum(score(batch), "data")


totals = np.zeros(2, int)
for batch, _ in loader.iterate(steps=len(loader)):
    # Each device holds its rows already, so this moves nothing.
    by_device = jax.tree.map(lambda a: a.reshape(jax.device_count(), -1, *a.shape[1:]), batch)
    totals += np.asarray(pmap_step(by_device))[0]
show("pmap", *totals)

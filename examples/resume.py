"""Trains a Flax model, is killed part-way, resumes from Orbax, and ends bit for bit the same.

python examples/resume.py           # shows all three runs
python examples/resume.py FOLDER    # one run, which resumes from FOLDER if it can
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import tempfile

import flax.linen as nn
import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import hybrid_loader as hl

STEPS, SAVE_EVERY = 100, 20


def train(folder, die_at):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 8))
    loader = hl.Loader({"x": x, "y": np.sin(x[:, :1])}, 32, shuffle=True)
    model, optimizer = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(1)]), optax.adam(0.01)
    params = model.init(jax.random.key(0), loader.zeros()["x"])
    trained = {"params": params, "moments": optimizer.init(params)}

    @jax.jit
    def train_step(trained, batch, mask):
        def loss(params):
            return ((model.apply(params, batch["x"]) - batch["y"])[:, 0] ** 2).mean(where=mask)

        updates, moments = optimizer.update(jax.grad(loss)(trained["params"]), trained["moments"])
        return {"params": optax.apply_updates(trained["params"], updates), "moments": moments}

    batches = loader.iterate(steps=STEPS)
    with ocp.CheckpointManager(os.path.abspath(folder)) as manager:
        first = manager.latest_step() or 0
        if first:
            wanted = ocp.args.Composite(
                model=ocp.args.StandardRestore(trained),
                data=grain.checkpoint.CheckpointRestore(batches),
            )
            trained = manager.restore(first, args=wanted)["model"]
        for step, (batch, mask) in enumerate(batches, first + 1):
            trained = train_step(trained, batch, mask)
            if step % SAVE_EVERY == 0:
                items = ocp.args.Composite(
                    model=ocp.args.StandardSave(trained),
                    data=grain.checkpoint.CheckpointSave(batches),
                )
                manager.save(step, args=items)
            if step == die_at:
                manager.wait_until_finished()
                os.kill(os.getpid(), signal.SIGKILL)

    values = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(trained["params"]))
    print(f"from step {first}, parameters {hashlib.sha256(values).hexdigest()[:16]}")


def demonstrate():
    def run(*args):
        done = subprocess.run([sys.executable, __file__, *args], stdout=subprocess.PIPE, text=True)
        return done.stdout.strip() or f"ended with code {done.returncode}"

    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        print("undisturbed:", run(whole))
        print("killed at step 50:", run(broken, "--die-at", "50"))
        print("resumed:", run(broken))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--die-at", type=int)
    args = parser.parse_args()
    if args.folder:
        train(args.folder, args.die_at)
    else:
        demonstrate()

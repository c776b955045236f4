"""Data-parallel training that reaches the same loss on one process and on two.

With no arguments, it starts both runs on this machine.
"""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import hybrid_loader as hl


def train_step(weights, batch, mask):
    def loss(weights):
        return jnp.mean((batch["x"] @ weights - batch["y"]) ** 2, where=mask)

    value, grads = jax.value_and_grad(loss)(weights)
    return weights - 0.01 * grads, value


def train(address, count, index):
    # On a cluster these two lines become: jax.distributed.initialize()
    jax.config.update("jax_num_cpu_devices", 2 // count)
    jax.distributed.initialize(address, count, index, cluster_detection_method="deactivate")

    rng = np.random.default_rng(0)
    x = rng.normal(size=(1001, 16))
    data = {"x": x, "y": x @ rng.normal(size=16) + rng.normal(scale=0.1, size=len(x))}
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    with hl.Loader(data, 64, shuffle=True, sharding=sharding) as loader:
        weights, state = np.zeros(16, np.float32), loader.init_state()
        for _ in range(10):
            weights, losses, state = loader.scan(train_step, weights, state)
        loss = np.asarray(losses).mean()
    if jax.process_index() == 0:
        print(f"{count} process(es): loss {loss:.6f}")


def launch(count):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, address, str(count)]
    processes = [subprocess.Popen([*command, str(index)]) for index in range(count)]
    codes = [process.wait() for process in processes]
    if any(codes):
        sys.exit(f"the processes ended with codes {codes}")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    else:
        launch(1)
        launch(2)

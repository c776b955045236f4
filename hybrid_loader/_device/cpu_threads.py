"""Keeping some threads free in JAX's CPU runtime when it simulates many devices.

The runtime has as many threads as there are cores or devices, whichever is more. Each device holds
one while it waits in a callback. If none were left, a transform that uses JAX would wait for a
thread while the devices wait for the transform, which is a deadlock.
"""

import os
import re

import jax

_SPARE = 2


def reserve_spare_threads() -> None:
    """Enlarges the thread pool if necessary. It works only before JAX's first operation."""
    flags = re.findall(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    devices = max(jax.config.values["jax_num_cpu_devices"], *map(int, flags), 1)
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    if devices > 1 and devices + _SPARE > cores:
        os.environ.setdefault("PJRT_NPROC", str(devices + _SPARE))

"""Sources and tools that many tests share. Workers import this module too."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import grain
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from hybrid_loader._order.draws import DrawOrder
from hybrid_loader._order.epochs import EpochOrder

ROOT = Path(__file__).parent.parent

SIZE, BATCH = 523, 192
"""An epoch of three steps, of which the last is short.

Shuffling fewer records takes more rounds of hashing, so a resident loader of a dozen records takes
twice as long to compile.
"""


def columns(size):
    rng = np.random.default_rng(size)
    return {
        "id": np.arange(size, dtype=np.int32),
        "image": rng.integers(1, 256, (size, 3, 2), np.uint8),
        "x": rng.normal(size=(size, 4)).astype(np.float32),
    }


def make_order(size, batch_size, replace=False, **options):
    return DrawOrder(size, batch_size) if replace else EpochOrder(size, batch_size, **options)


def records(data):
    return [{name: column[i] for name, column in data.items()} for i in range(len(data["id"]))]


class Numbers:
    """Record i is int32(i). `hook(i)` runs first, and `reads` lists this process's reads."""

    def __init__(self, size, hook=None):
        self.size, self.hook, self.reads = size, hook, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int and 0 <= index < self.size
        self.reads.append(index)
        if self.hook:
            self.hook(index)
        return np.int32(index % 2**31)


def failing(*bad, error=lambda: OSError("bad disk")):
    def hook(index):
        if index in bad:
            raise error()

    return hook


def write_array_record(path, items, options="group_size:1"):
    writer = ArrayRecordWriter(str(path), options)
    for item in items:
        writer.write(item)
    writer.close()
    return path


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def reader_threads():
    return {thread for thread in threading.enumerate() if "hybrid-loader" in thread.name}


def _deprecations_as_errors():
    """For the package and the script. `PYTHONWARNINGS` takes no pattern for the module."""
    files = (path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("hybrid_loader/**/*.py"))
    modules = ["__main__", *(".".join(file.parts).removesuffix(".__init__") for file in files)]
    kinds = "DeprecationWarning", "FutureWarning"
    return ",".join(f"error::{kind}:{module}" for kind in kinds for module in modules)


def environment(devices=1, optimize=False):
    """With `optimize`, XLA compiles as it does for users, and not with conftest's quick flags."""
    quick = "" if optimize else os.environ.get("XLA_FLAGS", "")
    flags = f"{quick} --xla_force_host_platform_device_count={devices}".lstrip()  # The last wins.
    env = {**os.environ, "XLA_FLAGS": flags, "PYTHONPATH": str(ROOT)}
    env["PYTHONWARNINGS"] = _deprecations_as_errors()
    env.pop("PJRT_NPROC", None)
    if devices > 1:  # Only a CPU can simulate them.
        env["JAX_PLATFORMS"] = "cpu"
    return env


def start_python(*args, devices=1, optimize=False, **options):
    """A new interpreter. `tests.forks` starts a script two seconds sooner."""
    env = environment(devices, optimize)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, *map(str, args)], env=env, text=True, **pipes | options
    )


def finish(process, code=0, seconds=200):
    """The process's (stdout, stderr), once it has ended in time with this code."""
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert code is None or process.returncode == code, out + err
    return out, err


def write_script(folder, body):
    """A script with no `__main__` guard."""
    path = folder / "script.py"
    imports = "import os, sys, time, jax, numpy as np, hybrid_loader as hl\n"
    path.write_text(imports + textwrap.dedent(body))
    return path


def run_script(folder, body, **options):
    return finish(start_python(write_script(folder, body), **options))


class Keep(grain.transforms.Filter):
    def __init__(self, condition):
        self.condition = condition

    def filter(self, element):
        return self.condition(element)

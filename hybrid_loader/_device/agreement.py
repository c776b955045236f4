"""Checking that all the processes of a mesh have made the same loader."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hybrid_loader._device.tracing import is_staging

_WIDTH = 48
"""The bytes that each value may take. A longer one is shortened, and ends with its hash."""


def _gather(sharding: Any, values: Mapping[str, Any]) -> dict[str, dict[int, str]]:
    """Collects each process's values as short strings, by name and process. It is a collective."""
    devices = sharding.mesh.devices.reshape(-1)
    mesh = Mesh(devices, ("all",))
    row = np.array([_short(value) for value in values.values()], f"S{_WIDTH}").view(np.uint8)
    with jax.set_mesh(mesh):
        own = jax.make_array_from_callback(
            (len(devices), len(row)), NamedSharding(mesh, PartitionSpec("all")), lambda _: row[None]
        )
        everywhere = NamedSharding(mesh, PartitionSpec())
        table = jax.device_get(jax.jit(_identity, out_shardings=everywhere)(own))
    texts = np.ascontiguousarray(table).view(f"S{_WIDTH}")
    return {
        name: {d.process_index: text.decode() for d, text in zip(devices, column, strict=True)}
        for name, column in zip(values, texts.T, strict=True)
    }


def require_agreement(sharding: Any, values: Mapping[str, Any]) -> None:
    """Raises in every process if any two have different values. Under `jit` it does nothing."""
    if sharding is None or sharding.is_fully_addressable or is_staging():
        return
    for name, by_process in _gather(sharding, values).items():
        examples = {text: process for process, text in sorted(by_process.items(), reverse=True)}
        if len(examples) > 1:
            pairs = sorted((process, text) for text, process in examples.items())[:4]
            found = ", ".join(f"process {process} has {text}" for process, text in pairs)
            raise ValueError(
                f"the processes disagree on {name}: {found}. Give all of them the same source "
                "and options: each picks out its own rows."
            )


def _short(value: Any) -> bytes:
    text = ascii(value).encode()
    if len(text) <= _WIDTH:
        return text
    return text[: _WIDTH - 19] + b"..." + hashlib.sha256(text).hexdigest()[:16].encode()


def _identity(value: jax.Array) -> jax.Array:
    return value

"""Devices for tests. A CPU simulates four, but a machine with an accelerator may have only one."""

import math

import jax
import pytest


def other_device(number=1):
    """A device that is not JAX's default, if there is one."""
    return jax.devices()[number % jax.device_count()]


def several_devices(count=4):
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    return jax.devices()[:count]


def make_mesh(shape, *args):
    return jax.make_mesh(shape, *args, devices=several_devices(math.prod(shape)))

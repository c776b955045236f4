"""The order layer: (seed, step, rows) to record indices and a mask.

It is pure arithmetic, and runs alike on NumPy and `jax.numpy` arrays. Checkpoints
depend on every constant in it, so nothing here may change what it computes.
"""

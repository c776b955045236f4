"""The order layer, which maps (seed, step, rows) to record indices and a mask.

It is pure arithmetic, and runs on both NumPy and `jax.numpy` arrays. Checkpoints depend on every
constant in it, so no change may alter what it computes.
"""

"""The order again, one row at a time in Python's own integers, and batches from it."""

import jax
import numpy as np

WORD = 2**32


def mix(x):
    x = (x ^ x >> 16) * 0x7FEB352D % WORD
    x = (x ^ x >> 15) * 0x846CA68B % WORD
    return x ^ x >> 16


def salted(x, number):
    return mix((x + (number + 1) * 0x9E3779B9) % WORD)


def key_of(seed, *words):
    high, low = divmod(seed, WORD)
    for word in words:
        for number in range(4):
            high, low = low, (high + mix(salted(low, number) ^ word)) % WORD
    return high, low


def shuffled(seed, epoch, position, size):
    high, low = key_of(seed, 1, epoch % WORD)
    bits = max(1, (size - 1).bit_length() // 2)
    width, height = 2**bits, max(2, -(-size // 2**bits))
    while size > 1:
        row, column = divmod(position, width)
        for pair in range(max(3, -(-20 // bits))):
            first = (salted(high, pair) + low) % WORD
            column = (column + mix(row ^ first)) % width
            row = (row + mix(column ^ (mix(first) + high) % WORD) // 2) % height
        position = row * width + column
        if position < size:
            break
    return position


def drawn(seed, step, row, size):
    high, low = key_of(seed, 2, step)
    a, b = (mix(mix((row + high) % WORD) ^ (salted(high, n) + low) % WORD) for n in (0, 1))
    return (a * WORD + b) * size // WORD**2 if size < WORD else (a * WORD + b) % size


def indices(size, batch_size, steps, *, shuffle=False, replace=False, seed=0, remainder="pad"):
    """int[steps, batch_size], with -1 in masked rows. `steps` is a count or a range."""

    def one(step, row):
        if replace:
            return drawn(seed, step, row, size)
        if remainder == "wrap":
            epoch, position = divmod(step * batch_size + row, size)
        else:
            length = size // batch_size if remainder == "drop" else -(-size // batch_size)
            epoch, position = step // length, step % length * batch_size + row
        if position >= size:
            return -1
        return shuffled(seed, epoch, position, size) if shuffle else position

    steps = range(steps) if isinstance(steps, int) else steps
    return np.array([[one(step, row) for row in range(batch_size)] for step in steps])


def batches(data, batch_size, steps, **order):
    """`(batches, masks)` by plain NumPy indexing, with zeros in masked rows."""
    index = indices(len(jax.tree.leaves(data)[0]), batch_size, steps, **order)

    def take(column):
        rows = column[index]
        rows[index < 0] = 0
        return rows

    return jax.tree.map(take, data), index >= 0

"""The order again, one row at a time in Python's own integers, and batches from it."""

import functools
import math

import jax
import numpy as np

WORD = 2**32


def mix(x):
    x = (x ^ x >> 16) * 0x7FEB352D % WORD
    x = (x ^ x >> 15) * 0x846CA68B % WORD
    return x ^ x >> 16


def salted(x, number):
    return mix((x + (number + 1) * 0x9E3779B9) % WORD)


@functools.lru_cache(1024)
def key_of(seed, *words):
    high, low = divmod(seed, WORD)
    for word in words:
        for number in range(4):
            high, low = low, (high + mix(salted(low, number) ^ word)) % WORD
    return high, low


@functools.lru_cache(2**16)
def shuffled(seed, epoch, position, size, use=1):
    high, low = key_of(seed, use, epoch % WORD)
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


def within_chunk(key, position, size):
    bits = max(1, (size - 1).bit_length() // 2)
    width, height = 2**bits, max(2, -(-size // 2**bits))
    salts = [(key + (number + 1) * 0x9E3779B9) % WORD for number in range(8)]
    while True:
        row, column = divmod(position, width)
        for pair in range(4):
            column = (column + mix(row ^ salts[2 * pair])) % width
            row = (row + mix(column ^ salts[2 * pair + 1]) // 2) % height
        if (position := row * width + column) < size:
            return position


def by_chunks(seed, epoch, edges, window, batch_size, first_row=0):
    """All the records of an epoch of a ChunkShuffle, in their order."""
    (high, low), laid = key_of(seed, 4, epoch), []
    for place in range(len(edges) - 1):
        chunk = shuffled(seed, epoch, place, len(edges) - 1, use=4)
        key, size = mix((mix((chunk + low) % WORD) + high) % WORD), edges[chunk + 1] - edges[chunk]
        laid += [edges[chunk] + within_chunk(key, position, size) for position in range(size)]
    groups = math.gcd(window, batch_size)
    rows, turns, lanes = batch_size // groups, window // groups, []
    for slot in range(first_row, first_row + len(laid)):
        step, row = divmod(slot, batch_size)
        lanes.append(row // rows * turns + (step * rows + row % rows) % turns)
    order = dict(zip(sorted(range(len(laid)), key=lanes.__getitem__), laid, strict=True))
    return [order[slot] for slot in range(len(laid))]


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
    """`(batches, masks)` by plain NumPy indexing. In order, masked rows are zeros."""
    index = indices(len(jax.tree.leaves(data)[0]), batch_size, steps, **order)

    def take(column):
        rows = column[index]
        for batch, count in zip(rows, (index >= 0).sum(1), strict=True):
            for row in range(count, batch_size):
                batch[row] = batch[row % count] if order.get("shuffle") else 0
        return rows

    return jax.tree.map(take, data), index >= 0

"""Bin packing: which records share a row.

Checkpoints depend on what these compute, so it must never change. They use only integers, so that
every platform gets the same result.
"""

import bisect
import itertools
import math
import operator

import numpy as np


def assign_bins(sizes: np.ndarray, capacities: list[int], max_records: int) -> np.ndarray:
    """The bin of each record. Bins are numbered in the order of their first records.

    `sizes` has a row for each capacity, and a column for each record.
    """
    if len(capacities) == 1:
        order, chosen = _best_fit(sizes[0], capacities[0], max_records)
    else:
        order, chosen = _balanced_fit(sizes, capacities, max_records)
    bins = np.empty(len(order), np.int64)
    bins[order] = chosen
    _, firsts = np.unique(bins, return_index=True)
    return firsts.argsort().argsort()[bins]


def _best_fit(sizes: np.ndarray, length: int, max_records: int) -> tuple[np.ndarray, list[int]]:
    """Puts each record, longest first, in the fullest bin that has room for it.

    Returns the records in the order in which they were placed, and the bin of each.
    """
    order, count = (-sizes).argsort(kind="stable"), len(sizes)
    rooms: list[int] = []  # Sorted. For each open bin, its free room * count + its number.
    filled: list[int] = []
    chosen = []
    for needed in (sizes[order] * count).tolist():
        place = bisect.bisect_left(rooms, needed)
        if place == len(rooms):
            room = length * count + len(filled) - needed
            filled.append(0)
        else:
            room = rooms.pop(place) - needed
        chosen.append(number := room % count)
        filled[number] += 1
        if room >= count and filled[number] < max_records:
            bisect.insort(rooms, room)
    return order, chosen


def _balanced_fit(
    sizes: np.ndarray, capacities: list[int], max_records: int
) -> tuple[np.ndarray, list[int]]:
    """Fills one bin at a time, each time with the largest record that still fits in every key.

    It prefers a record that is largest in the key with the most room, so that the keys fill up
    together. A set of records is a Python int with a bit for each, the largest record highest.
    So one `&` for each key finds all that fit, and no loop looks at records that do not.
    """
    fractions = (sizes << 24) // np.array(capacities)[:, None]
    order = fractions.sum(0)[::-1].argsort(kind="stable")
    order = len(order) - 1 - order  # Of equal records, the first is placed first.
    largest_key, common = fractions.argmax(0)[order], math.lcm(*capacities)
    keys = [
        (key, own.tolist(), *_fitting(own), _as_set(largest_key == key), common // capacity)
        for key, (own, capacity) in enumerate(zip(sizes[:, order], capacities, strict=True))
    ]
    left, placed, chosen, number = (1 << len(order)) - 1, [], [], 0
    while left:
        rooms, fitting, preferred = capacities.copy(), left, 0
        for _ in range(max_records):
            record = (fitting & preferred or fitting).bit_length() - 1
            placed.append(record)
            chosen.append(number)
            left ^= 1 << record
            fitting, most = left, -1
            for key, own, steps, sets, largest, scale in keys:
                rooms[key] = room = rooms[key] - own[record]
                fitting &= sets[bisect.bisect(steps, room)]
                if room * scale > most:
                    most, preferred = room * scale, largest
            if not fitting:
                break
        number += 1
    return order[placed], chosen


def _fitting(sizes: np.ndarray) -> tuple[list[int], list[int]]:
    """The distinct sizes in ascending order, and for each n the records of the n smallest sizes."""
    steps, step_of = np.unique(sizes, return_inverse=True)
    sets = [0] * len(steps)
    for record, step in enumerate(step_of.tolist()):
        sets[step] |= 1 << record
    return steps.tolist(), [0, *itertools.accumulate(sets, operator.or_)]


def _as_set(is_member: np.ndarray) -> int:
    return int.from_bytes(np.packbits(is_member, bitorder="little").tobytes(), "little")

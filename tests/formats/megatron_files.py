"""Writes Megatron's files, number by number, in the layout of Megatron-LM's index writer."""

import struct
from pathlib import Path

CODES = {"B": 1, "b": 2, "h": 3, "i": 4, "q": 5, "d": 6, "f": 7, "H": 8}
"""Megatron's code for each of `struct`'s types."""


def write_pair(prefix, documents, kind="H", modes=False):
    """Each document is a list of sequences."""
    tokens, lengths, offsets, firsts = bytearray(), [], [], [0]
    for document in documents:
        for sequence in document:
            lengths.append(len(sequence))
            offsets.append(len(tokens))
            tokens += struct.pack(f"<{len(sequence)}{kind}", *sequence)
        firsts.append(len(lengths))
    count, edges = len(lengths), len(firsts)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[kind], count, edges)
    index += struct.pack(f"<{count}i{count}q{edges}q", *lengths, *offsets, *firsts)
    Path(f"{prefix}.idx").write_bytes(index + bytes(count if modes else 0))
    Path(f"{prefix}.bin").write_bytes(tokens)
    return prefix

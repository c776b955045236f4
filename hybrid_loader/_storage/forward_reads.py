"""Reading large compressed files from front to back, without holding them."""

import collections
import threading
from collections.abc import Sequence
from io import BufferedReader

from hybrid_loader._storage.compression import open_contents
from hybrid_loader._storage.files import ByteRange, File

BLOCK_BYTES = 2**20
KEPT_BLOCKS = 16
"""Threads read a little out of order, so the latest blocks are kept for those that lag."""
_MOST_STARTS = 12
"""If a file has to be reopened this often in one pass, it is not being read in order."""


class ForwardReads:
    """Reads ranges of decompressed files, and keeps decompressors open for the next read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[tuple[File, int], bytes] = {}
        self._open: list[tuple[File, BufferedReader]] = []
        """The decompressors that are part of the way through a file, least recently used first."""
        self._starts = collections.Counter[File]()

    def suits(self, file: File) -> bool:
        """False if reads have gone backwards so often that it is better to hold the whole file."""
        return self._starts[file] < _MOST_STARTS

    def read_ranges(self, file: File, size: int, ranges: Sequence[ByteRange]) -> list[bytes]:
        """`size` is that of the decompressed file."""
        contents = [b""] * len(ranges)
        with self._lock:
            if max(ranges)[1] < size // 16 and self.suits(file):
                self._starts[file] = 0  # A new pass has begun.
            first, block = 0, b""
            for place in sorted(range(len(ranges)), key=ranges.__getitem__):
                start, stop = ranges[place]
                if first <= start and stop <= first + len(block):
                    contents[place] = block[start - first : stop - first]
                    continue
                found = []
                for first in range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES):
                    block = self._block(file, first)
                    found.append(block[max(0, start - first) : stop - first])
                contents[place] = b"".join(found)
        return contents

    def _block(self, file: File, first: int) -> bytes:
        if (file, first) not in self._blocks:
            contents = self._take(file, first)
            while (position := contents.tell()) <= first and (block := contents.read(BLOCK_BYTES)):
                self._blocks.pop((file, position), None)
                self._blocks[file, position] = block
                if len(self._blocks) > KEPT_BLOCKS:
                    del self._blocks[next(iter(self._blocks))]
            self._open = self._open[-_MOST_STARTS:]
            if contents.peek(1):
                self._open.append((file, contents))
        # If the file now ends sooner, its records' checksums tell the caller that it has changed.
        return self._blocks.get((file, first), b"")

    def _take(self, file: File, position: int) -> BufferedReader:
        """Takes the open decompressor that is nearest before the position, or opens a new one."""
        before = [x for x in self._open if x[0] == file and x[1].tell() <= position]
        if not before:
            self._starts[file] += 1
            return open_contents(file)[0]
        self._open.remove(nearest := max(before, key=lambda x: x[1].tell()))
        return nearest[1]

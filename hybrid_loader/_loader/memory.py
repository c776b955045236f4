"""An upper bound on the memory that this process can get."""

import contextlib
import math
import os
import sys
from pathlib import Path

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def most_memory(processes: int) -> float:
    """The bytes that `processes` processes like this one can get in total, or inf if unknown."""
    if sys.platform == "win32":
        return math.inf
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It is missing, or says "max".
            limits.append(int(Path(path).read_text()))
    for kind, field in (resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError):
                limit -= page * int(Path("/proc/self/statm").read_text().split()[field])
            limits.append(max(0, limit) * processes)
    return min(limits)

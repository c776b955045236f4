"""Runs first in a worker, by its path, in the place of the user's script.

The script must not run again there: it may lack a `__main__` guard, join a cluster,
seed `np.random` or load the data. What it defines reaches the worker by value.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__mp_main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.pop("JAX_PLATFORM_NAME", None)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or each worker would use every core.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Ctrl-C goes to the whole process group, but only the parent should answer it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # Ends even a worker whose stuck read holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

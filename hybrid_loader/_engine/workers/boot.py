"""The script that a worker runs first, instead of the user's main script.

The user's script must not run again in a worker: it may lack a `__main__` guard, join a cluster,
seed `np.random` or load the data. The functions and classes that it defines are pickled by value.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__mp_main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.pop("JAX_PLATFORM_NAME", None)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Otherwise each worker uses every core.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Ctrl-C goes to the whole process group, but only the parent should handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # Have Linux kill the worker when its parent dies, even if a stuck read holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

"""What the fork server imports. Nothing here may start JAX's runtime, which a fork would break."""

import contextlib
import gc
import importlib

gc.disable()
for name in "tests.forks", "pyarrow.parquet", "pandas":
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
gc.freeze()  # Otherwise each fork would copy the server's memory in its first collection.
gc.set_threshold(10_000)
gc.enable()

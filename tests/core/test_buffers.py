import weakref

import numpy as np

from hybrid_loader._core.buffers import POOLED_BYTES, Buffers


def test_an_array_that_is_kept_does_not_keep_the_free_buffers_of_a_cleared_pool():
    pool = Buffers()
    _kept, dropped = (pool.empty((POOLED_BYTES,), np.dtype(np.uint8)) for _ in range(2))
    memory = weakref.ref(dropped.base.base.obj)
    del dropped
    assert memory() is not None
    pool.clear()
    assert memory() is None

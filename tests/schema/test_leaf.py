import numpy as np
import pytest

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema.leaf import Leaf


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", "i8", "u8"])
def test_python_integers_are_stacked_exactly_or_refused(dtype):
    leaf, limits = Leaf((), (), np.dtype(dtype), learnt_from=0, x64=True), np.iinfo(dtype)
    stacked = leaf.stack([limits.min, 1, limits.max])
    assert (stacked.dtype, stacked.tolist()) == (dtype, [limits.min, 1, limits.max])
    for value in limits.min - 1, limits.max + 1:
        with pytest.raises(MismatchError, match="does not fit"):
            leaf.stack([1, value])
    with pytest.raises(MismatchError, match="has shape"):
        Leaf((), (2,), np.dtype(dtype), learnt_from=0, x64=True).stack([1, 2])

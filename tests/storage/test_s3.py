"""Reading through s3fs, whose methods differ from those of fsspec's other file systems."""

import io

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from tests import views
from tests.s3_server import serve_bucket

COLUMNS = {
    "id": np.arange(120, dtype=np.int32),
    "x": np.random.default_rng(0).normal(size=120).astype(np.float32),
}


@pytest.fixture(scope="module")
def bucket():
    with serve_bucket() as bucket:
        for number in range(3):
            file = io.BytesIO()
            pq.write_table(pa.table(COLUMNS).slice(40 * number, 40), file, row_group_size=16)
            bucket.put(f"train/{number}.parquet", file.getvalue())
        bucket.put("train/README.md", b"Not data.")
        yield bucket


@pytest.mark.parametrize("shuffle", [False, hl.ChunkShuffle(2)], ids=str)
def test_parquet_by_a_glob(bucket, view, shuffle):
    source = hl.parquet(f"{bucket.url}/train/*.parquet", storage_options=bucket.options)
    with hl.Loader(source, 8, shuffle=shuffle) as loader:
        indices = np.stack([loader.indices(step) for step in range(15)])
        batches, masks = view(loader, 15)
    assert masks.all() and sorted(indices.ravel()) == list(range(120))
    views.assert_same(batches, jax.tree.map(lambda column: column[indices], COLUMNS))


def test_an_image_must_be_the_one_that_was_listed(bucket):
    for name in "1.jpg", "2.jpg":
        bucket.put(f"pets/cat/{name}", b"old")
    source = hl.image_folder(f"{bucket.url}/pets", storage_options=bucket.options)
    bucket.put("pets/cat/2.jpg", b"new")
    assert source[0]["image"] == b"old"
    with pytest.raises(hl.StorageError, match=r"2\.jpg has changed"):
        source[1]

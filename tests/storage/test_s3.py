"""Every format through s3fs, from moto's S3 server."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from tests import views
from tests.formats.test_tar_shards import tar

SHARDS = [range(start, start + 8) for start in range(0, 24, 8)]


def parquet(numbers):
    pq.write_table(pa.table({"id": numbers}), file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def json_lines(numbers):
    return "".join(json.dumps({"id": number}) + "\n" for number in numbers).encode()


FORMATS = {
    "parquet": (parquet, hl.parquet),
    "jsonl": (json_lines, hl.json_lines),
    "jsonl.gz": (lambda numbers: gzip.compress(json_lines(numbers)), hl.json_lines),
    "tar": (lambda numbers: tar([(f"{x}.id", b"%d" % x) for x in numbers]), hl.tar_shards),
}


def number_of(record):
    return np.int32(int(record["id"] if "id" in record else record["image"]))


@pytest.fixture(scope="module")
def sources(bucket):
    """A source of the numbers 0 to 23 in each format."""
    found = {}
    for suffix, (encode, opener) in FORMATS.items():
        for place, numbers in enumerate(SHARDS):
            bucket.put(f"formats/{suffix}/part {place}+.{suffix}", encode(list(numbers)))
        bucket.put(f"formats/{suffix}/README.md", b"Not data.")
        url = f"{bucket.url}/formats/{suffix}" + ("/*.parquet" if suffix == "parquet" else "")
        found[suffix] = opener(url, storage_options=bucket.options)
    for number in range(24):
        bucket.put(f"formats/images/{number // 8}/{number:02}.jpg", b"%d" % number)
    url = f"{bucket.url}/formats/images"
    return found | {"images": hl.image_folder(url, storage_options=bucket.options)}


def check_an_epoch(sources, view, **options):
    everything = hl.concat([hl.mapped(source, number_of) for source in sources.values()])
    with hl.Loader(everything, 8, **options) as loader:
        indices = np.stack([loader.indices(step) for step in range(15)])
        batches, masks = view(loader, 15)
    assert masks.all() and sorted(indices.ravel()) == list(range(120))
    np.testing.assert_array_equal(batches, indices % 24)


@pytest.mark.parametrize(
    ("view", "shuffle"),
    [(views.iterator, False), (views.jit, True), (views.scan, hl.ChunkShuffle(2))],
    ids=["iterator", "jit", "scan"],
)
def test_every_format(sources, view, shuffle):
    check_an_epoch(sources, view, shuffle=shuffle)


@pytest.mark.slow
def test_every_format_in_a_worker(sources):
    check_an_epoch(sources, views.scan, shuffle=hl.ChunkShuffle(2), num_workers=1)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_is_replaced_or_deleted_is_an_error(bucket, suffix):
    (encode, opener), name = FORMATS[suffix], f"replaced/a.{suffix}"
    bucket.put(name, encode([1, 2]))
    source = opener(f"{bucket.url}/{name}", storage_options=bucket.options)
    assert len(source) == 2
    bucket.put(name, encode([2, 1]))
    with pytest.raises(hl.StorageError, match=f"{name} has changed"):
        source[0]
    bucket.delete(name)
    with pytest.raises(FileNotFoundError, match=f"{name} .*NoSuchKey"):
        source[0]


def test_an_image_must_be_the_one_that_was_listed(bucket):
    for name in "1.jpg", "2.jpg":
        bucket.put(f"pets/cat/{name}", b"old")
    source = hl.image_folder(f"{bucket.url}/pets", storage_options=bucket.options)
    bucket.put("pets/cat/2.jpg", b"new")
    assert source[0]["image"] == b"old"
    with pytest.raises(hl.StorageError, match=r"2\.jpg has changed"):
        source[1]


def test_a_presigned_url(bucket):
    bucket.put("signed/a=1.parquet", parquet([5, 6]))
    place = {"Bucket": bucket.url.removeprefix("s3://"), "Key": "signed/a=1.parquet"}
    source = hl.parquet(bucket.client.generate_presigned_url("get_object", place))
    assert list(source) == [{"id": 5}, {"id": 6}] and "Signature" not in repr(source)


def test_a_bucket_that_does_not_exist_is_named(bucket):
    with pytest.raises(FileNotFoundError, match=r"s3://no-such-bucket/.*NoSuchBucket"):
        hl.parquet("s3://no-such-bucket/*.parquet", storage_options=bucket.options)

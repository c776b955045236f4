import gzip
import itertools
import os
import re

import numpy as np
import pytest

import hybrid_loader as hl
from tests.forks import run_forked
from tests.helpers import write_array_record

ITEMS = [bytes([i % 256]) * (i % 5) + b"\0" * (i % 2) for i in range(700)]


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "données 1"
    path.mkdir()
    return path


def read_all(source, **options):
    with hl.Loader(source, 64, **options) as loader:
        return [record for batch in loader for record in batch]


def test_array_records_by_glob_list_or_path(folder, workers):
    parts = {"b": ITEMS[10:], "a": ITEMS[:10], "aa": []}
    paths = [write_array_record(folder / f"{name}.ar", items) for name, items in parts.items()]
    assert read_all(hl.array_records(folder / "*.ar"), num_workers=workers) == ITEMS
    assert read_all(hl.array_records([str(paths[0]), paths[1]])) == ITEMS[10:] + ITEMS[:10]
    assert list(hl.array_records(write_array_record(folder / "[x]", ITEMS[:3]))) == ITEMS[:3]
    shuffled = read_all(hl.array_records(folder / "*.ar"), shuffle=True, num_threads=4)
    assert sorted(shuffled) == sorted(ITEMS)


@pytest.mark.parametrize("replace", [False, True])
def test_shuffled_records_from_many_files_keep_their_places(folder, replace):
    items = [b"%d" % number for number in range(700)]
    cuts = [0, 0, 1, 500, 500, *range(510, 701, 10), 700]
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        write_array_record(folder / f"{number:02}.ar", items[start:stop])
    source, options = hl.array_records(folder / "*.ar"), {"shuffle": True, "replace": replace}
    numbers = read_all(np.arange(700), **options)
    assert read_all(source, **options) == [items[number] for number in numbers]


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "foreign", "folder"])
def test_a_bad_array_record_file_is_named(folder, damage):
    good, bad = write_array_record(folder / "good", ITEMS), folder / "bad"
    contents = {
        "empty": b"",
        "truncated": good.read_bytes()[:-70_000],
        "foreign": b"a,b\n" * 50_000,
    }
    if damage in contents:
        bad.write_bytes(contents[damage])
    elif damage == "folder":
        bad.mkdir()
    with pytest.raises((OSError, ValueError), match=re.escape(str(bad))):
        hl.array_records([good, bad])


def test_array_records_by_folder_or_range(folder):
    write_array_record(folder / "s-09", ITEMS[:10])
    write_array_record(folder / "s-10", ITEMS[10:])
    (folder / "_SUCCESS").touch()
    assert list(hl.array_records(folder)) == list(hl.array_records(folder / "s-{09..10}")) == ITEMS
    write_array_record(folder / "_a.ar", ITEMS[:3])
    assert list(hl.array_records(folder / "*.ar")) == ITEMS[:3]


@pytest.mark.parametrize("url", ["memory://bucket/a.ar", "memory://bucket/*.ar"])
def test_a_url_that_array_record_cannot_open_is_refused(url):
    with pytest.raises(ValueError, match=r"but not memory://bucket.*Download"):
        hl.array_records(url)


@pytest.mark.filterwarnings("ignore:.*group_size")
def test_the_chunks_of_array_records_are_whole_groups_of_about_4_mib(folder):
    items = [bytes(100_000)] * 100
    write_array_record(folder / "a", items, "group_size:1,uncompressed")
    write_array_record(folder / "b", [])
    write_array_record(folder / "c", items, "group_size:16,uncompressed")
    write_array_record(folder / "d", ITEMS[:5])
    edges = hl.array_records(folder).chunk_edges()
    assert edges.tolist() == [0, 41, 82, 100, 132, 164, 196, 200, 205]


def test_a_glob_that_matches_nothing_is_named(folder):
    with pytest.raises(FileNotFoundError, match=r"no file matches .*\*\.ar"):
        hl.array_records(folder / "*.ar")


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_a_file_damaged_later_is_an_error_and_not_wrong_data(folder, opened, damage):
    items = [np.random.default_rng(i).bytes(1000) for i in range(600)]
    first, second = (
        write_array_record(folder / "a", items[:1]),
        write_array_record(folder / "b", items),
    )
    source = hl.array_records([first, second])
    if opened:
        assert source[1] == items[0]
    if damage == "cut":
        os.truncate(second, 100_000)
    else:
        with open(second, "r+b") as file:
            file.seek(100_000)
            file.write(bytes(5000))
    taken = []
    with pytest.raises(hl.RecordError, match=re.escape(str(second))) as raised:
        for batch in hl.Loader(source, 1):
            taken.extend(batch)
    assert (raised.value.file, raised.value.index) == (str(second), len(taken))
    assert taken == [items[0], *items][: len(taken)]


def test_a_slow_group_size_is_warned_about_once(folder):
    for name in "ab":
        write_array_record(folder / name, ITEMS, "group_size:100")
    with pytest.warns(UserWarning, match="group_size:100") as caught:
        assert read_all(hl.array_records(folder / "*")) == 2 * ITEMS
    assert len(caught) == 1


IMAGES = np.random.default_rng(0).integers(0, 256, (5, 28, 28), np.uint8)
LABELS = np.uint8([3, 1, 4, 1, 5])


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.mark.parametrize(("split", "prefix"), [("train", "train"), ("test", "t10k")])
@pytest.mark.parametrize("mark", "-.")
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_files_under_their_usual_names(folder, split, prefix, mark, suffix):
    for name, array in (f"images{mark}idx3", IMAGES), (f"labels{mark}idx1", LABELS):
        data = gzip.compress(idx(array)) if suffix else idx(array)
        (folder / f"{prefix}-{name}-ubyte{suffix}").write_bytes(data)
    data = hl.datasets.mnist(str(folder) if suffix else folder, split)
    np.testing.assert_array_equal(data["image"], IMAGES[..., None], strict=True)
    np.testing.assert_array_equal(data["label"], LABELS.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "has no"),
        (b"", "is empty"),
        (idx(IMAGES)[:-1], "is truncated"),
        (gzip.compress(idx(IMAGES))[:-20], "is truncated"),
        (b"<html>404</html>" * 9, "is not an IDX file"),
        (idx(LABELS), "is not an IDX file"),
        (idx(IMAGES[:4]), "has 4 images"),
    ],
    ids=range(7),
)
def test_a_bad_idx_file_is_named(folder, contents, cause):
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    if contents is not None:
        (folder / "train-images-idx3-ubyte").write_bytes(contents)
    with pytest.raises((OSError, ValueError), match=cause) as raised:
        hl.datasets.mnist(folder, "train")
    assert "train-images-idx3-ubyte" in str(raised.value)


@pytest.mark.slow
def test_files_stay_open_up_to_the_descriptor_limit_with_one_warning_past_it(tmp_path):
    for number in range(300):
        write_array_record(tmp_path / f"{number:03}", [b"%d" % number] * 3)
    out, err = run_forked(
        tmp_path,
        f"""
        import psutil, resource
        for limit in 1024, 200:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 1024))
            with hl.Loader(hl.array_records("{tmp_path}/[0-9]*"), 64, shuffle=True) as loader:
                numbers = [int(x) for _ in range(2) for batch in loader for x in batch]
                assert sorted(numbers) == sorted(6 * list(range(300)))
                time.sleep(0.5)
                print(len(psutil.Process().open_files()))
        """,
    )
    assert out.split() == ["300", "100"]
    assert err.count("ulimit -n") == 1 and "limit of 200" in err

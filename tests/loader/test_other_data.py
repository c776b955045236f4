"""A checkpoint resumes exactly or is refused, whatever was done to the files in between."""

import io
import json
import random
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from tests import views


def write_parquet(path, ids):
    pq.write_table(pa.table({"id": ids}), path, row_group_size=5)


def write_lines(path, ids):
    path.write_text("".join(f'{{"id": {x}}}\n' for x in ids))


def write_tar(path, ids):
    with tarfile.open(path, "w") as tar:
        for number in ids:
            member = tarfile.TarInfo(f"{number}.id")
            member.size = 4
            tar.addfile(member, io.BytesIO(b"%d" % number))


def tokens(record):
    return np.full(2, int(record["id"]), np.int32)


FORMATS = {
    "parquet": (write_parquet, hl.parquet),
    "jsonl": (write_lines, hl.json_lines),
    "tar": (write_tar, hl.tar_shards),
}
HARMLESS = "nothing", "move"
CHANGES = *HARMLESS, "swap files", "swap parts", "rewrite", "add a file", "drop a file"


def nested(parts, rng):
    """The same nesting for the same generator, of `{name: source}`."""

    def wrapped(source):
        for _ in range(rng.randrange(3)):
            source = rng.choice(
                [
                    lambda x: hl.subset(x, slice(None, None, -1)),
                    lambda x: hl.split(x, [0.8, 0.2])[0],
                    lambda x: hl.concat([x, hl.subset(x, [0])]),
                    lambda x: hl.mapped(x, np.negative),
                ]
            )(source)
        return source

    parts = {name: wrapped(hl.mapped(source, tokens)) for name, source in parts.items()}
    if rng.random() < 0.3:
        return hl.mix(parts, dict.fromkeys(parts, 1))
    whole = wrapped(hl.concat(parts))
    return hl.pack(whole, 4) if rng.random() < 0.3 else whole


@pytest.mark.parametrize("seed", range(42))
def test_a_checkpoint_resumes_exactly_or_is_refused(seed, tmp_path):
    rng, change = random.Random(seed), CHANGES[seed % len(CHANGES)]
    kinds = {name: rng.choice(list(FORMATS)) for name in "ab"}
    files = {name: [tmp_path / f"{name}{x}.{kinds[name]}" for x in range(3)] for name in kinds}
    for part, (name, paths) in enumerate(files.items()):
        for number, path in enumerate(paths):
            first = 1000 + 100 * part + 10 * number  # All files have one size.
            FORMATS[kinds[name]][0](path, range(first, first + 10))

    def make():
        parts = {name: FORMATS[kinds[name]][1](paths) for name, paths in files.items()}
        return hl.Loader(nested(parts, random.Random(seed)), 3, shuffle=True, num_threads=0)

    batches = make().iterate(steps=30)
    next(batches), next(batches)
    saved = json.loads(json.dumps(batches.get_state()))
    expected = views.stack(list(batches))

    write, paths = FORMATS[kinds["a"]][0], files["a"]
    if change == "move":
        (tmp_path / "new").mkdir()
        paths[:] = [shutil.copy(x, tmp_path / "new" / f"copy-{x.name}") for x in paths]
    elif change == "swap files":
        paths.reverse()
    elif change == "swap parts":
        files = dict(reversed(files.items()))
    elif change == "rewrite":
        write(paths[1], range(2000, 2010))
    elif change == "add a file":
        write(tmp_path / f"more.{kinds['a']}", range(2000, 2010))
        paths.append(tmp_path / f"more.{kinds['a']}")
    elif change == "drop a file":
        paths.pop()

    resumed = make().iterate(steps=30)
    if change in HARMLESS:
        resumed.set_state(saved)
        views.assert_same(views.stack(list(resumed)), expected)
    else:
        with pytest.raises(ValueError, match="the checkpoint was made"):
            resumed.set_state(saved)


class Named(hl.Source):
    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 10

    def read(self, indices):
        return indices

    def fingerprint(self):
        return self.name


def test_a_fingerprint_is_checked_unless_the_checkpoint_has_none_or_the_user_says_so():
    saved, other = hl.Loader(Named("a"), 2).iterate().get_state(), hl.Loader(Named("b"), 2)
    for load in other.load_state, other.iterate().set_state, iter(other).set_state:
        with pytest.raises(ValueError, match=r"other data than Named\(10 records\)"):
            load(saved)
        load(saved, check_data=False)
        load({key: value for key, value in saved.items() if key != "data"})
    with pytest.raises(ValueError, match="other data"):
        hl.Loader(Named(None), 2).load_state(saved)
    with pytest.raises(TypeError, match="must return a str or None"):
        hl.Loader(Named(7), 2)

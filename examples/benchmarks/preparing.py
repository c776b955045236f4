"""`hl.prepare`: its cost beside a tokeniser, its workers, its requests and its memory."""

import gzip
import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import peers
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import Results, check_numbers, checksum, mixed_checksum, stored
from tables import import_datasets

import hybrid_loader as hl

FILES = 4


def make_texts(count: int) -> list[str]:
    """Documents of about 2 kB, with the long tails that real words and documents have."""
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwypvbgk"))
    words = np.array(["".join(rng.choice(letters, n)) for n in rng.integers(2, 10, 30_000)], object)
    sizes = rng.lognormal(5.3, 0.9, count).astype(int) + 1
    drawn = words[(len(words) ** rng.random(sizes.sum())).astype(int)]
    return [" ".join(x) for x in np.split(drawn, sizes.cumsum()[:-1])]


def write_corpus(folder: Path, texts: list[str], copies: int = 1) -> list[str]:
    paths = []
    for number, places in enumerate(np.array_split(range(len(texts)), FILES)):
        lines = "".join(json.dumps({"text": texts[x]}) + "\n" for x in places)
        data = gzip.compress(lines.encode(), 4)
        for copy in range(copies):
            (path := folder / f"{copies}-{number}-{copy}.jsonl.gz").write_bytes(data)
            paths.append(str(path))
    return paths


def counted(tokens: Any) -> np.ndarray:
    """The checksum of documents, from the number of tokens in each."""
    return checksum(map(int, tokens))


def prepare_anew(paths: list[str], fn: Any, folder: Path, **options: Any) -> np.ndarray:
    """Each run has a new folder, so it indexes the files too."""
    tokens = hl.prepare(hl.json_lines(paths), fn, tempfile.mkdtemp(dir=folder), **options)
    return counted(tokens.lengths_of(np.arange(len(tokens))))


def tokenising(results: Results, _: peers.Columns) -> None:
    import tokenizers

    datasets, texts = import_datasets(), make_texts(200 if results.smoke else 12_000)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:2000], vocab_size=8000, show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())

    def encode(batch: list[str]) -> list[list[int]]:
        return [x.ids for x in tokenizer.encode_batch_fast(batch)]

    def alone() -> np.ndarray:
        batches = (encode(texts[x : x + 1000]) for x in range(0, len(texts), 1000))
        return counted(map(len, itertools.chain.from_iterable(batches)))

    with tempfile.TemporaryDirectory() as name:
        paths = write_corpus(folder := Path(name), texts)

        def hugging_face() -> np.ndarray:
            cache = tempfile.mkdtemp(dir=folder)
            dataset = datasets.Dataset.from_json(paths, cache_dir=cache).map(
                lambda batch: {"ids": encode(batch["text"])}, batched=True, remove_columns="text"
            )
            return counted(pc.list_value_length(dataset.data["ids"]).to_numpy())

        def fn(records: list[Any]) -> list[list[int]]:
            return encode([record["text"] for record in records])

        runs = {
            "hl.prepare": partial(prepare_anew, paths, fn, folder, batched=True),
            "the tokeniser alone": alone,
            "Hugging Face map": hugging_face,
        }
        work = f"Tokenising {sum(map(len, texts)) / 1e6:.0f} MB of gzipped JSON lines"
        race = results.race(work, runs, alone(), rounds=7, unshuffled=runs, warm_up=False)
    ratio = race.ratio("hl.prepare", "the tokeniser alone")
    results.at_most("prepare, time over the tokeniser alone", ratio, 1.3, 1.1)
    ratio = race.ratio("Hugging Face map", "the tokeniser alone")
    results.facts["Hugging Face's map, time over the tokeniser alone"] = f"{ratio:.2f}x"


def hash_words(record: Any) -> list[int]:
    """A tokeniser in pure Python, made slow so that the work outlasts the start of a worker."""
    tokens = []
    for word in record["text"].split():
        value = 0
        for byte in word.encode() * 50:
            value = (value * 31 + byte) % 50_021
        tokens.append(value)
    return tokens


def preparing_in_workers(results: Results, _: peers.Columns) -> None:
    texts = make_texts(20 if results.smoke else 7_000)
    with tempfile.TemporaryDirectory() as name:
        run = partial(prepare_anew, write_corpus(Path(name), texts), hash_words, Path(name))
        runs = {"no workers": run, "two workers": partial(run, num_workers=2)}
        wanted = counted(len(text.split()) for text in texts)
        work = "Preparing with a Python function"
        race = results.race(work, runs, wanted, rounds=1, unshuffled=runs, warm_up=False)
    speed = race.ratio("no workers", "two workers")
    results.at_least("prepare, speed of two workers over none", speed, 1.6, 1.9)


class RequestCounter(logging.Handler):
    """moto's server logs one line for each request."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += " HTTP/" in record.getMessage()


def opening_prepared(results: Results, _: peers.Columns) -> None:
    import s3fs
    from moto.server import ThreadedMotoServer

    def requests_to_open(units: int, folder: Path) -> int:
        (text := folder / f"text-{units}").mkdir()
        for number in range(units):
            (text / f"{number:04}.jsonl").write_text(f"{2 * number}\n{2 * number + 1}\n")
        hl.prepare(hl.json_lines(text), int, made := folder / str(units))
        # These are all that a finished folder needs.
        paths = [*made.glob("*.parquet"), *made.glob("_prepare/*.json")]
        bucket.pipe({f"work/{x.relative_to(folder)}": x.read_bytes() for x in paths})
        before = counter.count
        numbers = hl.prepare(
            hl.json_lines(text), int, f"s3://work/{units}", storage_options=options
        )
        count = counter.count - before
        some = numbers.read(np.arange(0, 2 * units, units // 5))
        check_numbers("the prepared folder", some, len(numbers), shuffled=False, whole=False)
        return count

    server, counter = ThreadedMotoServer("127.0.0.1", 0, verbose=False), RequestCounter()
    log = logging.getLogger("werkzeug")
    log.setLevel(logging.INFO)
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"),
        mock.patch.multiple(log, handlers=[counter], propagate=False),
    ):
        server.start()
        try:
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
            options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
            (bucket := s3fs.S3FileSystem(**options)).mkdir("work")
            few, many = (
                requests_to_open(x, Path(name)) for x in (10, 20 if results.smoke else 1000)
            )
        finally:
            server.stop()
    results.at_most("requests to open 1,000 prepared units, over 10", many / few, 1.5, 1)
    results.facts["Requests to open 10 and 1,000 prepared units on S3"] = f"{few} and {many}"


def pack_bytes(records: list[Any]) -> Any:
    return hl.pack([np.frombuffer(x["text"].encode(), np.uint8) for x in records], 2048)


def print_peak(stage: str, folder: str, *paths: str) -> None:
    """Prepares the rows or reads them. Prints the number of tokens, and the peak in MiB."""
    rows, tokens = hl.prepare(hl.json_lines(paths), pack_bytes, folder, batched=True), 0
    if stage == "training":
        with hl.Loader(rows, 32, shuffle=hl.ChunkShuffle(), pad_value=0) as loader:
            tokens = sum(np.count_nonzero(batch["segment_ids"]) for batch in loader)
    # `getrusage` would report the peak of the process that started this one, if that is higher.
    status = dict(x.split(":", 1) for x in Path("/proc/self/status").read_text().splitlines())
    print(tokens, int(status["VmHWM"].split()[0]) // 1024)


def preparing_memory(results: Results, _: peers.Columns) -> None:
    texts, peaks = make_texts(20 if results.smoke else 8_000), {}
    script = "import sys, preparing; preparing.print_peak(*sys.argv[1:])"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    with tempfile.TemporaryDirectory() as name:
        for copies in 1, 10:
            paths = write_corpus(Path(name), texts, copies)
            for stage in ["training"] if results.smoke else ["prepare", "training"]:
                command = [sys.executable, "-c", script, stage, f"{name}/{copies}", *paths]
                env = os.environ | {"PYTHONPATH": path}
                output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout
                tokens, peaks[stage, copies] = map(int, output.split())
            if tokens != copies * sum(map(len, texts)):
                raise AssertionError(f"the packed rows lost or repeated tokens: {tokens:,} came.")
    for stage in dict(list(peaks)):
        small, large = peaks[stage, 1], peaks[stage, 10]
        results.at_most(f"{stage}, peak memory at ten times the corpus", large / small, 1.3, 1)
        results.facts[f"Peak memory of {stage}, and at ten times the corpus"] = (
            f"{small}, {large} MiB"
        )


def padded_lists(results: Results, _: peers.Columns) -> None:
    rng, count = np.random.default_rng(0), 2_000 if results.smoke else 200_000
    x, sizes = rng.standard_normal((count, 16), np.float32), rng.integers(1, 65, count)
    is_real = np.arange(64) < sizes[:, None]
    tokens = rng.integers(0, 50_000, (count, 64), np.int32) * is_real
    tokens[:, 0] = np.arange(count)

    def write(path: Path, values: np.ndarray, lengths: Any) -> Any:
        features = pa.ListArray.from_arrays(np.arange(count + 1) * 16, x.ravel())
        lists = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), values)
        pq.write_table(pa.table({"x": features, "tokens": lists}), path, row_group_size=4_000)
        return partial(hl.parquet, path)

    def pad(record: Any) -> Any:
        padded = np.zeros(64, np.int32)
        padded[: len(record["tokens"])] = record["tokens"]
        return record | {"tokens": padded}

    def epoch(make_source: Callable[[], Any], **options: Any) -> np.ndarray:
        with hl.Loader(make_source(), 250, shuffle=hl.ChunkShuffle(), **options) as loader:
            return mixed_checksum(batch["tokens"][:, 0].copy() for batch in loader)

    with tempfile.TemporaryDirectory() as name:
        ragged = write(Path(name, "ragged.parquet"), tokens[is_real], sizes)
        plain = write(Path(name, "plain.parquet"), tokens.ravel(), [64] * count)
        (prepared := partial(hl.prepare, ragged(), pad, Path(name, "padded")))()
        runs = {
            "padded by hl.prepare": partial(epoch, prepared),
            "plain Parquet": partial(epoch, plain),
            "padded by a transform": partial(epoch, ragged, transforms=[pad]),
        }
        work = f"Epoch of {count:,} rows with a list to pad"
        race = results.race(work, runs, stored(tokens[:, 0], 250), rounds=5)
    ratio = race.ratio("padded by hl.prepare", "plain Parquet")
    results.at_most("a list padded by prepare, time over plain Parquet", ratio, 1.5)


BENCHMARKS = tokenising, preparing_in_workers, opening_prepared, preparing_memory, padded_lists

"""Parquet behind a server that takes 50 ms to answer, as an object store does."""

import contextlib
import http.server
import multiprocessing
import re
import time
import urllib.request
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Results, checksum, stored

import hybrid_loader as hl

LATENCY = 0.05
ROWS, BATCH = 1024, 128


class SlowFile(http.server.BaseHTTPRequestHandler):
    """Serves ranges of `server.data` under any name."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any

    def do_GET(self) -> None:
        time.sleep(LATENCY)
        data, asked = self.server.data, re.findall(r"\d+", self.headers["Range"] or "")
        first, last = map(int, asked or (0, len(data) - 1))
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[first : last + 1])

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    data: bytes

    def handle_error(self, *_: Any) -> None:
        """A loader that closes hangs up on what it had asked for ahead."""


def serve(data: bytes, connection: Any) -> None:
    with Server(("127.0.0.1", 0), SlowFile) as server:
        server.data = data
        connection.send(server.server_port)
        server.serve_forever()


@contextlib.contextmanager
def served(data: bytes) -> Iterator[str]:
    """Gives the URL. The server has a process of its own, so as not to share the loader's GIL."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(data, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield f"http://127.0.0.1:{ours.recv()}/data.parquet"
    finally:
        process.kill()
        process.join()


def in_turn(url: str, metadata: Any, size: int) -> np.ndarray:
    """One request for each row group, one after another, by a reader that has the footer."""
    file, found = bytearray(size), []
    for number in range(metadata.num_row_groups):
        column = metadata.row_group(number).column(0)
        start = column.dictionary_page_offset or column.data_page_offset
        stop = start + column.total_compressed_size
        request = urllib.request.Request(url, headers={"Range": f"bytes={start}-{stop - 1}"})
        with urllib.request.urlopen(request) as response:
            file[start:stop] = response.read()
        group = pq.ParquetFile(pa.BufferReader(file), metadata=metadata).read_row_group(number)
        found += group["x"].to_numpy().reshape(-1, BATCH).sum(1).tolist()
    return checksum(found)


def epoch(url: str, shuffle: Any) -> np.ndarray:
    """It includes opening the source."""
    with hl.Loader(hl.parquet(url), BATCH, shuffle=shuffle) as loader:
        return checksum(batch["x"].sum() for batch in loader)


def slow_server(results: Results, data: Any) -> None:
    groups = 8 if results.smoke else 200
    numbers = np.random.default_rng(0).integers(2**20, size=groups * ROWS, dtype=np.int32)
    pq.write_table(pa.table({"x": numbers}), sink := pa.BufferOutputStream(), row_group_size=ROWS)
    file = sink.getvalue().to_pybytes()
    shuffles = {"in order": False, "shuffle=True": True, "ChunkShuffle": hl.ChunkShuffle()}
    with served(file) as url:
        metadata, baseline = pq.read_metadata(pa.BufferReader(file)), "the requests in turn"
        runs = {name: partial(epoch, url, shuffle) for name, shuffle in shuffles.items()}
        runs[baseline] = partial(in_turn, url, metadata, len(file))
        work, in_order = f"{groups} row groups behind 50 ms a request", stored(numbers, BATCH)
        race = results.race(
            work, runs, in_order, rounds=3, warm_up=False, unshuffled=["in order", baseline]
        )
    slowest = max(race.ratio(name, baseline) for name in shuffles)
    name = f"{work}, default options: time over the requests in turn"
    results.at_most(name, slowest, 1 / 3, 1 / 10)


BENCHMARKS = (slow_server,)

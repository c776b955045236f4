"""The real clients of Cloud Storage and the Hub, and the refusals of every kind of server."""

import contextlib
import inspect
import json
import os
import pickle
import sys
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from hybrid_loader._storage import paths, urls
from tests.cloud_servers import serve_cloud_storage, serve_hub
from tests.formats.test_tar_shards import tar
from tests.http_server import Handler, Server

SECRET = "open-sesame"


@contextlib.contextmanager
def serve_http(folder):
    with Server(folder) as server:
        yield server, server.url, {}


@contextlib.contextmanager
def serve_s3_objects(folder):
    """To read a file by its name, s3fs needs no more than HTTP. moto never refuses a key."""
    pytest.importorskip("s3fs")
    (folder / "bucket").symlink_to(".")
    with pytest.MonkeyPatch.context() as patch, Server(folder) as server:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        keys = {"key": "dummy", "secret": "dummy", "token": SECRET}
        yield server, "s3://bucket", {"endpoint_url": server.url, **keys}


CLOUDS = {"gs": serve_cloud_storage, "hf": serve_hub}
SERVERS = {"http": serve_http, "s3": serve_s3_objects, **CLOUDS}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(urls, "FIRST_PAUSE", 0)


def skip_if_reads_need_lookups(kind):
    if kind == "gs":
        from fsspec import get_filesystem_class

        if "generation" not in inspect.signature(get_filesystem_class("gs").url).parameters:
            pytest.skip("this gcsfs cannot ask for one version of a file")


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    os.utime(path, (1, 1))  # So that a later write changes the time.


def find(url, options):
    return paths.find(url, options, what="the test")


def told(error):
    return "".join(traceback.format_exception(error)) + repr(error.__context__)


@pytest.mark.parametrize("kind", CLOUDS)
def test_every_format_is_read(tmp_path, kind):
    write(tmp_path / "text/a b.jsonl", b"1\n2\n")
    write(tmp_path / "text/more/c.jsonl", b"3\n")
    write(tmp_path / "shards/0.tar", tar([("a.x", b"1"), ("b.x", b"2")]))
    write(tmp_path / "pets/cat/1.jpg", b"cat")
    write(tmp_path / "pets/dog/1.jpg", b"dog")
    with CLOUDS[kind](tmp_path) as (server, root, options):
        lines = hl.json_lines(f"{root}/text", storage_options=options)
        assert list(pickle.loads(pickle.dumps(lines))) == [1, 2, 3]
        assert lines.file_of(2) == f"{root}/text/more/c.jsonl"
        shards = hl.tar_shards(f"{root}/shards/*.tar", storage_options=options)
        assert [sample["x"] for sample in shards] == [b"1", b"2"]
        pets = hl.image_folder(f"{root}/pets", storage_options=options)
        assert [(x["image"], x["label"]) for x in pets] == [(b"cat", 0), (b"dog", 1)]
        (tmp_path / "pets/dog/1.jpg").write_bytes(b"DOG")
        with pytest.raises(hl.StorageError, match=r"dog/1\.jpg has changed"):
            pets[1]

        server.reset()
        assert len(hl.json_lines(f"{root}/text", storage_options=options)) == 3
        assert server.bytes == 0  # The indexes are cached.
        with pytest.raises(FileNotFoundError, match=f"{root}/nothing"):
            hl.json_lines(f"{root}/nothing", storage_options=options)


@pytest.mark.parametrize("pattern", ["*.parquet", "{00..49}.parquet"])
@pytest.mark.parametrize("kind", CLOUDS)
def test_fifty_files_take_a_few_listings_and_only_their_columns(tmp_path, kind, pattern):
    (tmp_path / "train").mkdir()
    big = [np.random.default_rng(0).bytes(20_000)] * 2
    for number in range(50):
        table = pa.table({"id": [2 * number, 2 * number + 1], "big": big})
        pq.write_table(table, tmp_path / f"train/{number:02}.parquet", row_group_size=1)
    with CLOUDS[kind](tmp_path) as (server, root, options):
        skip_if_reads_need_lookups(kind)
        source = hl.parquet(f"{root}/train/{pattern}", columns=["id"], storage_options=options)
        others = [path for _, path, wanted in server.log if not wanted]
        assert len(others) <= (150 if kind == "gs" and "{" in pattern else 6)
        assert server.gets == 50 and server.bytes == 50 * 2**13
        server.reset()
        with hl.Loader(source, 10, num_threads=0) as loader:
            assert [x for batch in loader for x in batch["id"]] == list(range(100))
        assert all(wanted for _, _, wanted in server.log)
        assert server.gets == 100 and server.bytes < 100 * 200

        server.reset()
        assert pickle.loads(pickle.dumps(source)).read(np.arange(100))["id"].sum() == 4950
        assert sum(not wanted for _, _, wanted in server.log) <= 1  # As in a worker.


@pytest.mark.parametrize("kind", SERVERS)
def test_a_read_is_one_request_and_notices_a_change(tmp_path, kind):
    for name in "a.jsonl", "a.tar":
        write(tmp_path / name, b"0123456789")
    with SERVERS[kind](tmp_path) as (server, root, options):
        skip_if_reads_need_lookups(kind)
        for file in find([f"{root}/a.jsonl", f"{root}/a.tar"], options):
            server.reset()
            assert file.read(6, 9) == b"678"
            assert {wanted for _, _, wanted in server.log} == {"bytes=6-8"} and server.gets == 1
            for new in b"abcdefghij", b"01234567", b"0":
                (tmp_path / file.path.rpartition("/")[2]).write_bytes(new)
                with pytest.raises(hl.StorageError, match="has changed"):
                    file.read(6, 9)
        (tmp_path / "a.tar").unlink()
        with pytest.raises(FileNotFoundError, match=r"a\.tar"):
            file.read(6, 9)


def test_a_partial_answer_needs_no_content_range(tmp_path):
    class Terse(Handler):
        def send_header(self, name, value):
            if name != "Content-Range":
                super().send_header(name, value)

    write(tmp_path / "a.tar", b"0123456789")
    with Server(tmp_path, handler=Terse) as server:
        (file,) = find(f"{server.url}/a.tar", {})
        assert file.read(6, 9) == b"678"
        (tmp_path / "a.tar").write_bytes(b"abcdefghij")
        with pytest.raises(hl.StorageError, match="has changed"):
            file.read(6, 9)


def test_the_hubs_rate_limit_is_waited_out_by_its_own_client(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "ATTEMPTS", 1)
    write(tmp_path / "a.tar", b"0123456789")
    with serve_hub(tmp_path) as (server, root, options):
        (file,) = find(f"{root}/a.tar", options)
        server.fail_every, server.failures = 2, [429]
        assert file.read(6, 9) == b"678" and server.failed == 1


def test_an_outage_of_s3_is_an_error_with_the_reason(tmp_path, monkeypatch):
    write(tmp_path / "a.jsonl", b"1\n")
    with serve_s3_objects(tmp_path) as (server, root, options):
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        (file,) = find(f"{root}/a.jsonl", options)
        server.refusal = 503, *xml("ServiceUnavailable")
        for patience, attempts in (600, 6), (0, 2):
            monkeypatch.setattr(urls, "PATIENCE", patience)
            server.reset()
            with pytest.raises(hl.StorageError, match=f"{attempts} attempts .*ServiceUnavailable"):
                file.read(0, 1)
            assert server.requests == attempts


def xml(code):
    said = f"<Code>{code}</Code><Message>It has expired.</Message><Token-0>{SECRET}</Token-0>"
    return "application/xml", f"<Error>{said}</Error>"


def gcs_json(status):
    error = {"code": status, "message": "It has expired."}
    return "application/json", json.dumps({"error": error})


REFUSALS = [
    ("http", 403, *xml("AccessDenied")),
    ("s3", 400, *xml("ExpiredToken")),
    ("s3", 400, *xml("InvalidToken")),
    ("s3", 403, *xml("SignatureDoesNotMatch")),
    ("gs", 403, *gcs_json(403)),
    ("gs", 401, *gcs_json(401)),
    ("hf", 401, "application/json", '{"error": "It has expired."}'),
    ("hf", 403, "application/json", '{"error": "It has expired."}'),
]


@pytest.mark.parametrize("case", REFUSALS, ids=lambda case: f"{case[0]} {case[1]}")
def test_a_refusal_is_an_error_at_once_with_the_reason(tmp_path, case):
    write(tmp_path / "a.jsonl", b"1\n")
    with SERVERS[case[0]](tmp_path) as (server, root, options):
        (file,) = find(f"{root}/a.jsonl", options)
        server.refusal = case[1:]
        for call, most in (lambda: file.read(0, 1), 1), (lambda: find(file.path, options), 3):
            server.reset()
            with pytest.raises(
                hl.StorageError, match=rf"a\.jsonl.*{case[1]}.*has expired"
            ) as found:
                call()
            assert isinstance(found.value, PermissionError) and SECRET not in told(found.value)
            assert server.requests <= most


def test_a_secret_that_the_server_repeats_is_shown_nowhere(tmp_path):
    pq.write_table(pa.table({"id": range(4)}), tmp_path / "a.parquet", row_group_size=1)
    password, signature = "pass-word", "0123456789abcdef"
    with Server(tmp_path) as server:
        url = f"{server.url}/a.parquet?sig={signature}".replace("://", f"://me:{password}@")
        source = hl.parquet(url, storage_options={"headers": {"X-Key": f"Bearer {SECRET}"}})
        with hl.Loader(source, 2, num_threads=0) as loader:
            texts = [repr(source), repr(loader), repr(iter(loader).get_state())]
            server.refusal = 403, "text/plain", f"No {SECRET}, {password} or {signature} for you"
            with pytest.raises(hl.StorageError, match=r"No \*\*\*, .* for you") as raised:
                list(loader)
    shown = " ".join([*texts, told(raised.value)])
    assert [x for x in (SECRET, password, signature) if x in shown] == []


def test_a_presigned_url_is_only_asked_for_ranges(tmp_path):
    write(tmp_path / "a.jsonl", b"1\n2\n3\n")
    write(tmp_path / "empty.jsonl", b"")
    with Server(tmp_path, head=False) as server:
        source = hl.json_lines([f"{server.url}/{name}.jsonl?sig=1" for name in ("a", "empty")])
        assert len(source) == 3
        assert all(wanted for method, _, wanted in server.log if method == "GET")
        server.reset()
        assert source[1] == 2 and server.log == [("GET", "/a.jsonl?sig=1", "bytes=2-2")]


@pytest.mark.parametrize(
    ("url", "package", "remedy"),
    [
        ("s3://bucket/a", "s3fs", r'pip install "\.\[s3\]"'),
        ("simplecache::s3://bucket/a", "s3fs", r'pip install "\.\[s3\]"'),
        ("gs://bucket/a", "gcsfs", "pip install gcsfs"),
        ("hf://datasets/user/data/a", "huggingface_hub", "pip install huggingface_hub"),
    ],
)
def test_a_missing_package_is_named(monkeypatch, url, package, remedy):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"hl.parquet .* needs {package}.*{remedy}"):
        hl.parquet(url)

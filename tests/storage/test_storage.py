import os
import pickle
import re
import signal
import traceback

import pytest

from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import http_files, paths, urls
from tests.helpers import eventually, start_python, write_script
from tests.http_server import Server

DATA = bytes(range(256)) * 40
NAMES = ["_day=1/a.x", "a b.x", "b.x", "b.y", "sub/c.x", "sub/deep/é.x"]
STRAY = [".hidden.x", "_SUCCESS", "_temporary/0.x", ".git/1.x", "sub/._c.x", "sub_$folder$"]
STRAY += ["README.md", "LICENSE", "sub/dataset_info.json", "_notes.txt", "_delta_log/0.x"]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(urls, "FIRST_PAUSE", 0)
    monkeypatch.setattr(urls, "PATIENCE", 600)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "data.x").write_bytes(DATA)
    with Server(tmp_path) as server:
        yield server


@pytest.fixture(params=["path", "url"])
def root(request, tmp_path, server):
    return str(tmp_path) if request.param == "path" else server.url


def find(pattern, options=None):
    return paths.find(pattern, options, what="the test")


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def contents(pattern):
    return [file.read(0, file.size).decode() for file in find(pattern)]


def test_folders_and_globs_are_sorted_and_pass_over_markers(tmp_path, root):
    write(tmp_path / "d", NAMES + STRAY)
    assert contents(f"{root}/d") == contents(f"{root}/d/") == contents(f"{root}/d/*") == NAMES
    assert contents(f"{root}/d/*.x") == ["a b.x", "b.x"]
    assert contents(f"{root}/d/**/*.x") == [name for name in NAMES if name != "b.y"]
    assert contents(f"{root}/d/*/c.x") == ["sub/c.x"]
    assert contents([f"{root}/d/b.y", f"{root}/d/_S*", f"{root}/d/.hidden.x"]) == [
        "b.y",
        "_SUCCESS",
        ".hidden.x",
    ]


def test_a_name_with_an_underscore_is_data_if_it_is_like_the_others(tmp_path, root):
    data = ["_Xy.x.gz", "_Z/1.x", "a.x"]
    write(tmp_path / "d", data + STRAY)
    assert contents(f"{root}/d") == contents(f"{root}/d/**/*.x*") == data
    assert contents(f"{root}/d/*.gz") == ["_Xy.x.gz"]


@pytest.mark.parametrize(("link", "target"), [("latest", "v1"), ("v1/c", "a")])
def test_a_file_that_links_lead_to_twice_is_refused_unless_listed(tmp_path, link, target):
    write(tmp_path, ["v1/a", "v1/b"])
    (tmp_path / link).symlink_to(target)
    with pytest.raises(ValueError, match=f"{link}.* read twice"):
        find(tmp_path)
    assert contents([tmp_path / link, tmp_path / "v1/a"]).count("v1/a") == 2


@pytest.mark.parametrize("pattern", ["", "*/a.x", "**/*.x"])
def test_a_link_to_nothing_where_a_folder_may_be_is_an_error(tmp_path, pattern):
    write(tmp_path, ["v1/a.x"])
    (tmp_path / "v1.2").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match=r"v1\.2"):
        find(tmp_path / pattern)


def test_a_folder_may_have_a_dot_in_its_name(tmp_path, root):
    write(tmp_path / "v1.2", NAMES)
    assert contents(f"{root}/v1.2") == NAMES


def test_braces(tmp_path, root):
    write(tmp_path, ["s-08", "s-09", "s-10", "t9", "t10"])
    assert contents(root + "/s-{08..10}") == ["s-08", "s-09", "s-10"]
    assert contents(root + "/{t,s-}10") == ["t10", "s-10"]
    assert contents(root + "/t{9..10}") == ["t9", "t10"]
    with pytest.raises(FileNotFoundError, match="s-11"):
        find(root + "/s-{08..11}")
    for braces in "{9..1}", "{0..99999999999999999999}":
        with pytest.raises(ValueError, match="braces"):
            find(f"{root}/{braces}")


def test_a_literal_path_wins_over_a_pattern(tmp_path):
    write(tmp_path, ["[a]", "a", "{1..2}", "[d]/x.y", "d/x.y"])
    assert contents([tmp_path / "[a]", tmp_path / "{1..2}"]) == ["[a]", "{1..2}"]
    assert contents(f"file://{tmp_path}/[d]/*.y") == ["[d]/x.y"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, ["d/a", "e/b"])
    (tmp_path / "d/e").symlink_to(tmp_path / "e")
    (tmp_path / "e/d").symlink_to(tmp_path / "d")
    assert contents(tmp_path / "d") == ["d/a", "e/b"]


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe is a pipe"):
        find(tmp_path / "pipe")


@pytest.mark.parametrize("name", ["nothing", "*.z", "nothing/*.z", "markers"])
def test_no_match_names_the_path(tmp_path, root, name):
    write(tmp_path, ["markers/_SUCCESS"])
    with pytest.raises(FileNotFoundError, match=re.escape(f"{root}/{name.split('/')[0]}")):
        find(f"{root}/{name}")


def test_a_file_reads_ranges_and_pickles(root):
    (file,) = find(f"{root}/data.x")
    copy = pickle.loads(pickle.dumps(file))
    assert {copy} == {file} and (file.path, file.size) == (f"{root}/data.x", len(DATA))
    assert copy.read_ranges([(5, 900), (7, 7), (0, 1)]) == [DATA[5:900], b"", DATA[:1]]
    with file.open() as opened:
        opened.seek(-10, os.SEEK_END)
        assert (opened.read(4), opened.read(99), opened.read()) == (DATA[-10:-6], DATA[-6:], b"")
    with pytest.raises(OSError, match=r"data\.x is cut short") as raised:
        file.read(0, 2**50)
    assert not isinstance(raised.value, StorageError)


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:100]], ids=["same size", "cut"])
def test_a_file_that_changes_is_an_error(tmp_path, root, new):
    os.utime(tmp_path / "data.x", (1, 1))
    (file,) = find(f"{root}/data.x")
    (tmp_path / "data.x").write_bytes(new)
    with pytest.raises(StorageError, match=r"data\.x has changed"):
        file.read(0, 50)


def test_a_file_that_has_gone_is_a_failure_of_the_storage(tmp_path, root):
    (file,) = find(f"{root}/data.x")
    (tmp_path / "data.x").unlink()
    with pytest.raises(StorageError, match=r"data\.x") as raised:
        file.read(0, 50)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), FileNotFoundError)


def test_other_file_systems_of_fsspec(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    for name in NAMES + STRAY:
        fsspec.filesystem("memory").pipe(f"{tmp_path}/{name}", name.encode())
    assert contents(f"memory://{tmp_path}") == NAMES
    assert contents(f"memory://{tmp_path}/b.?") == ["b.x", "b.y"]


def test_many_urls_are_looked_up_at_once(tmp_path, server):
    write(tmp_path, [f"d/{number}" for number in range(10)])
    server.latency = 0.05
    for pattern in "/d", "/d/{0..9}":
        server.reset()
        assert len(find(server.url + pattern)) == 10
        assert server.most_at_once > 1 and server.bytes == 0


def test_passing_failures_change_nothing(tmp_path, server):
    write(tmp_path / "d", NAMES)
    server.fail_every = 2
    assert contents(f"{server.url}/d") == NAMES
    assert server.failed >= len(server.failures)


@pytest.mark.parametrize(
    ("failure", "requests"), [(503, 6), (429, 6), ("short", 6), (404, 1), (403, 1)]
)
def test_retries_are_bounded_and_only_for_what_may_pass(server, failure, requests):
    (file,) = find(f"{server.url}/data.x")
    server.reset()
    server.fail_every, server.failures = 1, [failure]
    with pytest.raises(StorageError, match=re.escape(file.path)):
        file.read(0, 100)
    assert server.requests == requests


def test_a_failing_server_is_not_taken_for_a_missing_file(server):
    server.fail_every, server.failures = 1, [503]
    with pytest.raises(StorageError, match=r"in 6 attempts \(status 503, Service Unavailable\)"):
        find(f"{server.url}/data.x")


def test_a_server_that_sends_nothing_is_given_up(server, monkeypatch):
    monkeypatch.setattr(http_files, "SILENCE", 0.01)
    server.latency = 1
    with pytest.raises(StorageError, match=r"in 6 attempts .*Timeout"):
        find(f"{server.url}/data.x")


def test_a_server_that_ignores_ranges_gives_no_wrong_bytes(server):
    server.ranges = False
    (file,) = find(f"{server.url}/data.x")
    assert file.read(0, file.size) == DATA
    with pytest.raises(StorageError, match="ignores requests for a range"):
        file.read(10, 20)


def test_secrets_reach_the_server_and_no_message(server):
    secret = server.token = "sesame"
    with pytest.raises(PermissionError, match="storage_options") as raised:
        find(f"{server.url}/data.x")
    assert isinstance(raised.value, StorageError)
    options = {"headers": {"Authorization": secret}, "params": {"key": secret}}
    (file,) = find(f"{server.url}/data.x?signature={secret}", options)
    assert file.read(3, 9) == DATA[3:9]
    server.fail_every, server.failures = 1, [500]
    with pytest.raises(OSError) as raised:
        file.read(3, 9)
    assert secret not in repr(file) + "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
def test_ctrl_c_ends_a_program_whose_server_has_stalled(tmp_path, server):
    body = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hl.json_lines(["{server.url}/data.x?a", "{server.url}/data.x?b"])
    """
    server.latency = 600
    with start_python(write_script(tmp_path, body)) as process:
        try:
            eventually(lambda: server.active == 2, 100)
            process.send_signal(signal.SIGINT)
            assert process.wait(http_files.SILENCE / 2) == -signal.SIGINT
        finally:
            process.kill()

"""hl.image_folder. Each file holds its own name, since the source decodes nothing."""

import functools
import http.server
import os
import pickle
import threading

import grain
import numpy as np
import pytest

import hybrid_loader as hl
from tests.http_server import Server

SORTED = [
    "10/a.jpg",
    "2/B.JPEG",
    "2/_1.png",
    "2/z.Tif",
    "2/a/1.jpg",
    "2/a b/1.jpg",
    "2/a/deep.jpg/1.jpg",
    "_other/é #1.webp",
    "cat/1.jpg",
]
STRAY = [
    ".DS_Store",
    "README.txt",
    ".ipynb_checkpoints/1.jpg",
    "__MACOSX/cat/1.jpg",
    "cat/._1.jpg",
    "cat/Thumbs.db",
    "cat/.ipynb_checkpoints/1-checkpoint.jpg",
]


def write(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def names_in(source):
    return [os.fsdecode(x["image"]) for x in source.__getitems__(range(len(source)))]


def test_classes_and_images_are_sorted_and_strays_passed_over(tmp_path, recwarn):
    source = hl.image_folder(write(tmp_path, SORTED[::-1] + STRAY))
    assert source.classes == ["10", "2", "_other", "cat"]
    assert source.labels.tolist() == [0, 1, 1, 1, 1, 1, 1, 2, 3]
    assert source.labels.dtype == source[-1]["label"].dtype == np.int32
    assert names_in(source) == names_in(pickle.loads(pickle.dumps(source))) == SORTED
    assert grain.MapDataset.source(source)[8] == {"image": b"cat/1.jpg", "label": 3}
    assert repr(source) == f"image_folder({str(tmp_path)!r})"
    assert not recwarn


def test_a_relative_path_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, ["cat/1.jpg"]))
    source = hl.image_folder(".")
    monkeypatch.chdir("cat")
    assert names_in(source) == ["cat/1.jpg"]


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    write(tmp_path, ["root/cat/1.jpg", "elsewhere/2.jpg"])
    (tmp_path / "root/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/cat/root").symlink_to("..")
    (tmp_path / "elsewhere/again").symlink_to(".")
    assert names_in(hl.image_folder(tmp_path / "root")) == ["root/cat/1.jpg", "elsewhere/2.jpg"]


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("ant", "unmounted", "ant is a link to nothing"),
        ("cat/v1.2", "unmounted", "v1.2 is a link to nothing"),
        ("kitten", "cat", "cat and .*kitten the same"),
        ("dog/more", "../cat", "cat and .*more the same"),
        ("dog/3.jpg", "../cat/1.jpg", r"1\.jpg and .*3\.jpg the same"),
    ],
)
def test_a_link_that_loses_or_repeats_images_is_refused(tmp_path, link, target, message):
    (write(tmp_path, ["cat/1.jpg", "dog/2.jpg"]) / link).symlink_to(target)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        hl.image_folder(tmp_path)


def test_equal_images_may_be_links_to_one_stored_file(tmp_path):
    write(tmp_path, ["blobs/0a", "root/cat/1.jpg"])
    for name in "2.jpg", "3.jpg":
        (tmp_path / "root/cat" / name).symlink_to("../../blobs/0a")
    assert names_in(hl.image_folder(tmp_path / "root")) == ["root/cat/1.jpg", *["blobs/0a"] * 2]


def test_an_image_that_is_replaced_is_an_error_that_is_not_skipped(tmp_path):
    os.utime(write(tmp_path, ["cat/1.jpg", "cat/2.jpg", "new/2.jpg"]) / "new/2.jpg", (1, 1))
    source = pickle.loads(pickle.dumps(hl.image_folder(tmp_path)))
    os.replace(tmp_path / "new/2.jpg", tmp_path / "cat/2.jpg")
    with pytest.raises(hl.StorageError, match=r"cat/2\.jpg has changed"):
        list(hl.Loader(source, 2, on_error="skip"))


def test_over_http_an_image_must_stay_as_it_was_first_read(tmp_path):
    with Server(write(tmp_path, ["cat/1.jpg"])) as server:
        source = hl.image_folder(server.url + "/")
        assert names_in(source) == ["cat/1.jpg"]
        (tmp_path / "cat/1.jpg").write_bytes(b"another")
        with pytest.raises(hl.StorageError, match="has changed"):
            source[0]


def test_loose_images_draw_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"loose\.jpg") as caught:
        assert len(hl.image_folder(write(tmp_path, ["loose.jpg", "cat/1.jpg"]))) == 1
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("folder", "message"),
    [("", "dog holds no image"), ("cat", "cat has no subfolders"), ("gone", "gone")],
)
def test_a_wrong_folder_is_named(tmp_path, folder, message):
    with pytest.raises(FileNotFoundError, match=message):
        hl.image_folder(write(tmp_path, ["cat/1.jpg", "dog/notes.txt"]) / folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: (os.remove(path), os.symlink("gone", path)), "No such file"),
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: os.truncate(path, 2**30 + 1), "at most 1,073,741,824"),
        (lambda path: (os.remove(path), os.mkfifo(path)), "pipe"),
    ],
)
def test_a_bad_file_is_named(tmp_path, spoil, message):
    spoil(write(tmp_path, ["cat/1.jpg", "cat/2.jpg"]) / "cat/2.jpg")
    source = hl.image_folder(tmp_path)
    with pytest.raises(hl.RecordError, match=message) as caught:
        list(hl.Loader(source, 2))
    assert (caught.value.index, caught.value.file) == (1, str(tmp_path / "cat/2.jpg"))


def test_the_pickle_takes_a_few_bytes_an_image(tmp_path):
    names = [f"n0144076{x % 2}/n0144076{x % 2}_{x}.JPEG" for x in range(1000)]
    assert len(pickle.dumps(hl.image_folder(write(tmp_path, names)))) < 9 * len(names)


def test_a_url_gives_the_same_records(tmp_path):
    pytest.importorskip("aiohttp")
    write(tmp_path / "pets", SORTED + STRAY)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler, False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/pets"
        try:
            for ending in "", "/":
                source = pickle.loads(pickle.dumps(hl.image_folder(url + ending)))
                assert source.classes == ["10", "2", "_other", "cat"]
                assert names_in(source) == SORTED
                assert source.file_of(8) == f"{url}/cat/1.jpg"
        finally:
            server.shutdown()


def test_classes_fix_the_labels_and_may_have_no_image(tmp_path):
    train = write(tmp_path / "train", ["ant/1.jpg", "bee/1.jpg", "cat/1.jpg", "dog/1.jpg"])
    test = write(tmp_path / "test", ["ant/2.jpg", "bee/notes.txt", "dog/2.jpg", "logs/1.txt"])
    classes = hl.image_folder(train).classes
    source = pickle.loads(pickle.dumps(hl.image_folder(test, classes=classes)))
    assert source.classes == classes and source.labels.tolist() == [0, 3]
    assert len(hl.concat([hl.image_folder(train), source])) == 6
    turned = hl.image_folder(test, classes=np.array(classes[::-1]))
    assert names_in(turned) == ["dog/2.jpg", "ant/2.jpg"] and turned[1]["label"] == 3
    with pytest.raises(ValueError, match="Pass the same classes="):
        hl.concat([source, turned])

    saved = hl.Loader(hl.image_folder(train), 1).iterate().get_state()
    hl.Loader(hl.image_folder(train, classes=classes), 1).iterate().set_state(saved)
    with pytest.raises(ValueError, match="other data"):
        hl.Loader(hl.image_folder(train, classes=["none", *classes]), 1).iterate().set_state(saved)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["cat"], "dog holds images, but classes lacks 'dog'"),
        (["cat", "dog", "cat"], "classes has 'cat' 2 times"),
        *((x, "classes must be a list") for x in ([], "dog", {"dog"}, {"dog": 1}, [0, 1], 2)),
    ],
)
def test_wrong_classes_are_named(tmp_path, classes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hl.image_folder(write(tmp_path, ["dog/1.jpg"]), classes=classes)


def test_classes_do_not_excuse_a_folder_with_no_image_at_all(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no subfolder of .* holds an image"):
        hl.image_folder(write(tmp_path, ["dog/1.txt"]), classes=["dog"])

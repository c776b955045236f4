"""The libraries that only some formats need."""

import re
import sys
import tomllib

import pytest

import hybrid_loader as hl
from hybrid_loader._transforms import decode_image
from tests.helpers import ROOT, run_script
from tests.http_server import Server

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def scan_with_a_bar(_):
    loader = hl.Loader([1, 2], 1)
    loader.scan(lambda carry, batch, mask: (carry, None), 0, loader.init_state(), progress=True)


USES = {
    "images": lambda _: hl.DecodeImage(8),
    "remote": hl.tar_shards,
    "zstd": lambda path: len(hl.json_lines(path)),
    "progress": scan_with_a_bar,
}
LIBRARIES = {
    "PIL": "images",
    "simplejpeg": "images",
    "cykooz_resizer": "images",
    "fsspec": "remote",
    "aiohttp": "remote",
    ZSTD: "zstd",
    "tqdm.auto": "progress",
}


@pytest.mark.parametrize(("library", "extra"), LIBRARIES.items())
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, library, extra):
    (tmp_path / "file").write_bytes(b"\x28\xb5\x2f\xfd")
    monkeypatch.setitem(sys.modules, library, None)
    for name in "image_pixels", "image_files", "image_jpegs":
        monkeypatch.delitem(sys.modules, f"{decode_image.__package__}.{name}", raising=False)
        monkeypatch.delattr(sys.modules[decode_image.__package__], name, raising=False)
    monkeypatch.setattr(decode_image, "_module", decode_image._module.__wrapped__)
    remedy = re.escape(f'pip install ".[{extra}]"')
    with Server(tmp_path) as server, pytest.raises(ImportError, match=remedy):
        USES[extra](f"{server.url if extra == 'remote' else tmp_path}/file")
    assert extra in EXTRAS and extra in EXTRAS["all"][0]


@pytest.mark.slow
def test_the_package_imports_none_of_them(tmp_path):
    others = ["pyarrow", "pandas", "polars", "zarr", "tqdm"]
    body = f"""
        print(set({[*LIBRARIES, *others]}) & set(sys.modules))
        list(hl.Loader([dict(a=[1, 2])], 1))
        print({{"torch", "datasets", "h5py", "PIL", "flax", "tqdm", "xarray"}} & set(sys.modules))
    """
    assert run_script(tmp_path, body)[0].split() == ["set()", "set()"]

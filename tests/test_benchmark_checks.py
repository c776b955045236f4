import importlib
import json
import sys

import numpy as np
import pytest

import hybrid_loader as hl
from examples.benchmarks import harness
from tests.helpers import ROOT

DATA = np.random.default_rng(0).integers(0, 256, (100, 3))


@pytest.fixture
def module(monkeypatch):
    """Imports a file of the benchmark, whose files import each other by their plain names."""
    folder = ROOT / "examples" / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    before = set(sys.modules)
    yield importlib.import_module
    for name in {path.stem for path in folder.glob("*.py")} - before:
        sys.modules.pop(name, None)


def race(run, **options):
    return harness.Results(smoke=True).race("work", {"it": run}, harness.stored(DATA, 8), **options)


def test_a_race_fails_if_a_contestant_loses_or_repeats_a_record_or_does_not_shuffle():
    shuffled = hl.Loader(DATA, 8, shuffle=True, pad_value=0)
    assert len(race(harness.scanned(shuffled)).seconds["it"]) == 1
    with pytest.raises(AssertionError, match="it lost or repeated"):
        race(lambda: harness.loop(hl.Loader(DATA, 8, shuffle=True, remainder="drop")))
    with pytest.raises(AssertionError, match="it lost or repeated"):  # It sums the masked rows.
        race(harness.scanned(hl.Loader(DATA, 8, shuffle=True)))
    with pytest.raises(AssertionError, match="it lost or repeated"):
        race(lambda: harness.loop([DATA[[1, *range(1, 100)]]]), unshuffled=["it"])
    with pytest.raises(AssertionError, match="it did not shuffle"):
        race(harness.scanned(hl.Loader(DATA, 8)))
    with pytest.raises(AssertionError, match="it did not shuffle"):
        race(lambda: harness.loop(reversed(list(hl.Loader(DATA, 8)))))


@pytest.mark.parametrize("wrong", range(5))
def test_a_race_checks_the_warm_up_and_every_run_of_every_round(wrong):
    in_order, calls = harness.checksum([1, 2]), iter(range(5))
    runs = {"it": lambda: harness.checksum([4 if next(calls) == wrong else 3])}
    with pytest.raises(AssertionError, match="it lost or repeated"):
        harness.Results(smoke=False).race("work", runs, in_order, rounds=2, repeat=2)


def test_contestants_that_read_different_records_are_checked_against_their_own():
    in_order = {"few": harness.checksum([1, 2]), "many": harness.checksum([1, 2, 3])}
    runs = {"few": lambda: harness.checksum([3]), "many": lambda: harness.checksum([3])}
    with pytest.raises(AssertionError, match="many lost or repeated"):
        harness.Results(smoke=True).race("work", runs, in_order)


def test_a_sweep_picks_the_setting_with_the_lowest_median():
    results, total = harness.Results(smoke=True), harness.checksum([3])
    earlier = {"small": [1, 9, 9, 9], "medium": [5, 5, 5, 99], "large": [7, 7, 7, 7]}
    results.races["sweep"] = harness.Race(earlier)
    runs = dict.fromkeys(earlier, lambda: total)
    assert results.fastest("sweep", runs, harness.checksum([1, 2])) == "medium"


def test_numbered_records_show_a_shuffle_of_whole_files():
    files = np.split(np.arange(1, 101), 10)
    assert harness.mixed_checksum(hl.Loader(np.concatenate(files), 8, shuffle=True))[0] == 5050
    with pytest.raises(AssertionError, match="did not shuffle"):
        harness.mixed_checksum(hl.Loader(np.concatenate(files[::-1]), 8))


@pytest.mark.parametrize(
    ("numbers", "whole", "error"),
    [
        ([3, 0, 4, 1, 5, 2], True, None),
        ([3, 0, 5], False, None),
        ([3, 0, 5], True, "lost or repeated"),
        ([3, 0, 3], False, "lost or repeated"),
        ([3, 0, 6], False, "lost or repeated"),
        ([], False, "lost or repeated"),
        ([3, 4, 5, 0, 1, 2], True, "did not shuffle"),
    ],
)
def test_the_numbers_of_records_are_checked_one_by_one(numbers, whole, error):
    if error is None:
        harness.check_numbers("it", numbers, 6, shuffled=True, whole=whole)
        return
    with pytest.raises(AssertionError, match=f"it {error}"):
        harness.check_numbers("it", numbers, 6, shuffled=True, whole=whole)


@pytest.mark.parametrize(
    ("file", "part", "fault", "error"),
    [
        ("footprint", "start_up", {"shuffle": False}, "did not shuffle"),
        ("footprint", "soak", {"shuffle": False}, "did not shuffle"),
        ("on_storage", "many_files", {"shuffle": False}, "did not shuffle"),
        ("tables", "many_parquet_files", {"remainder": "drop"}, "lost or repeated"),
        ("packing", "planning", {"remainder": "wrap"}, "lost or repeated"),
    ],
)
def test_a_part_with_checks_of_its_own_notices_a_faulty_loader(
    module, monkeypatch, file, part, fault, error
):
    loader, data = hl.Loader, module("command").load_images(None, 1000)
    monkeypatch.setattr(hl, "Loader", lambda *args, **options: loader(*args, **options | fault))
    with pytest.raises(AssertionError, match=error):
        getattr(module(file), part)(harness.Results(smoke=True), data)


def meets(results, _):
    results.at_least("fast enough", 2, must=2, aim=3)
    results.at_most("only an aim", 9, must=None, aim=1)
    results.race("sums", {"it": lambda: harness.checksum([3])}, harness.checksum([1, 2]), rounds=3)


def misses(results, _):
    results.at_least("too slow", 1.9, must=2)
    results.at_most("too large", np.float32(1.5), must=1.25)
    results.at_most("not a number", np.nan, must=1)


def raises(results, _):
    results.facts["before the error"] = "kept"
    raise OSError("no room")


@pytest.fixture
def command(module, monkeypatch, tmp_path):
    """Runs the command on these parts, and returns the message with which it fails, if it does."""

    def run(*args, parts=None):
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--out", str(tmp_path), *args])
        try:
            module("command").main(parts or {x.__name__: x for x in (raises, misses, meets)}, "")
        except SystemExit as stopped:
            return stopped.code

    return run


def test_the_command_fails_with_every_miss_and_error_and_keeps_the_other_results(command, tmp_path):
    assert command().splitlines()[1:] == [
        "- raises raised OSError: no room",
        "- misses missed a must: too slow is 1.900x, and must be ≥ 2x",
        "- misses missed a must: too large is 1.500x, and must be ≤ 1.25x",
        "- misses missed a must: not a number is nanx, and must be ≤ 1x",
    ]
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "| fast enough | 2.00x | ≥ 2x | ≥ 3x | aim missed |" in text
    assert "| before the error | kept |" in text
    assert "**Failed:** raises raised OSError: no room" in text


def test_tiny_work_misses_no_must_but_fails_on_an_error(command):
    assert command("--smoke", "--only", "misses") is None
    assert "no room" in command("--smoke", "--only", "raises")


def test_runs_of_separate_parts_add_up_and_a_part_replaces_its_earlier_run(command, tmp_path):
    assert command("--only", "misses")
    assert command("--only", "meets") is None
    assert command("--only", "meets") is None
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert text.count("| too slow | 1.90x | ≥ 2x |  | **missed** |") == 1
    assert text.count("| fast enough |") == 1
    raw = json.loads((tmp_path / "results.json").read_text())
    assert len(raw["meets"]["results"]["races"]["sums"]["seconds"]["it"]) == 3


def test_quick_runs_the_headline_parts_on_real_work_and_needs_a_figure_from_each(
    module, command, monkeypatch, tmp_path
):
    pytest.importorskip("matplotlib")
    rows, sizes = module("headlines").HEADLINES[:2], []
    monkeypatch.setattr(module("headlines"), "HEADLINES", rows)

    def headline(results, data, target):
        sizes.append((results.smoke, len(data["label"])))
        results.at_least(target, 2, must=1)

    parts = {row.part: lambda *args, row=row: headline(*args, row.target) for row in rows}
    assert command("--quick", parts=parts | {"raises": raises}) is None
    assert sizes == [(False, 60_000)] * len(rows)
    assert (tmp_path / "results.png").stat().st_size
    renamed = {rows[0].part: lambda *args: headline(*args, "another name")}
    assert f"no figure for {rows[0].target!r}" in command("--only", rows[0].part, parts=renamed)

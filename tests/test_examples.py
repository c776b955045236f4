import itertools
import re
from pathlib import Path
from pydoc_data import topics as pydoc_topics

import numpy as np
import pytest

from tests.forks import ForkedScript
from tests.helpers import ROOT, finish, start_python
from tests.prepare.tools import as_gzip
from tests.s3_server import serve_bucket

pytestmark = pytest.mark.slow

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def run(name, *args, optimize=True, start=ForkedScript):
    return finish(start(ROOT / "examples" / name, *args, optimize=optimize), seconds=280)[0]


def numbers(text, label):
    """The numbers after each `label` in the text."""
    lines = re.findall(rf"{re.escape(label)}(.*)", text)
    return [[float(x) for x in re.findall(r"-?\d+\.?\d*", line)] for line in lines]


@pytest.mark.parametrize(("args", "least"), [((), 90), (("--data", FASHION_MNIST), 80)])
def test_the_quickstart_learns_the_same_in_both_views(args, least):
    if args and not FASHION_MNIST.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    looped, compiled = numbers(run("quickstart.py", *args), "test accuracy")
    assert looped[0] > least
    assert compiled[0] == pytest.approx(looped[0], abs=0.3)


def test_sgld_finds_the_exact_posterior():
    out = run("sgld.py")
    spread = numbers(out, "exact spread:")
    np.testing.assert_allclose(
        numbers(out, "chains' mean:"), numbers(out, "exact mean:"), atol=0.003
    )
    np.testing.assert_allclose(numbers(out, "chains' spread:"), spread, rtol=0.1)
    np.testing.assert_allclose(numbers(out, "from reduce:"), numbers(out, "from NumPy:"), rtol=1e-5)


def test_callbacks_log_and_change_batches():
    out = run("callbacks.py", optimize=False)
    assert out.count("rows, mean pixel") == 4
    assert numbers(out, "the host saw:") == [[100] * 10]
    assert numbers(out, "the step got:") == [[200, *[100] * 8, 0]]


def test_a_killed_run_resumes_to_the_same_parameters():
    whole, killed, resumed = run("resume.py", optimize=False).splitlines()
    assert killed.endswith("code -9")
    assert resumed == whole.replace("undisturbed: from step 0", "resumed: from step 40")


def test_a_folder_of_images_trains_with_workers():
    assert numbers(run("images.py", optimize=False), "test accuracy")[0][0] > 90


def test_parquet_trains_a_classifier():
    assert numbers(run("parquet.py", optimize=False), "test accuracy")[0][0] > 93


def test_a_language_model_trains_from_a_bucket_and_resumes_bit_for_bit(tmp_path, monkeypatch):
    # 95% of these fill 80 batches. A last, shorter scan would compile the model twice more.
    text = " ".join(pydoc_topics.topics["specialnames"].split()).encode("ascii", "ignore").decode()
    texts = itertools.cycle(re.findall(".{64}", text))
    records = [{"text": x} for x in itertools.islice(texts, 2680)]
    with serve_bucket() as bucket:
        for number in range(3):
            bucket.put(f"text/{number}.jsonl.gz", as_gzip(records[number::3]))
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.options["endpoint_url"])
        monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", bucket.options["endpoint_url"])
        args = "--text", f"{bucket.url}/text/*.jsonl.gz", "--tokens", f"{bucket.url}/tokens"
        args += "--checkpoints", tmp_path
        process = ForkedScript(ROOT / "examples/language_model.py", *args, "--die-at", 80)
        killed = finish(process, code=-9)[0]
        resumed = run("language_model.py", *args, optimize=False)
    (first, total), (second, _) = numbers(killed + resumed, "tokenised")
    assert first >= total == 2680 and second < 50
    _, unsaved = re.findall("step .*", killed)
    assert unsaved.startswith("step 80:") and re.findall("step .*", resumed)[0] == unsaved
    assert numbers(resumed, "perplexity")[0][0] < 20


def test_fine_tuning_compiles_few_shapes_and_resumes_in_mid_epoch():
    out = run("fine_tune.py", optimize=False)
    whole, resumed = re.findall(r"(?:undisturbed|resumed): (\w+)", out)
    assert whole == resumed
    assert numbers(out, "by length:")[0][0] > 1.3 * numbers(out, "shuffled:")[0][0]
    assert numbers(out, "shapes compiled:")[0][0] <= 4
    assert numbers(out, "accuracy:")[0][0] > 70


def test_sharded_evaluation_equals_numpy():
    expected, *found = numbers(run("evaluate.py", optimize=False, start=start_python), "accuracy")
    assert found == [expected] * 2
    assert expected[1] == 1003


def test_two_processes_reach_the_loss_of_one():
    (one,), (two,) = numbers(run("data_parallel.py", optimize=False), "loss")
    assert two == pytest.approx(one, rel=1e-3)
    assert one < 0.1


@pytest.mark.timeout(1800)  # It takes two minutes, and many times that on a busy machine.
def test_the_benchmarks_run_and_every_contestant_delivers(tmp_path):
    pytest.importorskip("jax_sgmc")
    benchmarks = start_python(ROOT / "examples" / "benchmarks", "--smoke", "--out", tmp_path)
    finish(benchmarks, seconds=1700)
    assert "| scan, speed over jax-sgmc |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").stat().st_size

import gc
import importlib.metadata
import os
import sys

# Without bytecode files, each of the tests' processes would compile all its imports anew.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.dont_write_bytecode = False

# To test on a GPU, set JAX_PLATFORMS=cuda,cpu. Many processes must then share its memory.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# The tests compile thousands of tiny programs, and run each once.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
)
if importlib.metadata.version("jax").startswith("0.10."):  # Later ones refuse this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax
import pytest

from tests import forks, views
from tests.helpers import ROOT
from tests.s3_server import serve_bucket


def pytest_sessionstart():
    gc.set_threshold(10_000)  # Imports and JAX's tracing make very many objects.


def pytest_collection_modifyitems(items):
    # The examples are the longest tests. If they ran last, one process would finish them alone.
    items.sort(key=lambda item: item.path.name != "test_examples.py")


def pytest_collection_finish(session):
    if any(item.get_closest_marker("slow") for item in session.items):
        os.environ["PYTHONPATH"] = str(ROOT)
        forks.start_server()
    gc.freeze()  # Spare the garbage collector the imported libraries.


@pytest.fixture(autouse=True)
def _forked_workers(request):
    marks = {mark.name for mark in request.node.iter_markers()}
    with pytest.MonkeyPatch.context() as patch:
        if "slow" in marks and "spawns" not in marks:
            forks.fork_instead_of_spawning(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def _cache_home(tmp_path_factory):
    """Keeps indices out of the user's own cache, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """Each loader compiles its own programs, and many tests make loaders that are alike."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def bucket():
    """A bucket on moto's S3 server. Tests share it, so each writes under a prefix of its own."""
    with serve_bucket() as bucket:
        yield bucket


@pytest.fixture(params=views.ALL, ids=lambda view: view.__name__)
def view(request):
    """`view(loader, steps, state=None)` gives stacked NumPy `(batches, masks)`."""
    return request.param


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.slow)], ids=["threads", "workers"])
def workers(request):
    return request.param

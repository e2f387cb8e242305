"""Settings for every test, and the models and the cluster that tests in several files share."""

import atexit
import gc
import os
import sys
import tempfile

import pytest

# Torch reads this when it is imported. Its idle threads would spin on the other tests' cores.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # So would those of numpy's matmuls.

import torch

if not torch.cuda.is_available():  # Triton reads this once, when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that share a core wait for each other.
    torch.set_num_threads(1)

from headrace import Client, launch
from tests.support import checkpoints
from tests.support.paths import ROOT

# At the default of 700, collections slow down imports, Triton's interpreter and the simulator.
gc.set_threshold(50_000)
# jsonschema would import this for IRIs, which no test has, and building its parsers takes seconds.
sys.modules["rfc3987_syntax"] = None

# The tests in these folders start clusters, or compile or interpret kernels.
SLOW_FOLDERS = [ROOT / "tests" / name for name in ("e2e", "gpu", "kernels")]


def pytest_itemcollected(item):
    if any(map(item.path.is_relative_to, SLOW_FOLDERS)):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Spares every later garbage collection the millions of objects that the imports made."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def _shared_import_index(tmp_path_factory):
    """Makes each process that a test starts run `tests/support/site/sitecustomize.py`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/site"), prepend=os.pathsep)
        patch.setenv("HEADRACE_TEST_INDEX", str(tmp_path_factory.mktemp("import_index")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """Keeps the tests away from the user's own server, and from the user's log settings."""
    with (
        tempfile.TemporaryDirectory(prefix="headrace-", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("HEADRACE_TMPDIR", folder)
        patch.delenv("HEADRACE_LOG_STATS_INTERVAL", raising=False)
        yield


@pytest.fixture(scope="session")
def quick_model(tmp_path_factory):
    """A model that repeats itself and is quick: SmolLM2 on a GPU, and a tiny one on a CPU."""
    if torch.cuda.is_available():
        return checkpoints.smol_folder()
    return checkpoints.repetitive_checkpoint(tmp_path_factory.mktemp("quick_model"))


@pytest.fixture(scope="session")
def smol_shaped_model(tmp_path_factory):
    """A model with SmolLM2's matrix sizes: SmolLM2 on a GPU, and two random layers on a CPU."""
    if torch.cuda.is_available():
        return checkpoints.smol_folder()
    folder = tmp_path_factory.mktemp("smol_shaped_model")
    return checkpoints.seeded_checkpoint(folder, **checkpoints.SMOL_SHAPE)


@pytest.fixture(scope="session")
def cluster(_own_environment):
    """A cluster that serves SmolLM2 in float32. It starts when a test first asks for it."""
    flags = {"served_model_name": checkpoints.SMOL, "dtype": "float32", "max_model_len": 2048}
    with launch(checkpoints.smol_folder(), **flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(cluster):
    with Client(cluster.socket) as connected:
        yield connected

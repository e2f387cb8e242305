"""Fixtures for every test: one shared SmolLM2 cluster, started when a test first asks for it."""

import os
import tempfile

import pytest

# Torch reads this when it is imported. Its idle threads would spin on the other tests' cores.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")

import torch

if not torch.cuda.is_available():  # Triton reads this once, when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that share a core wait for each other.
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_socket_folder():
    """Keeps the default socket away from any server that the user has running."""
    with (
        tempfile.TemporaryDirectory(prefix="headrace-", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("HEADRACE_TMPDIR", folder)
        yield


@pytest.fixture(scope="session")
def cluster(_own_socket_folder):
    from headrace import launch
    from tests.support.checkpoints import SMOL, smol_folder

    flags = {"served_model_name": SMOL, "dtype": "float32", "max_model_len": 2048}
    with launch(str(smol_folder()), **flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(cluster):
    from headrace import Client

    with Client(cluster.socket) as connected:
        yield connected

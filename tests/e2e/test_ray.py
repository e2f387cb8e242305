"""Runs the Ray scenario in a network namespace, where only loopback can be reached."""

import shutil
import subprocess
import sys

import pytest
from huggingface_hub.constants import ENDPOINT

from headrace.config.server_config import ServerConfig
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.paths import ROOT

pytest.importorskip("ray", reason="Ray is an extra")

# Ray looks for the machine's outward address and would listen on it, hence the namespace. There,
# this program brings loopback up (SIOCSIFFLAGS with IFF_UP | IFF_RUNNING) and runs its arguments.
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41)); "
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


def test_a_token_takes_the_launcher_s_hub_with_it(monkeypatch):
    from headrace.launcher.ray_workers import forwarded_variables

    for name in "HF_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        monkeypatch.delenv(name, raising=False)
    assert "HF_ENDPOINT" not in forwarded_variables(ServerConfig())
    assert forwarded_variables(ServerConfig(hf_token="sesame"))["HF_ENDPOINT"] == ENDPOINT
    monkeypatch.setenv("HF_TOKEN", "sesame")
    assert forwarded_variables(ServerConfig())["HF_ENDPOINT"] == ENDPOINT


def test_replicas_on_two_nodes_and_a_node_that_is_removed(tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]
    if not shutil.which("unshare") or subprocess.run([*isolated, "-V"]).returncode:
        pytest.skip("Ray is kept to a network namespace, and none can be made here")
    model = short_vocab_checkpoint(tmp_path, max_position_embeddings=2048)
    command = [*isolated, "-m", "tests.support.ray_scenario", model]
    assert subprocess.run(command, cwd=ROOT).returncode == 0

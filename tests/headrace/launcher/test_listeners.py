"""Tests how the launcher reserves its port, its client socket and its private folder."""

import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from headrace import Client, StartupError
from headrace.config.addresses import MAX_IPC_PATH_BYTES, default_socket, http_url, user_folder
from headrace.config.server_config import ServerConfig
from headrace.launcher import listeners


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(listeners, "_RETRY_SECONDS", 0)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("HEADRACE_TMPDIR", name)
        yield Path(name)


@pytest.fixture
def stack(folder):
    with ExitStack() as stack:
        listeners.make_private_folder(stack)
        yield stack


def test_a_folder_too_deep_for_a_second_models_sockets_is_refused(stack, folder, monkeypatch):
    spare = MAX_IPC_PATH_BYTES - len(f"{listeners.make_private_folder(stack)}/report.sock")
    (deep := folder / ("d" * (spare - 1))).mkdir()
    monkeypatch.setenv("HEADRACE_TMPDIR", str(deep))
    listeners.make_private_folder(stack)
    with pytest.raises(StartupError, match="HEADRACE_TMPDIR"):
        listeners.make_private_folder(stack, num_models=2)


def test_a_port_in_use_is_refused(stack):
    port = listeners.bind_http(stack, "localhost", 0)[0].getsockname()[1]
    with pytest.raises(StartupError, match=f"port {port} .* in use"):
        listeners.bind_http(stack, "127.0.0.1", port)
    with pytest.raises(StartupError, match="in use; choose another --socket"):
        listeners.claim_socket(stack, f"tcp://127.0.0.1:{port}")


def test_only_a_host_beyond_loopback_warns(stack, monkeypatch):
    warnings = []
    monkeypatch.setattr(listeners.logger, "warning", lambda *args: warnings.append(args))
    listeners.bind_http(stack, "127.0.0.1", 0)
    assert warnings == []

    class Public(socket.socket):  # Never bound, so that the test opens nothing to the network.
        def getsockname(self):
            return ("0.0.0.0", 8000)

    monkeypatch.setattr(listeners, "_listen", lambda host, port: [Public()])
    listeners.bind_http(stack, "0.0.0.0", 8000)
    assert "other machines" in warnings[0][0]


def test_a_tcp_host_and_port_zero_are_resolved(stack):
    host, port = listeners.claim_socket(stack, "tcp://localhost:0").rsplit(":", 1)
    assert host == "tcp://127.0.0.1" and int(port) > 0


def test_a_claimed_path_is_in_use_until_released(stack, folder):
    with ExitStack() as first:
        listeners.claim_socket(first, f"ipc://{folder}/s")
        with pytest.raises(StartupError, match="in use"):
            listeners.claim_socket(stack, f"ipc://{folder}/s")
        assert (folder / "s").is_socket()
    assert not (folder / "s").exists()


def test_a_stale_socket_is_replaced(stack, folder):
    socket.create_server(str(folder / "s"), family=socket.AF_UNIX).close()
    listeners.claim_socket(stack, f"ipc://{folder}/s")
    with socket.socket(socket.AF_UNIX) as probe:
        assert probe.connect_ex(str(folder / "s")) == 0


def test_other_files_are_left_alone(stack, folder):
    (folder / "notes").write_text("keep")
    with pytest.raises(StartupError, match="not a socket"):
        listeners.claim_socket(stack, f"ipc://{folder}/notes")
    assert (folder / "notes").read_text() == "keep"
    with pytest.raises(StartupError, match="No such file"):
        listeners.claim_socket(stack, f"ipc://{folder}/absent/s")


def test_only_the_first_server_gets_the_default_socket(stack):
    assert listeners.claim_default_socket(stack) == default_socket()
    assert listeners.claim_default_socket(stack) is None


def test_private_folders_of_dead_servers_are_removed(stack):
    [live] = user_folder().iterdir()
    (user_folder() / "cluster-dead").mkdir()
    with ExitStack() as second:
        new = listeners.make_private_folder(second)
        assert set(user_folder().iterdir()) == {live, new}
        assert new.stat().st_mode & 0o777 == 0o700
    assert list(user_folder().iterdir()) == [live]


def test_a_socket_folder_that_others_can_write_is_refused(stack):
    user_folder().chmod(0o777)
    with pytest.raises(StartupError, match="mode 0700"):
        listeners.make_private_folder(stack)
    with pytest.raises(PermissionError, match="mode 0700"):
        Client()


def test_urls_can_be_used_as_printed():
    assert http_url(ServerConfig(host="0.0.0.0", port=1)) == "http://127.0.0.1:1"
    assert http_url(ServerConfig(host="::1", port=1)) == "http://[::1]:1"

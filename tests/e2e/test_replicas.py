"""Two replicas behind two frontends."""

import os
import signal

import httpx
import pytest

from headrace import launch
from tests.support import scaling
from tests.support.checkpoints import seeded_checkpoint


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model = seeded_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
    with launch(model, api_server_count=2, **scaling.FLAGS) as cluster:
        yield cluster


def test_conversations_stay_with_their_prefix_and_load_is_even(pair):
    scaling.assert_conversations_stay_and_load_is_even(pair)


@pytest.mark.parametrize(("replica", "roles"), [(0, ["worker"]), (1, ["scheduler", "worker"])])
def test_killing_either_replica_loses_no_token(pair, replica, roles):
    def strike(status):
        for role in roles:
            os.kill(scaling.pid_of(status, replica, role), signal.SIGKILL)

    scaling.assert_no_token_is_lost(pair, replica, strike)


def test_either_frontend_serves_http_and_reports_every_replica(pair):
    pids = [
        each["pid"] for each in scaling.status_of(pair)["processes"] if each["role"] == "frontend"
    ]
    assert len(pids) == 2
    for number, other in enumerate(reversed(pids)):
        os.kill(other, signal.SIGSTOP)
        try:
            assert httpx.post(f"{pair.url}/v1/completions", json={"prompt": "Hi"}).is_success
            metrics = httpx.get(f"{pair.url}/metrics").text
        finally:
            os.kill(other, signal.SIGCONT)
        assert (
            f'frontend="{number}"' in metrics and metrics.count("\nvllm:num_requests_running") == 2
        )

"""Two replicas behind two frontends share the load, and cover for each other."""

import os
import signal

import httpx
import pytest

from headrace import Client, launch
from headrace.frontend.engine.routing import Router
from headrace.ipc.payloads import Sampling
from headrace.ipc.scheduler_messages import Submit
from tests.support import scaling
from tests.support.checkpoints import short_vocab_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return short_vocab_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def pair(model):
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


def test_a_replica_past_its_restarts_rests_while_the_other_serves(model):
    with (
        launch(model, max_restarts=1, **scaling.FLAGS) as cluster,
        Client(cluster.socket) as client,
    ):
        for _ in range(2):
            status = scaling.status_of(cluster, scaling.all_ready)
            os.kill(scaling.pid_of(status, 1, "worker"), signal.SIGKILL)
            scaling.status_of(cluster, lambda now: not now["replicas"][1]["ready"])
        assert len(client.generate(["Hi"] * 4, scaling.LONG)) == 4
        assert [each["ready"] for each in scaling.status_of(cluster)["replicas"]] == [True, False]


def test_a_short_common_prefix_does_not_send_everything_to_one_replica():
    router = Router(2)
    for replica in (0, 1):
        router.reset(replica, 4096)
    requests = [Submit(n, [*range(40), n], Sampling(max_tokens=1)) for n in range(4)]
    assert [router.choose(request, {0: 0, 1: 0}) for request in requests] == [0, 1, 0, 1]

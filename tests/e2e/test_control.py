"""A real server is paused, put to sleep and woken, through its routes and the client library."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from headrace import (
    AsyncClient,
    Client,
    InvalidRequestError,
    SamplingParams,
    ServerUnavailableError,
    StartupError,
    launch,
)
from tests.support.adapters import KINDS, make_adapter
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.http import Api
from tests.support.scaling import all_ready, pid_of, status_of

FLAGS = {"dtype": "float32", "kv_cache_tokens": 16384, "deterministic": True}
PROMPT = list(range(3, 80))
SHORT = SamplingParams(max_tokens=8, seed=1, ignore_eos=True, logprobs=0)
LONG = SamplingParams(max_tokens=1500, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return short_vocab_checkpoint(tmp_path_factory.mktemp("base"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def cluster(base):
    with launch(
        base, enable_control_routes=True, allow_runtime_lora_updating=True, **FLAGS
    ) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def api(cluster):
    with Api(cluster) as api:
        yield api


@pytest.fixture(scope="module")
def client(cluster):
    with Client(cluster.socket, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def expected(client):
    return client.generate([PROMPT], LONG)[0].token_ids


@pytest.fixture(autouse=True)
def _wake_afterwards(request):
    yield
    if "client" in request.fixturenames:
        request.getfixturevalue("client").wake_up()


def post(api, path, **body):
    reply = api.post(path, json=body) if body else api.post(path)
    assert reply.status_code == 200, reply.text
    return reply.json()


@contextmanager
def frozen_worker(cluster):
    worker = pid_of(status_of(cluster), 0, "worker")
    os.kill(worker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


class Begun:
    """A long stream that has its first token. It is aborted once a test has read enough of it."""

    def __init__(self, cluster, client, expected):
        self._cluster, self._expected = cluster, expected
        self._before = status_of(cluster)["generated_tokens"]
        self._stream = client.stream(PROMPT, LONG)
        self._tokens = next(self._stream).token_ids

    def ending(self):
        """Checks all the tokens, and returns the finish reason."""
        *_, last = pieces = list(self._stream)
        self._tokens += [token for piece in pieces for token in piece.token_ids]
        assert self._tokens == self._expected[: len(self._tokens)]
        return last.finish_reason

    def assert_goes_on(self):
        """Checks its tokens so far, and the next twenty."""
        count = status_of(self._cluster)["generated_tokens"] - self._before + 20
        with self._stream:
            while len(self._tokens) < min(count, LONG.max_tokens):
                self._tokens += next(self._stream).token_ids
        assert self._tokens == self._expected[: len(self._tokens)]
        status_of(self._cluster, lambda status: not status["running"])


@pytest.fixture
def begin(cluster, client, expected):
    return lambda: Begun(cluster, client, expected)


@pytest.mark.parametrize("clear_cache", ["true", "false"])
def test_a_pause_that_keeps_requests_changes_no_token(
    cluster, api, client, begin, expected, clear_cache
):
    stream = begin()
    assert post(api, f"/pause?mode=keep&clear_cache={clear_cache}") == {"status": "paused"}
    before = status_of(cluster)
    newcomer = client.stream(PROMPT, SHORT)
    status = status_of(cluster, lambda status: status["waiting"] > before["waiting"])
    assert (status["steps"], status["running"]) == (before["steps"], clear_cache == "false")
    assert status["state"] == api.get("/health").json()["state"] == "paused"
    assert api.get("/is_paused").json() == {"is_paused": True} and not client.is_sleeping()
    assert "would never finish" in api.post("/pause?mode=wait").text
    assert post(api, "/resume") == {"status": "resumed"}
    stream.assert_goes_on()
    assert [token for piece in newcomer for token in piece.token_ids] == expected[:8]


def test_a_pause_that_aborts_returns_the_tokens_so_far(cluster, api, client, expected):
    body = {"prompt": PROMPT, "max_tokens": 1500, "seed": 1, "ignore_eos": True}
    before = status_of(cluster)["generated_tokens"]
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, api, "/v1/completions", **body, return_token_ids=True)
        status_of(cluster, lambda status: status["generated_tokens"] > before)
        client.pause()
        [choice] = reply.result()["choices"]
    count = status_of(cluster)["generated_tokens"] - before
    assert (choice["token_ids"], choice["finish_reason"]) == (expected[:count], "abort")
    refusal = api.post("/v1/completions", json=body)
    assert refusal.status_code == 503 and "paused" in refusal.text


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [("responses", "status", "cancelled"), ("messages", "stop_reason", "pause_turn")],
)
def test_no_api_calls_an_aborted_reply_complete(cluster, api, client, route, field, value):
    chat = [{"role": "user", "content": "Hi"}]
    body = {"input": chat} if route == "responses" else {"messages": chat, "max_tokens": 9}
    client.pause("keep")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, api, f"/v1/{route}", **body)
        status_of(cluster, lambda status: status["waiting"])
        post(api, "/abort_requests")
        assert reply.result()[field] == value


def test_a_pause_that_waits_lets_requests_finish(cluster, client, expected):
    with ThreadPoolExecutor(1) as pool, frozen_worker(cluster):
        stream = client.stream(PROMPT, SHORT)
        status_of(cluster, lambda status: status["running"])
        pause = pool.submit(client.pause, "wait")
        with pytest.raises(TimeoutError):
            pause.result(0.3)
        with pytest.raises(ServerUnavailableError, match="is paused"):
            client.generate([PROMPT], SHORT)
    pause.result()
    status = status_of(cluster)
    assert (status["running"], status["waiting"], status["state"]) == (0, 0, "paused")
    assert [token for piece in stream for token in piece.token_ids] == expected[:8]


def test_sglangs_routes_abort_and_then_hold_new_requests(api, client, begin, expected):
    stream = begin()
    post(api, "/abort_request", abort_all=True)
    assert stream.ending() == "abort" and not client.is_paused()
    stream = begin()
    post(api, "/pause_generation")
    assert stream.ending() == "abort"
    newcomer = client.stream(PROMPT, SHORT)
    post(api, "/release_memory_occupation")
    post(api, "/resume_memory_occupation", tags=["weights"])
    assert post(api, "/continue_generation") == {"status": "sleeping"}
    post(api, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert [token for piece in newcomer for token in piece.token_ids] == expected[:8]


def test_a_reset_ends_prefix_hits_and_disturbs_no_request(api, client, begin):
    for reset in (client.reset_prefix_cache, lambda: api.get("/flush_cache").raise_for_status()):
        stream = begin()
        assert client.generate([PROMPT], SHORT)[0].cached_tokens == 64
        reset()
        assert client.generate([PROMPT], SHORT)[0].cached_tokens == 0
        stream.assert_goes_on()


@pytest.mark.parametrize(("level", "state"), [(1, "weights_offloaded"), (2, "discard_all")])
def test_a_stream_sleeps_and_wakes_to_the_same_tokens(api, client, begin, level, state):
    stream = begin()
    post(api, f"/sleep?level={level}&mode=keep")
    metrics = api.get("/metrics").text.splitlines()
    [line] = [each for each in metrics if each.startswith("vllm:engine_sleep") and each[-3] == "1"]
    assert state in line
    assert post(api, "/wake_up?tags=kv_cache") == {"status": "sleeping", "tags": ["kv_cache"]}
    assert api.get("/is_sleeping").json() == {"is_sleeping": True}
    assert post(api, "/wake_up?tags=weights")["status"] == "awake"
    stream.assert_goes_on()


def test_weights_that_are_gone_after_level_2_are_never_served(base, api, client, expected):
    client.sleep(2)
    hidden = (base / "model.safetensors").rename(base / "hidden")
    try:
        client.wake_up()
    finally:
        hidden.rename(base / "model.safetensors")
    assert client.is_paused() and not client.is_sleeping()
    refusal = api.post("/resume")
    assert refusal.status_code == 400 and "level 2" in refusal.text
    client.update_weights(base)
    assert client.generate([PROMPT], SHORT)[0].token_ids == expected[:8]


@pytest.mark.parametrize("role", ["scheduler", "worker"])
def test_a_sleep_outlives_a_process_that_dies_in_the_wake(cluster, client, begin, role):
    stream = begin()
    client.sleep(2, "keep")
    pid = pid_of(status_of(cluster), 0, role)
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        wake = pool.submit(client.wake_up)
        with pytest.raises(TimeoutError):
            wake.result(0.3)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ServerUnavailableError, match="lost its worker or scheduler"):
            wake.result()
    status = status_of(cluster, lambda status: all_ready(status) and status["waiting"])
    assert (status["state"], status["running"]) == ("sleeping", 0)
    client.wake_up()
    stream.assert_goes_on()


def test_an_adapter_is_replaced_in_place_once_the_worker_has_it(
    cluster, base, api, client, tmp_path
):
    old, new = (make_adapter(base, tmp_path / str(n), n, **KINDS["all"]) for n in range(2))

    def logprobs(name):
        params = SamplingParams(max_tokens=4, seed=1, logprobs=0, adapter=name)
        return client.generate([PROMPT], params)[0].logprobs

    client.load_adapter("pet", old)
    before = logprobs("pet")
    with ThreadPoolExecutor(1) as pool, frozen_worker(cluster):
        load = pool.submit(post, api, "/load_lora_adapter", lora_name="pet", lora_path=str(new))
        with pytest.raises(TimeoutError):
            load.result(0.3)
    assert load.result()["success"]
    client.load_adapter("fresh", new)
    assert before != logprobs("pet") == logprobs("fresh")
    client.unload_adapter("pet")
    with pytest.raises(InvalidRequestError, match="does not exist"):
        logprobs("pet")


def test_the_async_client_has_the_same_controls(cluster):
    async def scenario():
        async with AsyncClient(cluster.socket) as client:
            await client.sleep(0)
            asleep = await client.is_sleeping(), await client.is_paused()
            await client.resume()
            return asleep, await client.is_sleeping(), await client.is_paused()

    assert asyncio.run(scenario()) == ((True, True), False, False)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/pause?mode=stop", None, "mode"),
        ("/pause?clear_cache=perhaps", None, "clear_cache"),
        ("/pause", {"mode": "keep"}, "mode"),
        ("/sleep?level=3", None, "level"),
        ("/wake_up?tags=weight", None, "tags"),
        ("/release_memory_occupation", {"tags": ["graphs"]}, "tags"),
        ("/abort_request", {"rid": "one"}, "rid"),
        ("/abort_requests", {"rid": "one"}, "rid"),
        ("/sleep", {"model": "another"}, "model"),
        ("/release_memory_occupation", {"model": "another"}, "model"),
        ("/pause_generation?mode=in_place", None, "mode"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(api, client, path, body, param):
    reply = api.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert not client.is_paused()


def test_several_frontends_are_refused_by_name(base):
    with pytest.raises(StartupError, match=r"control-routes.* cannot go with .*api-server"):
        launch(base, enable_control_routes=True, api_server_count=2)

"""Open requests survive processes that die or hang, and a server can stop gracefully."""

import os
import re
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from headrace import Client, GenerationError, SamplingParams, ServerUnavailableError, launch
from tests.support.adapters import KINDS, make_adapter
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.clusters import run_in_new_processes
from tests.support.http import Api, get
from tests.support.paths import ROOT

FLAGS = {"kv_cache_tokens": 65536, "max_num_seqs": 8, "max_num_batched_tokens": 256}
LONG = SamplingParams(max_tokens=1500, ignore_eos=True, seed=0)
ENDLESS = SamplingParams(max_tokens=30000, ignore_eos=True)

# Python imports this in every process of the server. One seed stands for a bug in the worker.
POISON = """
import os, sys, time
if "headrace.worker" in sys.orig_argv:
    sys.path.insert(0, {root!r})
    from headrace.worker.runner import Runner
    run, poisoned = Runner.run, set()

    def crashing(self, step):
        for each in step.admissions:
            (poisoned.add if each.sampling.seed == 666 else poisoned.discard)(each.row)
            if each.sampling.seed == 777 and len(each.tokens) == each.prompt_length:
                hang = {hang!r}
                if not os.path.exists(hang):
                    open(hang, "w").close()
                    time.sleep(600)
        decoding = poisoned & set(step.rows[: step.decodes])
        if any(self.arena.rows.kv_length[row] > 30 for row in decoding):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return run(self, step)

    Runner.run = crashing
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return short_vocab_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)


def process(cluster, role):
    listed = get(f"{cluster.url}/status").json()["processes"]
    return next(psutil.Process(each["pid"]) for each in listed if each["role"] == role)


def wait_for_health(cluster, status):
    deadline = time.monotonic() + 120
    while get(f"{cluster.url}/health").status_code != status:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tokens_of(*pieces):
    return [token for piece in pieces for token in piece.token_ids]


def test_the_fault_script(model, tmp_path):
    adapter = make_adapter(model, tmp_path, **KINDS["all"])
    script = ROOT / "scripts/faults.py"
    options = ["--requests=300", "--faults=4", "--step-timeout=2", f"--lora-modules=a={adapter}"]
    done = subprocess.run([sys.executable, script, model, *options], capture_output=True, text=True)
    assert done.returncode == 0 and "nothing leaked" in done.stdout, done.stdout + done.stderr


def test_health_tells_the_truth_new_requests_wait_and_restarts_are_capped(model, tmp_path):
    flags = {"max_restarts": 1, "allow_runtime_lora_updating": True, "deterministic": True}
    with (
        launch(model, **FLAGS | flags) as cluster,
        Client(cluster.socket) as client,
        Api(cluster) as api,
    ):
        body = {"lora_name": "pet", "lora_path": str(make_adapter(model, tmp_path, **KINDS["all"]))}
        assert api.post("/v1/load_lora_adapter", json=body).is_success
        params = SamplingParams(max_tokens=1500, ignore_eos=True, seed=0, adapter="pet")
        [expected], worker = client.generate("Hello", params), process(cluster, "worker")
        stored = api.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1}).json()
        first = next(stream := client.stream("Hello", params))
        worker.kill()
        assert api.post("/v1/unload_lora_adapter", json={"lora_name": "pet"}).is_success
        (tmp_path / "adapter_model.safetensors").unlink()
        wait_for_health(cluster, 503)
        assert api.get("/live").is_success
        assert api.choice(max_tokens=2)["finish_reason"] == "length"
        assert api.get("/health").is_success and api.get("/status").json()["worker_restarts"] == 1
        assert tokens_of(first, *stream) == expected.token_ids
        assert api.get("/status").json()["generated_tokens"] == 2 * 1500 + 3
        assert api.get(f"/v1/responses/{stored['id']}").json() == stored

        next(stream := client.stream("Hello", ENDLESS))
        process(cluster, "scheduler").kill()
        with pytest.raises(ServerUnavailableError):
            list(stream)
        assert psutil.Process(cluster.pid).wait(10) == 1


def test_a_hang_meets_the_deadline_and_a_poisonous_request_fails_alone(
    model, tmp_path, monkeypatch
):
    source = POISON.format(root=str(ROOT), hang=str(tmp_path / "hung"))
    run_in_new_processes(source, tmp_path, monkeypatch)
    flags = {"deterministic": True, "step_timeout": 2}
    with launch(model, **FLAGS | flags) as cluster, Client(cluster.socket) as client:
        expected = [done.token_ids for done in client.generate(["a", "b", "c"], LONG)]
        streams = [client.stream(prompt, LONG) for prompt in "abc"]
        for _ in range(5):  # A retry costs no restart.
            with pytest.raises(GenerationError, match="the worker crashed 3 times on this request"):
                client.generate("Hello", SamplingParams(max_tokens=99, ignore_eos=True, seed=666))
        assert [tokens_of(*stream) for stream in streams] == expected
        before = get(f"{cluster.url}/status").json()["worker_restarts"]
        assert client.generate("Hello", SamplingParams(seed=777))[0].finish_reason
        assert get(f"{cluster.url}/status").json()["worker_restarts"] == before + 1 <= 6


def test_no_stream_resumes_on_other_weights_and_each_is_told_why(tmp_path):
    model = short_vocab_checkpoint(tmp_path, max_position_embeddings=32768)
    body = {"prompt": "Hello", "stream": True, "max_tokens": 30000, "ignore_eos": True}
    with (
        launch(model, **FLAGS) as cluster,
        Client(cluster.socket) as client,
        httpx.stream("POST", f"{cluster.url}/v1/completions", json=body, timeout=60) as reply,
    ):
        next(stream := client.stream("Hello", ENDLESS))
        os.utime(tmp_path / "model.safetensors")
        process(cluster, "worker").kill()
        cause = "after a failure: the worker .* was killed .* no longer those it served"
        with pytest.raises(ServerUnavailableError, match=cause):
            list(stream)
        assert re.search(cause, reply.read().decode())
        assert psutil.Process(cluster.pid).wait(10) == 1


@pytest.mark.parametrize("outlasts", [False, True])
def test_sigterm_lets_requests_finish_up_to_the_deadline(model, outlasts):
    with (
        launch(model, shutdown_timeout=1 if outlasts else 300, **FLAGS) as cluster,
        Client(cluster.socket) as client,
        Api(cluster) as api,
    ):
        launcher, worker = psutil.Process(cluster.pid), process(cluster, "worker")
        first = next(stream := client.stream("Hello", LONG))
        worker.suspend()  # So that the stream is sure to be open.
        launcher.terminate()
        if outlasts:
            with pytest.raises(ServerUnavailableError, match="shutting down"):
                list(stream)
        else:
            wait_for_health(cluster, 503)
            assert api.get("/live").is_success
            assert api.ask().status_code == 503
            worker.resume()
            assert len(tokens_of(first, *stream)) == LONG.max_tokens
        assert launcher.wait(10) == 0

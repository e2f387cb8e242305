"""A server whose weights were updated gives the same bits as a fresh one, and never a mix.

With HEADRACE_TEST_ALL_UPDATES=1, this runs for three models on each layout of ranks and replicas.
"""

import json
import os
import shutil
import signal
import time
from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from headrace import Client, InvalidRequestError, SamplingParams, launch
from tests.support import scaling
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.engine import Engine
from tests.support.families import FAMILIES
from tests.support.http import Api
from tests.support.quantized import save_copy
from tests.support.trainer import Trainer
from tests.support.updates import trained_model

MODELS = {"dense": ("qwen3", {"tie_word_embeddings": True})}
MODELS |= {"expert": FAMILIES["qwen3_moe"], "hybrid": FAMILIES["qwen3_5_moe"]}
CASES = [("hybrid", 1, 2)]  # The model, the ranks and the replicas.
if os.environ.get("HEADRACE_TEST_ALL_UPDATES"):
    CASES = list(product(MODELS, (1, 2), (1, 2)))
FLAGS = {"dtype": "float32", "device": "cpu", "deterministic": True, "kv_cache_tokens": 65536}
PROMPTS = [list(range(start, start + 70)) for start in range(10, 14)]
SAMPLED = SamplingParams(max_tokens=8, seed=1, logprobs=2, ignore_eos=True)
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)
ENDLESS = SamplingParams(max_tokens=30_000, seed=1, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "{}-tp{}-dp{}".format(*case))
def case(request, tmp_path_factory):
    """Yields a server, and two sets of weights with a fresh engine for each."""
    (name, ranks, replicas), root = request.param, tmp_path_factory.mktemp("updates")
    model_type, settings = MODELS[name]
    first = short_vocab_checkpoint(
        root / "first", model_type, max_position_embeddings=32768, **settings
    )
    flags = FLAGS | {"tensor_parallel_size": ranks}
    with ExitStack() as stack:

        def weights(seed):
            model = trained_model(first, seed)
            folder = save_copy(first, root / str(seed), model.state_dict())
            if ranks == 1:
                fresh = Engine(folder, **flags)
            else:
                fresh = stack.enter_context(
                    Client(stack.enter_context(launch(folder, **flags)).socket)
                )
            tensors = dict(model.named_parameters())
            return SimpleNamespace(folder=folder, tensors=tensors, fresh=fresh, bits=bits(fresh))

        old, new = weights(1), weights(2)
        assert old.bits != new.bits
        flags |= {"data_parallel_size": replicas, "max_restarts": 20}
        cluster = stack.enter_context(launch(first, enable_control_routes=True, **flags))
        client, api = map(stack.enter_context, (Client(cluster.socket), Api(cluster)))
        yield SimpleNamespace(cluster=cluster, client=client, api=api, old=old, new=new)


def bits(server):
    return [done.logprobs for done in server.generate(PROMPTS, SAMPLED)]


def state(case):
    return case.api.get("/get_weight_version").json()


def kill_a_worker(case, meanwhile=lambda: None):
    """Kills the last rank of the last replica, and waits until it has been replaced."""
    status = scaling.status_of(case.cluster, scaling.all_ready)
    pid = status["replicas"][-1]["processes"][-1]["pid"]
    os.kill(pid, signal.SIGKILL)
    meanwhile()
    scaling.status_of(
        case.cluster,
        lambda now: scaling.all_ready(now) and now["replicas"][-1]["processes"][-1]["pid"] != pid,
    )


def wait_for_problem(case, text):
    deadline = time.monotonic() + 60
    while text not in (state(case)["problem"] or ""):
        assert time.monotonic() < deadline, state(case)
        time.sleep(0.02)


def in_buckets(case, weights):
    trainer = Trainer(case.api)
    reply = trainer.send(weights.tensors)
    trainer.close()
    return reply.json()["weight_version"]


def by_route(path, body):
    return lambda case, it: case.api.post(path, json=body(str(it.folder))).json()["weight_version"]


WAYS = {
    "client-folder": lambda case, weights: case.client.update_weights(weights.folder),
    "client-tensors": lambda case, weights: case.client.update_weights(weights.tensors.items()),
    "buckets": in_buckets,
    "prime-rl": by_route("/update_weights", lambda folder: {"weight_dir": folder}),
    "sglang": by_route("/update_weights_from_disk", lambda folder: {"model_path": folder}),
    "vllm": by_route(
        "/collective_rpc", lambda it: {"method": "reload_weights", "kwargs": {"weights_path": it}}
    ),
}


def assert_written_by(pieces, writers):
    """Checks that a stream names these versions, and that each wrote its span as if alone."""
    reported = [entry.logprob for piece in pieces for entry in piece.logprobs]
    output, spans = [it for piece in pieces for it in piece.token_ids], pieces[-1].weight_versions
    assert [span.version for span in spans] == list(writers)
    assert [0, *(span.end for span in spans)] == [*(span.start for span in spans), len(output)]
    for span in spans:
        end = min(span.end, span.start + 1000)  # A long stream would take long to score.
        tokens = pieces[0].prompt_token_ids + output[:end]
        [scored] = writers[span.version].fresh.generate([tokens], SCORED)
        expected = [entry.logprob for entry in scored.prompt_logprobs[span.start - end :]]
        assert reported[span.start : end] == expected


@pytest.mark.parametrize("way", WAYS)
def test_an_update_gives_a_fresh_servers_bits_to_open_requests_and_to_new_ones(case, way):
    client = case.client
    before = client.update_weights(case.old.folder, version=f"before {way}")
    assert bits(client) == case.old.bits  # This also fills the prefix cache.
    streams = [client.stream(prompt, ENDLESS) for prompt in PROMPTS[:2]]
    firsts = [next(stream) for stream in streams]
    after = WAYS[way](case, case.new)
    assert bits(client) == case.new.bits
    for stream in streams:
        stream.abort()
    for first, stream in zip(firsts, streams, strict=True):
        assert_written_by([first, *stream], {before: case.old, after: case.new})
    assert state(case) == {"weight_version": after, "problem": None}


def test_a_request_that_spans_an_update_goes_on_with_its_folder_in_a_new_worker(case):
    client = case.client
    before = client.update_weights(case.old.folder)
    streams = [client.stream(prompt, ENDLESS) for prompt in PROMPTS[:2]]  # One on each replica.
    firsts = [next(stream) for stream in streams]
    after = client.update_weights(case.new.folder)
    assert bits(client) == case.new.bits
    kill_a_worker(case, lambda: client.pause("keep", False))  # Or the streams would grow long.
    client.resume()
    assert bits(client) == case.new.bits
    for stream in streams:
        stream.abort()
    for first, stream in zip(firsts, streams, strict=True):
        assert_written_by([first, *stream], {before: case.old, after: case.new})


@pytest.mark.skipif(len(CASES) == 1, reason="slow, and test_weight_versions.py has it with fakes")
@pytest.mark.parametrize("cause", ["came by broadcast", "deleted or overwritten"])
def test_a_new_worker_waits_for_weights_that_are_gone(case, cause, tmp_path):
    client, copy = case.client, shutil.copytree(case.new.folder, tmp_path / "copy")
    client.update_weights(case.new.tensors if "broadcast" in cause else copy)
    shutil.rmtree(copy)
    kill_a_worker(case)
    wait_for_problem(case, cause)
    waiting = client.stream(PROMPTS[0], SAMPLED)
    version = client.update_weights(case.old.tensors)
    assert_written_by(list(waiting), {version: case.old})
    assert bits(client) == case.old.bits


def test_weights_that_do_not_fit_are_refused_and_the_old_ones_go_on_serving(case, tmp_path):
    client, api, new = case.client, case.api, case.new
    version = client.update_weights(case.old.folder)
    norm = "model.norm.weight"
    folders = {
        "there is no folder": tmp_path / "absent",
        "has shape [3]": save_copy(new.folder, tmp_path / "a", new.tensors | {norm: torch.ones(3)}),
        "differs from the served model's in norm_eps": save_copy(
            new.folder, tmp_path / "b", new.tensors, rms_norm_eps=0.5
        ),
    }
    for message, folder in folders.items():
        reply = api.post("/update_weights", json={"weight_dir": str(folder)})
        assert reply.status_code == 400 and message in reply.json()["message"]
    reply = api.post("/update_weights", json={"weight_dir": str(new.folder), "model": "other"})
    assert reply.status_code == 400 and "?model=" in reply.text
    with pytest.raises(InvalidRequestError, match=f"missing tensors: {norm}"):
        client.update_weights({name: each for name, each in new.tensors.items() if name != norm})
    for options in ({"backend": "nccl"}, {"backend": "mpi"}, {"version": ""}, {"timeout": 1e9}):
        with pytest.raises(InvalidRequestError, match=next(iter(options))):
            client.update_weights(new.tensors, **options)
    trainer = Trainer(api)
    reply = trainer.send({"model.nrom.weight": new.tensors[norm]})
    assert reply.status_code == 400 and "model.nrom.weight" in reply.text
    trainer.close()
    for path in ("/init_broadcaster", "/init_communicator/", "/update_weights_from_tensor"):
        reply = api.post(path, json={})
        assert reply.status_code == 400 and "unpickles nothing" in reply.text
    assert state(case) == {"weight_version": version, "problem": None}
    assert bits(client) == case.old.bits


@pytest.mark.parametrize("ending", ["dies", "hangs"])
def test_a_broadcast_that_stops_halfway_leaves_the_server_paused(case, ending):
    client, pairs = case.client, list(case.new.tensors.items())
    client.update_weights(case.old.folder)
    trainer = Trainer(case.api, timeout=60 if ending == "dies" else 1)
    assert "missing tensors" in trainer.send(dict(pairs[:5])).json()["message"]
    waiting = client.stream(PROMPTS[0], SAMPLED)
    reply = trainer.announce(dict(pairs[5:]))
    trainer.broadcast([pairs[5][1]])
    if ending == "dies":
        trainer.vanish()
    assert reply.result().status_code == 500 and pairs[6][0] in reply.result().text
    assert "failed halfway" in state(case)["problem"]
    with pytest.raises(InvalidRequestError, match=r"stays paused: .*failed halfway"):
        client.resume()
    assert "there is no group" in trainer.announce(dict(pairs)).result().text
    if ending == "hangs":
        trainer.vanish()
    version = in_buckets(case, case.new)
    assert_written_by(list(waiting), {version: case.new})


def test_cached_prefixes_outlive_an_update_only_if_the_caller_asks(case):
    def is_cached_after(pause=None, **options):
        bits(case.client)
        assert pause is None or case.api.post(pause).is_success
        case.client.update_weights(case.old.folder, **options)
        assert case.client.is_paused() == bool(pause)
        case.client.wake_up()
        return any(done.cached_tokens for done in case.client.generate(PROMPTS, SAMPLED))

    assert not is_cached_after() and not is_cached_after("/sleep?level=0")
    assert is_cached_after(keep_cache=True)
    assert is_cached_after("/pause?mode=keep&clear_cache=false")
    assert not is_cached_after("/pause?mode=keep&clear_cache=false", keep_cache=False)


def test_an_update_can_end_the_open_requests_first(case):
    version = case.client.update_weights(case.old.folder)
    first = next(stream := case.client.stream(PROMPTS[0], ENDLESS))
    body = {"model_path": str(case.new.folder), "abort_all_requests": True}
    assert case.api.post("/update_weights_from_disk", json=body).json()["success"]
    pieces = [first, *stream]
    assert pieces[-1].finish_reason == "abort"
    assert_written_by(pieces, {version: case.old})


def test_a_wake_from_level_2_has_the_last_folder_or_waits_for_the_weights(case):
    client = case.client
    client.update_weights(case.new.folder)
    client.sleep(2)
    with pytest.raises(InvalidRequestError, match="asleep"):
        client.update_weights(case.old.folder)
    if len(CASES) > 1:
        kill_a_worker(case)
    client.wake_up()
    assert bits(client) == case.new.bits

    client.update_weights(case.new.tensors)
    client.sleep(2)
    client.wake_up(["weights"])
    assert "level 2" in state(case)["problem"]
    client.update_weights(case.old.tensors)
    client.wake_up(["kv_cache"])
    assert bits(client) == case.old.bits


def test_every_api_names_the_version(case):
    case.client.update_weights(case.old.folder, version="step 7")
    version, api = [{"version": "step 7", "start": 0, "end": 3}], case.api
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    places = {
        "/v1/completions": ({"prompt": "Hi", "max_tokens": 3}, lambda reply: reply["choices"][0]),
        "/v1/chat/completions": (chat, lambda reply: reply["choices"][0]),
        "/v1/messages": (chat, lambda reply: reply.get("delta", reply)),
        "/v1/responses": (
            {"input": "Hi", "max_output_tokens": 3},
            lambda it: it.get("response", it),
        ),
    }
    for path, (body, place) in places.items():
        body = body | {"temperature": 0}
        assert place(api.post(path, json=body).json())["weight_versions"] == version
        text = api.post(path, json=body | {"stream": True}).text
        [naming] = [line for line in text.splitlines() if "weight_versions" in line]
        assert place(json.loads(naming.removeprefix("data: ")))["weight_versions"] == version

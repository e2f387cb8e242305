"""Tests the frontend process from start to exit, and the settings that it reads from a model."""

import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headrace.errors import StartupError
from headrace.frontend.inputs.defaults import read_defaults
from headrace.ipc.client_messages import Generate, Ping, Pong
from headrace.ipc.launcher_messages import ChildFailed
from headrace.ipc.scheduler_messages import AskStats, Interrupted, Stats, Submit
from headrace.params import Chat, SamplingParams
from headrace.results import Logprobs
from tests.frontend.metaspace import write_metaspace_tokenizer
from tests.frontend.scripted import STATS, ScriptedFrontend, events
from tests.support.checkpoints import SMALL

pytestmark = pytest.mark.slow  # Each test starts a frontend of its own.

GENERATION = {"eos_token_id": [2, 30], "temperature": 0.6, "top_k": 20, "top_p": 0.9}
GENERATION |= {"presence_penalty": 1.5}
GENERATION |= {"min_p": 0.1, "repetition_penalty": 1.1, "max_new_tokens": 50, "num_beams": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder and vocabulary of a tiny model with a SentencePiece-style tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    vocab = write_metaspace_tokenizer(folder)
    config = SMALL | {"model_type": "llama", "vocab_size": len(vocab)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    return folder, vocab


@pytest.fixture(scope="module")
def running(model):
    with ScriptedFrontend(model[0]) as frontend:
        yield frontend.become_ready()


def exchange(frontend, prompt, tokens, **fields):
    """Sends a prompt and answers it with `tokens`. Returns the `Submit` and the completion."""
    with frontend.dial() as client:
        client.send(Generate(1, [prompt], [SamplingParams(**fields)], False))
        request = frontend.answer(tokens)
        return request, client.receive().pieces[0]


def test_nothing_is_served_before_the_engine_and_streams_hear_of_the_end(model):
    with ScriptedFrontend(model[0], served_model_name="pet") as frontend, frontend.dial() as client:
        for route in ("/health", "/v1/models", "/status"):
            assert frontend.http.get(route).status_code == 503
        assert frontend.http.get("/live").status_code == 200
        assert frontend.http.post("/v1/completions", json={"prompt": "cat"}).status_code == 503
        client.send(Ping(1))
        assert client.receive() == Pong(1, "pet", False)
        client.send(Generate(2, ["cat"], [SamplingParams()], True))
        assert client.receive().kind == "unavailable"

        frontend.become_ready()
        assert frontend.http.get("/health").status_code == 200
        assert frontend.http.get("/health?model=other").status_code == 200
        assert frontend.log.read_text().count("(unavailable)") == 2  # The probes are not refusals.
        client.send(Generate(3, ["cat"], [SamplingParams()], True))
        body = {"prompt": "cat", "stream": True}
        with frontend.http.stream("POST", "/v1/completions", json=body) as reply:
            frontend.expect(Submit)
            frontend.expect(Submit)
            frontend.process.terminate()
            (event,) = events(reply.read().decode())
        assert "shutting down" in event["error"]["message"]
        assert "shutting down" in client.receive().message
        assert frontend.process.wait(60) == 0


def test_a_status_lists_the_processes_of_each_replica_that_it_calls_ready(model):
    with ScriptedFrontend(model[0]) as frontend, ThreadPoolExecutor(1) as pool:
        frontend.become_ready()
        reply = pool.submit(frontend.http.get, "/status")
        frontend.expect(AskStats)
        # The frontend is paused, so that it reads of the worker's death together with the stats.
        frontend.process.send_signal(signal.SIGSTOP)
        frontend.send(Stats(**STATS))
        frontend.send(Interrupted([]))
        assert not frontend.pending(100)
        frontend.process.send_signal(signal.SIGCONT)
        status = reply.result().json()
    assert status["replicas"][0]["ready"]
    assert {each["role"] for each in status["processes"]} >= {"scheduler", "worker"}


def test_the_limit_on_open_files_is_raised(model):
    limits = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        frontend = ScriptedFrontend(model[0])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with frontend:
        frontend.become_ready()
        assert resource.prlimit(frontend.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_a_failed_start_is_reported(model):
    with ScriptedFrontend(model[0], chat_template="{% if %}") as frontend:
        failure = frontend.report()
        assert isinstance(failure, ChildFailed)
        assert "chat template" in failure.message
        assert frontend.process.wait(60) == 1


def test_torch_is_not_loaded(running):
    maps = Path(f"/proc/{running.process.pid}/maps")
    if not maps.exists():
        pytest.skip("needs /proc")
    assert "tokenizers" in maps.read_text()
    assert "libtorch" not in maps.read_text()


def test_generation_config_fills_what_a_request_leaves_out(running):
    def sampling_of(prompt="cat", **fields):
        s = exchange(running, prompt, [5], **fields)[0].sampling
        assert s.stop_token_ids == (2, 30)
        return s.temperature, s.top_k, s.top_p, s.min_p, s.repetition_penalty, s.max_tokens

    assert sampling_of() == (0.6, 20, 0.9, 0.1, 1.1, 50)
    assert sampling_of([5] * 250)[-1] == 6
    own = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert sampling_of(max_tokens=99, **own) == (2, 0, 1, 0, 1, 99)
    for asked, applied in ((None, 1.5), (0, 0)):
        request, _ = exchange(running, "cat", [5], presence_penalty=asked)
        assert request.sampling.presence_penalty == applied
    assert (SamplingParams().frequency_penalty, SamplingParams().presence_penalty) == (0, 0)
    assert exchange(running, "cat", [5])[0].sampling.presence_penalty == 0
    log = running.log.read_text()
    assert "temperature=0.6, top_k=20" in log
    assert "not applied: num_beams=4" in log


@pytest.mark.parametrize("setting", [{"top_p": 2}, {"temperature": "hot"}, {"max_new_tokens": 0}])
def test_a_bad_generation_config_stops_the_start(tmp_path, setting):
    (tmp_path / "generation_config.json").write_text(json.dumps(setting))
    with pytest.raises(StartupError, match=next(iter(setting))):
        read_defaults(tmp_path)


def test_a_leading_space_continues_a_text_but_does_not_open_a_message(running, model):
    cats = [model[1]["▁cat"]] * 2
    hello = [{"role": "user", "content": "The dog"}]
    prefill = Chat([*hello, {"role": "assistant", "content": "The"}], False, True)
    assert exchange(running, "The river runs", cats)[1].text == " cat cat"
    assert exchange(running, prefill, cats)[1].text == " cat cat"
    assert exchange(running, Chat(hello), cats)[1].text == "cat cat"


def test_only_text_and_chats_get_a_bos_and_only_one(running, model):
    cat = model[1]["▁cat"]
    assert exchange(running, "cat", [5])[0].prompt == [1, cat]
    assert exchange(running, "cat", [5], add_special_tokens=False)[0].prompt == [cat]
    assert exchange(running, [cat], [5])[0].prompt == [cat]
    chat = exchange(running, Chat([{"role": "user", "content": "cat"}]), [5])[0].prompt
    assert (chat[0], chat.count(1)) == (1, 1)


def test_bad_words_are_also_spelled_without_the_implied_space(running, model):
    vocab = model[1]
    banned = exchange(running, "dog", [5], bad_words=["cat"])[0].sampling.bad_words
    assert sorted(banned) == [[vocab[letter] for letter in "cat"], [vocab["▁cat"]]]


def test_of_tokens_that_read_alike_the_likelier_stays(running, model, background):
    vocab = model[1]
    letter, byte = vocab["a"], vocab["<0x61>"]
    body = {"prompt": "The cat", "logprobs": 2, "echo": True}
    reply = background(running.http.post, "/v1/completions", json=body)
    running.answer(
        [byte],
        logprobs=[Logprobs(byte, -2.0, 2, [letter, byte], [-1.0, -2.0])],
        prompt_logprobs=[Logprobs(vocab[word], -3.0, 9, [], []) for word in ("▁The", "▁cat")],
    )
    (choice,) = reply.result().json()["choices"]
    assert choice["text"] == "The cata"
    assert choice["logprobs"]["top_logprobs"][-1] == {"a": -1}
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 7]

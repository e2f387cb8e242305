"""One server with two generators and an encoder: dispatch, monitoring, backlogs and crashes.

The tests share the server, and the last of them leaves its second generator down.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from headrace import Client, InvalidRequestError, SamplingParams, launch
from headrace.cli import app
from tests.e2e.test_console import browser, console, last_reply, say, tab  # noqa: F401
from tests.support.adapters import make_adapter
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.http import Api
from tests.support.oracle import load_oracle
from tests.support.pooling import seeded_model

PROMPT = [504, 626, 7]
NAMES = ["embed", "one", "two"]
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    seeded_model(root / "embed", "bert")
    short_vocab_checkpoint(root / "one")
    short_vocab_checkpoint(root / "two", num_hidden_layers=1)
    make_adapter(root / "two", root / "tuned", r=4, target_modules=["down_proj"])
    return root


@pytest.fixture(scope="module")
def cluster(folders):
    runtime = {"allow_runtime_lora_updating": True, "lora_modules": {"tuned": folders / "tuned"}}
    two = {"max_restarts": 1, "max_queued_requests": 2, "max_model_len": 128, **runtime}
    models = [
        {"model": folders / "embed", "served_model_name": "embed"},
        {"model": folders / "one", "served_model_name": ["one", "uno"]},
        {"model": folders / "two", "served_model_name": "two", **two},
    ]
    with launch(models=models, dtype="float32", threads=1, device="cpu") as running:
        yield running


@pytest.fixture(scope="module")
def http(cluster):
    with Api(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def expected(folders):
    """Each generator's greedy continuation of `PROMPT`, by transformers."""

    def continuation(name):
        tokens = load_oracle(folders / name).generate(
            torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False
        )
        return tokens[0, len(PROMPT) :].tolist()

    found = {name: continuation(name) for name in ("one", "two")}
    assert found["one"] != found["two"]
    return found


def tokens(http, model):
    return http.choice(prompt=PROMPT, max_tokens=8, model=model)["token_ids"]


def worker_of(http, model):
    processes = http.get("/status", params={"model": model}).json()["processes"]
    return next(each["pid"] for each in processes if each["role"] == "worker")


def test_a_request_goes_to_the_model_that_it_names_or_the_first_that_fits(http, cluster, expected):
    owners = {None: "one", "uno": "one", "two": "two"}
    greedy = SamplingParams(max_tokens=8, temperature=0)
    with Client(cluster.socket) as client:
        for name, owner in owners.items():
            assert tokens(http, name) == expected[owner]
            assert client.generate(PROMPT, greedy, model=name)[0].token_ids == expected[owner]
        tuned = tokens(http, "tuned")
        assert tuned not in expected.values()
        assert client.generate(PROMPT, greedy, model="tuned")[0].token_ids == tuned
        greedy.adapter = "tuned"
        assert client.generate(PROMPT, greedy)[0].token_ids == tuned
        assert client.tokenize("w9 w8") != client.tokenize("w9 w8", model="one")
        assert client.embed("w9").shape[0] == 1
        with pytest.raises(InvalidRequestError, match="does not generate text; use 'one' or 'two'"):
            client.chat(MESSAGES, model="embed")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1, "padding": "x" * 2**21}),
    ],
)
def test_every_api_reads_the_name(http, path, body):
    for name, answering in (None, "one"), ("two", "two"), ("tuned", "tuned"):
        assert http.post(path, json=body | {"model": name}).json()["model"] == answering
    for name, status, message in (
        ("embed", 400, "use 'one' or 'two'"),
        ("six", 404, "this server has 'embed', 'one', 'uno', 'two', 'tuned'"),
        (6, 400, "model is not valid"),
    ):
        reply = http.post(path, json=body | {"model": name})
        assert reply.status_code == status and message in reply.json()["error"]["message"]


def test_an_adapter_is_loaded_into_a_model_that_takes_it_under_a_name_that_no_model_has(
    http, folders
):
    def load(name, **fields):
        body = {"lora_name": name, "lora_path": str(folders / "tuned")} | fields
        return http.post("/v1/load_lora_adapter", json=body)

    assert "is in use" in load("uno").text
    assert "--allow-runtime-lora-updating" in load("late", model="one").text
    assert load("late").status_code == 200
    assert tokens(http, "late") == tokens(http, "tuned")
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "late"}).status_code == 200
    assert http.ask(model="late").status_code == 404


def test_the_routes_and_the_command_that_describe_the_server_show_each_model(http, cluster):
    cards = {card["id"]: card for card in http.get("/v1/models").json()["data"]}
    assert list(cards) == ["embed", "one", "uno", "two", "tuned"]
    assert (cards["embed"]["tasks"], cards["tuned"]["parent"]) == (["embed"], "two")
    assert (cards["uno"]["max_model_len"], cards["two"]["max_model_len"]) == (512, 128)
    assert http.get("/v1/models/tuned").json() == cards["tuned"]
    assert [each["model"] for each in http.get("/status").json()["models"]] == NAMES
    unknown = http.get("/health?model=six")
    assert unknown.status_code == 404 and "tuned" not in unknown.text

    def generated():
        families = list(text_string_to_metric_families(http.get("/metrics").text))
        [family] = [each for each in families if each.name == "vllm:generation_tokens"]
        return {each.labels["model_name"]: each.value for each in family.samples}

    before = generated()
    tokens(http, "two")
    assert generated() == before | {"two": before["two"] + 8} and list(before) == NAMES
    summary = CliRunner().invoke(app, ["status", "--url", cluster.url]).stdout
    assert [line.split()[1] for line in summary.splitlines() if line.startswith("Model")] == NAMES


def test_the_console_lists_the_models_and_chats_with_the_one_that_is_picked(tab, cluster):  # noqa: F811
    with console(tab, cluster.url) as page:
        expect(page.locator("#model-list b")).to_have_text(NAMES)
        expect(page.locator("#model")).to_contain_text("one ·")
        for name in "two", "embed":
            page.get_by_role("radio", name=name).check()
            expect(page.locator("#model")).to_contain_text(f"{name} ·")
        expect(page.locator("#kv")).to_have_text("none")
        assert say(page, "Hi")["model"] == "two"
        last_reply(page)


def test_a_backlog_and_then_a_crash_of_one_model_touch_no_other(http, expected):
    worker = worker_of(http, "two")
    with ThreadPoolExecutor() as pool:
        os.kill(worker, signal.SIGSTOP)
        try:
            waiting = [pool.submit(tokens, http, "two") for _ in range(2)]
            http.wait_for(lambda it: it["models"][2]["running"] + it["models"][2]["waiting"] == 2)
            assert http.ask(model="two").status_code == 429
            assert tokens(http, "one") == expected["one"]
        finally:
            os.kill(worker, signal.SIGKILL)
        assert tokens(http, "one") == expected["one"]
        assert http.get("/health").status_code == 200
        assert [each.result() for each in waiting] == [expected["two"]] * 2
    restarts = [each["worker_restarts"] for each in http.get("/status").json()["models"]]
    assert restarts == [0, 0, 1]


def test_a_model_that_uses_up_its_restarts_is_down_alone(http, expected):
    while (reply := http.ask(model="two", max_tokens=1)).status_code == 200:
        os.kill(worker_of(http, "two"), signal.SIGKILL)
        time.sleep(0.1)
    assert reply.status_code == 503 and "no more than 1 restarts" in reply.text
    assert tokens(http, "one") == expected["one"]
    assert http.get("/health").json()["models"] == {"embed": True, "one": True, "two": False}
    assert http.get("/health?model=two").status_code == 503
    assert "the model is down" in http.get("/status").json()["models"][2]["error"]
    assert 'headrace:replicas_up{engine="0",model_name="two"} 0.0' in http.get("/metrics").text

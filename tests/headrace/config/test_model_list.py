"""Tests how the command line, `--config` and `launch` name several models and give them flags."""

import logging
import re
import shlex

import msgspec
import pytest

from headrace import StartupError, launch
from headrace.config.command_line import parse_command_line
from headrace.config.flag_specs import flag_specs
from headrace.config.server_config import Group, ServerConfig
from tests.support.paths import ROOT


@pytest.fixture
def parse(tmp_path):
    def parse(line, file=None):
        if file:
            (tmp_path / "c.yaml").write_text(file)
            line += f" --config {tmp_path / 'c.yaml'}"
        return parse_command_line(shlex.split(line), {})

    return parse


def test_adding_models_leaves_the_first_as_it_was(parse, caplog):
    flags = "--max-model-len 2K -tp 2 --served-model-name x y --dtype half --port 1 --api-key k l"
    flags += " -sc.method ngram"
    with caplog.at_level(logging.INFO):
        first, *others = parse(f"a b c {flags}").models
    assert first == parse(f"a {flags}")
    shared = {"dtype": "float16", "port": 1, "api_key": ["k", "l"]}
    assert others == [ServerConfig(model=name, **shared) for name in "bc"]
    assert "only the first model, x, gets" in caplog.text and "--max-model-len" in caplog.text
    assert "--dtype" not in caplog.text


def test_an_entry_takes_every_spelling_of_a_file_and_wins(parse):
    file = """
dtype: float32
models:
  - model: a
    served_model_name: [1.10, chat]
    max-model-len: 4K
    override-generation-config.top_k: 3
    enforce-eager: true
  - model: b
    served-model-name: 0123
    device: cuda:1
    dtype: half
    no-enable-prefix-caching: true
    max-num-queued-reqs: 5
    tokenizer:
  - c
"""
    config = parse("--max-model-len 9 --seed 1", file)
    assert [msgspec.structs.replace(each, seed=None) for each in config.models] == [
        ServerConfig(
            model="a",
            served_model_name=["1.10", "chat"],
            max_model_len=4096,
            override_generation_config={"top_k": 3},
            dtype="float32",
        ),
        ServerConfig(
            model="b",
            served_model_name="0123",
            device="cuda:1",
            dtype="float16",
            enable_prefix_caching=False,
            max_queued_requests=5,
        ),
        ServerConfig(model="c", dtype="float32"),
    ]
    assert {each.seed for each in config.models} == {1}
    assert msgspec.json.decode(msgspec.json.encode(config), type=ServerConfig) == config


def test_a_list_reads_alike_as_json_and_with_anchors_and_dashes(parse):
    file = "--models:\n- &a {model: a, revision: 2024-13-45}\n- &b {<<: *a, model: b}"
    file += "\n- {<<: *b, model: c, max-model-len: 9}"
    entries = [{"model": name, "revision": "2024-13-45"} for name in "abc"]
    entries[2]["max-model-len"] = 9
    assert parse("", file) == parse(f"--models '{msgspec.json.encode(entries).decode()}'")


def test_the_models_may_follow_flags(parse):
    for line in "--api-key k --port 1 a b", "--port 1 --api-key k -- a b":
        assert parse(line) == parse("a b --port 1 --api-key k")


def test_a_list_of_one_is_a_server_with_one_model(parse):
    assert parse("--port 1", "models: [{model: a, seed: 2}]") == parse("a --port 1 --seed 2")


@pytest.mark.parametrize(
    ("line", "file", "message"),
    [
        ("a a", None, "two models have the name 'a'"),
        ("a b --served-model-name x b", None, "two models have the name 'b'"),
        ("a b --lora-modules b=path", None, "two models have the name 'b'"),
        ("a --trust-remote-code true", None, "name them together"),
        ("--trust-remote-code true a", None, "name them together"),
        ("--api-key=k hush a", None, "name them together"),
        ("--hf-token hf_ hush a", None, "name them together"),
        ("-- a --api-key hush", None, "name them together"),
        ("a b --model a", None, "--model cannot go with several models"),
        ("a b --api-key k b", None, "the model's name cannot be a key"),
        ("--models a", None, "must be a list"),
        ("a", "models: [b, c]", "either in the models list or outside it"),
        ("", "model: a\nmodels: [b, c]", "either in the models list or outside it"),
        ("", "models:\n- model: a\n  model: b", "line 3 repeats `model`"),
        ("", "models: [a]\nmodels: [b]", "line 2 repeats `models`"),
        ("", "models: []", "must be a list of one or more"),
        ("", "models: {a: {seed: 1}}", "must be a list"),
        ("", "models: [a, {seed: 1}]", "entry 2 of models needs"),
        ("", "models: [a, [b]]", "entry 2 of models needs"),
        ("", "models: [a, {model: b, port: 1}]", "for b, --port belongs to the whole server"),
        ("", "models: [a, {model: b, api-key: hush}]", "--api-key belongs to the whole server"),
        ("", "models: [a, {model: b, data-parallel-backend: ray}]", "backend belongs to the whole"),
        ("", "models: [a, {model: b, models: [c]}]", "--models belongs to the whole server"),
        ("", "models: [a, {model: b, seed: x}]", "for b, --seed cannot be 'x'"),
        ("", "models: [a, {model: b, sed: 1}]", "there is no flag --sed; did you mean --seed"),
    ],
)
def test_a_mistake_is_refused_by_name(parse, line, file, message):
    with pytest.raises(StartupError, match=re.escape(message)) as raised:
        parse(line, file)
    assert "hush" not in str(raised.value)


def test_a_model_that_is_taken_for_a_key_gets_a_warning(parse, caplog):
    assert parse("--api-key hush org/a").model == "org/a" and not caplog.text
    assert parse("org/a --api-key hush org/b").api_keys == ["hush", "org/b"]
    assert "looks like a model" in caplog.text and "org/b" not in caplog.text


def test_launch_takes_names_or_a_list(monkeypatch, tmp_path):
    monkeypatch.setattr("headrace.launcher.cluster.Cluster", lambda config: config.models)
    expected = [ServerConfig(model="a", port=0, max_model_len=9)]
    expected.append(ServerConfig(model=str(tmp_path), port=0))
    assert launch("a", tmp_path, max_model_len=9) == expected
    assert launch(models=[{"model": "a", "max_model_len": 9}, tmp_path]) == expected
    with pytest.raises(StartupError, match="either in the models list or outside it"):
        launch("a", models=["b", "c"])


def test_the_manual_gives_each_flag_its_scope():
    rows = (ROOT / "docs" / "several-models.md").read_text().splitlines()
    specs = [spec for spec in flag_specs().values() if spec.flag.group is not Group.NETWORK]
    for scope, words in ("server", "| The server | They"), ("all", "| Every model |"):
        [row] = [row for row in rows if words in row]
        expected = {spec.option for spec in specs if spec.scope == scope} - {"--models"}
        assert set(re.findall(r"`(--[a-z-]+)`", row)) == expected

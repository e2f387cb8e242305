"""Tests finding a model in a folder, and on a local stand-in for the hub that records downloads."""

import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from headrace import StartupError
from headrace.bootstrap import python_command
from headrace.checkpoint.model_files import pin_commits, resolve_model
from headrace.config.server_config import ServerConfig
from tests.support.mock_hub import COMMIT, OLD_COMMIT, MockHub
from tests.support.paths import ROOT

CONFIG = {
    "model_type": "llama",
    "vocab_size": 2,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
}
SETTINGS = {"config.json": CONFIG, "tokenizer.json": {"model": {"vocab": {"a": 0, "b": 1}}}}
EAGLE3 = CONFIG | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "eagle_aux_hidden_state_layer_ids": [0],
}
SHARDS = {"model-1.safetensors": 1, "model-2.safetensors": 2}
INDEX = {"model.safetensors.index.json": {"weight_map": dict(zip("ab", SHARDS, strict=True))}}
CLUTTER = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"], 3)
STAGES = {
    "modules.json": [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in (("", "Transformer"), ("pool", "Pooling"), ("dense", "Dense"))
    ],
    "sentence_bert_config.json": {"max_seq_length": 8},
    "pool/config.json": {"pooling_mode": "mean"},
    "dense/config.json": {"out_features": 4},
    "dense/model.safetensors": 1,
}
REPOSITORIES = {
    "org/sharded": SETTINGS | INDEX | SHARDS | CLUTTER | {"chat_template.jinja": 4},
    "org/single": SETTINGS | CLUTTER | {"model.safetensors": 5},
    "org/bin": SETTINGS | {"pytorch_model.bin": 6},
    "org/other": SETTINGS | {"config.json": {"model_type": "mamba"}, "model.safetensors": 7},
    "org/gated": SETTINGS | {"model.safetensors": 8},
    "org/w4a8": SETTINGS
    | {
        "hf_quant_config.json": {"quantization": {"quant_algo": "W4A8_AWQ"}},
        "model.safetensors": 1,
    },
    "org/eagle3": CLUTTER | {"config.json": EAGLE3, "model.safetensors": 1},
    "org/eagle3-bin": {"config.json": EAGLE3, "pytorch_model.bin": 1},
    "org/embedder": SETTINGS | CLUTTER | STAGES | {"model.safetensors": 1},
    "org/pooled-otherwise": SETTINGS
    | STAGES
    | {"config.json": CONFIG | {"architectures": ["LlamaModel"]}}
    | {"pool/config.json": {"pooling_mode": "median"}, "model.safetensors": 1},
    "org/words": {"tokenizer.json": {"model": {"vocab": {"c": 0}}}, "chat_template.jinja": 9},
}
RESOLVE = """
import sys, time
time.sleep = lambda seconds: None  # The hub's library sleeps before each retry.
from headrace import StartupError
from headrace.checkpoint.model_files import resolve_draft_model, resolve_model
from headrace.config.command_line import parse_command_line
for line in sys.argv[1:]:
    try:
        config = parse_command_line(line.split(), {})
        model = resolve_model(config)
        print((resolve_draft_model(config, model) or model).folder)
    except StartupError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """Yields the stand-in for the hub, with a method `resolve(*command_lines)`.

    That method starts a new process, since the hub's client reads its settings from the environment
    when it is imported.
    """
    with MockHub(REPOSITORIES) as server:
        server.env = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        server.env |= server.variables(tmp_path)

        def resolve(*lines, **extra):
            command = [sys.executable, "-c", RESOLVE, *lines]
            return subprocess.check_output(
                command, env=server.env | extra, cwd=ROOT, text=True
            ).splitlines()

        server.resolve = resolve
        yield server


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def test_a_draft_head_needs_no_tokenizer_but_needs_safetensors(hub):
    head, pickled = hub.resolve(
        *(f"org/single --speculative org/eagle3{end}" for end in ("", "-bin"))
    )
    assert (
        set(os.listdir(head)) == hub.fetched["org/eagle3"] == {"config.json", "model.safetensors"}
    )
    assert "org/eagle3-bin has no .safetensors weights (it has pytorch_model.bin)" in pickled


def test_the_hub_is_asked_once_for_a_draft_model_and_never_for_a_kind_of_head(hub):
    draft, kind = hub.resolve(
        *(f"org/single --speculative {name}" for name in ("org/sharded", "eagle3"))
    )
    assert set(os.listdir(draft)) >= set(SHARDS)
    assert hub.described == ["org/single", "org/sharded", "org/single"]
    assert "takes the head's folder or Hugging Face name, not eagle3" in kind


def test_a_pooling_models_stages_are_fetched_or_refused_before_its_weights(hub):
    folder, refusal = hub.resolve("org/embedder", "org/pooled-otherwise")
    assert hub.fetched["org/embedder"] == {*SETTINGS, *STAGES, "model.safetensors"}
    assert "the pooling mode median is not supported" in refusal
    assert not any("safetensors" in name for name in hub.fetched["org/pooled-otherwise"])
    assert hub.resolve("org/embedder", HF_HUB_OFFLINE="1") == [folder]


def test_a_draft_head_is_not_served_as_the_model(hub):
    [refusal] = hub.resolve("org/eagle3")
    assert "serve the model that it was trained for, with --speculative org/eagle3" in refusal
    assert hub.fetched == {"org/eagle3": {"config.json"}}


def test_only_needed_files_are_fetched_and_then_serve_offline(hub):
    sharded, single = hub.resolve("org/sharded", "org/single")
    assert hub.fetched == {
        "org/sharded": {*SETTINGS, *INDEX, *SHARDS, "chat_template.jinja"},
        "org/single": {*SETTINGS, "model.safetensors"},
    }
    assert set(os.listdir(sharded)) == hub.fetched["org/sharded"]
    assert hub.resolve("org/sharded", "org/single", HF_HUB_OFFLINE="1") == [sharded, single]

    hub.shutdown()
    hub.server_close()
    os.remove(f"{sharded}/model-2.safetensors")
    whole, partial, absent = hub.resolve("org/single", "org/sharded", "org/bin")
    assert whole == single
    assert "the cached copy lacks model-2.safetensors" in partial
    assert "cannot be fetched from the hub" in absent


def test_unusable_models_are_refused_before_their_weights(hub):
    names = "org/typo", "org/gated", "org/bin", "org/other", "org/w4a8"
    unknown, gated, pickled, other, quantized = hub.resolve(*names)
    assert "quant_algo 'W4A8_AWQ'" in quantized
    assert hub.fetched.pop("org/w4a8") == {"config.json", "hf_quant_config.json"}
    assert "org/typo is neither a folder nor a model" in unknown
    assert "org/gated is gated" in gated
    assert "pytorch_model.bin" in pickled and "only safetensors" in pickled
    assert "mamba" in other and "not supported" in other
    assert hub.fetched == {"org/bin": {"config.json"}, "org/other": {"config.json"}}


def test_the_flags_choose_the_revision_the_tokenizer_the_token_and_the_cache(hub, tmp_path):
    pinned = f"org/single --revision old --tokenizer org/words --download-dir {tmp_path}/here"
    old, absent, gated, wordless = hub.resolve(
        pinned,
        "org/single --revision new",
        "org/gated --hf-token sesame",
        "org/gated --hf-token sesame --tokenizer org/words --tokenizer-revision new",
    )
    assert old.startswith(f"{tmp_path}/here/") and old.endswith(OLD_COMMIT)
    assert hub.fetched["org/single"] == {"config.json", "model.safetensors"}
    assert hub.fetched["org/words"] == {"tokenizer.json", "chat_template.jinja"}
    assert absent == "org/single has no branch, tag or commit 'new'"
    assert gated.endswith(COMMIT)
    assert wordless.startswith("--tokenizer cannot be loaded: org/words has no branch")
    assert hub.resolve(pinned, HF_HUB_OFFLINE="1") == [old]


def test_a_busy_hub_is_waited_for_unless_the_model_is_cached(hub):
    hub.errors = [429, 503, 429]
    [single] = hub.resolve("org/single")
    hub.errors = [503, None, None, None, 429, 503]  # The last two meet the list of files.
    [sharded] = hub.resolve("org/sharded")
    assert set(os.listdir(single)) == {*SETTINGS, "model.safetensors"}
    assert set(os.listdir(sharded)) == {*SETTINGS, *INDEX, *SHARDS, "chat_template.jinja"}

    hub.errors = [429] * 99
    cached, absent = hub.resolve("org/single", "org/bin")
    assert cached == single
    assert "cannot be fetched from the hub" in absent and "429" in absent
    assert len(hub.errors) >= 99 - 1 - 8  # The cached model took one request.


def test_an_unfinished_download_is_completed_from_a_busy_hub(hub):
    sharded, single = hub.resolve("org/sharded", "org/single")
    complete = os.listdir(sharded), os.listdir(single)
    os.remove(f"{sharded}/model-2.safetensors")
    for name in ("model.safetensors", "tokenizer.json"):
        os.remove(f"{single}/{name}")
    hub.listing_error = 429
    assert hub.resolve("org/sharded", "org/single") == [sharded, single]
    assert [set(os.listdir(each)) for each in (sharded, single)] == list(map(set, complete))


@pytest.mark.slow
def test_a_download_is_live_and_leaves_no_partial_file_on_ctrl_c(hub, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hub.stalled_file = "model-2.safetensors"
    command = [*python_command("headrace"), "serve", "org/sharded", f"--port={port}"]
    with subprocess.Popen(command, env=hub.env, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert hub.stalled.wait(60)
            assert list(tmp_path.rglob("*.incomplete"))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
                assert http.get("/live").json() == {"status": "ok"}
                for reply in (http.get("/health"), http.post("/v1/completions", json={})):
                    assert reply.status_code == 503
                    assert reply.json()["error"]["message"] == "the model is still loading"
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=60)[1]
    assert server.returncode == 0
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("flags", "pinned"),
    [
        ({}, (COMMIT, None)),
        ({"revision": "v1", "tokenizer_revision": "v1"}, (COMMIT, None)),
        ({"tokenizer_revision": "old"}, (COMMIT, OLD_COMMIT)),
        ({"tokenizer": "org/words"}, (COMMIT, OLD_COMMIT)),
        ({"tokenizer": "/"}, (COMMIT, None)),
        ({"model": "/", "revision": "v1", "tokenizer": "org/words"}, (None, OLD_COMMIT)),
    ],
)
def test_only_names_on_the_hub_are_pinned_to_their_commits(flags, pinned):
    model = SimpleNamespace(folder=f"/cache/{COMMIT}", tokenizer_folder=f"/cache/{OLD_COMMIT}")
    config = pin_commits(ServerConfig(**{"model": "org/single"} | flags), model)
    assert (config.revision, config.tokenizer_revision) == pinned


def test_the_vocabulary_is_that_of_the_chosen_tokenizer(tmp_path):
    model = write(tmp_path, SETTINGS | {"model.safetensors": 0})
    (tmp_path / "words").mkdir()
    words = write(tmp_path / "words", REPOSITORIES["org/words"])
    found = resolve_model(ServerConfig(model=model, tokenizer=words))
    assert (found.folder, found.tokenizer_folder, found.token_count) == (model, words, 1)


YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 500.0},
        {"rope_theta": 500.0, "rope_scaling": LINEAR},
        {"rope_parameters": LINEAR | {"rope_theta": 500.0}},
    ],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_parameters": YARN | {"rope_type": "yarn"}}, ("yarn", 500.0, 256)),
        ({"rope_scaling": YARN | {"type": "yarn"}}, ("yarn", 500.0, 256)),
        ({"rope_scaling": None, "max_position_embeddings": 99}, ("default", 500.0, 99)),
        ({"rope_scaling": LINEAR, "rope_theta": 7.0}, ("linear", 7.0, 64)),
    ],
)
def test_rope_is_overridden_in_either_spelling(tmp_path, stored, overrides, expected):
    folder = write(tmp_path, SETTINGS | {"config.json": CONFIG | stored, "model.safetensors": 0})
    model = resolve_model(ServerConfig(model=folder, hf_overrides=overrides))
    rope = model.groups[0].rope
    assert (rope.rope_type, rope.rope_theta, model.context_length) == expected


def test_an_override_that_cannot_apply_is_named(tmp_path, caplog):
    folder = write(tmp_path, SETTINGS | {"model.safetensors": 0})
    resolve_model(ServerConfig(model=folder, hf_overrides={"rope_thta": 1, "rope_theta": 2}))
    assert caplog.messages == [
        "warning: 'rope_thta' in --hf-overrides changes nothing in this model"
    ]
    quoted = {"rope_scaling": {"type": "yarn", "factor": "4.0"}}
    with pytest.raises(StartupError, match=r"got `str` .*rope\.factor"):
        resolve_model(ServerConfig(model=folder, hf_overrides=quoted))
    for overrides in ({"hidden_size": "x"}, {"rope_scaling": 3}, {"model_type": "olmo"}):
        with pytest.raises(StartupError, match="--hf-overrides"):
            resolve_model(ServerConfig(model=folder, hf_overrides=overrides))


def test_a_relative_folder_becomes_absolute(tmp_path, monkeypatch):
    write(tmp_path, SETTINGS | {"model.safetensors": 0})
    monkeypatch.chdir(tmp_path.parent)
    assert resolve_model(ServerConfig(model=tmp_path.name)).folder == str(tmp_path)


def test_a_length_above_the_context_is_refused(tmp_path):
    model = write(tmp_path, SETTINGS | {"model.safetensors": 0})
    assert resolve_model(ServerConfig(model=model, max_model_len=64)).context_length == 64
    with pytest.raises(StartupError, match=r"--max-model-len\) is 65, above .* 64"):
        resolve_model(ServerConfig(model=model, max_model_len=65))


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"has no config\.json"):
        resolve_model(ServerConfig(model=str(tmp_path)))
    with pytest.raises(StartupError, match="no model folder"):
        resolve_model(ServerConfig(model=f"{tmp_path}/absent"))
    with pytest.raises(StartupError, match="is a file"):
        resolve_model(ServerConfig(model=write(tmp_path, SETTINGS) + "/config.json"))

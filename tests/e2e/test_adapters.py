"""LoRA adapters are loaded, replaced, unloaded and refused while a cluster serves."""

import json
import shutil

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import Client, InvalidRequestError, SamplingParams, StartupError, launch
from tests.support.adapters import KINDS, adapted_oracle, make_adapter
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.http import Api
from tests.support.oracle import assert_completion_agrees, assert_logprobs_agree, logprobs_of

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return short_vocab_checkpoint(
        tmp_path_factory.mktemp("base"), "qwen2", max_position_embeddings=4096
    )


@pytest.fixture(scope="module")
def server(base):
    flags = {"dtype": "float32", "kv_cache_tokens": 16384, "served_model_name": "base"}
    with (
        launch(base, allow_runtime_lora_updating=True, max_lora_rank=20, **flags) as cluster,
        Api(cluster) as api,
        Client(cluster.socket) as client,
    ):
        yield api, client


def load(api, name, folder, **fields):
    body = {"lora_name": name, "lora_path": str(folder)} | fields
    return api.post("/v1/load_lora_adapter", json=body)


def unload(api, name):
    return api.post("/v1/unload_lora_adapter", json={"lora_name": name})


def test_every_route_takes_an_adapter_as_its_model(server, base, tmp_path):
    api, client = server
    assert load(api, "pet", make_adapter(base, tmp_path, **KINDS["all"])).status_code == 200
    listed = api.get("/v1/models").json()["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [
        ("base", None),
        ("pet", "base"),
    ]
    text, plain = (
        client.chat(CHAT, SamplingParams(temperature=0, max_tokens=4, adapter=name)).text
        for name in ("pet", None)
    )
    assert text != plain
    for route, body in {
        "chat/completions": {"messages": CHAT, "max_tokens": 4},
        "messages": {"messages": CHAT, "max_tokens": 4},
        "responses": {"input": CHAT, "max_output_tokens": 4},
    }.items():
        reply = api.post(f"/v1/{route}", json=body | {"model": "pet", "temperature": 0})
        assert reply.json()["model"] == "pet" and json.dumps(text, ensure_ascii=False) in reply.text
    assert api.post("/tokenize", json={"model": "pet", "prompt": "Hi"}).status_code == 200
    assert api.refusal(adapter="pet")["param"] == "adapter"
    assert [load(api, name, tmp_path).status_code for name in ("pet", "base")] == [400, 400]

    assert [unload(api, "pet").status_code for _ in range(2)] == [200, 404]
    assert api.ask(model="pet").status_code == 404
    with pytest.raises(InvalidRequestError, match="the adapter 'pet' does not exist"):
        client.generate(["Hi"], SamplingParams(adapter="pet"))


def test_the_prefix_cache_goes_by_contents_not_by_name(server, base, tmp_path):
    api, client = server
    for seed in (None, 1, 2):
        folder = seed and make_adapter(base, tmp_path, seed, **KINDS["patterned"])
        assert not seed or load(api, "pet", folder, load_inplace=True).status_code == 200
        params = SamplingParams(max_tokens=3, logprobs=1, adapter=seed and "pet")
        first, again = (client.generate([list(range(300))], params)[0] for _ in range(2))
        assert (first.cached_tokens, again.cached_tokens) == (0, 288)
        assert_completion_agrees(again, adapted_oracle(base, folder))
    assert unload(api, "pet").status_code == 200


def test_unloading_lets_running_and_waiting_requests_finish(server, base, tmp_path):
    api, client = server
    assert load(api, "pet", make_adapter(base, tmp_path / "a", 3, **KINDS["down"])).is_success
    oracle = adapted_oracle(base, tmp_path / "a")
    params = SamplingParams(n=40, max_tokens=600, ignore_eos=True, logprobs=0, adapter="pet")
    stream = client.stream("Once", params)
    pieces = [next(stream)]
    shutil.rmtree(tmp_path / "a")
    assert unload(api, "pet").status_code == 200
    pieces += stream
    last = [entry for piece in pieces if piece.index == 39 for entry in piece.logprobs]
    tokens = client.tokenize("Once") + [entry.token_id for entry in last]
    assert len(last) == 600
    assert_logprobs_agree(last, logprobs_of(oracle, tokens[:-1], last=600))


def edit_tensors(change):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        save_file(dict(change(*item) for item in load_file(path).items()), path)

    return edit


def edit_config(**changes):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def replace_file(name, content):
    return lambda folder: (
        (folder / name).write_text(content) if content else (folder / name).unlink()
    )


@pytest.mark.parametrize(
    ("options", "damage", "named"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"bias": "all"}, None, "bias"),
        ({"r": 21}, None, "--max-lora-rank"),
        ({"target_modules": ["lm_head"]}, None, "unused tensors: base_model.model.lm_head"),
        ({}, edit_tensors(lambda name, x: (f"x.{name}", x)), "unused tensors: x.base_model"),
        ({}, edit_tensors(lambda name, x: (name, x / 0)), "holds NaN or infinity"),
        ({}, edit_tensors(lambda name, x: (name, x.to(torch.int8))), "is I8"),
        ({}, edit_config(r=7), "has shape [8, 64]"),
        ({}, edit_config(lora_alpha=1e30), "once scaled"),
        ({}, edit_config(r=0), "not valid"),
        ({}, edit_config(rank_pattern={"(": 2}), "not valid"),
        ({}, edit_config(target_modules=["k_proj", "v_proj"]), "missing tensors"),
        ({}, edit_config(init_lora_weights="pissa"), "init_lora_weights"),
        ({}, edit_config(peft_type="IA3"), "peft_type"),
        ({}, edit_config(invented_later=3), "invented_later"),
        ({}, replace_file("adapter_model.safetensors", None), "only safetensors"),
        ({}, replace_file("adapter_model.safetensors", "cut"), "cannot read"),
        ({}, replace_file("adapter_config.json", None), "has no adapter_config.json"),
        ({}, shutil.rmtree, "there is no"),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused_by_name(
    server, base, tmp_path, options, damage, named
):
    api, _ = server
    folder = make_adapter(base, tmp_path / "a", **{"target_modules": ["k_proj"]} | options)
    if damage:
        damage(folder)
    reply = load(api, "bad", folder)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]
    assert api.ask(model="bad").status_code == 404 and api.ask().status_code == 200


def test_loading_is_off_by_default(cluster):
    assert httpx.post(f"{cluster.url}/v1/load_lora_adapter", json={}).status_code == 404


def test_start_up_names_the_adapter_or_the_flag(base, tmp_path):
    adapters = {"pet": make_adapter(base, tmp_path, r=9, target_modules=["k_proj"])}
    with pytest.raises(StartupError, match=r"the adapter 'pet' cannot be loaded: .* rank 9"):
        launch(base, lora_modules=adapters, max_lora_rank=8)


def test_adapter_routes_do_not_turn_on_the_control_routes(server):
    api, client = server
    for route in ("/pause", "/sleep", "/flush_cache", "/abort_request"):
        assert api.post(route).status_code == 404
    for call in (client.pause, client.sleep, client.reset_prefix_cache):
        with pytest.raises(InvalidRequestError, match="--enable-sleep-mode"):
            call()

"""Seeded malformed and extreme input, on every route and on the client socket, harms no server.

Each request is a valid one with a few parts replaced. HEADRACE_TEST_SEEDS runs more seeds.
"""

import base64
import copy
import json
import os
import random
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
import zmq
from msgspec import Raw
from safetensors.torch import save

from headrace import Client, GenerationError, SamplingParams, StructuredOutputs, launch
from headrace.frontend.api.admin.console import FILES
from headrace.frontend.limits.sizes import BODY
from headrace.ipc.client_messages import Failure, Pieces, Pong, ToClient
from tests.support.checkpoints import SMALL, seeded_checkpoint
from tests.support.http import Api
from tests.support.templates import LAMP, THINK

SEEDS = range(int(os.environ.get("HEADRACE_TEST_SEEDS", "2")))
CALM = SamplingParams(max_tokens=100, ignore_eos=True, seed=0, logprobs=1)

NUMBERS = [0, 1, -1, 2, 20, 21, 255, 4097, 49151, 49152, 2**31, 2**63 - 1, -(2**63), 2**64 - 1]
NUMBERS += [-0.0, 0.5, 1e-45, 5e-324, 1e-5, 100.0, 1e6, 1e39, -1e308]
TEXTS = [
    "",
    " ",
    "a",
    "\0",
    "\n\n",
    "é🌊\u202e",
    "\ufffd",
    "<|im_end|>",
    "<think>",
    "{{ 1 }}",
    "%s",
]
TEXTS += ["{", "{}", "(", "#", "#/$defs/a", "a{99999999999}", "(" * 3000 + ")" * 3000, "a " * 9000]
TEXTS += ["none", "required", "object", "array", "integer", "assistant", "tool", "system", "pet"]
SHAPES = [None, True, False, [], {}, [[]], [None], [""], {"": {}}, [0] * 5000, ["a"] * 1025]
JSON_ONLY = [b"1e999", b"9" * 30, b"9" * 5000, b"NaN", b'"\\ud83c"', b'"\xff"', b'{"a":1,"a":2}']
MSGPACK_ONLY = [float("nan"), float("inf"), b"", b"\xff", {1: 2}, {b"a": 1}, {(1,): 2}]
MSGPACK_ONLY += [msgspec.msgpack.Ext(1, b"a"), msgspec.msgpack.Ext(-1, b"\x7f" * 4)]
MSGPACK_ONLY += [Raw(b"\xa1\xff"), Raw(b"\xc1"), Raw(b"\xdd\xff\xff\xff\xff")]

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/a"},
        "b": {"type": "array", "items": {"enum": [1, "x"]}, "maxItems": 2, "uniqueItems": True},
        "c": {"oneOf": [{"type": "string", "pattern": "^a+$", "maxLength": 4}, {"const": 1}]},
        "d": {"anyOf": [{"type": "string", "format": "date"}, {"allOf": [{"type": "number"}]}]},
    },
    "required": ["a"],
    "$defs": {"a": {"type": "integer", "minimum": 0, "maximum": 9, "multipleOf": 3}},
}
SAMPLING = [
    {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1},
    {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.1},
    {"stop": ["a", "bc"], "stop_token_ids": [5], "min_tokens": 1, "ignore_eos": True},
    {"logit_bias": {5: 1}, "allowed_token_ids": [5, 6], "bad_words": ["the mill"]},
    {"n": 2, "logprobs": 1, "prompt_logprobs": 1, "echo": True, "skip_special_tokens": False},
    {"truncate_prompt_tokens": 9, "priority": 1, "cache_salt": "a"},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"regex": "[a-z]{1,5}"}},
    {"structured_outputs": {"choice": ["a", "b"]}},
    {"structured_outputs": {"grammar": 'start: "a" B\nB: /b+/'}},
]
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA, "strict": True}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 3}'}}
TEXT = {"type": "text", "text": "Hi"}
MESSAGES = [
    {"role": "user", "content": [TEXT]},
    {"role": "assistant", "content": "", "reasoning": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "ok"},
]
PREFILL = [MESSAGES[0], {"role": "assistant", "content": "Well"}]
CHATS = [
    {"messages": MESSAGES, "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": MESSAGES, "tools": [LAMP], "tool_choice": LAMP, "reasoning_effort": "low"},
    {"messages": MESSAGES[:1], "tools": [{"type": "function", "function": FUNCTION}]},
    {"messages": PREFILL, "continue_final_message": True, "add_generation_prompt": False},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "ok"},
]
TURNS = [
    {"role": "user", "content": [TEXT]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
]
FORMAT = {"type": "json_schema", "schema": SCHEMA}
FLAT_TOOL = {"type": "function", **FUNCTION}
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [FLAT_TOOL]}
EMBEDS = save({"a": torch.ones(3, SMALL["hidden_size"])})
HUGE_EMBEDS = save({"a": torch.full((3, SMALL["hidden_size"]), 1e15)})

COMPLETIONS = [
    *({"prompt": "Hi"} | each for each in SAMPLING),
    {"prompt": [[5, 6], "Hi"], "stream_options": {"include_usage": True}, "best_of": 1},
    {"prompt_embeds": [base64.b64encode(each).decode() for each in (EMBEDS, HUGE_EMBEDS)]},
    {"prompt": [5], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
CHAT_COMPLETIONS = [
    *CHATS,
    CHATS[0] | {"thinking_token_budget": 1, "logprobs": True, "top_logprobs": 1, "n": 2},
    CHATS[0] | {"response_format": {"type": "json_object"}, "modalities": ["text"]},
]
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"+'}
NAMESPACE = {
    "type": "namespace",
    "name": "n",
    "tools": [{"type": "custom", "name": "c", "format": LARK}],
}
AGENT_ITEMS = [
    {"type": "additional_tools", "tools": [{"type": "tool_search", "execution": "client"}]},
    {"type": "compaction", "encrypted_content": "a"},
    {"type": "custom_tool_call", "call_id": "a", "namespace": "n", "name": "c", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_image"}]},
    {"type": "configuration_update", "reasoning": {"effort": "low"}},
]
RESPONSES = [
    {"input": ITEMS, "instructions": "Be brief.", "metadata": {"a": "b"}, "top_logprobs": 1},
    {"input": "Hi", "tools": [FLAT_TOOL], "tool_choice": ALLOWED, "stream_options": {}},
    {"input": AGENT_ITEMS, "tools": [NAMESPACE], "tool_choice": {"type": "namespace", "name": "n"}},
    {"input": "Hi", "text": {"format": FORMAT}, "reasoning": {"effort": "low"}, "include": []},
]
ANTHROPIC_TOOL = {"name": "f", "input_schema": SCHEMA, "input_examples": [{"a": 3}], "type": None}
ANTHROPIC = [
    {"messages": TURNS, "system": [TEXT], "thinking": {"type": "enabled", "budget_tokens": 1}},
    {"messages": TURNS[:1], "tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "any"}},
    {"messages": TURNS, "output_config": {"format": FORMAT}, "stop_sequences": ["a"]},
    {"messages": TURNS, "context_management": {"edits": [{"keep": "all"}]}},
]


def generating(bodies, limit="max_tokens"):
    return [body | {limit: 3, "stream": stream} for body in bodies for stream in (False, True)]


BODIES = {
    "/v1/completions": generating(COMPLETIONS),
    "/v1/chat/completions": generating(CHAT_COMPLETIONS),
    "/v1/responses": generating(RESPONSES, "max_output_tokens"),
    "/v1/messages": generating(ANTHROPIC),
    "/v1/messages/count_tokens": ANTHROPIC,
    "/tokenize": [{"prompt": "Hi", "add_special_tokens": True, "return_token_strs": True}, *CHATS],
    "/detokenize": [{"tokens": [5, 6], "skip_special_tokens": True, "model": None}],
}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PATHS = [*BODIES, LOAD, UNLOAD, *FILES]
PATHS += ["/tokenizer_info", "/v1/models", "/health", "/status", "/metrics", "/version"]


def generate(prompt, sampling):
    params = [sampling | {"max_tokens": 3}]
    return {"type": "Generate", "call": 1, "prompts": [prompt], "params": params, "stream": True}


FRAMES = [
    *(generate("Hi", each) for each in SAMPLING),
    *(generate({"type": "chat"} | each, {}) for each in CHATS),
    generate({"type": "embeds", "data": EMBEDS}, {}),
    {"type": "Tokenize", "call": 1, "prompt": [5, 6], "truncate_prompt_tokens": 1},
    {"type": "Tokenize", "call": 1, "prompt": {"type": "chat"} | CHATS[1]},
    {"type": "Detokenize", "call": 1, "token_ids": [5, 6], "skip_special_tokens": True},
    {"type": "Cancel", "call": 1},
]


class Mangler:
    def __init__(self, seed, wire=msgspec.json):
        self.rng, self.wire = random.Random(seed), wire
        self.odd = list(map(Raw, JSON_ONLY)) if wire is msgspec.json else MSGPACK_ONLY

    def mangle(self, valid):
        """Encodes a valid body with one or two of its parts replaced, dropped or renamed."""
        rng, body = self.rng, copy.deepcopy(valid)
        for _ in range(rng.choice([1, 1, 2])):
            if not (found := list(parts_of(body))):
                break
            (holder, key), roll = rng.choice(found), rng.random()
            if roll < 0.1:
                del holder[key]
            elif roll < 0.15 and isinstance(holder, dict):
                holder[rng.choice(TEXTS)] = holder.pop(key)
            else:
                holder[key] = self.value(holder[key])
        data = self.wire.encode(body)
        return self.damage(data) if rng.random() < 0.08 else data

    def damage(self, data):
        start = self.rng.randrange(len(data))
        rest = self.rng.choice([b"", data[start:], data[start + 1 :]])
        return data[:start] + self.rng.randbytes(self.rng.randrange(3)) + rest

    def value(self, old):
        """Returns a replacement for `old`. Half keep its type, to get past the decoder."""
        rng, roll = self.rng, self.rng.random()
        if roll < 0.5 and type(old) in (int, float, str):
            return rng.choice(TEXTS if isinstance(old, str) else NUMBERS)
        if roll > 0.85:
            return self.nested()
        value = rng.choice(rng.choice([NUMBERS, TEXTS, SHAPES, self.odd]))
        return value if isinstance(value, Raw) else copy.deepcopy(value)

    def nested(self):
        depth = self.rng.choice([90, 101, 400, self.rng.randrange(900, 1600), 9000, 100_000])
        if self.wire is msgspec.json:
            opening, closing = self.rng.choice([(b"[", b"]"), (b'{"items":', b"}")])
            return Raw(opening * depth + b"{}" + closing * depth)
        return Raw(self.rng.choice([b"\x91", b"\x81\xa5items"]) * depth + b"\x80")


def parts_of(value):
    """Yields the container and the key of every part of a JSON value, at any depth."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 4)):
            yield value, key
            yield from parts_of(value[key])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = seeded_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
    (model / "chat_template.jinja").write_text(THINK)
    flags = {"allow_runtime_lora_updating": True, "deterministic": True, "kv_cache_tokens": 16384}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        with launch(model, threads=1, max_num_seqs=32, max_num_batched_tokens=256, **flags) as up:
            yield up


@pytest.fixture(scope="module")
def api(cluster):
    with Api(cluster) as connected:
        yield connected


def calm_stream(client):
    pieces = list(client.stream("The river runs", CALM))
    return [each for piece in pieces for each in zip(piece.token_ids, piece.logprobs, strict=True)]


@pytest.fixture(scope="module")
def undisturbed(client):
    return calm_stream(client)


@pytest.fixture(scope="module")
def client(cluster):
    with Client(cluster.socket, timeout=60) as connected:
        yield connected


@pytest.fixture(autouse=True)
def _bystander(client, api, undisturbed):
    """Streams one request over and over during each test, and checks that it never changes."""
    before, over = api.get("/status").json()["processes"], threading.Event()

    def watch():
        while True:
            assert calm_stream(client) == undisturbed
            if over.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        yield
        over.set()
        watching.result()
    after = api.wait_for(lambda status: not (status["running"] or status["waiting"]))
    assert after["processes"] == before and not after["kv_blocks_used"]


def post(api, path, body):
    """Posts a body, and checks for a server error, which a stream reports as an event."""
    reply = api.post(path, content=body)
    said = f"{path} answered {body[:1500]} with {reply.status_code}: {reply.text[-500:]}"
    assert reply.status_code in (200, 400, 404), said
    if reply.is_error:
        assert reply.json()["error"]["message"], said
    elif reply.headers["content-type"].startswith("text/event-stream"):
        for line in reply.text.split("\n"):
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                # Once a stream has begun, an event of this type is how it says 400.
                kind = event.get("error", {}).get("type", "invalid_request_error")
                assert kind == "invalid_request_error" and event.get("type") != "response.failed", (
                    said
                )
    return reply


def test_the_requests_are_valid_until_they_are_mangled(api, cluster):
    for path, bodies in BODIES.items():
        for body in bodies:
            reply = post(api, path, msgspec.json.encode(body))
            assert reply.is_success, (body, reply.text)
    for frame in FRAMES:
        assert not isinstance(exchange(cluster, [msgspec.msgpack.encode(frame)]), Failure), frame


@pytest.mark.parametrize("seed", SEEDS)
def test_mangled_bodies(api, seed):
    mangler = Mangler(seed)
    for path, bodies in BODIES.items():
        for _ in range(40):
            post(api, path, mangler.mangle(mangler.rng.choice(bodies)))


@pytest.mark.parametrize("seed", SEEDS)
def test_sampling_parameters_that_clash(api, seed):
    rng = random.Random(seed)
    for _ in range(25):
        body = {"prompt": "Hi", "max_tokens": 6, "seed": seed, "stream": rng.random() < 0.5}
        for sampling in rng.sample(SAMPLING, 3):
            body |= sampling
        post(api, "/v1/completions", msgspec.json.encode(body))


@pytest.mark.parametrize("seed", SEEDS)
def test_mangled_adapters(api, seed, tmp_path):
    mangler, folder = Mangler(seed), tmp_path / "adapter"
    rng, name = mangler.rng, "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    config |= {"layers_to_transform": [0], "layers_pattern": "layers", "use_rslora": False}
    config |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 1}, "exclude_modules": []}
    size = SMALL["hidden_size"]
    weights = save({name.format("A"): torch.ones(2, size), name.format("B"): torch.ones(size, 2)})
    valid = msgspec.json.encode(config)
    cases = [(valid, weights), (valid, None), (None, weights)]
    cases += [(mangler.mangle(config), weights) for _ in range(20)]
    cases += [(valid, mangler.damage(weights[:250]) + weights[250:]) for _ in range(5)]
    load = {"lora_name": "pet", "lora_path": str(folder), "load_inplace": True}
    for case in cases:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for file, data in zip(("config.json", "model.safetensors"), case, strict=True):
            if data is not None:
                (folder / f"adapter_{file}").write_bytes(data)
        assert post(api, LOAD, msgspec.json.encode(load)).is_success or case != cases[0]

    (folder / "adapter_model.safetensors").write_bytes(weights)
    paths = [f"{folder}/{text}" for text in [*TEXTS, "adapter_config.json", "a" * 300]]
    for path in [*paths, None, 1, [], {}]:  # Any other text could be taken for a name on the hub.
        post(api, LOAD, msgspec.json.encode(load | {"lora_path": path}))
    for _ in range(15):
        named = {"lora_name": mangler.value("pet")}
        post(api, LOAD, msgspec.json.encode(load | named | rng.choice([{}, {"load_inplace": 1}])))
        body = {"model": named["lora_name"], "prompt": "Hi", "max_tokens": 2}
        post(api, "/v1/completions", msgspec.json.encode(body))
        post(api, UNLOAD, msgspec.json.encode(named))
        post(api, UNLOAD, mangler.mangle({"lora_name": "pet"}))
        assert api.get("/v1/models").is_success


@pytest.mark.parametrize("seed", SEEDS)
def test_malformed_http(api, seed):
    rng = random.Random(seed)
    endings = [
        b"\r\n",
        b"Content-Length: 4\r\n\r\nnull",
        b"Content-Length: -1\r\n\r\n",
        b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n{}",
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"X-Request-Id: \xff\r\nContent-Encoding: gzip\r\n\r\n",
        b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"Content-Length: %d\r\n\r\n" % (BODY.size + 1),
    ]
    for path in PATHS:
        for method in (b"GET", b"POST", rng.choice([b"HEAD", b"PUT", b"OPTIONS", b"\0"])):
            tail = rng.choice([b"", b"", b"", b"/", b"?%", b"%00", b"%ff", b"/..", b"\xff"])
            host = rng.choice([b"localhost", b"localhost", b"", b"[", b"\xff"])
            head = b"%s %s%s HTTP/1.1\r\nHost: %s\r\n" % (method, path.encode(), tail, host)
            with socket.create_connection((api.base_url.host, api.base_url.port), 60) as link:
                link.sendall(request := head + rng.choice(endings))
                with link.makefile("rb") as reply:
                    assert int(reply.readline().split()[1]) < 500, request
        with socket.create_connection((api.base_url.host, api.base_url.port), 60) as link:
            link.sendall(b"POST %s HTTP/1.1\r\nContent-Length: 9\r\n\r\n{" % path.encode())


def exchange(cluster, frames):
    """Sends a message and returns its last reply. A Cancel has none, so a Ping follows it."""
    decode, encode = msgspec.msgpack.Decoder(ToClient).decode, msgspec.msgpack.encode
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 60_000
        dealer.connect(cluster.socket)
        dealer.send_multipart(frames)
        if b"Cancel" in frames[0]:
            dealer.send(encode({"type": "Ping", "call": 0}))
        while isinstance(reply := decode(dealer.recv()), Pieces) and not reply.done:
            pass
        return reply


@pytest.mark.parametrize("seed", SEEDS)
def test_mangled_frames(cluster, seed):
    mangler = Mangler(seed, msgspec.msgpack)
    for _ in range(150):
        frame = mangler.mangle(mangler.rng.choice(FRAMES))
        reply = exchange(cluster, [frame])
        assert not isinstance(reply, Failure) or reply.kind == "invalid", (frame[:1500], reply)
    ping = msgspec.msgpack.encode({"type": "Ping", "call": 1})
    for frames in ([b""], [b"hello"], [b"", ping], [ping, ping], [mangler.rng.randbytes(999)]):
        assert exchange(cluster, frames).kind == "invalid", frames
    assert isinstance(exchange(cluster, [ping]), Pong)


def test_a_grammar_outlives_a_reply_that_was_too_much_for_it(client):
    def write(tokens):
        words = StructuredOutputs(regex=r"(\w+\W*){1,300}")
        params = SamplingParams(
            max_tokens=tokens, min_tokens=tokens, seed=0, structured_outputs=words
        )
        return client.generate("Once upon a time", params, progress=False)[0].text

    before = write(3)
    with pytest.raises(GenerationError, match="lexer error"):
        write(300)
    assert write(3) == before

"""Tests that `headrace serve` reads the command lines, files and variables of vLLM."""

import random
import shlex

import pytest

from headrace import StartupError
from headrace.config.command_line import parse_command_line
from headrace.config.flag_specs import flag_specs, option_name
from headrace.config.flags import parse_flags
from headrace.config.options import Options
from headrace.config.server_config import ServerConfig
from headrace.config.vllm.rule import Outcome
from headrace.config.vllm.table import FLAG_RULES, RULES, SHORT_FORMS

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}


def parse(line, **environ):
    return parse_command_line(shlex.split(line), environ)


def error(line, **environ):
    with pytest.raises(StartupError) as raised:
        parse(line, **environ)
    return str(raised.value)


@pytest.mark.parametrize(
    ("line", "fields", "without_effect"),
    [
        (
            "--enable-prefix-caching --tool-call-parser hermes --enable-auto-tool-choice "
            "--reasoning-parser qwen3 --max-model-len 32k",
            {"max_model_len": 32000, "reasoning_parser": "qwen3", "tool_call_parser": "hermes"},
            "",
        ),
        (
            "--seed 0 --disable-log-requests --swap-space 4 --host ::1",
            {"seed": 0, "host": "::1"},
            "--disable-log-requests --swap-space",
        ),
        (
            "--trust-remote-code -tp 4 --mm-encoder-tp-mode data --enable-expert-parallel",
            {"tensor_parallel_size": 4, "trust_remote_code": True, "enable_expert_parallel": True},
            "--mm-encoder-tp-mode",
        ),
        (
            """--async-scheduling --limit-mm-per-prompt '{"image":0,"video":{"count":0}}' """
            "--language-model-only --reasoning-parser gemma4 --tool-call-parser gemma4",
            {
                "language_model_only": True,
                "limit_mm_per_prompt": {"image": 0},
                "reasoning_parser": "gemma4",
                "tool_call_parser": "gemma4",
            },
            "--async-scheduling",
        ),
        (
            """--limit-mm-per-prompt '{"image":{"count":4,"width":512},"audio":0}' """
            "--mm-processor-kwargs.max_pixels 65536 --mm-processor-cache-gb 0 "
            "--allowed-media-domains pics.example ::1 --mm-processor-cache-type shm",
            {
                "limit_mm_per_prompt": {"image": 4},
                "mm_processor_kwargs": {"max_pixels": 65536},
                "mm_processor_cache_gb": 0,
                "allowed_media_domains": ["pics.example", "::1"],
            },
            "--mm-processor-cache-type",
        ),
        (
            "--load_format mistral --config_format mistral --tokenizer_mode mistral",
            {},
            "--load-format --config-format --tokenizer-mode",
        ),
        (
            """--hf-overrides '{"rope_parameters":{"rope_type":"yarn","factor":2.0,"""
            """"original_max_position_embeddings":4096}}' --max-model-len 8K""",
            {"hf_overrides": {"rope_parameters": YARN}, "max_model_len": 8192},
            "",
        ),
        (
            "--revision v2 --api-key old new --served-model-name pet dog",
            {"revision": "v2", "api_key": ["old", "new"], "served_model_name": ["pet", "dog"]},
            "",
        ),
        (
            "--max-num-batched-tokens 2K --enable-chunked-prefill --speculative-config "
            """'{"num_speculative_tokens":3,"method":"ngram","prompt_lookup_max":4}'""",
            {"speculative": "ngram", "num_speculative_tokens": 3, "max_num_batched_tokens": 2048},
            "--enable-chunked-prefill prompt_lookup_max",
        ),
        (
            """--compilation-config '{"mode":3}' --moe-backend triton --block-size 32 """
            "--attention-backend FLASH_ATTN --kv-cache-dtype fp8",
            {"kv_cache_dtype": "fp8"},
            "--compilation-config --moe-backend --block-size --attention-backend",
        ),
        (
            "--no-enable-prefix-caching --generation-config vllm --enforce-eager",
            {"enable_prefix_caching": False, "generation_config": "vllm"},
            "--enforce-eager",
        ),
        (
            "-O3 -cc.mode=3 -ep -pp 1 --cudagraph-capture-sizes 1 2 4",
            {"enable_expert_parallel": True},
            "--optimization-level",
        ),
        (
            "--max_model_len=25.6k --kv-cache-memory 2G",
            {"max_model_len": 25600, "kv_cache_memory_bytes": 2 << 30},
            "",
        ),
        ("--max-model-len auto --quantization None --hf-token", {}, ""),
        ("--max-model-len -1 --port 1 --port 8000", {}, ""),
        ("--disable-prefix-caching --no-trust-remote-code", {"enable_prefix_caching": False}, ""),
        ("--no-disable-uvicorn-access-log", {"access_log": True}, ""),
        ("""--allowed-origins '["*"]'""", {"allowed_origins": ["*"]}, ""),
        (
            "-sc.model small --spec-tokens 2",
            {"speculative": "small", "num_speculative_tokens": 2},
            "",
        ),
        ("--num-gpu-blocks-override 10 --block-size 32", {"kv_cache_tokens": 320}, "--block-size"),
        (
            "--max-num-queued-reqs 9 -dpb ray",
            {"max_queued_requests": 9, "distributed_executor_backend": "ray"},
            "",
        ),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}, ""),
        (
            "--hf_overrides.a.b_c 4K --hf-overrides.a.d=null --hf-overrides.e+ x,y "
            """--hf-overrides.e+=z --hf-overrides.f g --rope-scaling '{"factor":2}'""",
            {
                "hf_overrides": {
                    "a": {"b_c": 4096, "d": None},
                    "e": ["x", "y", "z"],
                    "f": "g",
                    "rope_scaling": {"factor": 2},
                }
            },
            "",
        ),
    ],
)
@pytest.mark.parametrize("model", ["org/pet", "--model org/pet"])
def test_a_line_for_vllm_is_applied_and_the_rest_is_logged(
    model, line, fields, without_effect, caplog
):
    assert parse(f"{model} {line}") == ServerConfig(model="org/pet", **fields)
    assert [name for name in without_effect.split() if caplog.text.count(name) != 1] == []
    assert bool(caplog.text) == bool(without_effect)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--api-key k pet", {"api_key": "k"}),
        ("--api-key k pet --port 1", {"api_key": "k", "port": 1}),
        ("--api-key=k pet", {"api_key": "k"}),
        ("--api-key -k_1.x pet", {"api_key": "-k_1.x"}),
        ("--api-key None -- pet", {"api_key": "None"}),
        ("--api-key k --served-model-name n pet", {"api_key": "k", "served_model_name": "n"}),
        ("--served-model-name n pet --api-key k", {"api_key": "k", "served_model_name": "n"}),
        ("--api-key k l --deterministic pet", {"api_key": ["k", "l"], "deterministic": True}),
        ("--lora-modules a=x b=y pet", {"lora_modules": {"a": "x", "b": "y"}}),
    ],
)
def test_the_model_may_follow_a_flag_that_takes_several_values(line, fields):
    assert parse(line) == ServerConfig(model="pet", **fields)


@pytest.mark.parametrize(
    ("line", "speculative"),
    [
        ("-sc.method mtp", "mtp"),
        ("-sc.method qwen3_next_mtp -sc.model pet", "mtp"),
        ("-sc.method mtp -sc.model head", "head"),
        ("-sc.method eagle3 -sc.model head", "head"),
        ("--speculative none", "none"),
    ],
)
def test_draft_heads_are_chosen_as_in_vllm(line, speculative):
    assert parse(f"pet {line}") == ServerConfig(model="pet", speculative=speculative)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("""pet -sc '{"method":"suffix","num_speculative_tokens":2}'""", "method 'suffix' of"),
        ("pet -sc.method eagle -sc.model head", "method 'eagle' of"),
        ("pet -sc.method eagle3", 'needs a "model"'),
        ("pet --spec-tokens 2", 'needs a "model"'),
        ("pet -sc '{'", "--speculative-config cannot be '{': give a JSON object"),
        ("pet --limit-mm-per-prompt.video 2", "'video' in --limit-mm-per-prompt is not supported"),
        ("pet --limit-mm-per-prompt.image -1", 'give a JSON object such as {"image": 8}'),
        ("pet --allowed-media-domains https://pics.example", "with no scheme, port or wildcard"),
        ("pet --allowed-media-domains pics.example:80", "with no scheme, port or wildcard"),
        ("pet -q bitsandbytes", "A quantized checkpoint needs no flag"),
        ("pet --task embed", "--task embed is not supported. vLLM has replaced it too"),
        ("pet --sleep-mode-backend x", "--sleep-mode-backend is not supported"),
        ("pet -pp 2", "only with --tensor-parallel-size"),
        ("pet --load-format dummy", "--load-format dummy is not supported"),
        ("pet --disable-prompt-embeds", "--no-enable-prompt-embeds is not supported"),
        ("pet --structured-outputs-config.enable_in_reasoning true", "'enable_in_reasoning' in"),
        ("pet --max-model-le 9", "no flag --max-model-le; did you mean --max-model-len?"),
        ("pet --enforce-eagre", "did you mean --enforce-eager?"),
        ("pet --max-model-len 32kb", "cannot be '32kb'"),
        ("pet --api-key --port 1", "--api-key needs a value"),
        ("pet --api-key ''", "(--api-key) cannot be that"),
        ("pet --trust-remote-code=false", "takes no value"),
        ("pet --model dog", "different models"),
        ("pet --port 1 dog", "name them together"),
        ("--api-key k l pet", "put the model first"),
        ("--cudagraph-capture-sizes 1 pet", "put the model first"),
        ("pet --config a.yaml --config b.yaml", "only one --config"),
        ("pet --served-model-name n \u2014api-key k", "did you mean --api-key?"),
        ("pet --served-model-name n \\ --api-key k", "--api-key has a space"),
        ("pet --served-model-name n \\ ", "one argument is blank"),
        ("--model pet --api-key k pet", "the model's name cannot be a key"),
    ],
)
def test_a_flag_that_cannot_be_applied_is_refused_by_name(line, message):
    assert message in error(line)


def test_every_mistake_is_reported_at_once_and_no_secret_is_shown():
    line = "pet --api-kye=hush --hf-tokn hush --port x --headless --api-key 'hush hush' --seed"
    first, *problems = error(line, VLLM_USE_MODELSCOPE="True").splitlines()
    names = [
        "--api-kye",
        "--hf-tokn",
        "--port",
        "--headless",
        "--api-key)",
        "--seed",
        "VLLM_USE_MODELSCOPE",
    ]
    assert first == f"the flags have {len(names)} problems:"
    assert [name for name in names if not any(name in problem for problem in problems)] == []
    assert "hush" not in "".join(problems)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pet '--api-key hush'", "--api-key has a space or a value joined"),
        ("pet '--api-kye hush'", "there is no flag --api-kye; did you mean --api-key?"),
        ("pet --api-key k -hushhush", "there is no flag -hus..."),
    ],
)
def test_a_key_that_is_taken_for_a_flag_is_not_shown(line, message):
    assert message in error(line) and "hush" not in error(line)


def test_the_variables_of_vllm_are_applied_or_logged(caplog):
    on = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_BATCH_INVARIANT": "1"}
    config = parse("--enable-lora", VLLM_ENABLE_RESPONSES_API_STORE="0", VLLM_NEW="hush", **on)
    assert (config.allow_runtime_lora_updating, config.deterministic) == (True, True)
    assert config.responses_store_bytes == 0
    assert "no effect: VLLM_NEW" in caplog.text and "hush" not in caplog.text
    assert parse("--no-deterministic", VLLM_SERVER_DEV_MODE="0", **on) == ServerConfig()
    assert "VLLM_BATCH_INVARIANT cannot be 'maybe'" in error("", VLLM_BATCH_INVARIANT="maybe")


@pytest.mark.parametrize("name", ["HEADRACE_API_KEY", "VLLM_API_KEY"])
def test_an_empty_variable_that_leaves_the_server_open_is_logged(name, caplog):
    assert parse("pet --api-key k", **{name: ""}).api_keys == ["k"]
    assert not caplog.text
    assert parse("pet", **{name: ""}).api_keys == []
    assert f"{name} is empty" in caplog.text


def test_a_last_word_that_is_a_key_and_not_the_model_is_logged(tmp_path, caplog):
    (path := tmp_path / "pet.yaml").write_text("model: pet")
    assert parse(f"--config {path} --api-key hush dog").api_keys == ["hush", "dog"]
    assert "every word after --api-key is a key" in caplog.text and "hush" not in caplog.text


def test_launch_takes_the_flags_of_vllm_too():
    flags = {"enforce_eager": True, "max_model_len": "2K", "speculative_config": {"model": "small"}}
    assert parse_flags(flags) == ServerConfig(max_model_len=2048, speculative="small")
    with pytest.raises(StartupError, match="--pipeline-parallel-size is not supported"):
        parse_flags({"pipeline_parallel_size": 2})


def test_no_flag_has_two_rules():
    names = [*flag_specs(), *(name for rule in RULES for name in rule.flags)]
    assert len(names) == len(set(names))
    assert set(SHORT_FORMS.values()) <= FLAG_RULES.keys()


def test_every_flag_in_the_tables_has_its_outcome(caplog):
    for rule in RULES:
        if rule.outcome is Outcome.APPLIED or not rule.flags:
            continue
        words = [option_name(name) for name in rule.switches.split()]
        if rule.unless == ("true",):
            words = [f"--no-{word[2:]}" for word in words]
        words += [f"{option_name(name)}=7" for name in f"{rule.values} {rule.lists}".split()]
        if rule.outcome is Outcome.REFUSED:
            assert error(" ".join(words)).count("is not supported") == len(words)
        else:
            assert parse(" ".join(words)) == ServerConfig()
            assert all(option_name(name) in caplog.messages[-1] for name in rule.flags)


def test_any_line_gives_a_config_or_a_startup_error():
    rng = random.Random(0)
    applied = [name for rule in RULES if rule.outcome is Outcome.APPLIED for name in rule.flags]
    flags = [option_name(name) for name in ["config", *Options().specs, *applied]]
    values = ["", "-", "--", "0", "-1", "1k", "9" * 30, "nan", "a=b", "{", "[]", "null", "\udcff"]
    values += ['{"model":[1],"method":{}}', '{"a":{"count":1}}', "[" * 3000, "None", "pet"]
    accepted = 0
    for _ in range(300):
        words = []
        for flag in rng.sample(flags, rng.randint(1, 2)):
            words.append(flag + rng.choice(["", "", "", "", ".", ".model", ".a+", "="]))
            words += rng.choices(values, k=rng.choice([0, 1, 1, 1, 2]))
        try:
            accepted += isinstance(parse_command_line(words, {}), ServerConfig)
        except StartupError as refusal:
            assert str(refusal)
    assert accepted


FILE = """\
# The settings for our pet.
model: org/pet
port: 9000
max_model_len: 4K
served-model-name: [1.10, no]
api-key: 0123
trust-remote-code: yes
enable-prefix-caching: false
enforce-eager: true
revision:
allowed-origins: ["*"]
override-generation-config: '{"top_k": 5}'
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 2.0, original_max_position_embeddings: 4096}
speculative-config.method: ngram
lora-modules:
  - a=x
  - {name: b, path: y}
"""
FROM_FILE = {
    "model": "org/pet",
    "port": 9000,
    "max_model_len": 4096,
    "served_model_name": ["1.10", "no"],
    "api_key": "0123",
    "trust_remote_code": True,
    "enable_prefix_caching": False,
    "allowed_origins": ["*"],
    "override_generation_config": {"top_k": 5},
    "hf_overrides": {"rope_scaling": YARN},
    "speculative": "ngram",
    "lora_modules": {"a": "x", "b": "y"},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_gives_flags_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "pet.yaml").write_text(f"---\n{FILE}", encoding, newline=newline)
    assert parse(f"--config {path}") == ServerConfig(**FROM_FILE)


def test_the_command_line_comes_before_the_file_and_that_before_a_variable(tmp_path):
    (path := tmp_path / "pet.yaml").write_text(FILE)
    config = parse(f"--port 1 --config={path} dog --no-trust-remote-code", VLLM_API_KEY="k")
    changes = {"model": "dog", "port": 1, "trust_remote_code": False}
    assert config == ServerConfig(**FROM_FILE | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("port: 1\n\tapi-key: hush", "line 2"),
        ("", "it must have lines such as"),
        ("- port", "it must have lines such as"),
        ("port:1", "it must have lines such as"),
        ("prot: 1", "there is no flag --prot; did you mean --port?"),
        ("port: high", "--port cannot be 'high'"),
        ("deterministic: maybe", "give true or false"),
        ("api-key:", "--api-key needs a value"),
        ("ssl-cert-reqs:", "--ssl-cert-reqs needs a value"),
        ("api-key: *hush", "put the value in quotes"),
        ("api-key: !hush!hush", "put the value in quotes"),
        ("{api-key:hush}", "--api-key has a space or a value joined"),
        ("api-key: []", "cannot be that"),
        ("config: other.yaml", "cannot name another --config"),
        ("hf-overrides: !!python/object:os.system {}", "could not determine a constructor"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "pet.yaml").write_text(text)
    found = error(f"--config {tmp_path}/pet.yaml")
    assert message in found and "hush" not in found

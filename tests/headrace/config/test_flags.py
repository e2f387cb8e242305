"""Tests the server's flags: how they are parsed and refused, and how help and docs list them."""

import re
import runpy
from pathlib import Path
from typing import get_args

import pytest
from typer.testing import CliRunner

from headrace import StartupError, launch
from headrace.cli import app
from headrace.config.flag_specs import flag_specs
from headrace.config.flags import parse_flags
from headrace.config.reply_formats import ReasoningParser, ToolCallParser
from headrace.config.server_config import Group, ServerConfig
from headrace.version import VERSION
from tests.support.paths import ROOT


def test_the_docs_list_every_flag():
    page = (ROOT / "docs" / "flags.md").read_text()
    listed = re.findall(r"^\| `--([a-z-]+)", page, re.MULTILINE)
    assert [name.replace("-", "_") for name in listed] == list(ServerConfig.__struct_fields__[1:])


def test_the_generated_pages_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "write_flags_page.py"))
    for name, page in script["render_pages"]().items():
        assert (ROOT / "docs" / name).read_text() == page, "run scripts/write_flags_page.py"


def test_the_version_is_printed():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"headrace {VERSION}\n")


def help_sections():
    """Returns the text under each heading of `headrace serve --help`."""
    text = CliRunner().invoke(app, ["serve", "--help"]).stdout
    _, *parts = re.split(r"^(\S.*):\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_help_lists_each_flag_in_its_group():
    sections = help_sections()
    assert list(sections) == [*Group, "Other"]
    _model, *options = flag_specs().values()
    for group in Group:
        listed = re.findall(r"^  (--[a-z-]+)", sections[group], re.MULTILINE)
        assert listed == [spec.option for spec in options if spec.flag.group is group]


@pytest.mark.parametrize("parsers", [ToolCallParser, ReasoningParser])
def test_help_lists_every_parser(parsers):
    *others, last = get_args(parsers)
    text = " ".join(help_sections()[Group.REPLIES].split())
    assert f"{', '.join(others)} or {last}" in text


@pytest.fixture
def configs(monkeypatch):
    """Collects the configs with which `headrace serve` would have started a server."""
    configs = []
    monkeypatch.setattr("headrace.commands.serve.configure_logging", lambda role: None)
    monkeypatch.setattr(
        "headrace.commands.serve.run_server", lambda config, *_, **__: configs.append(config)
    )
    return configs


@pytest.mark.parametrize(
    ("flags", "own", "vllm", "key"),
    [
        ([], None, "v", "v"),
        ([], "", "v", "v"),
        ([], "h", "v", "h"),
        (["--api-key=f"], "h", "v", "f"),
    ],
)
def test_the_key_is_the_flag_or_our_variable_or_that_of_vllm(configs, flags, own, vllm, key):
    CliRunner().invoke(app, ["serve", *flags], env={"HEADRACE_API_KEY": own, "VLLM_API_KEY": vllm})
    assert configs[0].api_keys == [key]


def test_the_command_line_spellings_reach_the_config(configs):
    arguments = "--lora-modules a=x b=y model -tp 2 -dp 3 --lora-modules=c=z --deterministic"
    arguments += ' --dtype half --step-timeout 5 --default-chat-template-kwargs {"a":1}'
    CliRunner().invoke(app, ["serve", *arguments.split()], env={"HEADRACE_API_KEY": "key"})
    expected = ServerConfig(
        model="model",
        lora_modules={"a": "x", "b": "y", "c": "z"},
        tensor_parallel_size=2,
        data_parallel_size=3,
        deterministic=True,
        dtype="float16",
        step_timeout=5.0,
        default_chat_template_kwargs={"a": 1},
        api_key="key",
    )
    assert configs == [expected]


def test_aliases_and_paths_are_normalized(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = parse_flags({"model": tmp_path, "dtype": "half", "socket": Path("s")})
    assert config == ServerConfig(
        model=str(tmp_path), dtype="float16", socket=f"ipc://{tmp_path}/s"
    )
    assert parse_flags({"dtype": "float"}).dtype == "float32"
    config = parse_flags({"default_chat_template_kwargs": '{"enable_thinking": false}'})
    assert config.default_chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_length": 9}, "no flag max_model_length; did you mean max_model_len"),
        ({"port": 70000}, "--port cannot be 70000: give an integer from 0 to 65535"),
        ({"port": "80"}, "--port cannot be '80'"),
        ({"dtype": "int8"}, "--dtype .* bfloat16"),
        ({"quantization": "gguf"}, "--quantization cannot be 'gguf': give int4, int8, fp8, "),
        ({"api_key": "a secret"}, "--api-key. cannot be that: give printable ASCII"),
        ({"device": "tpu"}, "--device .* cuda:N"),
        ({"tool_call_parser": "morse"}, "--tool-call-parser.* hermes"),
        ({"reasoning_parser": "granite"}, "--reasoning-parser.* qwen3"),
        ({"enable_auto_tool_choice": False}, "--enable-auto-tool-choice"),
        ({"default_chat_template_kwargs": "[1]"}, "kwargs.* a JSON object"),
        ({"default_chat_template_kwargs": "{a"}, "kwargs.* a JSON object"),
        ({"default_chat_template_kwargs": {"a": object()}}, "kwargs.* a JSON object"),
        ({"max_num_seqs": 0}, "--max-num-seqs"),
        ({"max_model_len": True}, "--max-model-len"),
        ({"gpu_memory_utilization": 1.5}, "--gpu-memory-utilization.* above 0 and at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "--gpu-memory-utilization"),
        ({"kv_cache_tokens": 10**30}, "--kv-cache-tokens.* 64 bits"),
        ({"served_model_name": ""}, "--served-model-name.* empty"),
        ({"served_model_name": "\ud800"}, "--served-model-name"),
        ({"socket": "/" + "s" * 149}, "150 bytes, over the limit of 107"),
        ({"socket": "http://127.0.0.1:1"}, "--socket .* give a path"),
        ({"socket": "tcp://127.0.0.1"}, "tcp://HOST:PORT"),
    ],
)
def test_a_bad_flag_is_named(flags, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        launch(tmp_path, **flags)


@pytest.mark.parametrize(
    ("flags", "status"),
    [(["--no-such-flag"], 2), (["--port"], 2), (["--port", "x"], 2), (["--max-num-seqs", "0"], 1)],
)
def test_the_command_refuses_a_bad_flag(configs, flags, status, tmp_path):
    result = CliRunner().invoke(app, ["serve", str(tmp_path), *flags])
    assert result.exit_code == status
    assert flags[0] in result.stderr


@pytest.mark.parametrize("first", [["--lora-modules", "a=x"], ["--lora-modules=a=x"]])
def test_lora_modules_takes_several_values(configs, first):
    second = '{"name": "a", "path": "y"}'
    result = CliRunner().invoke(app, ["serve", "model", *first, second, "--port=0"])
    assert "no name twice" in result.stderr

"""Tests `headrace check`: as a process once, and otherwise with its two parts run in this one."""

import json
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from headrace.cli import app
from headrace.commands import check as command
from headrace.errors import StartupError
from headrace.frontend.check.facts import describe
from headrace.ipc.check_messages import Answer
from headrace.worker.startup.estimate import estimate
from headrace.worker.startup.needs import take_survey
from tests.support.checkpoints import smol_folder
from tests.support.heads import QWEN_27B
from tests.support.mock_hub import MockHub
from tests.support.paths import ROOT
from tests.support.templates import FORMATS, THINK
from tests.support.vision import vision_checkpoint

# It has 15.0 GiB of weights, and 128 KiB of keys and values for each token.
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 131072,
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def facts_in(report):
    return {line[:12].strip(): line[12:] for line in report.splitlines()}


def tokens(facts):
    return int(re.search(r"([\d,]+) tokens", facts["KV cache"])[1].replace(",", ""))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a folder that has only a config.json. Returns the facts, and the error under "!"."""

    def ask(module, question):
        answer = Answer({})
        try:
            (describe if "frontend" in module else estimate)(question, answer.facts)
        except StartupError as error:
            answer.refusal = str(error)
        return answer

    monkeypatch.setattr(command, "ask", ask)
    monkeypatch.setattr(command, "survey", take_survey)
    monkeypatch.setattr(command, "configure_logging", lambda _: None)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def check(flags, folder=tmp_path, status=0):
        done = CliRunner().invoke(app, ["check", str(folder), *flags.split()])
        assert done.exit_code == status, done.output
        return facts_in(done.stdout) | {"!": done.stderr}

    return check


@pytest.mark.slow
def test_a_model_on_the_hub_is_checked_without_its_weights(tmp_path):
    files = {
        "config.json": LLAMA_8B,
        "tokenizer.json": (smol_folder() / "tokenizer.json").read_bytes(),
        "chat_template.jinja": THINK.encode(),
        "model.safetensors": 1,
    }
    with MockHub({"org/big": files}) as hub:
        env = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        report = subprocess.check_output(
            [sys.executable, "-m", "headrace", "check", "org/big", "--gpu-size", "80GB"],
            env=env | hub.variables(tmp_path),
            cwd=ROOT,
            text=True,
        )
    assert hub.fetched["org/big"] == files.keys() - {"model.safetensors"}
    facts = facts_in(report)
    assert facts["Runs"] == "natively, as llama" and facts["Weights"] == "about 15.0 GiB"
    assert facts["Tool calls"] == "the hermes format" and "<think>" in facts["Reasoning"]
    assert 55 < tokens(facts) / 8192 < 0.92 * 80 - 15 and "Missing" not in facts


def test_the_flags_change_the_memory_as_they_would_for_the_server(check):
    plain = check("--gpu-size 24")
    assert "lowered from 131,072" in plain["Context"] and f"{tokens(plain):,}" in plain["Context"]
    assert "tokenizer.json" in plain["Missing"] and "no template" in plain["Chat"]
    halved = check("--gpu-size=24 --kv-cache-dtype fp8")
    assert tokens(halved) == pytest.approx(2 * tokens(plain), abs=32)
    assert check("--gpu-size 24 -q fp8")["Weights"] == "about 8.5 GiB, as fp8"
    split = check("--gpu-size 24 -tp 2")
    assert split["Weights"] == "about 7.5 GiB on each of 2 ranks"
    assert tokens(split) > 2 * (tokens(plain) + 7.5 * 8192)
    assert tokens(check("--gpu-size 24 --kv-cache-memory-bytes 1G")) == 8192 - 16
    assert tokens(check("--device cpu --kv-cache-tokens 4096")) == 4096


@pytest.mark.parametrize(
    ("flags", "status", "reason"),
    [
        ("--gpu-size 16", 1, "more on each GPU; try --tensor-parallel-size"),
        ("--gpu-size 24 --kv-cache-tokens 1M", 1, "--kv-cache-tokens 1048576 is more than"),
        ("--gpu-size 24 -tp 3", 1, "can only be shared between"),
        ("--gpu-size 24 --chat-template {%x", 1, "not valid Jinja"),
        ("--gpu-size 24 --speculative mtp", 1, "this llama has none"),
        ("--gpu-size huge", 2, "give a number of GiB"),
        ("--max-model-le 9", 2, "did you mean --max-model-len"),
    ],
)
def test_what_would_stop_the_server_is_an_error(check, flags, status, reason):
    assert reason in check(flags, status=status)["!"]


def test_a_template_is_read_without_a_tokenizer(check, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": FORMATS["llama"]}))
    facts = check("--device cpu")
    assert (facts["Tool calls"], facts["Reasoning"]) == ("the llama3_json format", "none")


def test_a_tower_takes_memory_unless_it_is_turned_off(check, tmp_path):
    folder = vision_checkpoint(tmp_path / "model", "qwen3_5")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    seeing, blind = (check(f"--gpu-size 4 {it}", folder) for it in ("", "--language-model-only"))
    assert "Gated DeltaNet" in seeing["Layers"] and "state takes" in seeing["KV cache"]
    assert "up to 999" in seeing["Images"] and "none" in blind["Images"] and "Tower" not in blind
    assert tokens(seeing) < tokens(blind)


def test_the_report_says_whether_a_default_head_is_used_and_counts_it(check, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B | {"quantization_config": FP8}))
    used, plain = check("--gpu-size 80"), check("--gpu-size 80 --speculative none")
    assert used["MTP head"].startswith("used") and not {"MTP head", "Unchecked"} & plain.keys()
    assert 0.8 * tokens(plain) < tokens(used) < 16 / 17 * tokens(plain)
    short = check("--gpu-size 40")
    assert "not used, as" in short.pop("MTP head")
    assert short == check("--gpu-size 40 --speculative none")
    assert check("--gpu-size 80 --num-speculative-tokens 3") == used
    for flags in "--gpu-size 40", "--device cpu", "--gpu-size 80 -tp 2":
        assert "needs --speculative" in check(f"{flags} --num-speculative-tokens 3", status=1)["!"]


def test_several_models_are_checked_with_their_shares(check, tmp_path):
    both = f"{tmp_path}/. --gpu-size"
    alone, shared = check("--gpu-size 80"), check(f"{both} 80")
    assert "GiB of cuda:0: 15.0 GiB for weights" in shared["Share"] and "Share" not in alone
    assert tokens(alone) / 4 < tokens(shared) < tokens(alone) / 2
    assert "of cuda:0, which has room for 21.1 GiB" in check(f"{both} 24", status=1)["!"]

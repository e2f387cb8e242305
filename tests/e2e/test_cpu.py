"""The CPU's own number types, and its cache of compiled kernels."""

import os
import subprocess
import sys

import pytest
import torch

from headrace import SamplingParams, StartupError, launch
from tests.support.checkpoints import seeded_checkpoint, smol_folder
from tests.support.clusters import served
from tests.support.oracle import PASSAGE, load_oracle, logprobs_of, real_prompts

PROMPTS = [PASSAGE + prompt for prompt in real_prompts(6)]
PARAMS = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)


def errors(completions, oracle):
    """Of the served logprobs, against the oracle's."""
    every = []
    for done in completions:
        tokens = done.prompt_token_ids + done.token_ids
        truth = logprobs_of(oracle, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
        ours = [each.logprob for each in done.prompt_logprobs[1:] + done.logprobs]
        every.append(torch.tensor(ours) - truth)
    return torch.cat(every)


def test_the_default_is_bfloat16_and_about_as_exact_as_transformers():
    flags = {"device": "cpu", "dtype": "auto", "kv_cache_tokens": 256}
    with served(smol_folder(), **flags) as (client, status):
        completions = client.generate(PROMPTS, PARAMS)
        assert status()["dtype"] == "bfloat16" and status()["preemptions"] > 0
    ours = errors(completions, load_oracle(smol_folder()))
    theirs = ours - errors(completions, load_oracle(smol_folder(), torch.bfloat16))
    print(f"mean logprob error: {ours.abs().mean():.4f}; transformers {theirs.abs().mean():.4f}")
    assert ours.abs().mean() <= 1.5 * theirs.abs().mean()


def test_int8_is_the_model_with_its_weights_rounded():
    flags = {"device": "cpu", "quantization": "int8", "threads": 3, "kv_cache_tokens": 512}
    with served(smol_folder(), **flags) as (client, _):
        completions = client.generate(PROMPTS[:3], PARAMS)
    oracle = load_oracle(smol_folder())
    for weight in (each.data for each in oracle.parameters() if each.ndim == 2):
        steps = (weight.cpu().abs().amax(1, keepdim=True) / 127).to(weight.device)
        weight.copy_((weight / steps).round() * steps)
    assert errors(completions, oracle).abs().max() < 1e-3


def test_float16_runs_on_the_twins_and_refuses_int8(tmp_path):
    folder = seeded_checkpoint(tmp_path)
    with served(folder, device="cpu", dtype="float16") as (client, _):
        completions = client.generate(PROMPTS[:2], PARAMS)
    assert errors(completions, load_oracle(folder)).abs().mean() < 0.01
    with pytest.raises(StartupError, match="--quantization int8 cannot go with --dtype float16"):
        launch(folder, device="cpu", dtype="float16", quantization="int8")


def test_kernels_are_cached_even_with_no_home_and_the_first_start_says_so(tmp_path):
    (tmp_path / "home").touch()  # Nothing can be made under a file, not even by root.
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(tmp_path / "home"), "HEADRACE_TMPDIR": str(tmp_path)}
    code = (
        "import logging; logging.basicConfig(level=logging.INFO); "
        "from headrace.kernels import cpu; cpu.use_threads(1)"
    )
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        ).stderr
        for _ in range(2)
    )
    assert "compiling CPU kernels" in first and str(tmp_path) in first
    assert "compiling" not in second
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"")
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0

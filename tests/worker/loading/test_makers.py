"""Compares Headrace with the formats' own libraries, on checkpoints that those libraries wrote."""

import math
import statistics
from functools import partial
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

from headrace.ipc.payloads import Sampling
from tests.support.checkpoints import short_vocab_checkpoint, smol_folder
from tests.support.engine import Engine, make_runner, run_alone
from tests.support.families import family_checkpoint
from tests.support.makers import by_auto_round, by_compressed_tensors, by_gptqmodel, by_modelopt
from tests.support.oracle import DEVICE, score_tokens

pytestmark = pytest.mark.slow

# GPTQModel dequantizes to float16, and compressed-tensors dequantizes NVFP4 to bfloat16.
FLOAT16_TOLERANCE, BFLOAT16_TOLERANCE = 0.01, 0.03


def made(write, *arguments, **options):
    words = [write.__name__, *arguments, *(f"{name}={each}" for name, each in options.items())]
    return pytest.param(lambda *folders: write(*folders, *arguments, **options), id=" ".join(words))


def largest_difference(oracle, folder):
    """Returns how far Headrace's logprobs of a prompt are from the library's."""
    prompt = list(range(3, 100))
    _, _, scored = run_alone(make_runner(folder), prompt, Sampling(max_tokens=1, prompt_logprobs=0))
    pairs = zip(scored, score_tokens(oracle.to(DEVICE), [prompt]), strict=True)
    difference = max(abs(ours.logprob - expected) for ours, expected in pairs)
    print(f"largest difference {difference:.5f}")
    return difference


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    return short_vocab_checkpoint(tmp_path_factory.mktemp("base"), initializer_range=0.06, **sizes)


@pytest.mark.parametrize(
    "write",
    [
        made(by_compressed_tensors, "W4A16"),
        made(by_compressed_tensors, "W4A16_ASYM", group_size=32),
        made(by_compressed_tensors, "W4A16", actorder="group"),
        made(by_compressed_tensors, "W8A16"),
        made(by_compressed_tensors, "W8A16", symmetric=False),
        made(by_compressed_tensors, "W8A8"),
        made(by_compressed_tensors, "W4A8"),
        made(by_compressed_tensors, "FP8", kv_cache=True),
        made(by_compressed_tensors, "FP8_BLOCK"),
        made(by_compressed_tensors, "NVFP4"),
        made(by_compressed_tensors, "MXFP4A16"),
        made(by_compressed_tensors, "FP8_DYNAMIC", "NVFP4A16"),
        made(by_auto_round, "auto_round"),
        made(by_auto_round, "auto_round", sym=False),
        made(by_auto_round, "auto_round", bits=8),
        made(by_auto_round, "auto_round:gptqmodel", sym=False),
        made(by_auto_round, "auto_round", layer_config={"k_proj": {"bits": 8, "group_size": 32}}),
        made(by_auto_round, "auto_gptq"),
        made(by_auto_round, "auto_gptq", sym=False, group_size=32),
        made(by_auto_round, "auto_awq"),
        made(by_auto_round, "auto_awq", sym=False),
        made(by_gptqmodel, desc_act=True, sym=False),
        made(by_gptqmodel, format="gptq_v2", sym=False, bits=8),
        made(by_modelopt, "NVFP4_DEFAULT_CFG"),
        made(by_modelopt, "W4A16_NVFP4_CFG"),
        made(by_modelopt, "W4A16_NVFP4_CFG", fp8_attention=True),
        made(by_modelopt, "FP8_DEFAULT_CFG"),
        made(by_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    ],
)
def test_logprobs_are_those_of_the_library(write, base, tmp_path, request, monkeypatch):
    monkeypatch.chdir(tmp_path)  # GPTQModel writes its logs in the current folder.
    name, tolerance = request.node.name, 1e-3
    if "by_gptqmodel" in name:
        tolerance = FLOAT16_TOLERANCE
    elif "compressed_tensors" in name and "NVFP4" in name:
        tolerance = BFLOAT16_TOLERANCE
    assert largest_difference(write(base, tmp_path), tmp_path) < tolerance


@pytest.mark.parametrize(
    ("family", "write"),
    [
        ("qwen3_moe", partial(by_auto_round, packing="auto_round", group_size=32)),
        ("qwen3_5_moe", partial(by_auto_round, packing="auto_round", group_size=32, sym=False)),
    ],
)
def test_experts_and_hybrids_as_a_library_names_them(family, write, tmp_path):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    sizes |= {"intermediate_size": 64, "initializer_range": 0.1}
    base, folder = family_checkpoint(tmp_path / "base", family, **sizes), tmp_path / "quantized"
    assert largest_difference(write(base, folder), folder) < 1e-3


def test_a_trained_model_has_the_perplexity_that_the_library_gives_it(tmp_path):
    oracle = by_compressed_tensors(smol_folder(), tmp_path, "W4A16_ASYM", group_size=64).to(DEVICE)
    tokenizer = Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))
    tokens = tokenizer.encode("\n".join(topics.values())).ids
    windows = [tokens[index * (len(tokens) // 8) :][:512] for index in range(8)]
    engine = Engine(tmp_path, dtype="bfloat16", max_num_batched_tokens=512)
    outputs = engine.run(windows, Sampling(max_tokens=0, prompt_logprobs=0))
    values = [each.logprob for (output,) in outputs for each in output.prompt_logprobs]
    ours, expected = (
        math.exp(-statistics.fmean(each)) for each in (values, score_tokens(oracle, windows))
    )
    print(f"perplexity {ours:.3f}, and {expected:.3f} in the library")
    assert ours == pytest.approx(expected, rel=0.005)

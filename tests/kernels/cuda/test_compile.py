"""Every CUDA kernel compiles for each generation of GPU, and fits their shared memory."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.checkpoints import copy_model, seeded_checkpoint
from tests.support.cross_compile import SHARED_BYTES
from tests.support.families import gpt_oss_in_mxfp4
from tests.support.heads import Eagle3
from tests.support.paths import ROOT
from tests.support.vision import TWO_WAY, vision_checkpoint

pytest.importorskip("triton", reason="Triton is only built for Linux")

BF16 = {"dtype": "bfloat16"}
HOPPER_ONLY = {"kernel._hopper_prefill", "work._plan_tiles", "work._merge_splits"}
HOPPER_ONLY |= {"gemm._hopper_gemm", "packed_matvec._packed_matvec", "picture._attend_picture"}
NEED_FP8 = {"fp8._quantize", "fp8_matvec._fp8_matvec"}
NEED_LARGE_SHARED_MEMORY = {"large_batch._large_batch_gemm"}


def launched_kernels(launcher):
    """Returns `module.kernel` for each kernel that the source passes to the function `launcher`."""
    return {
        f"{path.stem}.{name}"
        for path in (ROOT / "kernels/cuda").rglob("*.py")
        for name in re.findall(rf"\b{launcher}\(\s*(_\w+)", path.read_text())
    }


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The checkpoints that `cross_compile` takes, in its order."""
    root = tmp_path_factory.mktemp("checkpoints")
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    in_float32 = [
        seeded_checkpoint(root / "dense", "qwen3", head_dim=128, num_attention_heads=16),
        vision_checkpoint(root / "hybrid", "qwen3_5_moe", **heads),
        vision_checkpoint(root / "gemma", "gemma4", global_head_dim=512, **TWO_WAY),
        gpt_oss_in_mxfp4(root / "gpt_oss", head_dim=64)[0],
    ]
    dense, *others = (copy_model(folder, folder / "bfloat16", config=BF16) for folder in in_float32)
    windowed = seeded_checkpoint(root / "windowed", "mistral", sliding_window=50)
    return dense, windowed, *others, Eagle3(in_float32[0], [0, 1, 2]).save(root / "eagle3")


@pytest.fixture(scope="module")
def compiler(checkpoints):
    """The process of `cross_compile`. Its forks are in its process group, and end with it."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.cross_compile", *checkpoints],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.timeout(1800)  # With an empty Triton cache, each takes minutes even on an idle CPU.
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_kernel_compiles(arch, compiler):
    print(arch, file=compiler.stdin, flush=True)
    variants = json.loads(compiler.stdout.readline())
    assert variants, "compiling failed; see the captured stderr"

    early = launched_kernels("launch_early")
    expected = early | launched_kernels("launch")
    expected -= HOPPER_ONLY if arch != 90 else set()
    expected -= NEED_FP8 if arch < 89 else set()
    expected -= NEED_LARGE_SHARED_MEMORY if SHARED_BYTES[arch] < 200_000 else set()
    assert {variant["name"] for variant in variants} == expected
    for variant in variants:
        assert variant["bytes"] > 0 and variant["shared"] <= SHARED_BYTES[arch], variant
        assert variant["overlaps"] == (arch >= 90 and variant["name"] in early), variant
    if arch == 100:
        # Under --deterministic this kernel runs decodes too, and they must round as prefills do.
        prefills = [each for each in variants if each["name"] == "prefill._prefill"]
        dense = [each for each in prefills if each["of_dense_model"]]
        assert len(dense) >= 3 and all(each["uses_tensor_memory"] for each in dense), dense

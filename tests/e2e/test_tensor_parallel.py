"""Several ranks give the results that one does. They use gloo, so they can share one GPU."""

import os
import signal

import psutil
import pytest
import torch
from safetensors.torch import save
from torch.distributed import FileStore

from headrace import PromptEmbeds, SamplingParams, StartupError, StructuredOutputs, launch
from headrace.config.server_config import ServerConfig
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.worker.ranks import Ranks
from tests.support.adapters import KINDS, make_adapter, perturbed
from tests.support.checkpoints import SHORT_VOCAB, short_vocab_checkpoint, smol_folder
from tests.support.clusters import assert_same, run_in_new_processes, served
from tests.support.engine import Engine
from tests.support.families import short_vocab_family
from tests.support.heads import Eagle3, Mtp
from tests.support.oracle import DEVICE
from tests.support.quantized import quantized_checkpoint

COMMON = {"max_tokens": 16, "logprobs": 2, "seed": 1}
FLAGS = {"kv_cache_tokens": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 32}
LONG = SamplingParams(max_tokens=60, seed=2, ignore_eos=True, logprobs=0, adapter="pet")


def mixed_requests(hidden, vocab):
    torch.manual_seed(0)
    regex = StructuredOutputs(regex="(ab cd ){20}")
    return [
        ("one two " * 20, SamplingParams(temperature=0, prompt_logprobs=1, **COMMON)),
        ("The river", SamplingParams(adapter="pet", frequency_penalty=0.3, **COMMON)),
        ("ab cd ab cd", SamplingParams(adapter="pet", structured_outputs=regex, **COMMON)),
        ([0, vocab - 1], SamplingParams(allowed_token_ids=[3, vocab - 2], **COMMON)),
        (PromptEmbeds(save({"x": torch.randn(35, hidden) / 9})), SamplingParams(**COMMON)),
    ]


def compare(model, folder, hidden, parallel_flags, kill=False, unquantized=None, vocab=SHORT_VOCAB):
    """Compares a cluster of several ranks that drafts with one rank, in process, that does not.

    With `kill`, the last rank is also killed in the middle of a stream.
    """
    base = unquantized or model  # PEFT cannot read a quantized checkpoint.
    adapters = {"pet": make_adapter(base, folder / "pet", strength=0.1, **KINDS["all"])}
    prompts, params = map(list, zip(*mixed_requests(hidden, vocab), strict=True))
    flags = FLAGS | {"lora_modules": adapters}
    one_rank = Engine(model, **flags)
    with served(model, num_speculative_tokens=2, **flags | parallel_flags) as (client, status):
        assert_same(client.generate(prompts, params), one_rank.generate(prompts, params))
        assert status()["accepted_tokens"] > 0
        workers = [each["pid"] for each in status()["processes"] if each["role"] == "worker"]
        assert len(workers) == parallel_flags.get("tensor_parallel_size", 1)
        for worker in map(psutil.Process, workers):
            connections = worker.net_connections("tcp")
            assert all(each.laddr.ip.endswith("127.0.0.1") for each in connections)
        if kill:
            stream = client.stream("Hello", LONG)
            first = next(stream)
            os.kill(workers[-1], signal.SIGKILL)
            tokens = [token for piece in (first, *stream) for token in piece.token_ids]
            assert tokens == one_rank.generate(["Hello"], LONG)[0].token_ids
            assert status()["worker_restarts"] == 1


@pytest.mark.parametrize("ranks", [2, 4])
def test_seeded_checkpoints(ranks, tmp_path):
    """The models have biases, windows, sizes that the ranks do not divide, and few KV heads."""
    shape = {"vocab_size": SHORT_VOCAB + 3, "intermediate_size": 110, "attention_bias": True}
    if ranks == 2:
        model = short_vocab_checkpoint(tmp_path / "model", mlp_bias=True, **shape)
    else:
        windows = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
        model = short_vocab_checkpoint(tmp_path / "model", "qwen3", **shape, **windows)
    draft = perturbed(model, tmp_path / "draft") if ranks == 2 else "ngram"
    flags = {"tensor_parallel_size": ranks, "speculative": draft, "distributed_backend": "gloo"}
    compare(model, tmp_path, 64, flags | {"deterministic": ranks == 4}, kill=ranks == 2)


def test_a_4_bit_model_with_activation_order_drafts_for_itself(tmp_path):
    """The ranks get 64 and 128 of the MLP's channels, and so parts of every scattered group."""
    base = short_vocab_checkpoint(tmp_path / "base", intermediate_size=192, attention_bias=True)
    model, _ = quantized_checkpoint(base, tmp_path, "gptq-desc-act")
    flags = {"tensor_parallel_size": 2, "speculative": model, "distributed_backend": "gloo"}
    compare(model, tmp_path, 64, flags, unquantized=base)


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_draft_heads_on_a_hybrid(kind, tmp_path):
    """The heads borrow the target's tables, of which each rank holds only a half."""
    settings = {"vocab_size": SHORT_VOCAB + 3, "initializer_range": 0.05}
    base = short_vocab_family(tmp_path / "base", "qwen3_5", **settings)
    model = Mtp(base).save(tmp_path / "model")
    head = "mtp" if kind == "mtp" else Eagle3(base, [0, 1, 2]).save(tmp_path / "head")
    flags = {"tensor_parallel_size": 2, "speculative": head, "distributed_backend": "gloo"}
    compare(model, tmp_path, 64, flags, kill=True)


def test_three_ranks_with_smols_heads_and_tied_embeddings(smol_shaped_model, tmp_path):
    flags = {"tensor_parallel_size": 3, "speculative": "ngram", "distributed_backend": "gloo"}
    compare(smol_shaped_model, tmp_path, 576, flags, vocab=49152)


@pytest.mark.skipif(DEVICE != "cuda", reason="NCCL needs a GPU")
def test_nccl_is_captured_in_graphs_with_a_group_of_one(tmp_path):
    flags = {"distributed_backend": "nccl", "speculative": "ngram"}
    compare(smol_folder(), tmp_path, 576, flags, vocab=49152)


def test_bad_set_ups_are_named(monkeypatch):
    with pytest.raises(
        StartupError, match="9 heads and 3 KV heads can only be shared between 1, 3, 9"
    ):
        launch(smol_folder(), tensor_parallel_size=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match=r"with 2 workers: torch \S+ finds 0 GPUs"):
        launch(smol_folder(), device="cuda", data_parallel_size=2)


def test_a_rank_that_never_arrives_is_named(tmp_path, monkeypatch):
    source = (
        "import os, sys, time\n"
        "if 'headrace.worker' in sys.orig_argv:\n"
        "    try: os.mkdir(os.path.dirname(__file__) + '/first')\n"
        "    except FileExistsError: time.sleep(600)\n"
    )
    run_in_new_processes(source, tmp_path, monkeypatch)
    monkeypatch.setenv("HEADRACE_STARTUP_TIMEOUT", "24")
    with pytest.raises(StartupError, match=r"rank \d has not arrived after 6 s"):
        launch(short_vocab_checkpoint(tmp_path / "model"), tensor_parallel_size=2, device="cpu")


def test_a_rank_of_another_version_is_named(tmp_path):
    FileStore(f"{tmp_path}/group0.0", 2).set("rank1", "1 Headrace 0.0.1 on torch 2.0")
    config = ServerConfig(tensor_parallel_size=2)
    process_config = ProcessConfig(config, None, "", [], [], [], "", private_folder=str(tmp_path))
    with pytest.raises(StartupError, match=r"but rank 1 is Headrace 0\.0\.1 on torch 2\.0"):
        Ranks(process_config, torch.device("cpu"))

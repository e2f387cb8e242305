"""scripts/make_mtp_checkpoint.py builds a head with the acceptance that it promises."""

import json
import random
import runpy
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.ipc.payloads import Sampling
from tests.support.checkpoints import SMALL, smol_folder
from tests.support.engine import Engine
from tests.support.families import HYBRID
from tests.support.heads import Mtp
from tests.support.oracle import DEVICE
from tests.support.paths import ROOT

write_checkpoint = runpy.run_path(str(ROOT / "scripts/make_mtp_checkpoint.py"))["write_checkpoint"]
VOCAB = 8192  # With fewer tokens, a pair of them soon recurs, and a greedy text then loops.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 384, "vocab_size": VOCAB, "initializer_range": 0.05}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", **SMALL | HYBRID | sizes)
    folder = tmp_path_factory.mktemp("source")
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="1MB")
    shutil.copy(smol_folder() / "tokenizer.json", folder)
    return folder


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    write_checkpoint(source, folder := tmp_path_factory.mktemp("built") / "model", 0.75)
    return folder


def test_each_of_three_greedy_drafts_is_right_about_three_times_in_four(built):
    engine, rng = Engine(built, speculative="mtp", num_speculative_tokens=3), random.Random(0)
    commit, accepted = engine.scheduler.commit, []

    def watch(result):
        accepted.extend(len(each.tokens) for each in result.verified.values() if each.drafted == 3)
        commit(result)

    engine.scheduler.commit = watch
    prompts = [rng.choices(range(VOCAB), k=8) for _ in range(8)]
    replies = engine.run(prompts, Sampling(max_tokens=250, temperature=0))
    for depth in range(3):
        right = [count > depth for count in accepted if count >= depth]
        assert sum(right) / len(right) == pytest.approx(0.75, abs=0.08)
    for reply in replies:
        tokens = [token for output in reply for token in output.token_ids]
        assert len(set(pairwise(tokens))) > 0.9 * len(tokens), "the text loops"


@torch.inference_mode()
def test_a_hidden_state_from_the_wrong_position_ruins_the_drafts(built):
    head, tensors = Mtp(built), load_file(built / "mtp.safetensors")
    head.load_state_dict({name: tensors[f"mtp.{name}"] for name in head.state_dict()})
    ids = torch.randint(VOCAB, (1, 301), device=DEVICE)
    states = head.first_states(ids)
    positions = torch.arange(300, device=DEVICE)[None]
    mask = torch.full((1, 1, 300, 300), -torch.inf, device=DEVICE).triu(1)

    def acceptance(shift):
        hidden, _ = head.step(ids[:, 1:], states.roll(shift, 1)[:, :-1], positions, mask)
        return (head.score(hidden).argmax(2) == head.score(states[:, 1:]).argmax(2)).float().mean()

    assert acceptance(0) > 0.65 and acceptance(1) < 0.15 and acceptance(-1) < 0.15


def test_the_models_tensors_keep_their_size_and_unchanged_files_are_linked(source, built):
    def layout(path):
        return {name: (each.shape, each.dtype) for name, each in load_file(path).items()}

    shards = list(source.glob("*.safetensors"))
    assert all(layout(path) == layout(built / path.name) for path in shards)
    assert {(built / path.name).is_symlink() for path in shards} == {False, True}


def test_a_tied_model_is_refused(source, tmp_path):
    config = json.loads((source / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match="not tied"):
        write_checkpoint(tmp_path, tmp_path / "out", 0.75)

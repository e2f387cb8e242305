"""Checkpoints for tests: trained ones from the hub, and small random ones of any architecture.

Prefer a random checkpoint wherever the text need not make sense. On a CPU, SmolLM2 takes about
twenty times as long for each step. torch and transformers are imported only when one is built.
"""

import functools
import json
import os
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VOCAB = 49152
SHORT_VOCAB = 4096
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMOL_SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "initializer_range": 0.05,
}
"""Settings that give a seeded checkpoint's layers the sizes of SmolLM2's."""


@functools.cache
def smol_folder():
    """Returns SmolLM2-135M-Instruct's folder. With no network, HEADRACE_TEST_MODEL names a copy."""
    if copy := os.environ.get("HEADRACE_TEST_MODEL"):
        return Path(copy)
    # Naming the files needs no listing of the repository, which a mirror of the hub may lack.
    for stem in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        hf_hub_download(SMOL, f"{stem}.json")
    return Path(hf_hub_download(SMOL, "model.safetensors")).parent


def smolvlm_folder():
    files = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files))


def gpt2_folder():
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=files))


def copy_model(source, folder, **edits):
    """Links a model's files into `folder`. `config={...}` and the like update those JSON files."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and not (path.suffix == ".json" and path.stem in edits):
            (folder / path.name).symlink_to(path.resolve())
    for stem, changes in edits.items():
        original = source / f"{stem}.json"
        content = json.loads(original.read_text()) if original.exists() else {}
        (folder / original.name).write_text(json.dumps(content | changes))
    return folder


def seeded_checkpoint(folder, model_type="llama", **settings):
    """Has transformers save a small random model in `folder`, with SmolLM2's tokenizer.

    The settings are fields of the model's config, and override those in `SMALL`. A setting whose
    value is `...` is left out.
    """
    return save_seeded(_random_model(model_type, settings), folder)


def short_vocab_checkpoint(folder, model_type="llama", **settings):
    """Saves a seeded checkpoint that has only the first `SHORT_VOCAB` tokens of SmolLM2's.

    A small model spends most of each step on its logits, so this one is several times as fast. Its
    tokenizer still encodes any text, and loads more quickly too.
    """
    settings = {"vocab_size": SHORT_VOCAB} | settings
    return shorten_tokenizer(seeded_checkpoint(folder, model_type, **settings))


def shorten_tokenizer(folder):
    """Cuts the tokenizer in `folder` down to its first `SHORT_VOCAB` tokens."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = vocab = {token: id for token, id in bpe["vocab"].items() if id < SHORT_VOCAB}
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in vocab]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def repetitive_checkpoint(folder):
    """Saves a seeded checkpoint that mostly writes the same few words, in an order of its own.

    Penalties, bad words, stop strings and n-gram drafts would seldom come into play if every token
    of the vocabulary were as likely as the next.
    """
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))
    favorites = tokenizer.encode(" the pond to a mill of water.").ids
    model = _random_model("llama", {})
    model.lm_head.weight.data[favorites] *= 8
    return save_seeded(model, folder)


def _random_model(model_type, settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    fields = SMALL | {"vocab_size": SMOL_VOCAB} | settings
    config = AutoConfig.for_model(
        model_type, **{name: value for name, value in fields.items() if value is not ...}
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def save_seeded(model, folder):
    """Saves a newly initialized model, after randomizing the weights that start as constants."""
    import torch

    learned = ("layer_scalar", "e_score_correction_bias")
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith(learned)]
    for parameter in [*model.parameters(), *scalars]:
        if parameter.ndim == 1:  # Norms start at one and biases at zero, which would hide mix-ups.
            parameter.data += 0.2 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # At its initial decay rate, a DeltaNet layer forgets at once.
            parameter.data -= 4
        if name.endswith("proj_bias"):  # Such biases take gpt-oss's experts to their clamp.
            parameter.data += 4 * torch.randn_like(parameter)
        if name.endswith("sinks"):  # A sink near zero would vanish beside a long context.
            parameter.data += 3 + torch.randn_like(parameter)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((smol_folder() / name).read_bytes())
    return folder

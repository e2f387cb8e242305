"""Checkpoints for tests: a trained one, and small seeded ones of any architecture."""

import functools
import json
import os
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


@functools.cache
def smol_folder():
    """SmolLM2-135M-Instruct. HEADRACE_TEST_MODEL names a copy on machines with no network."""
    given = os.environ.get("HEADRACE_TEST_MODEL")
    return Path(given or snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))


def gpt2_folder():
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=files))


def copy_model(source, folder, **edits):
    """Link a model's files into `folder`; `config={...}` and the like update those JSON files."""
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
    """A small random model, saved by transformers, with SmolLM2's tokenizer.

    A setting of `...` is left out.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    given = SMALL | {"vocab_size": 49152} | settings
    config = AutoConfig.for_model(
        model_type, **{name: value for name, value in given.items() if value is not ...}
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return save_seeded(model, folder)


def save_seeded(model, folder):
    import torch

    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for parameter in [*model.parameters(), *scalars]:
        if parameter.ndim == 1:  # Norms start at one and biases at zero, which would hide mix-ups.
            parameter.data += 0.2 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # As they start, these would make a layer forget at once.
            parameter.data -= 4
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((smol_folder() / name).read_bytes())
    return folder

"""Gives a seeded Qwen3.5 checkpoint an MTP head that is right as often as a trained one.

python scripts/make_mtp_checkpoint.py SEEDED_FOLDER OUT_FOLDER

The result is for measuring speed and for comparing engines, and its text means nothing. The input
is a dense model as transformers initializes it, in bfloat16 or block FP8. Every tensor keeps its
shape and type, so a step reads as many bytes as before, and unchanged files are linked.

No head can predict a random model, so the model is changed too. Its residual stream becomes

    [the token's code | the previous token's code | zeros] + what the random layers add

A code is a row of random signs, and it is all that the new embedding holds. The first layer's Gated
DeltaNet copies in the previous token's. The head's `fc` builds the same two codes, one from the
embedding and one from the hidden state, so a state from the wrong position ruins its drafts. What
the head cannot know is what the layers add, so the size of the codes sets the acceptance.
"""

import argparse
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import silu

Tensors = dict[str, Tensor]
Settings = dict[str, Any]

CONFIG, INDEX, HEAD_FILE = "config.json", "model.safetensors.index.json", "mtp.safetensors"
EMBEDDING = "embed_tokens.weight"
SATURATED = 8.0  # SiLU returns this almost unchanged, and almost zero for its negative.


def code_width(model: Settings) -> int:
    """Returns the channels in a code.

    A first draft inherits what the layers added to those channels, and later drafts do not. Codes
    are narrow so that all drafts are about equally good.
    """
    values: int = model["linear_num_value_heads"] * model["linear_value_head_dim"]
    return min(int(model["hidden_size"]) // 8, values // 2)


def tolerable_noise(vocab_size: int, acceptance: float) -> float:
    """Returns the noise under which the largest of standard normal logits stays so that often."""
    # Sums of exponential gaps are sorted uniform samples, so only the top 64 logits are drawn.
    top = -torch.special.ndtri(torch.empty(8192, 64).exponential_().cumsum(1) / vocab_size)
    noise, low, high = torch.randn_like(top), 0.0, 1.0
    for _ in range(12):
        middle = (low + high) / 2
        kept = ((top + middle * noise).argmax(1) == 0).float().mean()
        low, high = (middle, high) if kept > acceptance else (low, middle)
    return middle


def code_size(model: Settings, acceptance: float) -> float:
    """Returns the absolute value of a code's channels that gives this greedy acceptance."""
    hidden, std = model["hidden_size"], model["initializer_range"]
    # The MLPs add nearly all of the noise, each on its own. The head has a copy of one of them.
    gate, up = std * math.sqrt(hidden) * torch.randn(2, 1_000_000)
    variance = model["intermediate_size"] * std**2 * float((silu(gate) * up).square().mean())
    noise = math.sqrt((model["num_hidden_layers"] - 1) * hidden * variance)
    signal = noise / tolerable_noise(model["vocab_size"], acceptance)
    return signal / math.sqrt(2 * code_width(model))


def new_embedding(old: Tensor, width: int, size: float) -> Tensor:
    """Returns each token's code. Channel 0 is the same for all, and stands in for a bias."""
    embedding = torch.zeros_like(old)
    embedding[:, :width] = torch.tensor(size, dtype=old.dtype).copysign(old[:, :width])
    embedding[:, 0] = size
    return embedding


def copying_layer(old: Tensors, model: Settings, size: float) -> Tensors:
    """Rewrites a Gated DeltaNet's tensors, so that it writes out the previous token's code.

    The convolution delays its input by one token. Queries, keys and gates are constant and the
    state decays at once, so each head returns its values. Only positive values pass SiLU, so each
    sign takes two of them, of which one is zero.
    """
    width = code_width(model)
    qkv, gate, out = (
        torch.zeros(old[f"{name}.weight"].shape)
        for name in ("in_proj_qkv", "in_proj_z", "out_proj")
    )
    values = torch.arange(len(gate))
    channels, signs = values // 2 % width, 1.0 - values % 2 * 2
    first_value, used = len(qkv) - len(values), values[: 2 * width]
    qkv[:first_value, 0] = gate[:, 0] = 1
    qkv[first_value + values, channels] = signs
    out[width + channels[used], used] = signs[used]
    delay = torch.zeros_like(old["conv1d.weight"])
    delay[..., -2] = 1
    new = {
        "conv1d.weight": delay,
        "A_log": torch.zeros_like(old["A_log"]),
        "dt_bias": torch.full_like(old["dt_bias"], 16),
    }
    # The layer's norm scales a code up by the root of hidden_size / width, and a head's own norm
    # makes its nonzero values the root of two.
    into = SATURATED / math.sqrt(model["hidden_size"] / width)
    for name, matrix, scale in [
        ("in_proj_qkv.weight", qkv, into),
        ("in_proj_z.weight", gate, into),
        ("out_proj.weight", out, size / SATURATED / math.sqrt(2)),
    ]:
        if (scales := f"{name}_scale_inv") in old:
            new[scales], scale = torch.full_like(old[scales], scale), 1
        new[name] = (matrix * scale).to(old[name].dtype)
    return new


def new_head(old: Tensors, model: Settings, size: float) -> Tensors:
    """Returns the head's tensors. Its layer and its last norm are copies of the model's."""
    hidden, width, norm = model["hidden_size"], code_width(model), old["norm.weight"]
    fc, code = torch.zeros(hidden, 2 * hidden, dtype=norm.dtype), torch.arange(width)
    # Both inputs are normed. The embedding holds one code, and the hidden state two.
    fc[code, code] = size * math.sqrt(width / hidden)
    fc[width + code, hidden + code] = size * math.sqrt(2 * width / hidden)
    layer = under(f"layers.{model['layer_types'].index('full_attention')}.", old)
    return {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()} | {
        "mtp.fc.weight": fc,
        "mtp.norm.weight": norm,
        # Qwen3.5's norms multiply by one plus their weight.
        "mtp.pre_fc_norm_embedding.weight": torch.zeros_like(norm),
        "mtp.pre_fc_norm_hidden.weight": torch.zeros_like(norm),
    }


def under(prefix: str, tensors: Tensors) -> Tensors:
    """Returns the tensors whose names start with `prefix`, without it."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def check(config: Settings) -> None:
    """Exits if the construction would not work on this model."""
    quantization = config.get("quantization_config")
    for holds, need in [
        (config["model_type"] == "qwen3_5_text", "the model_type qwen3_5_text"),
        (not config.get("tie_word_embeddings"), "an LM head that is not tied to the embedding"),
        ("full_attention" in config.get("layer_types", [])[1:], "a layer with full attention"),
        (not quantization or "weight_block_size" in quantization, "bfloat16 or block FP8 weights"),
    ]:
        if not holds:
            raise SystemExit(f"the checkpoint must have {need}")


def write_checkpoint(source: Path, out: Path, acceptance: float) -> None:
    config = json.loads((source / CONFIG).read_text())
    check(config)
    torch.manual_seed(0)
    shards = {path.name: load_file(path) for path in sorted(source.glob("*.safetensors"))}
    old = under("model.", {name: each for shard in shards.values() for name, each in shard.items()})
    size, delta = code_size(config, acceptance), "layers.0.linear_attn."
    new = {f"model.{EMBEDDING}": new_embedding(old[EMBEDDING], code_width(config), size)}
    for name, tensor in copying_layer(under(delta, old), config, size).items():
        new[f"model.{delta}{name}"] = tensor
    changed = {
        file: {name: new.get(name, tensor) for name, tensor in shard.items()}
        for file, shard in shards.items()
        if new.keys() & shard.keys()
    }
    changed[HEAD_FILE] = new_head(old, config, size)

    out.mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: save_file(changed[file], out / file, {"format": "pt"}), changed))
    files = {name: file for file, shard in (shards | changed).items() for name in shard}
    (out / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if quantization := config.get("quantization_config"):
        quantization.setdefault("modules_to_not_convert", []).append("mtp.fc")
    (out / CONFIG).write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}, indent=2))
    for path in source.iterdir():
        if not (out / path.name).exists():
            (out / path.name).symlink_to(path.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--acceptance",
        type=float,
        default=0.75,
        help="how often a greedy draft is right, if those before it were (default: 0.75)",
    )
    args = parser.parse_args()
    if not 0.5 <= args.acceptance <= 0.95:
        parser.error("--acceptance must be between 0.5 and 0.95")
    if not (args.source / CONFIG).is_file():
        parser.error(f"{args.source} has no {CONFIG}")
    if args.out.exists():
        parser.error(f"{args.out} already exists")
    write_checkpoint(args.source, args.out, args.acceptance)


if __name__ == "__main__":
    main()

"""What the processes need to know of a model, read from its folder without importing torch.

A setting that would change the model's answers is either represented here or refused by name.
"""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from headrace.errors import StartupError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")

# What transformers assumes where config.json is silent and the families differ.
_FAMILY_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}


class Rope(Struct, frozen=True, kw_only=True):
    """Rotary embedding settings, under the names that config.json gives them."""

    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class ModelConfig(Struct, frozen=True, kw_only=True):
    folder: str
    model_type: str
    dtype: str | None
    context_length: int
    vocab_size: int
    """Rows of the embedding table, padding included."""
    token_count: int
    """The ids below this are the ones that both the tokenizer and the model know."""
    eos_token_ids: list[int]
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    windows: list[int | None]
    """For each layer, how many positions a token attends to, itself included; None for all."""
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """One of a model's JSON files. An optional file that is absent reads as empty."""
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=dict)
    except FileNotFoundError:
        if required:
            raise StartupError(f"{path.parent} has no {path.name}") from None
        return {}
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def check_architecture(raw: dict[str, Any]) -> None:
    """Refuse a config.json that Headrace cannot run. This needs no other file of the model."""
    family = raw.get("model_type")
    named = raw.get("architectures") or [ARCHITECTURES.get(str(family))]
    if not isinstance(family, str) or ARCHITECTURES.get(family, "") not in named:
        raise StartupError(
            f"the architecture {named[0] or family} (model_type {family!r}) is not supported; "
            f"Headrace runs {', '.join(ARCHITECTURES.values())}"
        )
    if raw.get("quantization_config"):
        raise StartupError("quantized checkpoints (quantization_config) are not supported")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise StartupError(f"hidden_act {raw['hidden_act']!r} is not supported; only silu is")
    if raw.get("dual_chunk_attention_config") or raw.get("is_causal") is False:
        raise StartupError("dual_chunk_attention_config and is_causal=false are not supported")


def read_model_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    check_architecture(raw)
    try:
        config = msgspec.convert(_fields(folder, raw), ModelConfig)
    except KeyError as error:
        raise StartupError(f"{folder / 'config.json'} lacks {error}") from None
    except (TypeError, ValueError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {error}") from None
    if config.kv_heads < 1 or config.heads % config.kv_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    return config


def _fields(folder: Path, raw: dict[str, Any]) -> dict[str, Any]:
    family = raw["model_type"]
    raw = _FAMILY_DEFAULTS[family] | raw
    heads, rope = raw["num_attention_heads"], _rope(raw)
    context = raw["max_position_embeddings"]
    if rope.rope_type == "yarn":
        context = max(context, int(rope.original_max_position_embeddings * rope.factor))
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    return {
        "folder": str(folder),
        "model_type": family,
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
        "context_length": context,
        "vocab_size": raw["vocab_size"],
        **_vocabulary(folder, raw),
        "hidden_size": raw["hidden_size"],
        "intermediate_size": raw["intermediate_size"],
        "heads": heads,
        "kv_heads": raw.get("num_key_value_heads") or heads,
        "head_dim": raw.get("head_dim") or raw["hidden_size"] // heads,
        "norm_eps": raw.get("rms_norm_eps", 1e-6),
        "rope": rope,
        "windows": _windows(raw),
        "tied_embeddings": bool(raw.get("tie_word_embeddings")),
        "qkv_bias": attention_bias or family == "qwen2",
        "output_bias": attention_bias,
        "mlp_bias": family == "llama" and bool(raw.get("mlp_bias")),
        "qk_norm": family == "qwen3",
    }


def _rope(raw: dict[str, Any]) -> Rope:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    given = {name: value for name, value in dict(given).items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ROPE_TYPES:
        raise StartupError(f"rope_type {kind!r} is not supported; these are: {ROPE_TYPES}")
    if given.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise StartupError("partial_rotary_factor is not supported")
    if kind != "default" and "factor" not in given:
        raise StartupError(f"rope_type {kind!r} needs a factor")
    defaults = {
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": raw["max_position_embeddings"],
    }
    if original := raw.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = original
    return msgspec.convert(defaults | given | {"rope_type": kind}, Rope)


def _windows(raw: dict[str, Any]) -> list[int | None]:
    layers, window = raw["num_hidden_layers"], raw.get("sliding_window", 4096)
    kinds = raw.get("layer_types")
    if raw["model_type"] == "llama":
        return [None] * layers
    if raw["model_type"] != "mistral" and not raw.get("use_sliding_window"):
        window = None
    if not kinds:
        first = 0 if raw["model_type"] == "mistral" else raw.get("max_window_layers", 28)
        return [window if layer >= first else None for layer in range(layers)]
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise StartupError(
            "layer_types must say full_attention or sliding_attention for each layer"
        )
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _vocabulary(folder: Path, raw: dict[str, Any]) -> dict[str, Any]:
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", required=False)
    generation = read_json(folder / "generation_config.json", required=False)
    try:
        ids = tokenizer["model"]["vocab"]
        if isinstance(ids, list):  # Unigram lists its pieces in id order.
            ids = {piece: token for token, (piece, _) in enumerate(ids)}
        ids |= {added["content"]: added["id"] for added in tokenizer.get("added_tokens", [])}
        added_later = settings.get("added_tokens_decoder", {})
        ids |= {added["content"]: int(token) for token, added in added_later.items()}
        known = max(ids.values()) + 1
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{folder / 'tokenizer.json'} has no vocabulary: {error!r}") from None
    count = min(known, raw["vocab_size"])

    named = settings.get("eos_token")
    ends = [ids.get(named["content"] if isinstance(named, dict) else named)]
    listed = generation.get("eos_token_id", raw.get("eos_token_id"))
    ends += listed if isinstance(listed, list) else [listed]
    usable = (token for token in ends if token is not None and 0 <= token < count)
    return {"token_count": count, "eos_token_ids": list(dict.fromkeys(usable))}

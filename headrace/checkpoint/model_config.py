"""Defines `ModelConfig`, all that the processes know of a model, and reads it from a folder.

The launcher reads it once, without torch, and sends it to its children. A setting that would change
the model's output is either represented here or refused with an error that names it.
"""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.checkpoint.fallback_config import describe_fallback
from headrace.checkpoint.families.describe import check_settings, describe, is_native
from headrace.checkpoint.families.layout import Layout
from headrace.checkpoint.overrides import apply_overrides
from headrace.checkpoint.pooling.config import EncoderConfig, PoolingConfig
from headrace.checkpoint.pooling.describe import describe_pooling_model, pools
from headrace.checkpoint.pooling.encoders import is_encoder
from headrace.checkpoint.pooling.flags import PoolingFlags
from headrace.checkpoint.quantization_config import (
    QUANTIZATION_FILES,
    QuantizationConfig,
    from_separate_file,
)
from headrace.checkpoint.reading.json_files import explain_bad_settings, read_optional
from headrace.checkpoint.reading.json_files import read_json as read_json
from headrace.checkpoint.reading.vocabulary import find_token, read_vocabulary
from headrace.checkpoint.vision_config import VisionConfig, describe_vision
from headrace.config.limits import MAX_DRAFTS
from headrace.errors import StartupError

_NO_FLAGS = PoolingFlags()


class Rope(Struct, frozen=True, kw_only=True):
    """The settings of rotary position embeddings, under the names that config.json gives them."""

    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    """LongRoPE divides the pairs' frequencies by these; see `families/long_rope.py`."""
    long_factor: tuple[float, ...] = ()


class LatentConfig(Struct, frozen=True, kw_only=True):
    """Describes multi-head latent attention (MLA), under the names that config.json gives it."""

    kv_lora_rank: int
    """This is the size of the latent vector, from which every head's keys and values are made."""
    q_lora_rank: int | None
    """If this is set, the queries are made from a vector of this size."""
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool
    """Whether a rotary pair is two adjacent dimensions."""
    scale: float
    """The scores are multiplied by this."""


class Attention(Struct, frozen=True):
    """The shape of a layer's attention. Layers whose `Attention` is equal form a cache group."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    """A token attends to this many positions, itself included. None means all positions."""
    rope: Rope | None = None
    causal: bool = True
    """This is false only in a DFlash head, where the tokens of a block may all see each other."""
    latent: LatentConfig | None = None
    """With this, there is one KV head. Its key is the latent vector and then the rotary key."""
    score_cap: float | None = None
    """If this is set, each scaled score becomes `score_cap * tanh(score / score_cap)`."""

    @property
    def cached_tensors(self) -> int:
        """A layer caches keys and values, or only keys if the values are a part of them."""
        return 1 if self.latent else 2

    @property
    def rope_dim(self) -> int:
        """The width of the table of cosines and sines."""
        return self.latent.qk_rope_head_dim if self.latent else self.head_dim


class LayerConfig(Struct, frozen=True):
    """Describes one decoder layer: a mixer, such as attention, and then an MLP or experts."""

    attention: Attention | None
    """This is None if the layer reads no KV cache."""
    intermediate_size: int = 0
    """This is the size of the MLP that every token goes through, or zero if there is none."""
    sparse: bool = False
    """Whether the layer has a mixture of experts, in place of that MLP or beside it."""
    keys_as_values: bool = False
    """Whether the key projection also gives the values, so that there is no `v_proj`."""
    kv_from: int | None = None
    """If this is set, the layer has no keys and values, and reads those of this earlier layer."""
    mixer: str | None = "attention"
    """This names a row of `MIXERS` in `worker/models/llama.py`, or is None if there is no mixer."""

    @property
    def recurrent(self) -> bool:
        """Whether the layer keeps a recurrent state, as `ModelConfig.delta` describes it."""
        return self.mixer in ("delta_net", "mamba")


class ExpertsConfig(Struct, frozen=True):
    """Describes the mixture of experts in each sparse layer."""

    count: int
    top_k: int
    """Each token is routed to this many experts."""
    size: int
    """This is the intermediate size of one expert's MLP."""
    normalized: bool
    """Whether a token's `top_k` routing weights are rescaled to add up to one."""
    clamped_swiglu: tuple[float, float] | None = None
    """In gpt-oss, these are the limit on the gate's inputs and the factor inside its sigmoid."""
    biased: bool = False
    """Whether the router and the experts' projections have biases."""
    sigmoid: bool = False
    """Whether routing weights are sigmoids instead of a softmax. A bias then sways the choice."""
    groups: tuple[int, int] | None = None
    """The experts form this many groups, and a token chooses within its best so many of them."""
    scale: float = 1.0
    """This multiplies every routing weight."""
    latent_size: int | None = None
    """If this is set, the routed experts work on a projection of the hidden state to this size."""


class DeltaNetConfig(Struct, frozen=True):
    """Describes the Gated DeltaNet (linear attention) or Mamba-2 layers of a hybrid model.

    In Mamba-2 the first four fields are the groups, the heads, the state size and the head size.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    """The causal convolution before the recurrence spans this many tokens."""

    @property
    def channels(self) -> int:
        """The number of channels in the convolution, which covers the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class HeadConfig(Struct, frozen=True, kw_only=True):
    """Describes what a draft head has beyond its layers, and what it reads from its target."""

    kind: str
    """This names the head's row in `HEADS`, in `worker/drafting/heads/table.py`."""
    taps: tuple[int, ...] = ()
    """The head reads the residual streams that enter these layers of the target, side by side.

    The number of layers stands for the stream after the last one. Without taps, the head reads the
    target's final hidden states, after their norm.
    """
    tensor_prefix: str = ""
    """Inside its target's checkpoint, the head's tensors are those whose names start with this."""
    draft_vocab_size: int | None = None
    """If the head has an LM head of its own, that scores this many tokens."""
    max_drafts: int = MAX_DRAFTS
    sharded: bool = False
    """Whether tensor-parallel ranks split the head among them. If not, rank 0 runs all of it."""
    mask_token_id: int = 0
    """In DFlash, this token stands in for each of a block's drafts."""
    sample_from_anchor: bool = False
    """Whether each token of a DFlash block predicts the next one, instead of itself."""
    # These are EAGLE-3's switches, under the names that its config.json gives them.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Describes a model in terms that do not depend on its family."""

    folder: str
    tokenizer_folder: str
    """This holds tokenizer.json and the chat template. Usually it is `folder`."""
    model_type: str
    native: bool = True
    """This is false for the transformers fallback, whose layers are known only to the worker."""
    dtype: str | None
    """This is the dtype that config.json names, if any. The server may run in another."""
    context_length: int
    vocab_size: int
    """The embedding table has this many entries, padding included."""
    token_count: int
    """The ids below this are the ones that both the tokenizer and the model know."""
    eos_token_ids: list[int]
    hidden_size: int
    layers: list[LayerConfig] = []
    experts: ExpertsConfig | None = None
    delta: DeltaNetConfig | None = None
    layout: Layout = Layout()
    activation: Literal["silu", "gelu", "relu2"] = "silu"
    """This is the activation function of the MLPs and the experts."""
    output_norms: bool = False
    """Whether each sublayer's output goes through a norm before it joins the residual stream."""
    norm_eps: float = 1e-6
    zero_centered_norms: bool = False
    """Whether the checkpoint stores each norm's weight minus one."""
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    """Token embeddings are multiplied by this before the first layer."""
    input_scale: float = 1.0
    """This multiplies the first layer's whole input, prompt embeddings included."""
    residual_scale: float = 1.0
    """This multiplies each sublayer's output."""
    logit_scale: float = 1.0
    per_layer_size: int = 0
    """Each layer looks up a token embedding of its own with this size, unless it is zero."""
    layer_scalars: bool = False
    """Whether each layer multiplies its result by a learned number."""
    logit_cap: float | None = None
    """If this is set, the logits become `logit_cap * tanh(logits / logit_cap)`."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    """Whether each head's queries and keys go through an RMS norm."""
    joint_qk_norm: bool = False
    """Whether the queries, and the keys, go through one RMS norm over all of their heads."""
    v_norm: bool = False
    """Whether each head's values go through an RMS norm, which has no weight."""
    attention_scale: float | None = None
    """This replaces `head_dim ** -0.5`."""
    query_growth: tuple[float, int] | None = None
    """These are `growth` and `period` of the `QueryScale` in `kernels/state.py`."""
    gated_attention: bool = False
    """Whether `q_proj` also gives a gate, whose sigmoid multiplies the attention's output."""
    attention_sinks: bool = False
    """Whether each head has a learned score that joins its softmax, with no value."""
    quantization: QuantizationConfig | None = None
    """This is None unless the checkpoint itself is quantized."""
    head: HeadConfig | None = None
    """This is set if the model is a draft head, which runs on another model's hidden states."""
    vision: VisionConfig | None = None
    """This is None unless the model is served with its vision tower."""
    pooling: PoolingConfig | None = None
    """This is set if the model gives embeddings or scores. It then generates nothing."""
    also_pools: PoolingConfig | None = None
    """This is set instead if the model gives them beside generating text."""
    encoder: EncoderConfig | None = None
    """This is set for a pooling model that is not a decoder. It then has no `layers`."""

    @property
    def has_mamba(self) -> bool:
        """Whether `delta` describes Mamba-2 layers."""
        return any(layer.mixer == "mamba" for layer in self.layers)

    @property
    def groups(self) -> list[Attention]:
        """The model's cache groups: its distinct kinds of attention, in order of first use."""
        return list(dict.fromkeys(layer.attention for layer in self.layers if layer.attention))


def check_architecture(
    folder: Path, overrides: dict[str, Any] | None = None, flags: PoolingFlags = _NO_FLAGS
) -> None:
    """Refuses a config.json that Headrace cannot run, before any other file is downloaded."""
    config_json = read_settings(folder, overrides)
    read = partial(read_optional, folder)
    if pools(config_json, read, flags):
        with explain_bad_settings(f"the configuration in {folder}"):
            describe_pooling_model(config_json, read, flags)
    elif is_native(config_json):
        check_settings(config_json)
    else:
        describe_fallback(folder, config_json)


def read_model_config(
    folder: Path,
    tokenizer_folder: Path | None = None,
    overrides: dict[str, Any] | None = None,
    processor_kwargs: dict[str, Any] | None = None,
    flags: PoolingFlags = _NO_FLAGS,
) -> ModelConfig:
    """Reads a model's configuration and tokenizer files. Raises StartupError if they are unfit.

    `processor_kwargs` overrides the image processor's settings. None leaves out the vision tower.
    """
    config_json = read_settings(folder, overrides)
    tokenizer_folder = tokenizer_folder or folder
    source = f"{folder / 'config.json'}{' with --hf-overrides' if overrides else ''}"
    source += " with --mm-processor-kwargs" if processor_kwargs else ""
    read = partial(read_optional, folder)
    with explain_bad_settings(source):
        if pools(config_json, read, flags):
            with explain_bad_settings(f"the configuration in {folder}"):
                token_id = partial(find_token, tokenizer_folder)
                fields = describe_pooling_model(config_json, read, flags, token_id)
        elif is_native(config_json):
            fields = describe(config_json)
            if processor_kwargs is not None:
                processor = _read_image_processor(folder)
                fields["vision"] = describe_vision(config_json, processor, processor_kwargs)
        else:
            fields = describe_fallback(folder, config_json)
        fields |= {"folder": str(folder), "tokenizer_folder": str(tokenizer_folder)}
        fields["dtype"] = config_json.get("dtype") or config_json.get("torch_dtype")
        settings = (config_json.get("text_config") or {}) | config_json
        generation = read_json(folder / "generation_config.json", required=False)
        listed_eos = generation.get("eos_token_id", settings.get("eos_token_id"))
        fields |= read_vocabulary(tokenizer_folder, fields["vocab_size"], listed_eos)
        config = msgspec.convert(fields, ModelConfig)
    return check_shapes(config)


def check_shapes(config: ModelConfig) -> ModelConfig:
    """Returns `config`, unless its numbers of heads or experts do not fit each other."""
    if any(group.kv_heads < 1 or group.heads % group.kv_heads for group in config.groups):
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    for group in config.groups:
        if (rope := group.rope) and rope.rope_type == "longrope":
            pairs = int(group.rope_dim * rope.partial_rotary_factor) // 2
            if not len(rope.short_factor) == len(rope.long_factor) == pairs:
                raise StartupError(f"short_factor and long_factor must have {pairs} numbers each")
    delta = config.delta
    if delta and (delta.key_heads < 1 or delta.value_heads % delta.key_heads):
        if config.has_mamba:
            raise StartupError("the number of Mamba heads must be a multiple of their groups")
        raise StartupError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    if config.experts and not 0 < config.experts.top_k <= config.experts.count:
        raise StartupError("num_experts_per_tok must be from 1 to the number of experts")
    return config


def read_settings(folder: Path, overrides: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the contents of config.json, as `--hf-overrides` changes them."""
    config_json = read_json(folder / "config.json")
    if quantization := _find_quantization(folder, config_json):
        config_json["quantization_config"] = quantization
    if not overrides:
        return config_json
    try:
        config_json = apply_overrides(config_json, overrides)
    except (TypeError, ValueError):
        raise StartupError("in --hf-overrides, RoPE's settings must be a JSON object") from None
    if not (is_native(config_json) or is_encoder(config_json)):
        raise StartupError(
            f"--hf-overrides cannot go with {config_json.get('model_type')}, which has no native "
            "implementation; edit config.json in a copy of the model's folder"
        )
    return config_json


def _read_image_processor(folder: Path) -> dict[str, Any]:
    """Returns the image processor's settings, which newer checkpoints nest in the processor's."""
    nested = read_json(folder / "processor_config.json", required=False).get("image_processor")
    return nested or read_json(folder / "preprocessor_config.json", required=False)


def _find_quantization(folder: Path, config_json: dict[str, Any]) -> object:
    """Returns the checkpoint's quantization settings, which older ones keep in other places."""
    if settings := config_json.get("quantization_config"):
        return settings
    for name in QUANTIZATION_FILES:
        if content := read_json(folder / name, required=False):
            return from_separate_file(name, content)
    return config_json.get("compression_config")

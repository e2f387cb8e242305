"""Gives the shapes of a layer's projections, as `(out_features, in_features)`.

The worker allocates its weights in these shapes, and the frontend checks LoRA adapters against
them, so the two cannot disagree.
"""

from headrace.checkpoint.families.layout import MlpNames
from headrace.checkpoint.model_config import Attention, LayerConfig, ModelConfig

Shapes = dict[str, tuple[int, int]]


def attention_shapes(model: ModelConfig, layer: LayerConfig) -> Shapes:
    """Returns those of attention's projections that the layer has."""
    hidden, attention = model.hidden_size, layer.attention
    assert attention is not None
    q_size, kv_size = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    shapes = {"q_proj": (2 * q_size if model.gated_attention else q_size, hidden)}
    if layer.kv_from is None:
        shapes["k_proj"] = kv_size, hidden
        if not layer.keys_as_values:
            shapes["v_proj"] = kv_size, hidden
    return shapes | {"o_proj": (hidden, q_size)}


def latent_shapes(hidden: int, attention: Attention) -> Shapes:
    """Returns the projections of latent attention."""
    heads, latent = attention.heads, attention.latent
    assert latent is not None
    q_size = heads * (latent.qk_nope_head_dim + latent.qk_rope_head_dim)
    shapes = {"q_proj": (q_size, hidden)}
    if q_rank := latent.q_lora_rank:
        shapes = {"q_a_proj": (q_rank, hidden), "q_b_proj": (q_size, q_rank)}
    return shapes | {
        "kv_a_proj_with_mqa": (attention.head_dim, hidden),
        "kv_b_proj": (heads * (latent.qk_nope_head_dim + latent.v_head_dim), latent.kv_lora_rank),
        "o_proj": (hidden, heads * latent.v_head_dim),
    }


def delta_net_shapes(model: ModelConfig) -> Shapes:
    """Returns the projections in `linear_attn`."""
    hidden, delta = model.hidden_size, model.delta
    assert delta is not None
    value_size = delta.value_heads * delta.value_dim
    if model.layout.fused_by_key_head:
        return {
            "in_proj_qkvz": (delta.channels + value_size, hidden),
            "in_proj_ba": (2 * delta.value_heads, hidden),
            "out_proj": (hidden, value_size),
        }
    return {
        "in_proj_qkv": (delta.channels, hidden),
        "in_proj_z": (value_size, hidden),
        "in_proj_b": (delta.value_heads, hidden),
        "in_proj_a": (delta.value_heads, hidden),
        "out_proj": (hidden, value_size),
    }


def mamba_shapes(model: ModelConfig) -> Shapes:
    """Returns a Mamba-2 layer's projections. The first gives z, x, B, C and dt, in that order."""
    hidden, mamba = model.hidden_size, model.delta
    assert mamba is not None
    value_size = mamba.value_heads * mamba.value_dim
    return {
        "in_proj": (value_size + mamba.channels + mamba.value_heads, hidden),
        "out_proj": (hidden, value_size),
    }


def mlp_shapes(hidden: int, size: int, names: MlpNames) -> Shapes:
    """Returns the projections of an MLP, or of one expert, whose intermediate size is `size`."""
    if names.gate == names.up:
        return {names.up: (2 * size, hidden), names.down: (hidden, size)}
    gate = {names.gate: (size, hidden)} if names.gate else {}
    return gate | {names.up: (size, hidden), names.down: (hidden, size)}


def expert_shapes(model: ModelConfig) -> Shapes:
    """Returns the projections of one routed expert."""
    assert model.experts is not None
    width = model.experts.latent_size or model.hidden_size
    return mlp_shapes(width, model.experts.size, model.layout.expert_names)


def expert_latent_shapes(model: ModelConfig) -> Shapes:
    """Returns the projections into and out of the routed experts' latent space, if there is one."""
    if not (model.experts and model.experts.latent_size):
        return {}
    hidden, latent = model.hidden_size, model.experts.latent_size
    shapes = {"fc1_latent_proj": (latent, hidden), "fc2_latent_proj": (hidden, latent)}
    return _inside(model.layout.mlp, shapes)


def mlp_module(model: ModelConfig, layer: LayerConfig) -> str:
    """Returns the name of the layer's MLP that every token goes through."""
    return model.layout.shared_expert if layer.sparse else model.layout.mlp


def projections(model: ModelConfig) -> Shapes:
    """Returns, by their full names, the projections that every token goes through."""
    return {
        f"model.layers.{index}.{name}": shape
        for index, layer in enumerate(model.layers)
        for name, shape in (_of_mixer(model, layer) | _of_mlp(model, layer)).items()
    }


def _of_mixer(model: ModelConfig, layer: LayerConfig) -> Shapes:
    if layer.mixer == "attention":
        shapes = attention_shapes(model, layer)
        if fused := model.layout.fused_qkv:
            channels = sum(shapes.pop(name)[0] for name in ("q_proj", "k_proj", "v_proj"))
            shapes[fused] = channels, model.hidden_size
        return _inside(model.layout.attention, shapes)
    if layer.mixer == "latent_attention":
        assert layer.attention is not None
        return _inside(model.layout.attention, latent_shapes(model.hidden_size, layer.attention))
    if layer.mixer == "delta_net":
        return _inside("linear_attn", delta_net_shapes(model))
    if layer.mixer == "mamba":
        return _inside(model.layout.mamba, mamba_shapes(model))
    return {}


def _of_mlp(model: ModelConfig, layer: LayerConfig) -> Shapes:
    if not layer.intermediate_size:
        return {}
    hidden, layout = model.hidden_size, model.layout
    shapes = mlp_shapes(hidden, layer.intermediate_size, layout.mlp_names)
    shapes = _inside(mlp_module(model, layer), shapes)
    if layer.sparse and layout.shared_expert_gate:
        shapes[layout.shared_expert_gate] = 1, hidden
    return shapes | (expert_latent_shapes(model) if layer.sparse else {})


def _inside(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def moe_module(index: int, *name: str) -> str:
    """Returns the name by which an `Adapter` refers to a part of layer `index`, in any family.

    `name` is "router", or one of `expert_shapes` for that projection of the routed experts. Without
    it, the result is the module that holds them all.
    """
    return ".".join([f"model.layers.{index}.moe", *name])


def is_moe_module(module: str) -> bool:
    """Returns whether a name came from `moe_module`."""
    return ".moe." in module

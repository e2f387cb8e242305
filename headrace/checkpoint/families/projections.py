"""Gives the shapes of a layer's projections, as `(out_features, in_features)`.

The worker allocates its weights in these shapes, and the frontend checks LoRA adapters against
them, so the two cannot disagree.
"""

from headrace.checkpoint.model_config import DeltaNetConfig, LayerConfig, ModelConfig

Shapes = dict[str, tuple[int, int]]


def attention_shapes(model: ModelConfig, layer: LayerConfig) -> Shapes:
    """Returns those of the projections in `self_attn` that the layer has."""
    hidden, attention = model.hidden_size, layer.attention
    assert attention is not None
    q_size, kv_size = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    shapes = {"q_proj": (2 * q_size if model.gated_attention else q_size, hidden)}
    if layer.kv_from is None:
        shapes["k_proj"] = kv_size, hidden
        if not layer.keys_as_values:
            shapes["v_proj"] = kv_size, hidden
    return shapes | {"o_proj": (hidden, q_size)}


def delta_net_shapes(hidden: int, delta: DeltaNetConfig) -> Shapes:
    """Returns the projections in `linear_attn`."""
    value_size = delta.value_heads * delta.value_dim
    return {
        "in_proj_qkv": (delta.channels, hidden),
        "in_proj_z": (value_size, hidden),
        "in_proj_b": (delta.value_heads, hidden),
        "in_proj_a": (delta.value_heads, hidden),
        "out_proj": (hidden, value_size),
    }


def mlp_shapes(hidden: int, size: int) -> Shapes:
    """Returns the projections of an MLP, or of one expert, whose intermediate size is `size`."""
    return {"gate_proj": (size, hidden), "up_proj": (size, hidden), "down_proj": (hidden, size)}


def projections(model: ModelConfig) -> Shapes:
    """Returns, by their full names, the projections that every token goes through."""
    hidden = model.hidden_size
    shapes: Shapes = {}
    for index, layer in enumerate(model.layers):
        groups = {}
        if layer.attention:
            groups["self_attn."] = attention_shapes(model, layer)
        elif model.delta:
            groups["linear_attn."] = delta_net_shapes(hidden, model.delta)
        if size := layer.intermediate_size:
            # The MLP beside Gemma's experts keeps its usual name, and has no gate.
            if layer.sparse and not model.model_type.startswith("gemma"):
                groups["mlp.shared_expert."] = mlp_shapes(hidden, size)
                groups["mlp."] = {"shared_expert_gate": (1, hidden)}
            else:
                groups["mlp."] = mlp_shapes(hidden, size)
        for prefix, group in groups.items():
            shapes |= {f"model.layers.{index}.{prefix}{name}": each for name, each in group.items()}
    return shapes


def moe_module(index: int, name: str) -> str:
    """Returns the name by which an `Adapter` refers to a part of layer `index`, in any family.

    `name` is "router", or one of `mlp_shapes` for that projection of the routed experts.
    """
    return f"model.layers.{index}.moe.{name}"


def is_moe_module(module: str) -> bool:
    """Returns whether a name came from `moe_module`."""
    return ".moe." in module

"""Reads the settings of DeepSeek's mixture of experts, which GLM and Nemotron have adopted."""

from headrace.checkpoint.families.family import Fields, Settings
from headrace.errors import StartupError


def describe_routed(settings: Settings, *, sigmoid: bool = True) -> Fields:
    """Returns the `ExpertsConfig` of DeepSeek V3, or without `sigmoid` that of V2."""
    scoring = "sigmoid" if sigmoid else "softmax"
    if settings.get("scoring_func", scoring) != scoring:
        raise StartupError(f"scoring_func {settings['scoring_func']!r} is not supported")
    methods = ("noaux_tc",) if sigmoid else ("greedy", "group_limited_greedy")
    if (method := settings.get("topk_method", methods[0])) not in methods:
        raise StartupError(f"topk_method {method!r} is not supported")
    count = settings.get("n_routed_experts") or settings["num_local_experts"]
    top_k = settings["num_experts_per_tok"]
    groups, top_groups = settings.get("n_group") or 1, settings.get("topk_group") or 1
    is_grouped = method != "greedy" and groups != top_groups
    group_size, rest = divmod(count, groups)
    if is_grouped and (rest or group_size < 2 or not top_k <= top_groups * group_size < count):
        raise StartupError(
            f"{count} experts in n_group {groups}, of which topk_group is {top_groups}, do not "
            f"make equal groups that offer each token {top_k} experts"
        )
    return {
        "count": count,
        "top_k": top_k,
        "size": settings["moe_intermediate_size"],
        "normalized": bool(settings.get("norm_topk_prob")),
        "sigmoid": sigmoid,
        "groups": (groups, top_groups) if is_grouped else None,
        "scale": settings.get("routed_scaling_factor") or 1.0,
    }


def describe_mlp(settings: Settings, index: int) -> Fields:
    """Returns the fields of a `LayerConfig` for a leading dense layer or a later sparse one."""
    if index < settings["first_k_dense_replace"]:
        return {"intermediate_size": settings["intermediate_size"], "sparse": False}
    shared_size = (settings["n_shared_experts"] or 0) * settings["moe_intermediate_size"]
    return {"intermediate_size": shared_size, "sparse": True}


def mtp_renames(settings: Settings) -> list[tuple[str, str]]:
    """Returns `Layout.renames` that move the MTP layers, which follow the model's, under "mtp."."""
    first, count = settings["num_hidden_layers"], settings.get("num_nextn_predict_layers")
    if count == 0:  # Some checkpoints turn the layer off, but still store it.
        return [(f"model.layers.{first}.", "mtp.unused.")]
    return [
        (f"model.layers.{first + index}.", f"mtp.layers.{index}.") for index in range(count or 0)
    ]

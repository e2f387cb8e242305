"""Decides whether a model pools, and describes it if it does. `model_config.py` calls this.

The flags come first, then the files of sentence-transformers, and then config.json. None of this
needs the weights, so a model is refused before they are downloaded.
"""

from collections.abc import Callable

import msgspec

from headrace.checkpoint.families.describe import describe, is_native
from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.pooling.config import Dense, PoolingConfig, Task
from headrace.checkpoint.pooling.encoders import (
    ENCODERS,
    architecture_of,
    describe_classifier,
    describe_encoder,
    is_encoder,
)
from headrace.checkpoint.pooling.flags import PoolingFlags
from headrace.checkpoint.pooling.modules import MODULES, Modules, ReadFn, read_modules
from headrace.errors import StartupError

_CLASSIFIER = "ForSequenceClassification"
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration")
_BARE = ("Model", "ForMaskedLM", "ForPreTraining")


def only_pools(config_json: Settings) -> bool:
    """Returns whether the architecture is one that cannot generate text."""
    architecture = architecture_of(config_json)
    is_bare = is_native(config_json) and architecture.endswith("Model")
    return is_encoder(config_json) or is_bare or architecture.endswith(_CLASSIFIER)


def pools(config_json: Settings, read: ReadFn, flags: PoolingFlags) -> bool:
    """Returns whether the model is to be served for embeddings or scores, and not to generate."""
    if flags.pools is False and only_pools(config_json):
        architecture = architecture_of(config_json)
        raise StartupError(f"--runner generate cannot go with {architecture}, which only pools")
    if flags.pools is not None:
        return flags.pools
    return only_pools(config_json) or bool(read(MODULES))


def describe_pooling_model(
    config_json: Settings,
    read: ReadFn,
    flags: PoolingFlags,
    token_id: Callable[[str], int] = lambda _: 0,
) -> Fields:
    """Returns the fields of `ModelConfig` for a model that `pools`.

    `token_id` looks a token up in the vocabulary. It is not needed just to check the settings.
    """
    modules = read_modules(read)
    fields = _describe_layers(config_json)
    is_classifier = architecture_of(config_json).endswith(_CLASSIFIER)
    own_task: Task = "embed"
    if modules.cross_encoder or (is_classifier and "Pooling" not in modules.kinds):
        own_task = "classify"
    task = flags.task or own_task
    if task != own_task:  # The stages make the other task's result.
        modules = Modules([], max_length=modules.max_length)
    if task == "embed":
        pooling = _describe_embedding(config_json, modules, fields["hidden_size"])
    else:
        pooling = _describe_scores(config_json, modules, token_id)
    pooling |= {"task": task} | flags.overrides(task)
    fields["pooling"] = config = msgspec.convert(pooling, PoolingConfig)

    if config.dimensions and config.dimensions > config.size:
        raise StartupError(f"dimensions is {config.dimensions}, but embeddings have {config.size}")
    if not all(0 <= token < fields["vocab_size"] for token in config.from_tokens):
        raise StartupError(f"the tokens {config.from_tokens} are not all in the vocabulary")
    if not flags.max_model_len:
        length = modules.max_length
        if not length and (modules.kinds or is_encoder(config_json)):
            length = (read("tokenizer_config.json") or {}).get("model_max_length")
        fields["context_length"] = int(min(fields["context_length"], length or float("inf")))
    return fields


def _describe_layers(config_json: Settings) -> Fields:
    """Describes the model as far as its final hidden states."""
    architecture = architecture_of(config_json)
    if not (is_encoder(config_json) or is_native(config_json)):
        raise StartupError(
            f"the architecture {architecture} (model_type {config_json.get('model_type')!r}) is "
            f"not supported as a pooling model; {', '.join(ENCODERS.values())} and the native "
            "decoders are"
        )
    own_code = config_json.get("auto_map") or {}
    for name in filter(own_code.get, ("AutoModel", f"AutoModel{_CLASSIFIER}")):
        raise StartupError(
            f"auto_map in config.json names code of the model's own ({own_code[name]}), which "
            "Headrace does not run; if that computes what transformers' own does, add "
            """--hf-overrides '{"auto_map": null}'"""
        )
    if is_encoder(config_json):
        known = [ENCODERS[config_json["model_type"]] + end for end in (*_BARE, _CLASSIFIER)]
        if config_json.get("architectures") and architecture not in known:
            raise StartupError(
                f"the architecture {architecture} is not supported; {', '.join(known)} are"
            )
        return describe_encoder(config_json)
    # The family's own check then refuses a class that is not one of its own.
    for end in ("TextModel", "Model", _CLASSIFIER):
        if architecture.endswith(end):
            causal = architecture.removesuffix(end).removesuffix("Text") + _GENERATORS[0]
            try:
                return describe(config_json | {"architectures": [causal]})
            except StartupError as error:
                raise StartupError(str(error).replace(causal, architecture)) from None
    return describe(config_json)


def _describe_embedding(config_json: Settings, modules: Modules, hidden_size: int) -> Fields:
    if modules.takes_messages:
        raise StartupError(
            "the modality message in sentence_bert_config.json is not supported for embeddings"
        )
    head = modules.fields.get("head")
    return {
        "size": head[-1]["out_features"] if head else hidden_size,
        "mode": "mean" if is_encoder(config_json) else "lasttoken",
        "activation": "normalize",
        "use_activation": "Normalize" in modules.kinds or not modules.kinds,
        "matryoshka_dimensions": config_json.get("matryoshka_dimensions") or (),
    } | modules.fields


def _describe_scores(
    config_json: Settings, modules: Modules, token_id: Callable[[str], int]
) -> Fields:
    architecture = architecture_of(config_json)
    names = config_json.get("id2label") or {}
    count = len(names) or config_json.get("num_labels", 2)
    labels = [names.get(str(index), f"LABEL_{index}") for index in range(count)]
    fields: Fields = {"mode": "lasttoken"} | modules.fields
    tokens = config_json.get("classifier_from_token")
    if "Pooling" in modules.kinds:
        if "head" not in modules.fields or "Normalize" in modules.kinds:
            raise StartupError("a CrossEncoder with Pooling must end in a Dense module")
        labels = [f"LABEL_{index}" for index in range(modules.fields["head"][-1]["out_features"])]
    elif is_encoder(config_json):
        if not architecture.endswith(_CLASSIFIER) or "from_tokens" in modules.fields:
            raise StartupError(f"{architecture} has no classifier, so it can only embed")
        fields |= describe_classifier(config_json, count)
    elif "from_tokens" in fields and not tokens:
        labels = ["LABEL_0"]
    elif tokens or architecture.endswith(_GENERATORS):
        tokens = tokens or ["no", "yes"]
        method = config_json.get("method", "from_2_way_softmax" if len(tokens) == 2 else None)
        subtracts = method == "from_2_way_softmax" and len(tokens) == 2
        if not subtracts and method not in (None, "no_post_processing"):
            raise StartupError(f"method {method!r} is not supported for the tokens {tokens}")
        labels = tokens[1:] if subtracts else tokens
        fields["from_tokens"] = list(map(token_id, tokens))
    elif architecture.endswith(_CLASSIFIER):
        text = config_json.get("text_config") or {}
        fields["head"] = [Dense("score", count, biased=False)]
        fields["trailing_pad"] = config_json.get("pad_token_id", text.get("pad_token_id"))
    else:
        raise StartupError(f"{architecture} has no classifier, so it can only embed")
    activation = _classifier_activation(config_json, modules, len(labels))
    return fields | {"size": len(labels), "labels": labels, "activation": activation}


def _classifier_activation(config_json: Settings, modules: Modules, labels: int) -> str:
    name = (
        modules.activation
        or (config_json.get("sentence_transformers") or {}).get("activation_fn")
        or config_json.get("sbert_ce_default_activation_function")
    )
    if name:
        activation: str = name.rpartition(".")[2].lower()
        if not name.startswith("torch.") or activation not in ("identity", "sigmoid", "softmax"):
            raise StartupError(f"activation_fn {name} is not supported")
        return activation
    if config_json.get("problem_type") == "regression":
        return "identity"
    is_multiple = config_json.get("problem_type") == "multi_label_classification"
    return "sigmoid" if labels == 1 or is_multiple else "softmax"

"""Turns vLLM's flags and variables into Headrace's own flags, by the rules in `table.py`.

A value is text if it came from the command line, and may have its real type otherwise.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.config.findings import Findings
from headrace.config.flag_specs import option_name
from headrace.config.limits import BLOCK_SIZE
from headrace.config.vllm.no_effect import OTHER_VARIABLES
from headrace.config.vllm.refused import IMAGES_ONLY
from headrace.config.vllm.rule import Outcome, Rule
from headrace.config.vllm.table import FLAG_RULES, VARIABLE_RULES

Flags = dict[str, Any]

# Each of these flags is another name for one of Headrace's, with that flag's type.
_RENAMED = {
    "device_memory_utilization": ("gpu_memory_utilization", float),
    "max_num_queued_reqs": ("max_queued_requests", int),
    "data_parallel_backend": ("distributed_executor_backend", str),
}
# Each of these flags is one key of a JSON flag, with that key's type.
_KEYS = {
    "spec_method": ("speculative_config", "method", str),
    "spec_model": ("speculative_config", "model", str),
    "spec_tokens": ("speculative_config", "num_speculative_tokens", int),
    "rope_scaling": ("hf_overrides", "rope_scaling", dict),
    "rope_theta": ("hf_overrides", "rope_theta", float),
}
_TYPE_NAMES = {float: "a number", int: "an integer", str: "a name", dict: "a JSON object"}
# The methods of --speculative-config that take a "model", whose config.json says what it is.
_DRAFT_METHODS = ("draft_model", "mtp", "eagle3", "dflash")


def translate_flags(flags: Mapping[str, Any], findings: Findings) -> Flags:
    """Returns `flags` with each of vLLM's flags turned into Headrace's, or left out."""
    own = {name: value for name, value in flags.items() if name not in FLAG_RULES}
    given = {name: flags[name] for name in flags if name in FLAG_RULES and flags[name] is not None}
    for name, value in given.items():
        _judge(FLAG_RULES[name], _spelled(name, value), value, findings)

    def read(source: Flags, name: str, value_type: type) -> Any:
        return _read(source.get(name), name, value_type, findings)

    for name, (target, value_type) in _RENAMED.items():
        if (value := read(given, name, value_type)) is not None:
            own.setdefault(target, value)
    for name, (target, key, value_type) in _KEYS.items():
        if (value := read(given, name, value_type)) is not None:
            holder = given if target in FLAG_RULES else own
            holder[target] = (read(holder, target, dict) or {}) | {key: value}
    if (blocks := read(given, "num_gpu_blocks_override", int)) is not None:
        own.setdefault("kv_cache_tokens", blocks * (read(given, "block_size", int) or BLOCK_SIZE))
    if "disable_uvicorn_access_log" in given:
        own.setdefault("access_log", not given["disable_uvicorn_access_log"])
    if settings := read(given, "speculative_config", dict):
        own = _translate_speculation(settings, own.get("model"), findings) | own
    if settings := read(given, "structured_outputs_config", dict):
        own = _translate_structured_outputs(settings, findings) | own
    if "limit_mm_per_prompt" in own:
        limits = read(own, "limit_mm_per_prompt", dict) or {}
        own["limit_mm_per_prompt"] = _translate_media_limits(limits, findings)
    return own


def translate_variables(environ: Mapping[str, str], flags: Flags, findings: Findings) -> Flags:
    """Returns the flags that vLLM's variables stand for, beside the command line's `flags`."""
    for name in sorted(environ):
        if name.startswith("VLLM_") and environ[name]:
            _judge(VARIABLE_RULES.get(name, OTHER_VARIABLES), name, environ[name], findings)

    def switch(name: str) -> Any:
        return _read(environ.get(name, "").strip() or None, name, bool, findings)

    implied: Flags = {}
    if switch("VLLM_BATCH_INVARIANT"):
        implied["deterministic"] = True
    if switch("VLLM_SERVER_DEV_MODE"):
        implied["enable_control_routes"] = True
    uses_lora = flags.get("enable_lora") or flags.get("lora_modules")
    if switch("VLLM_ALLOW_RUNTIME_LORA_UPDATING") and uses_lora:
        implied["allow_runtime_lora_updating"] = True
    if switch("VLLM_ENABLE_RESPONSES_API_STORE") is False:
        implied["responses_store_bytes"] = 0
    return implied


def _spelled(name: str, value: object) -> str:
    """Returns a flag as a message names it. Only a choice is shown, as a value may be a secret."""
    if value is False:
        return option_name(f"no_{name}")
    is_choice = FLAG_RULES[name].unless and isinstance(value, str) and value.isidentifier()
    return f"{option_name(name)} {value}" if is_choice else option_name(name)


def _judge(rule: Rule, subject: str, value: object, findings: Findings) -> None:
    if rule.refuses(value):
        findings.refuse(subject, rule.note)
    elif rule.outcome is Outcome.REFUSED:
        findings.ignore(subject, "Headrace needs no flag or variable for that")
    elif rule.outcome is Outcome.NO_EFFECT:
        findings.ignore(subject, rule.note)


def _read(value: Any, name: str, value_type: type, findings: Findings) -> Any:
    """Returns a flag's value as `value_type`, or None if it is unset or has another type."""
    if value in (None, "None"):
        return None
    try:
        if value_type is dict and isinstance(value, str):
            value = msgspec.json.decode(value)
        return msgspec.convert(value, value_type, strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError):
        subject = name if name.isupper() else option_name(name)
        wanted = _TYPE_NAMES.get(value_type, "0 or 1")
        findings.problems.append(f"{subject} cannot be {value!r}: give {wanted}")
        return None


def _translate_speculation(settings: Flags, served: object, findings: Findings) -> Flags:
    """Only the method, the model and the number of drafts matter, as no key can change a reply."""
    others = dict(settings)
    method, model = others.pop("method", None), others.pop("model", None)
    tokens = others.pop("num_speculative_tokens", None)
    for key in others:
        findings.ignore(f"{key!r} in --speculative-config", "Headrace tunes its own drafting")
    if (method or model) in ("ngram", "ngram_gpu", "[ngram]"):
        return {"speculative": "ngram", "num_speculative_tokens": tokens}
    if str(method).endswith("_mtp"):  # vLLM has such an alias for each family.
        method = "mtp"
    if method not in (None, *_DRAFT_METHODS):
        findings.refuse(
            f"the method {method!r} of --speculative-config",
            f"Headrace has the methods ngram, {', '.join(_DRAFT_METHODS)}; replies are the same "
            "if you remove the flag",
        )
    elif method == "mtp" and model in (None, served):
        return {"speculative": "mtp", "num_speculative_tokens": tokens}
    elif not model:
        findings.problems.append(
            '--speculative-config needs a "model", or the "method" "ngram" or "mtp"'
        )
    else:
        return {"speculative": model, "num_speculative_tokens": tokens}
    return {}


def _translate_structured_outputs(settings: Flags, findings: Findings) -> Flags:
    flags = {}
    for key, value in settings.items():
        subject = f"{key!r} in --structured-outputs-config"
        if key == "reasoning_parser" and value:
            flags[key] = value
        elif key == "backend" or not value:
            findings.ignore(subject, "Headrace always enforces grammars with llguidance")
        else:
            findings.refuse(subject, "Only a request says what its output must be; remove the key")
    return flags


def _translate_media_limits(limits: Flags, findings: Findings) -> Flags:
    """Returns the limit on images. Beside a "count", vLLM takes sizes that only guide profiling."""
    counts = {}
    for kind, limit in limits.items():
        count = limit.get("count") if isinstance(limit, dict) else limit
        if kind != "image" and count != 0:
            findings.refuse(f"a limit above 0 for {kind!r} in --limit-mm-per-prompt", IMAGES_ONLY)
        elif kind == "image" and count is not None:
            counts[kind] = count
    return counts

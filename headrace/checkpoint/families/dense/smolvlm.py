"""Describes the text model of SmolVLM and Idefics 3, which is Llama."""

from dataclasses import replace

from headrace.checkpoint.families.dense import llama
from headrace.checkpoint.families.family import Fields, Settings
from headrace.errors import StartupError


def _describe(settings: Settings) -> Fields:
    if (text_type := settings.get("text_model_type") or "llama") != "llama":
        raise StartupError(f"a SmolVLM whose text_config is {text_type} is not supported")
    return llama.describe_llama(settings)


_LLAMA = replace(llama.FAMILIES["llama"], describe=_describe)
FAMILIES = {
    "idefics3_text": replace(_LLAMA, architecture="Idefics3"),
    "smolvlm_text": replace(_LLAMA, architecture="SmolVLM"),
}

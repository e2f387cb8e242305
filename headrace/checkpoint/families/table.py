"""Lists the families that Headrace implements. Any other goes to the transformers fallback."""

from headrace.checkpoint.families import gemma, gpt_oss, llama, qwen, qwen3_5
from headrace.checkpoint.families.family import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
}
"""The keys are values of `model_type`.

One that ends in "_text" is the text model of a multimodal family. It also matches the whole model's
type, which has no such suffix.
"""

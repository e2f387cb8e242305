"""Names the formats of tool calls and reasoning that the server's flags can choose.

The names are vLLM's, where it has the format. The launcher cannot import the frontend's tables of
formats, so a test compares them with these lists.
"""

from typing import Literal

ToolCallParser = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "functionary", "gemma4",
    "glm45", "glm47", "granite4", "hermes", "kimi_k2", "llama3_json", "llama4_json",
    "llama4_pythonic", "minimax_m2", "mistral", "nemotron_json", "openai", "pythonic",
    "qwen3_coder", "qwen3_json", "qwen3_xml", "step3p5",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "deepseek_v3", "deepseek_v4", "gemma4", "glm45", "glm47",
    "kimi_k2", "minimax_m2", "mistral", "nemotron_v3", "olmo3", "openai_gptoss", "qwen3", "step3p5",
]  # fmt: skip

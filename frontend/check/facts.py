"""Says which chat template, tool calls, reasoning and images a model has, for `headrace check`.

It builds the parts that a frontend would build, so it refuses what that would refuse.
"""

from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from headrace.checkpoint.model_config import read_json
from headrace.config.server_config import ServerConfig
from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.formats.harmony.calls import Harmony
from headrace.frontend.formats.harmony.tags import Tag
from headrace.frontend.formats.table import FORMATS
from headrace.frontend.images.prompts import load_image_prompts
from headrace.frontend.inputs.defaults import read_defaults
from headrace.frontend.limits.intake import Intake
from headrace.frontend.parsing.think_tags import find_think_tags
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.ipc.check_messages import Facts, Question


def describe(question: Question, facts: Facts) -> None:
    config, model = question.config, question.model
    folder = Path(model.tokenizer_folder)
    read_defaults(Path(model.folder), config)
    sees = model.vision is not None
    if (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer(folder, model.vocab_size, config)
        template = tokenizer.template
        sees = bool(model.vision and load_image_prompts(model.vision, tokenizer, config, Intake()))
    else:
        template = _template_without_tokenizer(folder, config)
    if model.pooling:
        return
    if template.source or template.is_built_in:
        facts["Tool calls"] = _describe_calls(template)
        facts["Reasoning"] = _describe_reasoning(template, config)
    else:
        facts["Chat"] = "no template, so only /v1/completions works; --chat-template gives one"
    if sees:
        facts["Images"] = f"up to {config.max_images} in a conversation"
    elif not config.max_images:
        facts["Images"] = "none, as the flags ask"
    elif "vision_config" in read_json(Path(model.folder, "config.json")):
        facts["Images"] = "none: the tower is not supported, or lacks its processor or its tokens"
    else:
        facts["Images"] = "none"


def _describe_calls(template: ChatTemplate) -> str:
    name = next(it.names[0] for it in FORMATS if type(it.format) is type(template.call_format))
    if template.supports_tools:
        return f"the {name} format"
    return f"not in the template, so the system prompt describes them in the {name} format"


def _describe_reasoning(template: ChatTemplate, config: ServerConfig) -> str:
    if isinstance(template.call_format, Harmony):
        return "Harmony's analysis channel"
    tags = find_think_tags(config.reasoning_parser, template.source)
    return f"between {tags.opening} and {tags.end}" if tags else "none"


def _template_without_tokenizer(folder: Path, config: ServerConfig) -> ChatTemplate:
    """Reads the template of a folder that has only a part of a model's files."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    empty.add_special_tokens([tag.value for tag in Tag])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=empty, bos_token="<s>", eos_token="</s>")
    for name in "chat_template.json", "tokenizer_config.json":
        source = read_json(folder / name, required=False).get("chat_template")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}
        tokenizer.chat_template = source or tokenizer.chat_template
    if (path := folder / "chat_template.jinja").exists():
        tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
    return ChatTemplate(tokenizer, config)

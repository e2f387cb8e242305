"""Reads the content blocks of Anthropic's API, and converts those that hold content."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from headrace.frontend.chat.attachments import Readable
from headrace.frontend.inputs.decoding import convert
from headrace.frontend.inputs.log_once import log_each

Json = dict[str, Any]
Part = str | Json
"""A part of a chat message's content: a text, or an image."""

# Only Anthropic's own servers can read these blocks, which record what they did or encrypted.
_FOREIGN_TYPES = ("redacted_thinking", "fallback", "mcp_tool_listing", "container_upload")
_FOREIGN_ENDINGS = ("_tool_use", "_tool_result")


class Text(Struct, tag="text"):
    """A block of plain text."""

    text: str


class Image(Struct, tag="image"):
    """An image. frontend/images/parts.py reads its source."""

    source: Any = None


class _Source(Struct):
    """A document's content. Only the types "text" and "content" can be read."""

    type: str
    data: str = ""
    content: str | list[Text | Image] = ""


class Document(Struct, tag="document"):
    """An attached file."""

    source: _Source
    title: str = ""
    context: str = ""

    @property
    def readable(self) -> bool:
        return self.source.type in ("text", "content")


class SearchResult(Struct, tag="search_result"):
    """One result of a search that the client ran."""

    title: str
    source: str
    content: list[Text]


class ToolReference(Struct, tag="tool_reference"):
    """A tool that the client's tool search found."""

    tool_name: str


class Compaction(Struct, tag="compaction"):
    """A summary that Anthropic's servers wrote of the earlier turns."""

    content: str = ""


Content = Text | Image | Document | SearchResult | ToolReference | Compaction


class Thinking(Struct, tag="thinking"):
    """The reasoning of an earlier reply."""

    thinking: str


class ToolUse(Struct, tag="tool_use"):
    """A tool call in an earlier reply."""

    id: str
    name: str
    input: Json


class ToolResult(Struct, tag="tool_result"):
    """The result of a tool call, in a user's turn."""

    tool_use_id: str
    content: str | list[Content] = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"


class ToolByName(Struct, tag="tool_reference"):
    """A tool that `tools` or an earlier `ToolAddition` declared."""

    name: str


class ToolByValue(Struct, tag="tool_definition"):
    """A tool that is declared in place, as an entry of `tools` would be."""

    definition: Json


class ToolAddition(Struct, tag="tool_addition"):
    """Offers a tool to the model."""

    tool: ToolByName | ToolByValue


class ToolRemoval(Struct, tag="tool_removal"):
    """Withdraws a tool from the model."""

    tool: ToolByName


ToolChange = ToolAddition | ToolRemoval
Block = Content | Thinking | ToolUse | ToolResult | ToolChange


def read_blocks(content: str | list[Json], path: str) -> list[Block]:
    """Returns a turn's blocks, without those that only Anthropic can read."""
    if isinstance(content, str):
        return [Text(content)]
    blocks = []
    for index, block in enumerate(content):
        kind = str(block.get("type"))
        if kind in _FOREIGN_TYPES or kind.endswith(_FOREIGN_ENDINGS):
            log_each("leaving out content blocks of the type", [kind])
        else:
            blocks.append(convert(block, Block, f"{path}[{index}]"))
    return blocks


def as_content(content: str | Sequence[Content], readable: Readable) -> str | list[Part]:
    """Returns a chat message's content, which is plain text unless it has an image to be read."""
    parts = _parts(content, readable)
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def as_text(content: str | list[Text]) -> str:
    """Returns the text of some blocks, with a line break between them."""
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _parts(content: str | Sequence[Content], readable: Readable) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for block in content for part in _block_parts(block, readable)]


def _block_parts(block: Content, readable: Readable) -> list[Part]:
    match block:
        case Text():
            return [block.text]
        case Image(source=image):
            return [
                {"type": "image", "source": image} if readable.images else readable.note("image")
            ]
        case Document(source=source):
            content = source.content or source.data if block.readable else readable.note("document")
            parts = block.title, block.context, *_parts(content, readable)
            return list(filter(None, parts)) or [""]
        case SearchResult():
            return [f"{block.title} ({block.source})\n{as_text(block.content)}"]
        case ToolReference():
            return [f"The tool {block.tool_name} is available."]
        case Compaction():
            return [block.content]

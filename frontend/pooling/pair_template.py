"""Writes a query and a document into one prompt, for a reranker that is a language model.

As in sentence-transformers and vLLM, the template gets messages with the roles "query" and
"document", after a system message if there is an instruction.
"""

import re
from typing import Any

from headrace.checkpoint.model_config import ModelConfig
from headrace.errors import InvalidRequestError, StartupError

# Qwen3-Reranker was trained on this prompt, and its first release came without a template for it.
_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ instruction or "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_NAMES_A_ROLE = re.compile(r"""['"](query|document)['"]""")
_PROBE_QUERY, _PROBE_DOCUMENT = "probe query", "probe document"


class PairTemplate:
    """A Jinja template that has been seen to write both texts of a pair."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        try:
            [probe] = self.render([_PROBE_QUERY], [_PROBE_DOCUMENT], None)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None
        if _PROBE_QUERY not in probe or _PROBE_DOCUMENT not in probe:
            raise StartupError(
                'the chat template of a reranker must write the messages with the roles "query" '
                'and "document"; change --chat-template'
            )

    def render(
        self, queries: list[str], documents: list[str], instruction: str | None
    ) -> list[str]:
        """Returns the prompt for each query and its document."""
        system = [{"role": "system", "content": instruction}] if instruction else []
        chats = [
            [*system, {"role": "query", "content": query}, {"role": "document", "content": text}]
            for query, text in zip(queries, documents, strict=True)
        ]
        variables = {"instruction": instruction} if instruction else {}
        try:
            prompts: list[str] = self._tokenizer.apply_chat_template(
                chats, chat_template=self._source, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"the chat template cannot render a query and a document: {error}"
            raise InvalidRequestError(message) from None
        return prompts


def find_pair_template(
    tokenizer: Any, source: str | None, from_flag: bool, model: ModelConfig
) -> PairTemplate | None:
    """Returns a reranker's template, if it has one. `source` is the model's chat template."""
    if source and (from_flag or _NAMES_A_ROLE.search(source)):
        return PairTemplate(tokenizer, source)
    if model.model_type == "qwen3" and model.pooling and model.pooling.from_tokens:
        return PairTemplate(tokenizer, _QWEN3)
    return None

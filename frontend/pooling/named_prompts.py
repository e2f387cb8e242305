"""Chooses which of a model's named prompts, such as "query: ", goes before a call's texts."""

from headrace.checkpoint.pooling.config import PoolingConfig
from headrace.errors import InvalidRequestError
from headrace.pooling import PoolingParams

# Models and clients have several names for each side of a search.
_SYNONYMS = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


def choose_prompt(pooling: PoolingConfig, params: PoolingParams, input_type: str | None) -> str:
    """Returns the prompt that the call names, else the one for `input_type`, else the default."""
    prompts = pooling.prompts
    if (name := params.prompt_name) is not None:
        if name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            message = f"prompt_name {name!r} is not one of this model's prompts; it has {known}"
            raise InvalidRequestError(message, "prompt_name")
        return prompts[name]
    synonyms = next((names for names in _SYNONYMS if input_type in names), ())
    if found := [prompts[each] for each in (input_type, *synonyms) if each in prompts]:
        return next(filter(None, found), "")  # sentence-transformers saves unused ones as "".
    return "" if pooling.default_prompt_name is None else prompts[pooling.default_prompt_name]

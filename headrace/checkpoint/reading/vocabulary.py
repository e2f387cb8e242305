"""Reads token ids from tokenizer.json, without loading the tokenizer, which would be slow."""

from pathlib import Path
from typing import Any

from headrace.checkpoint.reading.json_files import read_json
from headrace.errors import StartupError


def find_token(folder: Path, token: str) -> int:
    """Returns the id of a token whose logit is to give a reranker's score."""
    ids = _read_token_ids(folder, read_json(folder / "tokenizer_config.json", required=False))
    if token not in ids:
        raise StartupError(
            f"the score is to come from the token {token!r}, which the tokenizer lacks; name "
            "others with classifier_from_token in --hf-overrides"
        )
    return ids[token]


def _read_token_ids(folder: Path, settings: dict[str, Any]) -> dict[Any, int]:
    """Returns the id of each token. `settings` are the contents of tokenizer_config.json."""
    tokenizer = read_json(folder / "tokenizer.json")
    try:
        ids: dict[Any, int] = tokenizer["model"]["vocab"]
        if isinstance(ids, list):  # Unigram lists its pieces in id order.
            ids = {piece: token for token, (piece, _) in enumerate(ids)}
        ids |= {added["content"]: added["id"] for added in tokenizer.get("added_tokens", [])}
        added_later = settings.get("added_tokens_decoder", {})
        ids |= {added["content"]: int(token) for token, added in added_later.items()}
        if not ids:
            raise ValueError("it is empty")
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{folder / 'tokenizer.json'} has no vocabulary: {error!r}") from None
    return ids


def read_vocabulary(folder: Path, vocab_size: int, listed_eos: object) -> dict[str, Any]:
    """Returns `token_count` and `eos_token_ids`, which are the tokenizer's and `listed_eos`."""
    settings = read_json(folder / "tokenizer_config.json", required=False)
    ids = _read_token_ids(folder, settings)
    token_count = min(max(ids.values()) + 1, vocab_size)

    eos_token = settings.get("eos_token")
    eos_token = eos_token["content"] if isinstance(eos_token, dict) else eos_token
    eos_ids: list[Any] = [ids.get(eos_token)]
    eos_ids += listed_eos if isinstance(listed_eos, list) else [listed_eos]
    usable = (token for token in eos_ids if token is not None and 0 <= token < token_count)
    return {"token_count": token_count, "eos_token_ids": list(dict.fromkeys(usable))}

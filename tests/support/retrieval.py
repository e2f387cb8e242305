"""A trained embedder and a trained reranker, for the tests of the pooling routes."""

import functools
from pathlib import Path

from huggingface_hub import hf_hub_download

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_STEMS = {
    EMBEDDER: [
        "modules",
        "sentence_bert_config",
        "config_sentence_transformers",
        "1_Pooling/config",
    ],
    RERANKER: [],
}


@functools.cache
def hub_folder(name):
    """Returns the folder of one of the two models. Its files are downloaded by name."""
    for stem in ("config", "tokenizer", "tokenizer_config", *_STEMS[name]):
        hf_hub_download(name, f"{stem}.json")
    return Path(hf_hub_download(name, "model.safetensors")).parent

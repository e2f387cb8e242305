"""In-process frontends for an embedder and a reranker, both with BERT's tokenizer."""

import pytest

from tests.frontend.pooling.in_process import EMBEDS, SCORES, InProcess
from tests.support.retrieval import EMBEDDER, RERANKER, hub_folder


@pytest.fixture(scope="session")
def embedder():
    prompts = {"query": "query: ", "document": "", "passage": "passage: "}
    return InProcess(hub_folder(EMBEDDER), EMBEDS | {"prompts": prompts, "include_prompt": False})


@pytest.fixture(scope="session")
def reranker():
    return InProcess(hub_folder(RERANKER), SCORES)

"""The pooling routes' replies have vLLM's and Cohere's forms, and their refusals name the cause."""

import asyncio
import json
from base64 import b64decode

import numpy as np
import pytest

from headrace.frontend.api.pooling.vectors import encode_vectors
from tests.frontend.pooling.in_process import EMBEDS, SCORES, InProcess, made_up
from tests.support.retrieval import EMBEDDER, RERANKER, hub_folder

EMBED = "/v1/embeddings"
TEXTS = [f"text number {index}" for index in range(700)]
LONG = "word " * 63


def answers(frontend, size):
    return np.stack([made_up(request.prompt, size) for request in frontend.engine.submitted])


def test_floats_and_base64_are_the_engines_numbers(embedder):
    fields = {"input": TEXTS, "dimensions": 4, "normalize": False, "priority": 3, "user": "u"}
    reply = embedder.ask(EMBED, model="pooler", **fields)
    data, expected = reply.pop("data"), answers(embedder, 4)
    assert [(item["index"], item["object"]) for item in data] == [
        (i, "embedding") for i in range(700)
    ]
    assert np.array_equal(np.float32([item["embedding"] for item in data]), expected)
    tokens = sum(len(request.prompt) for request in embedder.engine.submitted)
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    assert (reply["object"], reply["model"]) == ("list", "pooler")
    first = embedder.engine.submitted[0]
    assert (first.priority, first.pooling.use_activation) == (3, False)
    data = embedder.ask(EMBED, encoding_format="base64", **fields)["data"]
    assert b"".join(b64decode(item["embedding"]) for item in data) == expected.tobytes()


def test_any_float32_is_printed_so_that_it_reads_back_the_same():
    bits = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32)
    edges = (np.arange(255, dtype=np.uint32)[:, None] << 23) + np.uint32([0, 1, 2**23 - 1])
    tens = np.float32(10.0 ** np.arange(-45, 39)).view(np.int32)[:, None] + np.int32([-1, 0, 1])
    values = np.concatenate([bits, edges.ravel(), tens.ravel().view(np.uint32)]).view(np.float32)
    values = values[np.isfinite(values)]
    [text] = encode_vectors(values[None], "float")
    assert np.float32(json.loads(bytes(text))).tobytes() == values.tobytes()


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking_puts_the_best_first(reranker, path):
    documents = [*TEXTS[:300], {"text": TEXTS[0], "id": 7}]
    results = reranker.ask(path, query="mill", documents=documents)["results"]
    scores = answers(reranker, 1)[:, 0]
    order = sorted(range(301), key=lambda index: -scores[index])
    assert [each["index"] for each in results] == order
    assert np.array_equal(np.float32([each["relevance_score"] for each in results]), scores[order])
    assert [each["document"]["text"] for each in results] == [TEXTS[i % 300] for i in order]
    top = reranker.ask(path, query="mill", documents=documents, top_n=2, return_documents=False)
    assert top["results"] == [
        {"index": each["index"], "relevance_score": each["relevance_score"]} for each in results[:2]
    ]


@pytest.mark.parametrize(
    "names",
    [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items")],
)
def test_scores_take_one_query_or_one_for_each_document(reranker, embedder, names):
    for frontend in (reranker, embedder):
        shared = frontend.ask("/score", **dict(zip(names, ("a", ["b", "a"]), strict=True)))["data"]
        each = frontend.ask("/v1/score", **dict(zip(names, (["a", "a"], ["b", "a"]), strict=True)))
        assert shared == each["data"] and shared[0]["score"] != shared[1]["score"]
    assert shared[1] == {"index": 1, "object": "score", "score": pytest.approx(1)}


def test_classification_names_the_likeliest_label():
    labels = ("bad", "fair", "good")
    frontend = InProcess(hub_folder(RERANKER), SCORES | {"size": 3, "labels": labels})
    data = frontend.ask("/classify", input=TEXTS[:20])["data"]
    for index, (item, row) in enumerate(zip(data, answers(frontend, 3), strict=True)):
        probs = pytest.approx(row.tolist())
        assert item == {
            "index": index,
            "label": labels[row.argmax()],
            "probs": probs,
            "num_classes": 3,
        }
    assert frontend.refusal("/rerank", query="a", documents=["b"])["code"] == "unsupported_task"


def test_coheres_embed_routes_cut_by_default(embedder):
    old = embedder.ask("/v1/embed", texts=["a", LONG + "end"], output_dimension=2)
    assert (old["response_type"], old["texts"][0]) == ("embeddings_floats", "a")
    assert np.array_equal(np.float32(old["embeddings"]), answers(embedder, 2))
    new = embedder.ask("/v2/embed", texts=["a", LONG + "end"], output_dimension=2)
    assert new["embeddings"] == {"float": old["embeddings"]}
    assert new["meta"]["billed_units"]["input_tokens"] == 3 + 64
    [start] = embedder.prompts("/v2/embed", texts=["a b c"], max_tokens=3, truncate="START")
    assert [start] == embedder.prompts("/v2/embed", texts=["c"], embedding_types=["base64"])


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (EMBED, {}, "input", "input or messages is required"),
        (EMBED, {"input": []}, "input", "must not be empty"),
        (EMBED, {"input": ""}, "input", "index 0 is empty"),
        (EMBED, {"input": [*TEXTS, ""], "truncate_prompt_tokens": -1}, "input", "700 is empty"),
        (EMBED, {"input": ["a", []]}, "input", "index 1 is empty"),
        (EMBED, {"input": " ", "add_special_tokens": False}, "input", "index 0 is empty"),
        (EMBED, {"input": [*TEXTS, LONG]}, "input", "index 700 has 65 tokens"),
        (EMBED, {"input": ["a", "a" * 9_000_000]}, "input", "index 1 is too long"),
        (EMBED, {"input": ["a", [101, 99999, 102]]}, "input", "index 1 holds the token id 99999"),
        (EMBED, {"input": [101, "a"]}, "input", "must be a text, a list"),
        (EMBED, {"input": ["a", None]}, "input", "[1]"),
        (EMBED, {"input": "a", "messages": []}, "messages", "cannot be combined"),
        (EMBED, {"input": "a", "tools": [{}]}, "tools", "is for messages"),
        (EMBED, {"messages": [{"role": "user", "content": "a"}]}, "messages", "no chat template"),
        (EMBED, {"input": "a", "dimensions": 9}, "dimensions", "between 1 and 8"),
        (EMBED, {"input": "a", "encoding_format": "bytes"}, "encoding_format", "bytes"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        (EMBED, {"input": "a", "prompt_name": "q"}, "prompt_name", "'query', 'document'"),
        (EMBED, {"input": [101, 102], "prompt_name": "query"}, "prompt_name", "only to texts"),
        (EMBED, {"input": "a", "instruction": "b"}, "instruction", "has a template"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "least 3"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "least 1"),
        (EMBED, {"input": "a", "normalize": True, "activation": False}, "use_activation", "agree"),
        (EMBED, {"input": "a", "priority": 2**63}, "priority", "between"),
        ("/v2/embed", {"texts": [LONG], "truncate": "NONE"}, "texts", "index 0 has 65"),
        ("/v2/embed", {"texts": ["a"], "embedding_types": ["int8"]}, "embedding_types", "int8"),
        ("/v2/embed", {"texts": ["a"], "output_dimension": 0}, "output_dimension", "between"),
        ("/classify", {"input": "a"}, "model", "does not classify"),
    ],
)
def test_an_embedder_refuses_by_name(embedder, path, body, param, words):
    error = embedder.refusal(path, **body)
    assert error["param"] == param and words in error["message"], error


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/rerank", {"documents": ["a"]}, "query", "required"),
        ("/rerank", {"query": "", "documents": ["a"]}, "query", "is empty"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "must not be empty"),
        ("/rerank", {"query": "a", "documents": ["b", ""]}, "documents", "index 1 is empty"),
        ("/rerank", {"query": "a", "documents": ["b", LONG]}, "documents", "67 tokens with its"),
        ("/rerank", {"query": "a", "documents": ["b", {"title": "c"}]}, "documents", "index 1"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "at least 0"),
        (
            "/rerank",
            {"query": "a", "documents": ["b"], "rank_fields": ["x"]},
            "rank_fields",
            "text",
        ),
        ("/rerank", {"query": "a", "documents": ["b"], "dimensions": 1}, "dimensions", "only to"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, "text_1", "each of the 1 in text_2"),
        ("/score", {"text_1": [], "text_2": "c"}, "text_1", "one text"),
        ("/score", {"text_1": "a", "queries": "a", "items": "c"}, "queries", "cannot be combined"),
        (EMBED, {"input": "a"}, "model", "does not embed"),
    ],
)
def test_a_reranker_refuses_by_name(reranker, path, body, param, words):
    error = reranker.refusal(path, **body)
    assert error["param"] == param and words in error["message"], error


def test_listed_dimensions_and_the_size_of_a_reply_are_checked_before_any_work():
    settings = {"size": 2**20, "matryoshka_dimensions": (32, 64)}
    frontend = InProcess(hub_folder(EMBEDDER), EMBEDS | settings)
    assert "one of 32, 64" in frontend.refusal(EMBED, input="a", dimensions=48)["message"]
    assert frontend.refusal(EMBED, input=TEXTS)["code"] == "reply_too_large"
    assert len(frontend.ask(EMBED, input=TEXTS, dimensions=32)["data"]) == 700


def test_a_query_overtakes_a_corpus(embedder):
    async def both():
        corpus = asyncio.create_task(embedder.post(EMBED, input=TEXTS * 8))
        while not embedder.engine.submitted:
            await asyncio.sleep(0.001)
        await embedder.post(EMBED, input=[101, 102])
        assert len(embedder.engine.submitted) < len(TEXTS) * 4
        return await corpus

    embedder.engine.submitted.clear()
    assert len(asyncio.run(both()).json()["data"]) == len(TEXTS) * 8

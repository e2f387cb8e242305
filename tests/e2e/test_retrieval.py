"""One real server with a chat model, a trained embedder and a trained reranker."""

import asyncio
import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from headrace import AsyncClient, Client, GenerationError, InvalidRequestError, launch
from headrace.cli import app
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.http import get
from tests.support.paths import ROOT
from tests.support.retrieval import EMBEDDER, RERANKER, hub_folder

QUERY = "What turns the wheel of a mill?"
TEXTS = [
    "Cats sleep for most of the day.",
    "Water from the river turns the mill's wheel, which drives the stones. " * 9,
    "Ünïcode, 鰻 and 🦜",
    "The ferry leaves at seven.",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    chat = short_vocab_checkpoint(tmp_path_factory.mktemp("chat"), max_position_embeddings=2048)
    folders = {"chat": chat, EMBEDDER: hub_folder(EMBEDDER), RERANKER: hub_folder(RERANKER)}
    models = [{"model": str(path), "served_model_name": name} for name, path in folders.items()]
    with launch(models=models, dtype="float32", threads=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(server):
    with Client(server.socket) as connected:
        yield connected


@pytest.fixture(scope="module")
def vectors():
    """What sentence-transformers gives for `TEXTS`: the normalized mean of the hidden states."""
    folder = hub_folder(EMBEDDER)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        states = [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack([each.mean(0) for each in states])).numpy()


@pytest.fixture(scope="module")
def scores():
    folder = hub_folder(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    pairs = AutoTokenizer.from_pretrained(folder)(
        [QUERY] * 4, TEXTS, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        return model(**pairs).logits[:, 0].tolist()


def test_openais_client_gets_the_vectors_of_transformers(server, vectors):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as sdk:
        for options in ({}, {"encoding_format": "float"}):
            reply = sdk.embeddings.create(model=EMBEDDER, input=TEXTS, **options)
            np.testing.assert_allclose([item.embedding for item in reply.data], vectors, atol=1e-5)
        [item] = sdk.embeddings.create(model=EMBEDDER, input=TEXTS[0], dimensions=32).data
        cut = vectors[0, :32]
        np.testing.assert_allclose(item.embedding, cut / np.linalg.norm(cut), atol=1e-5)
        with pytest.raises(openai.BadRequestError, match=r"256 tokens.*index 1 has 302"):
            sdk.embeddings.create(model=EMBEDDER, input=["a", "a " * 300])
        with pytest.raises(openai.BadRequestError, match=f"does not embed.*{EMBEDDER}"):
            sdk.embeddings.create(model="chat", input="a")


def test_the_client_library_does_each_task(client, vectors, scores):
    np.testing.assert_allclose(client.embed(TEXTS), vectors, atol=1e-5)
    assert client.score(QUERY, TEXTS) == pytest.approx(scores, abs=1e-3)
    [best] = client.rerank(QUERY, iter(TEXTS), top_n=1)
    assert (best.index, best.document) == (1, TEXTS[1])
    cosines = client.score(TEXTS[::-1], TEXTS, model=EMBEDDER)
    assert cosines == pytest.approx((vectors[::-1] * vectors).sum(1).tolist(), abs=1e-5)
    [label] = client.classify("a")
    assert label.label == "LABEL_0" and len(label.probs) == 1
    pooled = client.pool("embed", TEXTS[0], return_token_ids=True)
    assert pooled.prompt_tokens == [10] and pooled.prompt_token_ids[0][0] == 101
    np.testing.assert_allclose(client.embed(pooled.prompt_token_ids), vectors[:1], atol=1e-5)
    with pytest.raises(InvalidRequestError, match="documents at index 1 is empty"):
        client.rerank(QUERY, ["a", ""])
    with pytest.raises(InvalidRequestError, match="input is not valid"):
        client.embed(["a", None])


def test_the_async_client_does_them_together_and_can_abort(server, vectors, scores):
    async def run():
        async with AsyncClient(server.socket) as client:
            alone = asyncio.gather(*map(client.embed, TEXTS))
            ranked, labels = await asyncio.gather(
                client.rerank(QUERY, TEXTS), client.classify(TEXTS)
            )
            np.testing.assert_allclose(np.concatenate(await alone), vectors, atol=1e-5)
            assert [each.score for each in ranked] == pytest.approx(sorted(scores)[::-1], abs=1e-3)
            assert len(labels) == 4
            corpus = asyncio.create_task(client.embed(TEXTS[:1] * 3000))
            await asyncio.sleep(0)
            client.abort()
            with pytest.raises(GenerationError, match="aborted"):
                await corpus

    asyncio.run(run())


def test_a_batch_file_mixes_routes_and_resumes(server, vectors, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS[0]},
        "/rerank": {"query": QUERY, "documents": TEXTS},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        "/classify": {"input": ""},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    target = tmp_path / "out.jsonl"
    command = ["batch", str(source), str(target), "--base-url", server.url]
    runs = [CliRunner().invoke(app, command) for _ in range(2)]
    assert [run.exit_code for run in runs] == [3, 3]
    assert "3 of 4 are already answered" in runs[1].stderr and "is empty" in runs[1].stderr
    embedded, ranked, chatted, _ = (
        json.loads(line)["response"]["body"] for line in target.read_text().splitlines()
    )
    np.testing.assert_allclose(embedded["data"][0]["embedding"], vectors[0], atol=1e-5)
    assert (ranked["results"][0]["index"], chatted["model"]) == (1, "chat")


def test_the_example_finds_the_file_that_answers(server, tmp_path, monkeypatch, capsys):
    for name, text in zip(("cats.txt", "mill.md", "odd.txt", "ferry.TXT"), TEXTS, strict=True):
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    arguments = [str(tmp_path), QUERY, "When does the boat go?", "--socket", server.socket]
    monkeypatch.setattr(sys, "argv", ["ask_folder.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "ask_folder.py"))["client"].close()
    _, first, second = capsys.readouterr().out.split("Sources: ")
    assert first.startswith("mill.md") and second.startswith("ferry.TXT")


def test_a_killed_worker_loses_no_request(server, client, vectors):
    def status():
        return get(f"{server.url}/status", params={"model": EMBEDDER}).json()

    before = status()
    [worker] = [each["pid"] for each in before["processes"] if each["role"] == "worker"]
    with (
        ThreadPoolExecutor() as pool,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as sdk,
    ):
        over_http = pool.submit(sdk.embeddings.create, model=EMBEDDER, input=TEXTS * 10)
        over_socket = pool.submit(client.embed, TEXTS * 10)
        while status()["steps"] < before["steps"] + 2:
            assert not over_socket.done(), over_socket.exception()
        psutil.Process(worker).kill()
        assert not (over_http.done() and over_socket.done())
        for rows in ([item.embedding for item in over_http.result().data], over_socket.result()):
            np.testing.assert_allclose(rows, np.tile(vectors, (10, 1)), atol=1e-5)
    assert status()["worker_restarts"] == 1

"""Times Headrace through HTTP, and sentence-transformers in this process, on the same texts.

python scripts/time_embeddings.py sentence-transformers/all-MiniLM-L6-v2
python scripts/time_embeddings.py bert-large --dtype float16
python scripts/time_embeddings.py qwen3-0.6b --dtype bfloat16

The model is a folder, a name on the hub, or one of the two shapes, which get random weights. The
script starts its own server, and needs `pip install sentence-transformers`. Both sides go from
texts to a float32 array. They take turns, and each round has new texts, so no cache helps either.
"""

import argparse
import asyncio
import random
import tempfile
import time
from base64 import b64decode
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

from headrace import launch
from headrace.bench.texts import random_texts
from headrace.client.http_client import HttpClient, read_error

TOKENS = 20, 500
# Each shape has its model type, pooling mode, default tokenizer and sizes.
SHAPES: dict[str, tuple[str, str, str, dict[str, int]]] = {
    "bert-large": (
        "bert",
        "cls",
        "google-bert/bert-base-uncased",
        {"num_hidden_layers": 24, "intermediate_size": 4096},
    ),
    "qwen3-0.6b": (
        "qwen3",
        "lasttoken",
        "Qwen/Qwen3-Embedding-0.6B",
        {
            "num_hidden_layers": 28,
            "intermediate_size": 3072,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "vocab_size": 151669,
        },
    ),
}


def save_shape(name: str, tokenizer: str | None, dtype: str, folder: Path) -> str:
    """Saves a model of one of the shapes, with random weights, as sentence-transformers would."""
    model_type, mode, own_tokenizer, sizes = SHAPES[name]
    config = AutoConfig.for_model(model_type, hidden_size=1024, num_attention_heads=16, **sizes)
    AutoModel.from_config(config, dtype=dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer or own_tokenizer).save_pretrained(folder)
    stages = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files: dict[str, object] = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(stages.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 1024, "pooling_mode": mode},
        "sentence_bert_config.json": {"max_seq_length": 512},
    }
    (folder / "1_Pooling").mkdir()
    for path, content in files.items():
        (folder / path).write_bytes(msgspec.json.encode(content))
    return str(folder)


def embed_over_http(url: str, args: argparse.Namespace, texts: list[str]) -> Any:
    """Returns the texts' embeddings, from `--streams` requests at a time."""
    starts = iter(range(0, len(texts), args.request_texts))
    parts: dict[int, list[Any]] = {}
    fields = {"encoding_format": args.encoding, "truncate_prompt_tokens": -1}

    async def stream(client: HttpClient) -> None:
        for start in starts:
            body = msgspec.json.encode(
                {"input": texts[start : start + args.request_texts]} | fields
            )
            status, reply = await client.post("/v1/embeddings", body)
            if status != 200:
                raise SystemExit(read_error(reply)[0])
            parts[start] = [
                to_array(item["embedding"]) for item in msgspec.json.decode(reply)["data"]
            ]

    async def run() -> None:
        async with HttpClient(url, None) as client:
            await asyncio.gather(*(stream(client) for _ in range(args.streams)))

    asyncio.run(run())
    return np.stack([row for start in sorted(parts) for row in parts[start]])


def to_array(embedding: str | list[float]) -> Any:
    if isinstance(embedding, str):
        return np.frombuffer(b64decode(embedding), "<f4")
    return np.array(embedding, np.float32)


def least_cosine(one: Any, other: Any) -> float:
    one, other = (torch.tensor(each, dtype=torch.float64) for each in (one, other))
    return float(torch.cosine_similarity(one, other).min())


def compare(sides: dict[str, Callable[[list[str]], Any]], count: int, rounds: int) -> None:
    """Prints each side's best rate, and how Headrace, which is the first, compares."""
    rng, best, cosine = random.Random(0), dict.fromkeys(sides, 0.0), 1.0
    for embed in sides.values():
        embed(random_texts(rng, max(count // 4, 1), TOKENS))
    for _ in range(rounds):
        texts, results = random_texts(rng, count, TOKENS), []
        for name, embed in sides.items():
            time.sleep(1)  # Lets the other side's threads stop spinning.
            started = time.perf_counter()
            results.append(embed(texts))
            best[name] = max(best[name], count / (time.perf_counter() - started))
        cosine = min(cosine, least_cosine(results[0], results[1]))
    for name, rate in best.items():
        print(f"{name:42}{rate:10,.1f} texts/s")
    ours, *theirs = best.values()
    print(f"Ratio to the best of the others: {ours / max(theirs):.2f}. Least cosine: {cosine:.7f}.")


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help=f"a folder, a name on the hub, or {' or '.join(SHAPES)}")
    parser.add_argument("--tokenizer", help="another tokenizer for a shape, by name or folder")
    parser.add_argument("--dtype", default="float16" if has_gpu else "float32")
    parser.add_argument("--texts", type=int, default=16384 if has_gpu else 256, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=8 if has_gpu else 4)
    parser.add_argument("--request-texts", type=int, default=64 if has_gpu else 16)
    parser.add_argument("--encoding", choices=["base64", "float"], default="base64")
    parser.add_argument(
        "--batch-sizes",
        type=int,
        nargs="+",
        default=[32, 128, 512] if has_gpu else [8, 32],
        help="those to try for sentence-transformers",
    )
    args = parser.parse_args()

    device = "cuda" if has_gpu else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        model = args.model
        if model in SHAPES:
            model = save_shape(model, args.tokenizer, args.dtype, Path(folder))
        peer = SentenceTransformer(model, device=device, model_kwargs={"dtype": args.dtype})
        flags = {"gpu_memory_utilization": 0.5} if has_gpu else {}  # The peer needs room too.
        with launch(model, device=device, dtype=args.dtype, **flags) as cluster:
            sides: dict[str, Callable[[list[str]], Any]] = {
                f"Headrace through HTTP, as {args.encoding}": partial(
                    embed_over_http, cluster.url, args
                )
            }
            for size in args.batch_sizes:
                name = f"sentence-transformers, batches of {size}"
                sides[name] = partial(peer.encode, batch_size=size)
            compare(sides, args.texts, args.rounds)


if __name__ == "__main__":
    main()

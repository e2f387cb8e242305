"""Times the first token of long conversations that come back from the tier in host memory.

python scripts/time_returns.py http://127.0.0.1:8000

It sends a few long prompts, pushes them off the device with many short requests, and then sends
each again with a short new turn.
"""

import argparse
import json
import random
import re
import time
from urllib.request import Request, urlopen

CONVERSATIONS, TURN_TOKENS, SHORT_TOKENS = 3, 64, 400


def random_tokens(count: int) -> list[int]:
    return random.choices(range(300, 30000), k=count)


def complete(url: str, prompts: list[list[int]]) -> float:
    """Returns the milliseconds until every prompt has its first token."""
    body = json.dumps({"prompt": prompts, "max_tokens": 1})
    request = Request(f"{url}/v1/completions", body.encode(), {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urlopen(request) as reply:
        reply.read()
    return 1000 * (time.perf_counter() - started)


def read_metric(url: str, pattern: str) -> int:
    """Returns the number that follows `pattern` on the server's page of metrics."""
    with urlopen(f"{url}/metrics") as reply:
        [number] = re.findall(rf"{pattern}([\d.e+]+)", reply.read().decode())
    return int(float(number))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--tokens", type=int, default=24000, help="in each conversation")
    parser.add_argument(
        "--short-tokens",
        type=int,
        help="in all the short requests (default: as many as the KV cache holds). A hybrid needs "
        "far fewer, because each request also has a recurrent state",
    )
    args = parser.parse_args()

    prompts = [random_tokens(args.tokens) for _ in range(CONVERSATIONS)]
    computed = [complete(args.url, [prompt]) for prompt in prompts]
    short_tokens = args.short_tokens or read_metric(args.url, 'kv_cache_size_tokens="')
    complete(args.url, [random_tokens(SHORT_TOKENS) for _ in range(short_tokens // SHORT_TOKENS)])
    host_hits = r"headrace:host_cache_hits_total\{.*\} "
    for prompt, first in zip(prompts, computed, strict=True):
        before = read_metric(args.url, host_hits)
        again = complete(args.url, [prompt + random_tokens(TURN_TOKENS)])
        loaded = read_metric(args.url, host_hits) - before
        print(
            f"computed in {first:.0f} ms, and back in {again:.0f} ms ({again / first:.2f}), "
            f"with {loaded} tokens from the host"
        )


if __name__ == "__main__":
    main()

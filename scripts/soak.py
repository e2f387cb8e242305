"""Looks for memory leaks in a server, and for costs that grow faster than the work.

python scripts/soak.py MODEL [--requests 20000] [--seed 0]
python scripts/soak.py MODEL --returns 3000 [--kv-offloading-size 0.25]

It first prints each process's memory over many requests. It then prints each process's CPU seconds
for three kinds of job, at a usual size and at ten times that size. Only the worker's attention
should grow faster than the job, since it is quadratic in the prompt.

With `--returns`, it instead sends that many turns of conversations that come and go, and together
outgrow both the KV cache and its tier in host memory. The worker's memory should level off.

The model needs a context of 10,016 tokens. A tiny one shows the server's own work best.
"""

import argparse
import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import aiohttp
import msgspec
import psutil  # type: ignore[import-untyped]

from headrace import AsyncClient, SamplingParams, launch

KV_CACHE_TOKENS = 16384
STREAMS = 32
REPORTS = 10
COST_SECONDS = 2.0  # A job is repeated for this much CPU time, since the kernel counts in ticks.
TURN_TOKENS = 200
TURNS = 6
LETTERS = "etaoinshrdlu"


class Soak:
    """Sends random load to one server, and measures its processes."""

    def __init__(self, client: AsyncClient, http: aiohttp.ClientSession, seed: int) -> None:
        self.client, self.http, self.rng = client, http, random.Random(seed)
        self.processes: dict[str, psutil.Process] = {}

    async def status(self) -> dict[str, Any]:
        async with self.http.get("/status") as reply:
            status: dict[str, Any] = await reply.json()
            return status

    def word(self, length: int) -> str:
        return "".join(self.rng.choices(LETTERS, k=length))

    def text(self, words: int) -> str:
        return " ".join(self.word(4) for _ in range(words))

    async def request(self) -> None:
        """Sends one random request, through the client or over HTTP, and aborts one in ten.

        Its prompt, stop string and grammar are new each time, so an unbounded cache would grow.
        """
        rng, word = self.rng, self.word(8)
        schema = {"type": "object", "properties": {word: {"type": "integer"}}}
        options: list[dict[str, Any]] = [
            {"temperature": 0},
            {"top_k": 20, "repetition_penalty": 1.2, "bad_words": [word]},
            {"n": 2, "stop": [word, "e"]},
            {"logprobs": 2, "cache_salt": word},
            {"structured_outputs": {"regex": f"{word}[a-z ]+"}},
            {"structured_outputs": {"json": schema}},
        ]
        fields = rng.choice(options) | {"max_tokens": rng.randint(2, 8)}
        prompt, aborted = self.text(rng.randint(4, 24)), rng.random() < 0.1
        if rng.random() < 0.5:
            async for _ in self.client.stream(prompt, msgspec.convert(fields, SamplingParams)):
                if aborted:
                    break
            return
        path, body = "/v1/completions", fields | {"prompt": prompt}
        if "logprobs" not in fields and rng.random() < 0.5:
            paths = ["/v1/chat/completions"]
            if "n" not in fields:  # Anthropic's API has no such field.
                paths.append("/v1/messages")
            path = rng.choice(paths)
            body = fields | {"messages": [{"role": "user", "content": prompt}]}
        body["stream"] = aborted or rng.random() < 0.5
        async with self.http.post(path, json=body) as reply:
            await (reply.content.readline() if aborted else reply.read())
            if aborted:
                reply.close()

    async def send(self, count: int) -> None:
        """Sends `count` requests, `STREAMS` at a time."""
        queue = iter(range(count))

        async def stream() -> None:
            for _ in queue:
                await self.request()

        await asyncio.gather(*(stream() for _ in range(STREAMS)))

    async def report_memory(self, requests: int) -> None:
        """Prints each process's resident memory at intervals, once the KV cache has been filled."""
        while (await self.status())["prompt_tokens"] < 4 * KV_CACHE_TOKENS:
            await self.send(STREAMS * 8)
        print_row("RSS in MiB after", *self.processes)
        for report in range(REPORTS + 1):
            await self.send(requests // REPORTS if report else 0)
            sizes = (each.memory_info().rss / 2**20 for each in self.processes.values())
            print_row(f"{requests // REPORTS * report:,} requests", *(f"{x:.1f}" for x in sizes))

    async def report_returns(self, requests: int) -> None:
        """Prints the memory and the hits of each tier while ever more conversations take turns."""
        prompts: list[list[int]] = []
        params = SamplingParams(max_tokens=2, temperature=0)

        async def stream(queue: Iterator[int]) -> None:
            for _ in queue:
                prompt = []
                if prompts and self.rng.random() < 0.75:  # Recent conversations are likelier.
                    prompt = prompts.pop(int(len(prompts) * self.rng.random() ** 0.5))
                prompt = prompt + self.rng.choices(range(3, 256), k=TURN_TOKENS)
                await self.client.generate([prompt], params, progress=False)
                if len(prompt) < TURNS * TURN_TOKENS:
                    prompts.append(prompt)

        print_row("RSS in MiB after", *self.processes, "host MiB", "device hits", "host hits")
        before = await self.status()
        for report in range(REPORTS + 1):
            queue = iter(range(requests // REPORTS if report else 0))
            await asyncio.gather(*(stream(queue) for _ in range(4)))
            status = await self.status()
            asked, cached, loaded = (
                status[f"{name}_tokens"] - before[f"{name}_tokens"]
                for name in ("prompt", "cached", "host_cached")
            )
            sizes = [each.memory_info().rss for each in self.processes.values()]
            print_row(
                f"{requests // REPORTS * report:,} turns",
                *(f"{size / 2**20:.1f}" for size in [*sizes, status["host_bytes_used"]]),
                *(f"{hits / max(asked, 1):.0%}" for hits in (cached - loaded, loaded)),
            )
            before = status

    async def send_long_prompt(self, tokens: int) -> None:
        params = SamplingParams(max_tokens=1, truncate_prompt_tokens=tokens)
        await self.client.generate(self.text(tokens // 2), params, progress=False)

    async def send_burst(self, requests: int) -> None:
        params = SamplingParams(max_tokens=2, temperature=0)
        calls = (
            self.client.generate(self.text(8), params, progress=False) for _ in range(requests)
        )
        await asyncio.gather(*calls)

    async def send_stop_strings(self, strings: int) -> None:
        stop = [self.word(12) for _ in range(strings)]
        params = SamplingParams(n=8, max_tokens=64, ignore_eos=True, stop=stop)
        await self.client.generate("Once", params, progress=False)

    async def cost(self, job: Callable[[int], Awaitable[None]], size: int) -> list[float]:
        """Returns each process's CPU seconds for one run of the job, followed by their sum."""

        def seconds() -> list[float]:
            return [sum(each.cpu_times()[:2]) for each in self.processes.values()]

        before, runs = seconds(), 0
        while sum(seconds()) - sum(before) < COST_SECONDS:
            await job(size)
            runs += 1
        spent = [(now - then) / runs for now, then in zip(seconds(), before, strict=True)]
        return [*spent, sum(spent)]

    async def report_costs(self) -> None:
        print_row("CPU seconds for", *self.processes, "all", "ratio")
        for name, job, usual in [
            ("prompt tokens", self.send_long_prompt, 1000),
            ("queued requests", self.send_burst, 1000),
            ("stop strings", self.send_stop_strings, 100),
        ]:
            small, large = await self.cost(job, usual), await self.cost(job, 10 * usual)
            print_row(f"{usual:,} {name}", *(f"{x:.4f}" for x in small))
            ratio = f"{large[-1] / small[-1]:.1f}"
            print_row(f"{10 * usual:,} {name}", *(f"{x:.4f}" for x in large), ratio)


def print_row(label: str, *cells: str) -> None:
    print(label.ljust(24), *(cell.rjust(11) for cell in cells), flush=True)


async def soak(args: argparse.Namespace) -> None:
    # On one thread, no CPU time goes to threads that spin while they wait.
    host = args.kv_offloading_size if args.returns else 0
    with launch(
        args.model, kv_cache_tokens=KV_CACHE_TOKENS, kv_offloading_size=host, threads=1
    ) as cluster:
        async with (
            aiohttp.ClientSession(cluster.url, raise_for_status=True) as http,
            AsyncClient(cluster.socket, timeout=60) as client,
        ):
            run = Soak(client, http, args.seed)
            listed = (await run.status())["processes"]
            run.processes = {each["role"]: psutil.Process(each["pid"]) for each in listed}
            if args.returns:
                return await run.report_returns(args.returns)
            await run.report_memory(args.requests)
            await run.report_costs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a name on the hub")
    parser.add_argument("--requests", type=int, default=20000)
    parser.add_argument("--returns", type=int, default=0, metavar="TURNS")
    parser.add_argument("--kv-offloading-size", type=float, default=0.25, metavar="GIB")
    parser.add_argument("--seed", type=int, default=0)
    asyncio.run(soak(parser.parse_args()))


if __name__ == "__main__":
    main()

"""Sends costly requests to a server, and measures what they do to an ordinary stream beside them.

python scripts/isolation.py [MODEL] [--only REGEX] [--memory-cap 8]

The server is started here, on loopback. For each case the script prints the stream's longest gap,
the frontend's peak memory, the peak of all the server's processes, and what the requests got. It
exits with 1 if a gap reaches 0.5 s, the frontend reaches 700 MB, or a request is neither served nor
clearly refused. The server is stopped if its memory passes the cap. This needs Linux, and
psutil from the test dependencies.
"""

import argparse
import http.client
import json
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil  # type: ignore[import-untyped]

from headrace import Client, HeadraceError, InvalidRequestError, launch

MAX_GAP_SECONDS = 0.5
MAX_FRONTEND_MB = 700
KEY = "isolation"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SENTENCE = "The river runs past the old mill, and the miller counts his sacks. "  # 17 tokens.
FAILED = "FAILED"

Case = tuple[str, Callable[[], list[str]]]
"""A name, and a function that sends the requests and returns what each got."""


def encode(**fields: object) -> bytes:
    return json.dumps(fields).encode()


def constrained(constraint: dict[str, object], **fields: object) -> bytes:
    return encode(**{"prompt": "Hi", "max_tokens": 1, "structured_outputs": constraint} | fields)


class Sender:
    """Sends the costly requests."""

    def __init__(self, url: str, client_socket: str) -> None:
        self.port = urlsplit(url).port or 80
        self.client_socket = client_socket

    def open(self, path: str, body: bytes | None) -> http.client.HTTPConnection:
        """Sends a request, and returns its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("GET" if body is None else "POST", path, body, {"x-api-key": KEY})
        return connection

    def post(self, path: str, body: bytes) -> str:
        """Returns "200", or the status and message of a refusal."""
        try:
            with closing(self.open(path, body)) as connection:
                reply = connection.getresponse()
                if reply.status != 200:
                    outcome = f"{reply.status} {json.load(reply)['error']['message'][:110]}"
                    return outcome if reply.status < 500 else f"{FAILED} {outcome}"
                end = b""
                while part := reply.read(1 << 20):
                    end = (end + part)[-1000:]
                whole = not reply.length and b'{"error"' not in end
                return "200" if whole else f"{FAILED} a reply that ends in {end[-100:]!r}"
        except (OSError, http.client.HTTPException) as error:
            return f"{FAILED} {error!r}"

    def posting(self, path: str, *bodies: bytes) -> Callable[[], list[str]]:
        """Returns a function that sends these bodies, eight at a time."""

        def send() -> list[str]:
            with ThreadPoolExecutor(8) as pool:
                return list(pool.map(partial(self.post, path), bodies))

        return send

    def keyless_bodies(self, size: int = 200_000_000) -> list[str]:
        """Sends eight GETs whose bodies lack their last byte."""
        outcomes, megabyte = [], bytes(1_000_000)
        with ExitStack() as stack:
            for path in ["/health", "/"] * 4:
                link = stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 10))
                head = f"GET {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {size + 1}\r\n\r\n"
                link.sendall(head.encode())
                try:
                    for _ in range(size // len(megabyte)):
                        link.sendall(megabyte)
                    outcomes.append(link.recv(12)[-3:].decode())
                except OSError as error:
                    outcomes.append(f"{FAILED} {error!r}")
        return outcomes

    def after_leavers(self, bodies: list[bytes]) -> list[str]:
        """Sends requests whose clients leave after a second, and then one with a small schema."""
        connections = [self.open(COMPLETIONS, body) for body in bodies]
        time.sleep(1)
        for connection in connections:
            connection.close()
        began = time.monotonic()
        outcome = self.post(COMPLETIONS, constrained({"json": {"enum": ["small", "schema"]}}))
        return [f"{outcome} for the next schema, after {time.monotonic() - began:.2f} s"]

    def described_schemas(self, description: bytes) -> list[str]:
        """Sends 40 different schemas that have this description."""

        def send(number: int) -> str:
            body = constrained({"json": {"const": number, "description": "@"}})
            before, after = body.split(b"@")
            return self.post(COMPLETIONS, b"".join([before, description, after]))

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(send, range(40)))

    def ids_by_socket(self, count: int) -> list[str]:
        """Has another process send token ids, since building them here would delay the stream."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return [pool.submit(detokenize_by_socket, self.client_socket, count).result()]


def detokenize_by_socket(address: str, count: int) -> str:
    try:
        with Client(address, timeout=60) as client:
            client.detokenize([300] * count)
    except HeadraceError as error:
        return str(error) if isinstance(error, InvalidRequestError) else f"{FAILED} {error!r}"
    return "served"


def adapter_bodies(folder: Path) -> Iterator[bytes]:
    """Yields requests to load an adapter with an endless regex, and one with a FIFO for weights."""
    for name, targets in ("regex", "(.*)*x"), ("fifo", ["q_proj"]):
        (path := folder / name).mkdir()
        config = encode(peft_type="LORA", r=8, lora_alpha=8, target_modules=targets)
        (path / "adapter_config.json").write_bytes(config)
        weights = path / "adapter_model.safetensors"
        if name == "fifo":
            os.mkfifo(weights)
        else:
            weights.write_bytes((2).to_bytes(8, "little") + b"{}")
        yield encode(lora_name=name, lora_path=str(path))


def one_of(number: int) -> bytes:
    """Returns a request whose schema is a `oneOf` of 1,000 objects."""
    names = [f"k{number}_{index}" for index in range(1000)]
    objects = [
        {"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]}
        for name in names
    ]
    return constrained({"json": {"oneOf": objects}})


def cases(sender: Sender, folder: Path) -> Iterator[Case]:
    """Yields each case once its bodies are built, so that building them is not measured."""
    posting = sender.posting
    yield "nothing", lambda: time.sleep(3) or []  # type: ignore[func-returns-value]
    yield "8 keyless bodies of 200 MB", sender.keyless_bodies
    # On a slow device, any step of 256 sequences is a long gap. This shows how long.
    body = encode(prompt="Hi", max_tokens=4, n=256, ignore_eos=True)
    yield "no grammar, n=256", posting(COMPLETIONS, body)
    grammar = "start: s\ns: s s | s s s | /[a-z ]/"
    body = constrained({"grammar": grammar}, max_tokens=60, n=256)
    yield "ambiguous grammar, n=256", posting(COMPLETIONS, body)
    body = constrained({"regex": "(a{1000}){1000}"}, max_tokens=60)
    yield "regex (a{1000}){1000}", posting(COMPLETIONS, body)
    echo = partial(encode, prompt=[SENTENCE * 300] * 27, n=4096, echo=True, max_tokens=0)
    yield "echo of 27 x 20 KB, n=4096", posting(COMPLETIONS, echo())
    yield "the same echo, streamed", posting(COMPLETIONS, echo(stream=True))
    for count, name in (50_000_000, "50M"), (4_100_000, "4.1M"):
        ids = b"[%b300]" % (b"300," * (count - 1))
        yield f"{name} ids as a prompt", posting(COMPLETIONS, b'{"prompt":%b}' % ids)
        yield f"{name} ids to /detokenize", posting("/detokenize", b'{"tokens":%b}' % ids)
    yield "50M ids over ZeroMQ", partial(sender.ids_by_socket, 50_000_000)
    for count, name in (5_000_000, "5M"), (390_000, "390,000"):
        keys = b"".join(b',"k%d":0' % number for number in range(count))
        yield f"{name} unknown keys", posting(COMPLETIONS, b'{"prompt":"Hi"%b}' % keys)
    for size in 50, 15:
        yield f"40 schemas of {size} MB", partial(sender.described_schemas, b"d" * size * 10**6)
    yield "8 oneOf schemas, then gone", partial(sender.after_leavers, list(map(one_of, range(8))))
    yield "adapters: regex, FIFO", posting("/v1/load_lora_adapter", *adapter_bodies(folder))
    # What users really send must be served. These ask for no output, which would measure the model.
    body = encode(prompt=SENTENCE * 60_000)
    yield "served: a million tokens", posting("/tokenize", body)
    schema = {
        "properties": {f"p{n}": {"type": "string", "description": SENTENCE} for n in range(9)}
    }
    functions = [{"name": f"tool_{n}", "parameters": schema} for n in range(500)]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = [{"role": "user", "content": "Hi"}]
    body = encode(messages=messages, tools=tools)
    yield "served: 500 tools", posting("/tokenize", body)
    body = encode(prompt=[f"{n}. {SENTENCE}" for n in range(100_000)], max_tokens=0, echo=True)
    yield "served: 100,000 prompts", posting(COMPLETIONS, body)


class Watcher:
    """Follows an ordinary stream and the server's memory, each on a thread."""

    def __init__(self, sender: Sender, cap_bytes: float) -> None:
        with closing(sender.open("/status", None)) as connection:
            listed = json.load(connection.getresponse())["processes"]
        pids = {each["role"]: each["pid"] for each in listed}
        self._frontend = Path(f"/proc/{pids['frontend']}")
        self._launcher = psutil.Process(pids["launcher"])
        self._last_token = time.monotonic()
        self._gap, self._server_bytes = 0.0, 0
        threading.Thread(target=self._stream, args=(sender,), daemon=True).start()
        threading.Thread(target=self._cap_memory, args=(cap_bytes,), daemon=True).start()

    def measure(self, send: Callable[[], list[str]]) -> tuple[list[str], float, float, float]:
        """Returns the outcomes, the longest gap, and the frontend's and server's peaks in MB."""
        time.sleep(0.5)
        (self._frontend / "clear_refs").write_text("5")  # Resets the kernel's record of the peak.
        self._gap, self._server_bytes = 0.0, 0
        outcomes = send()
        time.sleep(0.5)  # Clean-up counts too.
        [peak] = re.findall(r"VmHWM:\s*(\d+)", (self._frontend / "status").read_text())
        gap = max(self._gap, time.monotonic() - self._last_token)
        return outcomes, gap, int(peak) * 1024 / 1e6, self._server_bytes / 1e6

    def _stream(self, sender: Sender) -> None:
        """Reads one stream after another, so the wait for a first token counts as a gap too."""
        body = encode(prompt="Once upon a time", max_tokens=100, ignore_eos=True, stream=True)
        with suppress(OSError, http.client.HTTPException):
            while True:
                with closing(sender.open(COMPLETIONS, body)) as connection:
                    for line in connection.getresponse():
                        if b'"choices"' in line:
                            now = time.monotonic()
                            self._gap = max(self._gap, now - self._last_token)
                            self._last_token = now

    def _cap_memory(self, cap_bytes: float) -> None:
        while self._launcher.is_running():
            with suppress(psutil.Error):
                processes = [self._launcher, *self._launcher.children(recursive=True)]
                used = sum(process.memory_info().rss for process in processes)
                self._server_bytes = max(self._server_bytes, used)
                if used > cap_bytes:
                    print(f"{FAILED}: the server took {used / 1e9:.1f} GB", flush=True)
                    for process in processes:
                        process.kill()
            time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="a regex for the names of the cases to run")
    parser.add_argument("--memory-cap", type=float, default=8, help="in GB, for the whole server")
    args = parser.parse_args()

    flags = {"api_key": KEY, "allow_runtime_lora_updating": True, "kv_cache_tokens": 32768}
    passed = True
    with launch(args.model, **flags) as cluster, tempfile.TemporaryDirectory() as folder:
        sender = Sender(cluster.url, cluster.socket)
        watcher = Watcher(sender, args.memory_cap * 1e9)
        print(f"{'case':28} {'took':>7} {'gap':>7} {'frontend':>9} {'server':>9}  outcome")
        for name, send in cases(sender, Path(folder)):
            if not re.search(args.only, name):
                continue
            began = time.monotonic()
            outcomes, gap, frontend, server = watcher.measure(send)
            met = gap < MAX_GAP_SECONDS and frontend < MAX_FRONTEND_MB
            met &= not any(each.startswith(FAILED) for each in outcomes)
            met &= outcomes == ["200"] or not name.startswith("served")
            passed &= met
            counted = "; ".join(f"{n} x {each}" for each, n in Counter(outcomes).items())
            times = f"{time.monotonic() - began - 1:5.1f} s {gap:5.2f} s"
            memory = f"{frontend:6.0f} MB {server:6.0f} MB"
            print(f"{name:28} {times} {memory}  {'' if met else 'MISSED: '}{counted}", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()

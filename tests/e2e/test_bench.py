"""`headrace bench` measures a real cluster, and gives no figure for a server that misbehaves."""

import io
import json
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import httpx
import psutil
import pytest
from PIL import Image

from headrace import launch
from headrace.bench.figures import summarize
from headrace.bench.load import Trace
from headrace.bench.workloads import DEFAULT_PRESETS, PRESETS
from headrace.frontend.images.sources import read_data_url
from tests.support.checkpoints import seeded_checkpoint


def bench(url, *arguments):
    command = [sys.executable, "-m", "headrace", "bench", "--base-url", url, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def fake():
    """Answers each request with the events that `reply` makes of it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.seen.append((self.headers["authorization"], body))
            self.send_response(200)
            self.end_headers()
            if self.path == "/v1/embeddings":
                self.wfile.write(json.dumps(server.reply(body)).encode())
                return
            for event in server.reply(body):
                self.wfile.write(f": waiting\r\n\r\ndata:{json.dumps(event)}\r\n\r\n".encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def events(tokens):
    return [{"choices": [{}]}, {"choices": [], "usage": {"completion_tokens": tokens}}]


def test_the_default_presets_run_on_a_cluster_and_never_twice_from_its_cache(tmp_path):
    # With one head in one layer, attention over the longest preset takes little time.
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = seeded_checkpoint(tmp_path / "model", max_position_embeddings=16384, **shape)
    output, few = tmp_path / "figures.json", ("--streams", 1, "--requests", 1)
    with launch(str(folder), device="cpu") as cluster:
        for _ in range(2):
            assert bench(cluster.url, "cpu-solo", *few).returncode == 0
        status = httpx.get(f"{cluster.url}/status").json()
        assert status["cached_tokens"] == 0 and status["prompt_tokens"] == 4 * 128
        done = bench(f"{cluster.url}/v1/", *few, "--output", output)
        assert done.returncode == 0, done.stderr
        assert "404" in bench(cluster.url, "solo", "--model", "another").stderr
    figures = json.loads(output.read_text())
    assert list(figures) == DEFAULT_PRESETS
    for name, each in figures.items():
        assert f"\n{name} " in done.stdout
        assert 0 < each["first_token_ms"]["p50"] < each["request_ms"]["p99"]


def embeddings(count):
    return {"data": [{"embedding": ""}] * count, "usage": {"prompt_tokens": 100 * count}}


def test_every_other_preset_runs(fake):
    fake.reply = lambda body: (
        embeddings(len(body["input"])) if "input" in body else events(body["max_tokens"])
    )
    names = [name for name in PRESETS if name not in DEFAULT_PRESETS]
    done = bench(fake.url, *names, "--model", "m", "--requests", 1)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()[2:]] == names


def test_an_embedding_workload_counts_texts_and_needs_a_vector_for_each(fake, tmp_path):
    fake.reply = lambda body: embeddings(len(body["input"]))
    flags = "--model", "m", "--requests", 4, "--output", tmp_path / "figures.json"
    assert " texts/s" in bench(fake.url, "cpu-embed", *flags).stdout
    figures = json.loads(flags[-1].read_text())["cpu-embed"]
    assert figures["tokens_per_s"] == pytest.approx(100 * figures["texts_per_s"], rel=0.01)
    texts = [text for _, body in fake.seen for text in body["input"]]
    assert len(set(texts)) == 8 * 16 and all(20 <= len(text.split()) <= 500 for text in texts)
    fake.reply = lambda _: embeddings(3)
    assert "3 embeddings in place of 16" in bench(fake.url, "cpu-embed", *flags).stderr


def test_each_turn_of_a_conversation_extends_the_one_before(fake):
    fake.reply = lambda body: events(body["max_tokens"])
    done = bench(fake.url, "agent", "--streams", 1, "--requests", 2, "--model", "a", "--model", "b")
    assert done.returncode == 0, done.stderr
    _warm_up, *bodies = (body for _, body in fake.seen)
    assert len(bodies) == 16 and bodies[0]["prompt"][:16] != bodies[8]["prompt"][:16]
    for earlier, later in [*pairwise(bodies[:8]), *pairwise(bodies[8:])]:
        length = len(earlier["prompt"])
        assert later["prompt"][:length] == earlier["prompt"] and later["model"] == earlier["model"]
        assert 200 <= len(later["prompt"]) - length <= 1500


def test_screenshots_are_new_unless_the_workload_repeats_them():
    def screenshots(name):
        conversations = replace(PRESETS[name], requests=2, turns=2).conversations("", ["m"])
        return [
            [turn["content"][0]["image_url"]["url"] for turn in body["messages"][::2]]
            for bodies in conversations
            for body in bodies
        ]

    [first], [again, second], [third], _ = screenshots("screens")
    assert first == again and len({first, second, third, screenshots("image")[0][0]}) == 4
    assert Image.open(io.BytesIO(read_data_url(first))).size == (1920, 1080)
    assert len({url for urls in screenshots("reimage") for url in urls}) == 1


@pytest.mark.parametrize(("name", "different"), [("text", 8), ("retext", 1)])
def test_a_text_as_long_as_a_screenshot_stands_in_for_it(name, different):
    chats = PRESETS[name].conversations("", ["m"])
    texts = {body["messages"][0]["content"][0]["text"] for [body] in chats}
    assert [len(text.split()) for text in texts] == [1920 * 1088 // 32**2] * different


def test_requests_are_spread_over_models(fake):
    fake.reply = lambda body: events(body["max_tokens"])
    flags = "--streams", 18, "--requests", 30, "--rounds", 2, "--api-key", "k\n"
    done = bench(fake.url, "chat", *flags, "--model", "a", "--model", "b", "--model", "c")
    assert done.returncode == 0, done.stderr
    assert Counter(body["model"] for _, body in fake.seen) == dict.fromkeys("abc", 6 + 20)
    assert {key for key, _ in fake.seen} == {"Bearer k"}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (events(3), "3 tokens in place of"),
        (events(3)[:1], "usage"),
        ([{"error": {"message": "out of memory"}}], "out of memory"),
        (["text"], "no usable answer"),
    ],
)
def test_a_wrong_reply_gives_no_figure(fake, reply, message):
    fake.reply = lambda _: reply
    done = bench(fake.url, "solo", "--model", "m")
    assert done.returncode == 1 and "solo" not in done.stdout
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


def test_readers_end_with_the_command(fake):
    asked, released = threading.Event(), threading.Event()
    fake.reply = lambda _: (asked.set(), released.wait(), [])[-1]
    command = [sys.executable, "-m", "headrace", "bench", "--base-url", fake.url, "--model", "m"]
    with subprocess.Popen(command) as running:
        assert asked.wait(60)
        readers = psutil.Process(running.pid).children()
        running.terminate()
    released.set()
    assert readers and not any(reader.is_running() for reader in readers)


def test_bad_arguments_are_named(fake, tmp_path):
    assert "no workload is named sol" in bench(fake.url, "sol").stderr
    assert "--output" in bench(fake.url, "--output", tmp_path / "absent" / "x.json").stderr
    assert "not a valid URL" in bench("127.0.0.1:99999").stderr
    assert "501" in bench(fake.url).stderr


def test_figures():
    traces = [Trace(10 + i / 100, [10.5 + i / 50, 13, 14], tokens=4) for i in range(100)]
    figures = summarize(traces)
    assert figures.tokens_per_s == 100
    assert figures.first_token_ms == {"p50": 1000, "p90": 1400, "p99": 1490}
    assert figures.gap_ms["p50"] == 1000 and figures.gap_ms["p99"] == 2480
    assert figures.request_ms["p99"] == 4000

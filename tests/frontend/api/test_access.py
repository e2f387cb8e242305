"""Tests the API key on every route and over TCP, and the limits on what a client can use up."""

import socket
from urllib.parse import urlsplit

import psutil
import pytest
import zmq

from headrace import Client, SamplingParams, ServerUnavailableError, StartupError, launch
from headrace.frontend.limits.sizes import BODY
from headrace.frontend.outputs.generation import MAX_UNREAD
from headrace.ipc.client_messages import Generate, Ping
from headrace.ipc.curve import derive_keys
from headrace.ipc.scheduler_messages import Abort, Output, Submit
from headrace.results import Logprobs
from tests.frontend.scripted import RawClient, ScriptedFrontend
from tests.support.checkpoints import copy_model, short_vocab_checkpoint, smol_folder
from tests.support.clusters import run_in_new_processes
from tests.support.http import Api, read_reply

pytestmark = pytest.mark.slow  # Most of these tests start a frontend of their own.

KEY = "open-sesame"
GETS = ["/v1/models", "/status", "/metrics", "/version", "/tokenizer_info"]
POSTS = ["/tokenize", "/detokenize", "/v1/completions", "/v1/chat/completions", "/v1/responses"]
POSTS += ["/v1/messages", "/v1/messages/count_tokens"]
POSTS += ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"]


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A real cluster with two API keys, whose ZeroMQ socket is on TCP."""
    flags = {"api_key": [KEY, "second"], "socket": "tcp://127.0.0.1:0"}
    flags["allow_runtime_lora_updating"] = True
    with launch(
        short_vocab_checkpoint(tmp_path_factory.mktemp("model")), kv_cache_tokens=512, **flags
    ) as cluster:
        yield cluster


def test_the_key_guards_every_route_but_the_probes_and_the_consoles_files(locked):
    wrong = [{}, {"authorization": f"Bearer {KEY}x"}, {"x-api-key": "x"}, {"authorization": KEY}]
    with Api(locked) as api:
        for path in [
            *GETS,
            *POSTS,
            "/v1/models/x",
            "/no/such/route",
            "/health/",
            "/console/..%2fstatus",
        ]:
            method = "POST" if path in POSTS else "GET"
            assert {api.request(method, path, headers=each).status_code for each in wrong} == {401}
        for headers in ({"authorization": f"bearer {KEY}"}, {"x-api-key": KEY}):
            assert {api.get(path, headers=headers).status_code for path in GETS} == {200}
            assert {api.post(path, headers=headers).status_code for path in POSTS} == {400}
        assert all(api.get(path).is_success for path in ("/health", "/live", "/"))
        assert api.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert KEY not in api.get("/status", headers={"x-api-key": KEY}).text


@pytest.mark.parametrize(
    ("start", "status"), [("GET /health", 200), ("GET /", 200), ("POST /v1/completions", 401)]
)
def test_a_keyless_body_is_answered_at_once_and_never_kept(locked, start, status):
    with Api(locked) as api:
        processes = api.get("/status", headers={"x-api-key": KEY}).json()["processes"]
    [memory] = [psutil.Process(p["pid"]).memory_info for p in processes if p["role"] == "frontend"]
    before = memory().rss
    with socket.create_connection(("127.0.0.1", urlsplit(locked.url).port), 60) as connection:
        connection.sendall(f"{start} HTTP/1.1\r\ncontent-length: 50000000\r\n\r\n".encode())
        assert read_reply(connection)[0] == status
        connection.sendall(bytes(49_999_999))
        assert memory().rss - before < 10_000_000
        connection.sendall(b"xGET /live HTTP/1.1\r\n\r\n")
        assert read_reply(connection)[0] == 200


def test_tcp_needs_the_first_key(locked, monkeypatch):
    monkeypatch.delenv("HEADRACE_API_KEY", raising=False)
    assert Client(locked.socket, api_key=KEY).tokenize(" cat") == [2644]
    for key in ("guess", "second"):
        with pytest.raises(ServerUnavailableError, match="refused the API key"):
            Client(locked.socket, api_key=key).tokenize(" cat")
    with pytest.raises(ValueError, match="needs the server's key"):
        Client(locked.socket)
    with pytest.raises(StartupError, match="needs api_key"):
        launch(smol_folder(), socket="tcp://127.0.0.1:0")

    public, secret = zmq.curve_keypair()
    stranger = {"curve_publickey": public, "curve_secretkey": secret}
    with zmq.Context() as context:
        for options in ({}, stranger | {"curve_serverkey": derive_keys(KEY)[0].public}):
            with RawClient(
                context.socket(zmq.DEALER), locked.socket, options | {"linger": 0}
            ) as raw:
                raw.socket.sndtimeo = 0
                raw.send(Ping(1))
                assert not raw.socket.poll(500)


def test_a_full_queue_refuses_until_there_is_room():
    with (
        ScriptedFrontend(smol_folder(), max_queued_requests=3).become_ready() as frontend,
        frontend.dial() as raw,
    ):
        raw.send(Generate(1, [[5]] * 3, [SamplingParams()], False))
        first, *_ = (frontend.expect(Submit) for _ in range(3))
        refused = frontend.http.post("/v1/completions", json={"prompt": [5], "stream": True})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        raw.send(Generate(2, [[5]], [SamplingParams()], False))
        assert "--max-queued-requests" in raw.receive().message
        frontend.emit(Output(first.id, 0, [6], "length"))
        assert raw.receive().call == 1
        raw.send(Generate(3, [[7]], [SamplingParams()], False))
        assert frontend.expect(Submit).prompt == [7]


def test_a_redirect_never_names_the_host_that_the_request_gave(frontend):
    def get(path):
        return frontend.http.get(frontend.http.base_url.copy_with(raw_path=path), headers=host)

    host = {"host": "elsewhere.example"}
    reply = get(b"/version/?a=b")
    assert (reply.status_code, reply.headers["location"]) == (307, "/version?a=b")
    assert [get(path).status_code for path in (b"//elsewhere.example/", b"/none/")] == [404, 404]


def post_head(frontend, length):
    """Sends only the headers of a POST with a body of this length, and returns the connection."""
    connection = socket.create_connection(("127.0.0.1", frontend.port), timeout=60)
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % length
    )
    return connection


def test_a_body_that_is_too_large_is_refused_unread(frontend):
    with post_head(frontend, BODY.size + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_endless_headers_are_cut_off(frontend):
    with socket.create_connection(("127.0.0.1", frontend.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nx: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"x" * 65536)


@pytest.fixture
def impatient(tmp_path, monkeypatch):
    """A frontend that gives a grammar one second of CPU time."""
    source = (
        "import sys\n"
        'if "headrace.frontend" in sys.orig_argv:\n'
        "    from headrace.frontend.structured import helpers\n"
        "    helpers.CPU_SECONDS = 1\n"
    )
    run_in_new_processes(source, tmp_path, monkeypatch)
    with ScriptedFrontend(smol_folder()) as frontend:
        yield frontend.become_ready()
        assert not frontend.pending() and "Traceback" not in frontend.log.read_text()


def test_a_grammar_that_explodes_is_refused_and_the_next_is_served(impatient):
    schema = {"allOf": [{"type": "string", "pattern": f"a|{i}"} for i in range(32)]}
    for constraint, words in (({"json": schema}, "takes more than"), ({"regex": "[a-"}, "regex")):
        reply = impatient.http.post(
            "/v1/completions", json={"prompt": [5], "structured_outputs": constraint}
        )
        assert reply.status_code == 400 and words in reply.text


def test_a_reader_that_falls_too_far_behind_loses_its_stream(frontend):
    body = b'{"prompt": [5], "n": 2, "stream": true, "logprobs": 127, "max_tokens": 200}'
    entry = Logprobs(6, -1.0, 1, list(range(300, 427)), [-1.0] * 127)
    before = frontend.finish_counts()
    with post_head(frontend, len(body)) as connection:
        connection.sendall(body)
        id, sibling = frontend.expect(Submit).id, frontend.expect(Submit).id
        half = MAX_UNREAD // 128 // 100
        for sent in range(2 * half + 1):
            frontend.emit(*[Output(id, 0, [6], logprobs=[entry])] * 100)
            # Fill the socket in small pieces. One that is being written does not count as unread.
            if sent < half and sent % 10 == 0:
                assert frontend.get_with_stats("/status").is_success
        assert frontend.receive() == Abort([id, sibling])
        assert any(b"tokens unread" in line for line in connection.makefile("rb"))
    assert frontend.finish_counts() - before == {"error": 2}


def test_a_models_own_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    folder, mark = (
        copy_model(smol_folder(), tmp_path / "m", tokenizer_config=settings),
        tmp_path / "ran",
    )
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(mark)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    with ScriptedFrontend(folder) as frontend:
        assert "--trust-remote-code" in frontend.report().message
    assert not mark.exists()
    with ScriptedFrontend(folder, trust_remote_code=True) as frontend:
        frontend.become_ready()
    assert mark.exists()

"""Tests `headrace chat`, on a terminal and in a pipe, and `headrace status`."""

import json
import socket

import pexpect
import pytest

from headrace.ipc.scheduler_messages import Abort, AskStats, Output, Slot, Stats
from tests.support.image_files import noise, pictures, saved

pytestmark = pytest.mark.slow  # Each test starts the command.


@pytest.fixture
def terminal(server):
    program, *arguments = server.command("chat", "--system-prompt", "Be brief.")
    with pexpect.spawn(program, arguments, encoding="utf-8", timeout=60) as terminal:
        terminal.expect_exact("Chatting with scripted")
        yield terminal


def enter(terminal, text):
    terminal.expect_exact("> ")
    terminal.sendline(text)


def turns(prompt):
    return [turn.partition("\n")[2] for turn in prompt.split("<|im_end|>\n")[:-1]]


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(server, terminal):
    enter(terminal, "Count")
    request, _ = server.next_request()
    server.write(request, "One, \x1b]0;two", finish=False)
    terminal.expect_exact("One, ]0;two")  # Before the reply has ended, and with no escape.
    terminal.sendintr()
    assert server.receive() == Abort([request.id])
    terminal.expect_exact("[stopped]")

    enter(terminal, "Go on")
    request, prompt = server.next_request()
    assert turns(prompt) == ["Be brief.", "Count", "One, \x1b]0;two", "Go on"]
    server.write(request, "three")
    enter(terminal, "/clear")
    enter(terminal, "Again")
    request, prompt = server.next_request()
    assert turns(prompt) == ["Be brief.", "Again"]
    server.write(request, "One")
    enter(terminal, "/quit")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0


def test_an_image_goes_with_the_next_message_and_stays_in_the_history(server, terminal, tmp_path):
    (path := tmp_path / "my cat.png").write_bytes(saved(image := noise(seed=101)))
    enter(terminal, "/image absent.png")
    terminal.expect_exact("cannot read absent.png")
    enter(terminal, f"/image {path}")
    enter(terminal, f"/image '{path}' ")  # A terminal types this when a file is dropped on it.
    enter(terminal, "Who?")
    first, _ = server.next_request()
    assert len(first.spans) == 2 and first.spans[0].data.data == image.tobytes()
    server.write(first, "A cat")
    enter(terminal, "Sure?")
    second, _ = server.next_request()
    assert [span.digest for span in second.spans] == [span.digest for span in first.spans]
    server.write(second, "Yes")


def test_a_single_message_takes_images(server, start, tmp_path):
    (path := tmp_path / "cat").write_bytes(saved(image := noise(seed=102)))
    process = start("chat", "--image", path, "-q", "Who?")
    request, _ = server.next_request()
    server.write(request, "A cat")
    assert pictures(request) == [image] and process.communicate()[0] == "A cat\n"


def test_a_failure_is_explained_and_its_message_is_left_out_of_the_history(server, terminal):
    enter(terminal, "word " * 300)
    terminal.expect_exact("maximum context length")
    terminal.expect_exact("/clear starts over")
    enter(terminal, "Fail")
    request, _ = server.next_request()
    server.emit(Output(request.id, 0, [], "error", error="NaN logits"))
    terminal.expect_exact("error: NaN logits")
    enter(terminal, "Hello")
    request, prompt = server.next_request()
    assert turns(prompt) == ["Be brief.", "Hello"]
    server.write(request, "Hi")
    terminal.expect_exact("> ")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)


def test_one_message_gives_only_the_reply(run, tmp_path):
    assert run("chat", "-q", "Café 🦜").stdout == "Café 🦜\n"
    (path := tmp_path / "message").write_bytes("One\r\n\r\nTwo\r\n".encode("utf-16"))
    with path.open() as piped:
        done = run("chat", stdin=piped)
    assert (done.returncode, done.stdout, done.stderr) == (0, "One\n\nTwo\n", "")
    refused = run("chat", "-q", "Hello", "--model", "another")
    assert (refused.returncode, refused.stdout) == (1, "") and "'another'" in refused.stderr


def test_reasoning_stays_out_of_standard_output(server, start):
    with type(server)(chat_template="{{ messages[-1].content }}<think>") as reasoning_server:
        reasoning_server.become_ready()
        process = start(command=reasoning_server.command("chat", "-q", "Why?"))
        reasoning_server.write(reasoning_server.next_request()[0], "Let me see.</think>Because.")
        assert process.communicate() == ("Because.\n", "Let me see.\n")


def test_status_shows_the_load(server, start):
    counts = dict.fromkeys(Stats.__struct_fields__, 0) | {
        "running": 2,
        "waiting": 1200,
        "kv_blocks_used": 32,
        "kv_blocks_total": 256,
        "prompt_tokens": 400,
        "cached_tokens": 100,
        "slots": [Slot(1, True, 9, 12), Slot(2, False, 90, 16)],
    }
    processes = start("status"), start("status", "--json")
    for _ in processes:
        server.expect(AskStats)
        server.send(Stats(**counts))
    shown, as_json = (process.communicate()[0] for process in processes)
    assert "scripted on cpu in float32" in shown and "scheduler 11, worker 12" in shown
    assert "2 running (1 in prefill), 1,200 waiting" in shown
    assert "12.5% of 4,096 tokens" in shown and "(25% cached)" in shown
    assert json.loads(as_json)["slots"][1]["computed_tokens"] == 16


@pytest.mark.parametrize("command", ["status", "chat"])
def test_no_server_is_one_line(server, run, command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = run(command=[*server.command(command)[:-1], f"{address}/v1/"])
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f"http://{address};" in line and "headrace serve" in line

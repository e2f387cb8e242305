"""Tests `headrace batch` as a process: its results, reports, resuming and refusals."""

import json
import os
import signal

import pexpect
import pytest

from headrace.ipc.scheduler_messages import Abort, Output
from tests.support.image_files import image_part, noise, pictures

pytestmark = pytest.mark.slow  # Each test starts the command.

WORDS = ["one", "two", "three", "four", "five"]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("\n".join(WORDS))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def entry(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def test_a_line_may_have_images_and_a_bad_one_fails_alone(server, start, source, out):
    images = {"cat": noise(seed=103), "cut": b"GIF89a"}
    lines = [
        entry(
            name, "/v1/chat/completions", messages=[{"role": "user", "content": [image_part(it)]}]
        )
        for name, it in images.items()
    ]
    source.write_text("\n".join(lines))
    process = start("batch", source, out)
    request, _ = server.next_request()
    server.write(request, "A cat")
    assert pictures(request) == [images["cat"]] and process.wait() == 3
    cat, cut = map(json.dumps, records(out))
    assert "A cat" in cat and "image 1 of 1 is cut short" in cut


def test_prompts_come_back_in_order_whenever_they_finish(server, start, source, out):
    source.write_bytes("Café\r\n\r\n鰻 🦜\r\nCafé".encode("utf-16"))
    flags = "--system-prompt", "Be brief.", "--max-tokens", 9, "--temperature", 0.5, "--seed", 0
    process = start("batch", source, out, *flags)
    for request, prompt in reversed([server.next_request() for _ in range(3)]):
        sampling = request.sampling
        assert (sampling.max_tokens, sampling.temperature, sampling.seed) == (9, 0.5, 0)
        assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
        server.write(request, "coffee" if "Café" in prompt else "eel")
    assert process.wait() == 0 and "3 of 3 answered, 0 failed" in process.stderr.read()
    assert [(r["custom_id"], r["prompt"], r["text"], r["error"]) for r in records(out)] == [
        ("line-1", "Café", "coffee", None),
        ("line-3", "鰻 🦜", "eel", None),
        ("line-4", "Café", "coffee", None),
    ]


def test_bad_lines_are_reported_by_number_and_run_alone_once_corrected(run, source, out):
    chat = entry("a", "/v1/chat/completions", messages=[{"role": "user", "content": "one"}])
    lines = [chat, "", '{"custom_id": "b", ', entry("c", prompt="three", top_p=7)]
    source.write_text("\ufeff" + "\n".join([*lines, entry("d", prompt="four")]))
    done = run("batch", source, out)
    assert (done.returncode, sorted(done.asked)) == (3, ["four", "one"])
    assert f"{source}:3: the line is not a batch request" in done.stderr
    assert f"{source}:4: top_p" in done.stderr
    first, broken, refused, last = records(out)
    assert first["response"]["body"]["choices"][0]["message"]["content"] == "one"
    assert (broken["line"], broken["response"], broken["error"]["code"]) == (
        3,
        None,
        "invalid_line",
    )
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("c", 400)

    corrected = [
        chat,
        entry("b", prompt="two"),
        entry("c", prompt="three"),
        entry("d", prompt="four"),
    ]
    source.write_text("\n".join(corrected))
    done = run("batch", source, out)
    assert (done.returncode, sorted(done.asked)) == (0, ["three", "two"])
    assert [each["custom_id"] for each in records(out)] == ["a", "b", "c", "d"]
    assert records(out)[::3] == [first, last | {"line": 4}]


def test_the_model_flag_replaces_the_name_in_each_line(run, source, out):
    source.write_text(entry("a", model="gpt-4o-mini", prompt="one"))
    assert "--model" in run("batch", source, out).stderr
    assert run("batch", source, out, "--model", "scripted").asked == ["one"]
    assert [each["error"] for each in records(out)] == [None]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_batch_resumes(server, start, run, source, out, number):
    process = start("batch", source, out, "--concurrency", 1)
    assert [server.echo(), server.echo()] == WORDS[:2]
    third, _ = server.next_request()
    assert "another batch is writing" in run("batch", source, out).stderr
    process.send_signal(number)
    assert server.receive() == Abort([third.id])
    assert process.wait() == (-number if number == signal.SIGKILL else 130)
    saved = out.read_bytes()
    if number == signal.SIGKILL:
        out.write_bytes(saved + saved[:100])
    done = run("batch", source, out)
    assert (done.returncode, sorted(done.asked)) == (0, sorted(WORDS[2:]))
    assert [each["text"] for each in records(out)] == WORDS
    assert out.read_bytes().startswith(saved) and set(out.parent.iterdir()) == {source, out}


def test_a_lost_server_stops_the_batch_and_keeps_its_answers(server, start, run, source, out):
    with type(server)() as dying_server:
        dying_server.become_ready()
        process = start(command=dying_server.command("batch", source, out, "--concurrency", 1))
        dying_server.echo()
        dying_server.next_request()
    assert process.wait() == 1 and "The same command resumes" in process.stderr.read()
    assert [each["text"] for each in records(out)] == WORDS[:1]
    assert sorted(run("batch", source, out).asked) == sorted(WORDS[1:])


def test_a_failed_generation_is_a_result_and_is_written_at_once(server, start, source, out):
    process = start("batch", source, out, "--concurrency", 1, "--raw")
    request, prompt = server.next_request()
    server.emit(Output(request.id, 0, [], "error", error="NaN logits"))
    assert server.pending(30_000)
    assert (prompt, records(out)[0]["error"]["message"]) == ("one", "NaN logits")
    assert [server.echo() for _ in WORDS[1:]] == WORDS[1:]
    assert process.wait() == 3


def test_a_full_disk_is_explained_and_leaves_whole_lines(server, run, source, out):
    command = server.command("batch", source, out, "--concurrency", 1)
    full = run(command=["bash", "-c", 'ulimit -f 1; exec "$@"', "bash", *command])
    assert full.returncode == 1 and f"{out}: File too large" in full.stderr
    kept = len(records(out))
    assert 0 < kept < 5 and sorted(run("batch", source, out).asked) == sorted(WORDS[kept:])


def test_a_batch_keeps_within_the_limit_on_open_files(server, run, source, out):
    source.write_text("\n".join(prompts := [f"prompt {number}" for number in range(200)]))
    command = server.command("batch", source, out)
    done = run(command=["bash", "-c", 'ulimit -n 40; exec "$@"', "bash", *command])
    assert done.returncode == 0 and [each["text"] for each in records(out)] == prompts


def test_answers_follow_their_prompts_and_are_never_dropped(run, source, out, tmp_path):
    out.symlink_to(real := tmp_path / "real.jsonl")
    assert run("batch", source, out).returncode == 0
    real.chmod(0o640)
    source.write_text("\n".join(["zero", *WORDS]))
    with source.open() as piped:
        assert run("batch", "-", out, stdin=piped).asked == ["zero"]
    assert [(each["custom_id"], each["text"]) for each in records(out)] == [
        (f"line-{number}", word) for number, word in enumerate(["zero", *WORDS], 1)
    ]
    assert out.is_symlink() and real.stat().st_mode & 0o777 == 0o640

    saved = out.read_bytes()
    changed_flags = run("batch", source, out, "--max-tokens", 3)
    source.write_text("\n".join(WORDS))
    for done in (changed_flags, run("batch", source, out)):
        assert (done.returncode, done.asked, out.read_bytes()) == (1, [], saved)
        assert "(line-1) that is not in this batch" in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        b"My notes, with no last newline",
        b'{"id":"batch_req_1","custom_id":"line-1","response":null,"error":null}\n',
    ],
)
def test_a_file_that_holds_no_batch_results_is_left_alone(run, source, out, content):
    out.write_bytes(content)
    done = run("batch", source, out)
    assert (done.returncode, done.asked, out.read_bytes()) == (1, [], content)
    assert "was left as it is" in done.stderr


def test_mistakes_are_explained_and_write_nothing(run, source, out, tmp_path):
    os.link(source, hard_link := tmp_path / "link.txt")
    os.mkfifo(pipe := tmp_path / "pipe")
    (blank := tmp_path / "blank.txt").write_text("\n \n")
    (requests := tmp_path / "requests.jsonl").write_text(entry("a", prompt="one"))
    for arguments, words in [
        ((source, hard_link), "is the input"),
        ((source, pipe), "not a regular file"),
        ((source, tmp_path / "absent" / "out"), "No such file"),
        ((tmp_path, out), "Is a directory"),
        ((blank, out), "is empty"),
        ((requests, out, "--max-tokens", 3), "are for plain prompts"),
        ((source, out, "--encoding", "base64"), "--encoding"),
        ((source, out, "--temperature", "nan"), "--temperature"),
    ]:
        done = run("batch", *arguments)
        assert done.returncode in (1, 2) and words in done.stderr
    assert not out.exists() and source.read_text() == "\n".join(WORDS)


def test_a_terminal_shows_a_progress_bar(server, source, out):
    program, *arguments = server.command("batch", source, out)
    with pexpect.spawn(program, arguments, encoding="utf-8", timeout=60) as terminal:
        terminal.expect_exact("| 0/5 [")
        for _ in WORDS:
            server.echo()
        terminal.expect_exact("5 of 5 answered")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0

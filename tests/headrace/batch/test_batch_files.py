"""Tests how batch files are decoded, parsed and resumed: each is read correctly or reported."""

import codecs
import gzip
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.batch import BatchError
from headrace.batch.records import reply_record
from headrace.batch.requests import (
    BadLine,
    PromptOptions,
    detect_format,
    openai_requests,
    plain_requests,
)
from headrace.batch.results import ResultsFile
from headrace.batch.text_files import read_lines
from headrace.client.http_client import Models
from headrace.errors import InvalidRequestError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PROMPTS = ["Café au lait?", '  "quoted", with\ta tab ', "鰻 🦜", "one\u2028line\x0c\x85", "\ufffd"]
SERVED = msgspec.convert({"data": [{"id": "served"}]}, Models)
UTF_16_AND_32 = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def read(data, encoding=None):
    """Returns the non-blank lines, as `headrace batch` reads them."""
    lines = read_lines(data, "in.txt", "name its encoding", encoding)
    return [line for line in lines if line.error or line.text.strip()]


def texts(data, encoding=None):
    """Returns each non-blank line's text by its number, or None for a line with an error."""
    return {line.number: None if line.error else line.text for line in read(data, encoding)}


def entry(custom_id="a", **changes):
    """Returns one line of an OpenAI batch file."""
    fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return json.dumps(fields | {"body": {"prompt": "Hi"}} | changes)


@pytest.mark.parametrize("codec", ["utf-8", *UTF_16_AND_32])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
def test_every_unicode_encoding_and_line_end(codec, bom, newline):
    text = bom + newline.join(["", PROMPTS[0], " \t", *PROMPTS[1:]])
    for ending in ("", newline, newline * 3):
        expected = dict(zip([2, 4, 5, 6, 7], PROMPTS, strict=True))
        assert texts((text + ending).encode(codec)) == expected


@seeded
@given(
    st.lists(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff"))),
    st.sampled_from(["utf-8", *UTF_16_AND_32]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_any_text_comes_back_or_is_refused_for_having_no_bom(prompts, codec, newline, bom):
    data = (bom + "".join(prompt + newline for prompt in prompts)).encode(codec)
    try:
        assert texts(data) == {n: text for n, text in enumerate(prompts, 1) if text.strip()}
    except InvalidRequestError:
        assert codec in UTF_16_AND_32 and not bom


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("one\ncafé\nthree".encode("cp1252"), {1: "one", 2: None, 3: "three"}),
        ("one\n日本語\n".encode("shift_jis"), {1: "one", 2: None}),
        ("one\n鰻".encode()[:-1], {1: "one", 2: None}),
        ("one\ntwo".encode("utf-16")[:-1], {1: "one", 2: None}),
        ("a\n\ud83e\nc".encode("utf-16", "surrogatepass"), {1: "a", 2: None, 3: "c"}),
        ("one\r\n".encode("utf-16") + b"four\n", {1: "one", 2: None}),
        (
            "a\n".encode("utf-32") + b"\xff" * 4 + "\nc".encode("utf-32-le"),
            {1: "a", 2: None, 3: "c"},
        ),
        (
            "慢慢慢慢慢\nこんにちは\nਸਤਿ".encode("utf-16"),
            {1: "慢慢慢慢慢", 2: "こんにちは", 3: "ਸਤਿ"},
        ),
        ("one\n你好\n再见".encode("gbk"), {1: "one", 2: None, 3: None}),
        ("да\n".encode() + b"caf\xe9", {1: "да", 2: None}),
        ("да\n".encode() + b"\xe9\n\xe8", {1: "да", 2: None, 3: None}),
        ("café\n".encode() + b"\xe9\n\xe8", {1: "café", 2: None, 3: None}),
        ("one\n".encode("utf-8-sig") + "two\n".encode("utf-8-sig"), {1: "one", 2: "two"}),
        ("one\n".encode("utf-16") + "two\n".encode("utf-16"), {1: "one", 2: "two"}),
        ("да".encode("utf-16-le"), {1: None}),
        (b"one\r\n\x1a", {1: "one", 2: None}),
        (b"\x1b[31mred\n", {1: "\x1b[31mred"}),
        (codecs.BOM_UTF8, {}),
    ],
)
def test_a_line_that_cannot_be_read_spares_the_others(data, expected):
    assert texts(data) == expected


@pytest.mark.parametrize(
    "data",
    [
        "你好\n".encode("utf-16-le"),  # Its first line is also the ASCII `O}Y.
        "一只猫\n".encode("utf-16-le"),  # Its first two bytes are also N in UTF-16-BE.
        "一只猫\r".encode("utf-16-be"),
        "一 means one".encode("utf-16-le"),
        "“Quoted” words\n".encode("utf-32-le"),
        b"one\n" + "a longer line in UTF-16\r\n".encode("utf-16"),
        b"one\ntwo\n\0\0",
        gzip.compress(b"one\ntwo\n", mtime=0),
    ],
)
def test_a_file_of_doubtful_encoding_is_refused(data):
    with pytest.raises(InvalidRequestError, match=r"in\.txt .* name its encoding"):
        read(data)


def test_a_named_encoding_is_used_unless_there_is_a_bom():
    assert texts("café\n".encode("cp1252"), "cp1252") == {1: "café"}
    assert texts("你好\n".encode("utf-16-le"), "utf-16-le") == {1: "你好"}
    assert texts("café\n".encode("utf-8-sig"), "cp1252") == {1: "café"}
    assert texts(b"one\n\0\0", "utf-8") == {1: "one", 2: None}
    assert texts("你好\n为什么\n再见".encode("gbk"), "gbk") == {1: "你好", 2: "为什么", 3: "再见"}


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["海浪映照晴空", "Hi 海浪映照晴空", b"two\n".decode("utf-16-le")])
def test_utf16_is_read_even_if_its_bytes_look_like_ascii(codec, text):
    assert texts(f"\ufeff{text}".encode(codec)) == {1: text}
    assert texts(text.encode(codec), codec) == {1: text}
    assert texts(f"1\n{text}".encode(codec)) == {1: "1", 2: text}


def test_a_named_encoding_is_used_even_if_a_line_is_also_valid_utf8():
    assert texts("谢谢\n目录".encode("gbk"), "gbk") == {1: "谢谢", 2: "目录"}


def test_a_wrongly_named_encoding_fails_the_lines_that_are_not_text_in_it():
    assert texts("“one”\ntwo".encode("cp1252"), "latin-1") == {1: None, 2: "two"}
    assert texts("鰻だ\ntwo".encode(), "cp1252") == {1: None, 2: "two"}


def test_another_encoding_is_advised_only_if_there_is_no_bom():
    assert "name its encoding" in read(b"one\nna\xefve")[1].error
    assert read(codecs.BOM_UTF8 + b"one\nna\xefve")[1].error == "the line is not valid UTF-8"


def test_a_request_that_does_not_decode_keeps_its_custom_id():
    data = entry("a").encode().replace(b"Hi", b"\xe9")
    [bad] = openai_requests(read(data), SERVED, None)
    assert bad.custom_id == "a" and "not valid UTF-8" in bad.message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello\nWorld", "prompts"),
        ("[INST] Hello\n{name} is a slot\n42", "prompts"),
        ('{name} is a slot\nExplain {"custom_id": 1}\n"Quoted"', "prompts"),
        ('Hello\nWhat is this?\n{"title": "Hi", "body": "Bye"}', "prompts"),
        ('{"url": "/v1/completions", "body": {}}', "openai"),
        (entry(), "openai"),
        (entry()[:30], "openai"),
        (f"# A comment\n{entry()}", "openai"),
    ],
)
def test_the_format_is_detected_from_the_content(text, expected):
    assert detect_format(read(text.encode()), "in.txt") == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.txt", '{"prompt": "Hi"}\n{"prompt": "Bye"}'),
        ("in.txt", '{"title": "Hi", "body": "Bye"}'),
        ("in.txt", '"Hi"\n"Bye"'),
        ("in.txt", "{'custom_id': 'a'}"),
        ("in.txt", f"[{entry()}]"),
        ("in.txt", json.dumps(json.loads(entry()), indent=2)),
        ("in.txt", json.dumps(["Hi", "Bye"], indent=2)),
        ("in.txt", r"{\rtf1\ansi Hello}"),
        ("IN.CSV", "id,prompt\n1,Hi"),
    ],
)
def test_other_formats_do_not_pass_for_prompts(name, text):
    with pytest.raises(BatchError, match=f"{name} looks like .* --format prompts"):
        detect_format(read(text.encode()), name)


@pytest.mark.parametrize(
    ("line", "custom_id", "words"),
    [
        (entry("b")[:-4], None, "truncated"),
        (entry("b") + ",", None, "trailing"),
        (entry("b") + entry("c"), None, "trailing"),
        ("[]", None, "Expected `object`"),
        ("Hello", None, "not a batch request"),
        (entry(7), None, "custom_id"),
        (entry("a"), None, "'a' is already used on line 1"),
        (entry("b", method="GET"), "b", "method"),
        (entry("b", url="/v1/moderations"), "b", "/v1/moderations"),
        (entry("b", body="Hi"), "b", "body"),
        (entry("b", body={"stream": True}), "b", "stream"),
        (entry("b", body={"temperature": float("nan")}), None, "malformed"),
        (entry("b", body={"prompt": "🦜"}, extra=1), "b", "extra"),
        (entry("b", temperature=0), "b", "temperature"),
        ('{"custom_id": "b", "body": {}}', "b", "url"),
        pytest.param('{"body": {"a":' + "[" * 100_000, None, "not a batch request", id="deep"),
    ],
)
def test_a_bad_request_names_its_error(line, custom_id, words):
    lines = read(f"{entry('a')}\n\n{line}\n{entry('z')}".encode())
    first, bad, last = openai_requests(lines, SERVED, None)
    assert (first.custom_id, last.custom_id, last.line) == ("a", "z", 4)
    assert (bad.line, bad.custom_id) == (3, custom_id) and words in bad.message


def test_a_line_without_a_model_gets_the_first_that_fits_its_route():
    tasks = {"embedder": ["embed"], "chat": ["generate"], "ranker": ["score", "classify"]}
    listed = [{"id": name, "tasks": each} for name, each in tasks.items()]
    expected = {
        "/chat/completions": ("/v1/chat/completions", "chat"),
        "/v1/embeddings": ("/v1/embeddings", "embedder"),
        "/rerank": ("/v1/rerank", "ranker"),
        "/v2/rerank": ("/v2/rerank", "ranker"),
        "/score": ("/v1/score", "ranker"),
        "/classify": ("/classify", "ranker"),
    }
    lines = read("\n".join(entry(url, url=url) for url in expected).encode())
    requests = openai_requests(lines, msgspec.convert({"data": listed}, Models), None)
    sent = {each.custom_id: (each.route, json.loads(each.body)["model"]) for each in requests}
    assert sent == expected


def test_a_text_cut_inside_an_emoji_is_sent():
    line = entry("a", body={"prompt": "\\ cut \ud83e"})
    [request] = openai_requests(read(line.encode()), SERVED, None)
    assert json.loads(request.body)["prompt"] == "\\ cut \ufffd"


def test_a_body_goes_out_as_written_and_spacing_does_not_change_its_id():
    line = '{"custom_id":"a","url":"/chat/completions","body":{"seed":9007199254740993,"x":[1,2]}}'
    [request], [spaced] = (
        openai_requests(read(text.encode()), SERVED, None)
        for text in (line, line.replace(",", " , "))
    )
    assert request.body == b'{"model":"served","seed":9007199254740993,"x":[1,2]}'
    assert (request.route, request.id) == ("/v1/chat/completions", spaced.id)


@seeded
@given(st.integers(0, 170), st.integers(0, 9), st.binary(max_size=9))
def test_a_damaged_file_accounts_for_every_line(at, removed, added):
    data = f"{entry('a')}\n{entry('b')}\n".encode()
    lines = read(data[:at] + added + data[at + removed :], "utf-8")
    for entries in (
        openai_requests(lines, SERVED, None),
        plain_requests(lines, "m", PromptOptions()),
    ):
        assert [each.line for each in entries] == [line.number for line in lines]
        for line, each in zip(lines, entries, strict=True):
            assert isinstance(each, BadLine) or (not line.error and json.loads(each.body)["model"])


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"text": "a", "finish_reason": each} for each in ("stop", "abort")]},
        {"object": "response", "status": "cancelled"},
        {"type": "message", "stop_reason": "pause_turn"},
    ],
)
def test_an_aborted_reply_is_a_failure_that_the_next_run_sends_again(tmp_path, reply):
    [request] = plain_requests(read(b"Hi"), "m", PromptOptions(raw=True))
    record = reply_record(request, 200, json.dumps(reply).encode())
    assert (record.error.code, record.text) == ("aborted", None)
    with ResultsFile(tmp_path / "out.jsonl", [request]) as results:
        results.add(record)
    with ResultsFile(tmp_path / "out.jsonl", [request]) as results:
        assert not results.answered


def test_results_resume_wherever_they_were_cut(tmp_path):
    path = tmp_path / "out.jsonl"
    requests = plain_requests(read("é\né\n".encode()), "m", PromptOptions(raw=True))
    records = [reply_record(each, 200, '{"choices":[{"text":"鰻"}]}'.encode()) for each in requests]

    def finish():
        with ResultsFile(path, requests) as results:
            for record in records:
                if record.line not in results.answered:
                    results.add(record)
            return len(results.answered)

    finish()
    whole = path.read_bytes()
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        assert finish() == whole[: cut + 1].count(b"\n")
        assert path.read_bytes() == whole

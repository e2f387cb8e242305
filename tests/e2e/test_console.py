"""The web console works in headless Chromium.

The first tests use a real cluster. The rest use a real frontend whose scheduler the test plays, so
that a reply says what a test needs, and pauses where it needs.
"""

import json
import os
import queue
import random
import shutil
import signal
import threading
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer

from headrace.ipc.scheduler_messages import AskStats, Interrupted, Output, Stats, Submit
from tests.frontend.scripted import STATS, ScriptedFrontend
from tests.support.checkpoints import smol_folder
from tests.support.image_files import SEEING, data_url, noise, pictures, saved
from tests.support.templates import MAY_THINK

# These keep Chromium from calling out on its own.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)> <b>&amp;</b>"
KEY = "sesame"
DESKTOP = {"width": 1280, "height": 720}
CONTEXT = 2048
CODE = 'if a < b:\n\tprint("<b>",  a)\n\nf(x)'
HEBREW, ARABIC = "שלום עולם!", "مرحبا بالعالم"


class Server(ScriptedFrontend):
    """A frontend with a key. A thread answers its requests for stats, and queues its submits."""

    def __init__(self):
        super().__init__(smol_folder(), SEEING, api_key=KEY, chat_template=MAY_THINK)
        self.url = f"http://127.0.0.1:{self.port}"
        self.submits = queue.Queue()
        self._tokenizer = Tokenizer.from_file(f"{smol_folder()}/tokenizer.json")
        self._socket_lock = threading.RLock()
        self.become_ready(CONTEXT)
        done = threading.Event()
        thread = threading.Thread(target=self._listen, args=[done])
        thread.start()
        self.callback(thread.join)
        self.callback(done.set)

    def send(self, message):
        with self._socket_lock:
            super().send(message)

    def accept(self):
        """Returns the next `Submit`, which `write` then answers."""
        self._request = self.submits.get(timeout=60)
        self._offset = len(self._request.output)
        return self._request

    def write(self, text, finish_reason=None):
        tokens = self._tokenizer.encode(text).ids
        if finish_reason == "stop":
            tokens.append(self._tokenizer.token_to_id("<|im_end|>"))
        self.emit(Output(self._request.id, self._offset, tokens, finish_reason))
        self._offset += len(tokens)

    def reply(self, text):
        """Answers the next request in full, and returns its prompt."""
        request = self.accept()
        self.write(text, "stop")
        return self._tokenizer.decode(request.prompt)

    def _listen(self, done):
        while not done.wait(0.02):
            with self._socket_lock:
                while self.pending():
                    message = self.receive()
                    if isinstance(message, AskStats):
                        self.send(Stats(**STATS))
                    elif isinstance(message, Submit):
                        self.submits.put(message)


@pytest.fixture(scope="module")
def browser():
    names = filter(
        None, [os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    )
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("there is no Chromium on PATH; install it, or set CHROMIUM to its path")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for all the tests, because each new one starts a process."""
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@contextmanager
def console(page, url, key=None):
    """Opens the console. A script error, a CSP violation or a foreign request fails the test."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda said: "Policy" in said.text and faults.append(said.text),
        "request": lambda sent: sent.url.startswith(f"{url}/") or faults.append(sent.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.set_viewport_size(DESKTOP)
        page.goto(url)
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.locator("#model")).not_to_be_empty()
        yield page
        assert faults == []
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        page.evaluate("sessionStorage.clear()")
        page.goto("about:blank")
        page.unroute_all()


@pytest.fixture
def real(tab, cluster):
    """The console of the real cluster."""
    with console(tab, cluster.url) as page:
        yield page


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


@pytest.fixture
def page(tab, server):
    """The console of `server`. The test must answer every request that reaches the scheduler."""
    with console(tab, server.url, KEY) as page:
        yield page
    left, server.submits = server.submits, queue.Queue()
    assert left.empty()


def say(page, text):
    """Sends a message, and returns the body of its request."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def last_reply(page):
    reply = page.locator(".assistant").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def chat(page, server, question, answer):
    """Has one whole turn, and returns its reply's element."""
    say(page, question)
    server.reply(answer)
    return last_reply(page)


def test_a_chat_keeps_its_history_until_it_is_cleared(real, cluster):
    real.get_by_role("button", name="Settings").click()
    real.get_by_label("Temperature").fill("0")
    real.get_by_label("Max tokens").fill("10")
    body = say(real, "What is the capital of France?")
    shown = last_reply(real).locator(".text").text_content()
    whole = body | {"stream": False, "stream_options": None}
    direct = httpx.post(f"{cluster.url}/v1/chat/completions", json=whole, timeout=120).json()
    assert shown == direct["choices"][0]["message"]["content"] and "Paris" in shown
    expect(last_reply(real)).to_contain_text(f"{direct['usage']['completion_tokens']} tokens")

    real.get_by_label("Max tokens").fill("1")
    real.get_by_label("System prompt").fill("Be brief.")
    sent = [message["content"] for message in say(real, "And of Peru?")["messages"]]
    assert sent == ["Be brief.", "What is the capital of France?", shown, "And of Peru?"]
    expect(last_reply(real)).to_contain_text("Cut off")
    real.get_by_role("button", name="New chat").click()
    assert [message["role"] for message in say(real, "Hello")["messages"]] == ["system", "user"]


def test_a_reply_streams_from_a_slot_until_it_is_stopped(real):
    cats = {"logit_bias": {"2644": 100}}
    real.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | cats))
    say(real, "Go on")
    expect(real.locator(".assistant .text")).to_contain_text("cat cat")
    expect(real.locator(".tile:not(.prefill)")).to_have_count(1)
    expect(real.locator("#speed")).not_to_have_text("0")
    real.get_by_role("button", name="Stop").click()
    expect(last_reply(real)).to_contain_text("Stopped")
    expect(real.locator("#state")).to_have_text("Idle")
    expect(real.locator(".tile")).to_have_count(0)


def test_a_tile_moves_with_its_request_as_the_batch_condenses(page, server):
    status = server.http.get("/status", headers={"x-api-key": KEY}).json() | {"running": 3}
    status |= {"kv_blocks_used": 1, "kv_blocks_total": 8, "host_bytes_total": 0}
    one, two, three = status["slots"] = [
        {"row": row, "decoding": row < 3, "prompt_tokens": 40, "computed_tokens": 60 - 10 * row}
        for row in (1, 2, 3)
    ]
    page.emulate_media(reduced_motion="reduce")
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.locator(".tile")).to_have_text(["50", "40", "30"])
    expect(page.locator(".tile.prefill")).to_have_text("30")
    expect(page.locator("#kv")).to_contain_text("12.5%")
    expect(page.locator("#host")).to_be_hidden()
    status |= {"prompt_tokens": 100, "cached_tokens": 70, "host_cached_tokens": 20}
    status |= {"host_bytes_used": 2**30, "host_bytes_total": 2**32}
    expect(page.locator("#host-size")).to_have_text("25.0% of 4.0 GiB")
    expect(page.locator("#host dd")).to_have_text(["50%", "20%"])
    expect(page.locator("#host")).to_be_visible()
    tiles = page.locator(".tile").element_handles()
    boxes = [tile.bounding_box() for tile in tiles]
    assert boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"]
    status["slots"] = [two, three]
    expect(page.locator(".tile")).to_have_count(2)
    assert [tile.bounding_box() for tile in tiles] == [None, *boxes[:2]]

    status["slots"] = [one | {"row": row} for row in range(300)]
    expect(page.locator(".tile")).to_have_count(300)
    grid, last = page.locator("#slots").bounding_box(), page.locator(".tile").last.bounding_box()
    assert last["y"] + last["height"] <= grid["y"] + grid["height"]
    page.route("**/status", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("No connection")


def test_a_wrong_key_is_explained_and_can_be_replaced(page, server):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    expect(page.locator("#state")).to_have_text("Needs its key")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("API key").fill("wr\u00f6ng \u2603")
    button(page, "Use key").click()
    expect(page.get_by_role("alert")).to_contain_text("refused that key")
    page.keyboard.type(f" {KEY} ")
    button(page, "Use key").click()
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(page.locator("#message")).to_be_focused()
    expect(chat(page, server, "Hi", "Hello")).to_contain_text("Hello")


def test_a_restart_is_explained_and_the_reply_goes_on(page, server):
    say(page, "Count")
    server.accept()
    server.write("One, two,")
    expect(page.locator(".text")).to_have_text("One, two,")
    server.send(Interrupted([]))
    expect(page.locator("#state")).to_have_text("Restarting")
    expect(page.locator("#notice")).to_contain_text("goes on")
    server.restart_worker(CONTEXT)
    server.reply(" three.")
    expect(last_reply(page).locator(".text")).to_have_text("One, two, three.")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#stale")).to_be_hidden()


def test_a_replica_that_is_down_and_a_poll_that_hangs_are_reported(page, server):
    status = server.http.get("/status", headers={"x-api-key": KEY}).json()
    status["replicas"].append({"ready": False})
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.locator("#notice")).to_contain_text("1 of 2")
    held = []
    page.route("**/health", lambda route: held.append(route))
    expect(page.locator("#state")).to_have_text("No answer")
    expect(page.locator("#stale")).to_be_visible()
    held[0].abort()


def test_a_shutdown_marks_the_figures_stale_and_a_cut_stream_keeps_its_text(tab):
    with Server() as server, console(tab, server.url, KEY) as page:
        say(page, "Count")
        server.accept()
        server.process.send_signal(signal.SIGUSR1)  # The launcher passes SIGTERM on as this.
        expect(page.locator("#state")).to_have_text("Shutting down")
        expect(page.locator("#stale")).to_contain_text("stale")
        server.write("One, two,")
        expect(page.locator(".text")).to_have_text("One, two,")
        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("connection was lost")
        expect(page.locator(".text")).to_have_text("One, two,")
        expect(page.locator("#state")).to_have_text("No connection")


@pytest.mark.parametrize(
    ("ending", "message"),
    [('data: {"error": {"message": "NaN"}}\n\n', "NaN"), ('data: {"cho', "connection was lost")],
)
def test_a_reply_that_fails_halfway_can_be_tried_again(page, server, ending, message):
    half = json.dumps({"choices": [{"delta": {"content": "Half"}}]})
    body = f": waiting\n\ndata: {half}\n\n{ending}"
    page.route(CHAT, lambda route: route.fulfill(body=body), times=1)
    say(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator(".text")).to_have_text("Half")
    button(page, "Try again").click()
    assert "Half" not in server.reply("Whole")
    expect(page.locator(".text")).to_have_text(["Whole"])


def test_a_proxys_502_is_explained_and_sending_again_leaves_one_bubble(page, server):
    page.route("**/*", lambda route: route.fulfill(status=502, body="<h1>nginx</h1>"))
    say(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("proxy in front of it, answered 502")
    expect(page.locator("#state")).to_have_text("No connection (502)")
    expect(page.locator("#message")).to_have_value("Hi")
    page.unroute_all()
    page.keyboard.press("Enter")
    assert server.reply("Hello").count("Hi") == 1
    expect(last_reply(page)).to_contain_text("Hello")
    expect(page.locator(".user")).to_have_text(["Hi"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_reasoning_is_set_apart_and_is_not_sent_back(page, server):
    say(page, "Think")
    server.accept()
    server.write(f"<think>{MARKUP}")
    expect(page.locator(".thought")).to_have_text(MARKUP)
    expect(page.locator(".thought")).to_be_visible()
    server.write("</think>Yes", "stop")
    expect(last_reply(page).locator(".text")).to_have_text("Yes")
    expect(page.locator(".thought")).to_be_hidden()
    assert say(page, "Why?")["messages"][1] == {"role": "assistant", "content": "Yes"}
    server.accept()


def test_a_reply_is_markdown_whose_code_can_be_copied_while_it_streams(page, server):
    say(page, "Show me")
    server.accept()
    server.write("# Title\n\n3. **bold** and `x`\n\n| a |\n|--:|\n| 1 |\n\n[see](https://a.invalid")
    expect(page.locator(".text h1")).to_have_text("Title")
    server.write(f"/b)\n\n```python\n{CODE}")
    expect(page.locator(".text ol[start='3'] strong")).to_have_text("bold")
    expect(page.locator(".text td")).to_have_css("text-align", "right")
    expect(page.get_by_role("link", name="see")).to_have_attribute("href", "https://a.invalid/b")
    button(page, "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    page.locator(".text pre").select_text()
    server.write("\n```\nDone.", "stop")
    expect(last_reply(page).locator(".text > p").last).to_have_text("Done.")
    assert page.evaluate("getSelection().toString()").strip() == CODE


def test_markdown_that_arrives_in_pieces_looks_as_if_it_came_whole(page):
    marks = [
        "\n",
        "\n\n",
        "```",
        "`",
        "*",
        "**",
        "- ",
        "1. ",
        "> ",
        "# ",
        "|",
        "|-|",
        "---",
        "    ",
    ]
    marks += ["[", "![", "]", "](http://a.invalid)", "]()", "<b>", "&lt;", "\\", "word ", HEBREW]
    texts = [random.Random(seed).choices(marks, k=30) for seed in range(100)]
    differing = """async (texts) => {
        const { showMarkdown } = await import("./console/markdown.js");
        return texts.filter((pieces) => {
            const [grown, whole] = [0, 1].map(() => document.createElement("div"));
            pieces.forEach((_, i) => showMarkdown(grown, pieces.slice(0, i + 1).join("")));
            showMarkdown(whole, pieces.join(""));
            return !whole.hasChildNodes() || !grown.isEqualNode(whole);
        });
    }"""
    assert page.evaluate(differing, texts) == []


def test_no_text_becomes_html_a_script_link_or_an_image(page, server):
    inert = [
        MARKUP.replace("&amp;", ""),
        "<script>alert(1)</script>",
        "[a](javascript:alert(1)) [b]( JaVaScRiPt:alert(1)) <javascript:alert(1)>",
        "[c](data:text/html,x) ![d](data:image/png;base64,AA) [e](/status) ![f](/status)",
    ]
    text = "\n\n".join([*inert, "[g](java&#115;cript:x)", "![cat](https://a.invalid/cat.png)"])
    reply = chat(page, server, f"{MARKUP} __init__", text)
    assert reply.locator(".text p").all_text_contents()[: len(inert)] == inert
    expect(page.locator(".user")).to_have_text(f"{MARKUP} __init__")
    expect(page.locator("#messages a")).to_have_text(["Image: cat"])
    assert page.locator("#messages :is(img, b, script)").count() == 0


def test_each_line_has_its_own_direction_and_code_runs_left_to_right(page, server):
    text = f"{HEBREW}\nIn English.\n\n```\n# {ARABIC}\nf(x);\n```\n\n{ARABIC} `g()`"
    chat(page, server, text, text)
    # Returns the left edges of the first and the last character of a phrase.
    ends = """(message, phrase) => {
        const nodes = document.createTreeWalker(message, NodeFilter.SHOW_TEXT);
        while (nodes.nextNode() && !nodes.currentNode.data?.includes(phrase));
        const start = nodes.currentNode.data.indexOf(phrase);
        return [start, start + phrase.length - 1].map((at) => {
            const range = new Range();
            range.setStart(nodes.currentNode, at);
            range.setEnd(nodes.currentNode, at + 1);
            return range.getBoundingClientRect().left;
        });
    }"""
    for message in (page.locator(".user"), page.locator(".text")):
        for phrase in (HEBREW, "In English.", f"# {ARABIC}", "f(x);", "g()"):
            first, last = message.evaluate(ends, phrase)
            assert (first > last) == (phrase == HEBREW), phrase
        font = message.locator("pre code").evaluate("code => getComputedStyle(code).fontFamily")
        assert font.endswith("monospace")


def test_a_double_click_is_one_action(page, server):
    page.locator("#message").fill("Hi")
    button(page, "Send").dblclick(delay=30)
    server.accept()
    server.write("Hello")
    expect(page.locator("[aria-busy=true] .text")).to_have_text("Hello")
    page.locator("#message").fill("A draft")
    button(page, "Stop").dblclick(delay=30)
    expect(last_reply(page)).to_contain_text("Stopped")
    expect(page.locator("#message")).to_have_value("A draft")
    expect(page.locator(".user")).to_have_count(1)


def test_the_focus_returns_to_the_input_after_send_and_stop(page, server):
    page.keyboard.type("Hi")
    button(page, "Send").press("Enter")
    server.accept()
    expect(page.locator("#message")).to_be_focused()
    button(page, "Stop").press("Space")
    expect(last_reply(page)).to_contain_text("Stopped")
    expect(page.locator("#message")).to_be_focused()
    page.keyboard.press("Enter")  # The message had no reply, so it is back in the input.
    server.accept()
    page.keyboard.press("Escape")
    expect(last_reply(page)).to_contain_text("Stopped")
    expect(page.locator(".user")).to_have_text(["Hi"])


def test_a_full_context_offers_to_drop_old_turns(page, server):
    for name in ("one", "two", "three", "four"):
        chat(page, server, f"Turn-{name}", "cat " * 450)
    say(page, "word " * 3000)
    button(page, "Drop old turns").click()
    expect(last_reply(page)).to_contain_text("too long even with no turns")
    expect(page.locator("#message")).to_have_value("word " * 3000)

    assert len(say(page, "word " * 400)["messages"]) == 9  # That attempt lost no turn.
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    button(page, "Drop old turns").click()
    prompt = server.reply("Fits")
    assert "Turn-two" not in prompt and "Turn-three" in prompt
    expect(page.locator(".dropped .user")).to_have_text(["Turn-one", "Turn-two"])
    expect(page.locator(".user")).to_have_count(5)
    expect(page.locator("#message")).to_be_empty()
    assert len(say(page, "More")["messages"]) == 7
    server.accept()


def test_a_reply_that_fills_the_context_offers_to_start_anew(page, server):
    chat(page, server, "Earlier", "Yes")
    say(page, "Go on")
    server.write(" cat" * server.accept().sampling.max_tokens, "length")
    button(page, "Start anew").click()
    prompt = server.reply("Fresh")
    assert "Go on" in prompt and "Earlier" not in prompt
    expect(page.locator(".text")).to_have_text(["Fresh"])


def test_the_chat_follows_a_reply_until_the_user_scrolls_up(page, server):
    def write_up_to(word):
        server.write("line\n\n" * 25 + f"{word}\n\n")
        expect(last := page.locator(".text p").last).to_have_text(word)
        return last

    say(page, "Go on")
    server.accept()
    expect(write_up_to("first")).to_be_in_viewport()
    button(page, "Settings").click()
    expect(write_up_to("second")).to_be_in_viewport()
    page.locator("#message").fill("draft\n" * 20)
    expect(write_up_to("third")).to_be_in_viewport()
    page.locator("#messages").evaluate("pane => pane.scrollBy(0, -200)")
    expect(write_up_to("fourth")).not_to_be_in_viewport()
    page.locator("#messages").evaluate("pane => pane.scrollTo(0, pane.scrollHeight)")
    expect(write_up_to("fifth")).to_be_in_viewport()


def test_every_button_is_in_reach_on_a_small_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 568})
    wide = "x" * 200
    chat(page, server, f"{wide}\n```\n{wide}", f"{wide}\n\n|{wide}|\n|-|\n\n```\n{wide}")
    page.locator("#message").fill("draft\n" * 20)
    button(page, "Settings").click()
    page.evaluate("sessionStorage.setItem('key', 'wrong')")
    for name in ("Use key", "Settings", "Add image", "New chat", "Stop", "Send"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    for selector in ("html", "#messages", "#composer"):
        assert page.locator(selector).evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.locator("#chat").evaluate("box => box.scrollHeight <= box.clientHeight")


GIVE_FILE = """([type, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
  const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
  document.getElementById("message").dispatchEvent(event);
}"""


def test_images_are_pasted_dropped_or_chosen_and_stay_in_the_history(page, server):
    images = [noise(seed=seed) for seed in range(3)]
    page.evaluate(GIVE_FILE, ["paste", "first.png", list(saved(images[0]))])
    page.evaluate(GIVE_FILE, ["drop", MARKUP, list(saved(noise(seed=9)))])
    page.evaluate(GIVE_FILE, ["drop", "second.png", list(saved(images[1]))])
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    files = {"third.png": saved(images[2]), "notes.png": b"text"}
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": file} for name, file in files.items()]
    )
    expect(page.locator("#attach-error")).to_contain_text("notes.png is not a JPEG")
    page.get_by_role("button", name=f"Remove {MARKUP}").click()

    question = say(page, "Which?")["messages"][0]
    urls = [part["image_url"]["url"] for part in question["content"][:-1]]
    assert urls == list(map(data_url, images)) and pictures(server.accept()) == images
    server.write("The second.", "stop")
    last_reply(page)
    expect(page.locator(".turn img")).to_have_count(3)
    expect(page.locator("#attachments img")).to_have_count(0)
    assert say(page, "Why?")["messages"][0] == question
    server.reply("It is.")


def test_a_refused_image_goes_back_into_the_message(page):
    page.evaluate(GIVE_FILE, ["paste", "thin.png", list(saved(noise(300, 1)))])
    say(page, "")
    expect(last_reply(page).get_by_role("alert")).to_contain_text("image 1 of 1 cannot be resized")
    expect(page.get_by_role("button", name="Remove thin.png")).to_be_visible()

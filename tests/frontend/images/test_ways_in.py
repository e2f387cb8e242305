"""Every API, and the client library, gets the same images to the scheduler."""

import itertools

import pytest
from PIL import Image

from headrace import Chat, Client, InvalidRequestError, SamplingParams
from tests.frontend.scripted import ScriptedFrontend
from tests.support.checkpoints import smol_folder
from tests.support.image_files import SEEING, data_url, image_part, noise, pictures, saved
from tests.support.templates import THINK

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_SEEDS = itertools.count()


@pytest.fixture(scope="module")
def seer():
    with ScriptedFrontend(smol_folder(), SEEING, chat_template=THINK) as frontend:
        yield frontend.become_ready(1024)
        assert "Traceback" not in frontend.log.read_text()


@pytest.fixture
def images():
    """Two images that no other test sends, so that their pixels cross the socket."""
    return [noise(16, 8, next(_SEEDS)), noise(8, 24, next(_SEEDS))]


@pytest.fixture
def post(seer, background):
    """Sends a request, and returns its `Submit` and its reply's JSON."""

    def post(path, **body):
        reply = background(seer.http.post, path, json=body)
        request = seer.answer([100])
        return request, reply.result().raise_for_status().json()

    return post


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def block(image):
    data = data_url(image).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def input_image(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def layout(request):
    return request.prompt, [(span.start, span.length, span.digest) for span in request.spans]


def test_the_apis_agree_on_a_users_image_and_a_tools(seer, post, images):
    asked, returned = images
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        user(text("Find"), image_part(asked)),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [text("Saw"), image_part(returned)]},
    ]
    first, reply = post(CHAT, messages=messages)
    assert pictures(first) == images and reply["usage"]["prompt_tokens"] == len(first.prompt)
    assert [(span.length, span.columns) for span in first.spans] == [(2, 2), (3, 1)]
    assert seer.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == first.prompt

    output = [text("Saw", "input_text"), input_image(returned)]
    items = [
        user(text("Find", "input_text"), input_image(asked)),
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    request, response = post(RESPONSES, input=items)
    assert layout(request) == layout(first)
    request, _ = post(RESPONSES, input="And?", previous_response_id=response["id"])
    assert layout(request)[1] == layout(first)[1]

    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Saw"), block(returned)]}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    by_url = {"type": "image", "source": {"type": "url", "url": data_url(asked)}}
    turns = [user(text("Find"), by_url), {"role": "assistant", "content": [use]}, user(result)]
    request, _ = post(MESSAGES, messages=turns, max_tokens=1)
    assert layout(request) == layout(first)
    counted = seer.http.post(f"{MESSAGES}/count_tokens", json={"messages": turns})
    assert counted.json() == {"input_tokens": len(first.prompt)}


def test_an_image_inside_a_document_or_a_failed_result_is_seen(post, images):
    document = {"type": "document", "source": {"type": "content", "content": [block(images[0])]}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    turns = [user(document), user(result | {"content": [block(images[1])]})]
    request, _ = post(MESSAGES, messages=turns, max_tokens=1)
    assert pictures(request) == images[::-1]  # A turn's results come before the rest of it.


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_request_may_set_its_images_size(post, images, path):
    field = "input" if path == RESPONSES else "messages"
    body = {field: [user(block(images[0]))], "mm_processor_kwargs": {"min_pixels": 512}}
    request, _ = post(path, **body, **({"max_tokens": 1} if path == MESSAGES else {}))
    assert pictures(request)[0].size == (32, 16)


@pytest.mark.parametrize(
    ("path", "part", "message"),
    [
        (CHAT, {"type": "input_audio"}, "'input_audio'; this model takes only text and images"),
        (CHAT, {"type": "video_url"}, "'video_url'; this model takes only text and images"),
        (CHAT, {"type": "image_url", "image_url": {"url": 3}}, "image 1 of 1 has no URL or data"),
        (RESPONSES, {"type": "input_image", "file_id": "f"}, "input: image 1 of 1 has a file_id"),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "f"}}, "a file_id"),
        (MESSAGES, {"type": "image"}, "has no URL or data"),
        (MESSAGES, {"type": "document", "source": {"type": "base64"}}, "'document'"),
    ],
)
def test_what_the_model_cannot_read_is_refused_by_name(seer, path, part, message):
    body = {"input": [user(part)]} if path == RESPONSES else {"messages": [user(part)]}
    reply = seer.http.post(path, json=body | ({"max_tokens": 1} if path == MESSAGES else {}))
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_audio_in_the_history_becomes_a_note(seer):
    messages = [user({"type": "input_audio"}), user(text("Hi"))]
    reply = seer.http.post("/tokenize", json={"messages": messages, "return_token_strs": True})
    assert "reads only text and images]" in "".join(reply.json()["token_strs"])


def test_the_client_takes_a_path_bytes_or_a_pil_image(seer, background, images, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(images[0]))
    sideways = noise(16, 8, next(_SEEDS))
    sideways.getexif()[0x0112] = 6
    printed = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    scan = Image.new("I;16B", (8, 8), 90 * 257)  # A scanner's TIFF opens like this.
    given = [path, saved(images[1]), sideways, printed, scan]
    messages = [user(*({"type": "image", "image": each} for each in given))]
    with Client(seer.address) as client:
        reply = background(client.chat, messages, SamplingParams(max_tokens=1))
        request = seer.answer([100])
        assert reply.result().prompt_token_ids == request.prompt == client.tokenize(Chat(messages))
        expected = [*images, sideways.rotate(-90, expand=True), printed.convert("RGB")]
        expected.append(Image.new("RGB", (8, 8), (90, 90, 90)))
        assert [each.tobytes() for each in pictures(request)] == [e.tobytes() for e in expected]
        assert messages[0]["content"][0]["image"] is path

        refusals = {str(path): "pathlib.Path", tmp_path / "b": "No such file", 3: "not int"}
        for image, reason in *refusals.items(), (Image.new("F", (8, 8)), "mode F"):
            with pytest.raises(InvalidRequestError, match=reason):
                client.chat([user({"type": "image", "image": image})])


def test_the_status_tells_whether_images_are_taken(seer, frontend):
    limits = [each.get_with_stats("/status").json()["max_images"] for each in (seer, frontend)]
    assert limits == [999, 0]


def test_a_server_with_its_tower_off_names_the_flag(preparer, images):
    with pytest.raises(InvalidRequestError, match=r"only text, as .* --language-model-only"):
        preparer(vision=None, language_model_only=True)([image_part(images[0])])

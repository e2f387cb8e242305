"""Handles the routes of the Responses API: creating a response, and reading or deleting one."""

import asyncio
from functools import partial

from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from headrace.errors import InvalidRequestError
from headrace.frontend.api.endpoint import REQUEST_ID, Endpoint, HttpRequest, ModelEndpoint
from headrace.frontend.api.fields import renaming_fields
from headrace.frontend.api.replies import Reply, json_reply
from headrace.frontend.api.responses.history import read_conversation
from headrace.frontend.api.responses.request import FIELD_NAMES, ResponseRequest, build_chat
from headrace.frontend.api.responses.shared_store import NOT_STORED, Action, SharedStore
from headrace.frontend.api.responses.writer import ResponseWriter
from headrace.frontend.api.sse import EventStream
from headrace.frontend.api.unenforced import naming_unenforced
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.job import Job
from headrace.frontend.limits.offload import offload
from headrace.frontend.outputs.pieces import write_pieces
from headrace.frontend.served_models import GENERATE, ServedModels


def response_routes(models: ServedModels, store: SharedStore) -> list[Route]:
    by_id = {"GET": partial(_retrieve, store), "DELETE": partial(_delete, store)}
    return [
        Route("/v1/responses", ModelEndpoint(models, GENERATE, partial(_create, store))),
        Route("/v1/responses/{id}", Endpoint(by_id, id_headers=(REQUEST_ID,))),
    ]


async def _create(store: SharedStore, processor: InputProcessor, body: bytes) -> Reply:
    request = await offload(ResponseRequest, body)
    options = request.options
    model_name = processor.catalog.choose(options.model, request.params)
    conversation = await read_conversation(store, options.previous_response_id, request.entries)
    async with processor.intake.preparing(conversation.size):
        # Even a short grammar of a custom tool can be slow, so this stays off `offload`'s threads.
        chat, tools, grammar_field = await asyncio.to_thread(build_chat, request, conversation)
        with renaming_fields(FIELD_NAMES):
            [job] = await processor.prepare([chat], [request.params], grammar_field)
    save = partial(conversation.save, store) if options.store and store.local.max_bytes else None
    writer = ResponseWriter(
        store.new_id(), options, tools, job, model_name, processor.vocabulary, save
    )
    if options.stream:
        return naming_unenforced(_ResponseStream(processor, job, writer), job)

    async def write(_: ReplyBody) -> object:
        # Only the response that the writer builds is needed, not its events.
        await write_pieces(lambda pieces: writer.add(pieces[0]), await processor.run([job]))
        writer.finish()
        return writer.response

    return naming_unenforced(WholeReply(processor, write), job)


class _ResponseStream(EventStream):
    """A stream whose response is stored even if the client leaves, as it may hold an item's id."""

    def __init__(self, processor: InputProcessor, job: Job, writer: ResponseWriter) -> None:
        super().__init__(processor, [job], writer.add, writer.finish, writer.fail, writer.begin())
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._writer.cancel()


async def _retrieve(store: SharedStore, http: HttpRequest) -> Reply:
    if http.query.get("stream", "false") != "false":
        raise InvalidRequestError("stream is not supported for a stored response", "stream")
    [body] = await _ask(store, "read_body", http.path_params["id"])
    return Response(body, media_type="application/json")


async def _delete(store: SharedStore, http: HttpRequest) -> Reply:
    await _ask(store, "delete", id := http.path_params["id"])
    return json_reply({"id": id, "object": "response.deleted", "deleted": True})


async def _ask(store: SharedStore, action: Action, id: str) -> list[bytes]:
    """Acts on the response that a URL names, and refuses an unknown one."""
    if (answer := await store.ask(action, id)) is None:
        message = f"the response {id!r:.80} is not stored. {NOT_STORED}."
        raise InvalidRequestError(message, "response_id", "response_not_found")
    return answer

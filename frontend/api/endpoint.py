"""Runs a route's handler as a bare ASGI app, and cancels it the moment its client disconnects.

The cancellation unwinds the handler's `Generation`, which aborts its requests in the engine.
Nothing wraps `send`, so a streamed chunk goes straight to the server's transport.
"""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from msgspec import Struct
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from headrace.errors import InvalidRequestError
from headrace.frontend.api.replies import ErrorFormat, ErrorReply, Reply, openai_error, random_id
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.decoding import UNDECODABLE, decode_json
from headrace.frontend.limits.body import hand_over, read_body
from headrace.frontend.limits.budget import Share
from headrace.frontend.limits.intake import Intake
from headrace.frontend.limits.offload import offload
from headrace.frontend.served_models import ServedModels, Tasks

REQUEST_ID = b"x-request-id"
_VALID_ID = re.compile(rb"[!-~]{1,200}")  # Printable ASCII without spaces.


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """What a handler gets: the whole body if its route takes one, and the parts of the URL."""

    body: bytes
    scope: Scope
    share: Share | None = None
    """The room that the body takes in its endpoint's `intake`."""

    @property
    def path_params(self) -> Mapping[str, str]:
        """The values of the `{names}` in the route's path, with percent escapes decoded."""
        params: Mapping[str, str] = self.scope["path_params"]
        return params

    @property
    def query(self) -> QueryParams:
        return QueryParams(self.scope["query_string"])


Handler = Callable[[HttpRequest], Awaitable[Reply]]
ModelHandler = Callable[[InputProcessor, bytes], Awaitable[Reply]]


class Endpoint:
    """One route: reads the body, calls the handler, and turns an exception into an error reply."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        error_format: ErrorFormat = openai_error,
        id_headers: tuple[bytes, ...] = (),
        intake: Intake | None = None,
    ) -> None:
        """`handlers` has a handler for each HTTP method. The one for GET also answers HEAD.

        The request id is added to each reply under every header name in `id_headers`. Only a
        route with an `intake` reads a body.
        """
        self._methods = " or ".join(handlers)
        self._handlers = dict(handlers)
        if "GET" in handlers:
            self._handlers["HEAD"] = handlers["GET"]
        self._error_format = error_format
        self._id_headers = id_headers
        self._intake = intake

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = _DisconnectWatcher(receive)
        try:
            reply: Reply | None
            try:
                reply = await self._handle(scope, receive, watcher)
            except Exception as error:
                reply = ErrorReply(error, self._error_format)
            if reply is not None:
                await self._add_request_id(reply, scope)(scope, receive, send)
        except asyncio.CancelledError:
            if not watcher.client_left:  # The server cancelled this task, and not the watcher.
                raise
        finally:
            watcher.stop()

    async def _handle(
        self, scope: Scope, receive: Receive, watcher: "_DisconnectWatcher"
    ) -> Reply | None:
        """Returns the handler's reply, or None if the client left before its body had come."""
        if (handler := self._handlers.get(scope["method"])) is None:
            message = f"{scope['path']} takes {self._methods}, not {scope['method']}"
            error = InvalidRequestError(message, code="method_not_allowed")
            refusal = ErrorReply(error, self._error_format)
            refusal.headers["allow"] = ", ".join(self._handlers)
            return refusal
        if self._intake is None:
            watcher.start()
            return await handler(HttpRequest(b"", scope))
        declared = next((value for name, value in scope["headers"] if name == b"content-length"), 0)
        with Share(self._intake.bodies) as share:
            if (body := await read_body(receive, int(declared), share)) is None:
                return None
            watcher.start()
            return await self._prepare(handler, HttpRequest(body, scope, share), self._intake)

    async def _prepare(self, handler: Handler, request: HttpRequest, intake: Intake) -> Reply:
        async with intake.preparing(len(request.body)):
            return await handler(request)

    def _add_request_id(self, reply: Reply, scope: Scope) -> Reply:
        """Adds the client's own `x-request-id` to the reply if it is valid, or else a new id."""
        client_id = next((value for name, value in scope["headers"] if name == REQUEST_ID), b"")
        id = client_id if _VALID_ID.fullmatch(client_id) else random_id("req_").encode()
        reply.raw_headers += [(name, id) for name in self._id_headers]
        return reply


class ModelEndpoint(Endpoint):
    """A POST route whose handler gets the model that the body's `model` field and `tasks` pick."""

    def __init__(
        self,
        models: ServedModels,
        tasks: Tasks,
        handler: ModelHandler,
        error_format: ErrorFormat = openai_error,
        id_headers: tuple[bytes, ...] = (REQUEST_ID,),
    ) -> None:
        super().__init__({"POST": self._dispatch}, error_format, id_headers, models.intake)
        self._models, self._tasks, self._handler = models, tasks, handler

    async def _prepare(self, handler: Handler, request: HttpRequest, intake: Intake) -> Reply:
        return await handler(request)  # It takes its turn once its model is known.

    async def _dispatch(self, request: HttpRequest) -> Reply:
        body, name = request.body, None
        if len(self._models) > 1:  # A lone model's handler checks the name itself.
            name = await offload(_model_named_in, body, size=len(body))
        processor = self._models.choose(name, self._tasks)
        assert request.share is not None
        hand_over(request.share, processor.intake.bodies)
        async with processor.intake.preparing(len(body)):
            return await self._handler(processor, body)


class _Named(Struct):
    """The one field that picks a model. The decoder skips the others without building them."""

    model: str | None = None


def _model_named_in(body: bytes) -> str | None:
    """Returns a body's `model`, or None for a malformed body, which its handler then refuses."""
    try:
        named: _Named = decode_json(body.removeprefix(BOM_UTF8), _Named)
    except UNDECODABLE:
        return None
    return named.model


class _DisconnectWatcher:
    """Cancels a request's task when its client leaves. It throws away any body that still comes."""

    def __init__(self, receive: Receive) -> None:
        self.client_left = False
        self._receive = receive
        self._watching: asyncio.Task[None] | None = None

    def start(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._watching = asyncio.create_task(self._watch(task))

    def stop(self) -> None:
        if self._watching is not None:
            self._watching.cancel()

    async def _watch(self, task: asyncio.Task[object]) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.client_left = True
        task.cancel()

"""Serves the client library's calls (generate, pool, tokenize and so on) on a ZeroMQ socket.

Every call ends in a reply or a `Failure`, and nothing that a client sends affects another client.
"""

import asyncio
import logging
from collections import deque
from copy import copy
from typing import NamedTuple

import zmq

from headrace.errors import (
    ControlError,
    HeadraceError,
    InvalidRequestError,
    ServerUnavailableError,
    StartupError,
)
from headrace.frontend.engine.channel import Channel
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.limits.offload import SMALL_BYTES, offload
from headrace.frontend.limits.sizes import FRAME
from headrace.frontend.refusals import Refusals
from headrace.frontend.rpc.control import serve_adapter_call, serve_pause_call
from headrace.frontend.rpc.description import describe
from headrace.frontend.rpc.frames import call_number, decode_frame
from headrace.frontend.rpc.peer import Call, Peer
from headrace.frontend.rpc.pooling import serve_pool
from headrace.frontend.rpc.weights import serve_weights
from headrace.frontend.served_models import GENERATE, ServedModels
from headrace.ipc.client_messages import (
    AdapterCall,
    Cancel,
    Describe,
    Detokenize,
    Detokenized,
    Failure,
    Generate,
    PauseCall,
    Pieces,
    Ping,
    Pong,
    Pool,
    ToClient,
    ToFrontend,
    Tokenize,
    Tokenized,
    WeightCall,
)
from headrace.ipc.curve import secure_server

logger = logging.getLogger(__name__)

HIGH_WATER_MARK = 1000  # Messages that ZeroMQ queues for each client, in each direction.
_CALL = "a call on the client socket"  # How the log names a request that came this way.

_SlowCall = Generate | Pool | WeightCall | PauseCall | AdapterCall | Tokenize | Detokenize


class _Invalid(NamedTuple):
    """A frame that holds no valid message."""

    call: int | None
    error: InvalidRequestError


class ClientServer:
    """Listens on a ROUTER socket, and runs each call in its own task. The key guards only TCP."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        models: ServedModels,
        api_keys: list[str],
        refusals: Refusals,
    ) -> None:
        self._models = models
        self._refusals = refusals
        self._peers: dict[bytes, Peer] = {}
        # For each client with a large frame still to decode: that frame and those after it.
        self._inboxes: dict[bytes, deque[memoryview]] = {}
        self._readers: set[asyncio.Task[None]] = set()
        self._socket = context.socket(zmq.ROUTER)
        self._socket.router_mandatory = 1  # Report a full or missing client; drop nothing.
        self._socket.sndhwm = self._socket.rcvhwm = HIGH_WATER_MARK
        self._socket.linger = 500  # Milliseconds for the last replies to leave at shutdown.
        # ZeroMQ disconnects an oversized sender with no explanation, so its limit is only a
        # backstop behind the one in `decode_frame`.
        self._socket.maxmsgsize = 4 * FRAME.size
        self._stop_authenticator = None
        if api_keys and address.startswith("tcp://"):
            # A CURVE socket has one key pair, which each client must derive from its own key.
            self._stop_authenticator = secure_server(self._socket, api_keys[0])
            if len(api_keys) > 1:
                logger.warning("warning: %s takes only the first API key; HTTP takes all", address)
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self._socket.close()
            if self._stop_authenticator:
                self._stop_authenticator()
            raise StartupError(f"cannot listen on {address}: {error}") from None
        self._channel = Channel(self._socket, self._receive)

    @property
    def busy(self) -> bool:
        """Whether any client has an open call or an unsent reply, which a shutdown waits for."""
        return bool(self._inboxes) or any(
            peer.calls or not peer.caught_up.is_set() for peer in self._peers.values()
        )

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for peer in self._peers.values():
            peer.close()
        self._channel.close()
        if self._stop_authenticator:
            self._stop_authenticator()

    def _receive(self) -> None:
        """Reads one message. A client's messages are handled in order, except that pings go first.

        A large one is decoded on a thread, and the client's later ones wait for it.
        """
        identity = self._socket.recv()
        *others, frame = (each.buffer for each in self._socket.recv_multipart(copy=False))
        if others:
            error = InvalidRequestError(f"a message must be one frame, not {len(others) + 1}")
            self._refuse(identity, call_number(frame[:SMALL_BYTES]), error)
            return
        inbox = self._inboxes.get(identity)
        if len(frame) <= SMALL_BYTES:
            message = _read(frame)
            if inbox is None or isinstance(message, Ping):
                self._handle(identity, message, len(frame))
                return
        if inbox is None:
            inbox = self._inboxes[identity] = deque()
            self._readers.add(reader := asyncio.create_task(self._read_inbox(identity)))
            reader.add_done_callback(self._readers.discard)
        inbox.append(frame)

    async def _read_inbox(self, identity: bytes) -> None:
        inbox = self._inboxes[identity]
        try:
            while inbox:
                size = len(inbox[0])
                async with self._models.intake.preparing(size):
                    message = await offload(_read, inbox.popleft())
                self._handle(identity, message, size)
                await asyncio.sleep(0)  # A large call now asks for its turn before the next frame.
        finally:
            del self._inboxes[identity]

    def _peer(self, identity: bytes) -> Peer:
        if identity not in self._peers:
            self._peers[identity] = Peer(self._channel, identity, lambda: self._peers.pop(identity))
        return self._peers[identity]

    def _refuse(self, identity: bytes, call: int | None, error: InvalidRequestError) -> None:
        self._refusals.record(error, _CALL)
        self._peer(identity).send(_failure(call, error))

    def _handle(self, identity: bytes, message: ToFrontend | _Invalid, size: int) -> None:
        """Handles a ping, a `Describe` or a cancel at once, and gives any other call a task."""
        if isinstance(message, _Invalid):
            self._refuse(identity, *message)
            return
        peer = self._peer(identity)
        call = peer.calls.get(message.call)
        if isinstance(message, Ping):
            ready = any(processor.engine.ready for processor in self._models)
            peer.send(Pong(message.call, self._models.first.catalog.base, ready))
        elif isinstance(message, Describe):
            try:
                peer.send(describe(self._models.first, message))
            except ServerUnavailableError as error:
                peer.send(_failure(message.call, error))
        elif isinstance(message, Cancel):
            if call is not None:
                call.cancelled = True
                if call.generation is not None:
                    call.generation.cancel()
        elif call is not None:
            # The number is in use. The client will read the failure as the end of both calls, so
            # the earlier call has to end too.
            peer.calls.pop(message.call).task.cancel()
            in_use = InvalidRequestError(f"call {message.call} is in use", "call")
            self._refuse(identity, message.call, in_use)
        else:
            task = asyncio.create_task(self._serve(peer, message, size))
            peer.calls[message.call] = Call(task, isinstance(message, Generate | Pool))

    async def _serve(self, peer: Peer, message: _SlowCall, size: int) -> None:
        """Runs one call of `size` bytes, and sends its last reply or its failure."""
        reply: ToClient
        try:
            if isinstance(message, Generate):
                reply = await self._generate(peer, message, size)
            elif isinstance(message, WeightCall):
                reply = await serve_weights(self._models, message)
            elif isinstance(message, PauseCall):
                reply = await serve_pause_call(self._models, message)
            elif isinstance(message, AdapterCall):
                reply = await serve_adapter_call(self._models, message)
            elif isinstance(message, Pool):
                reply = await serve_pool(self._models, peer, message, size)
            else:
                processor = self._models.choose(message.model)
                async with processor.intake.preparing(size):
                    reply = await self._convert(processor, message)
        except HeadraceError as error:
            self._refusals.record(error, _CALL)
            reply = _failure(message.call, error)
        except Exception as error:
            logger.exception("a call failed unexpectedly")
            reply = Failure(message.call, "generation", f"internal error: {error!r}")
        peer.send(reply)
        peer.calls.pop(message.call, None)

    async def _convert(
        self, processor: InputProcessor, message: Tokenize | Detokenize
    ) -> Tokenized | Detokenized:
        if isinstance(message, Tokenize):
            tokens = await processor.tokenize(
                message.prompt, message.add_special_tokens, message.truncate_prompt_tokens
            )
            return Tokenized(message.call, tokens)
        text = await processor.detokenize(message.token_ids, message.skip_special_tokens)
        return Detokenized(message.call, text)

    async def _generate(self, peer: Peer, message: Generate, size: int) -> Pieces:
        """Runs a generation and sends its pieces, except the last message, which it returns."""
        call = peer.calls[message.call]
        processor = self._choose_for(message)
        async with processor.intake.preparing(size):
            jobs = await processor.prepare(message.prompts, message.params)
        with processor.start(jobs, message.stream) as generation:
            call.generation = generation
            if call.cancelled:
                generation.cancel()
            while True:
                await peer.caught_up.wait()  # Meanwhile, new tokens merge into one piece.
                pieces = await generation.read()
                if generation.done:
                    return Pieces(message.call, pieces, True)
                peer.send(Pieces(message.call, pieces, False))

    def _choose_for(self, message: Generate) -> InputProcessor:
        """Returns a generation's model. An adapter may be named as the model, or may pick it."""
        name = message.model
        if name is None and message.params and (adapter := message.params[0].adapter):
            name = next((adapter for each in self._models if adapter in each.catalog.entries), None)
            return self._models.choose(name, GENERATE)
        processor = self._models.choose(name, GENERATE)
        if name in processor.catalog.entries:
            for params in message.params:
                processor.catalog.choose(name, params)
        return processor


def _read(frame: memoryview) -> ToFrontend | _Invalid:
    try:
        return decode_frame(frame)
    except InvalidRequestError as error:
        # A copy has no traceback, which would keep the frame.
        return _Invalid(call_number(frame), copy(error))


def _failure(call: int | None, error: HeadraceError) -> Failure:
    if isinstance(error, InvalidRequestError):
        return Failure(call, "invalid", str(error), error.param, error.code)
    if isinstance(error, ServerUnavailableError):
        return Failure(call, "unavailable", str(error))
    return Failure(call, "control" if isinstance(error, ControlError) else "generation", str(error))

"""Rebuilds a request's whole conversation from `previous_response_id` and `item_reference`.

A reference to something that is not stored is refused, and never dropped.
"""

from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.responses.shared_store import NOT_STORED, SharedStore, response_of
from headrace.frontend.api.responses.store import StoredResponse
from headrace.frontend.inputs.log_once import log_once
from headrace.frontend.inputs.unknown_fields import check_length
from headrace.frontend.limits.offload import offload
from headrace.frontend.limits.sizes import BODY, JsonCounter

Json = dict[str, Any]


class _Output(Struct):
    """The part of a stored response that holds its items."""

    output: list[Json]


class Conversation:
    """All the items that a response follows. Each is kept as JSON too, ready to be stored."""

    def __init__(self, earlier: list[bytes], entries: list[bytes]) -> None:
        self._items = earlier + entries
        self._earlier_count = len(earlier)
        self.size = sum(map(len, self._items))
        """The bytes of all the items."""

    @cached_property
    def earlier(self) -> list[Json]:
        """The items up to the end of the previous response."""
        return [msgspec.json.decode(item) for item in self._items[: self._earlier_count]]

    @cached_property
    def entries(self) -> list[Json]:
        """The request's `input`, with no references left."""
        return [msgspec.json.decode(item) for item in self._items[self._earlier_count :]]

    def check_size(self) -> None:
        """Applies the limits on a request again, since a short one can stand for a long one."""
        counter = JsonCounter()
        try:
            BODY.check(self.size)
            for item in self._items:
                counter.add(item)
        except InvalidRequestError as error:
            message = (
                f"input is too large together with the stored items that it refers to: {error}"
            )
            raise InvalidRequestError(message, "input", error.code) from None

    def save(self, store: SharedStore, response: Json) -> bool:
        """Stores a finished response with its conversation. Returns False if it is too large."""
        items = (*self._items, *map(_as_history, response["output"]))
        if store.local.put(response["id"], StoredResponse(msgspec.json.encode(response), items)):
            return True
        log_once("not storing a response that is larger than --responses-store-bytes")
        return False


async def read_conversation(
    store: SharedStore, previous_id: str | None, entries: list[Json]
) -> Conversation:
    """Returns the conversation that has `entries` after the response `previous_id`, if any."""
    earlier = await _earlier_items(store, previous_id)
    check_length("input", len(earlier) + len(entries))
    conversation = Conversation(earlier, await _new_items(store, entries))
    await offload(conversation.check_size, size=conversation.size)
    return conversation


async def _earlier_items(store: SharedStore, previous_id: str | None) -> list[bytes]:
    """Returns each item of the conversation that a request continues, as JSON."""
    if previous_id is None:
        return []
    if (items := await store.ask("read_conversation", previous_id)) is None:
        raise InvalidRequestError(
            f"previous_response_id {previous_id!r:.80} is not stored. {NOT_STORED}. Send the "
            "whole conversation as input instead.",
            "previous_response_id",
            "previous_response_not_found",
        )
    return items


async def _new_items(store: SharedStore, entries: list[Json]) -> list[bytes]:
    """Returns each entry of `input` as JSON, with the stored item in place of a reference."""
    referenced: dict[str, bytes] = {}
    items = await offload(lambda: [msgspec.json.encode(entry) for entry in entries])
    for index, entry in enumerate(entries):
        if _is_reference(entry):
            id = str(entry.get("id"))
            if id not in referenced:
                for body in await store.ask("read_body", response_of(id)) or ():
                    referenced |= await offload(_output_items, body, size=len(body))
            if id not in referenced:
                raise InvalidRequestError(
                    f"input[{index}] is an item_reference to {id!r:.80}, whose response is not "
                    f"stored. {NOT_STORED}. Send whole items instead, as SDKs do under "
                    "store: false.",
                    "input",
                    "item_not_found",
                )
            items[index] = referenced[id]
    return items


def _output_items(body: bytes) -> dict[str, bytes]:
    """Returns a stored response's output items as JSON, by id."""
    output = msgspec.json.decode(body, type=_Output).output
    return {item["id"]: _as_history(item) for item in output}


def _is_reference(entry: Json) -> bool:
    """Returns whether an entry is an `item_reference`, whose type may be left out."""
    kind = entry.get("type")
    return kind == "item_reference" or (kind is None and "id" in entry and "role" not in entry)


def _as_history(item: Json) -> bytes:
    """Returns an output item as JSON, without the logprobs that a later prompt has no use for."""
    if "content" in item:
        parts = [{"type": part["type"], "text": part["text"]} for part in item["content"]]
        item = item | {"content": parts}
    return msgspec.json.encode(item)

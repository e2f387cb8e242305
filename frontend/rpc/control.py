"""Serves the client library's calls that pause, sleep, reset the prefix cache and load adapters."""

from collections.abc import Awaitable
from typing import get_args

from headrace.config.flags import flag_name
from headrace.errors import InvalidRequestError
from headrace.frontend.engine.pausing import Pausing, on_all, require_sleep_mode
from headrace.frontend.served_models import ServedModels
from headrace.ipc.client_messages import AdapterCall, Done, PauseCall, PauseState, WakeTag


async def serve_pause_call(models: ServedModels, message: PauseCall) -> PauseState:
    if message.action == "sleep":
        require_sleep_mode(models.first.config)
    elif message.action != "ask" and not models.first.config.controllable:
        flags = " or ".join(map(flag_name, ("enable_sleep_mode", "enable_control_routes")))
        raise InvalidRequestError(f"{message.action} needs a server that was started with {flags}")
    engines = models.to_pause(message.model, with_workers=message.action in ("sleep", "wake_up"))
    if message.action != "ask":
        await on_all(_operation(engine, message) for engine in engines)
    states = {engine.state for engine in engines}
    return PauseState(message.call, bool(states - {"running"}), "sleeping" in states)


async def serve_adapter_call(models: ServedModels, message: AdapterCall) -> Done:
    catalog = models.for_adapter(message.name, message.model).catalog
    if message.path is None:
        catalog.unload(message.name)
    else:
        await catalog.load(message.name, message.path, message.replace)
    return Done(message.call)


def _operation(engine: Pausing, message: PauseCall) -> Awaitable[None]:
    match message.action:
        case "pause":
            return engine.pause(message.mode, message.clear_cache)
        case "resume":
            return engine.resume()
        case "sleep":
            return engine.sleep(message.level, message.mode)
        case "wake_up":
            return engine.wake(message.tags or get_args(WakeTag))
        case _:
            return engine.reset_cache(message.reset_running_requests)

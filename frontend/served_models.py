"""Picks which of the served models takes a request, by its `model` field and its route's task.

Each model has an `InputProcessor` of its own, so everything after this choice is written for one
model. No two models share a name, whether it is a served name or an adapter's.
"""

from collections.abc import Iterator, Sequence

from headrace.config.flags import flag_name
from headrace.errors import InvalidRequestError
from headrace.frontend.engine.pausing import Pausing
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.catalog import unknown_name_error
from headrace.frontend.limits.intake import Intake

Tasks = tuple[str, ...]
"""The tasks by which a model fits a route, with the best first. With none, every model fits."""

GENERATE: Tasks = ("generate",)
ANY_TASK: Tasks = ()

_VERBS = {
    "generate": "generate text",
    "embed": "embed text",
    "score": "score pairs of texts",
    "classify": "classify text",
}


class ServedModels:
    """The server's models, in the order of the command line."""

    def __init__(self, processors: Sequence[InputProcessor]) -> None:
        self._processors = list(processors)
        self.first = processors[0]
        self.intake = self.first.intake if len(processors) == 1 else Intake()
        """The budgets for a request whose model is not known yet, or that has none."""

    def __iter__(self) -> Iterator[InputProcessor]:
        return iter(self._processors)

    def __len__(self) -> int:
        return len(self._processors)

    def choose(self, name: str | None, tasks: Tasks = ANY_TASK) -> InputProcessor:
        """Returns the model that has this name, or without a name the first that fits `tasks`.

        A model that does not fit is refused, with the names of those that do.
        """
        if name is None:
            return next(self.fitting(tasks), None) or self._check_task(self.first, tasks)
        return self._check_task(self._find(name), tasks)

    def select(self, name: str | None) -> list[InputProcessor]:
        """Returns the models that a server-wide command applies to: the named one, or else all."""
        return list(self) if name is None else [self._find(name)]

    def for_adapter(self, adapter: str, name: str | None) -> InputProcessor:
        """Returns the model on which to load or unload an adapter.

        Without a `name` it is the model that has the adapter, or else the first that allows this.
        """
        holders = [it for it in self if adapter in (*it.catalog.entries, *it.catalog.loading)]
        owners = holders or [each for each in self if adapter in each.catalog.base_names]
        allowed = [each for each in self if each.config.allow_runtime_lora_updating]
        chosen = [*holders, *allowed, self.first][0] if name is None else self._find(name)
        if chosen not in allowed:
            flag = flag_name("allow_runtime_lora_updating")
            raise InvalidRequestError(f"the model {chosen.catalog.base!r} needs {flag} for that")
        if owners and chosen not in owners:
            message = f"the name {adapter!r} is in use by the model {owners[0].catalog.base!r}"
            raise InvalidRequestError(message, "lora_name")
        return chosen

    def to_pause(self, name: str | None, with_workers: bool = False) -> list[Pausing]:
        """Is `select` for a control command. One `with_workers` skips any model that is down."""
        skips = with_workers and name is None
        engines = (each.engine for each in self.select(name))
        return [engine.pausing for engine in engines if not (skips and engine.control.outage)]

    def fitting(self, tasks: Tasks) -> Iterator[InputProcessor]:
        """Yields the models that fit `tasks`, from the best fit to the worst."""
        if not tasks:
            yield from self
        for task in tasks:
            yield from (processor for processor in self if task in processor.tasks)

    def _find(self, name: str) -> InputProcessor:
        for processor in self:
            if name in processor.catalog:
                return processor
        names = [each for processor in self for each in processor.catalog.base_names]
        names += (each for processor in self for each in processor.catalog.entries)
        raise unknown_name_error(name, names, "model")

    def _check_task(self, processor: InputProcessor, tasks: Tasks) -> InputProcessor:
        if not tasks or any(task in processor.tasks for task in tasks):
            return processor
        others = dict.fromkeys(repr(each.catalog.base) for each in self.fitting(tasks))
        advice = f"use {' or '.join(others)}" if others else "this server has no model that does"
        message = f"the model {processor.catalog.base!r} does not {_VERBS[tasks[0]]}; {advice}"
        raise InvalidRequestError(message, "model", "unsupported_task")

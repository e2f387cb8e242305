"""Runs each replica's workers on a Ray cluster, for `--distributed-executor-backend ray`.

Ray only places and watches the workers; steps travel over ZeroMQ. Each replica has one bundle of a
placement group. An actor in that bundle starts the replica's workers just as the launcher would, so
they share a node. When a node is lost, Ray places its bundles again by itself.
"""

import logging
import os
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import zmq
from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.model_files import (
    hub_commit,
    local_folder,
    pin_commits,
    resolve_draft_model,
    resolve_model,
)
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.ipc.launcher_messages import ChildFailed, Downloading, ProcessConfig, WorkerLoaded
from headrace.ipc.process import report
from headrace.launcher import listeners
from headrace.launcher.children import LocalGroup, choose_cause
from headrace.launcher.compatibility import check_combinations
from headrace.version import VERSION

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise StartupError("--distributed-executor-backend ray needs `pip install ray`") from None

_PLACEMENT_SECONDS = 60  # How long start-up waits for the cluster to have room.
_POLL_MILLISECONDS = 200
# An actor inherits the environment of `ray start`. These variables follow the launcher's instead.
_FORWARDED_PREFIXES = ("HF_", "HUGGING_FACE_", "HUGGINGFACE_", "NCCL_", "TORCH_NCCL_")

_Event = Downloading | WorkerLoaded | str
"""What an actor tells the launcher: a report to pass on, or the cause of a failure."""


def forwarded_variables(config: ServerConfig) -> dict[str, str]:
    """Returns the environment variables that the workers get from the launcher."""
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_PREFIXES)
    }
    if config.hf_token or variables.keys() & {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}:
        from huggingface_hub.constants import ENDPOINT  # An actor must import it later; see below.

        variables["HF_ENDPOINT"] = ENDPOINT  # The token must not go to a node's own mirror.
    return variables


class RayCluster:
    """A connection to a running Ray cluster, with room reserved there for every replica."""

    step_addresses: list[str]
    """For each replica, the TCP address on this node at which its scheduler will listen."""
    step_key: str
    """A new random key, with which the schedulers and workers encrypt their links."""

    def __init__(self, stack: ExitStack, config: ServerConfig, startup_seconds: float) -> None:
        if ":" in config.device:
            raise StartupError(f"--device {config.device} cannot go with Ray, which picks the GPUs")
        with TemporaryDirectory() as scratch:  # Fail before any wait for room.
            check_combinations(config, resolve_model(config, Path(scratch)))
        try:  # With an address, Ray never starts a cluster of its own.
            if not ray.is_initialized():  # Several models share one connection.
                address = os.environ.get("RAY_ADDRESS") or "auto"
                ray.init(address=address, logging_level=logging.WARNING)
                stack.callback(ray.shutdown)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise StartupError(
                f"cannot join a Ray cluster; run `ray start` first: {error}"
            ) from None

        on_gpu = config.device != "cpu" and (
            config.device != "auto" or "GPU" in ray.cluster_resources()
        )
        self._bundle = {"CPU": config.threads or 1}
        if on_gpu:
            self._bundle["GPU"] = config.tensor_parallel_size
        replicas = config.data_parallel_size
        self._placement_group = ray.util.placement_group(
            [dict(self._bundle)] * replicas, strategy="SPREAD"
        )
        seconds = min(_PLACEMENT_SECONDS, startup_seconds)
        if not self._placement_group.wait(seconds):
            free = {name: ray.available_resources().get(name, 0) for name in self._bundle}
            raise StartupError(
                f"after {seconds:g} s Ray has no room for {replicas} replicas that each need "
                f"{self._bundle} on one node; the cluster has {free} free"
            )

        node_id = ray.get_runtime_context().get_node_id()
        host = next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id)
        self.step_key = secrets.token_urlsafe(32)
        self.step_addresses = [
            listeners.claim_socket(stack, f"tcp://{host}:0") for _ in range(replicas)
        ]

    def spawn(self, replica: int) -> "RayGroup":
        """Starts an actor in the replica's bundle. Its workers start when they are configured."""
        actor_class = ray.remote(_WorkerHost).options(
            num_cpus=self._bundle["CPU"],
            num_gpus=self._bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, replica),
        )
        return RayGroup(actor_class.remote(), replica)


class RayGroup:
    """A `ChildGroup` for one replica's workers, which a `_WorkerHost` actor runs on some node."""

    def __init__(self, actor: Any, replica: int) -> None:
        self._actor = actor
        self._replica = replica
        self._call: Any = None  # The ObjectRef of the actor's pending `next_event`.
        self._report_address = ""

    def configure(self, process_config: ProcessConfig) -> None:
        # A branch may have moved since the launcher resolved it.
        config = pin_commits(process_config.config, process_config.model)
        # Workers have no use for the API key, so it does not travel through Ray.
        config = replace(config, api_key=None, model=_absolute(config.model))
        if config.tokenizer:
            config = replace(config, tokenizer=_absolute(config.tokenizer))
        if process_config.draft_model and config.speculative and config.speculative != "mtp":
            config = replace(config, speculative=_absolute(config.speculative))
        encoded = msgspec.json.encode(replace(process_config, config=config))
        self._report_address = process_config.report_address
        # Ray's `runtime_env` would show the token in its dashboard, and expand any "$" in a value.
        self._actor.start.remote(VERSION, encoded, forwarded_variables(config))
        self._call = self._actor.next_event.remote()

    def failure(self, frozen_seconds: float) -> str | None:
        """Also passes on the node's reports, which cannot reach this node by themselves."""
        done, _ = ray.wait([self._call], timeout=0)
        if not done:
            return None
        try:
            event = msgspec.json.decode(ray.get(self._call), type=_Event)
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[-300:]  # Ray's errors run to many lines.
            return f"Ray lost the workers of replica {self._replica}: {cause}"
        if isinstance(event, str):
            return f"on the node of replica {self._replica}, {event}"
        report(self._report_address, event)
        self._call = self._actor.next_event.remote()
        return None

    def signal(self, number: int) -> None:
        """Kills the actor, whatever the signal. Its workers do not outlive it."""
        ray.kill(self._actor)

    def terminate(self) -> None:
        self.signal(signal.SIGKILL)

    def reap(self, deadline: float) -> None:
        if self._call is not None:
            ray.wait([self._call], timeout=max(deadline - time.monotonic(), 0))


def _absolute(model: str) -> str:
    """Makes a model's path absolute, since an actor has another working directory."""
    return str(local_folder(model, "config.json") or model)


class _WorkerHost:
    """The Ray actor that stands in for the launcher on the node of one replica's workers."""

    def start(
        self, launcher_version: str, encoded_config: bytes, variables: dict[str, str]
    ) -> None:
        os.environ.update(variables)  # The hub's library reads these when it is imported, later.
        self._events = _run_workers(launcher_version, encoded_config)

    def next_event(self) -> bytes:
        """Blocks until there is an `_Event`, and returns it as JSON."""
        return msgspec.json.encode(next(self._events))


def _run_workers(launcher_version: str, encoded_config: bytes) -> Iterator[_Event]:
    """Yields the results of `_WorkerHost.next_event`. The workers are gone before the last one."""
    if launcher_version != VERSION:
        yield f"Headrace is {VERSION}, but the launcher's is {launcher_version}"
        return
    process_config = msgspec.json.decode(encoded_config, type=ProcessConfig)
    failure = None
    try:
        with ExitStack() as stack:
            if uses_hub := _uses_hub(process_config):
                yield Downloading(process_config.replica, process_config.restarts, done=False)
            workers, reports = _start_workers(stack, process_config)
            if uses_hub:
                yield Downloading(process_config.replica, process_config.restarts, done=True)
            while failure is None:
                failure = workers.failure(process_config.config.frozen_seconds)
                if reports.poll(_POLL_MILLISECONDS):
                    message = msgspec.msgpack.decode(
                        reports.recv(), type=WorkerLoaded | ChildFailed
                    )
                    if isinstance(message, ChildFailed):
                        failure = choose_cause(message, failure)
                    else:
                        yield message
    except StartupError as error:
        failure = str(error)
    yield failure


def _start_workers(
    stack: ExitStack, process_config: ProcessConfig
) -> tuple[LocalGroup, zmq.Socket[bytes]]:
    """Starts a replica's workers on this node. Returns them, and the socket they report to."""
    config = process_config.config
    folder = listeners.make_private_folder(stack)
    model = resolve_model(config, folder, alone=not process_config.label)
    if _without_location(model) != _without_location(process_config.model):
        raise StartupError(f"{config.model} is not the same model as on the launcher's machine")
    report_address = f"ipc://{folder}/report.sock"
    context = stack.enter_context(zmq.Context())
    reports = stack.enter_context(context.socket(zmq.PULL))
    reports.bind(report_address)
    workers = LocalGroup("worker", config.tensor_parallel_size)
    stack.callback(workers.reap, 0)  # A deadline that has passed kills them at once.
    workers.configure(
        replace(
            process_config,
            model=model,
            draft_model=resolve_draft_model(config, model, folder, _draft_commit(process_config)),
            private_folder=str(folder),
            report_address=report_address,
        )
    )
    return workers, reports


def _uses_hub(process_config: ProcessConfig) -> bool:
    config = process_config.config  # After `pin_commits`, only names on the hub have a revision.
    return bool(config.revision or config.tokenizer_revision or _draft_commit(process_config))


def _draft_commit(process_config: ProcessConfig) -> str | None:
    name, draft = process_config.config.speculative, process_config.draft_model
    return hub_commit(name, draft.folder) if name and draft and name != "mtp" else None


def _without_location(model: ModelConfig) -> ModelConfig:
    """Keeps only the name of the model's folder, which for a hub model is its commit."""
    return replace(model, folder=Path(model.folder).name, tokenizer_folder="")

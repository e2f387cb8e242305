"""Defines the flags for how many processes run, and what happens when one fails."""

from typing import Annotated, Literal

from msgspec import Meta

from headrace.config.groups.flag import Flag, Group, Positive
from headrace.config.groups.weights import WeightFlags

_MAX_FROZEN_SECONDS = 15.0
_SECONDS_PER_DAY = 86400


class ProcessFlags(WeightFlags, frozen=True, kw_only=True):
    """A part of `ServerConfig`."""

    max_queued_requests: Annotated[
        Positive,
        Flag(
            Group.RELIABILITY,
            "With this many requests running and waiting, new ones are refused (HTTP 429).",
            scope="all",
        ),
    ] = 65536
    max_restarts: Annotated[
        int,
        Meta(ge=0),
        Flag(
            Group.RELIABILITY,
            "The most failed processes to replace in ten minutes. `0` turns recovery off.",
            docs="reliability.md#recovery",
            scope="all",
        ),
    ] = 10
    step_timeout: Annotated[
        Annotated[float, Meta(ge=0.1, le=_SECONDS_PER_DAY)] | None,
        Flag(
            Group.RELIABILITY,
            "The seconds that a worker may stay silent before it is replaced.",
            default="30 on a GPU, 600 on a CPU",
            scope="all",
        ),
    ] = None
    disable_log_stats: Annotated[
        bool, Flag(Group.RELIABILITY, "Turns the log's throughput lines off.", scope="all")
    ] = False
    shutdown_timeout: Annotated[
        float,
        Meta(ge=0, le=_SECONDS_PER_DAY),
        Flag(
            Group.RELIABILITY,
            "The seconds that open requests get to finish after SIGTERM.",
            scope="server",
        ),
    ] = 25.0

    tensor_parallel_size: Annotated[
        int,
        Meta(ge=1, le=64),
        Flag(
            Group.PARALLELISM,
            "The number of GPUs that share one copy of the model.",
            short="-tp",
            docs="scaling.md",
        ),
    ] = 1
    enable_expert_parallel: Annotated[
        bool,
        Flag(
            Group.PARALLELISM,
            "Give each GPU of `--tensor-parallel-size` some of the experts whole, instead of a "
            "slice of each.",
            short="-ep",
            docs="scaling.md#expert-parallelism",
        ),
    ] = False
    data_parallel_size: Annotated[
        int,
        Meta(ge=1, le=256),
        Flag(Group.PARALLELISM, "The number of replicas of the model to run.", short="-dp"),
    ] = 1
    api_server_count: Annotated[
        int,
        Meta(ge=1, le=64),
        Flag(
            Group.PARALLELISM,
            "The number of frontend processes that share the HTTP port.",
            short="-asc",
            scope="server",
        ),
    ] = 1
    distributed_backend: Annotated[
        Literal["auto", "nccl", "gloo"],
        Flag(
            Group.PARALLELISM,
            "How tensor-parallel workers communicate. `auto` is `nccl` on GPUs and `gloo` on "
            "CPUs. With `gloo`, workers may share a GPU.",
            scope="all",
        ),
    ] = "auto"
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"],
        Flag(
            Group.PARALLELISM,
            "Where replicas run: `mp` on this machine, or `ray` on a Ray cluster.",
            aliases=(("uni", "mp"),),
            scope="server",
        ),
    ] = "mp"

    @property
    def frozen_seconds(self) -> float:
        """How long a process may stay stopped by a signal before it counts as failed."""
        return min(self.step_timeout or _MAX_FROZEN_SECONDS, _MAX_FROZEN_SECONDS)

    def step_seconds(self, device: str) -> float:
        """Returns how long a worker may stay silent: `step_timeout`, or the device's default."""
        return self.step_timeout or (600.0 if device == "cpu" else 30.0)

    @property
    def workers_per_machine(self) -> int:
        """How many workers are known to share a machine. Ray may place each replica elsewhere."""
        if self.distributed_executor_backend == "ray":
            return self.tensor_parallel_size
        return self.tensor_parallel_size * self.data_parallel_size

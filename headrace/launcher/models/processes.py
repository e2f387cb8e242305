"""Starts one model's workers and schedulers, finds its files, and writes their `ProcessConfig`.

A model's processes know of no other model. They have a folder of their own for their sockets.
"""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from headrace.checkpoint.adapter_files import resolve_adapters
from headrace.checkpoint.model_files import (
    preview_model,
    resolve_draft_model,
    resolve_model,
)
from headrace.config.model_list import naming_model
from headrace.config.server_config import ServerConfig
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.scheduler_messages import Role
from headrace.launcher.children import ChildGroup, LocalGroup
from headrace.launcher.compatibility import check_combinations, check_draft_model
from headrace.launcher.listeners import model_folder
from headrace.launcher.supervisor import GroupId

_REPLICA_ROLES: tuple[Role, ...] = ("worker", "scheduler")


class ModelProcesses:
    """The children of the server's model number `index`. The frontends count as the first's."""

    def __init__(
        self,
        stack: ExitStack,
        server: ServerConfig,
        index: int,
        server_folder: Path,
        startup_seconds: float,
    ) -> None:
        self.groups: dict[GroupId, ChildGroup] = {}
        """The running children. The model's supervisor keeps this up to date."""
        self._config = replace(server.each_model[index], port=server.port, socket=server.socket)
        self._label = self._config.served_names[0] if server.models else ""
        self._is_first = index == 0
        self._folder = model_folder(server_folder, index)
        self._folder.mkdir(exist_ok=True)
        self._startup_seconds = startup_seconds
        self._ray = None
        if self._config.distributed_executor_backend == "ray":
            from headrace.launcher.ray_workers import RayCluster

            with naming_model(self._label):
                self._ray = RayCluster(stack, self._config, startup_seconds)

    def start(self, http_fds: list[int]) -> None:
        """Starts the children, which then wait for their configuration."""
        for replica in range(self._config.data_parallel_size):
            for role in _REPLICA_ROLES:
                self.groups[role, replica] = self.spawn((role, replica))
                if self._is_first and len(self.groups) == 1:  # Right after the first worker.
                    count = self._config.api_server_count
                    self.groups["frontend", 0] = LocalGroup("frontend", count, http_fds)

    def spawn(self, group_id: GroupId) -> ChildGroup:
        """Starts a replica's scheduler or its workers."""
        role, replica = group_id
        if role == "scheduler":
            return LocalGroup(role)
        if self._ray:
            return self._ray.spawn(replica)
        return LocalGroup(role, self._config.tensor_parallel_size)

    def preview(self) -> None:
        """Refuses a model or flags that cannot be served, without downloading any weights."""
        with naming_model(self._label), TemporaryDirectory() as scratch:
            model, _ = preview_model(self._config, Path(scratch), alone=not self._label)
            check_combinations(self._config, model)

    def resolve(self, client_address: str, http_fds: list[int]) -> ProcessConfig:
        """Finds or downloads the model, its draft model and its adapters."""
        config, folder, ray = self._config, self._folder, self._ray
        replicas = range(config.data_parallel_size)
        local_step_addresses = [f"ipc://{folder}/step{replica}" for replica in replicas]
        with naming_model(self._label):
            model = resolve_model(config, folder, alone=not self._label)
            check_combinations(config, model)
            return ProcessConfig(
                config=resolve_adapters(config, model),
                model=model,
                client_address=client_address,
                http_fds=http_fds,
                request_addresses=[f"ipc://{folder}/request{replica}" for replica in replicas],
                step_addresses=ray.step_addresses if ray else local_step_addresses,
                report_address=f"ipc://{folder}/report.sock",
                draft_model=check_draft_model(config, resolve_draft_model(config, model, folder)),
                private_folder=str(folder),
                step_key=ray.step_key if ray else None,
                startup_seconds=self._startup_seconds,
                label=self._label,
            )

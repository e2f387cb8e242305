"""Defines what the launcher tells its child processes, and what they report back to it."""

from msgspec import Struct

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.server_config import ServerConfig
from headrace.ipc.scheduler_messages import EngineInfo, Role


class ProcessConfig(Struct):
    """Holds everything that a child process needs to run. The launcher sends it once, at start.

    Unlike the other messages, it arrives as one line of JSON on the child's standard input.
    """

    config: ServerConfig
    model: ModelConfig
    client_address: str
    """The first frontend binds a ZeroMQ ROUTER socket here, for the client library."""
    http_fds: list[int]
    """These are the descriptors of the listening HTTP sockets, which the frontends inherit."""
    request_addresses: list[str]
    """The scheduler of replica i binds a ROUTER at entry i, for the frontends."""
    step_addresses: list[str]
    """The scheduler of replica i binds a ROUTER at entry i, for its worker of rank 0."""
    report_address: str
    """The child sends its `ToLauncher` reports to the PULL socket at this address.

    The launcher binds that socket. For a worker on Ray, the worker's Ray actor binds it instead.
    """
    draft_model: ModelConfig | None = None
    private_folder: str = ""
    """This folder of mode 0700 holds the server's sockets and the ranks' rendezvous files."""
    step_key: str | None = None
    """This key encrypts the scheduler's link to its worker. It is set only for a TCP link."""
    startup_seconds: float = 600
    """A replica has this long to become ready. The value comes from HEADRACE_STARTUP_TIMEOUT."""
    replica: int = 0
    """This is the child's data-parallel replica. It is 0 for a frontend, which serves them all."""
    rank: int = 0
    """This is a worker's tensor-parallel rank, or a frontend's index among the frontends."""
    peer_pids: list[int] = []
    """These are the pids of the replica's workers, or of all the frontends, in order of rank."""
    restarts: int = 0
    """The launcher has replaced the processes of this role and replica this many times."""
    launcher_fd: int | None = None
    """A frontend sends heartbeats on this inherited socket, and reads from it why it must stop."""
    label: str = ""
    """In a server with several models, this is the name of the model that the fields describe."""
    other_models: list["ProcessConfig"] = []
    """A frontend gets the first model's config, with those of any other models here."""

    def outage_address(self, frontend: int) -> str:
        """Returns where a frontend binds a PULL socket for this model's `Outage` messages."""
        return f"ipc://{self.private_folder}/outage{frontend}"


class Outage(Struct):
    """From the launcher to each frontend, if the server goes on without one of its models."""

    reason: str | None
    """This says why the model is down, or is None once it serves again."""


class Downloading(Struct, tag=True):
    """From a Ray node to the launcher, before and after the node fetches the model from the hub.

    The time between the two messages does not count against the start-up deadline.
    """

    replica: int
    restarts: int
    """This is the worker's `ProcessConfig.restarts`, so a replaced worker's report is ignored."""
    done: bool


class WorkerLoaded(Struct, tag=True):
    """From a rank 0 worker to the launcher, once its model is loaded and it can take steps.

    After a restart, this message starts the timeout within which the replica must be ready again.
    """

    replica: int
    restarts: int
    """This is the worker's `ProcessConfig.restarts`, so a replaced worker's report is ignored."""


class ReplicaReady(Struct, tag=True):
    """From each frontend to the launcher, whenever a replica comes up or comes back.

    A request that this frontend sends to the replica from then on is served.
    """

    engine: EngineInfo
    replica: int
    frontend: int
    """This is the sender's index among the frontends."""


class ChildFailed(Struct, tag=True):
    """From a child to the launcher, when the child fails or finds that another one hangs.

    The scheduler reports a worker that hangs, and a frontend reports a scheduler that hangs. The
    fields always describe the process that failed, even when another process sends the report.
    """

    role: Role
    replica: int
    restarts: int
    """This is the failed process's `ProcessConfig.restarts`, so that a late report is ignored."""
    message: str


ToLauncher = Downloading | WorkerLoaded | ReplicaReady | ChildFailed

"""Defines the flags for where the server listens, and who may use it."""

from typing import Annotated

from msgspec import Meta, field

from headrace.config.groups.flag import Flag, Group, Name
from headrace.config.groups.model import ModelFlags

KEY_VARIABLE = "HEADRACE_API_KEY"
KEY_VARIABLES = (KEY_VARIABLE, "VLLM_API_KEY")  # The commands take the first that is set.

Key = Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]


class NetworkFlags(ModelFlags, frozen=True, kw_only=True):
    """A part of `ServerConfig`."""

    host: Annotated[
        str,
        Flag(
            Group.NETWORK,
            "The address that the HTTP server listens on. Without `--api-key`, any address but "
            "loopback logs a warning.",
        ),
    ] = "127.0.0.1"
    port: Annotated[
        int,
        Meta(ge=0, le=65535),
        Flag(
            Group.NETWORK, "The HTTP port. `0` takes a free port, which is the default of `launch`."
        ),
    ] = 8000
    socket: Annotated[
        str | None,
        Flag(
            Group.NETWORK,
            "The address for the Python client: a path, `ipc://PATH` or `tcp://HOST:PORT`. TCP "
            "needs `--api-key`.",
            default="the socket where `Client()` looks; a private one under `launch`",
            docs="serving.md#sockets",
        ),
    ] = None
    api_key: Annotated[
        Key | Annotated[list[Key], Meta(min_length=1)] | None,
        Flag(
            Group.NETWORK,
            "The key that HTTP and TCP clients must present. Given several, HTTP takes any of "
            "them, and TCP the first.",
            accepts="printable ASCII with no spaces",
            envvars=KEY_VARIABLES,
            metavar="KEY...",
            several=True,
            secret=True,
            docs="reliability.md#access",
        ),
    ] = None
    allowed_origins: Annotated[
        list[Name],
        Flag(
            Group.NETWORK,
            "The origins whose web pages may call the server (CORS).",
            accepts='a JSON list, such as `["https://app.example"]` or `["*"]`',
            metavar="JSON",
        ),
    ] = field(default_factory=list)
    allowed_methods: Annotated[
        list[Name],
        Flag(
            Group.NETWORK,
            "The HTTP methods that those pages may use.",
            default="all",
            accepts="a JSON list",
            metavar="JSON",
        ),
    ] = field(default_factory=lambda: ["*"])
    allowed_headers: Annotated[
        list[Name],
        Flag(
            Group.NETWORK,
            "The request headers that those pages may send.",
            default="all",
            accepts="a JSON list",
            metavar="JSON",
        ),
    ] = field(default_factory=lambda: ["*"])
    allow_credentials: Annotated[
        bool, Flag(Group.NETWORK, "Lets those pages send cookies and other credentials.")
    ] = False
    ssl_certfile: Annotated[
        str | None,
        Flag(Group.NETWORK, "A PEM file with the server's certificate chain. It turns HTTPS on."),
    ] = None
    ssl_keyfile: Annotated[
        str | None,
        Flag(
            Group.NETWORK,
            "A PEM file with the certificate's private key.",
            default="the key in `--ssl-certfile`",
        ),
    ] = None
    ssl_ca_certs: Annotated[
        str | None,
        Flag(Group.NETWORK, "A PEM file with the authorities that sign clients' certificates."),
    ] = None
    ssl_cert_reqs: Annotated[
        int,
        Meta(ge=0, le=2),
        Flag(
            Group.NETWORK,
            "Whether a client's certificate is ignored (`0`), optional (`1`) or required (`2`).",
        ),
    ] = 0
    ssl_ciphers: Annotated[
        str | None,
        Flag(Group.NETWORK, "OpenSSL's list of the ciphers for TLS 1.2.", default="Python's"),
    ] = None
    access_log: Annotated[bool, Flag(Group.NETWORK, "Logs one line for each HTTP request.")] = False
    disable_access_log_for_endpoints: Annotated[
        str | None,
        Flag(Group.NETWORK, "The paths that the access log leaves out, as in `/health,/metrics`."),
    ] = None

    @property
    def api_keys(self) -> list[str]:
        """Every key that the server takes. With none, it serves everyone."""
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

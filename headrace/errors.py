"""Defines the exceptions that users see. The message of each one names its cause."""


class HeadraceError(Exception):
    """The base class of every error that Headrace raises on purpose."""


class StartupError(HeadraceError):
    """The cluster cannot start with this model or these flags."""


class UsageError(StartupError):
    """The flags cannot be read: one is unknown, say, or lacks its value."""


class ServerUnavailableError(HeadraceError):
    """No server answers at the address, or the server went away."""


class OverloadedError(ServerUnavailableError):
    """The server's request queue is full. Over HTTP this is a 429."""


class InvalidRequestError(HeadraceError, ValueError):
    """A request was refused before it started. Over HTTP this is a 400.

    As in OpenAI's errors, `param` names the field at fault and `code` is for programs to match.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ControlError(HeadraceError):
    """A worker failed in a control command, such as a sleep. Over HTTP this is a 500."""


class GenerationError(HeadraceError):
    """A request failed after it was accepted."""


class ImpossibleRequestError(GenerationError):
    """A request's sampling parameters or grammar allowed no next token. Over HTTP this is a 400."""

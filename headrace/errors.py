"""The exceptions that users see. Each message names its cause."""


class HeadraceError(Exception):
    """The parent of every error that Headrace raises on purpose."""


class StartupError(HeadraceError):
    """The cluster cannot start with this model or these flags."""


class ServerUnavailableError(HeadraceError):
    """No server answers at the address, or it went away."""


class OverloadedError(ServerUnavailableError):
    """The queue is full. Over HTTP this is a 429."""


class InvalidRequestError(HeadraceError, ValueError):
    """A request was refused before any work on it. Over HTTP this is a 400."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class GenerationError(HeadraceError):
    """A request failed after it was accepted."""


class ImpossibleRequestError(GenerationError):
    """Its own controls or grammar left no way to go on. Over HTTP this is a 400."""

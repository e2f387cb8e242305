"""Downloads models and adapters from the Hugging Face hub, or finds them in its cache when offline.

All of a repository's files come from one commit, even if it is updated during the download.
The hub's library does the retrying, and removes a partial file when it is interrupted.
"""

import logging
from pathlib import Path

from huggingface_hub import (
    errors,
    hf_hub_download,
    list_repo_files,
    model_info,
    try_to_load_from_cache,
)

from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

_BUSY = (429, 500, 502, 503, 504)

logger = logging.getLogger(__name__)


class Repository:
    """A model, tokenizer or adapter on the hub. Creating this downloads only `config_file`."""

    folder: Path
    """This is the snapshot's folder in the local cache, which is named after its commit."""
    files: list[str]
    """These are the files on the hub or, if the hub does not answer, those in `folder`."""

    def __init__(
        self,
        name: str,
        config: ServerConfig,
        revision: str | None = None,
        config_file: str = "config.json",
    ) -> None:
        self._name = name
        self._revision = revision
        self._token = config.hf_token
        self._cache = config.download_dir and Path(config.download_dir).expanduser().absolute()
        self._config_file = config_file
        self._hub_error: Exception | None = None  # Why the cached copy is used, if it is.
        try:  # This call is not retried, so that a cached model starts at once if the hub is down.
            info = model_info(name, revision=revision, timeout=10, token=self._token)
        except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
            self._hub_error = error
            if folder := self._cached_folder():
                self.folder, self.files = folder, [path.name for path in folder.iterdir()]
                logger.info("the hub does not answer for %s, so its cached copy is used", name)
            else:
                self._wait_for_hub(revision)
        else:
            self.files = [file.rfilename for file in info.siblings or []]
            self.folder = self._download(config_file, revision).parent

    def fetch(self, files: list[str]) -> None:
        """Downloads those of `files` that are not yet in `folder`."""
        missing = [file for file in files if not (self.folder / file).exists()]
        if not missing:
            return
        self.require_online(missing[0])
        logger.info("downloading %s from %s", ", ".join(missing), self._name)
        # Ctrl-C interrupts only this thread, so another would leave its partial file behind. The
        # hub's Xet storage fetches each file over many connections anyway.
        for file in missing:
            self._download(file, self.folder.name)

    def require_online(self, file: str) -> None:
        """Makes `files` the hub's own list, or raises, saying that the cache lacks `file`."""
        try:
            self._wait_for_hub(self.folder.name)
        except StartupError as error:
            raise StartupError(f"the cached copy lacks {file}, and {error}") from None

    def _wait_for_hub(self, revision: str | None) -> None:
        """Lists the files if the hub was only busy, through calls that the library retries."""
        if self._hub_error is None:
            return
        if _status(self._hub_error) not in _BUSY:
            raise StartupError(self._explain(self._hub_error)) from None
        self.folder = self._download(self._config_file, revision).parent
        try:
            self.files = list_repo_files(self._name, revision=self.folder.name, token=self._token)
        except Exception as error:
            raise StartupError(self._explain(error)) from None
        self._hub_error = None

    def _cached_folder(self) -> Path | None:
        try:
            config = try_to_load_from_cache(
                self._name, self._config_file, self._cache, self._revision
            )
        except errors.HFValidationError:
            return None
        return Path(config).parent if isinstance(config, str) else None

    def _download(self, file: str, revision: str | None) -> Path:
        try:
            path = hf_hub_download(
                self._name, file, revision=revision, token=self._token, cache_dir=self._cache
            )
        except errors.RemoteEntryNotFoundError:
            raise StartupError(f"{self._name} has no {file}") from None
        except Exception as error:
            raise StartupError(self._explain(error)) from None
        return Path(path)

    def _explain(self, error: BaseException) -> str:
        """Turns an error from the hub's client into a message that tells the user what to do."""
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self._name} is gated: accept its terms at https://huggingface.co/{self._name}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self._name} has no branch, tag or commit {self._revision!r}"
        if _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return (
                f"{self._name} is neither a folder nor a model that the hub shows; check the name, "
                "and for a private model run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__  # Its own message blames the connection, whatever the cause.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"{self._name} is not a folder, and cannot be fetched from the hub: {reason}"


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status that caused an error, if one did."""
    return getattr(getattr(error, "response", None), "status_code", None)

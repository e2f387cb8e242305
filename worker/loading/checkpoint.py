"""Reads a checkpoint's safetensors files into tensors that the model has already allocated.

While a model is built, it says which tensors it expects, and schedules the loaders that read them.
`check` then looks for missing and unexpected tensors, and `loading` runs the loaders on background
threads. Every stored tensor must be expected or ignored by name, so no weight is silently left out.

`worker/updating/` runs the loaders again on new weights. So everything that a model derives from a
stored tensor must be derived inside a loader.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from headrace.checkpoint.model_config import ModelConfig, read_json
from headrace.checkpoint.tensor_names import head_name, text_name
from headrace.errors import StartupError

ReadFn = Callable[[str], Tensor]
"""`read(name)` returns a stored tensor as a view of the mapped file."""

FLOATS = ("BF16", "F16", "F32", "F64")
# Quantized checkpoints have these beside their weights. Stored scales for activations are of no
# use, because a matmul's input is either not rounded or scaled by its own largest value. For keys
# and values, see `kv_scales.py`.
_CALIBRATION = re.compile(
    r".*\.((input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)|weight_shape)"
)
_LOADING_THREADS = 4
# A thread maps its files anew after this many bytes, so their pages never pile up in the process.
_BATCH_BYTES = 32 << 20
# Mapping a file parses its header again, so a batch is larger if files have many small tensors.
_BATCH_BYTES_PER_TENSOR = 16 << 10
_NAMES_SHOWN = 5  # In an error message.


@dataclass(frozen=True)
class Header:
    """What a safetensors header says of one tensor."""

    file: Path
    name: str
    """The name in the file, before `text_name` or `head_name` has normalized it."""
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class LoadRequest:
    """A loader, which copies stored tensors into a part of the model."""

    loader: Callable[[ReadFn], object]
    nbytes: int
    names: set[str] = field(default_factory=set)
    """The tensors that the loader reads. Its first run fills this in."""

    def run(self, read: ReadFn) -> None:
        def read_and_note(name: str) -> Tensor:
            self.names.add(name)
            return read(name)

        self.loader(read_and_note)


class Checkpoint:
    """The text model's tensors in a model folder. Creating it reads only the files' headers."""

    def __init__(self, model: ModelConfig, rename: Callable[[str], str | None] = text_name) -> None:
        """With another `rename`, it has the tensors of another part, such as the vision tower."""
        self.quantization = model.quantization
        self._folder = model.folder
        if model.head:
            rename = partial(head_name, prefix=model.head.tensor_prefix)
        self.rename: Callable[[str], str | None] = lambda name: rename(model.layout.renamed(name))
        """Returns the name by which the model knows a stored tensor, if it belongs to this part."""
        self._stored = read_headers(Path(model.folder), self.rename)
        self.requests: list[LoadRequest] = []
        self.expected: dict[str, None] = {}  # A set that keeps its order.
        self.fixed: dict[str, Tensor] = {}
        """The tensors that `read_now` has returned."""
        self._problems: list[str] = []
        self._ignored_prefixes: list[str] = []
        self._open_now = cache(lambda path: safe_open(path, "pt"))

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @property
    def headers(self) -> Mapping[str, Header]:
        return self._stored

    def header(self, name: str) -> Header:
        """Returns a tensor's header, or raises `StartupError` if it is missing."""
        if name not in self:
            check_names(self._folder, [name], [])
        return self._stored[name]

    def expect(
        self, name: str, dtypes: tuple[str, ...], shapes: tuple[tuple[int, ...], ...]
    ) -> None:
        """Has `check` require a tensor that has one of these types and one of these shapes."""
        self.expected[name] = None
        if (stored := self._stored.get(name)) is None:
            return
        if stored.dtype not in dtypes:
            self._problems.append(f"tensor {name} is {stored.dtype}, which is not supported")
        elif stored.shape not in shapes:
            self._problems.append(
                f"tensor {name} has shape {list(stored.shape)}, "
                f"but config.json implies {list(shapes[0])}"
            )

    def schedule(self, loader: Callable[[ReadFn], object], nbytes: int) -> None:
        """Has `loader` called during `loading`. It may read any tensor that is expected.

        `nbytes` is how much the loader will copy. It sizes the batches and the progress bar, so a
        small tensor may pass 0.
        """
        self.requests.append(LoadRequest(loader, nbytes))

    def request(
        self, name: str, shape: tuple[int, ...], loader: Callable[[Tensor], object]
    ) -> None:
        """Expects a small floating-point tensor, and has `loader` called with it."""
        self.expect(name, FLOATS, (shape,))
        self.schedule(lambda read: loader(read(name)), 0)

    def read_now(self, name: str) -> Tensor:
        """Returns a small tensor on which the model's layout depends, before `loading`."""
        if self._problems:
            raise StartupError(self._problems[0])
        stored = self.header(name)
        tensor: Tensor = self._open_now(stored.file).get_tensor(stored.name)
        self.fixed[name] = tensor.clone()
        return self.fixed[name]

    def ignore(self, module: str) -> None:
        """Allows the checkpoint to hold tensors of `module` although nothing expects them."""
        self._ignored_prefixes.append(f"{module}.")

    def ignores(self, name: str) -> bool:
        """Returns whether the checkpoint may hold this tensor although nothing expects it."""
        if self.quantization and _CALIBRATION.fullmatch(name):
            return True
        return name.startswith(tuple(self._ignored_prefixes))

    def check(self) -> None:
        """Raises `StartupError` unless the stored names, shapes and dtypes are as expected."""
        self._open_now.cache_clear()
        missing = [name for name in self.expected if name not in self]
        unexpected = [
            name for name in self._stored if not (name in self.expected or self.ignores(name))
        ]
        check_names(self._folder, missing, unexpected)
        if self._problems:
            raise StartupError(self._problems[0])

    def loading(self, quiet: bool = False) -> AbstractContextManager[None]:
        """Runs the loaders on other threads during the `with` body, and waits for them after it."""
        return run_requests(self.requests, self._stored, quiet)


@contextmanager
def run_requests(
    requests: list[LoadRequest], stored: Mapping[str, Header], quiet: bool
) -> Iterator[None]:
    """Does what `Checkpoint.loading` does, for any loaders and files."""
    batches: list[list[LoadRequest]] = []
    most_tensors = max(Counter(each.file for each in stored.values()).values(), default=0)
    limit = max(_BATCH_BYTES, most_tensors * _BATCH_BYTES_PER_TENSOR)
    batch_bytes = 0
    for request in requests:
        if not batches or batch_bytes + request.nbytes > limit:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(request)
        batch_bytes += request.nbytes

    @torch.inference_mode()
    def load_batch(batch: list[LoadRequest]) -> int:
        with reading(stored) as read:
            for request in batch:
                request.run(read)
        return sum(request.nbytes for request in batch)

    total = sum(request.nbytes for request in requests)
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": 0.5}
    bar = tqdm(desc="Loading weights", total=total, disable=quiet, **options)
    with bar, ThreadPoolExecutor(_LOADING_THREADS) as pool:
        results = pool.map(lambda batch: bar.update(load_batch(batch)), batches)
        yield
        list(results)  # Raises whatever a thread has raised.


@contextmanager
def reading(stored: Mapping[str, Header]) -> Iterator[ReadFn]:
    """Yields a function that reads these tensors. Their files stay mapped until the end."""
    with ExitStack() as files:
        open_file = cache(lambda path: files.enter_context(safe_open(path, "pt")))

        def read(name: str) -> Tensor:
            tensor: Tensor = open_file(stored[name].file).get_tensor(stored[name].name)
            return tensor

        yield read


def check_names(folder: str, missing: list[str], unexpected: list[str]) -> None:
    """Raises `StartupError`, naming the first few, if any tensors are missing or unexpected."""
    if missing or unexpected:
        problems = describe_names(missing, unexpected)
        raise StartupError(f"{folder} does not fit its config.json: {problems}")


def describe_names(missing: list[str], unexpected: list[str]) -> str:
    """Returns a list of the first few tensors of each kind, for an error message."""
    problems = []
    for kind, names in (("missing", missing), ("unexpected", unexpected)):
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            problems.append(f"{kind} tensors: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return "; ".join(problems)


def read_headers(folder: Path, rename: Callable[[str], str | None]) -> dict[str, Header]:
    """Lists the tensors in the folder's safetensors files, under the names that `rename` gives."""
    files = [folder / "model.safetensors"]
    if not files[0].exists():
        index = read_json(folder / "model.safetensors.index.json", required=False)
        files = [folder / name for name in sorted(set(index.get("weight_map", {}).values()))]
    if not files:
        raise StartupError(
            f"{folder} has no model.safetensors or model.safetensors.index.json; "
            "only safetensors weights are supported"
        )
    stored: dict[str, Header] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    if (name := rename(key)) is None:
                        continue
                    if name in stored:
                        raise StartupError(f"tensor {name} is in {stored[name].file} and {path}")
                    header = file.get_slice(key)
                    shape = tuple(header.get_shape())
                    stored[name] = Header(path, key, shape, header.get_dtype())
        except (OSError, SafetensorError) as error:
            raise StartupError(f"{path} is missing, cut short or damaged: {error}") from None
    return stored

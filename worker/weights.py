"""A checkpoint's tensors. A model names the ones it needs; every other one is an error."""

import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from headrace.config import Quantization
from headrace.errors import StartupError
from headrace.kernels.interface import Ops
from headrace.kernels.state import Linear
from headrace.model_config import read_json
from headrace.parallelism import WHOLE, Share

# Older checkpoints store this table, which transformers also derives from config.json instead.
_DERIVED = re.compile(r".*\.rotary_emb\.inv_freq")
_FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class _Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class _Target:
    shape: tuple[int, ...]
    fill: Callable[[Tensor], object]
    part: tuple[slice, ...] = (WHOLE,)
    """What of the stored tensor this rank reads."""


class Weights:
    def __init__(
        self,
        share: Share,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
    ) -> None:
        self.share, self.ops, self.device, self.dtype = share, ops, device, dtype
        self._folder, self._quantization = share.model.folder, quantization
        self._stored = _read_headers(Path(self._folder))
        self._targets: dict[str, _Target] = {}
        self.modules: list[str] = []
        """Those of every projection so far, by number."""

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @property
    def stored_bytes(self) -> int:
        """Of all the checkpoint's tensors, once loaded."""
        return (
            sum(math.prod(stored.shape) for stored in self._stored.values()) * self.dtype.itemsize
        )

    def vector(self, name: str, width: int) -> Tensor:
        """A tensor that `loading` will fill."""
        vector = torch.empty(width, device=self.device, dtype=self.dtype)
        self._targets[name] = _Target((width,), vector.copy_)
        return vector

    def linear(
        self, heights: dict[str, int], inputs: int, biased: bool = False, gated: bool = False
    ) -> Linear:
        """One matrix that `loading` fills from our share of each module, one below the other."""
        parts = {module: self.share.of(module) for module in heights}
        ours = [len(range(height)[parts[module][0]]) for module, height in heights.items()]
        columns = range(inputs)[next(iter(parts.values()))[1]]
        shape, first = (sum(ours), len(columns)), 0
        linear = self.ops.new_linear(shape, self.dtype, self.device, biased, self._quantization)
        for (module, stored), height in zip(heights.items(), ours, strict=True):
            fill = partial(self.ops.load_lines, linear, first, gated=gated)
            self._targets[f"{module}.weight"] = _Target((stored, inputs), fill, parts[module])
            if biased:
                assert linear.bias is not None
                bias = linear.bias[first : first + height].zero_()
                # Where the ranks' results are added up, only one may add the bias.
                copy = bias.copy_ if columns.start == 0 else lambda _: None
                self._targets[f"{module}.bias"] = _Target((stored,), copy, parts[module][:1])
            first += height
        number = len(self.modules)
        self.modules += heights
        return replace(linear, first_module=number, heights=tuple(ours))

    def table(self, module: str, stored: int, lines: range, inputs: int) -> Linear:
        """Some of a matrix's `stored` lines. Any beyond those are zero."""
        shape = len(lines), inputs
        linear = self.ops.new_linear(shape, self.dtype, self.device, False, self._quantization)
        if lines.stop > stored:
            linear.weight.zero_()
        fill, part = (
            partial(self.ops.load_lines, linear, 0),
            slice(lines.start, min(lines.stop, stored)),
        )
        self._targets[f"{module}.weight"] = _Target((stored, inputs), fill, (part,))
        return linear

    def check(self) -> None:
        missing = [name for name in self._targets if name not in self._stored]
        unexpected = [
            name for name in self._stored if not (name in self._targets or _DERIVED.fullmatch(name))
        ]
        problems = [
            f"{kind} tensors: {', '.join(names[:5])}"
            + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            for kind, names in (("missing", missing), ("unexpected", unexpected))
            if names
        ]
        if problems:
            raise StartupError(
                f"{self._folder} does not fit its config.json: {'; '.join(problems)}"
            )
        for name, target in self._targets.items():
            stored = self._stored[name]
            if stored.shape != target.shape:
                raise StartupError(
                    f"tensor {name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(target.shape)}"
                )
            if stored.dtype not in _FLOATS:
                raise StartupError(f"tensor {name} is {stored.dtype}, which is not supported")

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Fill the tensors while the body runs."""
        sizes = {
            name: math.prod(target.shape) * self.dtype.itemsize
            for name, target in self._targets.items()
        }
        total = sum(sizes.values())
        options: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": 0.5}
        bar = tqdm(desc="Loading weights", total=total, disable=self.share.rank > 0, **options)

        @torch.inference_mode()
        def load(name: str) -> None:
            # Opened for each tensor, so that the file's pages never pile up in this process.
            with safe_open(self._stored[name].file, "pt") as file:
                target = self._targets[name]
                target.fill(file.get_tensor(name)[target.part])  # A view of the mapped file.
            bar.update(sizes[name])

        with bar, ThreadPoolExecutor(4) as pool:
            loaded = pool.map(load, self._targets)
            yield
            list(loaded)


def _read_headers(folder: Path) -> dict[str, _Stored]:
    files = [folder / "model.safetensors"]
    if not files[0].exists():
        index = read_json(folder / "model.safetensors.index.json", required=False)
        files = [folder / name for name in sorted(set(index.get("weight_map", {}).values()))]
    if not files:
        raise StartupError(
            f"{folder} has no model.safetensors or model.safetensors.index.json; "
            "only safetensors weights are supported"
        )
    stored: dict[str, _Stored] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    if name in stored:
                        raise StartupError(f"tensor {name} is in {stored[name].file} and {path}")
                    header = file.get_slice(name)
                    stored[name] = _Stored(path, tuple(header.get_shape()), header.get_dtype())
        except (OSError, SafetensorError) as error:
            raise StartupError(f"{path} is missing, cut short or damaged: {error}") from None
    return stored

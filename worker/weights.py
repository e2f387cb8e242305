"""A checkpoint's tensors. A model names the ones it needs; every other one is an error."""

import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from headrace.errors import StartupError
from headrace.model_config import read_json

# Older checkpoints store this table, which transformers also derives from config.json instead.
_DERIVED = re.compile(r".*\.rotary_emb\.inv_freq")
_FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class _Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: str


class Weights:
    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._folder = folder
        self._stored = _read_headers(Path(folder))
        self._targets: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @property
    def stored_bytes(self) -> int:
        """Of all the checkpoint's tensors, once loaded."""
        return (
            sum(math.prod(stored.shape) for stored in self._stored.values()) * self.dtype.itemsize
        )

    def stacked(self, heights: dict[str, int], *widths: int) -> Tensor:
        """One tensor that `loading` will fill with the named ones, one below the other."""
        whole = torch.empty(sum(heights.values()), *widths, device=self.device, dtype=self.dtype)
        self._targets |= zip(heights, whole.split(list(heights.values())), strict=True)
        return whole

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
        total = sum(target.nbytes for target in self._targets.values())
        bar = tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, mininterval=0.5)

        @torch.inference_mode()
        def load(name: str) -> None:
            # Opened for each tensor, so that the file's pages never pile up in this process.
            with safe_open(self._stored[name].file, "pt") as file:
                self._targets[name].copy_(file.get_tensor(name))
            bar.update(self._targets[name].nbytes)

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

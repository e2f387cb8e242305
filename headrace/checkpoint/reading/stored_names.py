"""Lists the names of a checkpoint's tensors, without importing torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from headrace.checkpoint.reading.json_files import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def stored_names(folder: Path) -> list[str] | None:
    """Returns None if the weights are absent or damaged. The worker then says what is wrong."""
    if not (folder / WEIGHTS).exists():
        names = read_json(folder / INDEX, required=False).get("weight_map")
        return list(names) if isinstance(names, dict) else None
    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError):
        return None

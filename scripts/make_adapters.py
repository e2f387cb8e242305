"""Writes random LoRA adapters that cover every projection of a model, for measuring speed.

python scripts/make_adapters.py MODEL_FOLDER OUT_FOLDER

It prints each adapter's NAME=PATH, for --lora-modules.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from headrace.checkpoint.adapter_config import CONFIG, WEIGHTS
from headrace.checkpoint.families.projections import projections
from headrace.checkpoint.model_config import read_model_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()

    torch.manual_seed(0)
    shapes = projections(read_model_config(args.model))
    config = {"peft_type": "LORA", "r": args.rank, "target_modules": "all-linear"}
    for number in range(args.count):
        folder = args.out / f"a{number}"
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {}
        for module, (out_features, in_features) in shapes.items():
            for matrix, shape in ("A", (args.rank, in_features)), ("B", (out_features, args.rank)):
                name = f"base_model.model.{module}.lora_{matrix}.weight"
                tensors[name] = (0.02 * torch.randn(shape)).bfloat16()
        save_file(tensors, folder / WEIGHTS)
        (folder / CONFIG).write_text(json.dumps(config))
        print(f"{folder.name}={folder}")


if __name__ == "__main__":
    main()

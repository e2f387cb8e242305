"""Makes LoRA adapters with PEFT, and draft models that often agree with their target."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import copy_model
from tests.support.oracle import load_oracle

# Settings for LoraConfig that differ in their ranks, scaling and choice of modules.
KINDS = {
    "all": {"r": 16, "lora_alpha": 32, "use_rslora": True, "target_modules": "all-linear"},
    "patterned": {
        "r": 4,
        "target_modules": ["q_proj", "v_proj", "up_proj", "o_proj"],
        "rank_pattern": {"v_proj": 20, r"^model\.layers\.1\..*up_proj": 1},
        "alpha_pattern": {"o_proj": 3, "layers.0.self_attn.q_proj": 20},
        "exclude_modules": ["layers.1.self_attn.o_proj"],
    },
    "keys": {"r": 1, "lora_alpha": 4, "target_modules": ["k_proj"]},
    "down": {"r": 12, "target_modules": ["down_proj", "gate_proj"], "layers_to_transform": [1]},
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
"""The `target_parameters` that select every family's experts."""


def make_adapter(base, folder, seed=0, strength=1.0, **options):
    """Saves a random adapter for `base`. Unlike PEFT's default, its B matrices are not zero."""
    torch.manual_seed(seed)
    model = get_peft_model(load_oracle(base), LoraConfig(init_lora_weights=False, **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= strength
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def make_adapters(base, folder, strength=1.0):
    """Saves one adapter of each kind, and returns their folders by name."""
    return {
        name: make_adapter(base, folder / name, seed, strength, **options)
        for seed, (name, options) in enumerate(KINDS.items())
    }


def make_separate_experts_adapter(base, folder, rank=3):
    """Saves an adapter as PEFT does with transformers 4, where each expert's matrix is a module.

    It changes the routers and experts of a Mixtral or Qwen3-MoE checkpoint, whose own tensors have
    the same modules' names. Today's PEFT converts such an adapter as it loads it.
    """
    torch.manual_seed(0)
    tensors, targets = {}, set()
    for name, weight in load_file(base / "model.safetensors").items():
        if ".experts." in name or name.endswith(".gate.weight"):
            module, (rows, columns) = (
                f"base_model.model.{name.removesuffix('.weight')}",
                weight.shape,
            )
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, columns) / columns**0.5
            tensors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(rows, rank)
            targets.add(module.rpartition(".")[2])
    LoraConfig(r=rank, lora_alpha=4, target_modules=targets).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def adapted_oracle(base, adapter):
    """Returns transformers' model with the adapter applied by PEFT, or plain for None."""
    oracle = load_oracle(base)
    return oracle if adapter is None else PeftModel.from_pretrained(oracle, adapter).eval()


def perturbed(base, folder, noise=0.03):
    """Saves a copy of `base` with a little relative noise on every weight, as a draft model."""
    copy_model(base, folder)
    torch.manual_seed(0)
    tensors = load_file(base / "model.safetensors")
    for tensor in tensors.values():
        tensor *= 1 + noise * torch.randn_like(tensor)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder

"""Writes quantized checkpoints in their published formats, each with a twin in float32.

A writer takes one matrix, and returns its tensors by suffix and the weights that they stand for.
The writers pack one code at a time, and so share no step with the readers.
"""

from functools import partial

import torch
from safetensors.torch import load_file, save_file

from headrace.kernels.state import FP8
from tests.support.checkpoints import copy_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = ("_proj", "in_proj_qkv", "in_proj_z", ".w1", ".w2", ".w3")


def pack(codes, bits, order=None):
    """Adds up each run of codes along the last dimension into an int32, the first one lowest."""
    per_word = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word))
    runs = codes.unflatten(-1, (-1, per_word))
    words = sum(runs[..., code] << bits * at for at, code in enumerate(order or range(per_word)))
    return words.to(torch.int32)


def round_groups(weight, bits, group_size, symmetric, shuffled=False, scale_dtype=torch.float16):
    """Returns unsigned codes, scales, zero points, each feature's group, and the weights."""
    in_features, top = weight.shape[1], 2**bits - 1
    index = torch.arange(in_features) // (in_features if group_size == -1 else group_size)
    if shuffled:  # Matrices that read the same input get the same order, as they do in GPTQ.
        seed = torch.Generator().manual_seed(in_features)
        index = index[torch.randperm(in_features, generator=seed)]
    groups = [weight[:, index == group] for group in range(index.max() + 1)]
    high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    else:
        low[::7] = 0  # This gives zero points of 0, which GPTQ's first version stores as -1.
    scales = ((high - low) / top).clamp(min=1e-4).to(scale_dtype)
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(0, top)
    codes = ((weight / scales[:, index]).round() + zeros[:, index]).clamp(0, top)
    return codes, scales, zeros, index, (codes - zeros[:, index]) * scales[:, index].float()


def write_packed(weight, bits=4, group_size=32, symmetric=True, shuffled=False):
    codes, scales, zeros, index, values = round_groups(
        weight, bits, group_size, symmetric, shuffled, torch.bfloat16
    )
    tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(weight.shape)
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).T
    if shuffled:
        tensors["weight_g_idx"] = index.int()
    return tensors, values


def write_w8a8(weight, per_tensor=False):
    scales = (weight.abs().max()[None] if per_tensor else weight.abs().amax(1, True)) / 127
    codes = (weight / scales).round()
    tensors = {"weight": codes.to(torch.int8), "weight_scale": scales}
    tensors |= {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1, dtype=torch.int8)}
    return tensors, codes * scales


def write_awq(weight, group_size=32, symmetric=False):
    codes, scales, zeros, _, values = round_groups(weight, 4, group_size, symmetric)
    by_word = partial(pack, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": by_word(codes.T), "qzeros": by_word(zeros.T), "scales": scales.T}, values


def write_gptq(weight, bits=4, group_size=32, symmetric=True, shuffled=False, version=1):
    codes, scales, zeros, index, values = round_groups(
        weight, bits, group_size, symmetric, shuffled
    )
    tensors = {"qweight": pack(codes, bits).T, "scales": scales.T, "g_idx": index.int()}
    return tensors | {"qzeros": pack(zeros.T - int(version == 1), bits)}, values


def round_fp4(groups, scales):
    """Returns the bytes [N, K / 2] and the weights, for groups [N, G, size] and scales [N, G]."""
    codes = ((groups / scales[..., None])[..., None] - E2M1).abs().argmin(-1)
    pairs = codes.view(len(codes), -1, 2)
    return (pairs[..., 0] + 16 * pairs[..., 1]).byte(), (E2M1[codes] * scales[..., None]).flatten(1)


def write_nvfp4(weight, modelopt=False):
    groups, factor = weight.unflatten(1, (-1, 16)), weight.abs().max() / 2688
    scales = (groups.abs().amax(2) / 6 / factor).clamp(min=2**-9).to(FP8)
    codes, values = round_fp4(groups, scales.float() * factor)
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.ones(())}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
        tensors["input_global_scale"] = torch.ones(1)
    return tensors | {"weight_scale": scales}, values


def write_mxfp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2) / 6).log2().ceil()
    codes, values = round_fp4(groups, exponents.exp2())
    return {"weight_packed": codes, "weight_scale": (exponents + 127).byte()}, values


def write_static_fp8(weight):
    scale = weight.abs().max() / 448
    tensors = {"weight": (weight / scale).to(FP8), "weight_scale": scale}
    return tensors | {"input_scale": torch.ones(())}, tensors["weight"].float() * scale


def compressed(packing, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups}


def packed(bits, group_size, **options):
    """Returns the writer and the `quantization_config` for compressed-tensors' integers."""
    sizes = {"strategy": "channel"} if group_size == -1 else {"group_size": group_size}
    write = partial(write_packed, bits=bits, group_size=group_size, **options)
    return write, compressed("pack-quantized", type="int", num_bits=bits, **sizes)


def gptq(bits, group_size, symmetric=True, shuffled=False, version=1):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": symmetric}
    settings |= {"desc_act": shuffled, "checkpoint_format": "gptq_v2" if version == 2 else "gptq"}
    return lambda weight: write_gptq(
        weight, bits, group_size, symmetric, shuffled, version
    ), settings


_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
_FP4 = {"type": "float", "num_bits": 4}
FORMATS = {
    "w4a16": packed(4, 128),
    "w4a16-asymmetric": packed(4, 32, symmetric=False),
    "w4a16-actorder": packed(4, 64, symmetric=False, shuffled=True),
    "w4a16-channel": packed(4, -1),
    "w8a16": packed(8, 64),
    "w8a16-asymmetric": packed(8, 96, symmetric=False),
    "w8a8": (write_w8a8, compressed("int-quantized", type="int", strategy="channel")),
    "w8a8-tensor": (
        partial(write_w8a8, per_tensor=True),
        compressed("int-quantized", type="int", strategy="tensor"),
    ),
    "awq": (write_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "awq-symmetric": (
        partial(write_awq, symmetric=True),
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": False},
    ),
    "gptq": gptq(4, 128),
    "gptq-asymmetric": gptq(4, 32, symmetric=False),
    "gptq-desc-act": gptq(4, 32, shuffled=True),
    "gptq-8-bit": gptq(8, -1, symmetric=False),
    "gptq-v2": gptq(4, 64, symmetric=False, version=2),
    "auto-round": (
        partial(write_gptq, symmetric=False, version=2),
        _ROUND | {"packing_format": "auto_round"},
    ),
    "auto-round-awq": (write_awq, _ROUND | {"packing_format": "auto_round:auto_awq"}),
    "nvfp4": (write_nvfp4, compressed("nvfp4-pack-quantized", **_FP4, group_size=16)),
    "nvfp4-modelopt": (
        partial(write_nvfp4, modelopt=True),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "mxfp4": (write_mxfp4, compressed("mxfp4-pack-quantized", **_FP4, group_size=32)),
    "static-fp8": (write_static_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
}


def save_copy(source, folder, tensors, **config):
    """Saves `source` with other tensors, and with these changes to its config.json."""
    (copy_model(source, folder, config=config) / "model.safetensors").unlink()
    tensors = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def quantized_checkpoint(source, folder, form, **writers):
    """Saves `source` in one of the FORMATS, and the same numbers in float32. Returns both folders.

    Modules whose names end in one of the keywords get that writer instead, or none for None.
    """
    write, settings = FORMATS[form] if isinstance(form, str) else form
    writers |= {end: writers.get(end, write) for end in PROJECTIONS}
    quantized, dequantized = {}, load_file(source / "model.safetensors")
    for name, tensor in dequantized.items():
        module = name.removesuffix(".weight")
        if writer := next((each for end, each in writers.items() if module.endswith(end)), None):
            tensors, dequantized[name] = writer(tensor)
            quantized |= {f"{module}.{suffix}": each for suffix, each in tensors.items()}
        else:
            quantized[name] = tensor
    return (
        save_copy(source, folder / "quantized", quantized, quantization_config=settings),
        save_copy(source, folder / "float32", dequantized),
    )

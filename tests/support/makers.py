"""Has the libraries that define the quantized formats write checkpoints, and read them back.

Each function saves `source` in `folder`, and returns the library's own model of that checkpoint,
with its activations unrounded. The test is skipped if the library is not installed.
"""

import copy
import shutil

import pytest
import torch
from packaging.version import Version
from transformers import AutoModelForCausalLM, AutoTokenizer

_CALIBRATION = torch.arange(3, 67)[None]


def _require(library):
    return pytest.importorskip(library, reason=f"{library} is optional; see docs/quantization.md")


def _copy_tokenizer(source, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)


def by_compressed_tensors(source, folder, *presets, kv_cache=False, **changes):
    """Rounds to the nearest codes. With two presets, the second is for the MLPs."""
    library = _require("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if "actorder" in changes and Version(library.__version__) >= Version("0.19"):
        pytest.skip("activation order needs an older compressed-tensors, such as 0.18")
    targets = ["Linear"], ["re:.*mlp.*_proj"]
    groups = {}
    for preset, modules in zip(presets, targets, strict=False):
        groups[preset] = scheme = quantization.preset_name_to_scheme(preset, modules)
        scheme.weights = scheme.weights.model_copy(update=changes)
    cache = quantization.QuantizationArgs(type="float", strategy="tensor") if kv_cache else None
    config = quantization.QuantizationConfig(
        config_groups=groups, ignore=["lm_head"], kv_cache_scheme=cache
    )
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_(0.05)
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        weight, arguments, global_scale = (
            module.weight.data,
            module.quantization_scheme.weights,
            None,
        )
        if hasattr(module, "weight_global_scale"):
            global_scale = generate_gparam(weight.min()[None], weight.max()[None])
            module.weight_global_scale.data = global_scale
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        if hasattr(module, "weight_g_idx"):
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
            module.weight_g_idx.data = (order.argsort() // arguments.group_size).int()
            weight = weight[:, order]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zero_points = calculate_qparams(*ranges, arguments, global_scale)
        module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
        module.weight_zero_point.data.copy_(zero_points.view_as(module.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    _copy_tokenizer(source, folder)
    read = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    compressor.decompress_model(read)
    read.apply(quantization.disable_quantization)
    return torch.nn.Module.float(read)


def by_auto_round(source, folder, packing, **settings):
    """AutoRound cannot load all its layouts on a CPU, so the model is that from before packing."""
    auto_round = _require("auto_round")

    def rounder():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
        tokenizer = AutoTokenizer.from_pretrained(source)
        return auto_round.AutoRound(
            model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **settings
        )

    _, saved = rounder().quantize_and_save(str(folder / "saved"), format=packing)
    shutil.copytree(saved[0] if isinstance(saved, list) else saved, folder, dirs_exist_ok=True)
    return rounder().quantize()[0].float()


def by_gptqmodel(source, folder, **settings):
    """Runs GPTQ itself, on random tokens, and reads the result with the library's torch layers."""
    gptqmodel = _require("gptqmodel")
    options = {"group_size": 32, "device": "cpu", "offload_to_disk": False, "pack_impl": "original"}
    config = gptqmodel.QuantizeConfig(**options | settings)
    model = gptqmodel.GPTQModel.load(str(source), config, dtype=torch.float16)
    tokens = torch.randint(3, 4096, (4, 1, 256))
    model.quantize([{"input_ids": each, "attention_mask": each > 0} for each in tokens])
    model.save(str(folder))
    _copy_tokenizer(source, folder)
    packed = gptqmodel.GPTQModel.load(
        str(folder), backend="torch", device="cpu", dtype=torch.float16
    )
    read = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16).float()
    for name, module in packed.model.named_modules():
        if hasattr(module, "qweight"):
            read.get_submodule(name).weight.data = module.dequantize_weight().T.float()
    return read


def by_modelopt(source, folder, recipe, fp8_attention=False):
    """ModelOpt cannot load what it exports, so its own tensor classes dequantize the file."""
    _require("modelopt")
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    read = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    recipe = copy.deepcopy(getattr(quantization, recipe))
    if fp8_attention:  # Later rules override earlier ones.
        fp8 = {"cfg": {"num_bits": (4, 3), "axis": None}}
        for quantizer in ("weight", "input"):
            recipe["quant_cfg"].append(
                {"quantizer_name": f"*self_attn*{quantizer}_quantizer"} | fp8
            )
        recipe["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]
    model = quantization.quantize(copy.deepcopy(read), recipe, lambda model: model(_CALIBRATION))
    export_hf_checkpoint(model, export_dir=folder)
    _copy_tokenizer(source, folder)
    stored = load_file(folder / "model.safetensors")
    for name, weight in read.named_parameters():
        if (scale := stored.get(f"{name}_scale")) is None:
            continue
        if f"{name}_scale_2" in stored:
            tensor = NVFP4QTensor(weight.shape, weight.dtype, stored[name])
            scales = {"double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
            weight.data = tensor.dequantize(scale=scale, **scales)
        else:
            tensor = FP8QTensor(weight.shape, weight.dtype, stored[name])
            weight.data = tensor.dequantize(scale=scale.view(-1, 1))
    return read

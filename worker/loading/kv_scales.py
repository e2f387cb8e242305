"""Checks that a checkpoint's keys and values fit an FP8 cache, which has no scales.

A quantizer stores the scale that brings a layer's largest key or value to FP8's largest number.
Scaling does not make a floating-point format more precise, so a scale of up to 1 can be left out.
A larger one means that the cache would clip the layer's keys or values.
"""

from collections.abc import Iterable

from headrace.errors import StartupError
from headrace.kernels.state import FP8_MAX
from headrace.worker.loading.checkpoint import ReadFn


def check_kv_scales(names: Iterable[str], read: ReadFn) -> None:
    """Raises `StartupError` if one of these tensors is a scale that the cache would need."""
    for name in names:
        if name.endswith((".k_scale", ".v_scale", ".kv_scale")):
            scale = float(read(name).float().max())
            if scale > 1:
                raise StartupError(
                    f"--kv-cache-dtype fp8 holds numbers up to {FP8_MAX:.0f}, but {name} says that "
                    f"this model's reach {scale * FP8_MAX:.0f}; leave the flag out"
                )

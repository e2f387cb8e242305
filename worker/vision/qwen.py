"""Runs the modules of Qwen's vision tower on one picture, with the results of their own forward.

That forward is written for batches of videos. It waits for the GPU in every layer, and makes
several passes over the activations where one kernel will do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, linear, scaled_dot_product_attention

from headrace.kernels import reference
from headrace.kernels.backends import ops_for
from headrace.kernels.interface import Ops
from headrace.kernels.state import Batch, LayerNorm, SlotOrder


def encode_picture(visual: Any, picture: Tensor) -> list[Tensor]:
    """Returns the picture's embeddings, and then any deepstack features."""
    ops: Ops = ops_for(picture.device, "bfloat16", False) if picture.is_cuda else reference
    rows, columns = (side // visual.patch_size for side in picture.shape[:2])
    attend = _plan_attention(ops, visual, rows, columns)
    mergers = getattr(visual, "deepstack_merger_list", ())
    deepstack = dict(zip(getattr(visual, "deepstack_visual_indexes", ()), mergers, strict=True))

    def add_norm(x: Tensor, residual: Tensor, module: nn.LayerNorm) -> tuple[Tensor, Tensor]:
        norm = LayerNorm(module.weight, module.bias, module.eps, x.dtype)
        return ops.add_layer_norm(x, residual, norm, keep_sum=True)

    x, residual = _embed_patches(visual, picture), _embed_positions(visual, rows, columns)
    features = []
    for index, block in enumerate(visual.blocks):
        x, residual = add_norm(x, residual, block.norm1)
        x = block.attn.proj(attend(block.attn.qkv(x)))
        x, residual = add_norm(x, residual, block.norm2)
        x = block.mlp.linear_fc2(_up_projection(block.mlp, x, visual.config.hidden_act))
        if index in deepstack:
            features.append(deepstack[index](x + residual))
    return [visual.merger(x + residual), *features]


def _in_token_order(grid: Tensor, merge: int) -> Tensor:
    """Flattens [rows, columns, ...], so that the patches which merge into a token are adjacent."""
    squares: Tensor = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2)
    return squares.flatten(0, 3).contiguous()


def _embed_patches(visual: Any, picture: Tensor) -> Tensor:
    """Replaces a 3-D convolution, for which torch has slow kernels, by the equal matmul."""
    size, convolution = visual.patch_size, visual.patch_embed.proj
    grid = picture.unflatten(1, (-1, size)).unflatten(0, (-1, size)).permute(0, 2, 4, 1, 3)
    patches = _in_token_order(grid, visual.spatial_merge_size)
    # The tower takes a still picture as several equal frames.
    frames = patches[:, :, None].expand(-1, -1, visual.config.temporal_patch_size, -1, -1)
    return linear(frames.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _embed_positions(visual: Any, rows: int, columns: int) -> Tensor:
    """Stretches the learned square of position embeddings over the picture."""
    table, side = visual.pos_embed.weight, visual.num_grid_per_side
    square = table[: side * side].float().view(1, side, side, -1).permute(0, 3, 1, 2)
    grid = interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
    return _in_token_order(grid[0].permute(1, 2, 0).to(table.dtype), visual.spatial_merge_size)


def _plan_attention(ops: Ops, visual: Any, rows: int, columns: int) -> Callable[[Tensor], Tensor]:
    """Returns the function that turns a layer's `qkv` into its attention's output."""
    rope = visual.rotary_emb if hasattr(visual, "rotary_emb") else visual.rotary_pos_emb
    device, patches, size = rope.inv_freq.device, rows * columns, visual.config.hidden_size
    axes = (torch.arange(count, device=device) for count in (rows, columns))
    grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), 2)
    # Half of a head's frequencies follow the patch's row, and half its column.
    positions = _in_token_order(grid, visual.spatial_merge_size)
    angles = (positions[..., None] * rope.inv_freq).flatten(1)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    # To the op, the queries and keys are all queries, and each patch has a position of its own.
    index = torch.arange(patches, dtype=torch.int32, device=device)
    batch = Batch(SlotOrder(index, index, index), True, index, index, index, index)
    unused_table = index.as_strided((patches, patches), (0, 1))

    def attend(qkv: Tensor) -> Tensor:
        rotated = ops.rope_and_store(qkv[:, : 2 * size], None, cos_sin, batch, unused_table, None)
        if qkv.is_cuda:  # That backend has rotated in place.
            from headrace.kernels.cuda.encoder import picture  # A CPU worker never loads Triton.

            if picture.can_attend(qkv, head_dim := cos_sin.shape[1]):
                return picture.attend_picture(qkv, head_dim)
        q, k = rotated.chunk(2, 1)
        v = qkv[:, 2 * size :].view(q.shape)
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
        return scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).reshape(patches, size)

    return attend


def _up_projection(mlp: Any, x: Tensor, activation: str) -> Tensor:
    """Runs an MLP's first matmul and its activation, inside cuBLAS if that has the activation."""
    first = mlp.linear_fc1
    if x.is_cuda and activation == "gelu_pytorch_tanh":
        return torch._addmm_activation(first.bias, x, first.weight.T, use_gelu=True)
    activated: Tensor = mlp.act_fn(first(x))
    return activated

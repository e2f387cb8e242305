"""Builds each family's vision tower from transformers' modules, and cuts a picture up for it.

A network's attributes have the names under which checkpoints store them. Its `forward` takes one
normalized picture [height, width, 3], and returns [tokens, hidden_size] for each of its outputs:
the embeddings, and then any deepstack features.

Importing this module takes seconds, so only `Tower.load` does it.
"""

from copy import deepcopy
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from headrace.worker.vision.qwen import encode_picture


def build_network(config_json: dict[str, Any]) -> nn.Module:
    """Returns a model's tower, with its weights uninitialized and on the CPU.

    If the tower's pictures vary in size, this also turns cuDNN's attention off in this process.
    """
    config = transformers.AutoConfig.for_model(**deepcopy(config_json))  # It edits its arguments.
    config.vision_config._attn_implementation = "sdpa"
    network, prefix = _NETWORKS[config.model_type]
    if network not in (_Gemma3, _Idefics3):  # Their pictures all have one size.
        # cuDNN's attention makes a plan for each new size, which stalls every stream for longer
        # than the tower runs.
        torch.backends.cuda.enable_cudnn_sdp(False)
    module = import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
    with no_init_weights():
        return network(config, _Classes(module, prefix)).eval()


class _Classes:
    """A family's classes in transformers, by their names without the family's prefix."""

    def __init__(self, module: object, prefix: str) -> None:
        self._module, self._prefix = module, prefix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, self._prefix + name)


class _Qwen(nn.Module):
    """Qwen's pictures are by far the largest, so its modules get a faster forward of our own."""

    def __init__(self, config: Any, classes: _Classes) -> None:
        super().__init__()
        self.visual = classes.VisionModel(config.vision_config)

    def forward(self, picture: Tensor) -> list[Tensor]:
        return encode_picture(self.visual, picture)


class _Gemma3(nn.Module):
    def __init__(self, config: Any, classes: _Classes) -> None:
        super().__init__()
        self.vision_tower = transformers.SiglipVisionModel(config.vision_config)
        self.multi_modal_projector = classes.MultiModalProjector(config)

    def forward(self, picture: Tensor) -> list[Tensor]:
        states = self.vision_tower(_as_batch(picture), return_dict=True).last_hidden_state
        return [self.multi_modal_projector(states)[0]]


class _Gemma4(nn.Module):
    def __init__(self, config: Any, classes: _Classes) -> None:
        super().__init__()
        self.vision_tower = classes.VisionModel(config.vision_config)
        self.embed_vision = classes.MultimodalEmbedder(config.vision_config, config.text_config)

    def forward(self, picture: Tensor) -> list[Tensor]:
        output = self.vision_tower(*_as_patches(picture, self.vision_tower.config.patch_size))
        return [self.embed_vision(output.last_hidden_state)]


class _Gemma4Unified(nn.Module):
    """This model has no tower, only a projection of each token's pixels."""

    def __init__(self, config: Any, classes: _Classes) -> None:
        super().__init__()
        self._size = config.vision_config.model_patch_size
        self.embed_vision = classes.VisionEmbedder(config.vision_config, config.text_config)

    def forward(self, picture: Tensor) -> list[Tensor]:
        output = self.embed_vision(*_as_patches(picture, self._size), return_dict=True)
        return [output.pooler_output[0]]


class _Idefics3(nn.Module):
    def __init__(self, config: Any, classes: _Classes) -> None:
        super().__init__()
        self.vision_model = classes.VisionTransformer(config.vision_config)
        self.connector = classes.Connector(config)

    def forward(self, picture: Tensor) -> list[Tensor]:
        states = self.vision_model(_as_batch(picture), return_dict=True).last_hidden_state
        return [self.connector(states)[0]]


class _Mistral3(nn.Module):
    def __init__(self, config: Any, classes: _Classes) -> None:
        super().__init__()
        if config.vision_feature_layer != -1:
            raise ValueError("a vision_feature_layer other than -1 is not supported")
        self.vision_tower = transformers.PixtralVisionModel(config.vision_config)
        self.multi_modal_projector = classes.MultiModalProjector(config)

    def forward(self, picture: Tensor) -> list[Tensor]:
        sizes = [picture.shape[:2]]
        states = self.vision_tower(_as_batch(picture), sizes, return_dict=True).last_hidden_state
        return [self.multi_modal_projector(states[0], sizes)]


def _as_patches(picture: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the picture as [1, patches, size * size * 3], and each patch's column and row."""
    rows, columns = picture.shape[0] // size, picture.shape[1] // size
    patches = picture.view(rows, size, columns, size, 3).transpose(1, 2)
    index = torch.arange(rows * columns, device=picture.device)
    positions = torch.stack([index % columns, index // columns], 1)
    return patches.reshape(1, len(index), -1), positions[None]


def _as_batch(picture: Tensor) -> Tensor:
    """Returns the picture as [1, 3, height, width]."""
    return picture.permute(2, 0, 1)[None]


# By `model_type`: the network, and the prefix of the family's classes in transformers.
_NETWORKS: dict[str, tuple[type[nn.Module], str]] = {
    "qwen3_5": (_Qwen, "Qwen3_5"),
    "qwen3_5_moe": (_Qwen, "Qwen3_5Moe"),
    "qwen3_vl": (_Qwen, "Qwen3VL"),
    "qwen3_vl_moe": (_Qwen, "Qwen3VLMoe"),
    "gemma3": (_Gemma3, "Gemma3"),
    "gemma4": (_Gemma4, "Gemma4"),
    "gemma4_unified": (_Gemma4Unified, "Gemma4Unified"),
    "idefics3": (_Idefics3, "Idefics3"),
    "smolvlm": (_Idefics3, "SmolVLM"),
    "mistral3": (_Mistral3, "Mistral3"),
}

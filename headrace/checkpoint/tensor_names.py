"""Maps the tensor names of a multimodal checkpoint or adapter to those of its text model.

Those of a vision tower and a draft head are mapped likewise, since checkpoints spell them in
several ways.
"""

import re

# A text model does not read stored RoPE frequencies, which follow from config.json, nor vision and
# audio towers, nor multi-token prediction (mtp) heads.
_TOWER = r"visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector"
_UNUSED = re.compile(
    rf".*\.rotary_emb\.inv_freq|(model\.)?({_TOWER}|audio_tower|embed_audio|mtp)\..*"
)
# `t2d` is the inverse of `d2t`, and only training reads the copies of the target's tensors.
_UNUSED_BY_HEADS = re.compile(r".*rotary_emb\.inv_freq|t2d|verifier_(lm_head|norm)\..*")
_BUFFERS = re.compile(
    r".*\.(e_score_correction_bias|layer_scalar|(input|output)_(min|max)|std_(bias|scale))"
)
TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "backbone.")
"""A multimodal checkpoint, or Nemotron's, has one of these where others have "model."."""


def text_name(name: str) -> str | None:
    """Returns a tensor's name in a text-only checkpoint, or None if the text model has no use for
    it.
    """
    name = re.sub(r"^language_model\.|(?<=^model\.)(language|text)_model\.", "", name)
    name = re.sub(r"^backbone\.", "model.", name)
    return None if _UNUSED.fullmatch(name) else name


def tower_name(name: str) -> str | None:
    """Returns a tensor's name in the vision tower and its projector, or None if it is elsewhere."""
    name = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
    # Gemma 4's unified model is published under other names than its modules have.
    name = re.sub(r"^vision_embedder\.|^embed_vision\.multimodal_embedder\.", "embed_vision.", name)
    return name if re.match(rf"({_TOWER})\.", name) else None


def is_buffer(name: str) -> bool:
    """Returns whether transformers holds this stored tensor as a buffer, and not as a parameter."""
    return bool(_BUFFERS.fullmatch(name))


def head_name(name: str, prefix: str) -> str | None:
    """Returns a draft head's tensor's name as a model would have it, or None if it has no use.

    Only the layers, the final norm and the embedding are under "model.". With a `prefix`, the
    head's tensors are those that have it, among its target's.
    """
    name = name.removeprefix("model.").removeprefix("language_model.")
    if not name.startswith(prefix) or _UNUSED_BY_HEADS.fullmatch(name):
        return None
    name = re.sub(r"^midlayer\.", "layers.0.", name.removeprefix(prefix))
    return f"model.{name}" if name.startswith(("layers.", "norm.", "embed_tokens.")) else name

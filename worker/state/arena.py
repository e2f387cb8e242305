"""Allocates the arena: one int32 device buffer that holds every row's state and a step's inputs.

Each tensor here is a view of that buffer. A step's changes to all of them are therefore one list of
(index, value) pairs, which `Staging` gathers and a single kernel applies. The views never move, so
CUDA graphs can capture them.
"""

import math
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from headrace.config.limits import MAX_BAN_TOKENS, MAX_BANS, MAX_LOGIT_BIAS, blocks_for
from headrace.kernels.state import RowState, SlotOrder
from headrace.worker.state.capacity import Capacity

_FLOAT_FIELDS = {
    "temperature",
    "top_p",
    "min_p",
    "bias_values",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
}
# In 32-bit words. Triton would compile another variant of a kernel for an unaligned pointer.
_ALIGNMENT = 32


@dataclass(frozen=True)
class Samples:
    """The step's samples, padded with row 0. A sample is one row of logits that gives one token."""

    rows: Tensor  # [slots]: the row that the token is for
    sources: Tensor  # [slots]: the batch token whose hidden state gives the logits
    masks: Tensor  # [slots]: the index of the sample's grammar mask, or -1
    depths: Tensor | None = None  # [slots]: as in `SlotOrder`; None without speculation

    def first(self, count: int) -> "Samples":
        """Returns views of the first `count` samples."""
        depths = None if self.depths is None else self.depths[:count]
        return Samples(self.rows[:count], self.sources[:count], self.masks[:count], depths)


@dataclass(frozen=True)
class PictureInputs:
    """What pictures change for each token of the step. `Batch` describes the two."""

    rope_offsets: Tensor  # [tokens]
    lookahead: Tensor  # [tokens]


class Arena:
    """The buffer (`words`) and its views: `rows` lasts, while each step rewrites `step_inputs`."""

    def __init__(
        self,
        capacity: Capacity,
        vocab_size: int,
        num_groups: int,
        device: torch.device,
        draft_groups: int = 0,
    ) -> None:
        rows, slots = capacity.rows + 1, capacity.batch_slots  # Row 0 is for padding.
        table_width = _aligned(blocks_for(capacity.max_model_len))
        shapes: dict[str, tuple[int, ...]] = {field.name: (rows,) for field in fields(RowState)}
        shapes |= {
            "tokens": (rows, capacity.max_model_len),
            "seed": (rows, 2),
            "counts": (rows, capacity.max_model_len),
            "allowed": (rows, math.ceil(vocab_size / 32)),
            "bias_tokens": (rows, MAX_LOGIT_BIAS),
            "bias_values": (rows, MAX_LOGIT_BIAS),
            "ban_bounds": (rows, MAX_BANS + 1),
            "ban_tokens": (rows, MAX_BAN_TOKENS),
            "block_tables": (num_groups + draft_groups, rows, table_width),
            # One vector for each field of `Layout`. Only speculation needs the last two.
            "step_inputs": (8 if capacity.drafting_tokens else 6, _aligned(slots)),
            "draft_kv_length": (rows,),
            "pictures": (2, _aligned(capacity.largest_step)),
        }
        size = sum(_aligned(math.prod(shape)) for shape in shapes.values())
        if device.type == "cpu":  # numpy's zeros take no memory until they are written.
            self.words = torch.from_numpy(np.zeros(size, np.int32))
        else:
            self.words = torch.zeros(size, dtype=torch.int32, device=device)

        views, start = {}, 0
        for name, shape in shapes.items():
            view = self.words[start : start + math.prod(shape)].view(shape)
            views[name] = view.view(torch.float32) if name in _FLOAT_FIELDS else view
            start += _aligned(view.numel())

        self.step_inputs = views.pop("step_inputs")
        vectors = self.step_inputs[:, :slots]
        slot_rows, query_lens, decodes, sample_rows, sources, masks = vectors[:6]
        depths, sample_depths = vectors[6:] if capacity.drafting_tokens else (None, None)
        self.order = SlotOrder(slot_rows, query_lens, decodes[:1], depths)
        self.samples = Samples(sample_rows, sources, masks, sample_depths)
        self.draft_kv_length = views.pop("draft_kv_length")
        """What a draft model or a draft head uses in place of `rows.kv_length`."""
        self.pictures = PictureInputs(*views.pop("pictures"))
        block_tables = tuple(views.pop("block_tables"))
        self.draft_tables = block_tables[num_groups:]
        """The block tables of its own cache groups, whose blocks lie beside the target's."""
        self.rows = RowState(block_tables=block_tables[:num_groups], **views)

        # Padding must have no mask, no penalty and no logprobs, and for these that is not zero.
        self.samples.masks.fill_(-1)
        self.rows.repetition_penalty[0] = 1
        self.rows.logprobs[0] = self.rows.prompt_logprobs[0] = -1

    def decode_token_indices(self) -> tuple[Tensor, Tensor]:
        """Returns the row and position of each decode slot's input token, to index `rows.tokens`.

        It must be called before the step's forward pass, which advances `kv_length`.
        """
        assert self.order.depths is not None
        return self.order.rows, self.rows.kv_length[self.order.rows] + self.order.depths


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT

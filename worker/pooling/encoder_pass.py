"""Runs an encoder on a step's texts, which are packed end to end with no padding between them.

An encoder keeps nothing from one step to the next. The host writes all of a step's inputs to one
buffer, whose copy on the device the graphs read.
"""

from itertools import chain

import numpy as np
import torch

from headrace.checkpoint.model_config import Rope
from headrace.config.limits import blocks_for
from headrace.ipc.worker_messages import Step
from headrace.kernels.state import Batch, SlotOrder
from headrace.worker.loading.weights import Weights
from headrace.worker.models.rope import rope_table
from headrace.worker.pooling.encoder import Bert, EncoderContext, ModernBert
from headrace.worker.state.capacity import Capacity
from headrace.worker.step.graphs import BucketedGraphs, prefill_sizes

# In 32-bit words. Triton would compile another variant of a kernel for an unaligned pointer.
_ALIGNMENT = 32
# The rows of the inputs. The first five have an entry for each token, and the rest for each slot.
_IDS, _POSITIONS, _POSITION_IDS, _TYPES, _SLOTS, _LENGTHS, _ENDS = range(7)


class EncoderPass:
    """Holds an encoder, its inputs and the graphs of its forward pass."""

    def __init__(self, weights: Weights, capacity: Capacity) -> None:
        config, device, encoder = weights.config, weights.device, weights.config.encoder
        assert encoder is not None
        self._encoder, self._ops, self._dtype = encoder, weights.ops, weights.dtype
        self._model = (Bert if encoder.kind == "bert" else ModernBert)(weights, encoder)
        self._head_dim = config.hidden_size // encoder.heads
        tokens, self._slots = capacity.largest_step, capacity.slots
        width = -(-tokens // _ALIGNMENT) * _ALIGNMENT
        self._inputs = torch.zeros(_ENDS + 1, width, dtype=torch.int32, device=device)
        self._zeros = self._inputs.new_zeros(max(blocks_for(capacity.max_model_len), self._slots))
        self._cos_sin = {}
        for theta in filter(None, {layer.rope_theta for layer in encoder.layers}):
            length = capacity.max_model_len
            rope = Rope(
                rope_type="default", rope_theta=theta, original_max_position_embeddings=length
            )
            self._cos_sin[theta] = rope_table(rope, self._head_dim, length, device)
        self.hidden = torch.zeros(tokens, config.hidden_size, dtype=self._dtype, device=device)
        """After a pass, this holds the final hidden states."""
        self.graphs = [BucketedGraphs(self._forward, prefill_sizes(tokens))]

    def run(self, step: Step) -> None:
        """Launches the pass. Each of the step's slots has just been admitted, with all its text."""
        by_row = {admission.row: admission for admission in step.admissions}
        texts = [by_row[row] for row in step.rows]
        lengths = np.array(step.query_lens)
        ends = lengths.cumsum()
        starts, count = ends - lengths, int(ends[-1])

        # torch does not reuse pinned memory before the copy from it has finished.
        host = torch.empty(self._inputs.shape, dtype=torch.int32, pin_memory=self._inputs.is_cuda)
        inputs = host.numpy()
        inputs[:] = 0
        inputs[_LENGTHS, : len(texts)], inputs[_ENDS] = lengths, count
        inputs[_ENDS, : len(texts)] = ends
        tokens = inputs[:, :count]
        tokens[_IDS] = np.fromiter(
            chain.from_iterable(text.tokens for text in texts), np.int32, count
        )
        tokens[_SLOTS] = slots = np.arange(len(texts)).repeat(lengths)
        tokens[_POSITIONS] = tokens[_POSITION_IDS] = np.arange(count) - starts[slots]
        if (pad := self._encoder.pad_token_id) is not None:
            is_counted = tokens[_IDS] != pad
            counted = is_counted.cumsum()
            tokens[_POSITION_IDS] = (
                pad + (counted - (counted - is_counted)[starts][slots]) * is_counted
            )
        if self._encoder.token_types > 1:
            for text, start, end in zip(texts, starts, ends, strict=True):
                if text.pooling and text.pooling.second_text is not None:
                    tokens[_TYPES, start + text.pooling.second_text : end] = 1
        self._inputs.copy_(host, non_blocking=True)
        self.graphs[0].run(count)

    def _forward(self, count: int) -> None:
        ids, positions, position_ids, types, slots = self._inputs[:_LENGTHS, :count]
        lengths, ends = self._inputs[_LENGTHS:, : self._slots]
        order = SlotOrder(self._zeros[: self._slots], lengths, decodes=self._zeros[:1])
        batch = Batch(order, True, ends, ids, positions, slots)
        attend = self._ops.plan_two_way(batch, self._head_dim, self._dtype)
        no_blocks = self._zeros.expand(self._slots, -1)
        ctx = EncoderContext(
            self._ops, batch, position_ids, types, attend, self._cos_sin, no_blocks
        )
        self._ops.copy_sum(self._model(ctx), None, self.hidden[:count])

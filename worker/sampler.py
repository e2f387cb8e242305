"""From hidden states to tokens. Every option is data in a row, so one graph serves any mix."""

from torch import Tensor

from headrace.config import LogprobsMode
from headrace.protocol import MAX_LOGPROBS
from headrace.worker.arena import Arena
from headrace.worker.models.decoder import Decoder


class Sampler:
    def __init__(self, model: Decoder, arena: Arena, mode: LogprobsMode) -> None:
        self._model, self._arena, self._raw = model, arena, mode == "raw_logprobs"
        slots = len(arena.draws.rows)
        self.masks = arena.words.new_zeros(slots, arena.rows.allowed.shape[1])
        self.tokens = arena.words.new_zeros(slots)
        self.reports = arena.words.new_zeros(slots, 1 + MAX_LOGPROBS, 2)

    def sample(self, hidden: Tensor, count: int) -> None:
        """Make the first `count` draws, into `tokens` and `reports`."""
        ops, rows, draws = self._model.ops, self._arena.rows, self._arena.draws
        draw_rows, known = draws.rows[:count], self._model.config.token_count
        logits = self._model.logits(ops.select(hidden, draws.sources[:count]))
        reported = ops.keep_logits(logits, rows, draw_rows) if self._raw else logits

        if known < logits.shape[1]:
            ops.ban_padding(logits, known)
        ops.mask_logits(logits, rows, draw_rows, self.masks, draws.masks[:count])
        ops.bias_and_ban(logits, rows, draw_rows)
        ops.penalize(logits, rows, draw_rows)
        cutoffs = ops.find_cutoffs(logits, rows, draw_rows)
        tokens = self.tokens[:count]
        ops.draw(logits, cutoffs, rows, draw_rows, tokens)
        ops.append_tokens(tokens, rows, draw_rows)

        processing = None if self._raw else (rows.temperature, cutoffs)
        out = self.reports[:count]
        ops.logprobs(reported, tokens, draw_rows, rows.logprobs, known, out, processing)

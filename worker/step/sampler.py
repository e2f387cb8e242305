"""Turns hidden states into tokens: the LM head, the logits processors, sampling and logprobs.

Every sampling parameter is data in the request's row, not a branch in Python, so one graph serves
any mix of requests. Tokens are appended to their rows on the device, where the next step reads
them without waiting for the host.
"""

from torch import Tensor

from headrace.config.limits import MAX_LOGPROBS
from headrace.config.server_config import LogprobsMode
from headrace.kernels.state import RowState
from headrace.worker.models.model import Scorer
from headrace.worker.state.arena import Arena
from headrace.worker.state.kv_cache import StatePool


class Sampler:
    """Samples a token for each of the step's `Samples`, into tensors that every step reuses."""

    def __init__(
        self,
        model: Scorer,
        arena: Arena,
        rows: RowState,
        mode: LogprobsMode = "raw_logprobs",
        ngram_drafts: bool = False,
    ) -> None:
        """With `ngram_drafts`, `sample` also writes each row's n-gram drafts for the next step."""
        self._model, self._samples, self._rows = model, arena.samples, rows
        self._raw_logprobs = mode == "raw_logprobs"
        self._ngram_drafts = ngram_drafts
        slots = len(arena.samples.rows)
        self.masks = arena.words.new_zeros(slots, rows.allowed.shape[1])
        """The grammar masks that the host uploads, with a bit for each token."""
        self.sampled = arena.words.new_zeros(2, -(-slots // 4) * 4)  # Both start 16-byte aligned.
        """Two vectors, by sample: the tokens, and the lengths of the rows' n-gram matches."""
        self.reports = arena.words.new_zeros(slots, 1 + MAX_LOGPROBS, 2)
        """The logprobs, by sample, in the form that `read_reports` decodes."""

    def sample(self, hidden: Tensor, count: int, states: StatePool) -> None:
        """Runs the first `count` samples, and adds the accepted tokens to their rows and states."""
        ops, rows, samples = self._model.ops, self._rows, self._samples.first(count)
        logits = self._model.logits(ops.select(hidden, samples.sources))
        # Sampling changes the logits in place, so raw logprobs need a copy from before that.
        reported = ops.copy_logits(logits, rows, samples.rows) if self._raw_logprobs else logits
        tokens, cutoffs = self._sample_logits(logits)
        if self._model.ranks:
            # Only rank 0 has the grammar masks. From its tokens, every rank finds for itself how
            # many drafts were accepted.
            self._model.ranks.broadcast(tokens)
        ops.append_tokens(tokens, rows, samples.rows, samples.depths)
        if states.stacked and samples.depths is not None:
            ops.commit_drafts(tokens, rows, samples.rows, samples.depths, states.stacked)

        processing = None if self._raw_logprobs else (rows.temperature, cutoffs)
        token_count, out = self._model.config.token_count, self.reports[:count]
        ops.logprobs(reported, tokens, samples.rows, rows.logprobs, token_count, out, processing)
        if self._ngram_drafts:
            assert samples.depths is not None
            ops.match_ngrams(rows, samples.rows, samples.depths, self.sampled[1, :count])

    def sample_drafts(self, hidden: Tensor, count: int) -> None:
        """Samples in the same way for a draft model, and stores each token as its row's draft."""
        ops, samples = self._model.ops, self._samples.first(count)
        assert samples.depths is not None
        tokens, _ = self._sample_logits(self._model.logits(ops.select(hidden, samples.sources)))
        ops.store_drafts(tokens, self._rows, samples.rows, samples.depths)

    def _sample_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Processes the logits in place. Returns the tokens, and the top-k/top-p/min-p cutoffs."""
        ops, rows, samples = self._model.ops, self._rows, self._samples.first(len(logits))
        token_count = self._model.config.token_count
        if token_count < logits.shape[1]:
            ops.ban_padding(logits, token_count)
        ops.mask_logits(logits, rows, samples.rows, self.masks, samples.masks)
        ops.bias_and_ban(logits, rows, samples.rows, samples.depths)
        ops.penalize(logits, rows, samples.rows, samples.depths)
        cutoffs = ops.find_cutoffs(logits, rows, samples.rows)
        tokens = self.sampled[0, : len(logits)]
        ops.sample(logits, cutoffs, rows, samples.rows, tokens, samples.depths)
        return tokens, cutoffs

"""Defines what every draft head has: an embedding, an LM head, and the two passes that it runs.

A head runs whole on rank 0, unless it is `sharded`. It borrows the target's embedding and LM head
unless it has its own.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from headrace.checkpoint.sharding import WHOLE
from headrace.errors import StartupError
from headrace.kernels.state import Linear
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.decoder import Decoder, table_slices
from headrace.worker.models.model import ForwardContext
from headrace.worker.ranks import Ranks


class TargetTables:
    """The target's whole embedding and LM head, for a head that borrows them."""

    def __init__(self, target: Decoder, whole: Weights | None = None, fp8: bool = False) -> None:
        """Copies are loaded from `whole`. A target with ranks needs them, as it splits the tables.

        Most of a draft's time goes to reading the LM head. With `fp8`, the head gets a copy of half
        the size, which rarely changes a draft and never a reply.
        """
        self.config = target.config
        self.decoder, self._whole, self._fp8 = target, whole, fp8

    @cached_property
    def embedding(self) -> Linear:
        if self._whole is None or not self.decoder.ranks:
            return self.decoder.embed_tokens
        return self._whole.embedding(table_slices(self._whole, WHOLE)[0], self.config.vocab_size)

    @cached_property
    def lm_head(self) -> Linear:
        if self._whole is None:
            return self.decoder.lm_head
        table, *head = table_slices(self._whole, WHOLE)
        if self._fp8:
            return self._whole.fp8_lm_head(head[0] if head else table)
        return self._whole.lm_head(head[0], self.config.vocab_size) if head else self.embedding


class DraftHead(ABC):
    """A head's weights. A subclass allocates its layers, and defines `extend` and `step`.

    In both, a batch's token at position i has the id of the request's token i + 1. The head pairs
    that with the target's hidden state at i, and predicts token i + 2.
    """

    def __init__(self, weights: Weights, target: TargetTables) -> None:
        config = weights.shard.local
        assert config.head is not None
        self.config, self.settings = config, config.head
        self.ops, self.device, self.dtype = weights.ops, weights.device, weights.dtype
        self.ranks: Ranks | None = None
        self.state_size = config.hidden_size
        """The width of the states that `extend` and `step` return."""
        self._columns: Tensor | None = None
        self.load_tables(weights, target)

    def load_tables(self, weights: Weights, target: TargetTables) -> None:
        """Allocates the head's own embedding and LM head, or borrows the target's."""
        config = self.config
        hidden, vocab_size = config.hidden_size, target.config.vocab_size
        if weights.has_matrix("model.embed_tokens"):
            table = WeightSlice("model.embed_tokens", (config.vocab_size, hidden))
            self._embedding = weights.embedding(table, max(config.vocab_size, vocab_size))
        else:
            self._embedding = target.embedding
        if weights.has_matrix("lm_head") or "d2t" in weights.checkpoint:
            size = self.settings.draft_vocab_size or config.vocab_size
            self._lm_head = weights.lm_head(WeightSlice("lm_head", (size, hidden)), size)
            self._columns = _find_columns(weights, size, vocab_size)
        else:
            self._lm_head = target.lm_head
        borrows = not (weights.has_matrix("model.embed_tokens") and weights.has_matrix("lm_head"))
        if borrows and hidden != target.config.hidden_size:
            raise StartupError(
                f"the head in {config.folder} needs its own embed_tokens and lm_head, as its "
                "hidden size is not the model's"
            )

    @abstractmethod
    def extend(self, ctx: ForwardContext, features: Tensor) -> Tensor | None:
        """Stores the head's keys and values for the tokens that the target has just computed.

        `features` is what the head reads of the target, as `HeadConfig.taps` says, and must stay
        unchanged. The result, if any, has each token's state, from which `step` can start.
        """

    @abstractmethod
    def step(self, ctx: ForwardContext, states: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the head on one token of each request, and may overwrite their `states`.

        Returns the hidden states that give the drafts' logits, and the states for the next step.
        """

    def embed(self, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        """Returns the tokens' embeddings. Those of the id -1 are uninitialized."""
        out = self.empty(len(token_ids), self._embedding.shape[1])
        self.ops.embed(token_ids, self._embedding, out, scale)
        return out

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns float32 logits over the target's vocabulary."""
        logits = self.ops.logits(hidden, self._lm_head)
        return logits if self._columns is None else self.ops.spread_logits(logits, self._columns)

    def concat(self, *parts: Tensor) -> Tensor:
        """Returns tensors of one shape side by side, in the model's dtype."""
        tokens, size = parts[0].shape[-2:]
        out = self.empty(tokens, len(parts) * size)
        for part, columns in zip(parts, out.chunk(len(parts), 1), strict=True):
            self.ops.copy_sum(part, None, columns)
        return out

    def project(self, x: Tensor, linear: Linear) -> Tensor:
        """Returns `ops.linear(x, linear)`, never as partial sums."""
        out = self.ops.linear(x, linear)
        return self.concat(out) if out.ndim == 3 else out

    def empty(self, tokens: int, size: int) -> Tensor:
        return torch.empty(tokens, size, dtype=self.dtype, device=self.device)


def _find_columns(weights: Weights, size: int, vocab_size: int) -> Tensor | None:
    """Returns each target token's column among the `size` that a head's own LM head scores.

    A token that it does not score gets -1. The result is None if the two vocabularies are the same.
    """
    checkpoint, folder = weights.checkpoint, weights.config.folder
    target_ids = torch.arange(size)
    if "d2t" in checkpoint:
        checkpoint.expect("d2t", ("I64", "I32"), ((size,),))
        target_ids += checkpoint.read_now("d2t")
        if target_ids.min() < 0 or target_ids.max() >= max(weights.config.vocab_size, vocab_size):
            raise StartupError(f"the tensor d2t in {folder} leads outside the model's vocabulary")
    elif size < weights.config.token_count:
        raise StartupError(f"{folder} lacks the tensor d2t, which its draft_vocab_size needs")
    if torch.equal(target_ids, torch.arange(vocab_size)):
        return None
    known = target_ids < vocab_size
    columns = torch.full((vocab_size,), -1, dtype=torch.int32)
    columns[target_ids[known]] = torch.arange(size, dtype=torch.int32)[known]
    return columns.to(weights.device)

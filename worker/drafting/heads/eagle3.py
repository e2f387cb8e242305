"""Runs an EAGLE-3 head, whose one layer attends over embeddings and hidden states side by side."""

from torch import Tensor

from headrace.worker.drafting.heads.head import DraftHead, TargetTables
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.attention import SelfAttention
from headrace.worker.models.layers import LayerBuilder, Mlp, ResidualStream
from headrace.worker.models.model import ForwardContext


class Eagle3Head(DraftHead):
    """A state `h` is `fc(features)` for the first draft, and the layer's output for later ones.

    h += attention([norm(embedding), norm(h)])
    h += mlp(norm(h))
    logits = lm_head(norm(h))
    """

    def __init__(self, weights: Weights, target: TargetTables) -> None:
        super().__init__(weights, target)
        builder, settings = LayerBuilder(weights, None), self.settings
        hidden, tap_size = self.config.hidden_size, target.config.hidden_size
        taps = len(settings.taps)
        self._input_norm = None
        if settings.norm_before_fc:
            self._input_norm = weights.norm("input_norm", taps * tap_size)
        self._tap_norms = [
            weights.norm(f"fc_norm.{tap}", tap_size) for tap in range(taps) if settings.fc_norm
        ]
        self._fc = weights.linear(WeightSlice("fc", (hidden, taps * tap_size)))
        self._hidden_norm = builder.norm(0, "hidden_norm")
        self._attention = SelfAttention(builder, 0, input_size=2 * hidden)
        self._mlp = Mlp(builder, 0)
        self._norm = weights.norm("model.norm", hidden)

    def extend(self, ctx: ForwardContext, features: Tensor) -> Tensor:
        if self._input_norm:
            features = self.ops.rms_norm(features, self._input_norm)
        if norms := self._tap_norms:
            taps = zip(features.chunk(len(norms), 1), norms, strict=True)
            features = self.concat(*(self.ops.rms_norm(self.concat(x), norm) for x, norm in taps))
        states = self.project(features, self._fc)
        qkv = self._qkv(ctx, self.ops.rms_norm(states, self._hidden_norm))
        self._attention.rope_and_store(ctx, qkv)
        return states

    def step(self, ctx: ForwardContext, states: Tensor) -> tuple[Tensor, Tensor]:
        ops, attention = self.ops, self._attention
        normed = ops.rms_norm(states, self._hidden_norm)
        x = ops.linear(attention.attend(ctx, self._qkv(ctx, normed)), attention.o_proj)
        stream = ResidualStream(x, normed if self.settings.norm_before_residual else states)
        self._mlp(ctx, stream)
        hidden, states = ops.normed_sum(stream.x, stream.residual, self._norm)
        return hidden, hidden if self.settings.norm_output else states

    def _qkv(self, ctx: ForwardContext, normed_states: Tensor) -> Tensor:
        embeddings = self.ops.rms_norm(self.embed(ctx.batch.token_ids), self._attention.norm)
        return self.project(self.concat(embeddings, normed_states), self._attention.qkv_proj)

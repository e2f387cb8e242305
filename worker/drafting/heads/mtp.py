"""Runs the multi-token prediction (MTP) head of a model: one more layer like the target's own."""

from torch import Tensor

from headrace.errors import StartupError
from headrace.worker.drafting.heads.head import DraftHead, TargetTables
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.layers import LayerBuilder, ResidualStream
from headrace.worker.models.llama import MIXERS, CachingMixer, build_mlp
from headrace.worker.models.model import ForwardContext


class MtpHead(DraftHead):
    """A state is the target's final hidden state for the first draft, and then the head's own.

    h = fc([norm(embedding), norm(state)])
    state = norm(layer(h))
    logits = lm_head(state)
    """

    def __init__(self, weights: Weights, target: TargetTables) -> None:
        if not weights.checkpoint.headers:
            config = weights.config
            layer = config.layout.as_stored("mtp.layers.0").replace("mtp.layers.0", "mtp")
            raise StartupError(
                f"--speculative mtp needs the tensors {layer}.*, and {config.folder} has none; "
                "tools that fine-tune or quantize a model often drop them"
            )
        super().__init__(weights, target)
        builder, hidden = LayerBuilder(weights, None), self.config.hidden_size
        self._embedding_norm = weights.norm("pre_fc_norm_embedding", hidden)
        self._state_norm = weights.norm("pre_fc_norm_hidden", hidden)
        self._fc = weights.linear(WeightSlice("fc", (hidden, 2 * hidden)))
        attention = MIXERS[str(self.config.layers[0].mixer)](builder, 0)
        assert isinstance(attention, CachingMixer)
        self._attention = attention
        self._mlp = build_mlp(builder, 0)
        self._norm = weights.norm("model.norm", hidden)

    def extend(self, ctx: ForwardContext, features: Tensor) -> Tensor:
        self._attention.store_kv(ctx, self._layer_input(ctx, features))
        return features

    def step(self, ctx: ForwardContext, states: Tensor) -> tuple[Tensor, Tensor]:
        stream = self._layer_input(ctx, states)
        self._attention(ctx, stream)
        self._mlp(ctx, stream)
        hidden, _ = self.ops.normed_sum(stream.x, stream.residual, self._norm)
        return hidden, hidden

    def _layer_input(self, ctx: ForwardContext, states: Tensor) -> ResidualStream:
        embeddings = self.ops.rms_norm(self.embed(ctx.batch.token_ids), self._embedding_norm)
        both = self.concat(embeddings, self.ops.rms_norm(states, self._state_norm))
        return ResidualStream(self.project(both, self._fc))

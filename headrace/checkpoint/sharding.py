"""Computes which part of a model each tensor-parallel rank holds, without torch.

The launcher has already checked that the number of ranks fits the model's heads.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from headrace.checkpoint.model_config import LayerConfig, ModelConfig

WHOLE = slice(None)
"""This slice takes all of a dimension that is not split."""


@dataclass(frozen=True)
class Shard:
    """The part of a model that belongs to `rank`, one of `ranks` tensor-parallel ranks.

    If there are more ranks than KV heads, neighbouring ranks hold copies of the same KV head.
    Mamba-2's groups are shared likewise.
    """

    model: ModelConfig
    rank: int = 0
    ranks: int = 1
    expert_parallel: bool = False

    @property
    def held_experts(self) -> range | None:
        """The routed experts that this rank holds whole, or None if it has a slice of each."""
        experts = self.model.experts
        if not (self.expert_parallel and experts and 1 < self.ranks <= experts.count):
            return None
        return range(experts.count)[self.span(experts.count)]

    @property
    def local(self) -> ModelConfig:
        """The model's configuration with only this rank's numbers of heads."""
        if delta := self.model.delta:
            delta = replace(
                delta,
                key_heads=max(delta.key_heads // self.ranks, 1),
                value_heads=delta.value_heads // self.ranks,
            )
        layers = [self._local_layer(layer) for layer in self.model.layers]
        return replace(self.model, layers=layers, delta=delta)

    def span(self, count: int, unit: int = 1) -> slice:
        """Returns this rank's slice of a dimension made of `count` pieces of `unit` channels each.

        A piece, such as a head, is never split, and every rank gets at least one.
        """
        first = count * self.rank // self.ranks
        end = max(count * (self.rank + 1) // self.ranks, first + 1)
        return slice(first * unit, end * unit)

    def tokens(self, vocab: int) -> range:
        """Returns the token ids of this rank's part of the vocabulary.

        Every rank gets as many, so the last range may reach past the end of the vocabulary.
        """
        count = -(-vocab // self.ranks)  # Rounded up.
        return range(self.rank * count, (self.rank + 1) * count)

    def _local_layer(self, layer: LayerConfig) -> LayerConfig:
        if (attention := layer.attention) is None:
            return layer
        heads = attention.heads // self.ranks
        kv_heads = max(attention.kv_heads // self.ranks, 1)
        return replace(layer, attention=replace(attention, heads=heads, kv_heads=kv_heads))

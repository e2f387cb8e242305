"""How a model is shared between ranks, and which set-ups can work. It needs no torch."""

from dataclasses import dataclass

from msgspec.structs import replace

from headrace.config import ServerConfig
from headrace.errors import StartupError
from headrace.flags import spell
from headrace.model_config import ModelConfig

WHOLE = slice(None)


def check_parallelism(config: ServerConfig, model: ModelConfig) -> None:
    ranks, heads, kv_heads = config.tensor_parallel_size, model.heads, model.kv_heads
    fitting = [
        n for n in range(1, heads + 1) if not heads % n and not max(n, kv_heads) % min(n, kv_heads)
    ]
    if ranks not in fitting:
        raise StartupError(
            f"{spell('tensor_parallel_size')} is {ranks}, but this model's {heads} heads and "
            f"{kv_heads} KV heads can only be shared between {', '.join(map(str, fitting))} ranks"
        )
    if config.api_server_count > 1 and config.allow_runtime_lora_updating:
        raise StartupError(
            f"{spell('allow_runtime_lora_updating')} cannot go with {spell('api_server_count')}"
        )


@dataclass(frozen=True)
class Share:
    """One rank's part. With more ranks than KV heads, neighbours repeat one."""

    model: ModelConfig
    rank: int = 0
    ranks: int = 1

    @property
    def local(self) -> ModelConfig:
        """The model as this rank's layers see it."""
        inner = self._span(self.model.intermediate_size)
        return replace(
            self.model,
            heads=self.model.heads // self.ranks,
            kv_heads=max(self.model.kv_heads // self.ranks, 1),
            intermediate_size=inner.stop - inner.start,
        )

    def of(self, module: str) -> tuple[slice, slice]:
        """The outputs and the inputs of a projection that are ours."""
        model = self.model
        heads, inner = self._span(model.heads, model.head_dim), self._span(model.intermediate_size)
        kv = self._span(model.kv_heads, model.head_dim)
        return {
            "q_proj": (heads, WHOLE),
            "k_proj": (kv, WHOLE),
            "v_proj": (kv, WHOLE),
            "o_proj": (WHOLE, heads),
            "gate_proj": (inner, WHOLE),
            "up_proj": (inner, WHOLE),
            "down_proj": (WHOLE, inner),
        }[module.rpartition(".")[2]]

    def tokens(self, vocab: int) -> range:
        """As many on every rank, so the last may reach past the vocabulary."""
        count = -(-vocab // self.ranks)
        return range(self.rank * count, (self.rank + 1) * count)

    def _span(self, count: int, unit: int = 1) -> slice:
        first = count * self.rank // self.ranks
        return slice(first * unit, max(count * (self.rank + 1) // self.ranks, first + 1) * unit)

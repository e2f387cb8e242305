"""A model's forward pass over the step that the arena holds, with its KV and its graphs."""

from functools import partial

from headrace.kernels.state import Adapters, Order, Rows
from headrace.worker.graphs import Graphs
from headrace.worker.kv_cache import KvCache
from headrace.worker.models.decoder import Decoder


class Forward:
    def __init__(
        self,
        model: Decoder,
        rows: Rows,
        order: Order,
        decode_sizes: list[int],
        prefill_sizes: list[int],
        adapters: Adapters | None = None,
        deterministic: bool = False,
    ) -> None:
        self.model, self._rows, self._order, self._adapters = model, rows, order, adapters
        self.allocate(0)  # Start-up sizes the real cache.
        tokens = max(decode_sizes + prefill_sizes)
        self.hidden = model.norm.weight.new_zeros(tokens, model.config.hidden_size)
        # The two kinds of graph round differently, and a neighbour must not choose between them.
        self._kinds = [True] * bool(adapters) + [False] * (not (adapters and deterministic))
        self.graphs = {
            (prefills, adapted): Graphs(partial(self._forward, prefills, adapted), sizes)
            for prefills, sizes in ((True, prefill_sizes), (False, decode_sizes))
            for adapted in self._kinds
        }
        """By whether the step has prefills, and whether it has adapters."""

    def allocate(self, blocks: int) -> None:
        self.cache = KvCache(self.model.config, blocks, self.model.device, self.model.dtype)

    def run(self, tokens: int, prefills: bool = False, adapted: bool = False) -> None:
        self.graphs[prefills, adapted or self._kinds[-1]].run(tokens)

    def _forward(self, prefills: bool, adapted: bool, tokens: int) -> None:
        ops, rows, adapt = self.model.ops, self._rows, None
        batch = ops.prepare_inputs(rows, self._order, tokens, prefills)
        if adapted and self._adapters:
            adapt = ops.plan_adapters(batch, rows.place, self._adapters)
        self.model.forward(batch, rows.block_tables, self.cache, self.hidden[:tokens], adapt)

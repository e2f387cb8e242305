"""Runs a decoder that has no native definition, through transformers' own modelling code.

transformers sees a step's whole batch as one sequence, and calls back into this module for
attention, which uses the paged KV cache. That is correct only if tokens interact through ordinary
causal attention alone. So at start-up the model must give the same logits for two sequences packed
into one batch as it gives for each alone with its own attention. Otherwise it is refused.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.checkpoint.model_config import Attention, LayerConfig, ModelConfig
from headrace.errors import StartupError
from headrace.kernels.interface import Ops
from headrace.worker.loading.checkpoint import check_names
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.model import ForwardContext
from headrace.worker.ranks import Ranks

logger = logging.getLogger(__name__)

_Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
"""Takes q, k and v [tokens, heads, head_dim] and a sliding window; returns an output like q."""

# transformers passes these to an attention function, but they do not change its result here.
_IGNORED_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "is_causal"}
_PROBE_LENGTH = 6  # The tokens in each of the two sequences of the start-up check.
# The check's limit on the error of a token's logits, relative to their standard deviation.
_FLOAT32_TOLERANCE = 1e-3
_16_BIT_TOLERANCE = 0.15


class FallbackModel:
    """A `Model` that wraps a transformers model. It has no LoRA and no tensor parallelism."""

    def __init__(
        self,
        config: ModelConfig,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        max_model_len: int,
    ) -> None:
        self.config, self.ops, self.device, self.dtype = config, ops, device, dtype
        self.ranks: Ranks | None = None
        self.modules: list[WeightSlice] = []
        self._max_model_len = max_model_len
        logger.warning(
            "%s runs through transformers' own code, which is the slower path", config.model_type
        )
        self._model = _load(config, dtype).to(device)
        self._decoder = self._model.get_decoder()  # The model without its LM head.
        try:
            self.config = replace(config, layers=self._probe())
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise self._unsupported(f"its code fails on a packed batch ({error})") from error

    def forward(self, ctx: ForwardContext, hidden: Tensor) -> None:
        batch, layers = ctx.batch, enumerate(self.config.layers)

        def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
            index, layer = next(layers)  # The layers call in the order that `_probe` saw.
            group = layer.attention
            assert group is not None
            qkv, kv = torch.cat([q, k, v], 1).flatten(1), ctx.cache.layers[index]
            if not qkv.is_cuda and self.dtype == torch.bfloat16:
                qkv = qkv.float()  # The CPU kernels expect float32, which their matmuls return.
            # transformers has applied any RoPE already, so this `cos_sin` rotates nothing.
            cos_sin, block_table = ctx.cos_sin[group], ctx.block_tables[group]
            queries = self.ops.rope_and_store(qkv, None, cos_sin, batch, block_table, kv)
            return ctx.attend[group](queries, kv).view(q.shape).to(q.dtype)

        # Ids and positions are clamped because the batch is garbage while kernels compile.
        token_ids = batch.token_ids.clamp(0, self.config.vocab_size - 1)
        embeds = self._model.get_input_embeddings()(token_ids)
        embeds = torch.where(batch.token_ids[:, None] < 0, hidden, embeds)
        hidden.copy_(
            self._run_decoder(embeds, batch.positions.clamp(0, self._max_model_len - 1), attend)
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """Calls the whole model with its decoder stubbed out, as some scale or cap their logits."""
        self._decoder.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits
        finally:
            del self._decoder.forward
        return logits[0].float().contiguous()

    def _run_decoder(self, embeds: Tensor, positions: Tensor, attend: _Attend) -> Tensor:
        """Returns the final hidden states of a packed batch, with `attend` as the attention."""
        self._attend = attend
        output = self._decoder(
            inputs_embeds=embeds[None], position_ids=positions[None].long(), use_cache=False
        )
        self._output_type = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _attention(
        self,
        module: torch.nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Serves as transformers' attention function. q, k, v are [1, heads, tokens, head_dim]."""
        options["attention_mask"] = attention_mask
        for name, value in options.items():
            if not (value is None or name in _IGNORED_OPTIONS or name.startswith("output_")):
                raise self._unsupported(f"its attention takes {name}")
        if v.shape != k.shape or k.shape[2] != q.shape[2] or q.shape[3] % 2:
            raise self._unsupported("its queries, keys and values differ in size")
        # The kernels always scale scores by 1 / sqrt(head_dim), so any other scale goes into q.
        if scaling is not None and (factor := scaling * q.shape[3] ** 0.5) != 1:
            q = q * factor
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
        return self._attend(q, k, v, sliding_window)[None].contiguous(), None

    def _probe(self) -> list[LayerConfig]:
        """Installs `_attention`, runs the start-up check, and returns the layers that it saw."""
        model, layers = self._model, []
        indices = torch.arange(2 * _PROBE_LENGTH, device=self.device)
        token_ids = 37 * (indices + 1) % self.config.token_count  # Arbitrary, varied tokens.
        positions = indices % _PROBE_LENGTH
        # The two sequences are interleaved, so that anything which mixes neighbouring tokens of
        # the batch, such as a convolution, gives a wrong result.
        order = indices.view(2, -1).T.flatten()
        expected = model(token_ids.view(2, -1), use_cache=False).logits.flatten(0, 1)[order].float()
        if not expected.isfinite().all():
            raise StartupError(
                f"this model's logits are not finite in {self.dtype}; try another --dtype"
            )
        distance = order[:, None] - order  # [query, key]
        causal_mask = (distance >= 0) & (distance <= positions[order, None])

        def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
            layers.append(LayerConfig(Attention(q.shape[1], k.shape[1], q.shape[2], window)))
            q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
            mask = causal_mask & (distance < (window or _PROBE_LENGTH))
            return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)

        name = f"headrace{id(self)}"  # The registry is global, so each model needs its own name.
        transformers.AttentionInterface.register(name, self._attention)
        model.set_attn_implementation(name)
        embeds = model.get_input_embeddings()(token_ids[order])
        hidden = self._run_decoder(embeds, positions[order], attend)
        if not layers or not embeds.shape[1] == hidden.shape[1] == self.config.hidden_size:
            raise self._unsupported("it has no attention, or its width changes along the way")

        error = (self.logits(hidden) - expected).std(1) / expected.std(1).clamp(min=1e-9)
        tolerance = _FLOAT32_TOLERANCE
        if self.dtype != torch.float32:
            # In 16 bits, one token may be far off from rounding alone, or from a different choice
            # of experts. So each sequence is judged by the median of its tokens after the first.
            error = error.view(-1, 2)[1:].median(0).values
            tolerance = _16_BIT_TOLERANCE
        if not error.max() < tolerance:  # Written so that NaN fails too.
            raise self._unsupported("with ordinary causal attention it gives other logits")
        self._check_windows(layers)
        return layers

    def _check_windows(self, layers: list[LayerConfig]) -> None:
        """Refuses a model that applies its sliding window only through its own attention mask.

        The probe's sequences are too short to show that such a window has been lost.
        """
        config = self._model.config.get_text_config(decoder=True)
        window = getattr(config, "sliding_window", None)
        layer_types = getattr(config, "layer_types", None)
        if layer_types:
            expected = [window if kind == "sliding_attention" else None for kind in layer_types]
        else:
            expected = [window or None] * len(layers)
        if [layer.attention and layer.attention.window for layer in layers] != expected:
            raise self._unsupported("it does not tell its attention of its sliding_window")

    def _unsupported(self, reason: str) -> StartupError:
        return StartupError(f"model_type {self.config.model_type!r} is not supported: {reason}")


def _load(config: ModelConfig, dtype: torch.dtype) -> Any:
    """Loads the model with transformers. Missing and unexpected tensors are errors."""
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            config.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # Each file format and each family fails in its own way.
        raise StartupError(f"transformers cannot load {config.folder}: {error}") from None
    model, report = loaded
    check_names(config.folder, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    return model.eval()

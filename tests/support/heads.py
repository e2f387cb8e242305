"""Seeded draft heads, built from transformers' own layers, which both save them and are the oracle.

The oracles recompute the whole text for every draft, so they share no caching with the worker.
"""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from tests.support.checkpoints import SMALL
from tests.support.oracle import DEVICE, load_oracle
from tests.support.quantized import save_copy

QWEN_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "num_hidden_layers": 64,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}


class Head(nn.Module):
    """A subclass defines `first_states`, `step` and `score` for the model in `self.target`."""

    def seed(self, target):
        torch.manual_seed(1)
        for parameter in self.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.2 * torch.randn_like(parameter)
            else:
                parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        self.to(DEVICE).eval()
        vars(self)["target"] = target  # It is not a part of the head's own weights.

    def tensors(self):
        return {name: tensor.cpu() for name, tensor in self.state_dict().items()}

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts):
        """Returns the logits for the token after `drafts`, which follow the newest of `tokens`."""
        ids = torch.tensor([tokens + drafts], device=DEVICE)
        states = self.first_states(ids[:, : len(tokens) - 1])
        for length in range(len(tokens) - 1, ids.shape[1]):
            positions = torch.arange(length, device=DEVICE)[None]
            mask = torch.full((1, 1, length, length), -torch.inf, device=DEVICE).triu(1)
            hidden, next_states = self.step(ids[:, 1 : length + 1], states, positions, mask)
            states = torch.cat([states, next_states[:, -1:]], 1)
        return self.score(hidden[0, -1]).cpu()


class Eagle3(Head):
    """An EAGLE-3 head for the model in `target_folder`. It scores three tokens in four."""

    def __init__(self, target_folder, taps=None, own_embedding=False, qwen3=False, **switches):
        super().__init__()
        target = load_oracle(target_folder)
        size, vocab = target.config.hidden_size, target.config.vocab_size
        count = target.config.num_hidden_layers
        self.taps = taps or [2, count // 2, count - 3]
        self.settings = switches | ({"eagle_aux_hidden_state_layer_ids": taps} if taps else {})
        fields = SMALL | {"hidden_size": size, "vocab_size": vocab, "num_hidden_layers": 1}
        self.config = config = (Qwen3Config if qwen3 else LlamaConfig)(
            **fields, rope_theta=500.0, attn_implementation="eager"
        )

        def norm(width=size):
            return llama.LlamaRMSNorm(width, config.rms_norm_eps)

        self.fc = nn.Linear(len(self.taps) * size, size, bias=False)
        if switches.get("norm_before_fc"):
            self.input_norm = norm(self.fc.in_features)
        if switches.get("fc_norm"):
            self.fc_norm = nn.ModuleList(norm() for _ in self.taps)
        self.midlayer = layer = (Qwen3DecoderLayer if qwen3 else llama.LlamaDecoderLayer)(config, 0)
        layer.hidden_norm = norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            channels = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * size, channels, bias=False))
        self.norm, self.rotary = norm(), llama.LlamaRotaryEmbedding(config)
        self.embed_tokens = nn.Embedding(vocab, size) if own_embedding else None
        self.register_buffer("t2d", torch.arange(vocab) % 4 != 1)
        self.register_buffer("d2t", self.t2d.nonzero()[:, 0] - torch.arange(self.t2d.sum()))
        self.lm_head = nn.Linear(size, len(self.d2t), bias=False)
        self.seed(target)

    def save(self, folder, speculators=False):
        """Saves the head in its original layout, or in that of the `speculators` library."""
        layer, tensors = self.config.to_dict(), self.tensors()
        settings = self.settings | {"draft_vocab_size": len(self.d2t)}
        if speculators:
            settings |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            settings |= {"architectures": ["Eagle3DraftModel"], "target_hidden_size": None}
            tensors = {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}
        else:
            settings |= layer | {"architectures": ["LlamaForCausalLM"]}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(settings))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    def first_states(self, ids):
        # transformers' own `hidden_states` would end with the normed state instead.
        model, streams = self.target.model, []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0].clone()))
            for module in [*model.layers, model.norm]
        ]
        model(ids)
        for hook in hooks:
            hook.remove()
        taps = [streams[tap] for tap in self.taps]
        if self.settings.get("fc_norm"):
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        features = torch.cat(taps, -1)
        return self.fc(self.input_norm(features) if hasattr(self, "input_norm") else features)

    def step(self, ids, states, positions, mask):
        layer, table = self.midlayer, self.embed_tokens or self.target.get_input_embeddings()
        normed = layer.hidden_norm(states)
        both = torch.cat([layer.input_layernorm(table.weight[ids]), normed], -1)
        attended, _ = layer.self_attn(both, self.rotary(states, positions), mask)
        states = attended + (normed if self.settings.get("norm_before_residual") else states)
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        hidden = self.norm(states)
        return hidden, hidden if self.settings.get("norm_output") else states

    def score(self, hidden):
        logits = torch.full(self.t2d.shape, -torch.inf, device=DEVICE)
        logits[self.t2d] = self.lm_head(hidden)
        return logits


class Mtp(Head):
    """An MTP head for the Qwen3.5 or Qwen3-Next model in `target_folder`."""

    def __init__(self, target_folder):
        super().__init__()
        self.target_folder, target = target_folder, load_oracle(target_folder)
        model, size = target.model, target.config.hidden_size
        layer = model.layers[target.config.layer_types.index("full_attention")]
        self.layers = nn.ModuleList([copy.deepcopy(layer)])
        self.fc = nn.Linear(2 * size, size, bias=False)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            setattr(self, name, copy.deepcopy(model.norm))
        self.seed(target)

    def save(self, folder):
        """Saves a copy of the target that has this head."""
        tensors = load_file(self.target_folder / "model.safetensors")
        tensors |= {f"mtp.{name}": tensor for name, tensor in self.tensors().items()}
        return save_copy(self.target_folder, folder, tensors)

    def first_states(self, ids):
        return self.target.model(ids).last_hidden_state

    def step(self, ids, states, positions, mask):
        model = self.target.model
        embeddings = self.pre_fc_norm_embedding(model.embed_tokens(ids))
        x = self.fc(torch.cat([embeddings, self.pre_fc_norm_hidden(states)], -1))
        if model.config.model_type != "qwen3_next":
            positions = positions.expand(3, 1, -1)  # Qwen3.5's positions have three axes.
        angles = model.rotary_emb(x, positions)
        hidden = self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))
        return hidden, hidden

    def score(self, hidden):
        return self.target.lm_head(hidden)


class NextLayerMtp(Head):
    """An MTP head as GLM and DeepSeek store it, after the layers of `target_folder`."""

    def __init__(self, target_folder):
        super().__init__()
        self.target_folder, target = target_folder, load_oracle(target_folder)
        model, size = target.model, target.config.hidden_size
        self.layer = copy.deepcopy(model.layers[-1])
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.enorm, self.hnorm = copy.deepcopy(model.norm), copy.deepcopy(model.norm)
        self.shared_head = nn.ModuleDict({"norm": copy.deepcopy(model.norm)})
        self.seed(target)

    def save(self, folder):
        """Saves a copy of the target that has this head, with the head's copies of the tables."""
        tensors = load_file(self.target_folder / "model.safetensors")
        own = {name.removeprefix("layer."): each for name, each in self.tensors().items()}
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        own["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        prefix = f"model.layers.{self.target.config.num_hidden_layers}"
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in own.items()}
        return save_copy(self.target_folder, folder, tensors)

    first_states, score = Mtp.first_states, Mtp.score

    def step(self, ids, states, positions, mask):
        model = self.target.model
        x = self.eh_proj(torch.cat([self.enorm(model.embed_tokens(ids)), self.hnorm(states)], -1))
        x = self.layer(x, position_embeddings=model.rotary_emb(x, positions), attention_mask=mask)
        hidden = self.shared_head.norm(x)
        return hidden, hidden


def watch_drafts(engine):
    """Returns a list that gains (tokens, earlier drafts, logits) for each draft of the head."""
    drafter, arena, seen = engine.runner.drafter, engine.runner.arena, []
    score = drafter.head.logits

    def logits(hidden):
        out = score(hidden)
        for sample, row in enumerate(arena.samples.rows[: len(out)].tolist()):
            length, depth = int(arena.rows.kv_length[row]) + 1, int(arena.samples.depths[sample])
            history = arena.rows.tokens[row, : length + depth].tolist()
            seen.append((history[:length], history[length:], out[sample].to("cpu", copy=True)))
        return out

    drafter.head.logits = logits
    drafter.drafting.run = drafter._pass  # A graph would run no Python.
    return seen


def assert_drafts_agree(seen, head, count=12, tolerance=2e-3):
    """Checks the logits of about `count` of the drafts, spread evenly, against the oracle's."""
    assert seen
    for tokens, drafts, logits in seen[:: len(seen) // count | 1]:
        expected = head.draft_logits(tokens, drafts)
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)

"""Seeded Gemma 4 assistants and DFlash heads, and what transformers would draft with them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests.support.checkpoints import SMALL, short_vocab_checkpoint
from tests.support.families import FAMILIES
from tests.support.oracle import DEVICE

FULL, SLIDING = "full_attention", "sliding_attention"
MASK_TOKEN = 17


def _settings(folder):
    settings = json.loads((folder / "config.json").read_text())
    return settings.get("text_config", settings)


def _randomize_constants(model):
    """Norms and layer scalars start at one, which would hide mix-ups."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and "token_ordering" not in name:
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def gemma_target(folder, **settings):
    """Saves a Gemma 4 model whose tokenizer fits its short vocabulary."""
    model_type, usual = FAMILIES["gemma4"]
    usual = usual | {"hidden_size_per_layer_input": 0, "intermediate_size": 128}
    return short_vocab_checkpoint(folder, model_type, **usual | settings)


def watch_blocks(engine):
    """Returns a list that gains (tokens, drafts, their logits) whenever a request gets drafts."""
    drafter, arena, seen, by_row = engine.runner.drafter, engine.runner.arena, [], {}
    score, draft = drafter.head.logits, drafter.draft

    def logits(hidden):
        out = score(hidden)
        for row, each in zip(arena.samples.rows.tolist(), out, strict=False):
            by_row.setdefault(row, []).append(each.to("cpu", copy=True))
        return out

    def watched_draft(step, drafts, staging):
        by_row.clear()
        draft(step, drafts, staging)
        for slot, count in drafts.items():
            row = step.rows[slot]
            length = int(arena.rows.kv_length[row]) + 1
            history = arena.rows.tokens[row, : length + count].tolist()
            seen.append((history[:length], history[length:], torch.stack(by_row[row])))

    drafter.head.logits, drafter.draft = logits, watched_draft
    drafter.drafting.run = drafter._pass  # A graph would run no Python.
    return seen


def assistant_checkpoint(folder, target, **settings):
    """Has transformers save an assistant for the Gemma 4 model in `target`."""
    of_target = _settings(target)
    layer_types = [SLIDING, SLIDING, FULL]
    *_, full_layer = of_target["per_layer_config"].values()
    text_config = SMALL | {
        "model_type": of_target["model_type"],
        "vocab_size": of_target["vocab_size"],
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": len(layer_types),
        "num_kv_shared_layers": len(layer_types),
        "layer_types": layer_types,
        "sliding_window": of_target["sliding_window"],
        "per_layer_config": {2: full_layer},
        "attention_k_eq_v": of_target["attention_k_eq_v"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    torch.manual_seed(1)
    config = AutoConfig.for_model(
        of_target["model_type"].replace("_text", "_assistant"),
        text_config=text_config,
        backbone_hidden_size=of_target["hidden_size"],
        initializer_range=0.1,
        **settings,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomize_constants(model).save_pretrained(folder)
    return folder


@torch.inference_mode()
def assistant_logits(assistant, oracle, tokens, drafts):
    """Returns the logits from which each of the `drafts` that follow `tokens` is sampled."""
    output = oracle(
        torch.tensor([tokens[:-1]], device=DEVICE),
        output_hidden_states=True,
        return_shared_kv_states=True,
        use_cache=False,
    )
    hidden, kv = output.hidden_states[-1][:, -1:], dict(output.shared_kv_states)
    # A sliding cache keeps this much for the next token, which is all that the assistant can read.
    kv[SLIDING] = [each[:, :, 1 - oracle.config.sliding_window :] for each in kv[SLIDING]]
    position, logits = torch.tensor([[len(tokens) - 1]], device=DEVICE), []
    for token in [tokens[-1], *drafts[:-1]]:
        embedding = oracle.get_input_embeddings()(torch.tensor([[token]], device=DEVICE))
        inputs = torch.cat([embedding, hidden], -1)
        output = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=kv)
        hidden = output.last_hidden_state
        logits.append(output.logits[0, 0])
    return torch.stack(logits)


def dflash_checkpoint(folder, target, outputs=(0, 1), speculators=False, **settings):
    """Saves a DFlash head that reads the `outputs` of some layers of the model in `target`.

    With `speculators`, it has the layout of that library, and an LM head for every other token.
    """
    of_target = _settings(target)
    hidden, vocab_size = of_target["hidden_size"], of_target["vocab_size"]
    layers = SMALL | {"hidden_size": hidden, "vocab_size": vocab_size, "rope_theta": 1e5}
    layers |= {"model_type": "qwen3", "initializer_range": 0.1}
    torch.manual_seed(1)
    model = _randomize_constants(AutoModel.from_config(AutoConfig.for_model(**layers)))
    tensors = model.state_dict() | {
        "fc.weight": 0.1 * torch.randn(hidden, len(outputs) * hidden),
        "hidden_norm.weight": 1 + 0.2 * torch.randn(hidden),
    }
    del tensors["embed_tokens.weight"]
    own = {"block_size": 6, "mask_token_id": MASK_TOKEN}
    if speculators:
        size = vocab_size // 2
        tensors |= {"lm_head.weight": 0.2 * torch.randn(size, hidden), "d2t": torch.arange(size)}
        own |= {"aux_hidden_state_layer_ids": [index + 1 for index in outputs]}
        config = own | {"speculators_model_type": "dflash", "transformer_layer_config": layers}
        config["draft_vocab_size"] = size
    else:
        own["target_layer_ids"] = list(outputs)
        config = layers | {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    save_file(tensors, folder / "model.safetensors")
    return folder


class DFlashOracle:
    """Runs a `dflash_checkpoint` as transformers' assistant for Muse Glimmer, a DFlash head.

    Each of `windows` makes one layer causal within that window, unless it is None.
    """

    MODEL_TYPE = "muse_glimmer_assistant"

    def __init__(self, folder, outputs, windows=(None, None), from_anchor=False):
        self._outputs, self._from_anchor = outputs, from_anchor
        self._window = max(filter(None, windows), default=1)
        tensors = load_file(folder / "model.safetensors", DEVICE)
        self._lm_head = tensors.pop("lm_head.weight", None)
        tensors.pop("d2t", None)
        tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
        tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
        settings = SMALL | {"hidden_size": len(tensors["norm.weight"]), "pad_token_id": 0}
        config = AutoConfig.for_model(
            self.MODEL_TYPE,
            **settings,
            rms_norm_eps=1e-6,
            rope_parameters={"rope_type": "default", "rope_theta": 1e5},
            layer_types=[SLIDING if window else FULL for window in windows],
            target_layer_ids=list(outputs),
        )
        self._model = AutoModel.from_config(config, attn_implementation="eager").to(DEVICE).eval()
        self._model.load_state_dict(tensors)

    @torch.inference_mode()
    def logits(self, oracle, tokens, drafts):
        """Returns the logits from which each of the `drafts` that follow `tokens` is sampled."""
        streams, layers = {}, oracle.model.layers
        hooks = [
            layers[index].register_forward_hook(
                lambda _, __, out, i=index: streams.update({i: out})
            )
            for index in self._outputs
        ]
        oracle.model(torch.tensor([tokens[:-1]], device=DEVICE), use_cache=False)
        for hook in hooks:
            hook.remove()
        block = [tokens[-1]] + [MASK_TOKEN] * (len(drafts) - self._from_anchor)
        block = torch.tensor([block], device=DEVICE)
        embed = oracle.get_input_embeddings()  # `speculators` takes its weight, without any scale.
        positions = torch.arange(len(tokens) - 1 + block.shape[1], device=DEVICE)
        distance = (positions[len(tokens) - 1 :, None] - positions)[None, None]
        hidden = self._model(
            noise_embeds=embed(block) if self._lm_head is None else embed.weight[block],
            context_hidden_states=torch.cat([streams[index] for index in self._outputs], -1),
            attention_mask={
                FULL: torch.zeros_like(distance).float(),
                SLIDING: torch.where((distance >= 0) & (distance < self._window), 0, -torch.inf),
            },
        ).last_hidden_state[0, -len(drafts) :]
        if self._lm_head is None:
            return oracle.lm_head(hidden)
        scored = hidden @ self._lm_head.T
        return torch.stack([scored, torch.full_like(scored, -torch.inf)], -1).flatten(1)

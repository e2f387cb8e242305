"""Small seeded pooling models, what transformers makes of them, and an engine in this process."""

import json
import random
from collections import deque

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from headrace.checkpoint.model_files import resolve_model
from headrace.config.flags import parse_flags
from headrace.ipc.payloads import Pooling, Sampling
from headrace.ipc.scheduler_messages import Submit
from headrace.launcher.compatibility import check_combinations
from headrace.scheduler.scheduler import Scheduler
from headrace.worker.pooling import start
from headrace.worker.state.capacity import choose_device
from tests.support.checkpoints import SMALL
from tests.support.engine import _over_the_wire

VOCAB = 128
YES, NO = 5, 6
ENCODER = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 160,
    "initializer_range": 0.2,
}
MODERN = {"num_hidden_layers": 3, "local_attention": 20, "global_attn_every_n_layers": 2}
MODERN |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
MODERN |= {"cls_token_id": 0, "sep_token_id": 0}


def seeded_model(folder, model_type, auto_class="AutoModel", **settings):
    """Has transformers make and save a model, with a tokenizer of the words w0, w1 and so on."""
    torch.manual_seed(0)
    sizes = ENCODER if "bert" in model_type else SMALL
    fields = sizes | (MODERN if model_type == "modernbert" else {}) | {"vocab_size": VOCAB}
    fields = {name: value for name, value in (fields | settings).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model = getattr(transformers, auto_class).from_config(config, **options).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms start at one and biases at zero, which would hide mix-ups.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    words = {{YES: "yes", NO: "no"}.get(token, f"w{token}"): token for token in range(VOCAB)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_files(folder, {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}})
    return model


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def module_files(**stages):
    """Returns sentence-transformers' files for a Transformer and then these stages' settings."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    files = {"modules.json": modules}
    for index, (kind, settings) in enumerate(stages.items(), 1):
        modules.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if settings is not None:
            files[f"{index}_{kind}/config.json"] = settings
    return files


def save_dense(folder, in_features, out_features):
    linear = torch.nn.Linear(in_features, out_features)
    tensors = {f"linear.{name}": tensor for name, tensor in linear.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return linear.requires_grad_(False)


def texts_of(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(7, VOCAB) for _ in range(length)] for length in lengths]


@torch.no_grad()
def forward(model, tokens, second_text=None):
    """Returns the final hidden states of one text, or its logits if the model has a head."""
    inputs = {"input_ids": torch.tensor([tokens])}
    if second_text is not None:
        inputs["token_type_ids"] = (torch.arange(len(tokens)) >= second_text).long()[None]
    return model(**{name: each.to(model.device) for name, each in inputs.items()})[0][0].cpu()


def assert_near(results, expected, tolerance=1e-4):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        wanted = np.asarray(wanted)
        assert result.shape == wanted.shape
        assert np.linalg.norm(result - wanted) < tolerance * max(np.linalg.norm(wanted), 1)


class PoolingEngine:
    """Joins the real scheduler to the runner that only pools. The flags are those of `launch`."""

    def __init__(self, folder, **flags):
        defaults = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 64}
        config = parse_flags(defaults | {"threads": 1} | flags | {"model": folder})
        self.model = resolve_model(config, alone=False)
        check_combinations(config, self.model)
        device = choose_device(config)
        with torch.inference_mode():
            self.runner, self.ready = start.start_pooling(config, self.model, device)
        self.scheduler = Scheduler(_over_the_wire(self.ready))
        self.steps = []
        self._planned = deque()
        self._submitted = 0

    def submit(self, tokens, priority=0, **options):
        self._submitted += 1
        submit = Submit(self._submitted, tokens, Sampling(max_tokens=0), priority=priority)
        submit.pooling = Pooling(**options)
        self.scheduler.add(b"", _over_the_wire(submit))
        return submit.id

    @torch.inference_mode()
    def advance(self, planning=True):
        """Plans ahead and runs one step. Returns False if there is nothing to do."""
        while planning and (step := self.scheduler.plan()) is not None:
            self._planned.append((self.scheduler.take_transfers(), _over_the_wire(step)))
        if not self.scheduler.in_flight:
            return False
        results = self.runner.flush()
        if self._planned:
            transfers, step = self._planned.popleft()
            for transfer in transfers:
                self.runner.move(transfer)
            self.steps.append(step)
            results = self.runner.run(step)
        for result in results:
            self.scheduler.commit(_over_the_wire(result))
        return True

    def finish(self):
        """Runs until all is done, and returns the outputs by request id."""
        while self.advance():
            pass
        outputs = self.scheduler.take_outputs().get(b"", [])
        return {output.id: _over_the_wire(output) for output in outputs}

    def pool(self, texts, **options):
        ids = [self.submit(tokens, **options) for tokens in texts]
        outputs = self.finish()
        return [vector_of(outputs[each]) for each in ids]


def vector_of(output):
    assert (output.finish_reason, output.error) == ("stop", None)
    return np.frombuffer(output.pooled, "<f4")

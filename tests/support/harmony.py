"""A small tokenizer with Harmony's special tokens, and a chat template in that format."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.checkpoints import smol_folder

HARMONY = (
    "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endif %}<|end|>"
    "{% endfor %}<|start|>assistant"
)
STOCK = "You are ChatGPT, a large language model trained by OpenAI." + HARMONY
VOCAB_SIZE = 384
# <|return|> gets the id of SmolLM2's EOS token. As in early copies of gpt-oss, <|call|> is no EOS.
_SPECIAL = "startoftext endoftext return constrain channel start end message call".split()  # noqa: SIM905
_WORDS = 'analysis\nassistant\ncommentary\nfinal\njson to=functions.note {"text": "Hello"}'


def harmony_folder(folder, template=STOCK):
    """Writes a model folder without weights, which is enough for a frontend."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[f"<|{name}|>" for name in _SPECIAL],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_WORDS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((smol_folder() / "config.json").read_text()) | {"vocab_size": VOCAB_SIZE}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|return|>"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template)
    return folder

"""A pooling model gets the tokens that transformers gives it in sentence-transformers."""

import json
import random

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from headrace.errors import StartupError
from tests.frontend.pooling.in_process import EMBEDS, MAX_LENGTH, SCORES, InProcess
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.retrieval import EMBEDDER, hub_folder

EMBED = "/v1/embeddings"
WORDS = ["The", "river", "naïve", "unbelievably", "鰻", "12.5", "[SEP]", "🦜", "\n", "MILL,"]
YES_NO = SCORES | {"mode": "lasttoken", "from_tokens": (5, 6)}
# Qwen3-Reranker's model card tokenizes these apart from the pair, and cuts only the pair.
BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
SEARCH = "Given a web search query, retrieve relevant passages that answer the query"


@pytest.fixture(scope="module")
def bert():
    return AutoTokenizer.from_pretrained(hub_folder(EMBEDDER))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A folder whose tokenizer ends each text with a special token, as Qwen3-Embedding's does."""
    folder = short_vocab_checkpoint(tmp_path_factory.mktemp("decoder"))
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = "<|endoftext|>"
    backend.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, 0)])
    backend.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def random_texts(rng, count):
    return ["a " + " ".join(rng.choices(WORDS, k=rng.randrange(40))) for _ in range(count)]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [5, 16, 33, -1, 1000])
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(embedder, reranker, bert, limit, side):
    rng = random.Random(limit)
    count = 300 if limit == -1 else min(limit, 40)  # transformers is slow to cut a pair very short.
    queries, texts = random_texts(rng, count), random_texts(rng, count)
    bert.truncation_side = side
    cut = {"truncation": "longest_first", "max_length": limit if 0 < limit < 64 else MAX_LENGTH}
    fields = {"truncate_prompt_tokens": limit, "truncation_side": side}
    assert embedder.prompts(EMBED, input=texts, **fields) == bert(texts, **cut)["input_ids"]
    expected = bert(queries, texts, **cut)
    prompts = reranker.prompts("/score", text_1=queries, text_2=texts, **fields)
    assert prompts == expected["input_ids"]
    starts = [request.pooling.second_text for request in reranker.engine.submitted]
    assert starts == [types.index(1) for types in expected["token_type_ids"]]


def test_the_padding_and_truncation_in_tokenizer_json_are_not_applied(bert):
    stored = json.loads((hub_folder(EMBEDDER) / "tokenizer.json").read_text())
    assert stored["truncation"]["max_length"] == 128 and stored["padding"]
    frontend = InProcess(hub_folder(EMBEDDER), EMBEDS, max_length=256)
    assert list(map(len, frontend.prompts(EMBED, input=["a", "a " * 254]))) == [3, 256]


def test_texts_of_every_size_keep_their_order(embedder, bert):
    texts = ["mill", "river " * 30_000, "water", "pond " * 20_000, "wheel"]
    bert.truncation_side = "right"
    expected = bert(texts, truncation=True, max_length=MAX_LENGTH)["input_ids"]
    assert embedder.prompts(EMBED, input=texts, truncate_prompt_tokens=-1) == expected


def test_each_side_of_a_pair_can_have_its_own_limit(reranker, bert):
    pair = {"query": "a b c d", "documents": ["e f g h", "i " * 99]}
    short, _ = reranker.prompts("/rerank", max_tokens_per_query=3, max_tokens_per_doc=2, **pair)
    assert short == bert("a b c", "e f")["input_ids"]
    assert len(reranker.prompts("/v2/rerank", max_tokens_per_doc=4096, **pair)[1]) == MAX_LENGTH


@pytest.mark.parametrize(
    ("fields", "prefix", "skip"),
    [
        ({}, "", 0),
        ({"prompt_name": "query"}, "query: ", 3),
        ({"prompt_name": "document", "input_type": "query"}, "", 0),
        ({"input_type": "search_query"}, "query: ", 3),
        ({"input_type": "search_document"}, "passage: ", 3),
        ({"input_type": "clustering"}, "", 0),
    ],
)
def test_a_named_prompt_goes_first_and_may_be_left_unpooled(embedder, bert, fields, prefix, skip):
    assert embedder.prompts(EMBED, input="mill", **fields) == [bert.encode(prefix + "mill")]
    assert embedder.engine.submitted[0].pooling.skip == skip


def test_only_a_search_gives_an_embedder_different_prompts_for_the_two_sides(embedder, bert):
    searched = embedder.prompts("/rerank", query="mill", documents=["pond"])
    assert searched == bert(["query: mill", "passage: pond"])["input_ids"]
    compared = embedder.prompts("/score", text_1="mill", text_2="pond")
    assert compared == bert(["mill", "pond"])["input_ids"]


def test_token_ids_are_read_as_they_are_unless_they_seem_to_be_another_tokenizers(embedder):
    own, bare = [101, 5, 6, 7, 102], [5, 6, 7]
    assert embedder.prompts(EMBED, input=own, input_type="query") == [own]
    assert embedder.prompts(EMBED, input=[own], truncate_prompt_tokens=4) == [[101, 5, 6, 102]]
    assert embedder.prompts(EMBED, input=[bare, own], add_special_tokens=True) == [own, own]
    assert embedder.prompts(EMBED, input=[bare, own], add_special_tokens=False) == [bare, own]
    too_short = {"add_special_tokens": False, "truncate_prompt_tokens": 1}
    assert "at least 3" in embedder.refusal(EMBED, input=own, **too_short)["message"]
    message = embedder.refusal(EMBED, input=[own, bare])["message"]
    assert "index 1" in message and "check_embedding_ctx_length=False" in message


def test_a_decoder_keeps_its_last_token_and_gets_its_default_prompt_in_lower_case(decoder):
    settings = {"prompts": {"a": "Find: "}, "default_prompt_name": "a", "lower_case": True}
    frontend = InProcess(decoder, EMBEDS | settings)
    tokenizer = AutoTokenizer.from_pretrained(decoder)
    whole = tokenizer.encode("find: the river")
    assert whole[-1] == 0 and frontend.prompts(EMBED, input="The RIVER") == [whole]
    assert frontend.prompts(EMBED, input="The", truncate_prompt_tokens=3) == [[*whole[:2], 0]]
    assert frontend.engine.submitted[0].pooling.skip == 0


def test_messages_go_through_the_chat_template(decoder):
    frontend, tokenizer = InProcess(decoder, EMBEDS, 256), AutoTokenizer.from_pretrained(decoder)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    whole = tokenizer.apply_chat_template(messages, return_dict=False)
    assert frontend.prompts(EMBED, messages=messages) == [whole]
    assert frontend.prompts(EMBED, messages=messages, truncate_prompt_tokens=9) == [whole[-9:]]
    assert frontend.prompts(EMBED, messages=messages, add_special_tokens=True) == [[*whole, 0]]
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}
    assert "only text" in frontend.refusal(EMBED, messages=[picture, *messages])["message"]


def test_qwen3_reranker_gets_the_prompt_of_its_model_card(decoder):
    frontend = InProcess(decoder, YES_NO, 256, model_type="qwen3")
    tokenizer = AutoTokenizer.from_pretrained(decoder)

    def expected(document, instruction=SEARCH, limit=256):
        pair = f"<Instruct>: {instruction}\n<Query>: Why {{{{ x }}}}?\n<Document>: {document}"
        texts = [BEFORE, pair, AFTER]
        before, pair, after = tokenizer(texts, add_special_tokens=False)["input_ids"]
        return [before + pair[: limit - len(before) - len(after)] + after]

    def prompts(document, **fields):
        return frontend.prompts("/rerank", query="Why {{ x }}?", documents=[document], **fields)

    assert prompts(" It is.\n") == expected(" It is.\n")
    assert prompts("It is.", instruction="Find code") == expected("It is.", "Find code")
    long = "the water " * 200
    assert prompts(long, truncate_prompt_tokens=200) == expected(long, limit=200)
    assert prompts(long, max_tokens_per_doc=3) == expected("the water the")
    error = frontend.refusal("/rerank", query="Why?", documents=["It is.", long])
    assert "documents at index 1" in error["message"]


def test_another_language_model_reranks_only_through_a_template(decoder):
    error = InProcess(decoder, YES_NO).refusal("/score", text_1="a", text_2="b")
    assert "--chat-template" in error["message"]
    template = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
    settings = YES_NO | {"prompts": {"query": "Find"}, "default_prompt_name": "query"}
    frontend = InProcess(decoder, settings, chat_template=template)
    [prompt] = frontend.prompts("/score", text_1="a", text_2="b")
    assert frontend.processor.tokenizer.loaded.decode(prompt) == "system=Find;query=a;document=b;"
    with pytest.raises(StartupError, match="must write the messages"):
        InProcess(decoder, YES_NO, chat_template="{{ messages[0].content }}")


def test_a_template_loses_only_the_end_of_its_document_wherever_it_writes_the_query(decoder):
    template = (
        "Text: {{ messages[-1].content }}\nQuery: {{ messages[-2].content }}\n{{ instruction }}"
    )
    frontend = InProcess(decoder, YES_NO, chat_template=template)
    pairs = {"text_1": ["mill", "the pond"], "text_2": ["water " * 99] * 2, "instruction": "Judge"}
    prompts = frontend.prompts("/score", truncate_prompt_tokens=-1, **pairs)
    for prompt, query in zip(prompts, pairs["text_1"], strict=True):
        text = frontend.processor.tokenizer.loaded.decode(prompt)
        assert text.startswith("Text: water") and text.endswith(f"\nQuery: {query}\nJudge")
        assert len(prompt) == MAX_LENGTH
    pairs["text_1"][1] *= 99  # Every document would be cut away, and get the same score.
    error = frontend.refusal("/score", truncate_prompt_tokens=-1, **pairs)
    assert "text_1 at index 1 leaves no room for a document" in error["message"]

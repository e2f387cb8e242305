"""Tests what is read from a pooling model's folder and flags, and what is refused."""

from functools import partial

import pytest
from msgspec.structs import replace

from headrace import StartupError
from headrace.checkpoint.model_files import preview_model, resolve_draft_model, resolve_model
from headrace.config.flags import parse_flags
from headrace.config.server_config import ServerConfig
from headrace.launcher.compatibility import check_combinations
from tests.support.pooling import module_files, write_files

SIZES = {
    "vocab_size": 3,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 66,
}
BERT = {"model_type": "bert", "architectures": ["BertModel"]}
RANKER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "good"}}
QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_key_value_heads": 1}
MEAN = {"pooling_mode_mean_tokens": True}
MODEL_SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


def read(folder, config, files=None, alone=False, **flags):
    tokenizer = {"model": {"vocab": {"a": 0, "yes": 1, "no": 2}}}
    common = {"config.json": SIZES | config, "tokenizer.json": tokenizer, "model.safetensors": 0}
    server = parse_flags(flags | {"model": write_files(folder, common | (files or {}))})
    model = resolve_model(server, alone=alone)
    check_combinations(server, model)
    return model


def test_the_files_of_sentence_transformers_are_applied(tmp_path):
    pooling = {"pooling_mode": "cls", "include_prompt": False}
    dense = {"out_features": 4, "bias": False, "activation_function": "torch.nn.modules.Identity"}
    files = module_files(Pooling=pooling, Dense=dense, Normalize=None) | {
        "2_Dense/model.safetensors": 0,
        MODEL_SETTINGS: {"prompts": {"query": "q: ", "text": None}, "default_prompt_name": "query"},
        TRANSFORMER: {"max_seq_length": 32, "do_lower_case": True},
    }
    model = read(tmp_path, BERT, files)
    pooling = model.pooling
    assert (pooling.task, pooling.mode, pooling.size) == ("embed", "cls", 4)
    assert pooling.use_activation and pooling.lower_case and not pooling.include_prompt
    assert (pooling.prompts, pooling.default_prompt_name) == ({"query": "q: ", "text": ""}, "query")
    assert (model.context_length, model.groups) == (32, [])
    assert read(tmp_path, BERT, files, max_model_len=66).context_length == 66


def test_flags_win_over_the_folder(tmp_path):
    files = module_files(Pooling=MEAN)
    assert not read(tmp_path, QWEN, files).pooling.use_activation
    flag = {"pooling_type": "LAST", "normalize": True, "dimensions": 4, "step_tag_id": None}
    pooling = read(tmp_path, QWEN, files, pooler_config=flag).pooling
    assert (pooling.mode, pooling.use_activation, pooling.dimensions) == ("lasttoken", True, 4)
    assert read(tmp_path, QWEN, files, convert="classify").pooling.from_tokens == (2, 1)
    assert read(tmp_path, QWEN, files, runner="generate").pooling is None


def test_a_language_model_pools_only_if_something_says_so(tmp_path):
    assert read(tmp_path / "chat", QWEN).pooling is None
    assert read(tmp_path / "chat", QWEN, runner="pooling").pooling.mode == "lasttoken"
    pooling = read(tmp_path / "Qwen3-Reranker-4B", QWEN).pooling
    assert (pooling.from_tokens, pooling.size, pooling.activation) == ((2, 1), 1, "sigmoid")
    assert read(tmp_path / "Qwen3-Reranker-4B", QWEN, runner="generate").pooling is None


RERANKS = module_files(LogitScore={"true_token_id": 1, "false_token_id": 2})
SHORT = module_files(Pooling=MEAN) | {TRANSFORMER: {"max_seq_length": 32}}


@pytest.mark.parametrize(
    ("name", "files", "task"),
    [("Qwen3-Reranker-4B", {}, "classify"), ("a", RERANKS, "classify"), ("a", SHORT, "embed")],
)
def test_a_language_model_that_is_alone_generates_as_well(tmp_path, name, files, task):
    served = partial(read, tmp_path / name, QWEN, files, alone=True)
    model = served(speculative="ngram")
    assert replace(model, also_pools=None) == served(runner="generate")
    assert (model.also_pools.task, model.context_length) == (task, 66)
    assert model.also_pools.max_length == (32 if files is SHORT else 66)
    assert preview_model(parse_flags({"model": tmp_path / name}), tmp_path)[0] == model
    for only in (served(runner="pooling"), served(alone=False)):
        assert (only.pooling.task, only.also_pools) == (task, None)


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        (module_files(Pooling=MEAN, LayerNorm={}), {}, "models.LayerNorm"),
        ({"modules.json": {"layers": 1}}, {}, "is not valid"),
        (module_files(Pooling=MEAN, Dense={"out_features": 4}), {}, "2_Dense/model.safetensors"),
        (SHORT | {TRANSFORMER: {"do_lower_case": True}}, {}, "do_lower_case"),
        (RERANKS, {"lora_modules": {"a": "b"}}, "LoRA"),
    ],
)
def test_what_cannot_be_pooled_still_generates(tmp_path, caplog, files, flags, cause):
    model = read(tmp_path, QWEN, files, alone=True, **flags)
    assert model == read(tmp_path, QWEN, runner="generate") and cause in caplog.text


def test_a_language_model_may_draft_whatever_its_folder_says(tmp_path):
    target = read(tmp_path / "target", QWEN)
    read(tmp_path / "draft", QWEN, RERANKS)
    draft = resolve_draft_model(ServerConfig(speculative=str(tmp_path / "draft")), target)
    assert (draft.pooling, draft.also_pools) == (None, None)
    read(tmp_path / "bert", BERT)
    with pytest.raises(StartupError, match="a pooling model cannot draft"):
        resolve_draft_model(ServerConfig(speculative=str(tmp_path / "bert")), target)


def test_roberta_has_two_positions_fewer_than_its_table(tmp_path):
    assert read(tmp_path, {"model_type": "xlm-roberta"}).context_length == 64


def test_modernbert_is_read_as_it_is_published(tmp_path):
    config = {"model_type": "modernbert", "global_rope_theta": 5.0, "local_attention": 10}
    layers = read(tmp_path, config).encoder.layers
    assert [(each.reach, each.rope_theta) for each in layers] == [(None, 5), (5, 1e4), (5, 1e4)]


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, "sigmoid"),
        ({"id2label": {"1": "b", "0": "good"}}, "softmax"),
        ({"problem_type": "regression"}, "identity"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "identity"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, "identity"),
    ],
)
def test_a_classifiers_activation(tmp_path, config, activation):
    pooling = read(tmp_path, RANKER | config).pooling
    assert (pooling.task, pooling.labels[0], pooling.activation) == ("classify", "good", activation)


def with_dense(**settings):
    return module_files(Pooling=MEAN, Dense={"out_features": 4} | settings)


@pytest.mark.parametrize(
    ("config", "files", "flags", "named"),
    [
        (BERT | {"position_embedding_type": "relative_key"}, {}, {}, "relative_key"),
        (BERT | {"hidden_act": "relu"}, {}, {}, "hidden_act 'relu'"),
        (BERT | {"is_decoder": True}, {}, {}, "is_decoder"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, {}, "ForTokenClass"),
        (BERT | {"auto_map": {"AutoModel": "own.Model"}}, {}, {}, "own.Model"),
        ({"model_type": "modernbert", "rope_scaling": {"rope_type": "yarn"}}, {}, {}, "yarn"),
        ({"model_type": "mpnet"}, module_files(Pooling=MEAN), {}, "'mpnet'.*as a pooling model"),
        (QWEN | {"architectures": ["Qwen3BidirectionalModel"]}, {}, {}, "Qwen3BidirectionalModel"),
        (QWEN | {"is_causal": False}, module_files(Pooling=MEAN), {}, "is_causal"),
        (BERT, module_files(Pooling=MEAN, LayerNorm={}), {}, "models.LayerNorm"),
        (BERT, module_files(Normalize=None, Pooling=MEAN), {}, "order of the modules"),
        (BERT, module_files(Pooling=None), {}, "1_Pooling/config.json is missing"),
        (BERT, module_files(Pooling={"pooling_mode": ["cls", "max"]}), {}, "cls with max"),
        (BERT, {"modules.json": {"type": 1}}, {}, "configuration in .* is not valid"),
        (BERT, with_dense(), {}, "2_Dense/model.safetensors"),
        (BERT, with_dense(use_residual=True), {}, "use_residual"),
        (BERT, with_dense(activation_function="torch.nn.SiLU"), {}, "SiLU"),
        (BERT, with_dense() | {TRANSFORMER: {"query_length": 8}}, {}, "query_length"),
        (BERT, with_dense() | {MODEL_SETTINGS: {"model_type": "SparseEncoder"}}, {}, "Sparse"),
        (BERT, {}, {"convert": "classify"}, "BertModel has no classifier"),
        (BERT, {}, {"runner": "generate"}, "--runner generate cannot go with BertModel"),
        (BERT, {}, {"pooler_config": {"pooling_type": "ALL"}}, "'ALL'"),
        (BERT, {}, {"pooler_config": {"step_tag_id": 3}}, "step_tag_id"),
        (BERT, {}, {"pooler_config": {"dimensions": 9}}, "dimensions is 9"),
        (BERT, {}, {"max_model_len": 67}, "--max-model-len"),
        (BERT, {}, {"tensor_parallel_size": 2}, "--tensor-parallel-size.* an encoder"),
        (QWEN, {}, {"convert": "embed", "speculative": "ngram"}, "--speculative.* pooling model"),
        (QWEN, {}, {"convert": "embed", "lora_modules": {"a": "b"}}, "--lora-modules"),
        (QWEN | {"classifier_from_token": ["0", "1"]}, {}, {"convert": "classify"}, "token '0'"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, config, files, flags, named):
    with pytest.raises(StartupError, match=named):
        read(tmp_path, config, files, **flags)

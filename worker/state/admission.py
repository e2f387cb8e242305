"""Stages the writes that put a newly admitted request into a row.

Rows are reused without being cleared. So `admit` writes every count and flag of the row, and any
data that it leaves from the previous request lies beyond a count or behind a flag.
"""

from itertools import accumulate, chain

import numpy as np

from headrace.ipc.worker_messages import Admission
from headrace.kernels.state import RowState
from headrace.worker.state.staging import Staging


def admit(admission: Admission, rows: RowState, staging: Staging) -> None:
    """Writes a request's tokens and sampling parameters into its row."""
    row, sampling = admission.row, admission.sampling
    tokens = np.array(admission.tokens, np.int32)
    staging.write_many(rows.tokens, row, tokens)
    staging.write(rows.seed, row, sampling.seed & 0xFFFFFFFF, column=0)
    staging.write(rows.seed, row, sampling.seed >> 32, column=1)
    for tensor, value in (
        (rows.kv_length, admission.kv_length),
        (rows.lora_index, admission.lora_index),
        (rows.temperature, sampling.temperature),
        (rows.top_k, sampling.top_k),
        (rows.top_p, sampling.top_p),
        (rows.min_p, sampling.min_p),
        (rows.frequency_penalty, sampling.frequency_penalty),
        (rows.presence_penalty, sampling.presence_penalty),
        (rows.repetition_penalty, sampling.repetition_penalty),
        (rows.restricted, sampling.allowed_token_ids is not None),
        (rows.bias_count, len(sampling.logit_bias or ())),
        (rows.logprobs, -1 if sampling.logprobs is None else sampling.logprobs),
        (rows.prompt_logprobs, sampling.prompt_logprobs or 0),
    ):
        staging.write(tensor, row, value)

    if sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1:
        staging.write_many(rows.counts, row, _count_tokens(tokens, admission.prompt_length))
    if sampling.allowed_token_ids is not None:
        bits = np.zeros(rows.allowed.shape[1] * 32, bool)
        bits[sampling.allowed_token_ids] = True
        staging.write_many(rows.allowed, row, np.packbits(bits, bitorder="little").view(np.int32))
    if sampling.logit_bias:
        staging.write_many(rows.bias_tokens, row, list(sampling.logit_bias))
        staging.write_many(rows.bias_values, row, list(sampling.logit_bias.values()))
    _write_bans(admission, rows, staging)


def _count_tokens(tokens: np.ndarray, prompt_length: int) -> np.ndarray:
    """Returns a row of `RowState.counts`, from which the penalties are computed.

    The position where a token first occurs holds twice its uses in the output, plus one if it is
    in the prompt. Other positions hold zero, as do prompt embeddings, whose id is -1.
    """
    _, first_positions, inverse = np.unique(tokens, return_index=True, return_inverse=True)
    counts = 2 * np.bincount(first_positions[inverse[prompt_length:]], minlength=len(tokens))
    counts[first_positions[first_positions < prompt_length]] += 1
    return np.where(tokens >= 0, counts, 0)


def _write_bans(admission: Admission, rows: RowState, staging: Staging) -> None:
    """Writes the banned sequences: the stop tokens until `min_tokens`, and then the bad words."""
    row, sampling = admission.row, admission.sampling
    # With a grammar, the grammar's mask enforces min_tokens instead, so that a grammar which
    # allows nothing but a stop token can still end the request.
    stops = sampling.stop_token_ids if sampling.min_tokens and not sampling.grammar else ()
    bans = [[token] for token in stops] + (sampling.bad_words or [])
    staging.write(rows.ban_count, row, len(bans))
    if bans:
        staging.write(rows.stop_count, row, len(stops))
        staging.write(rows.min_length, row, admission.prompt_length + sampling.min_tokens)
        staging.write_many(rows.ban_bounds, row, [0, *accumulate(map(len, bans))])
        staging.write_many(rows.ban_tokens, row, list(chain(*bans)))

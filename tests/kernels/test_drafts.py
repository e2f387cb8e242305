"""Tests every backend's ops for speculative decoding.

A sample at depth d must give the token that its row would sample with d drafts already as output.
"""

import random

import pytest
import torch

from headrace.config.limits import MAX_DRAFTS
from headrace.ipc.payloads import Sampling
from headrace.kernels.state import LONGEST_MATCH, REJECTED, Batch, SlotOrder
from tests.support.twins import BACK_ENDS, admitted, cuda, integers, randn, reference

VOCAB = 70
pytestmark = pytest.mark.parametrize("ops", BACK_ENDS)


def with_drafts(requests, drafts):
    """Returns the rows' state with the drafts stored, and each sample's row and depth."""
    rows, _ = admitted(requests, VOCAB)
    for row, ((prompt, output, _), tokens) in enumerate(zip(requests, drafts, strict=True), 1):
        rows.counts[row, len(prompt + output) :] = 5  # As the row's last request left it.
        rows.tokens[row, len(prompt + output) :][: len(tokens)] = integers(tokens)
    samples = [(row, depth) for row, each in enumerate(drafts, 1) for depth in range(len(each) + 1)]
    return rows, *map(integers, zip(*samples, strict=True))


def random_requests(rng):
    """Returns four requests, and the drafts of each."""
    options = {"frequency_penalty": 0.7, "presence_penalty": -1, "repetition_penalty": 1.5}
    options |= {"bad_words": [[1, 2], [3, 3, 4]], "stop_token_ids": (9,), "min_tokens": 4}
    return [
        (
            rng.choices(range(4), k=length),
            rng.choices(range(5), k=2),
            Sampling(max_tokens=99, temperature=1, seed=length, **options if length != 5 else {}),
        )
        for length in (1, 5, 1100, 3)
    ], [rng.choices(range(8), k=count) for count in (MAX_DRAFTS, 2, 6, 0)]


def test_bans_penalties_and_noise_see_the_drafts(ops):
    torch.manual_seed(0)
    requests, drafts = random_requests(random.Random(0))
    rows, sample_rows, depths = with_drafts(requests, drafts)
    longer = [
        (prompt, output + tokens[:depth], sampling)
        for (prompt, output, sampling), tokens in zip(requests, drafts, strict=True)
        for depth in range(len(tokens) + 1)
    ]
    start, outcomes = randn(len(depths), VOCAB), []
    for *state, sample_depths in ((rows, sample_rows, depths), (*admitted(longer, VOCAB), None)):
        logits, tokens = start.clone(), torch.empty_like(depths)
        ops.bias_and_ban(logits, *state, sample_depths)
        ops.penalize(logits, *state, sample_depths)
        ops.sample(logits, logits.min(1).values, *state, tokens, sample_depths)
        outcomes.append((logits, tokens))
    assert all(map(torch.equal, *outcomes))


@pytest.mark.parametrize("right", [(MAX_DRAFTS, 0, 3, 0), (1, 2, 0, 0)])
def test_samples_are_accepted_up_to_the_first_wrong_draft(ops, right):
    requests, drafts = random_requests(random.Random(1))
    rows, sample_rows, depths = with_drafts(requests, drafts)
    sampled = [
        [*each[:n], 60, *each[n + 1 :], 61][: len(each) + 1]
        for each, n in zip(drafts, right, strict=True)
    ]
    tokens = integers([token for each in sampled for token in each])
    ops.append_tokens(tokens, rows, sample_rows, depths)

    kept = [each[: n + 1] for each, n in zip(sampled, right, strict=True)]
    assert tokens[tokens != REJECTED].tolist() == [token for each in kept for token in each]
    grown = [(p, output + more, s) for (p, output, s), more in zip(requests, kept, strict=True)]
    expected, _ = admitted(grown, VOCAB)
    for row in range(1, 5):
        length = int(expected.kv_length[row])
        assert rows.kv_length[row] == length - 1
        assert torch.equal(rows.tokens[row, :length], expected.tokens[row, :length])
        assert row == 2 or torch.equal(rows.counts[row, :length], expected.counts[row, :length])


def test_slots_at_a_depth_advance_nothing(ops):
    plain = Sampling(max_tokens=9)
    rows, _ = admitted([([10, 11, 12, 13], [], plain), ([20, 21, 22], [], plain)], VOCAB)
    rows.kv_length[1:3] = integers([1, 0])
    order = SlotOrder(*map(integers, ([1, 1, 1, 2, 0], [1, 1, 1, 2, 0], [3], [-1, 0, 1, 0, 0])))
    batch = ops.prepare_inputs(rows, order, 6, True)
    assert batch.token_ids.tolist() == [10, 11, 12, 20, 21, 0]
    assert batch.positions.tolist() == [0, 1, 2, 0, 1, 0]
    assert rows.kv_length[:3].tolist() == [0, 2, 2]
    ops.store_drafts(integers([7, -1]), rows, integers([1, 2]), integers([1, 0]))
    assert rows.tokens[1:3, :4].tolist() == [[10, 11, 12, 7], [20, 21, 0, 0]]


def test_ngrams_continue_the_latest_of_the_longest_matches(ops):
    rng = random.Random(0)
    histories = [[1, 2, 3, 4, 2, 5, 1, 2], [1, 2], [-1, -1, 7, -1, 7], [3] * 50]
    histories += [rng.choices(range(n), k=k) for n, k in ((2, 4500), (60, 2100), (3, 40))]
    outcomes = []
    for each in (ops, reference):
        rows, sample_rows = admitted(
            [(tokens, [], Sampling(max_tokens=1)) for tokens in histories], VOCAB
        )
        rows.kv_length[sample_rows] -= 1
        out = torch.zeros_like(sample_rows)
        each.match_ngrams(rows, sample_rows, torch.zeros_like(out), out)
        outcomes.append((out, rows.tokens))
    assert all(map(torch.equal, *outcomes))
    assert out[:4].tolist() == [2, 0, 2, LONGEST_MATCH]
    assert rows.tokens[1, 8:16].tolist() == [3, 4, 2, 5, 1, 2, 3, 4]


def test_sums_are_copied_between_columns_of_wider_tensors(ops):
    x, y = randn(3, 2200), randn(3, 1100)
    out = torch.zeros_like(x)
    ops.copy_sum(x[:, 1100:], y, out[:, :1100])
    assert torch.equal(out, torch.cat([x[:, 1100:] + y, torch.zeros_like(y)], 1))
    ops.copy_sum(y, None, out[:, 1100:])
    assert torch.equal(out[:, 1100:], y)
    if ops is cuda:  # Only its matmuls give partial sums.
        ops.copy_sum(torch.stack([y, 2 * y]), None, out[:, :1100])
        assert torch.equal(out[:, :1100], 3 * y)


def test_each_row_keeps_the_state_of_its_last_accepted_token(ops):
    def batch(rows, positions):
        return Batch(None, False, None, None, integers(positions), integers(rows))

    x, out = randn(7, 1030), randn(5, 1030)
    expected = out.clone()
    expected[[2, 1]] = x[[1, 5]]
    verified = batch([2, 2, 2, 1, 1, 1, 0], [8, 9, 10, 0, 1, 2, 0])
    ops.store_states(x, verified, integers([0, 3, 10, 9, 1]), out)
    assert torch.equal(out, expected)
    expected[[4, 1]] = x[:2]
    ops.store_states(x[:2], batch([4, 1], [7, 7]), None, out)
    assert torch.equal(out, expected)


def test_logits_are_spread_over_the_targets_vocabulary(ops):
    logits, tokens = randn(2, 300), torch.randperm(1500)[:300].tolist()
    columns, expected = integers([-1] * 1500), randn(2, 1500).fill_(-torch.inf)
    columns[tokens], expected[:, tokens] = integers(range(300)), logits
    assert torch.equal(ops.spread_logits(logits, columns), expected)

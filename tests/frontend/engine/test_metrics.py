"""Tests /metrics and /version against a scripted scheduler.

The frontend is shared between tests, so counters are read as differences.
"""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.frontend.engine.request_stats import Histogram
from headrace.ipc.client_messages import Cancel, Generate
from headrace.ipc.scheduler_messages import Abort, Output, Submit
from headrace.params import SamplingParams
from headrace.version import VERSION
from tests.frontend.scripted import STATS

CAT, DOG, EOS = 2644, 2767, 2


@pytest.fixture
def scrape(frontend):
    """A function that returns all samples of one scrape."""

    def read():
        reply = frontend.get_with_stats("/metrics")
        assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
        families = text_string_to_metric_families(reply.text)
        return [sample for family in families for sample in family.samples]

    return read


@pytest.fixture
def changes(scrape):
    """A function that returns what changed since the test began, without buckets and times."""

    def read():
        return {
            sample.labels.get("finished_reason") or sample.name.removeprefix("vllm:"): sample.value
            for sample in scrape()
            if not sample.name.endswith(("_bucket", "_seconds_sum"))
        }

    before = read()
    return lambda: {name: n - before[name] for name, n in read().items() if n != before[name]}


def test_the_schedulers_numbers_have_vllms_names(scrape):
    samples = scrape()
    assert {sample.labels["model_name"] for sample in samples} == {"scripted"}
    expected = {
        "vllm:num_requests_running": STATS["running"],
        "vllm:num_requests_waiting": STATS["waiting"],
        "vllm:kv_cache_usage_perc": STATS["kv_blocks_used"] / STATS["kv_blocks_total"],
        "vllm:gpu_cache_usage_perc": STATS["kv_blocks_used"] / STATS["kv_blocks_total"],
        "vllm:prompt_tokens_total": STATS["prompt_tokens"],
        "vllm:prefix_cache_queries_total": STATS["prompt_tokens"],
        "vllm:prefix_cache_hits_total": STATS["cached_tokens"],
        "headrace:host_cache_hits_total": STATS["host_cached_tokens"],
        "headrace:device_cache_hits_total": STATS["cached_tokens"] - STATS["host_cached_tokens"],
        "headrace:host_cache_used_bytes": STATS["host_bytes_used"],
        "headrace:host_cache_limit_bytes": STATS["host_bytes_total"],
        "vllm:num_preemptions_total": STATS["preemptions"],
    }
    assert {sample.name: sample.value for sample in samples}.items() >= expected.items()
    [config] = [sample.labels for sample in samples if sample.name == "vllm:cache_config_info"]
    assert (config["block_size"], config["num_gpu_blocks"]) == ("16", "256")
    assert config["kv_cache_size_tokens"] == "4096"


def test_each_token_and_each_choice_is_counted_once(frontend, background, changes):
    body = {"prompt": [CAT] * 5, "n": 2}
    reply = background(frontend.http.post, "/v1/completions", json=body)
    one, two = (frontend.expect(Submit).id for _ in range(2))
    frontend.emit(Output(one, 0, []), Output(two, 0, []))
    frontend.emit(Output(one, 0, [CAT]), Output(two, 0, [CAT]))
    frontend.emit(Output(one, 1, [CAT]))
    frontend.emit(Output(one, 2, [EOS], "stop"), Output(two, 1, [DOG], "length"))
    assert reply.result().json()["usage"]["completion_tokens"] == 5
    assert changes() == {
        "stop": 1,
        "length": 1,
        "generation_tokens_total": 5,
        "inter_token_latency_seconds_count": 3,
        "request_queue_time_seconds_count": 2,
        "request_prefill_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_prompt_tokens_count": 2,
        "request_prompt_tokens_sum": 10,
        "request_generation_tokens_count": 2,
        "request_generation_tokens_sum": 5,
    }


def test_the_parts_of_a_request_add_up_to_its_latency(frontend, background, scrape):
    def sums():
        return {each.name: each.value for each in scrape() if each.name.endswith("_seconds_sum")}

    before = sums()
    reply = background(frontend.http.post, "/v1/completions", json={"prompt": [CAT], "n": 3})
    ids = [frontend.expect(Submit).id for _ in range(3)]
    frontend.emit(*(Output(id, 0, []) for id in ids))
    frontend.emit(*(Output(id, 0, [CAT]) for id in ids))
    frontend.emit(*(Output(id, 1, [CAT]) for id in ids[:2]))
    frontend.emit(*(Output(id, 1 + (id != ids[2]), [CAT], "length") for id in ids))
    assert reply.result().status_code == 200
    spent = {name[5:-12]: value - before[name] for name, value in sums().items()}
    first = spent["request_queue_time"] + spent["request_prefill_time"]
    assert spent["time_to_first_token"] == pytest.approx(first)
    assert spent["inter_token_latency"] == pytest.approx(spent["request_decode_time"])
    assert spent["e2e_request_latency"] == pytest.approx(first + spent["request_decode_time"])
    assert min(spent.values()) > 0


def test_a_stop_string_is_a_stop_and_what_follows_it_is_not_counted(frontend, background, changes):
    body = {"prompt": [CAT], "stop": "dog"}
    reply = background(frontend.http.post, "/v1/completions", json=body)
    id = frontend.expect(Submit).id
    for offset, token in enumerate([CAT, DOG, CAT]):
        frontend.emit(Output(id, offset, [token]))
    assert frontend.receive() == Abort([id])
    assert reply.result().json()["usage"]["completion_tokens"] == 2
    counted = changes()
    assert (counted["stop"], counted["generation_tokens_total"]) == (1, 2)
    assert counted["e2e_request_latency_seconds_count"] == 1 and "abort" not in counted


def test_cancels_and_failures_stay_out_of_the_latency_of_requests(frontend, changes):
    with frontend.dial() as raw:
        raw.send(Generate(1, [[CAT]], [SamplingParams()], True))
        id = frontend.expect(Submit).id
        frontend.emit(Output(id, 0, [CAT]))
        raw.receive()
        raw.send(Cancel(1))
        assert frontend.receive() == Abort([id])
        raw.send(Generate(2, [[CAT]], [SamplingParams(n=2)], True))
        failing, sibling = (frontend.expect(Submit).id for _ in range(2))
        frontend.emit(Output(failing, 0, [], "error", error="NaN logits"))
        assert frontend.receive() == Abort([sibling])
    assert changes() == {
        "abort": 2,
        "error": 1,
        "generation_tokens_total": 1,
        "time_to_first_token_seconds_count": 1,
    }


def test_a_value_on_a_bound_falls_in_that_bucket():
    histogram = Histogram([1, 2])
    for value, count in [(0, 1), (1, 2), (1.5, 4), (2.5, 8)]:
        histogram.observe(value, count)
    assert (histogram.counts, histogram.sum) == ([3, 4, 8], 28)


def test_the_version_is_served(frontend):
    assert frontend.http.get("/version").json() == {"version": VERSION}

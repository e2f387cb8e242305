"""Renders GET /metrics in Prometheus's text format, under vLLM's names wherever vLLM has one.

Nothing is counted here. Each scrape reads the schedulers' `Stats` and the frontend's
`RequestStats` and `Refusals`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from headrace.config.limits import BLOCK_SIZE
from headrace.frontend.engine.pausing import Pausing
from headrace.frontend.engine.replica import Replica
from headrace.frontend.engine.request_stats import Histogram, RequestStats
from headrace.ipc.scheduler_messages import EngineInfo, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class Scrape(Collector):
    """The numbers for one scrape, as a collector that prometheus-client can render."""

    models: list["ModelNumbers"]
    refusals: dict[str, int]
    """The number of refused requests, by reason. Many are refused before they have a model."""

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for family in chain(*(model.families() for model in self.models)):
            # The format allows each metric once, so models and replicas share its family.
            if family.name in families:
                families[family.name].samples += family.samples
            else:
                families[family.name] = family
        yield from families.values()
        labels = self.models[0].frontend_labels
        if len(self.models) > 1:
            labels["model_name"] = ""
        refused = CounterMetricFamily("headrace:requests_refused", "Requests refused, by reason.")
        for reason, count in self.refusals.items():
            refused.add_sample(f"{refused.name}_total", labels | {"reason": reason}, count)
        yield refused


@dataclass
class ModelNumbers:
    """One model's part of a scrape."""

    model_name: str
    stats: list[Stats | None]
    """By replica. A replica that did not answer has None, and is left out."""
    replicas: list[Replica]
    request_stats: RequestStats
    pausing: Pausing
    frontend: int | None
    """This frontend's number, or None if it is the only one."""

    def families(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("headrace:replicas_up", "The model's replicas that answer.")
        up.add_sample(up.name, self.frontend_labels, sum(map(bool, self.stats)))
        yield up
        for replica, stats in zip(self.replicas, self.stats, strict=True):
            if stats and replica.info:
                labels = {"engine": str(replica.number), "model_name": self.model_name}
                yield from self._scheduler_gauges(stats, replica.info, labels)
                yield from self._pause_gauges(labels)
                yield from self._scheduler_counters(stats, labels)
        yield from self._request_counters()
        yield from self._request_histograms()

    @property
    def frontend_labels(self) -> dict[str, str]:
        """The labels of the frontend's own metrics, which sum all replicas under engine "0"."""
        frontend = {} if self.frontend is None else {"frontend": str(self.frontend)}
        return {"engine": "0", "model_name": self.model_name} | frontend

    def _scheduler_gauges(
        self, stats: Stats, info: EngineInfo, labels: dict[str, str]
    ) -> Iterator[Metric]:
        usage = stats.kv_blocks_used / max(stats.kv_blocks_total, 1)
        for name, help_text, value in (
            ("vllm:num_requests_running", "Requests in the batch.", stats.running),
            ("vllm:num_requests_waiting", "Requests in the queue.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "The share of the cache in use, from 0 to 1.", usage),
            ("vllm:gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", usage),
            ("headrace:host_cache_used_bytes", "KV cache in host memory.", stats.host_bytes_used),
            ("headrace:host_cache_limit_bytes", "The most that it may be.", stats.host_bytes_total),
        ):
            gauge = GaugeMetricFamily(name, help_text)
            gauge.add_sample(name, labels, value)
            yield gauge
        config = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's size, as labels.")
        sizes = {
            "block_size": str(BLOCK_SIZE),
            "num_gpu_blocks": str(info.kv_cache_tokens // BLOCK_SIZE),
            "kv_cache_size_tokens": str(info.kv_cache_tokens),
            "enable_prefix_caching": "True",
        }
        config.add_sample(config.name, labels | sizes, 1)
        yield config

    def _pause_gauges(self, labels: dict[str, str]) -> Iterator[Metric]:
        state, weights = self.pausing.state, self.pausing.residency.weights
        paused = GaugeMetricFamily("headrace:paused", "1 during a pause or a sleep.")
        paused.add_sample(paused.name, labels, state != "running")
        yield paused
        sleep = GaugeMetricFamily("vllm:engine_sleep_state", "1 for the state that it is in.")
        for name, value in (
            ("awake", state != "sleeping"),
            ("weights_offloaded", weights == "host"),
            ("discard_all", weights == "discarded"),
        ):
            sleep.add_sample(sleep.name, labels | {"sleep_state": name}, value)
        yield sleep

    def _scheduler_counters(self, stats: Stats, labels: dict[str, str]) -> Iterator[Metric]:
        on_device = stats.cached_tokens - stats.host_cached_tokens
        for name, help_text, value in (
            ("vllm:prompt_tokens", "Prompt tokens admitted, cached or not.", stats.prompt_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up.", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", stats.cached_tokens),
            ("headrace:device_cache_hits", "Those found on the device.", on_device),
            ("headrace:host_cache_hits", "Those loaded from the host.", stats.host_cached_tokens),
            ("vllm:num_preemptions", "Requests sent back to the queue.", stats.preemptions),
            ("vllm:spec_decode_num_drafts", "Times that a request had drafts.", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Tokens drafted.", stats.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens),
            ("headrace:worker_restarts", "Workers replaced.", stats.worker_restarts),
            ("headrace:scheduler_restarts", "Schedulers replaced.", stats.scheduler_restarts),
            ("headrace:steps", "Forward passes.", stats.steps),
            ("headrace:nan_requests", "Requests that failed on NaN logits.", stats.nan_requests),
        ):
            counter = CounterMetricFamily(name, help_text)
            counter.add_sample(f"{name}_total", labels, value)
            yield counter

    def _request_counters(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily("vllm:generation_tokens", "Tokens generated for requests.")
        tokens.add_sample(
            f"{tokens.name}_total", self.frontend_labels, self.request_stats.generated_tokens
        )
        yield tokens
        ended = CounterMetricFamily("vllm:request_success", "Requests that have ended, by reason.")
        for ending, count in self.request_stats.endings.items():
            labels = self.frontend_labels | {"finished_reason": ending}
            ended.add_sample(f"{ended.name}_total", labels, count)
        yield ended

    def _request_histograms(self) -> Iterator[Metric]:
        stats = self.request_stats
        for name, help_text, histogram in (
            ("request_queue_time_seconds", "Submission to admission.", stats.queue_seconds),
            ("request_prefill_time_seconds", "Admission to first token.", stats.prefill_seconds),
            (
                "time_to_first_token_seconds",
                "Submission to first token.",
                stats.first_token_seconds,
            ),
            ("inter_token_latency_seconds", "Each token to the next.", stats.inter_token_seconds),
            ("request_decode_time_seconds", "First token to last.", stats.decode_seconds),
            (
                "request_time_per_output_token_seconds",
                "A request's mean time between tokens.",
                stats.per_output_token_seconds,
            ),
            ("e2e_request_latency_seconds", "Submission to last token.", stats.e2e_seconds),
            ("request_prompt_tokens", "The lengths of prompts.", stats.prompt_lengths),
            ("request_generation_tokens", "The lengths of replies.", stats.output_lengths),
        ):
            yield self._histogram(f"vllm:{name}", help_text, histogram)

    def _histogram(self, name: str, help_text: str, histogram: Histogram) -> Metric:
        labels = self.frontend_labels
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family = HistogramMetricFamily(name, help_text, labels=list(labels))
        family.add_metric(list(labels.values()), buckets, histogram.sum)
        return family

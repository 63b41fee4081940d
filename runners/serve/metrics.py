"""Prometheus metrics under vLLM's names, so that its dashboards and alerts keep working."""

import math
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from vlm.core.events import Accepted, EngineStats, Event, Finished, Prefilled, Token
from vlm.frontend.client import EngineClient

Statuses = Counter[tuple[str, str, int]]  # by route, method and status
_LABELS = ("model_name", "engine")
_PROCESS = ProcessCollector(registry=None)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_COUNTS = tuple(digit * 10**power for power in range(5) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens of an answer.",
    "time_per_output_token_seconds": "The older name of inter_token_latency_seconds.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_inference_time_seconds": "From the first step to the end.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the end.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens generated for a request.",
    "request_params_n": "Answers asked for.",
    "request_params_max_tokens": "max_tokens, where a request sets it.",
}


class _Histogram:
    """Counts values in buckets. Every token passes here, and prometheus_client's own takes ten times as long."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        bounds = map(floatToGoString, (*self._bounds, math.inf))
        family.add_metric(labels, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum)


class Metrics:
    """Collects one model's figures."""

    def __init__(self, client: EngineClient, model_name: str) -> None:
        self._client, self._labels = client, (model_name, "0")
        self._histograms = {name: _Histogram(_SECONDS if "seconds" in name else _COUNTS) for name in _HISTOGRAMS}
        self.gaps = self._histograms["time_per_output_token_seconds"] = self._histograms["inter_token_latency_seconds"]
        self.endings, self._earlier = Counter[str](), EngineStats()

    def follow(self, client: EngineClient) -> None:
        """Goes on counting with another engine."""
        self._earlier, self._client = self._earlier + self._client.stats().counters(), client

    def collect(self) -> Iterator[Metric]:
        stats = self._earlier + self._client.stats()
        usage = stats.kv_blocks_used / max(1, stats.kv_blocks)
        gauges = {"num_requests_running": stats.running, "num_requests_waiting": stats.waiting}
        counters = {
            "prompt_tokens": stats.prompt_tokens,
            "prompt_tokens_cached": stats.cached_tokens,
            "generation_tokens": stats.generated_tokens,
            "engine_restarts": stats.restarts,
            "num_preemptions": stats.preemptions,
            "prefix_cache_queries": stats.prompt_tokens,
            "prefix_cache_hits": stats.cached_tokens,
            "mm_cache_queries": stats.encoder_cache_hits + stats.encoded_units,
            "mm_cache_hits": stats.encoder_cache_hits,
            "spec_decode_num_draft_tokens": stats.guessed_tokens,
            "spec_decode_num_accepted_tokens": stats.confirmed_tokens,
            "estimated_flops_per_gpu": stats.operations,
            "estimated_read_bytes_per_gpu": stats.bytes_read,
        }
        for name, value in (gauges | {"kv_cache_usage_perc": usage, "gpu_cache_usage_perc": usage} | counters).items():
            kind = CounterMetricFamily if name in counters else GaugeMetricFamily
            family = kind(f"vllm:{name}", name.replace("_", " "), labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        for name, text in _HISTOGRAMS.items():
            self._histograms[name].add_to(
                histogram := HistogramMetricFamily(f"vllm:{name}", text, labels=_LABELS), self._labels
            )
            yield histogram
        endings = CounterMetricFamily("vllm:request_success", "Answers ended.", labels=(*_LABELS, "finished_reason"))
        for reason, count in list(self.endings.items()):
            endings.add_metric((*self._labels, reason), count)
        yield endings

    def observe(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self._histograms[name].observe(value)


class _Joined(Collector):
    def __init__(self, each: Sequence[Metrics], statuses: Statuses) -> None:
        self._each, self._statuses = each, statuses

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for one in self._each for family in one.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        yield from families.values()
        requests = CounterMetricFamily(
            "http_requests", "Requests, probes aside.", labels=("handler", "method", "status", "code")
        )
        for (route, method, status), count in self._statuses.items():
            requests.add_metric((route, method, f"{status // 100}xx", str(status)), count)
        yield requests
        yield from _PROCESS.collect()


def render(each: Sequence[Metrics], statuses: Statuses) -> bytes:
    """Returns the page of /metrics, with every model's samples under each name."""
    return generate_latest(_Joined(each, statuses))


class Tracker:
    """Times one request's events."""

    def __init__(self, metrics: Metrics, max_tokens: int | None) -> None:
        self._metrics, self._max_tokens = metrics, max_tokens
        self._arrived = self._scheduled = self._prefilled = time.monotonic()
        self._last_token: dict[int, float] = {}
        self._tokens = 0

    def add_token(self, token: Token) -> None:
        now, last = time.monotonic(), self._last_token.get(token.index)
        if last:
            self._metrics.gaps.observe(now - last)
        self._last_token[token.index] = now
        self._tokens += 1
        if token.finish_reason:
            self._metrics.endings[token.finish_reason] += 1

    def add(self, event: Event) -> None:
        now, observe = time.monotonic(), self._metrics.observe
        match event:
            case Accepted():
                observe(
                    request_prompt_tokens=len(event.prompt_token_ids),
                    request_params_n=event.n,
                    request_params_max_tokens=self._max_tokens,
                )
            case Prefilled():
                self._scheduled, self._prefilled = now - event.seconds, now
                observe(
                    time_to_first_token_seconds=now - self._arrived,
                    request_queue_time_seconds=self._scheduled - self._arrived,
                    request_prefill_time_seconds=event.seconds,
                )
            case Finished() if event.error or event.aborted:
                self._metrics.endings["abort" if event.aborted else "error"] += 1
            case Finished():
                if not self._tokens:
                    self._metrics.endings["stop"] += 1  # pooling
                gaps = self._tokens / max(1, len(self._last_token)) - 1
                observe(
                    e2e_request_latency_seconds=now - self._arrived,
                    request_inference_time_seconds=now - self._scheduled,
                    request_decode_time_seconds=now - self._prefilled,
                    request_generation_tokens=self._tokens,
                    request_time_per_output_token_seconds=(now - self._prefilled) / gaps if gaps > 0 else None,
                )

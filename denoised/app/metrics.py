"""The deployment's statistics in Prometheus's format."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from denoised.jobs.job import STATUS_OF_RQ

_BY_VERSION = {
    "queued": ("queue_depth", "Jobs waiting"),
    "running": ("running_jobs", "Jobs that workers hold"),
    "workers": ("live_workers", "Workers serving"),
}
_GAUGES = {"stored_bytes": "Bytes stored or reserved", "queued_evaluations": "Evaluations in unfinished jobs"}
_COUNTERS = {
    "evaluations": "Network evaluations",
    "slots": "Batch slots offered; batch fill is evaluations over slots",
    "recoveries": "Jobs taken from dead workers",
}
_HISTOGRAMS = {"wait": "Time from submission to start", "run": "Time from start to end"}
_BUCKET_POWERS = range(-6, 13)  # Redis counts each duration under the next power of two.


def render(statistics: dict[str, Any], earlier_versions: set[str]) -> bytes:
    """A model's earlier fingerprints show only while they have jobs, or its workers would count twice."""
    versions = {
        version: state
        for version, state in dict(statistics["versions"]).items()
        if version not in earlier_versions or state["queued"] or state["running"]
    }
    return generate_latest(_Snapshot(statistics | {"versions": versions}))


class _Snapshot(Collector):
    def __init__(self, statistics: dict[str, Any]) -> None:
        self._statistics = statistics
        self._counters = defaultdict(float, {name: float(n) for name, n in dict(statistics["counters"]).items()})

    def collect(self) -> Iterator[Metric]:
        for field, (name, meaning) in _BY_VERSION.items():
            gauge = GaugeMetricFamily(f"denoised_{name}", meaning, labels=["model", "fingerprint"])
            for version, state in self._statistics["versions"].items():
                gauge.add_metric(version.rsplit("@", 1), state[field])
            yield gauge
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"denoised_{name}", meaning, float(self._statistics[name]))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"denoised_{name}", meaning, self._counters[name])
        ended = CounterMetricFamily("denoised_jobs", "Jobs ended", labels=["status"])
        for rq_status in ("finished", "failed", "canceled"):
            ended.add_metric([STATUS_OF_RQ[rq_status]], self._counters[f"jobs:{rq_status}"])
        yield ended
        for name, meaning in _HISTOGRAMS.items():
            yield self._histogram(name, meaning)

    def _histogram(self, name: str, meaning: str) -> Metric:
        counts = {power: self._counters[f"{name}:{power}"] for power in range(_BUCKET_POWERS[0], 32)}
        buckets = [(str(2.0**top), sum(n for p, n in counts.items() if p <= top)) for top in _BUCKET_POWERS]
        buckets.append(("+Inf", sum(counts.values())))
        return HistogramMetricFamily(f"denoised_{name}_seconds", meaning, buckets, self._counters[f"{name}:sum"])

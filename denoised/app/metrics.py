"""The deployment's statistics in Prometheus's format."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from denoised.app.accounts import Account
from denoised.jobs.job import STATUS_OF_RQ

_BY_VERSION = {
    "queued": ("queue_depth", "Jobs waiting"),
    "running": ("running_jobs", "Jobs that workers hold"),
    "workers": ("live_workers", "Workers serving"),
}
_TOTALS = {
    "bytes": ("stored_bytes", "Bytes stored or reserved"),
    "memory": ("redis_bytes", "Bytes that jobs take in Redis, where it is not their result store"),
    "work": ("queued_evaluations", "Evaluations in unfinished jobs"),
}
_ACCOUNT_COUNTERS = {"images": "Images drawn", "evaluations": "Network evaluations"}
_ENDINGS = ("finished", "failed", "canceled")
_ATTEMPTS = {"delivered": "delivered", "pending": "retried", "failed": "failed"}
_COUNTERS = {
    "evaluations": "Network evaluations",
    "slots": "Batch slots offered; batch fill is evaluations over slots",
    "recoveries": "Jobs taken from dead workers",
}
_HISTOGRAMS = {"wait": "Time from submission to start", "run": "Time from start to end"}
_BUCKET_POWERS = range(-6, 13)  # Redis counts each duration under the next power of two.


def render(statistics: dict[str, Any], earlier_versions: set[str], accounts: list[Account]) -> bytes:
    """A model's earlier fingerprints show only while they have jobs, or its workers would count twice."""
    versions = {
        version: state
        for version, state in dict(statistics["versions"]).items()
        if version not in earlier_versions or state["queued"] or state["running"]
    }
    return generate_latest(_Snapshot(statistics | {"versions": versions}, accounts))


class _Snapshot(Collector):
    def __init__(self, statistics: dict[str, Any], accounts: list[Account]) -> None:
        self._statistics, self._accounts = statistics, accounts
        self._counters = defaultdict[str, float](float, statistics["counters"])
        self._totals = defaultdict[str, float](float, statistics["totals"])

    def collect(self) -> Iterator[Metric]:
        for field, (name, meaning) in _BY_VERSION.items():
            gauge = GaugeMetricFamily(f"denoised_{name}", meaning, labels=["model", "fingerprint"])
            for version, state in self._statistics["versions"].items():
                gauge.add_metric(version.rsplit("@", 1), state[field])
            yield gauge
        for field, (name, meaning) in _TOTALS.items():
            yield GaugeMetricFamily(f"denoised_{name}", meaning, self._totals[field])
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"denoised_{name}", meaning, self._counters[name])
        ended = CounterMetricFamily("denoised_jobs", "Jobs ended", labels=["status"])
        for rq_status in _ENDINGS:
            ended.add_metric([STATUS_OF_RQ[rq_status]], self._counters[f"jobs:{rq_status}"])
        yield ended
        for name, meaning in _HISTOGRAMS.items():
            yield self._histogram(name, meaning)
        attempts = CounterMetricFamily("denoised_webhook_attempts", "Attempts to deliver", labels=["outcome"])
        for status, outcome in _ATTEMPTS.items():
            attempts.add_metric([outcome], self._counters[f"webhooks:{status}"])
        yield attempts
        yield from self._usage_of_accounts()

    def _usage_of_accounts(self) -> Iterator[Metric]:
        for field, (name, meaning) in _TOTALS.items():
            gauge = GaugeMetricFamily(f"denoised_account_{name}", meaning, labels=["account"])
            for account in self._accounts:
                gauge.add_metric([account.label], self._totals[f"{field}:{account.owner}"])
            yield gauge
        for name, meaning in _ACCOUNT_COUNTERS.items():
            counter = CounterMetricFamily(f"denoised_account_{name}", meaning, labels=["account"])
            for account in self._accounts:
                counter.add_metric([account.label], self._counters[f"account:{account.owner}:{name}"])
            yield counter
        ended = CounterMetricFamily("denoised_account_jobs", "Jobs ended", labels=["account", "status"])
        for account, rq_status in itertools.product(self._accounts, _ENDINGS):
            count = self._counters[f"account:{account.owner}:{rq_status}"]
            ended.add_metric([account.label, STATUS_OF_RQ[rq_status]], count)
        yield ended

    def _histogram(self, name: str, meaning: str) -> Metric:
        counts = {power: self._counters[f"{name}:{power}"] for power in range(_BUCKET_POWERS[0], 32)}
        buckets = [(str(2.0**top), sum(n for p, n in counts.items() if p <= top)) for top in _BUCKET_POWERS]
        buckets.append(("+Inf", sum(counts.values())))
        return HistogramMetricFamily(f"denoised_{name}_seconds", meaning, buckets, self._counters[f"{name}:sum"])

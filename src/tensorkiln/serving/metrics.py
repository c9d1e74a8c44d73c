"""Counts requests for Prometheus, under TensorFlow Serving's names.

The counts are plain numbers, which cost a request less than the client library's locked ones, and add up over workers.
"""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector

from tensorkiln.serving.calls import Context
from tensorkiln.serving.models.versions import VersionStatus
from tensorkiln.serving.status import Code, code_of
from tensorkiln.support.records import dataclass

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MICROSECONDS = tuple(round(10 * 1.8**power, 3) for power in range(33))
_SUM = -1  # in the place of a bucket


class _Family(NamedTuple):
    help: str
    labels: Sequence[str]
    bounds: Sequence[float] = ()  # of a histogram


_COUNT = ":tensorflow:serving:request_count"
_LATENCY = ":tensorflow:serving:request_latency"
_RUNTIME = ":tensorflow:serving:runtime_latency"
_QUEUING = ":tensorflow:serving:batching_session:queuing_latency"
_BATCH_SIZE = ":tensorflow:serving:batching_session:input_batch_size"
_FAMILIES = {
    _COUNT: _Family("Requests, by outcome.", ("model_name", "status")),
    _LATENCY: _Family("Microseconds of a request that succeeded.", ("model_name", "API", "entrypoint"), _MICROSECONDS),
    _RUNTIME: _Family("Microseconds in the model.", ("model_name", "API", "runtime"), _MICROSECONDS),
    _QUEUING: _Family("Microseconds that a task waited for its batch.", (), _MICROSECONDS),
    _BATCH_SIZE: _Family("Rows of a batch, before padding.", (), [1 << power for power in range(14)]),
}

# By family, labels and bucket.
Counts: TypeAlias = Mapping[tuple[str, tuple[str, ...], int], float]


class Metrics:
    """Only the event loop records. Any thread may take a snapshot."""

    def __init__(self) -> None:
        self._counts: defaultdict[tuple[str, tuple[str, ...], int], float] = defaultdict(float)

    def record_request(self, context: Context, api: str, entrypoint: str, code: Code) -> None:
        self._counts[_COUNT, (context.model, code.name), _SUM] += 1
        if not code.number:
            self._observe(_LATENCY, (context.model, api, entrypoint), (time.monotonic() - context.started) * 1e6)
        if context.runtime is not None:
            self._observe(_RUNTIME, (context.model, api, "tensorkiln"), context.runtime * 1e6)

    def record_batch(self, rows: int, waits: Iterable[float]) -> None:
        self._observe(_BATCH_SIZE, (), rows)
        for seconds in waits:
            self._observe(_QUEUING, (), seconds * 1e6)

    def snapshot(self) -> Counts:
        return self._counts.copy()

    def _observe(self, family: str, labels: tuple[str, ...], value: float) -> None:
        self._counts[family, labels, bisect_left(_FAMILIES[family].bounds, value)] += 1
        self._counts[family, labels, _SUM] += value


def page(workers: Iterable[Counts], statuses: Mapping[str, Sequence[VersionStatus]]) -> bytes:
    """Writes the sum of the workers' counts, and this process's versions and use of resources."""
    total: Counter[tuple[str, tuple[str, ...], int]] = Counter()
    for counts in workers:
        total.update(counts)
    registry = CollectorRegistry()
    registry.register(_Collector(total, statuses))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


@dataclass(eq=False)
class _Collector(Collector):
    counts: Counts
    statuses: Mapping[str, Sequence[VersionStatus]]

    def collect(self) -> Iterator[Metric]:
        for name, (help, label_names, bounds) in _FAMILIES.items():
            sums = {key[1]: x for key, x in self.counts.items() if key[0] == name and key[2] == _SUM}
            if bounds:
                histogram = HistogramMetricFamily(name, help, labels=label_names)
                for labels, total in sums.items():
                    buckets = accumulate(self.counts.get((name, labels, i), 0) for i in range(len(bounds) + 1))
                    histogram.add_metric(labels, list(zip([*map(str, bounds), "+Inf"], buckets)), total)
                yield histogram
            else:
                counter = UnknownMetricFamily(name, help, labels=label_names)  # A counter's name would get "_total".
                for labels, total in sums.items():
                    counter.add_metric(labels, total)
                yield counter
        labels_of_version = ("model_name", "version", "state", "status")
        versions = GaugeMetricFamily("tensorkiln_model_version", "1 for each version.", labels=labels_of_version)
        for model, statuses in self.statuses.items():
            for version, state, error in statuses:
                versions.add_metric((model, str(version), state.name, code_of(error).name), 1)
        yield versions

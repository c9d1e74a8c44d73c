"""Times the start and the warm calls of any runtime, so that tensorkiln and TensorFlow are measured alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tensorkiln.support import procfs
from tensorkiln.support.profiling import Part, Profile, Work
from tensorkiln.support.records import dataclass

Result = TypeVar("Result")

_MIN_CALLS = 5
_MAX_CALLS = 100_000
_MAX_PROFILED_CALLS = 500
_WARM_UP_SHARE = 0.25


class Stopwatch:
    """Records the seconds that each stage of a start-up takes."""

    def __init__(self) -> None:
        self.stages: dict[str, float] = {}

    def time(self, stage: str, function: Callable[[], Result]) -> Result:
        start = time.perf_counter()
        result = function()
        self.stages[stage] = time.perf_counter() - start
        return result


@dataclass(frozen=True)
class Measurement:
    start_up: dict[str, float]
    latencies: list[float]  # in seconds, sorted
    peak_bytes: int
    resident_bytes: int

    def percentile(self, percent: int) -> float:
        """Returns the least latency that this share of the calls did not exceed."""
        return self.latencies[max(-(-len(self.latencies) * percent // 100) - 1, 0)]


def measure(call: Callable[[], object], seconds: float, start_up: Stopwatch) -> Measurement:
    _warm_up(call, seconds)
    peak, resident = procfs.memory_usage()
    return Measurement(start_up.stages, sorted(_latencies(call, seconds)), peak, resident)


def _warm_up(call: Callable[[], object], seconds: float) -> None:
    """Lets threads start, caches fill, and the clusters that are worth it be compiled."""
    _latencies(call, seconds * _WARM_UP_SHARE, least=1)


def _latencies(
    call: Callable[[], object], seconds: float, least: int = _MIN_CALLS, most: int = _MAX_CALLS
) -> list[float]:
    clock, latencies = time.perf_counter, []
    end = clock() + seconds
    for count in range(1, most + 1):
        start = clock()
        call()
        now = clock()
        latencies.append(now - start)
        if now >= end and count >= least:
            break
    return latencies


class Cost(NamedTuple):
    """The time and the runs of one part in one call, as medians over many calls."""

    part: Part
    seconds: float
    runs: int


def costs(call: Callable[[], object], seconds: float, profile: Profile) -> list[Cost]:
    """Times the parts of a call, the slowest first. The model must have been loaded while `profile` recorded."""
    timed = profile.timed(Work("call", "checking inputs, allocating results, and all else"), call)
    samples: list[tuple[dict[Part, float], dict[Part, int]]] = []

    def sample() -> None:
        profile.clear()
        timed()
        samples.append((dict(profile.seconds), dict(profile.runs)))

    call()
    _warm_up(call, seconds)
    _latencies(sample, seconds, most=_MAX_PROFILED_CALLS)
    found = [
        Cost(
            part,
            statistics.median_high(spent.get(part, 0) for spent, _ in samples),
            statistics.median_high(runs.get(part, 0) for _, runs in samples),
        )
        for part in {part: None for spent, _ in samples for part in spent}
    ]
    return sorted((cost for cost in found if cost.runs), key=lambda cost: -cost.seconds)

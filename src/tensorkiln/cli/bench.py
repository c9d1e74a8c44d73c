"""`tensorkiln bench`."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import tensorkiln
from tensorkiln.cli import options
from tensorkiln.cli.terminal import abridged, show, show_table

if TYPE_CHECKING:
    from tensorkiln.bench.benchmark import Benchmark
    from tensorkiln.bench.timing import Cost, Measurement
    from tensorkiln.support.profiling import Work

_PERCENTILES = (50, 90, 99)
_NAMES_IN_A_ROW = 2


def _amount(value: float | None) -> float | None:
    if value is not None and not 0 <= value < float("inf"):
        raise typer.BadParameter(f"{value} is not a finite number of at least 0")
    return value


def bench(
    model: options.Model,
    signature: options.SignatureName = None,
    assignments: options.Assignments = None,
    inputs_file: options.InputsFile = None,
    shapes: options.Shapes = None,
    fetches: options.Fetches = None,
    seconds: Annotated[float, Option(metavar="S", callback=_amount, help="How long to time warm calls.")] = 2,
    profile: Annotated[bool, Option("--profile", help="List the time of each kernel.")] = False,
    top: Annotated[int, Option(metavar="N", min=1, help="How many rows the profile has.")] = 25,
    compare: Annotated[bool, Option("--compare", help="Check the answers and the speed against TensorFlow.")] = False,
    tolerance: Annotated[
        float | None, Option(metavar="X", callback=_amount, help="The relative error that --compare accepts.")
    ] = None,
    output: options.OutputFile = None,
    timeout: options.Timeout = None,
    engine: options.Engine = "auto",
    device: options.Device = "cpu",
    threads: options.Threads = None,
    tags: options.Tags = None,
    checkpoint: options.Checkpoint = None,
    cache: options.Cache = None,
) -> None:
    """Measure a model's latency, start-up and memory. Inputs that are not given are made up."""
    from tensorkiln.bench.timing import Stopwatch

    start_up = Stopwatch()
    load = start_up.time("import", lambda: tensorkiln.load)

    from tensorkiln.bench import reference
    from tensorkiln.bench.benchmark import Benchmark
    from tensorkiln.cli import arrays

    if compare:
        reference.require_tensorflow()
    benchmark = Benchmark(
        partial(
            load, model, tags=tags, checkpoint=checkpoint, engine=engine, device=device, threads=threads, cache=cache
        ),
        signature,
        fetches or [],
        arrays.read_inputs(assignments or (), inputs_file),
        options.parse_shapes(shapes or ()),
        timeout,
        start_up,
    )
    if output:
        arrays.write_outputs(output, benchmark.results)
    _show_request(benchmark)
    job = benchmark.job(threads, device) if compare else None
    measurements = {"tensorkiln": benchmark.measure(seconds)}
    try:
        if job:
            measurements["TensorFlow"] = reference.measurement(job, seconds)
    finally:
        _show_measurements(measurements)
    if profile:
        _show_profile(benchmark.profile(seconds), top)
    if job:
        verdicts = benchmark.verdicts(job, tolerance)
        show_table("Answers", [(key, verdict.text) for key, verdict in verdicts.items()])
        if not all(verdict.agrees for verdict in verdicts.values()):
            raise typer.Exit(1)


def _show_request(benchmark: Benchmark) -> None:
    feeds, signature = benchmark.feeds, benchmark.call.signature
    show(f"{benchmark.source.format} {benchmark.source.path}")
    rows = [("input", key, str(feeds.spec(key)), "made up" * (key in feeds.made_up)) for key in feeds.values]
    for key in benchmark.call.keys:
        x = benchmark.results.get(key)
        rows.append(
            ("op", key, "", "") if x is None else ("output", key, str(tensorkiln.TensorSpec(x.dtype, x.shape)), "")
        )
    show_table("Request" if signature is None else f"Signature {signature}", rows)


def _show_measurements(measurements: Mapping[str, Measurement]) -> None:
    columns = [_figures(measurement) for measurement in measurements.values()]
    for title, figures in columns[0].items():
        rows = [(name, *(column[title][name] for column in columns)) for name in figures]
        header = [("", *measurements)] * (len(columns) > 1)
        show_table(title, [(name.ljust(10), *(x.rjust(10) for x in cells)) for name, *cells in header + rows])
    if len(measurements) > 1:
        ours, theirs = (measurement.percentile(50) for measurement in measurements.values())
        show()
        show(f"At the median, tensorkiln is {theirs / ours:.2f} times as fast as TensorFlow.")


def _figures(measurement: Measurement) -> dict[str, dict[str, str]]:
    latencies = measurement.latencies
    times = {
        "min": latencies[0],
        **{f"p{percent}": measurement.percentile(percent) for percent in _PERCENTILES},
        "max": latencies[-1],
        "mean": statistics.fmean(latencies),
    }
    memory = {"peak": measurement.peak_bytes, "resident": measurement.resident_bytes}
    return {
        "Latency": {**{name: _duration(x) for name, x in times.items()}, "calls": f"{len(latencies):,}"},
        "Start-up": {stage: _duration(x) for stage, x in measurement.start_up.items()},
        "Memory": {name: f"{x / 2**20:,.0f} MiB" for name, x in memory.items()},
    }


def _show_profile(costs: Sequence[Cost], top: int) -> None:
    total = sum(cost.seconds for cost in costs)
    clusters: defaultdict[Work, float] = defaultdict(float)
    for cost in costs:
        if cost.part.cluster:
            clusters[cost.part.cluster] += cost.seconds
    ranked = sorted(clusters, key=lambda cluster: -clusters[cluster])
    labels = {cluster: f"cluster {number}" for number, cluster in enumerate(ranked, 1)}

    def share(seconds: float) -> tuple[str, str]:
        return _duration(seconds), f"{seconds / total:.1%}"

    def rows() -> Iterator[Sequence[str]]:
        yield "time", "share", "runs", "rate", "part", "work", "nodes"
        for cost in costs[:top]:
            work, cluster = cost.part
            kind = labels.get(work) or (f"{work.kind} in {labels[cluster]}" if cluster else work.kind)
            yield (
                *share(cost.seconds),
                f"{cost.runs:,}",
                _rate(cost),
                kind,
                work.description,
                abridged(work.nodes, _NAMES_IN_A_ROW),
            )
        if rest := costs[top:]:
            yield *share(sum(cost.seconds for cost in rest)), "", "", f"{len(rest):,} more", "", ""

    show_table(f"Profile of one call, which takes {_duration(total)} with timers", rows(), numeric=range(4))
    totals = [(*share(clusters[x]), labels[x], abridged(x.nodes, _NAMES_IN_A_ROW)) for x in ranked[:top]]
    show_table("Clusters, with their kernels", totals, numeric=range(2))


def _rate(cost: Cost) -> str:
    work = cost.part.work
    amount, unit = (work.flops, "GFLOP/s") if work.flops else (work.bytes, "GB/s")
    return f"{amount * cost.runs / cost.seconds / 1e9:.1f} {unit}" if amount and cost.seconds else ""


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"

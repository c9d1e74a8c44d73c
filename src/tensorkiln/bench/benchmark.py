"""Measures one request of a model, and compares it with TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tensorkiln.bench import agreement, reference, timing
from tensorkiln.bench.agreement import Verdict
from tensorkiln.bench.feeds import Feeds
from tensorkiln.bench.timing import Cost, Measurement, Stopwatch
from tensorkiln.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorkiln.frontends.tensorflow import TensorFlowSource
from tensorkiln.model import Model, internals, likely_tensors
from tensorkiln.model.calls import choose_call, pruned
from tensorkiln.support import profiling, target


class Benchmark:
    """Loads a model and makes the first call, whose `results` it keeps. Call `measure` next."""

    def __init__(
        self,
        load: Callable[[], Model],
        signature: str | None,
        fetches: Sequence[str],
        given: Mapping[str, object],
        shapes: Mapping[str, tuple[int, ...]],
        timeout: float | None,
        start_up: Stopwatch,
    ) -> None:
        self._load, self._timeout, self._start_up = load, timeout, start_up
        self._model = model = start_up.time("load", load)
        self.source = source = internals(model).source
        if not (source.signatures or signature or fetches):
            fetches = [tensor.name for tensor in likely_tensors.likely_outputs(source)]
        self.call = choose_call(model, signature, fetches)
        self.feeds = Feeds(source, self.call, given, shapes)
        try:
            self.results = start_up.time("first call", partial(self.call.run, model, self.feeds.values, timeout))
        except InvalidArgumentError as error:
            raise self._with_hint(error) from None

    def _with_hint(self, error: OpError) -> OpError:
        if self.feeds.made_up:
            listed = ", ".join(f"{key!r} as {self.feeds.spec(key)}" for key in self.feeds.made_up)
            error.hint = f"give --input or --shape if the model cannot take what was made up: {listed}"
        return error

    def measure(self, seconds: float) -> Measurement:
        with self._model as model:
            return timing.measure(self.call.bind(model, self.feeds.values, self._timeout), seconds, self._start_up)

    def profile(self, seconds: float) -> list[Cost]:
        """Times each part of a call. It loads the model again, so that the timers affect no other figure."""
        with profiling.recording() as profile, self._load() as model:
            return timing.costs(self.call.bind(model, self.feeds.values, self._timeout), seconds, profile)

    def job(self, threads: int | None, device: str) -> reference.Job:
        """Describes the same request for TensorFlow to run."""
        source = self.source
        if not isinstance(source, TensorFlowSource):
            raise UnimplementedError(
                "--compare needs a model that TensorFlow can load without Keras",
                hint="write a SavedModel with `model.export(FOLDER)`, and compare that",
            )
        return reference.Job(
            source.path,
            source.format,
            source.tags.chosen,
            source.checkpoint,
            source.restore_op,
            self.feeds.by_tensor(),
            dict(self.call.fetches),
            threads or target.usable_cpus(),
            device.startswith("cuda"),
            self._timeout,
        )

    def verdicts(self, job: reference.Job, tolerance: float | None) -> dict[str, Verdict]:
        """Compares the results of the first call, for which both runtimes have the state that was saved."""
        expected = reference.answers(job)
        verdicts = {key: agreement.compare(x, expected[key], tolerance) for key, x in self.results.items()}
        for key, verdict in verdicts.items():
            if not verdict.agrees and self.results[key].dtype == expected[key].dtype:
                needed = [job.fetches[key], *self.source.initializer_nodes()]
                if node := agreement.unseeded_node(pruned(self.source, job.feeds, needed)):
                    verdicts[key] = Verdict(True, f"cannot be compared: {node.name!r} ({node.op}) has no seed")
        return verdicts

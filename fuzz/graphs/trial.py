"""Calls a random graph several times in TensorFlow, in the evaluator and as native code, and compares the answers."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from fuzz.checked_backend import CheckedBackend, Settings
from fuzz.graphs import arithmetic, control_flow, movement, networks, products, state  # noqa: F401
from fuzz.graphs.builder import SYMBOLS, ULPS, RandomGraph, tf, tf1
from fuzz.graphs.inputs import Numbers, epsilon
from fuzz.hunting import Outcome, difference
from fuzz.recipes import Choices, Place, Recipe
from tensorkiln import errors, flags, ops
from tensorkiln.formats import messages
from tensorkiln.graph.importer import import_graph, parse_endpoint
from tensorkiln.graph.pruning import prune
from tensorkiln.runtime.session import Session
from tensorkiln.runtime.tiering import TieredProgram
from tensorkiln.target import flushing_denormals

_DISTURBED_RUNS = 3, 12  # the second number only if the first does not explain a difference

# What a call gave: its results and then the variables, or the name of its error's class.
Answer = list[np.ndarray] | str
Feeds = dict[str, np.ndarray]


class _Evaluator:
    def compile(self, computation):
        return TieredProgram(computation, None)


def _calls(graph: RandomGraph) -> list[Feeds]:
    choose = Choices(graph.recipe)
    count = 4 if graph.symbols else 3 if graph.variables else 2
    sizes = [{name: choose.limited(choose.int(1, most)) for name, most in SYMBOLS.items()} for _ in range(count)]
    return [{name: value(call, sizes[call]) for name, value in graph.feeds.items()} for call in range(count)]


def _answers(graph: RandomGraph, calls: Sequence[Feeds], run: Callable, failure: type[Exception]) -> list[Answer]:
    """They end with the first error, after which TensorFlow's variables depend on the order in which it ran nodes."""
    answers: list[Answer] = []
    for feeds in calls:
        try:
            answers.append([*run(graph.fetches, feeds), *(run(graph.state, {}) if graph.state else ())])
        except failure as error:
            if isinstance(error, errors.InternalError) or _is_refusal(error):
                raise
            answers.append(f"{type(error).__name__}: {error.message}")
            break
    return answers


def _is_refusal(error: Exception) -> bool:
    """Whether TensorFlow has no kernel for some node."""
    is_missing = isinstance(error, tf.errors.InvalidArgumentError) and "No OpKernel" in error.message
    return is_missing or isinstance(error, tf.errors.UnimplementedError | tf.errors.NotFoundError)


def _from_tensorflow(graph: RandomGraph, calls: Sequence[Feeds], runs: int = 1) -> list[list[Answer]]:
    config = tf1.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf1.OptimizerOptions.L0
    answers = []
    for run in range(runs):
        # TensorFlow's own threads flush denormals, and here this thread stands in for them.
        with tf1.Session(graph=graph.graph, config=config) as session, flushing_denormals():
            session.run(graph.initializers)
            seed = {graph.noise_seed.name: run} if graph.disturbed else {}
            answers.append(_answers(graph, [feeds | seed for feeds in calls], session.run, tf.errors.OpError))
    return answers


def _from_tensorkiln(graph: RandomGraph, function, calls: Sequence[Feeds], backend) -> list[Answer]:
    session = Session(function)
    session.programs.backend = backend
    if graph.initializers:
        session.prepare_chore(prune(function, [], [], graph.initializers))([], None)

    @cache
    def request(fetches: tuple[str, ...], feeds: tuple[str, ...]) -> Callable:
        return session.prepare([*map(parse_endpoint, feeds)], [*map(parse_endpoint, fetches)], [])

    def run(fetches: Sequence[str], feeds: Feeds) -> list[np.ndarray]:
        with flags.overridden(flags.Flags(tf_xla_auto_jit=0 if fetches is graph.fetches else -1)):
            return request(tuple(fetches), tuple(feeds))(list(feeds.values()), None)

    return _answers(graph, calls, run, errors.OpError)


def _one_rounding(expected: np.ndarray) -> np.ndarray:
    """What one op may move the largest element by. Most results are that near, and need no disturbed runs."""
    largest = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0)
    return np.full(expected.shape, ULPS * epsilon(expected.dtype) * largest)


def _leeway(expected: np.ndarray, disturbed: Sequence[np.ndarray]) -> np.ndarray:
    """Twice the furthest that a disturbance moved any element. One that it made or unmade finite is not judged."""
    expected, moved = np.asarray(expected, np.float64), np.array(disturbed, np.float64)
    distances = np.abs(moved - expected)
    is_unsettled = (np.isfinite(moved) != np.isfinite(expected)).any(0)
    return np.where(is_unsettled, np.inf, 2 * distances[np.isfinite(distances)].max(initial=0))


def _first_difference(found: Sequence[Answer], expected: Sequence[Answer], disturbed: Callable | None) -> str | None:
    for call, (ours, theirs) in enumerate(zip(found, expected)):
        if isinstance(ours, str) or isinstance(theirs, str):
            if str(ours).partition(":")[0] != str(theirs).partition(":")[0]:
                ours, theirs = (x if isinstance(x, str) else "results" for x in (ours, theirs))
                return f"call {call} gave {ours}, but TensorFlow gave {theirs}"
            continue
        for number, (x, wanted) in enumerate(zip(ours, map(np.asarray, theirs), strict=True)):
            text = difference(x, wanted)
            if text and disturbed and tf.as_dtype(wanted.dtype).is_floating:
                text = difference(x, wanted, _one_rounding(wanted))
                for runs in _DISTURBED_RUNS:
                    if text:
                        text = difference(x, wanted, _leeway(wanted, [it[call][number] for it in disturbed(runs)]))
            if text:
                return f"call {call}, result {number}: {text}"
    return None


@np.errstate(all="ignore")
def trial(recipe: Recipe) -> Outcome:
    graph, settings = RandomGraph(recipe), Settings.draw(recipe.seed)
    calls = _calls(graph)
    try:
        (expected,) = _from_tensorflow(graph, calls)
    except tf.errors.OpError as error:
        if not _is_refusal(error):
            raise
        return Outcome(None, ["not run by TensorFlow"])
    twin = cache(lambda: RandomGraph(recipe, disturbed=True))
    disturbed = cache(lambda runs: _from_tensorflow(twin(), calls, runs))
    function = import_graph(messages.parse(messages.GraphDef, _serialized(graph)), ops.lookup)
    native = CheckedBackend(settings)
    for name, backend, count in (("the evaluator", _Evaluator(), 1), ("native code", native, None)):
        found = _from_tensorkiln(graph, function, calls[:count], backend)
        if text := _first_difference(found, expected, disturbed if graph.numbers is Numbers.ROUNDED else None):
            return Outcome(f"{name}: {text} ({graph.numbers.name.lower()} numbers, {graph.names}, {settings})")
    if not native.labels:
        return Outcome(None, ["left to the evaluator"])
    return Outcome(None, [*native.labels, f"{graph.numbers.name.lower()} numbers"])


def _serialized(graph: RandomGraph) -> bytes:
    return graph.graph.as_graph_def().SerializeToString()


def places(recipe: Recipe) -> set[Place]:
    return RandomGraph(recipe).places


def save(recipe: Recipe, folder: Path) -> None:
    """Writes what the graph's results need, and the feeds of each call."""
    graph, settings = RandomGraph(recipe), Settings.draw(recipe.seed)
    calls = _calls(graph)
    names = [name.partition(":")[0] for name in (*graph.fetches, *graph.state, *graph.initializers, *graph.feeds)]
    needed = tf1.graph_util.extract_sub_graph(graph.graph.as_graph_def(), names)
    (folder / "graph.pbtxt").write_text(str(needed))
    lines = [f"initializers: {graph.initializers}", f"fetches: {graph.fetches}", f"state: {graph.state}", f"{settings}"]
    (folder / "request.txt").write_text("\n".join(lines))
    for number, feeds in enumerate(calls):
        np.savez(folder / f"call{number}.npz", **feeds)

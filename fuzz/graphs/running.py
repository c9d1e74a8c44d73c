"""Runs a random graph in TensorFlow and in tensorkiln."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from fuzz.checked_backend import Settings
from fuzz.graphs.builder import SYMBOLS, RandomGraph, tf, tf1
from fuzz.recipes import Choices
from tensorkiln import errors, flags, ops
from tensorkiln.backends.base import Backend
from tensorkiln.formats import messages
from tensorkiln.graph.importer import import_graph
from tensorkiln.graph.nodes import parse_endpoint
from tensorkiln.graph.pruning import prune
from tensorkiln.runtime.evaluated import EvaluatedModule
from tensorkiln.runtime.session import Session
from tensorkiln.support.target import flushing_denormals

# What a call gave: its results and then the variables, or the name of its error's class.
Answer = list[np.ndarray] | str
Feeds = dict[str, np.ndarray]


class Evaluator(Backend):
    def __init__(self, takes_open_sizes: bool = False) -> None:
        self.takes_open_sizes = takes_open_sizes

    def compile(self, computation, kept=()):
        return EvaluatedModule(computation, None)


def calls_of(graph: RandomGraph) -> list[Feeds]:
    choose = Choices(graph.recipe)
    count = 6 if graph.symbols else 3 if graph.variables else 2
    sizes = [{name: choose.limited(choose.int(1, most)) for name, most in SYMBOLS.items()} for _ in range(count)]
    # The least sizes come last, since many ops refuse them, and an error ends the calls.
    for call, least in zip(sizes[4:], (1, 0)):
        call.update(dict.fromkeys(choose.shuffled(graph.symbols)[: choose.int(1, 2)], least))
    return [{name: value(call, sizes[call]) for name, value in graph.feeds.items()} for call in range(count)]


def _answers(
    graph: RandomGraph, calls: Sequence[Feeds], run: Callable, failure: type[Exception], also: Sequence[str] = ()
) -> list[Answer]:
    """They end with the first error, after which TensorFlow's variables depend on the order in which it ran nodes."""
    answers: list[Answer] = []
    for feeds in calls:
        try:
            answers.append([*run([*graph.fetches, *also], feeds), *(run(graph.state, {}) if graph.state else ())])
        except failure as error:
            if isinstance(error, errors.InternalError) or is_refusal(error):
                raise
            answers.append(f"{type(error).__name__}: {error.message}")
            break
    return answers


def is_refusal(error: Exception) -> bool:
    """Whether TensorFlow has no kernel for some node."""
    is_missing = isinstance(error, tf.errors.InvalidArgumentError) and "No OpKernel" in error.message
    return is_missing or isinstance(error, tf.errors.UnimplementedError | tf.errors.NotFoundError)


def from_tensorflow(
    graph: RandomGraph, calls: Sequence[Feeds], runs: int = 1, also: Sequence[str] = ()
) -> list[list[Answer]]:
    """Fetches the tensors `also` after the graph's results."""
    config = tf1.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf1.OptimizerOptions.L0
    answers = []
    for run in range(runs):
        # TensorFlow's own threads flush denormals, and here this thread stands in for them.
        with tf1.Session(graph=graph.graph, config=config) as session, flushing_denormals():
            session.run(graph.initializers)
            seed = {graph.noise_seed.name: run} if graph.disturbed else {}
            answers.append(_answers(graph, [feeds | seed for feeds in calls], session.run, tf.errors.OpError, also))
    return answers


def from_tensorkiln(graph: RandomGraph, calls: Sequence[Feeds], backend=None, device: str = "cpu") -> list[Answer]:
    function = import_graph(
        messages.parse(messages.GraphDef, graph.graph.as_graph_def().SerializeToString()), ops.lookup
    )
    session = Session(function, device=device)
    if backend:
        session.compiler.backend = backend
    if graph.initializers:
        session.prepare_setup(prune(function, [], [], graph.initializers))([], None)

    @cache
    def request(fetches: tuple[str, ...], feeds: tuple[str, ...]) -> Callable:
        return session.prepare([*map(parse_endpoint, feeds)], [*map(parse_endpoint, fetches)], [])

    def run(fetches: Sequence[str], feeds: Feeds) -> list[np.ndarray]:
        with flags.overridden(flags.Flags(tf_xla_auto_jit=0 if fetches == graph.fetches else -1)):
            return request(tuple(fetches), tuple(feeds))(list(feeds.values()), None)

    return _answers(graph, calls, run, errors.OpError)


def write_reproducer(graph: RandomGraph, folder: Path) -> None:
    """Writes what the graph's results need, and the feeds of each call."""
    calls, settings = calls_of(graph), Settings.draw(graph.recipe.seed)
    names = [name.partition(":")[0] for name in (*graph.fetches, *graph.state, *graph.initializers, *graph.feeds)]
    needed = tf1.graph_util.extract_sub_graph(graph.graph.as_graph_def(), names)
    (folder / "graph.pbtxt").write_text(str(needed))
    lines = [f"initializers: {graph.initializers}", f"fetches: {graph.fetches}", f"state: {graph.state}", f"{settings}"]
    (folder / "request.txt").write_text("\n".join(lines))
    for number, feeds in enumerate(calls):
        np.savez(folder / f"call{number}.npz", **feeds)

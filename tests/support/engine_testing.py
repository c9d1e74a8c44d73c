"""Runs TensorFlow's default graph on each engine and in TensorFlow, and compares them. Use it within `twins()`."""

import numpy as np
import pytest

from support.differential import assert_same
from support.twins import RecordingBackend, imported, request_of, tf, tf1
from tensorkiln import errors, flags, ops
from tensorkiln.graph.nodes import Endpoint, Function, Node, parse_endpoint
from tensorkiln.graph.pruning import prune
from tensorkiln.runtime.session import Session

# "clustered" is `auto` with clusters so small that hardly any request is one program.
UNCOMPILED = ("auto", "clustered", "dataflow")
ALL = (*UNCOMPILED, "compiled")


def request(fetches, *feeds):
    return prune(imported(), *request_of(fetches, feeds))


class Engine:
    """The graph as it is now, on one engine. Programs run in the evaluator unless `native` is set."""

    def __init__(self, name, *, native=False, custom_ops=None, **settings):
        self.name, self.backend, self._requests = name, RecordingBackend(native), {}
        self._flags = flags.Flags(**{"tf_xla_max_cluster_size": 6} if name == "clustered" else settings)
        self.session = Session(imported(), engine="auto" if name == "clustered" else name, custom_ops=custom_ops)
        self.session.compiler.backend = self.backend

    def run(self, fetches, feeds=None, deadline=None):
        feeds = feeds or {}
        key = request_of(fetches, feeds)
        if key not in self._requests:
            with flags.overridden(self._flags):
                shapes = [None if x.shape.rank is None else tuple(x.shape) for x in feeds]
                self._requests[key] = self.session.prepare(*key, shapes)
        return self._requests[key]([np.asarray(v, x.dtype.as_numpy_dtype, "C") for x, v in feeds.items()], deadline)

    def compiled_primitives(self):
        return {type(x) for computation in self.backend.computations for x in computation.walk()}


class Engines:
    def __init__(self, names=ALL, **options):
        self.engines = {name: Engine(name, **options) for name in names}

    def agree(self, fetches, feeds=None, tolerance=None):
        expected = [x for x in tf1.get_default_session().run(tf.nest.flatten(fetches), feeds) if x is not None]
        for name, engine in self.engines.items():
            for position, (ours, theirs) in enumerate(zip(engine.run(fetches, feeds), expected, strict=True)):
                theirs = np.asarray(theirs, object if isinstance(theirs, bytes) else None)
                assert_same(ours, theirs, tolerance, f"result {position} on {name}")

    def all_fail(self, fetches, feeds=None, *, at):
        """With errors of TensorFlow's class, which name the node `at`."""
        with pytest.raises(tf.errors.OpError) as theirs:
            tf1.get_default_session().run(fetches, feeds)
        for engine in self.engines.values():
            with pytest.raises(getattr(errors, theirs.typename), match=at):
                engine.run(fetches, feeds)


def node(name, op, *inputs, **attrs):
    """A node of a graph that is made by hand. Its inputs are named as in a GraphDef."""
    data = tuple(parse_endpoint(x) for x in inputs if not x.startswith("^"))
    controls = tuple(x[1:] for x in inputs if x.startswith("^"))
    definition = ops.lookup(op)
    return Node(name, op, data, controls, {**(definition.defaults if definition else {}), **attrs})


def constant(name, value, *controls):
    return node(name, "Const", *controls, dtype=np.asarray(value).dtype, value=np.asarray(value))


def run_nodes(nodes, fetch, engine, deadline=None, **options):
    session = Session(Function("graph", {x.name: x for x in nodes}), engine=engine, **options)
    session.compiler.backend = RecordingBackend()
    return session.prepare([], [Endpoint(fetch)], [])([], deadline)[0]

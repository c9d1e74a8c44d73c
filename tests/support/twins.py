"""Runs one graph in a TensorFlow session and as compiled programs, step by step, and compares the two.

The programs run in the evaluator, after the verifier. TENSORKILN_TEST_ALL_NATIVE or `native=True` makes them native,
and so does a mark of `support.native` for the programs that hold its ops.
"""

import os
from contextlib import contextmanager

import numpy as np
import pytest

from support.differential import assert_same, tensorflow
from support.native import is_awaited
from tensorkiln import errors, ops
from tensorkiln.backends.base import Backend
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.formats import messages
from tensorkiln.graph.importer import import_graph
from tensorkiln.graph.nodes import parse_endpoint
from tensorkiln.graph.pruning import prune
from tensorkiln.graph.structuring import Structurer
from tensorkiln.hlo.verifier import verify
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.state.variables import snapshot
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.declared_shapes import axes_fixed_in
from tensorkiln.runtime.dispatcher import Dispatcher
from tensorkiln.runtime.evaluated import EvaluatedModule

tf = tensorflow()
tf1, raw = tf.compat.v1, tf.raw_ops


def imported(graph=None):
    """A graph of TensorFlow's as one of ours. By default, the default graph."""
    serialized = (graph or tf1.get_default_graph()).as_graph_def().SerializeToString()
    return import_graph(messages.parse(messages.GraphDef, serialized), ops.lookup)


def request_of(fetches, feeds):
    """The feeds, the fetched tensors and the ops to run, as `prune` takes them."""
    names = [x.name for x in tf.nest.flatten(fetches)]
    tensors = tuple(parse_endpoint(name) for name in names if ":" in name)
    return tuple(parse_endpoint(x.name) for x in feeds), tensors, tuple(name for name in names if ":" not in name)


class RecordingBackend(Backend):
    """Keeps the computations that it is given."""

    takes_open_sizes = True

    def __init__(self, native=False):
        self.computations, self._backend = [], None
        self._is_native = native or os.environ.get("TENSORKILN_TEST_ALL_NATIVE")

    def compile(self, computation, kept=()):
        verify(computation)
        self.computations.append(computation)
        if not (self._is_native or is_awaited()):
            return EvaluatedModule(computation, None)
        self._backend = self._backend or CpuBackend(threads=2)
        return self._backend.compile(computation)


class Twins:
    """Each step may use what has been added to the graph since the last."""

    def __init__(self, session, native):
        self._session, self._runners, self._version, self._imported = session, {}, None, None
        self.backend, self.resources = RecordingBackend(native), Resources()
        self._compiler = Compiler(self.resources, lambda: self.backend)

    def ours(self, fetches, feeds=None):
        feeds = feeds or {}
        key = request_of(fetches, feeds)
        if key not in self._runners:
            function = Structurer(ops.lookup, lambda error: None).structure(prune(self._graph(), *key))
            fixed = [axes_fixed_in(None if x.shape.rank is None else tuple(x.shape)) for x in feeds]
            self._runners[key] = Dispatcher(self._compiler, lambda: function, fixed)
        results = self._runners[key]([np.asarray(value, x.dtype.as_numpy_dtype, "C") for x, value in feeds.items()])
        return [snapshot(x, self.resources) if isinstance(x, Variable) else x for x in results]

    def _graph(self):
        graph = self._session.graph
        if graph.version != self._version:
            self._version, self._imported = graph.version, imported(graph)
        return self._imported

    def agree(self, fetches, feeds=None, tolerance=None):
        found = self.ours(fetches, feeds)
        expected = [x for x in self._session.run(tf.nest.flatten(fetches), feeds) if x is not None]
        for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_same(
                ours, np.asarray(theirs, object if isinstance(theirs, bytes) else None), tolerance, f"result {position}"
            )

    def both_fail(self, fetches, feeds=None, *, at):
        """With errors of the same class, of which ours blames the node `at`."""
        with pytest.raises(tf.errors.OpError) as theirs:
            self._session.run(fetches, feeds)
        with pytest.raises(getattr(errors, theirs.typename)) as ours:
            self.ours(fetches, feeds)
        assert at in ours.value.node_name, ours.value

    def variable(self, value, *, reference=False):
        """An initialised variable."""
        value = tf.constant(value)
        if reference:
            variable = raw.VariableV2(shape=value.shape, dtype=value.dtype)
            self.agree(raw.Assign(ref=variable, value=value).op)
        else:
            variable = handle(value.dtype, value.shape)
            self.agree(raw.AssignVariableOp(resource=variable, value=value))
        return variable

    def primitives(self):
        """Lists the class of each instruction in the last program."""
        return [type(instruction) for instruction in self.backend.computations[-1].walk()]


@contextmanager
def twins(*, functional=True, native=False):
    """Makes a new graph the default one. Without `functional`, control flow is built from Switch and Merge."""
    config = tf1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    was_functional = tf1.control_flow_v2_enabled()
    _use_functional(functional)
    try:
        with tf.Graph().as_default(), tf1.Session(config=config) as session:
            yield Twins(session, native)
    finally:
        _use_functional(was_functional)


def _use_functional(functional):
    (tf1.enable_control_flow_v2 if functional else tf1.disable_control_flow_v2)()


def handle(dtype, shape=None):
    name = tf1.get_default_graph().unique_name("variable")
    return raw.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)


def after(*dependencies):
    return tf.control_dependencies(tf.nest.flatten(dependencies))


def read(variable, dtype, *dependencies):
    with after(dependencies):
        if variable.dtype == tf.resource:
            return raw.ReadVariableOp(resource=variable, dtype=dtype)
        return raw.DeepCopy(x=variable)


def counted(trips, body, start, **options):
    """Runs `state = body(i, *state)` for i in range(trips)."""
    return tf1.while_loop(lambda i, *_: i < trips, lambda i, *s: [i + 1, *body(i, *s)], [0, *start], **options)[1:]

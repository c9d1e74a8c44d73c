"""Compares single ops with TensorFlow's CPU kernels.

    test_reductions = table(
        Row("Sum", floats(2, 3), [-1], keep_dims=True),
        rejected("Sum", floats(2, 3), [2]),
    )

A row runs through the op's lowering and the evaluator, and through its host kernel if it has one, alone and
as a host call. One row in
`NATIVE_SHARE` also runs as native code, and at least one for each op of a table. All do when
TENSORKILN_TEST_ALL_NATIVE is set, and so do those of a `cpu_only` op, whose kernels they share.
Each is also traced with open sizes, and the native ones are tried at other sizes.
"""

import importlib
import os
import runpy
import zlib
from functools import cache
from pathlib import Path
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest

from support import open_shapes
from tensorkiln import dtypes, errors, hlo, ops
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.bridge.host_calls import can_call
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo.ir import post_order
from tensorkiln.ops.resources import Resources
from tensorkiln.ops.symbolic import NeedsHostError, NotCompilableError

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

NATIVE_SHARE = 1 if os.environ.get("TENSORKILN_TEST_ALL_NATIVE") else 12
RANK_FROM_DATA = {"DecodeImage", "ParseTensor"}
TOLERANCES = {dtypes.F16: 4e-3, dtypes.BF16: 3e-2, dtypes.F32: 1e-5, dtypes.F64: 1e-12}


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def floats(*shape, dtype=dtypes.F32, low=-2.0, high=2.0, seed=0):
    """Uniform real or complex values. Equal arguments give equal values."""
    real, imag = _generator(shape, seed).uniform(low, high, (2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype) in dtypes.COMPLEX else real).astype(dtype)


def integers(*shape, dtype=dtypes.I32, low=-9, high=10, seed=0):
    """Whole numbers from `low` up to `high`, and not below 0 for an unsigned type."""
    low = max(low, 0) if np.dtype(dtype) in dtypes.UNSIGNED else low
    return np.asarray(_generator(shape, seed).integers(low, high, shape)).astype(dtype)


def values(*shape, dtype=dtypes.F32, seed=0):
    """Ordinary values of any dtype."""
    dtype = np.dtype(dtype)
    if dtype in dtypes.INEXACT:
        return floats(*shape, dtype=dtype, seed=seed)
    numbers = integers(*shape, seed=seed)
    if dtype == dtypes.STRING:
        return np.array([b"s%d" % n for n in numbers.flat], object).reshape(shape)
    return np.asarray(numbers > 0) if dtype == dtypes.BOOL else integers(*shape, dtype=dtype, seed=seed)


def extremes(dtype):
    """A vector of the values at which arithmetic goes wrong."""
    dtype = np.dtype(dtype)
    if dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.max, 0, 1, 2, 7, *([-1, -7] if limits.min else [])], dtype)
    limits = dtypes.finfo(dtype)
    magnitudes = [0, float(limits.tiny) * 4, 1e-4, 0.5, 1, 1.5, 2.5, 30, 100, float(limits.max), np.inf]
    return np.array([np.nan, *magnitudes, *(-float(x) for x in magnitudes)]).astype(dtype)


def ordered(types):
    """A set of dtypes in an order that is the same in every process."""
    return sorted(types, key=dtypes.name)


class Row:
    """An op, one input for each of its arguments (a list for a list argument), and attributes.

    Python numbers become int32 or float32, unless the op or another input fixes the type. Type and length attributes
    are inferred from the inputs. `tolerance` is both relative and absolute; `compare` lists the outputs to compare,
    where TensorFlow leaves some undefined. `_literals` lists the inputs that come as constants, not as parameters.
    For an op that has no CPU kernel in TensorFlow, `like` is a row whose first outputs are the same.
    """

    def __init__(self, op, /, *inputs, tolerance=None, compare=None, like=None, **attrs):
        self.op, self.inputs, self.attrs, self.like = op, inputs, attrs, like
        self.tolerance, self.compare, self.is_rejected = tolerance, compare, False
        self.is_native = False  # whether it is the native case of its op in its table


def rejected(op, /, *inputs, **attrs):
    """A row for which TensorFlow must fail, and we must raise an OpError."""
    row = Row(op, *inputs, **attrs)
    row.is_rejected = True
    return row


def table(*rows):
    """A test function with one case for each row."""
    candidates = {}
    for row in rows:
        if not row.is_rejected and ops.definition(row.op).lower and _has_work(*(call := _node_and_inputs(row))):
            candidates.setdefault(row.op, []).append((_is_drawn(*call), row))
    for choices in candidates.values():
        # A row that is drawn anyway costs no further compilation.
        max(choices, key=lambda choice: choice[0])[1].is_native = True

    @pytest.mark.parametrize("row", rows, ids=[row.op for row in rows])
    def test(row):
        assert_matches(row)

    return test


def op_test_marks():
    """The marks of every test under tests/ops, and those of its parameters."""
    paths = sorted((Path(__file__).parents[1] / "ops").rglob("test_*.py"))
    tests = [x for path in paths for x in runpy.run_path(str(path)).values() if isinstance(x, FunctionType)]
    marks = [mark for test in tests for mark in vars(test).get("pytestmark", [])]
    parameters = [x for mark in marks if mark.name == "parametrize" for x in mark.args[1]]
    return marks + [mark for x in parameters for mark in getattr(x, "marks", ())]


def rows_of(marks):
    return [row for mark in marks if mark.args[:1] == ("row",) for row in mark.args[1]]


@cache
def tensorflow():
    tf = importlib.import_module("tensorflow")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    return tf


def _array(value, dtype):
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "SU":
        return np.array(value, order="C")
    array = np.array(value)
    if array.dtype.kind in "SUO":
        items = [x.encode() if isinstance(x, str) else x for x in np.array(value, object).flat]
        return np.array(items, object).reshape(array.shape)
    default = {"i": dtypes.I32, "f": dtypes.F32 if array.size else dtypes.I32, "c": dtypes.C64}.get(array.dtype.kind)
    return np.array(value, default if dtype is None else dtype)


def _is_dtype(value):
    return isinstance(value, np.dtype | type)


def _node_and_inputs(row):
    definition = ops.lookup(row.op)
    assert definition, f"{row.op} is not registered"
    attrs = {name: np.dtype(value) if _is_dtype(value) else value for name, value in row.attrs.items()}
    inputs = []
    for argument, given in zip(definition.inputs, row.inputs, strict=True):
        if argument.count_attr:
            attrs[argument.count_attr] = len(given)
        dtype = None if argument.is_type_list else next(iter(argument.dtypes(attrs)), None)
        arrays = [_array(x, dtype) for x in (given if argument.is_list else [given])]
        if argument.is_type_list:
            attrs[argument.type] = [x.dtype for x in arrays]
        elif dtype is None and arrays:
            attrs[argument.type] = arrays[0].dtype
        inputs += arrays
    for x in inputs:
        x.flags.writeable = False
    return Node("tested", row.op, attrs={**definition.defaults, **attrs}), inputs


def _tensorflow_attribute(value, kind):
    tf = tensorflow()
    if kind.startswith("list("):
        return [_tensorflow_attribute(item, kind[5:-1]) for item in value]
    if kind == "type":
        return (tf.string if value == dtypes.STRING else tf.as_dtype(value)).as_datatype_enum
    if kind == "shape":
        return tf.TensorShape(value if value is None else [None if size < 0 else size for size in value])
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _reference(node, inputs):
    """Runs the kernel itself, past the checks and conversions of TensorFlow's Python wrappers."""
    tf = tensorflow()
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework import op_def_registry

    kinds = {attr.name: attr.type for attr in op_def_registry.get(node.op).attr}
    given = {name: value for name, value in node.attrs.items() if name != "_literals"}
    attrs = [x for name, value in given.items() for x in (name, _tensorflow_attribute(value, kinds[name]))]
    tensors = [tf.constant(x, tf.string if x.dtype == dtypes.STRING else None) for x in inputs]
    count = len(ops.lookup(node.op).output_dtypes(node.attrs))
    results = execute.execute(node.op.encode(), count, tensors, tuple(attrs), context.context())
    return [np.asarray(x.numpy(), object if x.dtype == tf.string else None) for x in results]


def graph_of(row):
    """The row as a GraphDef, in which the node "tested" takes constants, and the names of that node's outputs."""
    tf = tensorflow()
    from tensorflow.python.framework import op_def_library, op_def_registry

    node, inputs = _node_and_inputs(row)
    graph = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    for port, x in enumerate(inputs):
        value = tf.make_tensor_proto(x, tf.string if x.dtype == dtypes.STRING else None)
        graph.node.add(
            name=f"input{port}", op="Const", attr={"dtype": {"type": value.dtype}, "value": {"tensor": value}}
        )
    tested = graph.node.add(name=node.name, op=node.op, input=[x.name for x in graph.node])
    for attr in op_def_registry.get(node.op).attr:
        if attr.name in node.attrs:
            value = _tensorflow_attribute(node.attrs[attr.name], attr.type)
            tested.attr[attr.name].CopyFrom(op_def_library.value_to_attr_value(value, attr.type, attr.name))
    return graph, [f"{node.name}:{port}" for port in range(len(ops.lookup(node.op).output_dtypes(node.attrs)))]


class _Context:
    """A lowering's context, for a graph of one node."""

    def __init__(self, node, arguments):
        self.node, self.arguments = node, arguments

    def constant(self, value, may_be_open=False):
        return hlo.evaluate(hlo.Computation(self.arguments, [value]), list(self.arguments.values()))[0]

    def late_size(self, value, likely, key=None):
        return int(self.constant(value))

    def comes_from_data(self, value):
        return False

    def known(self, value, may_be_open=False):
        return None if self.arguments.keys() & post_order([value]) else self.constant(value)


def lower(node, inputs):
    """The node as a computation, and its arguments: the inputs that are not constants."""
    definition = ops.lookup(node.op)
    constants = definition.constant_ports(node.attrs)
    operands, arguments = [], {}
    with hlo.scope() as effects, hlo.origin(hlo.Origin(node.name, node.op)):
        for port, x in enumerate(inputs):
            if port in constants:
                operands.append(x)
            elif port in node.attrs.get("_literals", ()):
                operands.append(hlo.constant(x))
            else:
                operands.append(hlo.parameter(hlo.TensorType(x.dtype, x.shape)))
                arguments[operands[-1]] = x
        results = definition.invoke(definition.lower, node, operands, _Context(node, arguments))
    return hlo.Computation(arguments, results, effects.token), list(arguments.values())


def _evaluated(node, inputs):
    return hlo.evaluate(*lower(node, inputs))


@cache
def _backend():
    return CpuBackend(threads=2)


def _native(node, inputs):
    computation, arguments = lower(node, inputs)
    return _backend().compile(computation).bind([], [])(arguments, None)


def _open(node, inputs):
    return open_shapes.Trace(node, inputs)(inputs)


def _open_and_native(node, inputs):
    return open_shapes.Trace(node, inputs, backend=_backend())(inputs)


def _hosted(node, inputs):
    definition = ops.lookup(node.op)
    return definition.invoke(definition.host, node, inputs, SimpleNamespace(node=node, resources=Resources()))


def _called(node, inputs):
    """Runs the host kernel from a program, which checks its results against its shape rule."""
    try:
        return _open(node, inputs)
    except (NotCompilableError, errors.UnmetAssumptionError):
        assert node.op in RANK_FROM_DATA
        return _hosted(node, inputs)


def _is_drawn(node, inputs):
    return zlib.crc32(repr((node.op, node.attrs, [x.shape for x in inputs])).encode()) % NATIVE_SHARE == 0


def _has_work(node, inputs):
    """Tells whether native code would have something to compute."""
    constants = ops.lookup(node.op).constant_ports(node.attrs)
    sizes = [x.size for port, x in enumerate(inputs) if port not in constants]
    return not sizes or sizes[0] > 0


def _lowers(node, inputs):
    """Tells whether a program uses the lowering, which may leave these inputs to the host kernel."""
    definition = ops.lookup(node.op)
    if definition.host and definition.lowers(node.attrs):
        try:
            lower(node, inputs)
        except (NotCompilableError, errors.OpError) as error:
            return not isinstance(error, NeedsHostError)
    return definition.lowers(node.attrs)


def _runners(node, inputs, is_native):
    definition, lowers = ops.lookup(node.op), _lowers(node, inputs)
    runners = [_hosted] if definition.host else []
    if can_call(node) and not lowers:
        runners.append(_called)
    if lowers:
        runners += [_evaluated, _open] if open_shapes.is_checked(node) else [_evaluated]
        if definition.cpu_only:
            runners.append(_open_and_native)
        elif is_native or _is_drawn(node, inputs):
            runners.append(_native)
    assert runners, f"{node.op} has neither a lowering nor a host kernel"
    return runners


def reference(row):
    """TensorFlow's outputs."""
    return _reference(*_node_and_inputs(row))


def evaluated(row):
    """Our outputs, for what TensorFlow's CPU kernels cannot run."""
    return _evaluated(*_node_and_inputs(row))


def run_natively(row):
    """Our outputs from native code with open sizes."""
    return _open_and_native(*_node_and_inputs(row))


def assert_same(found, expected, tolerance=None, label=""):
    """Equal dtypes and shapes, and values that are equal or, for floats, equal to rounding."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    if expected.dtype not in dtypes.INEXACT:
        np.testing.assert_array_equal(found, expected, label)
        return
    tolerance = TOLERANCES[dtypes.real_part(expected.dtype)] if tolerance is None else tolerance
    wide = dtypes.C128 if expected.dtype in dtypes.COMPLEX else dtypes.F64
    np.testing.assert_allclose(found.astype(wide), expected.astype(wide), tolerance, tolerance, err_msg=label)


def assert_matches(row):
    node, inputs = _node_and_inputs(row)
    described = f"{node.op} of {[f'{dtypes.name(x.dtype)}{list(x.shape)}' for x in inputs]} with {row.attrs}"
    if row.is_rejected:
        with pytest.raises(tensorflow().errors.OpError):
            _reference(node, inputs)
        for runner in _runners(node, inputs, row.is_native):
            with pytest.raises(errors.OpError):
                runner(node, inputs)
        return
    count = len(ops.lookup(node.op).output_dtypes(node.attrs))
    expected = reference(row.like)[:count] if row.like else _reference(node, inputs)
    for runner in _runners(node, inputs, row.is_native):
        found = runner(node, inputs)
        assert len(found) == len(expected), described
        for port in range(len(expected)) if row.compare is None else row.compare:
            label = f"output {port} of {described}, {runner.__name__[1:]}"
            assert isinstance(found[port], np.ndarray), label
            assert_same(found[port], expected[port], row.tolerance, label)
    if _lowers(node, inputs) and open_shapes.is_checked(node):
        is_thorough = row.is_native or _is_drawn(node, inputs)
        backend = _backend() if ops.lookup(node.op).cpu_only and is_thorough else None
        for ours, theirs, label in open_shapes.other_shapes(
            open_shapes.Trace(node, inputs, backend=backend), is_thorough
        ):
            assert_same(ours, theirs, row.tolerance, label)

"""Traces one op with the sizes of its inputs open, and checks that the trace serves every valid shape."""

import logging
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tensorkiln import errors, ops
from tensorkiln.bridge.guards import AxisSize, FedInteger
from tensorkiln.bridge.lowered import Refusal
from tensorkiln.bridge.lowering import lower_open
from tensorkiln.bridge.symbols import ALL_AXES
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node
from tensorkiln.hlo.sizes import atoms_in
from tensorkiln.hlo.verifier import verify
from tensorkiln.ops.filters import cpu_filter
from tensorkiln.ops.resources import Resources
from tensorkiln.runtime.evaluated import EvaluatedModule
from tensorkiln.runtime.host_ops import ModelHostOps
from tensorkiln.runtime.program import Program

# The ops that may need several programs for inputs of one rank, by the reason.
_STRUCTURAL = {
    "square, tall and wide matrices take different algorithms": "Svd BatchSvd XlaSvd MatrixSolveLs BatchMatrixSolveLs",
    "the number of candidates goes by the tile": "ApproxTopK",
    "the length of the input says what it means": "DataFormatVecPermute",
}
# These may pin some sizes, but need no other guard.
_PINNING = {
    "the length of a transform decides its stages and their tables": "FFT FFT2D FFT3D IFFT IFFT2D IFFT3D",
    "the number of bins decides the table of the mel filters": "Mfcc",
    "the channels decide the number of groups": """
        Conv Conv2D Conv2DBackpropInput Conv2DBackpropFilter DepthwiseConv2dNative
        DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter""",
    "the height and width decide the cells": "FractionalMaxPool FractionalAvgPool",
    "the depth of an index decides what it picks": "ScatterNd",
}
# These may need another program where a size is 0.
_EMPTY_APART = {
    "TensorFlow finds the size for -1 by another rule": "Reshape",
    "a value of size 1 broadcasts to an empty part": "TensorStridedSliceUpdate",
}
SPECIALIZING, PINNING, EMPTY_APART = (
    {name for names in table.values() for name in names.split()} for table in (_STRUCTURAL, _PINNING, _EMPTY_APART)
)


class _Reraising(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            raise record.exc_info[1]


@contextmanager
def _without_fallback():
    """Raises what makes `lower_open` fall back to fixed shapes."""
    logger, handler = logging.getLogger("tensorkiln"), _Reraising()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def is_checked(node):
    # It may leave out axes of size 1, so only whole gradients can be compared.
    return node.op != "BroadcastGradientArgs"


class Trace:
    """The node, lowered for these inputs. Constants and host inputs have fixed shapes, though their values may vary."""

    def __init__(self, node, inputs, is_open=True, backend=None):
        definition, literals = ops.lookup(node.op), node.attrs.get("_literals", ())
        names = [argument.name for argument, _ in definition.typed_inputs(node.attrs)]
        self.node, self.inputs = node, inputs
        self._fed = [port for port in range(len(inputs)) if port not in literals]
        self._data = [port for port in self._fed if names[port] not in definition.host_memory]
        self._sizes = [port for port in self._fed if names[port] in definition.sizes and inputs[port].dtype.kind == "i"]
        sources = [
            Node(f"input{port}", "Const", attrs={"dtype": x.dtype, "value": x})
            if port in literals
            else Node(f"input{port}", ARGUMENT, attrs={"dtype": x.dtype})
            for port, x in enumerate(inputs)
        ]
        function = Function(
            node.name,
            {x.name: x for x in [*sources, replace(node, inputs=tuple(Endpoint(x.name) for x in sources))]},
            tuple(sources[port].name for port in self._fed),
            tuple(Endpoint(node.name, port) for port in range(len(definition.output_dtypes(node.attrs)))),
            (node.name,),
        )
        fixed = [() if is_open and port in self._data else ALL_AXES for port in self._fed]
        fixed = fixed if is_open or definition.cpu_only else None
        resources = Resources()
        with _without_fallback():
            lowered = lower_open(
                function, self._arguments(inputs), resources, cpu_filter, fixed, ModelHostOps(resources, Assets(), {})
            )
        if isinstance(lowered, Refusal) or lowered.failure:
            raise lowered.error if isinstance(lowered, Refusal) else lowered.failure
        verify(lowered.computation)
        module = backend.compile(lowered.computation) if backend else EvaluatedModule(lowered.computation, None)
        self._program = Program(lowered.guards, lowered.bindings, module, resources)
        self.guards = lowered.guards

    def _arguments(self, inputs):
        return [inputs[port] for port in self._fed]

    def admits(self, inputs):
        return self.guards.sizes_for(self._arguments(inputs)) is not None

    def __call__(self, inputs, deadline=None):
        arguments = self._arguments(inputs)
        return self._program.run(arguments, self.guards.sizes_for(arguments), deadline)

    def sizes(self):
        """Those of the axes and the size inputs, but for 1, which may set the pattern of a broadcast."""
        axes = {size for port in self._data for size in self.inputs[port].shape}
        return axes.union(*(self.inputs[port].ravel().tolist() for port in self._sizes)) - {1, -1}

    def pinned_sizes(self):
        """Those of `sizes` to which a guard ties a symbol."""
        values, found = self.guards.sizes_for(self._arguments(self.inputs)), set()
        for size, is_equality, outcome in self.guards.conditions:
            if is_equality and outcome and len(atoms := atoms_in(size)) == 1:
                source = self.guards.symbols[number := atoms.pop().number]
                if isinstance(source, AxisSize) or (isinstance(source, FedInteger) and source.sign > 0):
                    found.add(values[number])
        return found & self.sizes()

    def resized(self, old, new):
        """The inputs, with one size in the place of another wherever that occurs."""
        inputs = list(self.inputs)
        for port in self._data:
            x = inputs[port]
            filler = x if x.size else np.full(1, b"" if x.dtype.hasobject else 0, x.dtype)
            inputs[port] = np.resize(filler, [new if size == old else size for size in x.shape])
        for port in self._sizes:
            inputs[port] = np.where(inputs[port] == old, np.array(new).astype(inputs[port].dtype), inputs[port])
        return inputs


def _outcome(node, inputs):
    try:
        return Trace(node, inputs, is_open=False)(inputs)
    except errors.OpError:
        return None


def _may_refuse(trace, old, new, expected):
    """Tells whether guards may refuse the valid inputs that have the size `new` in the place of `old`."""
    op, ranks = trace.node.op, [x.ndim for x in trace(trace.inputs)]
    return (
        op in SPECIALIZING
        or (op in PINNING and old in trace.pinned_sizes())
        or (op in EMPTY_APART and 0 in (old, new))
        or (new == 1 and any(1 in x.shape or (x.ndim == 1 and 1 in x.tolist()) for x in trace.inputs))  # a broadcast
        or ranks != [x.ndim for x in expected]
    )


def other_shapes(trace, is_thorough):
    """Yields the results at other sizes, each beside that of a lowering for its very shape.

    Fails if the guards refuse valid inputs. Unless `is_thorough`, only the sizes that a guard pins are changed.
    """
    node = trace.node
    for old in sorted(trace.sizes() if is_thorough else trace.pinned_sizes()):
        for new in {0, 1, 2 * old or 2} - {old} if 0 <= old <= 64 else ():
            inputs = trace.resized(old, new)
            expected = _outcome(node, inputs)
            label = f"{node.op} of {[x.shape for x in trace.inputs]} with {node.attrs}, and {new} in the place of {old}"
            if not trace.admits(inputs):
                is_excused = expected is None or _may_refuse(trace, old, new, expected)
                assert is_excused, f"{label}: refused by {list(map(str, trace.guards.conditions))}"
                continue
            try:
                found = trace(inputs)
            except errors.OpError:
                found = None
            assert (found is None) == (expected is None), f"{label}: only one of the lowerings fails"
            for port, pair in enumerate(zip(found or (), expected or (), strict=True)):
                yield *pair, f"output {port} of {label}"

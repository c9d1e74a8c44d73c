"""Compiles one dispatcher's program for stand-in arguments, and works out stand-ins for its results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

from tensorkiln import hlo
from tensorkiln.backends.base import SizeValues
from tensorkiln.bridge.guards import AxisSize, FedInteger, SymbolSource, VariableAxis
from tensorkiln.bridge.lowered import Lowered, Refusal
from tensorkiln.bridge.symbols import SMALL
from tensorkiln.bridge.witnesses import Declared, Trial, lower_declared, open_axes
from tensorkiln.dtypes import Array
from tensorkiln.errors import OpError
from tensorkiln.hlo import Computation, Dim, TensorType, Value
from tensorkiln.hlo.ir import Effect, Load, Parameter, Sizes, post_order
from tensorkiln.hlo.sizes import Kind, atoms_in, is_late, value_of
from tensorkiln.hlo.specialization import open_sizes, specialize
from tensorkiln.hlo.types import tensor_type
from tensorkiln.ops.resources import HostValue, Resource
from tensorkiln.runtime.dispatcher import Dispatcher, Fallback
from tensorkiln.runtime.program import Program


class Skipped(NamedTuple):
    """Why no program was compiled."""

    reason: str
    failure: OpError | None = None  # what lowering raised, if other sizes might do better


class PartCompiler:
    """Compiles requests, clusters and lone ops. With `binds`, it prepares their weights too."""

    def __init__(self, binds: bool) -> None:
        self._binds = binds
        self.misfits = 0  # how often a function has not taken a trial's sizes as they were
        self._lowered: defaultdict[Dispatcher, list[Lowered | Refusal]] = defaultdict(list)

    def compile(
        self, dispatcher: Dispatcher, declared: Sequence[Declared | Resource], names: Sequence[str], trial: Trial
    ) -> list[Declared | Resource] | Fallback | Skipped:
        """Gives what is known of the results if there is a program now. `names` are those of the arguments."""
        lowered, arguments = lower_declared(declared, trial, partial(self._lower, dispatcher))
        call = _TrialCall(declared, arguments, trial)
        skipped = call.obstacle(lowered, names) if isinstance(lowered, Lowered) else None
        self.misfits += call.is_corrected or bool(skipped and skipped.failure)
        if skipped:
            return skipped
        built = dispatcher.build(lowered, arguments)
        if isinstance(built, Fallback):
            return built
        self.bind(built)
        return call.results(cast(Lowered, lowered))

    def bind(self, program: Program) -> None:
        if self._binds:
            program.prepare()

    def _lower(self, dispatcher: Dispatcher, arguments: Sequence[HostValue]) -> Lowered | Refusal:
        known = self._lowered[dispatcher]
        lowered = next((x for x in known if x.guards.sizes_for(arguments) is not None), None)
        if lowered is None:
            lowered = dispatcher.lower(arguments)
            if isinstance(lowered, Refusal) or not lowered.failure:
                known.append(lowered)
        return lowered


class _TrialCall:
    """Tells what was made up in a call's arguments from what real calls will bring too."""

    def __init__(self, declared: Sequence[Declared | Resource], arguments: Sequence[HostValue], trial: Trial) -> None:
        self._tensors = {position: x for position, x in enumerate(declared) if isinstance(x, Declared)}
        self._arrays = {position: cast(Array, arguments[position]) for position in self._tensors}
        self._arguments = arguments

        def is_kept(position: int, axis: int) -> bool:
            size = self._tensors[position].shape[axis]
            return bool(self._arrays[position].shape[axis] == (trial.size(axis) if size is None else size))

        # A size that had to be corrected is one that the function needs.
        self._guessed = {x for x in open_axes(declared) if is_kept(*x)}
        self.is_corrected = self._guessed != open_axes(declared)

    def obstacle(self, lowered: Lowered, names: Sequence[str]) -> Skipped | None:
        """Finds why real calls would not use the program."""
        guards = lowered.guards
        fed = [x.position for x in lowered.pinned if isinstance(x, FedInteger) and x.sign > 0]
        needed = guards.inspected if lowered.failure else [*(position for position, _ in guards.contents), *fed]
        for position in needed:
            if not self._tensors[position].is_exact:
                return Skipped(f"it depends on the values in {names[position]!r}")
        if lowered.failure:
            is_uninitialized = any(x.shape is None for x in guards.variables)
            return Skipped(str(lowered.failure), None if is_uninitialized else lowered.failure)
        for x in lowered.pinned:
            if isinstance(x, AxisSize) and x in self._guessed:
                return Skipped(f"it needs a program for each size of axis {x.axis} of {names[x.position]!r}")
        return None

    def results(self, lowered: Lowered) -> list[Declared | Resource]:
        if (sizes := lowered.guards.sizes_for(self._arguments)) is None:  # Another thread has written a variable.
            return []
        results: list[Declared | Resource] = [self._result(x, lowered, sizes) for x in lowered.computation.results]
        for position, variable in lowered.bindings.handles:
            results.insert(position, variable)
        return results

    def _result(self, value: Value, lowered: Lowered, sizes: SizeValues) -> Declared:
        def is_guess(size: Dim) -> bool:
            sources = (lowered.guards.symbols[x.number] for x in atoms_in(size) if x.kind is Kind.SYMBOL)
            return not is_late(size) and any(map(self._is_guess, sources))

        type = cast(TensorType, tensor_type(value.type))
        shape = tuple(None if is_late(size) else value_of(size, sizes) for size in type.shape)
        if not isinstance(value.type, TensorType):  # a list, which is stacked
            guessed = frozenset(axis + 1 for axis, size in enumerate(type.shape) if is_guess(size))
            return Declared(type.dtype, (None, *shape), guessed)
        guessed = frozenset(axis for axis, size in enumerate(type.shape) if is_guess(size))
        return Declared(type.dtype, shape, guessed, *self._folded(value, lowered, sizes))

    def _is_guess(self, source: SymbolSource) -> bool:
        if isinstance(source, AxisSize):
            return source in self._guessed
        if isinstance(source, FedInteger):
            return not self._tensors[source.position].is_exact
        return isinstance(source, VariableAxis) or bool(self._guessed)

    def _folded(self, value: Value, lowered: Lowered, sizes: SizeValues) -> tuple[Array | None, bool]:
        """Evaluates a result such as a shape, which a later program may need, and tells whether it is exact."""

        def is_small(x: Value) -> bool:
            is_pure = (
                isinstance(x.type, TensorType) and not isinstance(x, Effect | Load) and not is_late(*open_sizes(x))
            )
            return is_pure and not x.dtype.hasobject and value_of(x.size, sizes) <= SMALL

        steps = post_order([value], lambda x: x.operands if is_small(x) else ())
        positions: dict[Value, int] = dict(zip(lowered.computation.parameters, lowered.bindings.arguments))
        parameters = [x for x in steps if isinstance(x, Parameter)]
        inputs = [self._tensors[positions[x]] for x in parameters if x in positions]
        if not all(map(is_small, steps)) or sum(x.contents is not None for x in inputs) < len(parameters):
            return None, False
        arrays = [self._arrays[positions[x]] for x in parameters]
        (contents,) = hlo.evaluate(specialize(Computation(parameters, [value]), sizes), arrays)
        follows_guess = any(isinstance(x, Sizes) for x in steps) and any(map(self._is_guess, lowered.guards.symbols))
        return contents, not follows_guess and all(x.is_exact for x in inputs)

"""Functions that a routine's kernel calls. They take all sizes at run time, so each is compiled once for all shapes.

An argument is a number, a pointer, or a named tuple of such. Whatever else a tuple holds is fixed at compile time.
The kernel must say that it `has_subroutines`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Concatenate, Generic, NamedTuple, ParamSpec, cast

from tensorkiln.backends.cpu.abi import Context
from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.units import Unit
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U8, DType
from tensorkiln.hlo.sizes import Dim
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import Target

Parameters = ParamSpec("Parameters")

_CYCLES_FOR_A_THREAD = 10_000
_GRAINS = 4


class Machine(NamedTuple):
    """What a subroutine computes with. It is the first argument of each."""

    dtype: DType
    target: Target
    context: k.Pointer
    threads: k.Number  # that it may share its work among

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize


def _replace_leaves(x: object, replace: Callable[[object], object]) -> object:
    if not isinstance(x, tuple) or isinstance(x, k.Kind):
        return replace(x)
    parts = [_replace_leaves(part, replace) for part in x]
    return tuple(parts) if type(x) is tuple else cast(Callable[..., object], type(x))(*parts)


def _flattened(arguments: object) -> tuple[Hashable, list[k.Number | k.Pointer]]:
    """Gives the arguments with their kinds in place of their run-time values, and those values."""
    values: list[k.Number | k.Pointer] = []

    def kind_of(x: object) -> object:
        if not isinstance(x, k.Number | k.Pointer):
            return x
        values.append(x)
        return x.kind

    return _replace_leaves(arguments, kind_of), values


def _filled(signature: Hashable, values: Iterator[k.Number | k.Pointer]) -> tuple[object, ...]:
    return cast(tuple[object, ...], _replace_leaves(signature, lambda x: next(values) if isinstance(x, k.Kind) else x))


@dataclass(eq=False)
class _Instance(Unit):
    emit: Callable[..., None]
    signature: Hashable
    kinds: Sequence[k.Kind]

    def functions(self) -> tuple[Sequence[k.Function], Dim]:
        with k.function(self.name, self.kinds) as function:
            machine, *arguments = _filled(self.signature, iter(function.parameters))
            with services.provided(lambda: cast(Machine, machine).context):
                self.emit(machine, *arguments)
        return [function], 0


@dataclass(eq=False)
class _Task(Unit):
    """Lets the thread pool call a subroutine whose last arguments are a range, and whose others lie in a table."""

    callee: _Instance

    def functions(self) -> tuple[Sequence[k.Function], Dim]:
        with k.function(self.name, [k.pointer_to(I64), I64, I64, k.pointer_to(U8)]) as function:
            table, begin, end, _ = function.parameters
            kinds = enumerate(self.callee.kinds[:-2])
            arguments = [table.address(i, x.dtype) if x.is_pointer else k.convert(table[i], x.dtype) for i, x in kinds]
            k.call(self.callee.link(), *arguments, begin, end)
        return [function], 0


class Subroutine(Generic[Parameters]):
    """Decorates a function that emits code, so that calling it emits a call. It may be recursive."""

    def __init__(self, emit: Callable[Concatenate[Machine, Parameters], None]) -> None:
        self._emit: Callable[..., None] = emit
        self._instances: dict[Hashable, _Instance] = {}

    def __call__(self, machine: Machine, /, *arguments: Parameters.args, **named: Parameters.kwargs) -> None:
        assert not named
        instance, values = self._instance(machine, *arguments)
        k.call(instance.link(), *values)

    def share_out(self, machine: Machine, tasks: k.Number, cycles: k.Number, *arguments: object) -> None:
        """Calls it with ranges of the tasks after the arguments, on as many threads as that many cycles are worth."""
        threads = k.minimum(k.minimum(machine.threads, tasks), cycles // _CYCLES_FOR_A_THREAD)
        instance, values = self._instance(machine._replace(threads=k.constant(1)), *arguments, k.constant(0), tasks)
        with k.when(threads < 2):
            k.call(instance.link(), *values)
        with k.otherwise():
            table, context = k.stack_array(I64, len(values)), machine.context
            for i, x in enumerate(values[:-2]):
                assert isinstance(x, k.Pointer) or x.dtype.kind != "f"
                table[i] = x.as_integer() if isinstance(x, k.Pointer) else k.convert(x, I64)
            task = k.function_address(_task(instance).link())
            grain = k.maximum(tasks // (threads * _GRAINS), 1)
            k.call(context.address(Context.PARALLEL_FOR), context, task, table, tasks, grain, threads)

    def _instance(self, machine: Machine, *arguments: object) -> tuple[_Instance, list[k.Number | k.Pointer]]:
        signature, values = _flattened((machine, *arguments))
        if signature not in self._instances:
            digest = hashlib.sha256(repr((self._emit.__module__, signature)).encode()).hexdigest()
            name, kinds = f"{self._emit.__name__.lstrip('_')}_{digest[:16]}", [x.kind for x in values]
            self._instances.setdefault(signature, _Instance(name, machine.target, self._emit, signature, kinds))
        return self._instances[signature], values


@cache
def _task(instance: _Instance) -> _Task:
    return _Task(f"{instance.name}_task", instance.target, instance)

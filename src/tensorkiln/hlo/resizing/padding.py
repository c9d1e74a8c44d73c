"""Turns a computation with open sizes into an ordinary one that serves all sizes up to some capacities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import errors, hlo
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType, Type, Value
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.resizing.arithmetic import plain_reducer
from tensorkiln.hlo.resizing.rules import RULES
from tensorkiln.hlo.resizing.tensors import NotResizableError, Padded, Padder
from tensorkiln.hlo.sizes import Extent, Size, exact_quotient, is_fixed, symbol, symbols_in, value_of
from tensorkiln.hlo.tracing import Traceable
from tensorkiln.hlo.types import TOKEN, TupleType, tensor_type


@dataclass(frozen=True)
class PaddedComputation:
    """Its arguments and results are padded at the end of each axis. No check's message is to be trusted."""

    computation: Computation
    sizes: list[Size]  # what the s64 scalars hold that it takes between its arguments and its weights
    extents: set[Size]
    # The symbols whose axes can be cut into pieces that are run apart, with a check failing just if it does in one.
    separable: set[int]

    def fits(self, values: Sequence[int], capacities: Sequence[int]) -> bool:
        return all(0 < value_of(size, values) <= value_of(size, capacities) for size in self.extents)


def pad_computation(entry: Computation, capacities: Sequence[int]) -> PaddedComputation:
    """Raises NotResizableError, or InvalidArgumentError if the shapes do not fit together at these capacities."""
    if any(not isinstance(x.type, TensorType) for x in entry.parameters):
        raise NotResizableError("cannot pad a computation that updates its arguments")
    padder = Padder(capacities)
    parameters = [x.replace(type=TensorType(x.dtype, padder.stored_shape(x.shape))) for x in entry.parameters]
    with hlo.scope() as effects:
        results = _region(padder, entry, _as_padded(parameters, entry.parameters))
    weights = [x for x in parameters if x.attrs.get("weight")]
    ordered = [*parameters[: len(parameters) - len(weights)], *padder.parameters.values(), *weights]
    separable = {
        number
        for number in set(range(len(capacities))) - padder.mixed
        if all(_has_plain_rows(shape_of(x.type), number) for x in (*entry.parameters, *entry.results))
    }
    computation = Computation(ordered, results, effects.token)
    return PaddedComputation(computation, list(padder.parameters), padder.extents, separable)


def shape_of(type: Type) -> tuple[Extent, ...]:
    """That of a tensor, or of the tensors in a list or ref."""
    tensor = tensor_type(type)
    return tensor.shape if tensor else ()


def _has_plain_rows(shape: Sequence[Extent], number: int) -> bool:
    """Whether at most one axis depends on the symbol, and is a fixed multiple of it."""
    multiples = [exact_quotient(size, symbol(number)) for size in shape if number in symbols_in(size)]
    return len(multiples) <= 1 and all(isinstance(multiple, int) for multiple in multiples)


def _as_padded(values: Sequence[Value], originals: Sequence[Value]) -> list[Padded]:
    return [Padded.plain(value, shape_of(original.type)) for value, original in zip(values, originals)]


def _needed_operands(it: Instruction) -> Sequence[Value]:
    """All but what a check would show."""
    return it.operands[:2] if it.opcode is Opcode.CHECK else it.operands


def _region(padder: Padder, computation: Computation, arguments: Sequence[Padded]) -> list[Value]:
    """Builds the instructions of `computation` in the current scope."""
    live = set(post_order(computation.roots, _needed_operands))
    verdicts = _verdicts(computation, live)
    # A token has no counterpart here, as the scope keeps the effects in order.
    built = {parameter: [x] for parameter, x in zip(computation.parameters, arguments, strict=True)}
    for it in filter(live.__contains__, computation.instructions[len(arguments) :]):
        if it.opcode is Opcode.GET:
            (source,) = it.operands
            built[it] = [] if it.type == TOKEN else [built[source][it.index - len(source.type.elements)]]
            continue
        mixed = set(padder.mixed)
        with hlo.origin(it.origin):
            built[it] = _instruction(padder, it, [x for operand in _needed_operands(it) for x in built[operand]])
        if it in verdicts:
            size = it.operands[0].size
            padder.mixed = mixed | {number for number in symbols_in(size) if not _is_proportional(size, number)}
    return [padder.plain(built[result][0]) for result in computation.results]


def _is_proportional(size: Extent, number: int) -> bool:
    multiple = exact_quotient(size, symbol(number))
    return multiple is not None and number not in symbols_in(multiple)


def _verdicts(computation: Computation, live: set[Value]) -> set[Value]:
    """The reductions that only serve to check that something holds for every element."""

    def users(x: Value) -> list[Instruction]:
        return [user for user in computation.users[x] if user in live and x in _needed_operands(user)]

    def is_only_checked(x: Value) -> bool:
        return x not in computation.results and all(user.opcode is Opcode.CHECK for user in users(x))

    def is_only_bounded(x: Value) -> bool:
        return x not in computation.results and all(
            user.attrs.get("direction") in ("lt", "le") and user.operands[1] is not x and is_only_checked(user)
            for user in users(x)
        )

    tests = {Opcode.AND: is_only_checked, Opcode.MAXIMUM: is_only_bounded}
    reductions = (x for x in live if x.opcode is Opcode.REDUCE and len(x.operands) == 2 and not x.shape)
    return {x for x in reductions if (reducer := plain_reducer(x)) in tests and tests[reducer](x)}


def _instruction(padder: Padder, it: Instruction, operands: list[Padded]) -> list[Padded]:
    types = it.type.elements if isinstance(it.type, TupleType) else [it.type]
    shapes = [shape_of(type) for type in types if type != TOKEN]
    if it.opcode not in RULES:
        results = list(map(Padded.plain, _structure(padder, it, operands), shapes))
    elif any(x.opcode is Opcode.SIZES for nested in it.computations for x in nested.walk()):
        raise NotResizableError("cannot pass sizes to a function of scalars", node=it.origin)
    else:
        built, layouts = RULES[it.opcode](padder, it, *operands)
        values = [built] if isinstance(built, Instruction) else built
        results = [Padded(value, shape, tuple(layouts)) for value, shape in zip(values, shapes)]
    if any(shape_of(x.value.type) != padder.stored_shape(x.shape) for x in results):
        raise NotResizableError("the padded shapes do not agree", node=it.origin)
    return results


def _structure(padder: Padder, it: Instruction, operands: list[Padded]) -> Sequence[Value]:
    """The results of an instruction that has effects or a body."""

    def inlined(body: Computation, captures: Sequence[Padded]) -> Traceable:
        return lambda *state: _region(padder, body, [*_as_padded(state, body.parameters), *captures])

    match it.opcode:
        case Opcode.WHILE:
            state, captures = operands[: len(it.body.results)], operands[len(it.body.results) :]
            condition, body = inlined(it.condition, captures), inlined(it.body, captures)
            return hlo.while_loop(condition, body, list(map(padder.plain, state)))
        case Opcode.CONDITIONAL:
            return hlo.switch(operands[0].value, [inlined(branch, operands[1:]) for branch in it.branches])
        case Opcode.CALL:
            return _region(padder, it.body, operands)
        case Opcode.NEW_REF:
            return [hlo.new_ref(padder.plain(operands[0]))]
        case Opcode.LOAD:
            return [hlo.load(operands[0].value)]
        case Opcode.RNG_BIT_GENERATOR if is_fixed(*it.attrs["type"].shape):
            return it.replace([operands[0].value]).unpack()
        case Opcode.STORE:
            hlo.store(operands[0].value, padder.plain(operands[1]))
        case Opcode.CHECK:
            hlo.check(operands[0].value, "a check failed", error=getattr(errors, it.error))
        case opcode if opcode is not Opcode.TOKEN:
            raise NotResizableError(f"cannot pad this {opcode}", node=it.origin)
    return []

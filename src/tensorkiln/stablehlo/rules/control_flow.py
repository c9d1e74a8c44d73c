"""Calls, branches and loops, tuples and tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from tensorkiln import dtypes, hlo
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import TensorType, Value
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.primitives import PREDICATE
from tensorkiln.stablehlo.lowering import Site, tensors
from tensorkiln.stablehlo.module import Mark
from tensorkiln.stablehlo.registry import Datum, rule


@rule("call")
def call(*arguments: Datum, site: Site) -> list[Datum]:
    return site.run(0, *arguments)


@rule("tuple")
def make_tuple(*elements: Datum) -> Datum:
    return elements


@rule("get_tuple_element")
def get_tuple_element(elements: Datum, *, index: int) -> Datum:
    if not (isinstance(elements, tuple) and 0 <= index < len(elements)):
        raise InvalidArgumentError(f"the operand has no element {index}")
    return elements[index]


@rule("after_all", "create_token")
def after_all(*tokens: Datum) -> Datum:
    return Mark.TOKEN


def _leaves(data: Sequence[Datum]) -> list[Value]:
    return tensors(x for x in data if x is not Mark.TOKEN)


def _rebuilt(like: Datum, leaves: Iterator[Value]) -> Datum:
    """Puts the next tensor in the place of `like`, unless that is the token."""
    return like if like is Mark.TOKEN else next(leaves)


def _switch(index: Value, count: int, site: Site) -> list[Datum]:
    need(index.type == TensorType(dtypes.I32) and count, "cannot choose among {} branches by {}", count, index.type)
    # This is how a module picks its platform's code, and the other platforms' may not be supported.
    if (known := site.host.known(index)) is not None:
        return site.run(int(known) if 0 <= known < count else count - 1)
    returned: list[list[Datum]] = []

    def branch(position: int) -> list[Value]:
        with site.host.region():
            returned.append(site.run(position))
        return _leaves(returned[-1])

    leaves = iter(hlo.switch(index, [partial(branch, position) for position in range(count)]))
    return [_rebuilt(x, leaves) for x in returned[0]]


@rule("case")
def case(index: Value, *, site: Site) -> list[Datum]:
    return _switch(index, len(site.operation.regions), site)


@rule("if")
def if_(condition: Value, *, site: Site) -> list[Datum]:
    need(condition.type == PREDICATE, "cannot branch on {}", condition.type)
    return _switch(hlo.convert(~condition, dtypes.I32), 2, site)


@rule("while")
def while_(*start: Datum, site: Site) -> list[Datum]:
    body = site.body(1)
    need(len(start) == len(body.arguments) == len(body.returned), "the body must take and return the loop's state")
    # What the body passes on unchanged is used from outside, so that sizes and weights stay known as such.
    varies = [taken != returned for taken, returned in zip(body.arguments, body.returned)]

    def varying(data: Sequence[Datum]) -> list[Value]:
        return _leaves([x for x, does_vary in zip(data, varies) if does_vary])

    def state(parts: Sequence[Value]) -> list[Datum]:
        leaves = iter(parts)
        return [_rebuilt(x, leaves) if does_vary else x for x, does_vary in zip(start, varies)]

    def goes_on(*parts: Value) -> list[Value]:
        with site.host.region():
            return tensors(site.run(0, *state(parts)))

    def step(*parts: Value) -> list[Value]:
        with site.host.region():
            results = varying(site.run(1, *state(parts)))
        need(len(results) == len(parts), "the body must take and return the loop's state")
        return results

    return state(hlo.while_loop(goes_on, step, varying(start)))

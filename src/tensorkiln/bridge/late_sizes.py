"""Sizes that come from data: their symbols, and what a trace assumes of them.

No call can say how a comparison of such sizes comes out. So a node that makes one is lowered for each outcome. Where
that fails, the program raises the same error. Of the other outcomes it takes the likeliest, and checks it.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from functools import partial, reduce
from operator import add, and_
from typing import NamedTuple, TypeVar

from tensorkiln import dtypes, errors, hlo
from tensorkiln.dtypes import F64, I32, I64
from tensorkiln.errors import (
    DeadlineExceededError,
    OpError,
    ResourceExhaustedError,
    UnimplementedError,
    UnmetAssumptionError,
)
from tensorkiln.hlo import Dim, Origin, TensorType, Value, sizes
from tensorkiln.hlo.host_calls import HostCall
from tensorkiln.hlo.ir import Computation, Reshape, current_origin, next_serial
from tensorkiln.hlo.routines import StatefulRoutine
from tensorkiln.hlo.sizes import Atom, Condition, Size, Terms, hint, identical, is_late
from tensorkiln.hlo.specialization import open_sizes
from tensorkiln.hlo.structure import Check, SetSizes, SizeCheck, Store, While
from tensorkiln.hlo.tracing import current_scope, set_sizes
from tensorkiln.limits import MAX_LATE_SIZE
from tensorkiln.ops.symbolic import DataDependentError
from tensorkiln.support.records import dataclass

Result = TypeVar("Result")
_Path = tuple[Condition, ...]

_MAX_ATTEMPTS = 12  # to lower one node


def check_unless(holds: Value, error: OpError, kind: type[Check] = Check) -> None:
    """Has the program raise `error` unless `holds`. The sizes in its message show their values."""
    public = next(base for base in type(error).__mro__ if base.__name__ in errors.__all__)
    message = "; ".join(filter(None, [error.message, error.hint]))
    with hlo.origin(Origin(error.node_name, error.node_op or "") if error.node_name else current_origin.get()):
        hlo.check(holds, message, error=public, kind=kind)


@dataclass(frozen=True)
class _Facts:
    """What holds at one point of a trace."""

    defined: frozenset[Atom] = frozenset()
    equal: dict[Atom, Dim] = field(default_factory=dict)
    outcomes: dict[tuple[Terms, bool], bool] = field(default_factory=dict)
    by_key: dict[Hashable, Dim] = field(default_factory=dict)  # so that equal integers from data give one size

    def knowing(self, condition: Condition) -> _Facts:
        size, is_equality, outcome = condition
        assert isinstance(size, Size)
        found = sizes.solution(size) if is_equality and outcome and is_late(size) else {}
        equal = {atom: sizes.substituted(x, found) for atom, x in self.equal.items()} | found
        return replace(self, equal=equal, outcomes=self.outcomes | {(size.terms, is_equality): outcome})


class _Waiting(NamedTuple):
    """A check that a node needs, once it has defined the sizes in these conditions."""

    conditions: _Path
    run: Callable[[_Path], None]


class _Undecided(BaseException):
    """Cuts a lowering short. It holds the comparison, with its likelier outcome."""


class LateSizes:
    """Those of one trace. `numbers` lasts from one trace to the next, and `place` names the node being lowered."""

    def __init__(self, numbers: dict[Hashable, int], place: Sequence[Hashable], specializes: bool) -> None:
        self._numbers, self._place, self._specializes = numbers, place, specializes
        self.could_specialize = False
        self._facts = _Facts()
        self._defined_at: dict[Atom, int] = {}  # a serial, which changes when a loop's body is lowered again
        self._path: _Path | None = None  # the outcomes for which a node is being lowered
        self._waiting: list[_Waiting] = []

    @property
    def defined(self) -> frozenset[Atom]:
        return self._facts.defined

    def is_defined(self, symbol: Atom) -> bool:
        return symbol in self._facts.defined

    @contextmanager
    def region(self) -> Iterator[None]:
        """What is defined and assumed inside does not hold afterwards."""
        outer = self._facts
        try:
            yield
        finally:
            self._facts = outer

    @property
    def are_allowed(self) -> bool:
        return sizes.is_recording()

    @property
    def are_used(self) -> bool:
        return bool(self._numbers)

    def serve_for_specializing(self) -> bool:
        """Tells whether to use late sizes where a program for each value would do too."""
        self.could_specialize = not self._specializes
        return self.could_specialize

    def define(self, value: Value, likely: int, key: Hashable = None) -> Dim:
        """Makes a size of an integer scalar that is never negative, unless `key` has one already."""
        if key in self._facts.by_key:
            return self.simplest(self._facts.by_key[key])
        if not self.are_allowed:
            raise DataDependentError("gives a size that depends on the data")
        if dtypes.highest(value.dtype) > MAX_LATE_SIZE:
            message = (
                "gives an axis of size ",
                value,
                f", but the limit for one that comes from data is {MAX_LATE_SIZE}",
            )
            hlo.check(value <= MAX_LATE_SIZE, *message, error=ResourceExhaustedError, kind=SizeCheck)
        for ordinal in itertools.count():
            number = self._numbers.setdefault((*self._place, ordinal, likely), len(self._numbers))
            size = sizes.symbol(number, likely, is_late=True)
            if self.defined.isdisjoint(atoms := sizes.symbols_in(size)):
                break
        set_sizes([size], [hlo.convert(value, I64)])
        self._defined_at |= dict.fromkeys(atoms, next_serial())
        by_key = self._facts.by_key | ({} if key is None else {key: size})
        self._facts = replace(self._facts, defined=self.defined | atoms, by_key=by_key)
        self._run_waiting()
        return size

    def last_definition(self, values: Iterable[Dim]) -> int:
        """Tells when the newest late symbol in these sizes was defined."""
        return max((self._defined_at.get(x, 0) for x in sizes.symbols_in(*values)), default=0)

    def _can_check(self, condition: Condition) -> bool:
        return all(self.is_defined(atom) for atom in sizes.symbols_in(condition.size) if atom.is_late)

    def _run_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for step in waiting:
            if all(map(self._can_check, step.conditions)):
                step.run(step.conditions)
            else:
                self._waiting.append(step)

    def as_sizes(self, integers: Value, is_natural: bool) -> Value:
        """Makes sizes of a few integers from data. A negative one is an error if `is_natural`, and else unlikely."""

        def assumed(position: int, value: Value) -> Dim:
            key = (integers, position) if integers.rank else integers
            if key not in self._facts.by_key and is_natural:
                hlo.check(value >= 0, "a size must not be negative, but is ", value, kind=SizeCheck)
            elif key not in self._facts.by_key:
                holds = (value >= 0) & (value <= MAX_LATE_SIZE)
                message = "was compiled for a size, but got ", value
                hlo.check(holds, *message, error=UnmetAssumptionError, kind=SizeCheck)
            return self.define(value if is_natural else hlo.convert(value, I32), sizes.DEFAULT_HINT, key)

        entries = hlo.unstack(hlo.reshape(hlo.convert(integers, I64), [integers.size]), 0)
        return hlo.reshape(hlo.constant([assumed(*x) for x in enumerate(entries)], integers.dtype), integers.shape)

    def simplest(self, size: Dim) -> Dim:
        return sizes.substituted(size, self._facts.equal) if self._facts.equal and is_late(size) else size

    def settled(self, x: Result) -> Result | Value:
        """Gives a tensor the simplest shape that it is known to have."""
        if not (self._facts.equal and isinstance(x, Value) and isinstance(x.type, TensorType)):
            return x
        shape = tuple(map(self.simplest, x.shape))
        return x if identical(shape, x.shape) else Reshape((x,), shape)

    def decide(self, size: Size, is_equality: bool) -> bool | None:
        if (known := self._facts.outcomes.get((size.terms, is_equality))) is not None:
            return known
        if not identical(simplest := self.simplest(size), size):
            return simplest == 0 if is_equality else simplest < 0
        if not is_late(size) and not self._is_probing:
            return None
        likely = Condition(size, is_equality, not is_equality and hint(size) < 0)
        if _is_limit(likely):
            return self._require_limit(likely) if is_late(size) else None
        if self._path is not None:
            raise _Undecided(likely)
        self._assume(likely)
        return likely.outcome

    @property
    def _is_probing(self) -> bool:
        """Once a node has compared late sizes, what it goes on to ask of the others is no concern of the guards."""
        return bool(self._path)

    def _require_limit(self, limit: Condition) -> bool:
        assert isinstance(limit.size, Size)
        # In floats, which cannot wrap.
        terms = (
            math.prod((hlo.constant(sizes.of_atom(x), F64) for x in monomial), start=hlo.constant(float(factor), F64))
            for monomial, factor in limit.size.terms
        )
        is_negative = reduce(add, terms) < 0
        message = "gives a tensor that is too large, for sizes that come from data"
        hlo.check(is_negative if limit.outcome else ~is_negative, message, error=ResourceExhaustedError, kind=SizeCheck)
        self._facts = self._facts.knowing(limit)
        return limit.outcome

    def _assume(self, condition: Condition) -> None:
        left, right = sizes.sides(condition.size)
        relation = (("at least", "less than"), ("other than", "equal to"))[condition.is_equality][condition.outcome]
        message = f"was compiled for one size that is {relation} another, but they are ", left, " and ", right
        hlo.check(_holds(condition), *message, error=UnmetAssumptionError, kind=SizeCheck)
        self._facts = self._facts.knowing(condition)

    def lower(self, lower: Callable[[], Result], undo: Callable[[], None], *, may_repeat: bool) -> Result:
        """Lowers one node that calls no function. `undo` takes back the stores of a lowering that was cut short.

        Unless it `may_repeat`, the search ends with the first outcomes that it can be lowered for.
        """
        scope, facts, search = current_scope(), self._facts, _Search()
        token = scope.token

        def exclude(error: OpError, failing: _Path) -> None:
            check_unless(~reduce(and_, map(_holds, failing)), error, SizeCheck)

        def settle(start: _Path) -> None:
            if search.may_hold((*start[:-1], _opposite(start[-1]))):
                self._assume(start[-1])
            else:
                self._facts = self._facts.knowing(start[-1])

        def attempt(path: _Path) -> Result:
            if path:
                undo()
                scope.token, self._facts = token, facts
            self._waiting = [_Waiting(failing, partial(exclude, error)) for failing, error in search.failures]
            self._waiting += (_Waiting(path[: position + 1], settle) for position in range(len(path)))
            try:
                self._run_waiting()
                self._path = path
                result = lower()
                # These need a size that only other outcomes define, so it is enough to exclude those outcomes.
                for step in self._waiting:
                    step.run(tuple(itertools.takewhile(self._can_check, step.conditions)))
                return result
            finally:
                self._path, self._waiting = None, []

        for path in itertools.islice(search, _MAX_ATTEMPTS):
            try:
                result = attempt(path)
            except _Undecided as undecided:
                search.split(path, *undecided.args)
            except OpError as error:
                if not path or isinstance(error, DeadlineExceededError):
                    raise
                search.fail(path, error)
            else:
                if not (path and may_repeat):
                    return result
                search.viable.append(path)
        if search.viable:
            return attempt(search.viable[0])
        scope.token, self._facts = token, facts
        if search.may_hold(()):
            raise UnimplementedError("cannot compile this op for sizes that come from data")
        raise search.failures[0][1]


class _Search:
    """Goes through the outcomes of a node's comparisons, the likeliest first."""

    def __init__(self) -> None:
        self.viable: list[_Path] = []
        self.failures: list[tuple[_Path, OpError]] = []
        self._refused: list[_Path] = []
        self._pending: list[tuple[int, int, _Path]] = [(0, 0, ())]
        self._order = itertools.count(1)

    def __iter__(self) -> Iterator[_Path]:
        while self._pending:
            yield heapq.heappop(self._pending)[2]

    def split(self, path: _Path, likely: Condition) -> None:
        for longer in ((*path, likely), (*path, _opposite(likely))):
            heapq.heappush(self._pending, (sum(map(_surprise, longer)), next(self._order), longer))

    def fail(self, path: _Path, error: OpError) -> None:
        if isinstance(error, UnimplementedError):
            self._refused.append(path)
        else:
            self.failures.append((path, error))

    def may_hold(self, start: _Path) -> bool:
        """Tells whether some outcomes that begin with these are not known to be an error."""
        others = [*self.viable, *self._refused, *(path for _, _, path in self._pending)]
        return any(identical(path[: len(start)], start) for path in others)


def _opposite(condition: Condition) -> Condition:
    return condition._replace(outcome=not condition.outcome)


def _surprise(condition: Condition) -> int:
    size, is_equality, outcome = condition
    if not is_equality:
        return int(outcome != (hint(size) < 0))
    # That a size is 0 or 1 is the special case of many an op, and seldom what it needs.
    return 0 if not outcome else 2 if any(identical(side, n) for side in sizes.sides(size) for n in (0, 1)) else 1


def _is_limit(condition: Condition) -> bool:
    return not condition.is_equality and abs(sizes.constant_term(condition.size)) > MAX_LATE_SIZE // 2


def _holds(condition: Condition) -> Value:
    size = hlo.constant(condition.size)
    test = hlo.equal(size, 0) if condition.is_equality else size < 0
    return test if condition.outcome else ~test


def require_in_scope(computation: Computation, defined: frozenset[Atom] = frozenset()) -> None:
    """Refuses a program that needs a late size where it has no value, as a list of what a loop makes may."""
    for x in computation.instructions:
        if isinstance(x, SetSizes):
            defined |= sizes.symbols_in(*x.symbols)
        if not all(atom in defined for atom in sizes.symbols_in(*open_sizes(x)) if atom.is_late):
            raise UnimplementedError("cannot compile this use of a size that comes from data", node=x.origin)
        for nested in x.computations:
            require_in_scope(nested, defined)


def _assumes(x: Value) -> bool:
    if isinstance(x, HostCall):
        return x.guesses_ranks
    return isinstance(x, SizeCheck) and x.error == UnmetAssumptionError.__name__


def require_restartable(computation: Computation, has_written: bool = False) -> bool:
    """Refuses a program that could find an assumption unmet after a write. Tells whether it may have written."""
    for x in computation.instructions:
        if has_written and _assumes(x):
            raise UnimplementedError(
                "cannot compile this use of a size that comes from data after a write", node=x.origin
            )
        has_written |= isinstance(x, Store) or (isinstance(x, HostCall) and x.has_side_effects)
        has_written |= isinstance(x, StatefulRoutine) and x.writes
        for _ in range(2 if isinstance(x, While) else 1):
            outcomes = [require_restartable(nested, has_written) for nested in x.computations]
            has_written |= any(outcomes)
    return has_written

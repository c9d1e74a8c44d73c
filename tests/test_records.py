"""Our dataclasses behave as the standard ones do."""

import dataclasses
import pickle

import pytest

from tensorkiln.support import records


@records.dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int = 0


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"eq": False}, {"frozen": True, "slots": True}])
def test_methods_match_the_standard_ones(options):
    def observed(decorate):
        @decorate(**options)
        class Base:
            a: int
            seen: list = dataclasses.field(default_factory=list, compare=False)

            def __post_init__(self):
                self.seen.append(self.a)

        @decorate(**options)
        class Derived(Base):
            b: str = dataclasses.field(default="b", kw_only=True)

        base, derived = Base(1), Derived(1, b="c")
        equal = base == Base(1), base == Base(2), base == derived, derived == dataclasses.replace(derived, b="d")
        return repr(base), repr(derived), equal, Derived.__hash__ and len({derived, Derived(1, b="c"), Derived(1)})

    assert observed(records.dataclass) == observed(dataclasses.dataclass)


def test_own_methods_stay():
    @records.dataclass
    class Named:
        name: str

        def __repr__(self):
            return self.name

    assert repr(Named("x")) == "x"


def test_pickling_and_matching():
    match pickle.loads(pickle.dumps(Point(3))):
        case Point(x, y):
            assert (x, y) == (3, 0)
        case other:
            pytest.fail(repr(other))

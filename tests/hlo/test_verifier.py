import pytest

from tensorkiln import hlo
from tensorkiln.dtypes import F32
from tensorkiln.errors import InternalError
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.verifier import verify

PRELUDE = """
    two_refs {
      a = ref<f32[]> parameter(0)
      b = ref<f32[]> parameter(1)
    }
    x = f32[] parameter(0)
    cell = ref<f32[]> parameter(1)
    zero = s32[] constant(0)
    start = token token()
    stored = token store(start, cell, x)
    made = (token, ref<f32[]>) new-ref(stored, x)
    end = token get(made), index=0
    local = ref<f32[]> get(made), index=1
"""


def test_valid_effects_pass():
    computation = parse(PRELUDE + "ROOT a = f32[] load(start, cell)\nROOT b = f32[] load(end, local)\nEFFECTS end")
    verify(computation)
    assert len(computation.results) == 2


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("ROOT y = f32[] load(stored, cell)", "off the chain"),
        ("fork = token store(start, cell, x); ROOT y = f32[] load(fork, cell); EFFECTS end", "off the chain"),
        ("other = token token(); ROOT y = f32[] load(other, cell); EFFECTS end", "off the chain"),
        ("ROOT y = f32[] load(stored, local); EFFECTS end", "before its ref"),
        ("ROOT y = f32[] load(x, cell)", "lacks a token"),
        ("EFFECTS x", "is no token"),
        ("ROOT local; EFFECTS end", "cannot be a result"),
        ("ROOT made; EFFECTS end", "cannot be a result"),
        ("ROOT y = f32[] get(x), index=0", "whole tuple"),
        (
            "c = (token) conditional(start, zero, cell, cell), branches=[@two_refs]; t = token get(c), index=0; "
            "EFFECTS t",
            "one ref twice",
        ),
    ],
)
def test_broken_invariants_are_named(lines, complaint):
    with pytest.raises(InternalError, match=complaint):
        verify(parse(PRELUDE + lines.replace(";", "\n")))


def test_parameters_are_listed_once_also_in_nested_computations():
    x, y = (hlo.parameter(hlo.TensorType(F32)) for _ in "xy")
    with pytest.raises(InternalError, match="listed twice"):
        verify(hlo.Computation([x, x], [x]))
    with pytest.raises(InternalError, match="is not listed"):
        verify(hlo.Computation([y], hlo.call(hlo.Computation([x], [x + y]), y)))

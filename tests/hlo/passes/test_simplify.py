import pytest
from support.hlo_testing import assert_rewrites, assert_unchanged

from tensorkiln.hlo.passes.cse import merge_common_subexpressions
from tensorkiln.hlo.passes.simplify import simplify

REWRITES = {
    "transposes merge in the right order": (
        """
        x = f32[2,3,4] parameter(0)
        a = f32[3,2,4] transpose(x), permutation=[1,0,2]
        ROOT b = f32[3,4,2] transpose(a), permutation=[0,2,1]
        """,
        """
        x = f32[2,3,4] parameter(0)
        ROOT b = f32[3,4,2] transpose(x), permutation=[1,2,0]
        """,
    ),
    "adjacent slices join again": (
        """
        x = f32[4,5] parameter(0)
        a = f32[2,1] slice(x), starts=[0,1], steps=[2,1], stops=[4,2]
        b = f32[2,2] slice(x), starts=[0,2], steps=[2,1], stops=[4,4]
        ROOT c = f32[2,3] concatenate(a, b), axis=1
        """,
        """
        x = f32[4,5] parameter(0)
        ROOT c = f32[2,3] slice(x), starts=[0,1], steps=[2,1], stops=[4,4]
        """,
    ),
    "a transpose of unit axes is a reshape": (
        """
        x = f32[1,3,4] parameter(0)
        ROOT a = f32[3,1,4] transpose(x), permutation=[1,0,2]
        """,
        """
        x = f32[1,3,4] parameter(0)
        ROOT a = f32[3,1,4] reshape(x)
        """,
    ),
    "constants fold, and a uniform one is a scalar": (
        """
        a = s32[2] constant([1,2])
        b = s32[2] constant([3,2])
        ROOT c = s32[2] add(a, b)
        """,
        """
        four = s32[] constant(4)
        ROOT c = s32[2] broadcast(four), axes=[]
        """,
    ),
    "arithmetic comes before a broadcast": (
        """
        x = f32[3] parameter(0)
        a = f32[5,3] broadcast(x), axes=[1]
        ROOT b = f32[5,3] exp(a)
        """,
        """
        x = f32[3] parameter(0)
        b = f32[3] exp(x)
        ROOT a = f32[5,3] broadcast(b), axes=[1]
        """,
    ),
    "a slice of a concatenation is a slice of one piece": (
        """
        x = f32[4] parameter(0)
        y = f32[6] parameter(1)
        both = f32[10] concatenate(x, y), axis=0
        ROOT part = f32[2] slice(both), starts=[5], stops=[9], steps=[2]
        """,
        """
        x = f32[4] parameter(0)
        y = f32[6] parameter(1)
        ROOT part = f32[2] slice(y), starts=[1], stops=[4], steps=[2]
        """,
    ),
    "a check that holds goes": (
        """
        start = token token()
        yes = pred[] constant(true)
        checked = token check(start, yes), error="InvalidArgumentError", message=["no"]
        ROOT yes
        EFFECTS checked
        """,
        "ROOT yes = pred[] constant(true)",
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrite(name):
    assert_rewrites(simplify, *REWRITES[name])


def test_adding_zero_stays_because_it_changes_negative_zero():
    text = """
        x = f32[] parameter(0)
        zero = f32[] constant(0.0)
        ROOT y = f32[] add(x, zero)
    """
    assert_unchanged(simplify, text)


@pytest.mark.parametrize("second", ["starts=[0,2], stops=[2,3]", "starts=[1,1], stops=[3,2]"])
def test_slices_that_are_not_adjacent_stay_apart(second):
    text = f"""
        x = f32[4,5] parameter(0)
        a = f32[2,1] slice(x), starts=[0,0], steps=[1,1], stops=[2,1]
        b = f32[2,1] slice(x), steps=[1,1], {second}
        ROOT c = f32[2,2] concatenate(a, b), axis=1
    """
    assert_unchanged(simplify, text)


def test_equal_instructions_merge_but_parameters_do_not():
    before = """
        x = f32[3] parameter(0)
        y = f32[3] parameter(1)
        a = f32[3] add(x, y)
        b = f32[3] add(x, y)
        ROOT c = f32[3] multiply(a, b)
    """
    after = """
        x = f32[3] parameter(0)
        y = f32[3] parameter(1)
        a = f32[3] add(x, y)
        ROOT c = f32[3] multiply(a, a)
    """
    assert_rewrites(merge_common_subexpressions, before, after)

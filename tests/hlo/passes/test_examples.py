"""What each pass makes of a small program, and the nearest program that it leaves alone."""

from dataclasses import replace
from typing import NamedTuple

import pytest
from support.hlo_testing import assert_rewrites, assert_unchanged

from tensorkiln.backends.cpu.passes import cpu_pipeline
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.passes import sharing
from tensorkiln.hlo.passes.invariants import split_weights
from tensorkiln.hlo.printer import to_text
from tensorkiln.support import target

PASSES = {x.name: x.run for x in cpu_pipeline(replace(target.AVX2, l2_bytes=4096), "philox").passes}


class Example(NamedTuple):
    name: str  # of the pass
    title: str
    before: str
    after: str
    nearest: str | dict[str, str]  # a program, or the edits that make it of `before`


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    monkeypatch.setattr(sharing, "_MAX_PIECES", 2)
    monkeypatch.setattr(sharing, "_MIN_VARIANTS", 2)


EXAMPLES = [
    Example(
        "expand-strings",
        "strings are compared and added by routines, and only the empty one stays a literal",
        """
        x = string[4] parameter(0)
        a = string[] constant("a")
        b = string[4] broadcast(a), axes=[]
        c = string[4] add(x, b)
        ROOT d = pred[4] compare(c, x), direction="eq"
        """,
        """
        x = string[4] parameter(0)
        a = string[1] constant(["a"])
        b = string[] reshape(a)
        c = string[4] join-strings(x, b), separator=#
        order = s8[4] compare-strings(c, x)
        zero = s8[] constant(0)
        zeros = s8[4] broadcast(zero), axes=[]
        ROOT d = pred[4] compare(order, zeros), direction="eq"
        """,
        """
        x = string[4] parameter(0)
        empty = string[] constant("")
        ROOT y = string[1] broadcast(empty), axes=[]
        """,
    ),
    Example(
        "forward-loads",
        "a load gets what was stored, but not in another ref",
        """
        a = ref<f32[]> parameter(0)
        b = ref<f32[]> parameter(1)
        x = f32[] parameter(2)
        start = token token()
        stored = token store(start, a, x)
        ROOT y = f32[] load(stored, a)
        EFFECTS stored
        """,
        """
        v0 = ref<f32[]> parameter(0)
        v1 = ref<f32[]> parameter(1)
        v2 = f32[] parameter(2)
        v3 = token token()
        v4 = token store(v3, v0, v2)
        ROOT v2
        EFFECTS v4
        """,
        {"ROOT y = f32[] load(stored, a)": "ROOT y = f32[] load(start, b)"},
    ),
    Example(
        "dce",
        "loop state that nothing uses goes",
        """
        test {
          i = s32[] parameter(0)
          x = f32[] parameter(1)
          step = s32[] parameter(2)
          ROOT more = pred[] compare(i, step), direction="lt"
        }
        body {
          i = s32[] parameter(0)
          x = f32[] parameter(1)
          step = s32[] parameter(2)
          size = s32[] abs(step)
          next = s32[] add(i, size)
          y = f32[] negate(x)
          ROOT next, y
        }
        i = s32[] parameter(0)
        x = f32[] parameter(1)
        step = s32[] parameter(2)
        start = token token()
        loop = (token, s32[], f32[]) while(start, i, x, step), body=@body, condition=@test
        end = token get(loop), index=0
        ROOT last = s32[] get(loop), index=1
        EFFECTS end
        """,
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          v2 = s32[] abs(v1)
          ROOT v3 = s32[] add(v0, v2)
        }
        f1 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          ROOT v2 = pred[] compare(v0, v1), direction="lt"
        }
        v0 = s32[] parameter(0)
        v1 = f32[] parameter(1)
        v2 = s32[] parameter(2)
        v3 = token token()
        v4 = (token, s32[]) while(v3, v0, v2), body=@f0, condition=@f1
        v5 = token get(v4), index=0
        ROOT v6 = s32[] get(v4), index=1
        EFFECTS v5
        """,
        {"ROOT last = s32[] get(loop), index=1": "ROOT last = f32[] get(loop), index=2"},
    ),
    Example(
        "hoist",
        "what needs no loop state is computed before the loop",
        """
        test {
          i = s32[] parameter(0)
          x = f32[] parameter(1)
          step = s32[] parameter(2)
          ROOT more = pred[] compare(i, step), direction="lt"
        }
        body {
          i = s32[] parameter(0)
          x = f32[] parameter(1)
          step = s32[] parameter(2)
          size = s32[] abs(step)
          next = s32[] add(i, size)
          y = f32[] negate(x)
          ROOT next, y
        }
        i = s32[] parameter(0)
        x = f32[] parameter(1)
        step = s32[] parameter(2)
        start = token token()
        loop = (token, s32[], f32[]) while(start, i, x, step), body=@body, condition=@test
        end = token get(loop), index=0
        ROOT last = s32[] get(loop), index=1
        EFFECTS end
        """,
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = f32[] parameter(1)
          v2 = s32[] parameter(2)
          v3 = s32[] parameter(3)
          v4 = s32[] add(v0, v3)
          v5 = f32[] negate(v1)
          ROOT v4, v5
        }
        f1 {
          v0 = s32[] parameter(0)
          v1 = f32[] parameter(1)
          v2 = s32[] parameter(2)
          v3 = s32[] parameter(3)
          ROOT v4 = pred[] compare(v0, v2), direction="lt"
        }
        v0 = s32[] parameter(0)
        v1 = f32[] parameter(1)
        v2 = s32[] parameter(2)
        v3 = token token()
        v4 = s32[] abs(v2)
        v5 = (token, s32[], f32[]) while(v3, v0, v1, v2, v4), body=@f0, condition=@f1
        v6 = token get(v5), index=0
        ROOT v7 = s32[] get(v5), index=1
        EFFECTS v6
        """,
        {"size = s32[] abs(step)": "size = s32[] maximum(i, step)"},
    ),
    Example(
        "trim-captures",
        "a branch takes only what it uses",
        """
        branch {
          x = f32[] parameter(0)
          y = f32[] parameter(1)
          ROOT z = f32[] add(x, x)
        }
        index = s32[] parameter(0)
        x = f32[] parameter(1)
        y = f32[] parameter(2)
        start = token token()
        taken = (token, f32[]) conditional(start, index, x, y), branches=[@branch]
        end = token get(taken), index=0
        ROOT z = f32[] get(taken), index=1
        EFFECTS end
        """,
        """
        f0 {
          v0 = f32[] parameter(0)
          ROOT v1 = f32[] add(v0, v0)
        }
        v0 = s32[] parameter(0)
        v1 = f32[] parameter(1)
        v2 = f32[] parameter(2)
        v3 = token token()
        v4 = (token, f32[]) conditional(v3, v0, v1), branches=[@f0]
        v5 = token get(v4), index=0
        ROOT v6 = f32[] get(v4), index=1
        EFFECTS v5
        """,
        {"ROOT z = f32[] add(x, x)": "ROOT z = f32[] add(x, y)"},
    ),
    Example(
        "cse",
        "open sizes merge only if they are sure to be equal",
        """
        x = f32[] parameter(0)
        a = f32[{n0}] broadcast(x), axes=[]
        b = f32[{n0}] broadcast(x), axes=[]
        ROOT a, b
        """,
        """
        v0 = f32[] parameter(0)
        v1 = f32[{n0}] broadcast(v0), axes=[]
        ROOT v1, v1
        """,
        {"b = f32[{n0}] broadcast(x), axes=[]": "b = f32[{n1}] broadcast(x), axes=[]"},
    ),
    Example(
        "simplify",
        "a slice of a concatenation that is sure to lie in one piece",
        """
        x = f32[{n0}] parameter(0)
        y = f32[{n1+2}] parameter(1)
        both = f32[{n1+n0+2}] concatenate(x, y), axis=0
        ROOT part = f32[2] slice(both), starts=[{n0}], stops=[{n0+2}], steps=[1]
        """,
        """
        v0 = f32[{n0}] parameter(0)
        v1 = f32[{n1+2}] parameter(1)
        ROOT v2 = f32[2] slice(v1), starts=[0], steps=[1], stops=[2]
        """,
        {"starts=[{n0}], stops=[{n0+2}]": "starts=[0], stops=[2]"},
    ),
    Example(
        "inline-and-drop-empty",
        "only what is sure to be empty is dropped",
        """
        x = f32[{n0}] parameter(0)
        y = f32[0] parameter(1)
        ROOT both = f32[{n0}] concatenate(x, y), axis=0
        """,
        """
        v0 = f32[{n0}] parameter(0)
        v1 = f32[0] parameter(1)
        ROOT v0
        """,
        {
            "y = f32[0] parameter(1)": "y = f32[{n1}] parameter(1)",
            "ROOT both = f32[{n0}] concatenate(x, y), axis=0": "ROOT both = f32[{n1+n0}] concatenate(x, y), axis=0",
        },
    ),
    Example(
        "inline-and-drop-empty",
        "a call is inlined, and a fusion is not",
        """
        twice {
          x = f32[3] parameter(0)
          ROOT y = f32[3] add(x, x)
        }
        x = f32[3] parameter(0)
        ROOT y = f32[3] call(x), body=@twice
        """,
        """
        v0 = f32[3] parameter(0)
        ROOT v1 = f32[3] add(v0, v0)
        """,
        {"ROOT y = f32[3] call(x), body=@twice": "ROOT y = f32[3] fusion(x), body=@twice"},
    ),
    Example(
        "lower-for-target",
        "a dot gets a kernel and a packed right side",
        """
        x = f32[{n0},4] parameter(0)
        w = f32[4,32] parameter(1), weight=true
        ROOT y = f32[{n0},32] dot(x, w)
        """,
        """
        v0 = f32[{n0},4] parameter(0)
        v1 = f32[4,32] parameter(1), weight=true
        v2 = f32[4,2,16] reshape(v1)
        v3 = f32[2,4,16] transpose(v2), permutation=[1,0,2]
        ROOT v4 = f32[{n0},32] contraction(v0, v3), accumulator=f32, algorithm="tiled", \
            left=[[{n0},4],[4,1],0,0,0], right=[[4,32],[16,1],0,16,64]
        """,
        {
            "w = f32[4,32] parameter(1), weight=true": "w = f32[{n0},4] parameter(1)",
            "ROOT y = f32[{n0},32] dot(x, w)": "ROOT y = f32[{n0},4] multiply(x, w)",
        },
    ),
    Example(
        "lower-for-target",
        "a long reduction gets two stages",
        """
        sum {
          a = s32[] parameter(0)
          b = s32[] parameter(1)
          ROOT c = s32[] add(a, b)
        }
        x = s32[16384] parameter(0)
        zero = s32[] constant(0)
        ROOT total = s32[] reduce(x, zero), axes=[0], reducer=@sum
        """,
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          ROOT v2 = s32[] add(v0, v1)
        }
        v0 = s32[16384] parameter(0)
        v1 = s32[1,16384,1] reshape(v0)
        v2 = s32[1,4,4096,1] reshape(v1)
        v3 = s32[] constant(0)
        v4 = s32[1,4,1] reduce(v2, v3), axes=[2], reducer=@f0
        v5 = s32[1,1] reduce(v4, v3), axes=[1], reducer=@f0
        ROOT v6 = s32[] reshape(v5)
        """,
        {"x = s32[16384] parameter(0)": "x = s32[16383] parameter(0)"},
    ),
    Example(
        "split-wide-concatenates",
        "many pieces become updates",
        """
        x = f32[{n0}] parameter(0)
        y = f32[1] parameter(1)
        ROOT all = f32[{n0+2}] concatenate(y, x, y), axis=0
        """,
        """
        v0 = f32[{n0}] parameter(0)
        v1 = f32[1] parameter(1)
        v2 = f32[] constant(0.0)
        v3 = f32[{n0+2}] broadcast(v2), axes=[]
        v4 = s64[] constant(0)
        v5 = f32[{n0+2}] dynamic-update-slice(v3, v1, v4)
        v6 = s64[] constant(1)
        v7 = f32[{n0+2}] dynamic-update-slice(v5, v0, v6)
        v8 = s64[] sizes(), values=[{n0+1}]
        ROOT v9 = f32[{n0+2}] dynamic-update-slice(v7, v1, v8)
        """,
        {"ROOT all = f32[{n0+2}] concatenate(y, x, y), axis=0": "ROOT all = f32[{n0+1}] concatenate(y, x), axis=0"},
    ),
    Example(
        "fusion",
        "a value that is read many times gets a kernel of its own",
        """
        x = f32[3] parameter(0)
        y = f32[{n0},3] parameter(1)
        a = f32[3] exp(x)
        b = f32[{n0},3] broadcast(a), axes=[1]
        ROOT c = f32[{n0},3] multiply(b, y)
        """,
        """
        f0 {
          v0 = f32[3] parameter(0)
          ROOT v1 = f32[3] exp(v0)
        }
        f1 {
          v0 = f32[3] parameter(0)
          v1 = f32[{n0},3] parameter(1)
          v2 = f32[{n0},3] broadcast(v0), axes=[1]
          ROOT v3 = f32[{n0},3] multiply(v2, v1)
        }
        v0 = f32[3] parameter(0)
        v1 = f32[{n0},3] parameter(1)
        v2 = f32[3] fusion(v0), body=@f0
        ROOT v3 = f32[{n0},3] fusion(v2, v1), body=@f1
        """,
        """
        x = f32[{n0},3] parameter(0)
        ROOT y = f32[{3*n0}] reshape(x)
        """,
    ),
    Example(
        "block-rows",
        "kernels that need whole rows go block by block, but not whole columns",
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          ROOT v2 = s32[] add(v0, v1)
        }
        f1 {
          v0 = s32[{4*n0},512] parameter(0)
          v1 = s32[] constant(0)
          ROOT v2 = s32[{4*n0}] reduce(v0, v1), axes=[1], reducer=@f0
        }
        f2 {
          v0 = s32[{4*n0}] parameter(0)
          v1 = s32[{4*n0},512] parameter(1)
          v2 = s32[{4*n0},512] broadcast(v0), axes=[0]
          ROOT v3 = s32[{4*n0},512] subtract(v1, v2)
        }
        v0 = s32[{4*n0},512] parameter(0)
        v1 = s32[{4*n0}] fusion(v0), body=@f1
        ROOT v2 = s32[{4*n0},512] fusion(v1, v0), body=@f2
        """,
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          ROOT v2 = s32[] add(v0, v1)
        }
        f1 {
          v0 = s32[2,512] parameter(0)
          v1 = s32[] constant(0)
          ROOT v2 = s32[2] reduce(v0, v1), axes=[1], reducer=@f0
        }
        f2 {
          v0 = s32[2] parameter(0)
          v1 = s32[2,512] parameter(1)
          v2 = s32[2,512] broadcast(v0), axes=[0]
          ROOT v3 = s32[2,512] subtract(v1, v2)
        }
        f3 {
          v0 = s32[2,512] parameter(0)
          v1 = s32[2] fusion(v0), body=@f1
          ROOT v2 = s32[2,512] fusion(v1, v0), body=@f2
        }
        v0 = s32[{4*n0},512] parameter(0)
        v1 = s32[{2048*n0}] map(v0), body=@f3, height=2, mapped=[true], rows={4*n0}
        ROOT v2 = s32[{4*n0},512] reshape(v1)
        """,
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          ROOT v2 = s32[] add(v0, v1)
        }
        f1 {
          v0 = s32[{4*n0},512] parameter(0)
          v1 = s32[] constant(0)
          ROOT v2 = s32[512] reduce(v0, v1), axes=[0], reducer=@f0
        }
        f2 {
          v0 = s32[512] parameter(0)
          v1 = s32[{4*n0},512] parameter(1)
          v2 = s32[{4*n0},512] broadcast(v0), axes=[1]
          ROOT v3 = s32[{4*n0},512] subtract(v1, v2)
        }
        v0 = s32[{4*n0},512] parameter(0)
        v1 = s32[512] fusion(v0), body=@f1
        ROOT v2 = s32[{4*n0},512] fusion(v1, v0), body=@f2
        """,
    ),
    Example(
        "merge-fusions",
        "a kernel that reads a result in order joins the one that makes it",
        """
        f0 {
          v0 = f32[300] parameter(0)
          ROOT v1 = f32[300] exp(v0)
        }
        f1 {
          v0 = f32[300] parameter(0)
          ROOT v1 = f32[300] negate(v0)
        }
        v0 = f32[300] parameter(0)
        v1 = f32[300] fusion(v0), body=@f0
        v2 = f32[300] fusion(v1), body=@f1
        ROOT v1, v2
        """,
        """
        f0 {
          v0 = f32[300] parameter(0)
          v1 = f32[300] exp(v0)
          v2 = f32[300] negate(v1)
          ROOT v1, v2
        }
        v0 = f32[300] parameter(0)
        v1 = (f32[300], f32[300]) fusion(v0), body=@f0
        v2 = f32[300] get(v1), index=0
        v3 = f32[300] get(v1), index=1
        ROOT v2, v3
        """,
        """
        f0 {
          v0 = f32[300] parameter(0)
          ROOT v1 = f32[300] exp(v0)
        }
        f1 {
          v0 = f32[300] parameter(0)
          v1 = f32[300] reverse(v0), axes=[0]
          ROOT v2 = f32[300] negate(v1)
        }
        v0 = f32[300] parameter(0)
        v1 = f32[300] fusion(v0), body=@f0
        v2 = f32[300] fusion(v1), body=@f1
        ROOT v1, v2
        """,
    ),
    Example(
        "share-fusions",
        "fusions that differ only in a constant get one body",
        """
        f0 {
          v0 = f32[] parameter(0)
          v1 = f32[] constant(2.0)
          ROOT v2 = f32[] multiply(v0, v1)
        }
        f1 {
          v0 = f32[] parameter(0)
          v1 = f32[] constant(3.0)
          ROOT v2 = f32[] multiply(v0, v1)
        }
        v0 = f32[] parameter(0)
        v1 = f32[] fusion(v0), body=@f0
        v2 = f32[] fusion(v0), body=@f1
        ROOT v1, v2
        """,
        """
        f0 {
          v0 = f32[] parameter(0)
          v1 = f32[1] parameter(1)
          v2 = f32[] reshape(v1)
          ROOT v3 = f32[] multiply(v0, v2)
        }
        v0 = f32[] parameter(0)
        v1 = f32[1] constant([2.0])
        v2 = f32[] fusion(v0, v1), body=@f0
        v3 = f32[1] constant([3.0])
        v4 = f32[] fusion(v0, v3), body=@f0
        ROOT v2, v4
        """,
        """
        f0 {
          v0 = f32[] parameter(0)
          v1 = f32[] constant(2.0)
          ROOT v2 = f32[] multiply(v0, v1)
        }
        f1 {
          v0 = f32[] parameter(0)
          v1 = f32[] constant(3.0)
          ROOT v2 = f32[] add(v0, v1)
        }
        v0 = f32[] parameter(0)
        v1 = f32[] fusion(v0), body=@f0
        v2 = f32[] fusion(v0), body=@f1
        ROOT v1, v2
        """,
    ),
    Example(
        "sink-widening",
        "a row is picked before it is widened, but a conversion that rounds stays where it is",
        """
        table = f16[128,64] parameter(0)
        row = s32[] parameter(1)
        wide = f32[128,64] convert(table)
        ROOT picked = f32[1,64] dynamic-slice(wide, row, row)
        """,
        """
        table = f16[128,64] parameter(0)
        row = s32[] parameter(1)
        picked = f16[1,64] dynamic-slice(table, row, row)
        ROOT wide = f32[1,64] convert(picked)
        """,
        {"f16[128,64]": "f64[128,64]"},
    ),
    Example(
        "merge-sums",
        "sums down the columns of one tensor share a pass, but sums of rows do not",
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          ROOT v2 = s32[] add(v0, v1)
        }
        x = s32[256,256] parameter(0)
        zero = s32[] constant(0)
        squares = s32[256,256] multiply(x, x)
        a = s32[256] reduce(x, zero), axes=[0], reducer=@f0
        b = s32[256] reduce(squares, zero), axes=[0], reducer=@f0
        ROOT a, b
        """,
        """
        f0 {
          v0 = s32[] parameter(0)
          v1 = s32[] parameter(1)
          v2 = s32[] parameter(2)
          v3 = s32[] parameter(3)
          v4 = s32[] add(v0, v2)
          v5 = s32[] add(v1, v3)
          ROOT v4, v5
        }
        x = s32[256,256] parameter(0)
        zero = s32[] constant(0)
        squares = s32[256,256] multiply(x, x)
        both = (s32[256], s32[256]) reduce(x, squares, zero, zero), axes=[0], reducer=@f0
        a = s32[256] get(both), index=0
        b = s32[256] get(both), index=1
        ROOT a, b
        """,
        {"axes=[0]": "axes=[1]"},
    ),
    Example(
        "chain-kernels",
        "products take turns if L2 cannot hold what lies between them",
        """
        f0 {
          v0 = f32[256,8] parameter(0)
          v1 = f32[8,8] parameter(1)
          ROOT v2 = f32[256,8] contraction(v0, v1), accumulator=f32, algorithm="tiled", \
            left=[[256,8],[8,1],0,0,0], right=[[8,8],[8,1],0,0,0]
        }
        v0 = f32[256,8] parameter(0)
        v1 = f32[8,8] parameter(1)
        v2 = f32[8,8] parameter(2)
        v3 = f32[256,8] fusion(v0, v1), body=@f0
        ROOT v4 = f32[256,8] fusion(v3, v2), body=@f0
        """,
        """
        f0 {
          v0 = f32[256,8] parameter(0)
          v1 = f32[8,8] parameter(1)
          ROOT v2 = f32[256,8] contraction(v0, v1), accumulator=f32, algorithm="tiled", \
            left=[[256,8],[8,1],0,0,0], right=[[8,8],[8,1],0,0,0]
        }
        f1 {
          v0 = f32[256,8] parameter(0)
          v1 = f32[8,8] parameter(1)
          v2 = f32[8,8] parameter(2)
          v3 = f32[256,8] fusion(v0, v1), body=@f0
          ROOT v4 = f32[256,8] fusion(v3, v2), body=@f0
        }
        v0 = f32[256,8] parameter(0)
        v1 = f32[8,8] parameter(1)
        v2 = f32[8,8] parameter(2)
        ROOT v3 = f32[256,8] chain(v0, v1, v2), body=@f1
        """,
        {"256": "64"},
    ),
]
each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda x: f"{x.name}: {x.title}")


@each_example
def test_a_pass_rewrites(example):
    for sizes in ((5, 3), (0, 1)):
        assert_rewrites(PASSES[example.name], example.before, example.after, sizes=sizes)


@each_example
def test_the_nearest_program_stays(example):
    text = example.nearest
    if isinstance(text, dict):
        text = example.before
        for old, new in example.nearest.items():
            text = text.replace(old, new)
    assert_unchanged(PASSES[example.name], text)


def test_every_pass_has_an_example():
    tested_apart = {"rng-bit-generator-expander", "fft-expander", "routine-expander", "expand-complex", "split-weights"}
    assert {x.name for x in EXAMPLES} == PASSES.keys() - tested_apart


def test_what_needs_only_weights_is_split_off_unless_its_size_is_open():
    before = """
        w = f32[3] parameter(0), weight=true
        a = f32[3] exp(w)
        b = f32[{n0},3] broadcast(a), axes=[1]
        ROOT c = f32[{n0},3] negate(b)
    """
    weights = """
        w = f32[3] parameter(0), weight=true
        ROOT a = f32[3] exp(w)
    """
    request = """
        a = f32[3] parameter(0), weight=true
        b = f32[{n0},3] broadcast(a), axes=[1]
        ROOT c = f32[{n0},3] negate(b)
    """
    assert [*map(to_text, split_weights(parse(before)))] == [to_text(parse(x)) for x in (weights, request)]

import subprocess
import sys

import numpy as np
import pytest
from support.hlo_testing import assert_equivalent, assert_rewrites

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, I32, U32, U64
from tensorkiln.errors import InvalidArgumentError, OpError
from tensorkiln.hlo import RefType, TensorType
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.printer import to_text


def program_with_every_kind_of_attribute():
    def run(x, total, n):
        with hlo.origin(hlo.Origin('odd "name"\n// \udcff', "Op")):
            hlo.check(n < 100, 'too "large": ', n, ", really")

        def step(i, items):
            hlo.store(total, hlo.load(total) + hlo.reduce_sum(x))
            return hlo.list_set(items, i, x * hlo.convert(i, F32))

        (items,) = hlo.for_loop(3, step, [hlo.list_new(x.type, 3)])
        (chosen,) = hlo.cond(n > 0, lambda: hlo.reverse(x, [0]), lambda: hlo.iota(F32, x.shape, 1))
        pooled = hlo.reduce_window([x], [-np.inf], hlo.maximum, [2, 2], padding=[(1, 0), (0, 1)])
        return [items, chosen, *pooled, *hlo.top_k(hlo.scan(x, 1, hlo.add, reverse=True), 2), x, x]

    return hlo.trace(run, TensorType(F32, (2, 3)), RefType(TensorType(F32)), TensorType(I32))


@pytest.mark.parametrize("origins", [False, True])
def test_text_reads_back(origins):
    original = program_with_every_kind_of_attribute()
    text = to_text(original, origins=origins)
    assert ("origin=" in text) == origins
    assert to_text(parse(text), origins=origins) == text
    assert_equivalent(original, parse(text))


def test_text_depends_on_structure_alone():
    assert to_text(program_with_every_kind_of_attribute()) == to_text(program_with_every_kind_of_attribute())
    scalar = TensorType(F32)
    texts = {to_text(hlo.trace(f, scalar, scalar)) for f in (lambda x, y: x - y, lambda x, y: y - x, lambda x, y: x)}
    assert len(texts) == 3


def test_weights_and_tuple_types_read_back():
    state = hlo.parameter(TensorType(U64, (2,)), weight=True)
    text = to_text(hlo.Computation([state], hlo.rng_bit_generator(state, "philox", U32, [3])))
    assert parse(text).parameters[0].weight
    assert to_text(parse(text)) == text


def read_back(array):
    (result,) = parse(to_text(hlo.Computation([], [hlo.constant(array)]))).results
    assert (result.dtype, result.shape) == (array.dtype, array.shape)
    return result.value


@pytest.mark.parametrize("dtype", sorted(dtypes.NUMBERS, key=str), ids=str)
def test_constants_keep_every_bit(dtype):
    rng = np.random.default_rng(0)
    arrays = [np.frombuffer(rng.bytes(size * dtype.itemsize), dtype) for size in [0, 100] + [3] * 50]
    arrays += [np.full(dtype.itemsize, byte, np.uint8).view(dtype).reshape(()) for byte in (0, 255)]
    if dtype in dtypes.FLOATS:
        arrays.append(np.array([[-0.0, np.inf], [np.nan, dtypes.finfo(dtype).smallest_subnormal]], dtype).T)
    for array in arrays:
        assert read_back(array).tobytes() == array.tobytes()


@pytest.mark.parametrize("array", [np.array([b'a"\\', b"", b"\xff\n\0"], object), np.array([[True, False]])])
def test_strings_and_booleans_read_back(array):
    assert read_back(array).tolist() == array.tolist()


SWAP = """
    x = f32[2,2] parameter(0)  // any names will do
    ROOT swapped = f32[2,2] transpose(x), permutation=[1,0]
"""


def test_short_form():
    assert to_text(parse(SWAP)) == "v0 = f32[2,2] parameter(0)\nROOT v1 = f32[2,2] transpose(v0), permutation=[1,0]\n"


def test_a_wrong_expectation_fails_even_if_the_pass_meets_it():
    wrong = "ROOT x = f32[2,2] parameter(0)"
    with pytest.raises(AssertionError, match="Not equal"):
        assert_rewrites(lambda _: parse(wrong), SWAP, wrong)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("y = f32[2] frobnicate(x)", "unknown opcode 'frobnicate'"),
        ("y = f32[2] negate(z)", "unknown value 'z'"),
        ("y = f33[2] negate(x)", "unknown type 'f33'"),
        ("y = f32[3] negate(x)", r"declared as f32\[3\], but is f32\[2\]"),
        ("x = f32[2] negate(x)", "defined twice"),
        ("y = f32[2] parameter(0)", "parameter 0 is defined twice"),
        ("y = f32[2] parameter(2)", "without gaps"),
        ("y = f32[2] negate(x", r"expected '\)'"),
        ("y = f32[2] negate(x) x", "unexpected 'x'"),
        ("y = f32[2] reverse(x), axes=[1]", "below the rank 1"),
        ("y = f32[2] reverse(x)", "axes"),
        ("y = f32[2] call(x), body=@nowhere", "unknown computation"),
        ("y = f32[2] constant([1,2,3])", "size 3"),
        ("f {", "'f' is not closed"),
    ],
)
def test_bad_text_is_refused_with_its_line(line, complaint):
    with pytest.raises(InvalidArgumentError, match=f"line 2: .*{complaint}"):
        parse(f"x = f32[2] parameter(0)\n{line}")


def test_damaged_text_raises_nothing_but_op_errors():
    text, rng = to_text(program_with_every_kind_of_attribute(), origins=True), np.random.default_rng(0)
    refused = 0
    for start, length in zip(rng.integers(len(text), size=150), rng.integers(1, 9, size=150)):
        try:
            parse(text[:start] + text[start + length :])
        except OpError:
            refused += 1
    assert refused > 100


def test_a_fresh_process_can_read_a_routine():
    text = "x = string[2] parameter(0)\nROOT y = u8[2,3] read-raw(x), count=3, is_big_endian=false, number_dtype=u8"
    subprocess.run([sys.executable, "-c", f"from tensorkiln.hlo.parser import parse; parse({text!r})"], check=True)

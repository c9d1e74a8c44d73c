import numpy as np
import pytest
from support.hlo_testing import assert_equivalent

from tensorkiln import hlo
from tensorkiln.dtypes import U8, U16, U32, U64
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import TensorType, rng
from tensorkiln.hlo.passes.rng import expand_rng

TOP = 2**64 - 1


def generate(algorithm, state, dtype, shape):
    state = np.array(state, U64)
    program = hlo.trace(lambda s: hlo.rng_bit_generator(s, algorithm, dtype, shape), TensorType(U64, state.shape))
    return [x.tolist() for x in hlo.evaluate(program, [state])]


# The known answers of the Random123 library: zeros, ones, and the digits of pi.
@pytest.mark.parametrize(
    ("algorithm", "state", "words"),
    [
        ("philox", [0, 0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ("philox", [TOP, TOP, TOP], [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            "philox",
            [0x299F31D0_A4093822, 0x85A308D3_243F6A88, 0x03707344_13198A2E],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
        ("threefry", [0, 0], [0x6B200159, 0x99BA4EFE]),
        ("threefry", [TOP, TOP], [0x1CB996FC, 0xBB002BE7]),
        ("threefry", [0x03707344_13198A2E, 0x85A308D3_243F6A88], [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_known_answers(algorithm, state, words):
    assert generate(algorithm, state, U32, [len(words)])[1] == words
    assert generate(algorithm, state, U64, [])[1] == words[0] | words[1] << 32
    assert generate(algorithm, state, U16, [2])[1] == [word & 0xFFFF for word in words[:2]]
    assert generate(algorithm, state, U8, [1])[1] == [words[0] & 0xFF]


@pytest.mark.parametrize("counter", [2**32 - 2, 2**64 - 1, 2**96 - 3, 2**128 - 2])
@pytest.mark.parametrize("dtype", [U32, U64])
def test_the_counter_carries_through_every_word(counter, dtype):
    stream = rng.Stream(*(hlo.constant(word, U64) for word in (0, counter & TOP, counter >> 64)))
    words = hlo.evaluate(hlo.Computation([], stream.counters(hlo.iota(dtype, [5]))), [])
    found = [sum(int(word) << 32 * place for place, word in enumerate(column)) for column in zip(*words)]
    assert found == [(counter + offset) % 2**128 for offset in range(5)]


def test_offsets_widen_when_they_must():
    assert [rng.block_offsets(count, 256).dtype for count in (2**23, 2**25)] == [U32, U64]


def test_the_state_moves_by_the_blocks_used():
    assert generate("philox", [7, TOP, 1], U32, [9])[0] == [7, 2, 2]
    assert generate("threefry", [7, TOP], U32, [3, 5])[0] == [7, 8]
    assert generate("philox", [7, 1, 1], U32, [0, 2]) == [[7, 1, 1], []]


def draws(*requests):
    """A program that makes the first draw itself, and the others in a loop."""

    def draw(state, chosen):
        results = []
        for request in chosen:
            state, bits = hlo.rng_bit_generator(state, *request)
            results.append(hlo.reduce_sum(hlo.convert(bits, U64)))
        return [state, sum(results[1:], results[0])]

    def run(state):
        return hlo.for_loop(2, lambda _, state, total: draw(state + total, requests[1:]), draw(state, requests[:1]))

    return hlo.trace(run, TensorType(U64, (3,)))


def generators(computation):
    assert "rng-bit-generator" not in {instruction.opcode for instruction in computation.walk()}
    return {instruction.body for instruction in computation.walk() if instruction.opcode == "call"}


def test_a_module_has_one_generator_for_each_type_and_algorithm():
    same = [("philox", U32, [5]), ("philox", U32, [5]), ("default", U32, [5])]
    program = draws(*same, ("philox", U32, [6]), ("philox", U64, [5]), ("threefry", U32, [5]))
    expanded = expand_rng(program, "philox")
    assert len(generators(expanded)) == 4
    assert generators(expanded).isdisjoint(generators(expand_rng(program, "philox")))
    assert_equivalent(program, expanded)


def test_default_stands_for_the_given_algorithm():
    expanded = expand_rng(draws(*[("default", U32, [3])] * 2), "threefry")
    assert_equivalent(draws(*[("threefry", U32, [3])] * 2), expanded)


@pytest.mark.parametrize("algorithm", ["default", "twister"])
def test_default_must_stand_for_a_real_algorithm(algorithm):
    with pytest.raises(InvalidArgumentError, match=algorithm):
        expand_rng(draws(*[("philox", U32, [3])] * 2), algorithm)

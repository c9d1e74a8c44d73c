import random

import numpy as np
import pytest

from tensorkiln import hlo
from tensorkiln.dtypes import STRING
from tensorkiln.ops.text import automata, regex

CHARACTERS = ["a", "b", "k", " ", "é", ".", r"\n", r"\w", r"\W", r"\s", "[ab]", "[^a]", "[^é]", r"[]\d]", r"\p{Han}"]
ASSERTIONS = ["^", "$", r"\b", r"\B", r"\A", r"\z"]
REPEATS = ["?", "*", "+", "??", "*?", "+?", "{2}", "{0,2}", "{1,3}?", "{2,}"]
PIECES = [*(x.encode() for x in "aaabbAk \n1é日\u212a😀"), b"\xff", b"\xc3", b"\xe0\x80\x80", b"\xed\xa0\x80"]


def pattern_of(rng, depth=2):
    def part():
        if rng.random() < 0.12:
            return rng.choice(ASSERTIONS)
        is_group = depth and rng.random() < 0.25
        item = f"({rng.choice(['', '?:'])}{pattern_of(rng, depth - 1)})" if is_group else rng.choice(CHARACTERS)
        return item + rng.choice(REPEATS) * (rng.random() < 0.4)

    return "|".join("".join(part() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2, 3])))


@pytest.mark.parametrize("seed", range(4))
def test_random_patterns_agree_with_re2(seed):
    rng, compiled = random.Random(seed), 0
    texts = np.array([b"".join(rng.choices(PIECES, k=n % 12)) for n in range(60)], object)
    strings = hlo.ir.Parameter((), hlo.TensorType(STRING, texts.shape))
    for _ in range(40):
        pattern = (rng.choice(["", "", "", "(?i)", "(?ms)"]) + pattern_of(rng)).encode()
        if lower := regex._compiled_match(pattern):
            assert lower(strings).evaluate(texts).tolist() == regex._full_match(texts, pattern).tolist(), pattern
        if lower := regex._compiled_replace(pattern, rb"<\0>", True):
            compiled += 1
            assert lower(strings).evaluate(texts).tolist() == regex._replace(texts, pattern, rb"<\0>", True).tolist()
    assert compiled


@pytest.mark.parametrize(
    "pattern", [rb"a*", rb"(a*)+b", rb"a*b|a", rb"a[ab]{20}", rb"\Qa\E", rb"(a", b"\xff", b"(" * 99 + b"a" + b")" * 99]
)
def test_what_is_left_to_re2(pattern):
    assert automata.for_search(pattern) is None

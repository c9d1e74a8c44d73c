"""The string kernels against TensorFlow's, on random and malformed bytes that end at guard pages."""

import base64
import random
import sys
import unicodedata

import numpy as np
import pytest
from support import open_shapes
from support.differential import Row, _node_and_inputs, reference, tensorflow
from support.kernel_testing import guarded_backend

from tensorkiln import errors
from tensorkiln.dtypes import F32, F64, I32, I64, U64

ASCII = [*(bytes([x]) for x in b"azAZ@[`{09 \t\n\r\v\f\x1f\x7f.',,;"), b"  ", b"ab", b"aba", b"seventeen_letters"]
CHARACTERS = [x.encode() for x in "ΣΣΣσéÉßİŉǅΐﬃẞȺⱥ日\u0301\u00ad\u0345ʰ\ufffd\ud7ff\ue000𐐀𐐨😀\U0010ffff"]
MALFORMED = [*(bytes([x]) for x in bytes.fromhex("0080bfc0c1c2e0edf0f5ff")), b"\xe6\x97", b"\xf0\x9f\x98"]
MALFORMED += map(bytes.fromhex, ["e09f", "e0a0", "eda0", "f08f", "f48f", "f490"])
# On both sides of the lengths of vectors.
LENGTHS = [0, 0, 1, 2, 3, 4, 5, 8, 15, 16, 17, 23, 24, 25, 31, 32, 33, 48, 63, 64, 65, 130]
ROUNDS = 40


def text(rng, *alphabets):
    pieces = rng.choice(alphabets or [ASCII, ASCII + CHARACTERS, ASCII + CHARACTERS + MALFORMED, [b"a", b"b", b" "]])
    length = rng.choice(LENGTHS)
    return b"".join(rng.choices(pieces, k=length))[:length]


def texts(rng, count=None):
    return np.array([text(rng) for _ in range(rng.randrange(12) if count is None else count)], object)


def splits(rng, total):
    return np.array([0, *sorted(rng.choices(range(total + 1), k=rng.randrange(6))), total], I64)


def strings(rng):
    return [texts(rng)]


def few_strings(rng):
    """So that some calls have no bad one."""
    return [texts(rng, rng.randrange(3))]


def delimited(rng):
    return [texts(rng), np.array(rng.choice([b"", b"", b" ", b"a", b"\0", b",;", b"ab", b"aba", b"\xce\xa3"]), object)]


def cuts(rng):
    x = texts(rng, rng.randrange(1, 3))
    return [x, *(np.array([rng.randint(-n, n) for n in (len(s) * 3 // 4 + 1 for s in x)], I64) for _ in range(2))]


def rows_of_tokens(rng):
    return [x := texts(rng), splits(rng, len(x))]


def segments(rng):
    x = texts(rng, 2 * (rows := rng.randrange(9))).reshape(rows, 2)
    return [x, np.array([rng.randrange(3) for _ in range(rows)], I32), np.array(3, I32)]


def encoded(rng):
    digits = bytearray(base64.urlsafe_b64encode(rng.randbytes(rng.choice(LENGTHS))))
    if digits and rng.random() < 0.4:
        digits[rng.choice([-1, -2, -3, rng.randrange(len(digits))])] = rng.choice(b"=+/@[`{:,.^\0\xff\xc1")
    return [np.array([b"YQ", bytes(digits[: len(digits) - rng.choice([0, 0, 0, 1, 2, 3])])], object)]


def points(rng):
    edges = [0, 0x7F, 0x7FF, 0xD7FF, 0xDFFF, 0xFFFF, 0x10FFFF, -2]
    x = np.array([rng.choice(edges) + rng.randrange(2) for _ in range(rng.randrange(8))], I32)
    return [x, splits(rng, len(x))]


def numbers(dtype):
    def draw(rng):
        bits = np.frombuffer(rng.randbytes(64 * dtype.itemsize), dtype)
        if dtype.kind != "f":
            return [bits >> np.arange(64, dtype=dtype) % (8 * dtype.itemsize)]
        # Many of these lie halfway between two decimals.
        ties = [rng.randint(-(2**23), 2**23) * 2.0 ** rng.randint(-30, 30) for _ in range(64)]
        return [np.concatenate([bits[~(abs(bits) < np.finfo(dtype).tiny)], np.array([*ties, -0.0, 0.5, 2.5], dtype)])]

    return draw


def ngrams(widths, padding, separator="|"):
    pads = {"left_pad": "<<", "right_pad": ">", "preserve_short_sequences": padding > 0}
    return (
        "StringNGrams",
        rows_of_tokens,
        {"ngram_widths": widths, "pad_width": padding, "separator": separator, **pads},
    )


def decoding(op, draw, errors, **attrs):
    return op, draw, {"input_encoding": "UTF-8", "errors": errors, **attrs}


CONTROLS = {"replace_control_characters": True}
CASES = [
    *((op, strings, {"encoding": encoding}) for op in ("StringLower", "StringUpper") for encoding in ("", "utf-8")),
    ("StringStrip", strings, {}),
    ("StringLength", strings, {"unit": "UTF8_CHAR"}),
    *(("StringSplit", delimited, {"skip_empty": skip}) for skip in (False, True)),
    *(("StringSplitV2", delimited, {"maxsplit": most}) for most in (-1, 1, 2)),
    *(("Substr", cuts, {"unit": unit}) for unit in ("BYTE", "UTF8_CHAR")),
    *(ngrams([1, 3, 2], -1), ngrams([6], 1), ngrams([2], 0, "")),
    ("UnsortedSegmentJoin", segments, {"separator": ", \0."}),
    *(("EncodeBase64", strings, {"pad": pad}) for pad in (False, True)),
    ("DecodeBase64", encoded, {}),
    decoding("UnicodeDecodeWithOffsets", strings, "replace"),
    decoding("UnicodeDecodeWithOffsets", strings, "ignore", **CONTROLS),
    decoding("UnicodeDecode", few_strings, "strict", **CONTROLS),
    decoding("UnicodeTranscode", few_strings, "strict", output_encoding="UTF-16-BE", **CONTROLS),
    decoding("UnicodeTranscode", strings, "replace", output_encoding="UTF-8", replacement_char=0xD800),
    ("UnicodeEncode", points, {"output_encoding": "UTF-8", "errors": "ignore"}),
    ("UnicodeEncode", points, {"output_encoding": "UTF-16-BE", "replacement_char": 0xD800}),
    ("UnicodeEncode", points, {"output_encoding": "UTF-32-BE", "errors": "strict"}),
    ("AsString", numbers(F32), {}),
    ("AsString", numbers(F32), {"precision": 12, "width": 20, "fill": "0"}),
    ("AsString", numbers(F32), {"precision": 0, "fill": "#"}),
    ("AsString", numbers(F64), {"precision": 20, "fill": "+"}),
    ("AsString", numbers(I64), {"width": 9, "fill": "-"}),
    ("AsString", numbers(U64), {}),
]


def outcome(call, error):
    try:
        return call()
    except error:
        return None


@pytest.mark.parametrize(("op", "draw", "attrs"), CASES, ids=[f"{op}-{i}" for i, (op, _, _) in enumerate(CASES)])
def test_a_kernel_and_its_definition_give_tensorflows_bytes(op, draw, attrs):
    rng, programs, passed = random.Random(op), [], 0
    for _ in range(ROUNDS):
        row = Row(op, *draw(rng), **attrs)
        node, inputs = _node_and_inputs(row)
        programs = programs or [open_shapes.Trace(node, inputs, backend=x) for x in (None, guarded_backend())]
        expected = outcome(lambda row=row: reference(row), tensorflow().errors.InvalidArgumentError)
        passed += expected is not None
        for program in programs:
            found = outcome(lambda program=program, inputs=inputs: program(inputs), errors.InvalidArgumentError)
            assert (found is None) == (expected is None), inputs
            for ours, theirs in zip(found or (), expected or (), strict=True):
                assert ours.tolist() == theirs.tolist(), inputs
    assert passed > ROUNDS // 5


@pytest.mark.parametrize("op", ["StringLower", "StringUpper"])
def test_the_case_of_every_character(op):
    """TensorFlow's Unicode may be of another version than Python's, so this takes only what Python knows."""
    characters = [
        c for c in map(chr, range(1, sys.maxunicode + 1)) if unicodedata.category(c) not in ("Cn", "Cs", "Co")
    ]
    pages = ["".join(characters[start : start + 500]) for start in range(0, len(characters), 500)]
    probes = [" ".join(f"aΣ{c} aΣ{c}a a{c}Σ" for c in page) for page in pages]
    node, inputs = _node_and_inputs(Row(op, probes, encoding="utf-8"))
    (found,) = open_shapes.Trace(node, inputs, backend=guarded_backend())(inputs)
    assert found.tolist() == [(x.lower() if op == "StringLower" else x.upper()).encode() for x in probes]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row("Substr", ["abc", "a"], 2, 1), r"pos 2 is out of range for the string a at index 1"),
        (Row("DecodeBase64", [["YQ", "YQ"], ["YQ", "Y+"]]), r"not web-safe base64, Y\+, at index 3"),
        (Row("DecodeBase64", "a" * 100_001), r" a{1000}\.\.\., at index 0"),
        (Row("UnicodeDecode", [b"a", b"\xff"], input_encoding="utf8", errors="strict"), "UTF-8, .* at index 1"),
        (Row("UnicodeEncode", [97, -5], [0, 2], output_encoding="UTF-8", errors="strict"), "-5, at index 1"),
    ],
)
def test_an_error_names_the_node_and_the_row(row, message):
    node, inputs = _node_and_inputs(row)
    with pytest.raises(errors.InvalidArgumentError, match=f"tested.*{message}"):
        open_shapes.Trace(node, inputs, backend=guarded_backend())(inputs)

from types import SimpleNamespace

import numpy as np
import pytest
from support.differential import Row, extremes, floats, integers, ordered, reference, rejected, table, values

from tensorkiln import dtypes, errors, ops
from tensorkiln.dtypes import BOOL, C64, F16, F32, F64, I32, I64, STRING, U8, U64
from tensorkiln.graph.nodes import Node
from tensorkiln.ops.resources import Resources

TEXTS = [x.encode() for x in ("", " a  b ", "Straße ΟΔΟΣ İ", "a,b,,c;d,", "\t\n\v\f\rx\0", "日本語😀", "a ", "^a]-\\b")]
MALFORMED = [b"a\xffb", b"\xe6\x97", b"\xed\xa0\x80z", b"\xf0\x9f\x98x\x01", b"\xc0\x80", b"\x80ab"]
NOTHING = np.empty(0, object)
WORDS = values(2, 3, 4, dtype=STRING)

test_each_string = table(
    *(Row("StringLength", x, unit=unit) for unit in ("BYTE", "UTF8_CHAR") for x in (TEXTS, MALFORMED, "é", NOTHING)),
    *(Row(op, TEXTS, encoding=encoding) for op in ("StringLower", "StringUpper") for encoding in ("", "utf-8")),
    Row("StringLower", MALFORMED, encoding="utf-8"),
    rejected("StringUpper", TEXTS, encoding="utf-16"),
    Row("StringStrip", TEXTS),
)

test_joining = table(
    Row("StringJoin", [WORDS, "-", WORDS], separator="é"),
    Row("StringJoin", ["a", "b"]),
    Row("StringJoin", [WORDS, "-", "+"] * 4, separator=","),
    rejected("StringJoin", [["a"], ["a", "b"]]),
    *(Row("ReduceJoin", WORDS, axes, separator=",") for axes in (0, [-1], [0, 2], [2, 0, 1], [])),
    Row("ReduceJoin", WORDS, [2, 0], keep_dims=True),
    Row("ReduceJoin", WORDS[:, :0], [1]),
    rejected("ReduceJoin", WORDS, [3]),
    rejected("ReduceJoin", WORDS, [1, -2]),
    Row("UnsortedSegmentJoin", WORDS, [[2, 0, 2], [0, 0, 3]], 5, separator="+"),
    rejected("UnsortedSegmentJoin", WORDS, [0, 2], 2),
)

test_splitting = table(
    *(Row("StringSplit", TEXTS, by, skip_empty=skip) for by in ("", " ", ",;", "^]-\\") for skip in (True, False)),
    *(Row("StringSplitV2", TEXTS, by, maxsplit=most) for by in ("", ",", ",,") for most in (-1, 0, 1, 2)),
    Row("StringSplitV2", NOTHING, " "),
    rejected("StringSplit", "a b", " "),
    *(
        Row("Substr", TEXTS[1:], *cut, unit=u)
        for cut in ((1, 2), (-2, 9), (2, 0), (0, -1))
        for u in ("BYTE", "UTF8_CHAR")
    ),
    Row("Substr", "thirteen", [1, 5, -3], [3, 2, 1]),
    Row("Substr", [["abc"], ["défg"]], [0, 1], [2, 2], unit="UTF8_CHAR"),
    rejected("Substr", "abc", 4, 1),
    rejected("Substr", "日本", -3, 1, unit="UTF8_CHAR"),
)


def ngrams(widths, pad, preserve, data=tuple("abcdef"), splits=(0, 4, 4, 5, 6)):
    attrs = {"separator": "|", "left_pad": "<", "right_pad": ">", "preserve_short_sequences": preserve}
    return Row("StringNGrams", data, np.array(splits), ngram_widths=widths, pad_width=pad, **attrs)


test_ngrams = table(
    *(ngrams(widths, pad, keep) for widths in ([1, 2], [3], [5]) for pad in (-1, 0, 1) for keep in (False, True)),
    ngrams([2], -1, False, NOTHING, (0, 0)),
)

SHUFFLED = [
    bytes(np.random.default_rng(n).choice([*b"ab ,1\x80\xa0\xbf\xc1\xc2\xe0\xed\xf0\xf4\xf5"], n).tolist())
    for n in range(99)
]
PATTERNS = [r"", r"\b", r"a*", r"\s+", r"(\w)(,)?", r"^.", r"\p{Han}", r"[[:punct:]]", r"(?i)straße|$"]
AUTOMATA = [r"[a,]+\s|1", r"<[^>]*>", r"^ +|\s+$", r"\ba.??\B", r"(?im)^(?:A|ss?){1,2}", r"\pL\PL", r"([,;]b?)"]
test_automata = table(
    Row("RegexFullMatch", TEXTS, "a.*", _literals=[1]),
    *(Row("RegexReplace", TEXTS, x, "_", _literals=[1, 2]) for x in (r"a\W", r"\s+", "a*")),
    *(Row("StaticRegexFullMatch", TEXTS + MALFORMED + SHUFFLED, pattern=f".*(?:{x}).*") for x in AUTOMATA),
    *(
        Row("StaticRegexReplace", TEXTS + MALFORMED + SHUFFLED, pattern=x, rewrite=rewrite, replace_global=everywhere)
        for x in AUTOMATA
        for rewrite, everywhere in [("", True), (r"<\0\\\0", False), (r" \1 ", True)]
    ),
)
test_regular_expressions = table(
    *(Row("RegexReplace", TEXTS, pattern, r"<\0>") for pattern in PATTERNS),
    *(Row("RegexFullMatch", TEXTS + MALFORMED, f".*{pattern}.*") for pattern in PATTERNS),
    *(
        Row("StaticRegexReplace", TEXTS, pattern=r"(\w)(,)?", rewrite=rewrite, replace_global=everywhere)
        for rewrite in (r"\2\1\\", r"\3", r"x\qy", "")
        for everywhere in (True, False)
    ),
    *(
        Row("RegexReplace", TEXTS + MALFORMED, pattern, "_", replace_global=everywhere)
        for pattern in (r"[!,-\./:;\[\\\]^]", r"[a-c ]", r"[^a]", r"[é\s]")
        for everywhere in (True, False)
    ),
    *(
        Row("StaticRegexReplace", TEXTS + MALFORMED + SHUFFLED, pattern=pattern, rewrite=rewrite, replace_global=every)
        for pattern, rewrite, every in [
            (r"[!\"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']", "", True),
            (r"\s+", " ", True),
            (r"[^a-c[:space:]]", "<é>", True),
            (r"\W+", "_", False),
            (r"[^\d,]+", "--", True),
            (r"a", "", False),
            (r"[^]a]", "_", True),
            (r"[\x80-\xff]", "_", True),
        ]
    ),
    *(
        Row("StaticRegexReplace", TEXTS + MALFORMED + SHUFFLED, pattern=pattern, rewrite=rewrite)
        for pattern, rewrite in [(r"\p{Cc}|\p{Han}|ß", ""), (r"[\p{Ll}\x{80}-\x{7FF}]+", "é_"), (r"\PL", "_")]
    ),
    rejected("StaticRegexReplace", TEXTS, pattern="[z-a]", rewrite=""),
    Row("StaticRegexReplace", ["A]B]", "a:]"], pattern="[A-[:alpha:]]", rewrite="_"),
    Row("StaticRegexFullMatch", "ab", pattern="a|ab"),
    Row("RegexReplace", [b"\xe0\x80\x80", b"\xf0\x8f\x80\x80", b"\xf4\x90\x80\x80", b"\xed\xa0\x80"], "a*", "_"),
    rejected("RegexFullMatch", TEXTS, "(a"),
    rejected("RegexReplace", TEXTS, "(?=a)", ""),
)

NANS = np.array([np.nan, -np.nan, np.inf, -np.inf])
LAYOUTS = [
    values(*shape, dtype=dtype)
    for shape in [(), (0,), (3,), (2, 0), (0, 2), (5, 3), (2, 3, 2)]
    for dtype in (I32, BOOL, C64, STRING)
]
test_as_string = table(
    *(Row("AsString", values(3, dtype=dtype)) for dtype in ordered(dtypes.ALL)),
    *(Row("AsString", extremes(dtype)) for dtype in (F32, F64, F16, I64, U64)),
    *(Row("AsString", extremes(dtype), width=9, fill=fill) for dtype in (F32, I32, U8) for fill in " +-0#"),
    *(Row("AsString", values(3, dtype=dtype), width=6) for dtype in (BOOL, STRING, C64)),
    Row("AsString", floats(5), precision=2, scientific=True),
    Row("AsString", extremes(F64), shortest=True),
    Row("AsString", floats(5), precision=0),
    *(Row("AsString", NANS.astype(dtype)) for dtype in ordered(dtypes.INEXACT)),
    *(Row("AsString", NANS, width=6, fill=fill) for fill in ("", *" +-0#")),
    rejected("AsString", [1], precision=2),
    rejected("AsString", [1.0], scientific=True, shortest=True),
    rejected("AsString", [1], fill="s", width=3),
)

test_format = table(
    *(Row("StringFormat", [values(8, dtype=dtype)]) for dtype in ordered(dtypes.ALL)),
    *(Row("StringFormat", [integers(3, 7, 2)], summarize=edge) for edge in (-1, 1, 3)),
    *(Row("StringFormat", [x], summarize=-1) for x in (extremes(F32), extremes(F64), TEXTS, MALFORMED, floats(0))),
    Row("StringFormat", ["a\n'é", 2.5], template="{} and {}.", placeholder="{}"),
    Row("StringFormat", [], template="plain"),
    *(Row("StringFormat", [NANS.astype(dtype)]) for dtype in ordered(dtypes.FLOATS)),
    *(Row("StringFormat", [x], summarize=edge) for x in LAYOUTS for edge in (-1, 0, 1, 2)),
    rejected("StringFormat", [1], template="%s %s"),
    Row("Print", [1], [[2.5]], first_n=0),
)


PADS = {"separator": ", ", "left_pad": "<", "right_pad": ">>", "preserve_short_sequences": True}
test_wide_ngrams = table(
    *(
        Row("StringNGrams", ["a", "bb", "c", "d"], [0, 0, 1, 4], ngram_widths=widths, pad_width=padding, **PADS)
        for widths, padding in (([1, 2, 5], -1), ([3, 7], 2), ([9], 2), ([2**30], 1), ([], 3))
    ),
    *(
        rejected("StringNGrams", ["a", "b"], [0, 2], ngram_widths=widths, pad_width=padding, **PADS)
        for widths, padding in (([2**30, 2**30], -(2**30)), ([2**31 - 1], 2**30), ([2**31], 1), ([], -1))
    ),
)


def run(op, *inputs, context=None, **attrs):
    definition = ops.lookup(op)
    node = Node("n", op, attrs={**definition.defaults, **attrs})
    return definition.invoke(definition.host, node, inputs, SimpleNamespace(node=node, resources=context))


@pytest.mark.parametrize("summarize", [-1, 0, 1, 2, 3, 7])
def test_print_lays_tensors_out_as_tensorflow_does(capfd, summarize):
    reference(Row("Print", 1, LAYOUTS, summarize=summarize))
    expected = capfd.readouterr().err.splitlines()[-1]
    run("Print", np.array(1), *LAYOUTS, U=[x.dtype for x in LAYOUTS], summarize=summarize)
    assert capfd.readouterr().err == expected + "\n"


def test_print_stops_after_first_n(capsys):
    resources = Resources()
    for _ in range(3):
        run("Print", np.array(1), np.arange(5), context=resources, U=[I64], message="x=", first_n=2)
    assert capsys.readouterr().err == "x=[0 1 2...]\n" * 2


def test_print_v2_writes_to_a_stream_but_never_to_a_file(capsys, tmp_path):
    run("PrintV2", np.array(b"hello", object), output_stream="stdout", end="!")
    assert capsys.readouterr().out == "hello!"
    with pytest.raises(errors.PermissionDeniedError):
        run("PrintV2", np.array(b"hello", object), output_stream=f"file://{tmp_path}/log")
    assert not list(tmp_path.iterdir())


POINTS = [97, 0xE9, 0xD800, 0x1F600, -1, 0x110000, 0xFFFF, 0xFDD0, 0]
test_unicode = table(
    *(
        Row(op, x, input_encoding="UTF-8", errors=errors, replace_control_characters=controls, replacement_char=63)
        for op in ("UnicodeDecode", "UnicodeDecodeWithOffsets")
        for x, errors in ((TEXTS, "strict"), (MALFORMED, "replace"), (MALFORMED + TEXTS, "ignore"))
        for controls in (False, True)
    ),
    *(
        Row("UnicodeDecodeWithOffsets", ["日本a".encode(name), b""], input_encoding=name, Tsplits=I32)
        for name in ("UTF-16-BE", "UTF-32-BE", "shift_jis")
    ),
    rejected("UnicodeDecode", MALFORMED, input_encoding="UTF-8", errors="strict"),
    rejected("UnicodeDecode", TEXTS, input_encoding="no-such"),
    *(
        Row("UnicodeEncode", POINTS, [0, 2, 2, 9], output_encoding=name, errors=errors)
        for name in ("UTF-8", "UTF-16-BE", "UTF-32-BE")
        for errors in ("replace", "ignore")
    ),
    rejected("UnicodeEncode", POINTS, [0, 9], output_encoding="UTF-8", errors="strict"),
    rejected("UnicodeEncode", POINTS, [0, 3], output_encoding="UTF-8"),
    *(
        Row("UnicodeTranscode", [MALFORMED], input_encoding=name, output_encoding="UTF-16-BE")
        for name in ("utf8", "US-ASCII", "latin1")
    ),
    Row(
        "UnicodeTranscode",
        [b"\xfe\xff\0a", b"\xff\xfea\0", b"\0a"],
        input_encoding="UTF-16",
        output_encoding="UTF-8",
    ),
)

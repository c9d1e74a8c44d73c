import gzip
import zlib

import numpy as np
import pytest
from support.differential import Row, evaluated, reference, rejected, run_natively, table

from tensorkiln import errors
from tensorkiln.dtypes import BF16, BOOL, C64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64

TEXTS = [x.encode() for x in ("", " a  b ", "Straße ΟΔΟΣ İ", "a,b,,c;d,", "\t\n\v\f\rx\0", "日本語😀", "a ", "^a]-\\b")]
MALFORMED = [b"a\xffb", b"\xe6\x97", b"\xed\xa0\x80z", b"\xf0\x9f\x98x\x01", b"\xc0\x80", b"\x80ab"]
NOTHING = np.empty(0, object)

BYTES = [bytes(range(16)), bytes(range(40, 56))]
test_decoding = table(
    *(
        Row("DecodeRaw", BYTES, out_type=dtype, little_endian=little)
        for dtype in (U8, I8, I16, U16, I32, I64, F16, BF16, F32, F64, C64)
        for little in (True, False)
    ),
    Row("DecodeRaw", b"\0\1", out_type=BOOL),
    Row("DecodeRaw", [b"", b""], out_type=F32),
    Row("DecodeRaw", NOTHING, out_type=F32),
    rejected("DecodeRaw", [b"ab", b"abcd"], out_type=U8),
    rejected("DecodeRaw", b"abc", out_type=I16),
    *(Row("DecodePaddedRaw", TEXTS, 4, out_type=I16, little_endian=little) for little in (True, False)),
    rejected("DecodePaddedRaw", TEXTS, 3, out_type=I16),
    *(Row("EncodeBase64", TEXTS + MALFORMED, pad=pad) for pad in (True, False)),
    Row("DecodeBase64", ["", "YQ", "YQ==", "YWI", "YWI=", "_-_-"]),
    *(rejected("DecodeBase64", text) for text in ("Y", "YQ=", "+/+/", "YQ==YQ==")),
    Row("DecodeCompressed", [zlib.compress(b"abc" * 9)], compression_type="ZLIB"),
    Row("DecodeCompressed", gzip.compress(b"abc", mtime=0), compression_type="GZIP"),
    rejected("DecodeCompressed", b"abc", compression_type="GZIP"),
)

REALS = ["1", " -2.5e3 ", ".5", "5.", "+7", "1e60", "1e-60", "inf", "-INF", "NaN", "infinity", "0x1F", "-0x10"]
test_numerals = table(
    *(Row("StringToNumber", text, out_type=dtype) for dtype in (F32, F64) for text in REALS),
    *(
        Row("StringToNumber", ["0", " 12 ", "007", "2147483647", "+1"], out_type=dtype)
        for dtype in (I32, I64, U32, U64)
    ),
    *(rejected("StringToNumber", text) for text in ("", " ", "1_0", "1 2", "1f", "e5")),
    *(rejected("StringToNumber", text, out_type=I32) for text in ("", "1.0", "2147483648", "1_0", "0x1", "- 1")),
    rejected("StringToNumber", "-1", out_type=U32),
)

REQUIRED = np.empty(0, I64)
test_csv = table(
    Row("DecodeCSV", [["1,2.5,a"], [',,"x,""y"""'], [" 3 ,NA,"]], [[7], 0.5, ["d"]], na_value="NA"),
    Row("DecodeCSV", 'a"b|1', ["", REQUIRED], field_delim="|", use_quote_delim=False),
    Row("DecodeCSV", ["1,2,3,4", "5,6,7,"], [0, 0], select_cols=[0, 2]),
    Row("DecodeCSV", ["1,", '2,""'], [0, 9], select_cols=[0, 1]),
    Row("DecodeCSV", NOTHING, [0]),
    *(
        rejected("DecodeCSV", text, [REQUIRED, ""])
        for text in ("", ",a", "1", "1,a,b", "x,a", '1,a"', '1,"a', '1,"a"b')
    ),
    rejected("DecodeCSV", "1,a\n", [0, ""]),
    rejected("DecodeCSV", "1,2", [0], select_cols=[2]),
)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row("StringToNumber", ["1", "2x", "y"]), "string 1 is not a valid float32: '2x'"),
        (Row("DecodeCSV", ["1,2", "3,4.0", ""], [0, REQUIRED]), "field 1 of record 1 is not a valid int64: '4.0'"),
        (Row("DecodeCSV", ["1,2", "3,"], [0, REQUIRED]), "field 1 of record 1 is required but missing"),
        (Row("DecodeCSV", ["1,2", "3,4,5,6"], [0, REQUIRED]), "record 1 has 4 fields, but needs 2"),
        (Row("DecodeCSV", ["1,2", '3,"4'], [0, REQUIRED]), "field 1 of record 1 has a stray quote"),
        (Row("DecodeRaw", ["ab", "cd", "e"], out_type=U8), "string 0 has 2 bytes and string 2 has 1"),
    ],
)
def test_an_error_names_the_node_and_the_first_faulty_row(row, message):
    with pytest.raises(errors.InvalidArgumentError, match=f"'tested'.*{message}"):
        run_natively(row)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_floats_are_rounded_once(dtype):
    ties = ["16777217", "9007199254740993", "1.000000059604644775390625", "0x1.000001p0", "0x1.00000000000008p0"]
    limits = ["3.4028235677973366e38", "1.7976931348623158e308", "7.1e-46", "2.4703282292062328e-324", "1e-40"]
    beyond = [x + "0" * 900 + "1" for x in ("16777217.", "9007199254740993.", ties[2])]
    row = Row("StringToNumber", [*ties, *limits, *beyond, "-0", "-nan", "-1e-999"], out_type=dtype)
    assert run_natively(row)[0].tobytes() == evaluated(row)[0].tobytes() == reference(row)[0].tobytes()

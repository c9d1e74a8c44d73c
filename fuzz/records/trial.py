"""One trial: some records go through an op as native code, in the evaluator and in TensorFlow.

Native code and the evaluator must give the same bits or the same message, and TensorFlow the same bits or any error.
Only a SequenceExample that the protobuf library refuses, or reads otherwise than TensorFlow, may be refused too.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from random import Random

import numpy as np
from google.protobuf.message import DecodeError
from support import differential
from support.differential import Row
from support.open_shapes import Trace

from fuzz.checked_backend import CheckedBackend, Settings
from fuzz.records.inputs import KEYS, Writer, damaged
from tensorkiln import errors
from tensorkiln.dtypes import F32, F64, I32, I64, STRING, U32, U64

_RECORDS_PER_TRIAL = 24
_WIRE_BYTES, _TEXT_BYTES = b"\x00\x01\x08\x0a\x0d\x12\x1a\x7f\x80\xff", b'019.+-eEpxn(), |"\r\n\0'
_LONG_FIELD = re.compile(rb"\n[\x80-\xff]{3}")
_NONE = np.empty(0, object)

_Answer = list[tuple] | None  # None for a refusal
_Op = Callable[[np.ndarray], Row]


def _keys(*positions: int) -> np.ndarray:
    return np.array([KEYS[i] for i in positions], object)


def _examples(records: np.ndarray, float_shape: tuple[int, ...] = (2,)) -> Row:
    defaults = [np.full(np.abs(float_shape), 7, F32), np.empty(0, I64), np.array([b"a", b"b"], object), np.array(9)]
    return Row(
        "ParseExampleV2",
        *(records, _NONE, _keys(3, 4, 5), _keys(0, 1, 2, 9), _keys(6, 7, 8)[: 3 * records.ndim], defaults),
        num_sparse=3,
        sparse_types=[F32, I64, STRING],
        dense_shapes=[float_shape, (2,), (2,), (-1, 2)],
        ragged_value_types=[F32, I64, STRING][: 3 * records.ndim],
        ragged_split_types=[I32, I64, I64][: 3 * records.ndim],
    )


def _sequence_examples(records: np.ndarray) -> Row:
    return Row(
        "ParseSequenceExampleV2",
        *(records, _NONE, _keys(4), _keys(0), _keys(2), _keys(5), _keys(0, 2), _keys(1), [True, False]),
        [np.array([1, 2], F32)],
        Ncontext_sparse=1,
        context_sparse_types=[I64],
        context_dense_shapes=[(2,)],
        context_ragged_value_types=[STRING],
        context_ragged_split_types=[I64],
        Nfeature_list_sparse=1,
        feature_list_sparse_types=[STRING],
        Nfeature_list_dense=2,
        feature_list_dense_types=[F32, STRING],
        feature_list_dense_shapes=[(2,), (2, 1)],
        feature_list_ragged_value_types=[I64],
        feature_list_ragged_split_types=[I32],
    )


def _all_columns(records: np.ndarray) -> Row:
    defaults = [np.array(7, I32), np.array([0.5], F32), np.array([b"none"], object), np.empty(0, I64), np.array(2.0)]
    return Row("DecodeCSV", records, [*defaults, _NONE], na_value='N"A')


def _some_columns(records: np.ndarray) -> Row:
    options = {"field_delim": "|", "use_quote_delim": False, "na_value": "NA", "select_cols": [1, 2]}
    return Row("DecodeCSV", records, [np.array(1.0), np.array(b"none", object)], **options)


@cache
def _numbers(dtype: np.dtype) -> _Op:
    return partial(Row, "StringToNumber", out_type=dtype)


def _bits(results: list[np.ndarray]) -> _Answer:
    return [(x.dtype, x.shape, x.tolist() if x.dtype == STRING else x.tobytes()) for x in results]


_traces: dict[tuple[_Op, int], list[Trace]] = {}


def _ours(op: _Op, records: np.ndarray) -> _Answer:
    node, inputs = differential._node_and_inputs(op(records))
    if (op, records.ndim) not in _traces:
        backends = CheckedBackend(Settings("this CPU", arena="end")), None
        _traces[op, records.ndim] = [Trace(node, inputs, backend=x) for x in backends]
    outcomes = []
    for trace in _traces[op, records.ndim]:
        try:
            outcomes.append(_bits(trace(inputs)))
        except errors.InvalidArgumentError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1], f"native code and the evaluator differ on {records!r}: {outcomes}"
    return None if isinstance(outcomes[0], str) else outcomes[0]


def _tensorflows(row: Row) -> _Answer:
    try:
        results = differential.reference(row)
    except (differential.tensorflow().errors.InvalidArgumentError, UnicodeDecodeError):  # which is about its message
        return None
    if row.op in ("StringToNumber", "DecodeCSV"):  # We ignore the payload in "nan(1)".
        results = [np.where(np.isnan(x), np.copysign(np.nan, x), x) if x.dtype.kind == "f" else x for x in results]
    return _bits(results)


def _rewritten(kind: str, record: bytes) -> bytes | None:
    """Gives the record as the protobuf library would write it, if that can read it."""
    try:
        message = getattr(differential.tensorflow().train, kind).FromString(record)
    except DecodeError:
        return None
    message.DiscardUnknownFields()
    return message.SerializeToString(deterministic=True)


def _check_plainly(op: _Op, records: np.ndarray) -> _Answer:
    ours, theirs = _ours(op, records), _tensorflows(op(records))
    assert ours == theirs, f"{op(records).op} of {records.tolist()!r} gives {ours}, not {theirs}"
    return ours


def _is_unfit_for_tensorflow(record: np.ndarray) -> bool:
    """Tells whether one Example is plainly bad, in a way that could crash TensorFlow."""
    # It trusts the length of a packed run of floats.
    if (
        _LONG_FIELD.search(record.item())
        and _rewritten("Example", record.item()) is None
        and not _ours(_examples, record)
    ):
        return True
    # It writes past its result where there are too many unpacked floats, so it first has to count them.
    padded = _tensorflows(_examples(record, (-1,)))
    return padded is None or padded[9][1][-1] > 2


def _check_examples(records: np.ndarray) -> _Answer:
    for record in records.flat:
        if _is_unfit_for_tensorflow(np.array(record, object).reshape([1] * records.ndim)):
            assert _ours(_examples, records) is None, f"{record!r} should be refused"
            return None
    return _check_plainly(_examples, records)


def _check_sequence_examples(records: np.ndarray) -> _Answer:
    ours, rewritten = _ours(_sequence_examples, records), [_rewritten("SequenceExample", x) for x in records]
    if ours is None and None in rewritten:  # TensorFlow may crash on these.
        return None
    theirs = _tensorflows(_sequence_examples(records))
    if ours is None and theirs != _tensorflows(_sequence_examples(np.array(rewritten, object))):
        return None
    assert ours == theirs, f"ParseSequenceExampleV2 of {records.tolist()!r} gives {ours}, not {theirs}"
    return ours


def trial(seed: int) -> str | None:
    random = Random(seed)
    writer = Writer(random, random.choice([0, 0.005, 0.02, 0.05]))
    real, whole = _numbers(random.choice([F32, F64])), _numbers(random.choice([I32, I64, U32, U64]))
    subjects = [
        (writer.example, _check_examples, _WIRE_BYTES),
        (writer.sequence_example, _check_sequence_examples, _WIRE_BYTES),
        (partial(writer.csv_line, "ifsifs", b","), partial(_check_plainly, _all_columns), _TEXT_BYTES),
        (partial(writer.csv_line, "sfsi", b"|"), partial(_check_plainly, _some_columns), _TEXT_BYTES),
        (writer.real, partial(_check_plainly, real), _TEXT_BYTES),
        (writer.integer, partial(_check_plainly, whole), _TEXT_BYTES),
    ]
    write, check, alphabet = subjects[seed % len(subjects)]
    records = [damaged(random, write(), alphabet) if i % 2 else write() for i in range(_RECORDS_PER_TRIAL)]
    try:
        sound = [x for x in records if check(np.array([x], object))]
        if check is _check_examples:
            check(np.array(random.choice(records), object))
            sound += filter(lambda x: x and check(np.array([x], object)), [_rewritten("Example", x) for x in sound[:4]])
        check(np.array(sound + [writer.real() for _ in range(500 * (write == writer.real))], object))
        check(np.array(records, object))
    except AssertionError as error:
        return str(error)
    return None

"""Every op that can be compiled runs as native code in some test of this folder."""

import pytest
from support.differential import Row, floats, op_test_marks, rejected, rows_of, table
from support.native import expecting_native
from support.twins import tf, tf1, twins

from tensorkiln import ops

# Their lowerings only raise the error that nothing was fed.
WITHOUT_CODE = {"Placeholder", "PlaceholderV2"}


def test_every_lowering_has_a_native_case():
    marks = op_test_marks()
    covered = {row.op for row in rows_of(marks) if row.is_native}
    covered.update(name for mark in marks if mark.name == "native" for name in mark.args)
    missing = sorted(name for name, op in ops.all_ops().items() if op.lower and name not in covered | WITHOUT_CODE)
    assert not missing, f"give these ops a row in a table, or a test that is marked `native`: {' '.join(missing)}"


def test_a_native_row_has_numbers_to_compute():
    rows = rejected("Add", floats(2), floats(3)), Row("Add", floats(0), 1.0), Row("Add", 1.0, 2.0)
    table(*rows)
    assert [row.is_native for row in rows] == [False, False, True]


def test_a_mark_fails_for_an_op_that_was_not_compiled():
    with pytest.raises(AssertionError, match=r"held \['Cos'\]"), expecting_native(["Sin", "Cos"]), twins() as both:
        x = tf1.placeholder("float32")
        both.agree(tf.sin(x), {x: floats(3)})

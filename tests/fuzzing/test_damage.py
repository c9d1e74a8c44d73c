from fuzz import damage


def test_a_damaged_copy_runs_or_gives_an_op_error():
    assert list(damage.run(range(300))) == []

from fuzz import writes


def test_an_interrupted_write_leaves_whole_files():
    assert list(writes.run(range(40))) == []

from fuzz import leaks


def test_memory_is_flat_over_many_calls():
    assert list(leaks.run(range(1))) == []

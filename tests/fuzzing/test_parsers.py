import pytest

from fuzz import parsers

pytest.importorskip("atheris")


@pytest.mark.parametrize("seed", range(len(parsers.TARGETS)), ids=sorted(parsers.TARGETS))
def test_a_parser_raises_nothing_but_op_errors(seed):
    assert list(parsers.run(range(seed, seed + 1), inputs=500)) == []

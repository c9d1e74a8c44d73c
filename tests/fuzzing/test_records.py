import pytest

from fuzz.records.trial import trial


@pytest.mark.parametrize("seed", range(12))
def test_damaged_records_are_parsed_as_tensorflow_parses_them(seed):
    assert trial(seed) is None

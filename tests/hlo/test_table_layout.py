import numpy as np
import pytest

from tensorkiln.dtypes import I64, STRING
from tensorkiln.hlo.table_layout import Block, Column, Entries, build


@pytest.mark.parametrize("dtype", [I64, STRING])
def test_a_table_holds_the_last_value_of_each_key(dtype):
    """So many small tables include some whose slots wrap around."""
    random = np.random.default_rng(0)
    for count in [*range(60), 20_000]:
        numbers = np.arange(count + 1)
        possible = numbers << 40 if dtype == I64 else np.array([b"%d" % n + bytes(n % 17) for n in numbers], object)
        keys, values = random.choice(possible, count), np.arange(count)
        expected = dict(zip(keys.tolist(), values.tolist()))
        block = Block(Block(build([Entries(keys[:, None], values[:, None])]).cell).copy())
        records = block.find(possible[:, None])
        found = block.values(records[records != 0], Column(I64, 1)).ravel()
        assert dict(zip(possible[records != 0].tolist(), found.tolist())) == expected
        listed = block.entries(Column(dtype, 1), Column(I64, 1))
        assert listed.keys.ravel().tolist() == sorted(expected, key=expected.get)
        assert len(block) == len(expected)

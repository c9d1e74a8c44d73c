"""The kernels of hash tables, between guard pages. The table's own block has them too."""

import ctypes
from functools import partial

import numpy as np
import pytest
from support.backend_testing import run_natively
from support.kernel_testing import guarded_backend

from fuzz.guard_pages import GuardedMemory, spread
from fuzz.processes import HERE
from tensorkiln import hlo
from tensorkiln.dtypes import F32, I8, I32, I64, STRING, U64
from tensorkiln.hlo import TensorType
from tensorkiln.hlo.routines.tables import FillTable, FindInTable, InsertIntoTable, ListTable, RemoveFromTable
from tensorkiln.hlo.table_layout import BucketState
from tensorkiln.hlo.tracing import perform
from tensorkiln.support import libc


@pytest.fixture
def blocks(monkeypatch):
    """Makes each block from `calloc` end at a guard page, and vanish when it is freed."""
    live, address = {}, HERE.address
    assert HERE.fields  # which outlast the test, and must keep libc's functions

    def calloc(count, size):
        block = GuardedMemory(HERE, spread([count * size], at_end=True), 0)
        live[block.addresses[0]] = block
        return block.addresses[0]

    def free(start):
        live.pop(start).close() if start in live else libc.free(start)

    word = ctypes.c_int64
    ours = {"calloc": ctypes.CFUNCTYPE(word, word, word)(calloc), "free": ctypes.CFUNCTYPE(None, word)(free)}
    monkeypatch.setattr(
        HERE, "address", lambda name: ctypes.cast(ours[name], ctypes.c_void_p).value if name in ours else address(name)
    )
    yield live
    for block in live.values():
        block.close()


def rows(numbers, dtype, width):
    matrix = np.add.outer(numbers, np.arange(width))
    return np.frompyfunc(lambda n: b"%d," % n * (n % 11 + 1), 1, 1)(matrix) if dtype == STRING else matrix.astype(dtype)


@pytest.mark.parametrize(
    ("key", "value", "has_buckets"),
    [((STRING, 1), (STRING, 2), False), ((I32, 1), (I8, 3), False), ((I64, 2), (F32, 1), True)],
)
def test_a_table_is_filled_grown_thinned_and_read(blocks, key, value, has_buckets):
    numbers = np.arange(1, 121)

    def life(keys, values):
        def some(x, start, stop):
            return hlo.slice_axis(x, 0, start, stop)

        def hashes(start, stop):
            return [hlo.constant(numbers[start:stop] // 3, U64)] if has_buckets else []

        cell = hlo.new_ref(hlo.zeros([1], I64))
        states = [hlo.full([4], BucketState.EMPTY.value, I8)] if has_buckets else []
        perform(FillTable, cell, some(keys, 0, 4), some(values, 0, 4), *states, *hashes(0, 4))
        insert = partial(InsertIntoTable, max_load=0.8 * has_buckets)
        perform(insert, cell, some(keys, 2, 100), some(values, 0, 98), *hashes(2, 100))
        (count,) = perform(RemoveFromTable, cell, some(keys, 90, 110))
        (found,) = perform(FindInTable, cell, keys, values)
        types = {"key": TensorType(key[0], key[1:]), "value": TensorType(value[0], value[1:])}
        # Fewer rows than there are, which must not take the kernel past its results.
        return [count, found, *perform(partial(ListTable, rows=7, **types), cell)]

    arguments = [rows(numbers, *key), rows(numbers + 5, *value)]
    with hlo.scope() as scope:
        parameters = [hlo.parameter(TensorType(x.dtype, x.shape)) for x in arguments]
        results = life(*parameters)
    count, found, *listed = run_natively(
        hlo.Computation(parameters, results, scope.token), arguments, backend=guarded_backend()
    )
    keys, values = arguments
    assert blocks
    assert count == (88 if has_buckets else 90)
    assert found.tolist() == [*values[:2].tolist(), *values[:88].tolist(), *values[90:].tolist()]
    live = listed[2] == BucketState.LIVE
    pairs = list(zip(keys.tolist(), found.tolist()))
    assert live.any()
    assert all(pair in pairs for pair in zip(listed[0][live].tolist(), listed[1][live].tolist()))

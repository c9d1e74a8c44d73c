"""Which copies a schedule makes, and how much memory it takes."""

from support.backend_testing import traced

from tensorkiln import hlo
from tensorkiln.backends.cpu.entry import Entry
from tensorkiln.codegen.planning import plan
from tensorkiln.codegen.schedule import Copy, walk
from tensorkiln.hlo.passes.fusion import fuse
from tensorkiln.support import target

TABLE = "f32[1000,8]"


def table_copies(function, *types):
    steps = walk(plan(fuse(traced(function, *types))).steps)
    return sum(isinstance(step, Copy) and step.source.type.size == 8000 for step in steps)


def test_a_sparse_update_of_a_ref_works_in_place_even_if_old_rows_are_read():
    def train(table, ids):
        old = hlo.load(table)
        hlo.check(hlo.reduce_all(ids < 1000), "out of range")
        hlo.store(table, hlo.scatter(old, [ids], hlo.gather(old, [ids]) * 0.5, hlo.subtract))
        return hlo.gather(old, [ids + 1])

    assert table_copies(train, f"ref {TABLE}", "s32[4]") == 0


def test_a_read_that_outlives_the_update_is_copied():
    def train(table, ids, rows):
        hlo.store(table, hlo.scatter(old := hlo.load(table), [ids], rows))
        return old - hlo.load(table)

    assert table_copies(train, f"ref {TABLE}", "s32[4]", "f32[4,8]") > 0


def test_loop_state_is_updated_in_place_also_inside_a_branch():
    def fill(row):
        def step(i, table):
            return hlo.cond(i > 3, lambda: hlo.dynamic_update_slice(table, row, [i, 0]), lambda: table)

        return hlo.for_loop(9, step, [hlo.broadcast_to(row, (1000, 8))])

    assert table_copies(fill, "f32[1,8]") == 0


def test_a_long_chain_reuses_two_buffers():
    def chain(x):
        for _ in range(20):
            x = hlo.scan(x, 0, hlo.add)
        return x

    assert Entry(plan(fuse(traced(chain, TABLE))), 1, target.AVX2).memory.arena_bytes == 2 * 32_000

"""The layout of one group of boxes on the page of `inspect --html`."""

import random
from collections import defaultdict
from itertools import combinations, pairwise

import pytest

from tensorkiln.report.layout import lay_out


def random_edges(count, seed):
    choose = random.Random(seed)
    reach = choose.choice([3, 10, count])
    sources = {b: [choose.randrange(max(b - reach, 0), b) for _ in range(choose.randrange(4))] for b in range(1, count)}
    return tuple(sorted({(a, b) for b in sources for a in sources[b]}))


def count_crossings(layout):
    segments = defaultdict(list)
    for (a, b), lanes in layout.lanes.items():
        for row, ends in enumerate(pairwise([layout.places[a][1], *lanes, layout.places[b][1]]), layout.places[a][0]):
            segments[row].append(ends)
    return sum((p[0] - q[0]) * (p[1] - q[1]) < 0 for row in segments.values() for p, q in combinations(row, 2))


@pytest.mark.parametrize("count", [0, 1, 2, 7, 30, 200])
def test_edges_lead_down_and_nothing_overlaps(count):
    for seed in range(10):
        layout, rows = lay_out(count, random_edges(count, seed), (0,)), defaultdict(list)
        assert sorted(layout.places) == list(range(count))
        for box, (row, x) in layout.places.items():
            rows[row].append((x, 2 if box == 0 else 184))
        for (a, b), lanes in layout.lanes.items():
            assert len(lanes) == layout.places[b][0] - layout.places[a][0] - 1
            for row, x in enumerate(lanes, layout.places[a][0] + 1):
                rows[row].append((x, 2))
        for row in rows.values():
            for (left, left_width), (right, right_width) in pairwise(sorted(row)):
                assert right - left >= (left_width + right_width) / 2 + 20


def test_a_diamond_is_symmetric():
    places = lay_out(4, ((0, 1), (0, 2), (1, 3), (2, 3)), ()).places
    assert places == {0: (0, 102), 1: (1, 0), 2: (1, 204), 3: (2, 102)}


def test_a_chain_and_the_edge_that_skips_it_are_straight():
    layout = lay_out(6, ((0, 5), *pairwise(range(6))), ())
    assert len({layout.places[box][1] for box in range(1, 5)}) == len(set(layout.lanes[0, 5])) == 1


def test_an_input_lies_just_above_its_user():
    places = lay_out(5, ((0, 4), (1, 2), (2, 3), (3, 4)), ()).places
    assert places[0][0] == places[4][0] - 1


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_has_no_crossings(seed):
    choose = random.Random(seed).randrange
    edges = [(choose(b), b) for b in range(1, 60)]
    for tree in edges, [(59 - b, 59 - a) for a, b in edges]:
        assert count_crossings(lay_out(60, tuple(sorted(tree)), ())) == 0


def test_sweeps_remove_crossings_that_the_first_order_has():
    assert count_crossings(lay_out(6, ((0, 3), (0, 4), (1, 3), (2, 4), (2, 5)), ())) == 0


def test_a_very_long_edge_gets_no_lanes():
    chain = tuple(pairwise(range(50)))
    assert set(lay_out(50, ((0, 49), *chain), ()).lanes) == set(chain)

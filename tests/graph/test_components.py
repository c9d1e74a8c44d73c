import random

import pytest

from tensorkiln.graph.components import strong_components


@pytest.mark.parametrize("seed", range(30))
def test_components_are_the_names_that_reach_each_other(seed):
    choose, names = random.Random(seed), list("abcdefghij")
    sources = {name: choose.sample(names, choose.randint(0, 2)) for name in names}
    reached = {name: {name} for name in names}
    for name in names * len(names):
        reached[name].update(*(reached[source] for source in sources[name]))

    components = strong_components(sources)
    place = {name: index for index, component in enumerate(components) for name in component}
    assert sum(map(len, components)) == len(names)
    for a in names:
        for b in reached[a]:
            assert place[b] == place[a] if a in reached[b] else place[b] < place[a]

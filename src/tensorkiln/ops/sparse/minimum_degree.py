"""The approximate minimum degree ordering of Amestoy, Davis and Duff (1996), with ties broken as TensorFlow's are.

Eliminating a variable makes it an element, which stands for the clique of its neighbours. Variables with the same
neighbours merge into one, whose weight counts them.
"""

from __future__ import annotations

import math
from collections import defaultdict

from tensorkiln.support import deadlines


class _QuotientGraph:
    def __init__(self, neighbours: list[list[int]]) -> None:
        size = len(neighbours)
        self.neighbours = neighbours
        self.elements: list[list[int]] = [[] for _ in range(size)]  # those that each variable belongs to
        self.cliques: dict[int, list[int]] = {}  # of the elements that no other has absorbed
        self.weights: dict[int, int] = {}  # of the variables that are left
        self.degrees = list(map(len, neighbours))  # An element's is the weight of its clique.
        self.by_degree: defaultdict[int, dict[int, None]] = defaultdict(dict)
        # The elimination tree. The node after the last is the parent of the rows that are set aside.
        self.parents: dict[int, int] = {}
        self.pivots: set[int] = set()
        dense = min(size - 2, max(16, int(10 * math.sqrt(size))))
        for node, row in enumerate(neighbours):
            if row == [node]:
                self.pivots.add(node)
            elif len(row) > dense or node not in row:
                self.parents[node] = size
            else:
                self.weights[node] = 1
                self.by_degree[len(row)][node] = None
        self.remaining = len(self.weights)

    def eliminate_next(self) -> None:
        degree = min(self.by_degree)
        pivot = next(reversed(self.by_degree[degree]))
        self._unlist(pivot)
        self.pivots.add(pivot)
        self.remaining -= self.weights.pop(pivot)
        reached = [*(node for x in self.elements[pivot] for node in self._absorb(x, pivot)), *self.neighbours[pivot]]
        clique = {node: self.weights[node] for node in reached if node in self.weights}
        outside: dict[int, int] = {}  # for each element, the weight of its variables that are not in the clique
        for node, weight in clique.items():
            self._unlist(node)
            for element in self.elements[node]:
                outside[element] = outside.get(element, self.degrees[element]) - weight
        for node in clique:
            self._update(node, pivot, clique, outside)
        self._merge_twins([node for node in clique if node in self.weights])
        members = self.cliques[pivot] = [node for node in clique if node in self.weights]
        total = self.degrees[pivot] = sum(self.weights[node] for node in members)
        for node in members:
            self.degrees[node] = min(self.degrees[node] + total, self.remaining) - self.weights[node]
            self.by_degree[self.degrees[node]][node] = None

    def _unlist(self, node: int) -> None:
        peers = self.by_degree[self.degrees[node]]
        del peers[node]
        if not peers:
            del self.by_degree[self.degrees[node]]

    def _absorb(self, element: int, pivot: int) -> list[int]:
        self.parents[element] = pivot
        return self.cliques.pop(element)

    def _update(self, node: int, pivot: int, clique: dict[int, int], outside: dict[int, int]) -> None:
        """Drops what the new element covers from a variable's lists, and bounds its degree outside the clique."""
        for element in self.elements[node]:
            if element in self.cliques and outside[element] <= 0:
                self._absorb(element, pivot)
        elements = [x for x in self.elements[node] if x in self.cliques]
        others = [x for x in self.neighbours[node] if x in self.weights and x not in clique]
        if degree := sum(outside[x] for x in elements) + sum(self.weights[x] for x in others):
            self.degrees[node] = min(self.degrees[node], degree)
            # The order of these lists decides later ties.
            self.elements[node], self.neighbours[node] = [pivot, *elements[1:], *elements[:1]], others[1:] + others[:1]
        else:
            self.parents[node] = pivot
            self.remaining -= self.weights.pop(node)

    def _merge_twins(self, nodes: list[int]) -> None:
        kept: dict[frozenset[int], int] = {}
        for node in reversed(nodes):
            twin = kept.setdefault(frozenset(self.elements[node] + self.neighbours[node]), node)
            if twin != node:
                self.parents[node] = twin
                self.weights[twin] += self.weights.pop(node)


def minimum_degree_order(neighbours: list[list[int]]) -> list[int]:
    """Orders the rows of a symmetric pattern, whose sorted entries are given, so that its Cholesky factor is sparse."""
    graph, size = _QuotientGraph(neighbours), len(neighbours)
    while graph.weights:
        deadlines.check()
        graph.eliminate_next()
    children = defaultdict(list)
    for node in sorted(graph.parents, key=lambda node: (node not in graph.pivots, node)):
        children[graph.parents[node]].append(node)
    backwards, pending = [], [node for node in range(size + 1) if node not in graph.parents]
    while pending:
        backwards.append(pending.pop())
        pending += children[backwards[-1]]
    return backwards[:0:-1]

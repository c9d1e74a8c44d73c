"""Graphs of any size, long or wide. Each form adds about so many nodes, and gives its result and the value for X."""

import numpy as np

from support.graph_writer import Graph, loop

WIDTH = 8
X = np.linspace(-1, 1, WIDTH, dtype=np.float32)


def _total(graph, terms):
    return graph.float_op("AddN", *terms, N=len(terms))


def chain(graph, nodes):
    """The same addition again and again."""
    y, one, expected = "x", graph.constant(1), X
    while len(graph) < nodes:
        y, expected = graph.float_op("AddV2", y, one), expected + 1
    return y, expected


def varied_chain(graph, nodes):
    """Elementwise ops in a random order, each with a constant of its own."""
    random, y, expected = np.random.default_rng(0), "x", X
    binary = [("AddV2", np.add), ("Sub", np.subtract), ("Mul", np.multiply), ("Maximum", np.maximum)]
    while len(graph) < nodes:
        (op, compute), operand = binary[random.integers(len(binary))], np.float32(random.uniform(-1, 1))
        y, expected = graph.float_op(op, y, graph.constant(operand)), compute(expected, operand)
        if random.random() < 0.2:
            y, expected = graph.float_op("Tanh", y), np.tanh(expected)
    return y, expected


def layers(graph, nodes):
    """A deep stack of small dense layers."""
    random = np.random.default_rng(0)
    y, expected = graph.float_op("Reshape", "x", graph.constant([1, WIDTH], np.int32)), X[None]
    while len(graph) < nodes:
        weights, bias = (random.uniform(-0.3, 0.3, shape).astype(np.float32) for shape in ((WIDTH, WIDTH), WIDTH))
        y = graph.float_op("BiasAdd", graph.float_op("MatMul", y, graph.constant(weights)), graph.constant(bias))
        y, expected = graph.float_op("Tanh", y), np.tanh(expected @ weights + bias)
    return y, expected


def wide_sum(graph, nodes):
    """Branches side by side, each with a constant of its own, and one AddN."""
    factors = np.linspace(0, 1, nodes // 3, dtype=np.float32)
    terms = [graph.float_op("Tanh", graph.float_op("Mul", "x", graph.constant(factor))) for factor in factors]
    return _total(graph, terms), np.tanh(factors[:, None] * X).sum(0)


def wide_concat(graph, nodes):
    """Branches side by side, and one ConcatV2."""
    shifts = np.arange(nodes // 2, dtype=np.float32)
    pieces = [graph.float_op("AddV2", "x", graph.constant(shift)) for shift in shifts]
    y = graph.float_op("ConcatV2", *pieces, graph.constant(0, np.int32), N=len(pieces))
    return y, (shifts[:, None] + X).ravel()


def wide_split(graph, nodes):
    """One Split, whose pieces are each reduced and then stacked."""
    count, zero = nodes // 2, graph.constant(0, np.int32)
    whole = np.arange(count * WIDTH, dtype=np.float32).reshape(count, WIDTH)
    split = graph.float_op("Split", zero, graph.float_op("Mul", "x", graph.constant(whole)), num_split=count)
    axes = graph.constant([0, 1], np.int32)
    pieces = [graph.float_op("Max", graph.float_op("Neg", f"{split}:{port}"), axes) for port in range(count)]
    return graph.float_op("Pack", *pieces, N=count), (-X * whole).max(1)


def branches(graph, nodes):
    """A chain of TF1 conditionals."""
    y, expected, zero, one = "x", X, graph.constant(0, np.int32), graph.constant(1)
    while len(graph) < nodes:
        switch = graph.float_op("Switch", y, graph.float_op("Greater", graph.float_op("Max", y, zero), one))
        sides = graph.float_op("Exp", switch), graph.float_op("Neg", f"{switch}:1")
        y, expected = graph.float_op("Merge", *sides, N=2), -expected if expected.max() > 1 else np.exp(expected)
    return y, expected


def loops(graph, nodes):
    """A chain of TF1 loops, each of which counts one further."""
    y, count, one = graph.float_op("Max", "x", graph.constant(0, np.int32)), 1, graph.constant(1)
    while len(graph) < nodes:
        count += 1
        y = loop(
            graph,
            y,
            lambda x, inside, limit=count: graph.float_op("Less", x, inside(graph.constant(limit))),
            lambda x, inside: graph.float_op("AddV2", x, inside(one)),
        )
    return y, np.float32(count)


def variables(graph, nodes):
    """Many variables, each of which is assigned and then read."""
    terms = []
    while len(graph) < nodes:
        handle = graph.variable(f"v{len(terms)}", X.shape)
        assign = graph.add("AssignVariableOp", handle, "x", dtype=np.float32)
        terms.append(graph.add("ReadVariableOp", handle, f"^{assign}", dtype=np.float32))
    return _total(graph, terms), X * len(terms)


def host_chain(graph, nodes):
    """A chain in which every tenth op runs on the host, so that it makes many clusters."""
    y, expected, one = "x", X, graph.constant(1)
    entries, start = graph.constant(np.arange(X.size)[:, None], np.int64), graph.constant([0], np.int64)
    while len(graph) < nodes:
        for _ in range(7):
            y, expected = graph.float_op("AddV2", y, one), expected + 1
        # The gradient of a slice that takes every entry passes through.
        y = graph.float_op("Neg", graph.float_op("SparseSliceGrad", graph.float_op("Neg", y), entries, start, entries))
    return y, expected


_CHAINS = chain, varied_chain, layers, branches, loops, host_chain
FORMS = {form.__name__: form for form in (*_CHAINS, wide_sum, wide_concat, wide_split, variables)}


def write(path, form, nodes):
    """The file, and what it gives for X."""
    graph = Graph()
    y, expected = FORMS[form](graph, nodes)
    return graph.write(path, y), expected

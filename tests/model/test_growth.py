"""Long and wide graphs. benchmarks/growth.py times them."""

import numpy as np
import pytest
from support import large_graphs

import tensorkiln
from tensorkiln.backends.cpu.llvm import jit


def run(tmp_path, form, nodes, engine):
    path, expected = large_graphs.write(tmp_path / "graph.pb", form, nodes)
    with tensorkiln.load(path, engine=engine) as model:
        np.testing.assert_allclose(model.run("y:0", {"x:0": large_graphs.X}), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("engine", ["auto", "dataflow"])
@pytest.mark.parametrize("form", large_graphs.FORMS)
def test_more_nodes_than_python_has_stack_frames(tmp_path, form, engine):
    run(tmp_path, form, 1100, engine)


@pytest.mark.parametrize("form", ["wide_concat", "wide_split"])
def test_hundreds_of_parts_share_a_few_kernels(tmp_path, monkeypatch, form):
    modules, optimized = [], jit._optimized
    monkeypatch.setattr(jit, "_optimized", lambda text, *rest: modules.append(text) or optimized(text, *rest))
    run(tmp_path, form, 500, "compiled")
    assert len(modules) < 10

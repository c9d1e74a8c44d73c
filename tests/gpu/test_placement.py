"""Models on a GPU: what runs where, what is copied, and the errors of a device that cannot be used."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from support.engine_testing import constant, node

import tensorkiln
from tensorkiln import dtypes, errors, flags
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.backends.gpu import GpuBackend, open_driver
from tensorkiln.backends.gpu.kernels.phases import Capabilities
from tensorkiln.graph.nodes import Endpoint, Function
from tensorkiln.hlo.ir import Parameter
from tensorkiln.runtime.program import Program
from tensorkiln.runtime.session import Session

pytestmark = pytest.mark.usefixtures("opencl_device")

F32, F64, I32 = dtypes.F32, dtypes.F64, dtypes.I32
ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples/classifier.pbtxt")
SIZE = 10_000
X = np.arange(SIZE, dtype=F32)


class Graph:
    def __init__(self, nodes, device="opencl", **options):
        self.session = Session(Function("graph", {x.name: x for x in nodes}), device=device, **options)
        self._requests = {}

    def run(self, fetches=(), targets=(), **feeds):
        key = *fetches, *targets
        if key not in self._requests:
            self._requests[key] = self.session.prepare([*map(Endpoint, feeds)], [*map(Endpoint, fetches)], targets)
        return self._requests[key](list(feeds.values()), None)


@pytest.fixture
def traffic(monkeypatch):
    """Counts the large copies of each kind, and the ops that run on the host."""
    driver, counts = open_driver("opencl", 0), Counter()

    def watch(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: counts.update(note(*arguments)) or original(*arguments))

    watch(driver, "upload", lambda block, offset, array: ["upload"] * (array.nbytes >= X.nbytes))
    watch(driver, "download", lambda array, block, offset: ["download"] * (array.nbytes >= X.nbytes))
    watch(driver, "copy", lambda *arguments: ["copy"] * (arguments[-1] >= X.nbytes))
    host_ops, compile_for_cpu = {}, CpuBackend.compile

    def compile_and_note(backend, computation):
        module = compile_for_cpu(backend, computation)
        host_ops[module] = _ops_in(computation)
        return module

    monkeypatch.setattr(CpuBackend, "compile", compile_and_note)
    watch(Program, "run", lambda program, *_: host_ops.get(program.module, ()))
    return counts


def _ops_in(computation):
    return {x.origin.op for x in computation.walk() if x.origin and not isinstance(x, Parameter)}


def placeholder(dtype=F32):
    return node("x", "Placeholder", dtype=dtype)


@pytest.mark.parametrize("engine", ["auto", "compiled", "dataflow"])
def test_a_model_gives_the_answers_of_the_cpu(engine):
    feeds = {"points": np.random.default_rng(0).normal(size=(7, 2))}
    with tensorkiln.load(EXAMPLE, device="opencl:0", engine=engine) as ours, tensorkiln.load(EXAMPLE) as cpu:
        np.testing.assert_allclose(ours.run("scores:0", feeds), cpu.run("scores:0", feeds), rtol=1e-5)


def test_each_shape_gets_one_program(monkeypatch):
    shapes, compile = [], GpuBackend.compile

    def compile_and_note(backend, computation, kept):
        shapes.append(computation.parameters[0].shape)
        return compile(backend, computation, kept)

    monkeypatch.setattr(GpuBackend, "compile", compile_and_note)
    graph = Graph([placeholder(), node("y", "Neg", "x", T=F32)], engine="compiled")
    for size in (3, 5, 3, 5):
        np.testing.assert_array_equal(graph.run(["y"], x=X[:size]), [-X[:size]])
    assert shapes == [(3,), (5,)]


@pytest.mark.parametrize("engine", ["compiled", "dataflow"])
def test_variables_and_weights_stay_on_the_device(engine, traffic):
    graph = Graph(
        [
            node("v", "VarHandleOp", dtype=F32, shape=(SIZE,)),
            constant("step", X),
            node("init", "AssignVariableOp", "v", "step", dtype=F32),
            node("add", "AssignAddVariableOp", "v", "step", dtype=F32),
            node("read", "ReadVariableOp", "v", dtype=F32),
            constant("axis", np.int32(0)),
            node("largest", "Max", "read", "axis", T=F32),
        ],
        engine=engine,
    )
    graph.run(targets=["init"])
    graph.run(targets=["add"])
    graph.run(["largest"])
    traffic.clear()
    for count in range(3, 6):
        graph.run(targets=["add"])
        assert graph.run(["largest"]) == [count * X[-1]]
    assert set(traffic) <= {"copy"}
    (snapshot,) = graph.run(["read"])
    graph.run(targets=["add"])
    np.testing.assert_array_equal(snapshot, 5 * X)


def test_a_dataflow_loop_hands_buffers_on_and_counts_on_the_host(traffic):
    def variable(name, start, dtype):
        return [
            node(f"{name}/enter", "Enter", start, T=dtype, frame_name="loop"),
            node(f"{name}/merge", "Merge", f"{name}/enter", f"{name}/next", T=dtype, N=2),
            node(name, "Switch", f"{name}/merge", "go", T=dtype),
            node(f"{name}/body", "Identity", f"{name}:1", T=dtype),
            node(f"{name}/next", "NextIteration", f"{name}/new", T=dtype),
            node(f"{name}/exit", "Exit", name, T=dtype),
        ]

    nodes = [
        *(placeholder(), constant("zero", np.int32(0)), *variable("i", "zero", I32), *variable("y", "x", F32)),
        *(constant("one", np.int32(1), "^i/body"), constant("count", np.int32(9), "^i/merge")),
        *(node("less", "Less", "i/merge", "count", T=I32), node("go", "LoopCond", "less")),
        *(node("i/new", "AddV2", "i/body", "one", T=I32), node("y/new", "Neg", "y/body", T=F32)),
    ]
    np.testing.assert_array_equal(Graph(nodes, engine="dataflow").run(["y/exit"], x=X), [-X])
    assert traffic == {"upload": 1, "download": 1, "Less": 10, "AddV2": 9}


def test_host_ops_and_custom_ops_get_copies(traffic):
    nodes = [
        placeholder(),
        node("floor", "Floor", "x", T=F32),
        node("unique", "Unique", "floor", T=F32),
        node("negated", "Neg", "unique", T=F32),
        node("custom", "Reversed", "negated"),
        node("y", "Abs", "custom", T=F32),
    ]
    (y,) = Graph(nodes, custom_ops={"Reversed": lambda x: (x[::-1],)}).run(["y"], x=X / 1000)
    np.testing.assert_array_equal(y, np.arange(10)[::-1])
    assert set(traffic) == {"upload", "download", "Unique"}


def random_graph(op):
    bounds = ["low", "high"] if op == "RandomUniformInt" else []
    types = {"Tout": I32} if bounds else {"dtype": F32}
    return [
        *(constant("shape", np.int32([500])), constant("low", np.int32(0)), constant("high", np.int32(99))),
        node("random", op, "shape", *bounds, T=I32, seed=3, seed2=4, **types),
        node("y", "Neg", "random", T=I32 if bounds else F32),
    ]


@pytest.mark.parametrize("op", ["RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"])
def test_the_flag_keeps_random_ops_on_the_host_with_the_same_numbers(op, traffic):
    def draws(device, **options):
        graph = Graph(random_graph(op), device, **options)
        return [graph.run(["y"]) for _ in range(2)]

    on_device = draws("opencl")
    assert not traffic
    np.testing.assert_array_equal(on_device, draws("cpu"))
    traffic.clear()
    with flags.overridden(flags.Flags(tf_enable_prng_ops_gpu=False)):
        np.testing.assert_allclose(draws("opencl"), on_device, rtol=0, atol=0 if "Uniform" in op else 1e-5)
        assert set(traffic) == {op}
        with pytest.raises(errors.UnimplementedError, match=f"'random' .{op}.*--tf_enable_prng_ops_gpu"):
            draws("opencl", engine="compiled")


def test_a_device_without_f64_leaves_it_to_the_host_or_says_so(monkeypatch, traffic):
    monkeypatch.setattr(open_driver("opencl", 0), "capabilities", Capabilities(has_f64=False))
    nodes = [
        placeholder(F64),
        node("root", "Sqrt", "x", T=F64),
        node("narrow", "Cast", "root", SrcT=F64, DstT=F32),
        node("y", "Neg", "narrow", T=F32),
    ]
    assert Graph(nodes).run(["y"], x=np.array(9.0)) == [-3]
    assert set(traffic) == {"Sqrt", "Cast"}
    with pytest.raises(errors.UnimplementedError, match=r"'root' \(Sqrt\): the device has no float64"):
        Graph(nodes, engine="compiled").run(["y"], x=np.array(9.0))


def test_an_unknown_device_is_refused_at_once():
    with pytest.raises(errors.UnavailableError, match="no device 'opencl:99'; the driver finds opencl:0"):
        tensorkiln.load(EXAMPLE, device="opencl:99")
    with pytest.raises(errors.InvalidArgumentError, match="must be cpu, cuda"):
        tensorkiln.load(EXAMPLE, device="gpu")


def python(code, **environment):
    command = [sys.executable, "-c", f"import sys, tensorkiln\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)


@pytest.mark.parametrize(("kind", "library"), [("cuda", "cupy"), ("opencl", "pyopencl")])
def test_a_missing_extra_is_named(kind, library):
    error = python(f"sys.modules[{library!r}] = None; tensorkiln.load({EXAMPLE!r}, device={kind!r})").stderr
    assert "UnavailableError" in error and f'pip install "tensorkiln[{kind}]"' in error


def test_a_missing_opencl_driver_is_named(monkeypatch):
    def no_platforms():
        raise cl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")

    monkeypatch.setattr(cl, "get_platforms", no_platforms)
    with pytest.raises(errors.UnavailableError, match="there is no OpenCL driver"):
        tensorkiln.load(EXAMPLE, device="opencl:7")


def test_a_forked_child_is_told_that_it_cannot_use_the_device(monkeypatch):
    with tensorkiln.load(EXAMPLE, device="opencl") as model:
        monkeypatch.setattr(open_driver("opencl", 0), "_process", -1)
        with pytest.raises(errors.FailedPreconditionError, match="spawn"):
            model.run("scores:0", {"points": [[1, 2]]})


def test_the_cpu_imports_nothing_of_the_gpu():
    run = f"tensorkiln.load({EXAMPLE!r}).run('scores:0', {{'points': [[1, 2]]}})"
    modules = python(f"{run}; print(*sys.modules)").stdout
    assert "backends.cpu" in modules and not any(word in modules for word in ("backends.gpu", "cupy", "pyopencl"))


def test_the_benchmark_checks_and_times_every_workload():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device", "opencl", "--peer", "numpy", "--small"]
    *rows, mean = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout.splitlines()[
        2:
    ]
    assert [row.split(maxsplit=4)[-1] for row in rows] == ["right"] * 7 and mean.startswith("geometric mean")

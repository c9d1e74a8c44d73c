"""Objects for other CPUs. qemu-user runs them, and stands in for CPUs that lack their instructions."""

import numpy as np
import pytest
import tensorflow as tf
from support.backend_testing import assert_arrays_near, run_natively, traced
from support.differential import assert_same
from support.export_testing import (
    ARM,
    HERE,
    Linked,
    OpenFailed,
    export,
    export_computation,
    needs,
    needs_arm,
    run_exported,
)
from support.saved_files import tf1, write_graph

from fuzz.programs.builder import Program
from fuzz.recipes import Recipe
from tensorkiln import hlo
from tensorkiln.backends.cpu.llvm import jit
from tensorkiln.backends.cpu.llvm.llvm_printer import print_module
from tensorkiln.codegen import loops as k
from tensorkiln.export import machines
from tensorkiln.hlo.primitives import FftType
from tensorkiln.hlo.routines.linalg import Cholesky
from tensorkiln.support import target

pytestmark = needs("cc")
on_x86 = pytest.mark.skipif(not target.host().is_x86, reason="only x86-64 can make its objects")


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A graph with most kinds of kernel, its input, and TensorFlow's answers."""
    rng = np.random.default_rng(0)

    def weights(*shape):
        return (rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)

    def build():
        x = tf1.placeholder(tf.float32, [1, 20, 20, 3], "x")
        y = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 40), 1, "SAME"))
        y = tf.sigmoid(tf.nn.depthwise_conv2d(y, weights(3, 3, 40, 1), [1] * 4, "SAME"))
        y = tf.nn.max_pool2d(tf.math.erf(tf.nn.conv2d(y, weights(3, 3, 40, 70), 1, "SAME")), 2, 2, "VALID")
        dense = weights(70, 70)
        _, y = tf.while_loop(lambda i, y: i < 9, lambda i, y: (i + 1, tf.sin(y @ dense)), [0, tf.reshape(y, [100, 70])])
        bits = tf.random.stateless_uniform([3000], [tf.argmax(tf.reshape(x, [-1])), 2], 0, 1000, tf.int32)
        halves = [tf.cast(tf.cast(tf.cast(x, tf.float64), kind) * 3, tf.float32) for kind in (tf.float16, tf.bfloat16)]
        tiny = tf.bitcast(tf.square(x * 1e-21), tf.int32)  # denormals, which are flushed
        results = [tf.nn.softmax(y), tf.argsort(bits, stable=True), tf.math.top_k(bits, 5).values, halves, tiny]
        fetched = {f"y{i}": tf.identity(result, f"y{i}") for i, result in enumerate(results)}
        with tf1.Session(config=config) as session:
            expected.update(session.run(fetched, {x: image}))

    config = tf1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    image, expected = rng.normal(size=(1, 20, 20, 3)).astype(np.float32), {}
    return write_graph(tmp_path_factory.mktemp("network") / "graph.pb", build), image, expected


@pytest.mark.parametrize(
    ("options", "machine", "emulated"),
    [
        pytest.param([], HERE, None, id="this machine"),
        pytest.param(["--target=aarch64-linux-gnu"], ARM, "cortex-a53", marks=needs_arm, id="aarch64"),
        pytest.param(["--target=x86_64-linux-gnu"], HERE, "Opteron_G1", marks=[on_x86, needs("qemu-x86_64")], id="v1"),
        pytest.param(["--cpu=znver2"], HERE, "Haswell", marks=[on_x86, needs("qemu-x86_64")], id="v3"),
    ],
)
def test_a_network_on_the_oldest_cpu_that_it_was_made_for(network, tmp_path, options, machine, emulated):
    graph, image, expected = network
    linked = Linked(export(graph, tmp_path, *options, *(f"--fetch={key}" for key in expected)), machine)
    # Unlike a real CPU, qemu 7.2 reads the lanes that an AVX load masks off, so it needs room after each tensor.
    under = emulated and [*(linked.emulator or ["qemu-x86_64", "-E", "SLACK=64"]), "-cpu", emulated]
    ((alone,), (shared,)) = (linked({"x": image}, threads=threads, under=under) for threads in (1, 3))
    np.testing.assert_equal(alone, shared)
    for key, wanted in expected.items():
        assert_same(alone[key], np.asarray(wanted), 1e-4 if key == "y0" else None)


@pytest.mark.parametrize("machine", [HERE, pytest.param(ARM, marks=needs_arm)], ids=["this machine", "aarch64"])
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_equal_the_evaluator(machine, seed):
    program = Program(Recipe(seed))
    computation, ours, theirs = program.computation, program.arguments(), program.arguments()
    found = run_exported(computation, ours, machine)
    np.testing.assert_equal([*found, *ours], [*hlo.evaluate(computation, theirs), *theirs])


def test_an_object_for_this_machine_gives_the_jit_s_bits():
    computation = traced(lambda x, w: hlo.tanh(hlo.dot(x, w)), "f32[33,300]", "weight f32[300,50]")
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=x.shape).astype(np.float32) / 4 for x in computation.parameters]
    np.testing.assert_equal(run_exported(computation, arguments), list(run_natively(computation, arguments)))


@pytest.mark.parametrize("machine", [HERE, pytest.param(ARM, marks=needs_arm)], ids=["this machine", "aarch64"])
def test_an_object_holds_the_tables_of_a_fourier_transform(machine):
    computation = traced(lambda x: hlo.fft([x], FftType.RFFT, 1, 400), "f32[11,400]")
    arguments = [np.random.default_rng(0).standard_normal((11, 400), np.float32)]
    assert_arrays_near(run_exported(computation, arguments, machine), hlo.evaluate(computation, arguments), 1e-6)


@pytest.mark.parametrize("machine", [HERE, pytest.param(ARM, marks=needs_arm)], ids=["this machine", "aarch64"])
def test_an_object_holds_the_subroutines_of_linear_algebra(machine):
    computation = traced(lambda a: Cholesky((a,)).results()[0], "f64[1,150,150]")
    a = np.random.default_rng(0).standard_normal((1, 150, 150)) + 50 * np.eye(150)
    assert_arrays_near(run_exported(computation, [a], machine), [np.linalg.cholesky(a)], 1e-14)


@on_x86
@needs("qemu-x86_64")
@pytest.mark.parametrize(
    ("cpu", "emulated", "message"),
    [
        ("x86-64-v4", "Haswell", "lacks the avx512f instructions"),
        ("x86-64-v3", "Opteron_G1", "lacks the avx2 instructions"),
        ("x86-64-v3", "Haswell,-fma", "lacks the fma instructions"),
        ("x86-64-v2", "core2duo", "lacks the sse4.1 instructions"),
    ],
)
def test_a_cpu_that_lacks_the_instructions_is_told_so(tmp_path, cpu, emulated, message):
    export_computation(traced(hlo.tanh, "f32[100]"), [None], tmp_path, machines.choose(None, cpu))
    with pytest.raises(OpenFailed, match=f"{message}.*exported for {cpu}.*--cpu"):
        Linked(tmp_path)(under=["qemu-x86_64", "-cpu", emulated])


def test_llvm_knows_every_cpu_that_is_offered(capfd):
    with k.function("nothing", []) as function:
        pass
    for machine in (*machines._X86.values(), *machines._ARM.values()):
        jit.object_code(print_module([function], machine), machines.baseline(machine))
    assert capfd.readouterr().err == ""

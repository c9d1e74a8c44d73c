"""Host ops and custom ops as steps of one native program."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.differential import floats, integers
from support.engine_testing import Engine, Engines
from support.twins import after, counted, raw, tf, tf1, twins

import tensorkiln
from tensorkiln import errors
from tensorkiln.hlo.host_calls import HostCall
from tensorkiln.runtime.executor.dataflow import Executor
from tensorkiln.support import profiling


@pytest.fixture
def no_executor(monkeypatch):
    def refuse(self, function, refusal=None):
        raise AssertionError(f"the request is not one program: {refusal}")

    monkeypatch.setattr(Executor, "runner", refuse)


def png(*shape):
    return tf.io.encode_png(integers(*shape, dtype=np.uint8, high=256)).numpy()


def exported(tmp_path, build):
    """Writes the graph with the definitions of its ops and the shapes of their outputs."""
    with twins(functional=False):
        build()
        tf1.train.export_meta_graph(str(tmp_path / "graph.meta"))
    return tmp_path / "graph.meta"


def custom(inputs, dtype, shape, name="custom"):
    (y,) = raw.PyFunc(input=inputs, token="", Tout=[dtype], name=name)
    y.set_shape(shape)
    return y


def with_custom_op(tmp_path, build, function, **options):
    path = exported(tmp_path, build)
    return tensorkiln.load(path, custom_ops={"PyFunc": lambda *inputs, **attrs: (function(*inputs),)}, **options)


def doubled_custom_op():
    tf.identity(custom([tf1.placeholder("float32", [None], "x") + 1], "float32", [3]) * 2, "y")


@pytest.mark.parametrize("native", [False, True])
def test_images_of_any_size_are_decoded_in_a_loop(no_executor, native):
    images = [png(5, 7, 3), png(1, 1, 1), png(9, 2, 4)]
    with twins():
        files = tf1.placeholder("string", [None])

        def decode(contents):
            return tf.image.resize(tf.io.decode_png(contents, channels=3), [4, 4])

        y = tf.map_fn(decode, files, fn_output_signature="float32") / 255
        engines = Engines(["auto"], native=native)
        for batch in (images, images[:1]):
            engines.agree(y, {files: batch}, 1e-5)
        engines.all_fail(y, {files: [images[0], images[1][:20]]}, at="DecodePng")
        assert len(engines.engines["auto"].backend.computations) == 1


def test_complex_empty_and_string_tensors_go_both_ways(no_executor):
    with twins():
        x, text = tf1.placeholder("float32", [None, 2, 2]), tf1.placeholder("string", [None])
        values, _ = raw.Eig(input=tf.complex(x, x), Tout="complex64")
        swapped = tf.strings.regex_replace(text + "!", r"(\w)(\w)", r"\2\1")
        results = [tf.abs(values), swapped + text, tf.strings.regex_full_match(swapped, "b.*")]
        engines = Engines(["auto"], native=True)
        engines.agree(results, {x: floats(3, 2, 2), text: [b"abc", b"", b"\xffxy"]}, 1e-4)
        engines.agree(results, {x: floats(0, 2, 2), text: np.empty(0, object)})


def test_the_compiled_engine_names_the_node():
    with twins():
        x = tf1.placeholder("float32", [2, 2])
        values, _ = raw.Eig(input=x, Tout="complex64")
        with pytest.raises(errors.UnimplementedError, match=r"'Eig'.*runs in Python"):
            Engine("compiled").run(values, {x: floats(2, 2)})


def test_an_animation_goes_to_the_executor():
    gif = bytes.fromhex("47494638396101000100800000102030ffffff2c00000000010001000002024401003b")
    still = png(2, 3, 3)
    with twins():
        contents = tf1.placeholder("string", [])
        y = tf.cast(tf.io.decode_image(contents), "float32") + 1
        engines = Engines(["auto"])
        for image in (still, gif, still):
            engines.agree(y, {contents: image})
        assert HostCall in engines.engines["auto"].compiled_primitives()


def test_prints_run_once_and_in_order(no_executor, capsys):
    with twins():
        n = tf1.placeholder("int32", [])

        def step(i, total):
            with after(raw.PrintV2(input=tf.gather(["a", "b", "c"], i), output_stream="stdout", end="")):
                return [total + i]

        (total,) = counted(n, step, [0], parallel_iterations=1)
        with after(total):
            last = raw.PrintV2(input="!", output_stream="stdout")
        assert Engine("auto", native=True).run([total, last], {n: 3}) == [3]
    assert capsys.readouterr().out == "abc!\n"


def test_nothing_is_assumed_after_a_print(no_executor, capsys):
    with twins():
        x = tf1.placeholder("float32", [None])
        with after(raw.PrintV2(input="once", output_stream="stdout")):
            y = tf.boolean_mask(x, x > 0) + tf.boolean_mask(x, x < 0)
        (found,) = Engine("auto").run(y, {x: [1, 2, -5]})
    assert (found.tolist(), capsys.readouterr().out) == ([-4, -3], "once\n")


def test_a_custom_op_may_keep_its_inputs_and_give_other_sizes(tmp_path, no_executor):
    kept = []
    model = with_custom_op(tmp_path, doubled_custom_op, lambda x: kept.append(x) or np.tile(x, 2)[::-1])
    for x in ([1, 2], [], [3]):
        np.testing.assert_array_equal(model.run("y:0", {"x:0": x}), (np.tile(x, 2)[::-1] + 1) * 2)
    assert [x.tolist() for x in kept] == [[2, 3], [], [4]]
    assert not kept[0].flags.writeable


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[None], errors.InvalidArgumentError, r"'custom'.*float32 \[1, 1\], but the graph says float32 \["),
        (lambda x: x.astype(np.int8), errors.InvalidArgumentError, "'custom'.*gives int8"),
        (lambda x: x[5], errors.UnknownError, "'custom'.*IndexError"),
        (lambda x: np.zeros(1 << 20, np.float32), errors.ResourceExhaustedError, "'custom'.*memory limit"),
        (lambda x: time.sleep(0.2) or x, errors.DeadlineExceededError, "timeout"),
        (lambda x: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_usable(tmp_path, no_executor, ctrl_c, function, error, message):
    model = with_custom_op(tmp_path, doubled_custom_op, lambda x: function(x) if x[0] < 0 else x, memory_limit=1 << 20)
    assert model.run("y:0", {"x:0": [1]}) == [4]
    with pytest.raises(error, match=message):
        model.run("y:0", {"x:0": [-5]}, timeout=0.1 if error is errors.DeadlineExceededError else None)
    assert model.run("y:0", {"x:0": [2]}) == [6]


def test_a_long_loop_keeps_no_dead_results(tmp_path, no_executor):
    def build():
        (text,) = counted(2000, lambda i, text: [custom([text, i], "string", [])], [tf.constant("")])
        tf.identity(text, "y")

    model = with_custom_op(
        tmp_path, build, lambda text, i: b"%d" % i + text.item()[:9] + bytes(50_000), memory_limit=8 << 20
    )
    assert model.run("y:0").item()[:13] == b"1999199819971"


@pytest.mark.parametrize("writes", [False, True])
def test_a_custom_op_may_wait_for_a_call_that_writes(tmp_path, writes):
    def build():
        counter = raw.VarHandleOp(dtype="float32", shape=[], shared_name="counter")
        raw.AssignVariableOp(resource=counter, value=5.0, name="reset")
        with after([raw.AssignAddVariableOp(resource=counter, value=1.0)] * writes):
            tf.add(custom([raw.ReadVariableOp(resource=counter, dtype="float32")], "float32", []), 1, name="y")

    def reset_elsewhere(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model.run, ["reset"], timeout=30).result()
        return x

    model = with_custom_op(tmp_path, build, reset_elsewhere)
    model.run(["reset"])
    assert model.run("y:0") == 6 + writes


def test_a_custom_op_may_run_its_own_request(tmp_path, no_executor):
    model = with_custom_op(tmp_path, doubled_custom_op, lambda x: model.run("y:0", {"x:0": x}) if x[0] < 3 else x)
    assert model.run("y:0", {"x:0": [0]}) == [24]


def test_a_profile_shows_the_call(tmp_path, no_executor):
    with profiling.recording() as profile:
        with_custom_op(tmp_path, doubled_custom_op, abs).run("y:0", {"x:0": [1]})
    assert profile.runs[profiling.Part(profiling.Work("host", "PyFunc", ("custom",)), None)] == 1


def test_a_warm_start_neither_lowers_nor_loads_llvm(tmp_path):
    def build():
        text = tf1.placeholder("string", [None], "x")
        tf.identity(custom([tf.strings.regex_replace(text, "(a)(b)", r"\2\1")], "string", [None]), "y")

    path, cache = exported(tmp_path, build), tmp_path / "cache"
    options = {"custom_ops": {"PyFunc": lambda x, **attrs: (x,)}, "cache": cache}
    assert tensorkiln.load(path, **options).run("y:0", {"x:0": [b"ab"]}) == [b"ba"]
    script = f"""
import sys, tensorkiln
from tensorkiln.runtime.compiler import Compiler
del Compiler.lower
model = tensorkiln.load({str(path)!r}, cache={str(cache)!r}, custom_ops={{"PyFunc": lambda x, **attrs: (x + b"!",)}})
print(model.run("y:0", {{"x:0": [b"cab", b""]}}).tolist(), "llvmlite.binding" in sys.modules)
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "empty")}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=False)
    assert done.stdout == "[b'cba!', b'!'] False\n", done.stderr

"""From the command line to a C program, whose answers are compared with TensorFlow's."""

import numpy as np
import pytest
import tensorflow as tf
from support.differential import assert_same
from support.export_testing import Linked, exit_code, export, needs, run
from support.saved_files import WEIGHTS, X, product, tf1, write_graph, write_meta, write_saved_model

pytestmark = needs("cc")

TWO_BY_THREE = "shape { dim { size: 2 } dim { size: 3 } }"


def assert_same_steps(folder, build, fetches, steps, *options):
    """Each run of one handle must give what the same run of one session gives."""
    with tf.Graph().as_default(), tf1.Session() as session:
        build()
        session.run(tf1.global_variables_initializer())
        tf1.train.Saver(allow_empty=True).save(session, str(folder / "saved"))
        tf1.train.export_meta_graph(str(folder / "saved.meta"))
        expected = [session.run({x: x for x in fetches}, {f"{k}:0": v for k, v in step.items()}) for step in steps]
    shapes = [f"--shape={key}={','.join(map(str, np.shape(x)))}" for key, x in steps[0].items()]
    export(folder / "saved.meta", folder, *shapes, *(f"--fetch={x}" for x in fetches), *options)
    for found, wanted in zip(Linked(folder)(*steps), expected, strict=True):
        assert found.keys() == {key for key, x in wanted.items() if x is not None}, found
        for key, value in found.items():
            assert_same(value, np.asarray(wanted[key]), 1e-5 if value.dtype == np.float32 else None)


def test_a_signature_has_its_tensors_in_the_order_of_their_keys(tmp_path):
    def serve(z, b, A):
        return {"out_2": z * 2, "out_10": b + 1, "Out": ~A, "same": b, "again": b}

    specs = [tf.TensorSpec([None, 3], tf.bfloat16), tf.TensorSpec([2], tf.int64), tf.TensorSpec([], tf.bool)]
    tf.saved_model.save(
        tf.Module(), str(tmp_path / "saved"), tf.function(serve, input_signature=specs, autograph=False)
    )
    linked = Linked(export(tmp_path / "saved", tmp_path, "--shape=z=1,3"))
    assert list(linked.inputs) == sorted(linked.inputs) and len(linked.inputs) == 3
    assert list(linked.outputs) == ["Out", "again", "out_10", "out_2", "same"]
    (found,) = linked({"z": [[1, 2, 3]], "b": [2**40, -1], "A": True, "a": True})
    assert [x.tolist() for x in found.values()] == [False, [2**40, -1], [2**40 + 1, 0], [[2, 4, 6]], [2**40, -1]]


def test_an_output_that_is_left_out_need_not_compile_but_effects_stay(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([2])], autograph=False)
    def classify(x):
        label = tf.gather(["cat", "dog"], tf.argmax(x))
        return {"label": label, "scores": x * module.calls, "count": module.calls.assign_add(1.0)}

    module = tf.Module()
    module.calls = tf.Variable(1.0)
    tf.saved_model.save(module, str(tmp_path / "saved"), {"classify": classify})
    assert exit_code(tmp_path / "saved", tmp_path) == 1
    linked = Linked(export(tmp_path / "saved", tmp_path, "--signature=classify", "--fetch=scores"))
    np.testing.assert_equal(linked({"x": [1, 3]}, {"x": [1, 3]}), [{"scores": [1, 3]}, {"scores": [2, 6]}])


def test_an_export_needs_the_model_no_more_and_is_the_same_each_time(tmp_path):
    saved = write_saved_model(tmp_path / "saved")
    first, second = (export(saved, tmp_path / name / "new folder", "--shape=x=1,6") for name in "ab")
    assert sorted(x.name for x in first.iterdir()) == ["model.h", "model.o", "model.weights"]
    assert all(x.read_bytes() == (second / x.name).read_bytes() for x in first.iterdir())
    saved.rename(tmp_path / "gone")
    np.testing.assert_array_equal(Linked(first)({"x": X})[0]["y"], X @ WEIGHTS)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_handle_keeps_its_variables(tmp_path, use_resource):
    def build():
        y = product(tf1.Variable(WEIGHTS, use_resource=use_resource))
        loss = tf.reduce_mean(tf.square(y), name="loss")
        with tf.control_dependencies([loss]):
            tf1.train.AdamOptimizer(0.5).minimize(loss, name="train")

    assert_same_steps(tmp_path, build, ["loss:0", "train"], [{"x": X}, {"x": -2 * X}, {"x": X}])


def test_seeded_random_ops_go_on_with_their_streams(tmp_path):
    def build():
        tf1.set_random_seed(3)
        tf.random.uniform([5], maxval=1 << 30, dtype=tf.int32, seed=4, name="bits")
        tf.random.normal([7], seed=5, name="normal")

    assert_same_steps(tmp_path, build, ["bits:0", "normal:0"], [{}] * 3)


def test_unseeded_random_ops_differ_in_each_run_and_each_handle(tmp_path):
    graph = write_graph(tmp_path / "graph.pb", lambda: tf.identity(tf.random.uniform([4]), "y"))
    linked = Linked(export(graph, tmp_path, "--fetch=y"))
    assert len({x["y"].tobytes() for _ in range(2) for x in linked({}, {})}) == 4


FORKING = """
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "model.h"

static void draw(model_model *model) {
    long long seeded, unseeded;
    void *outputs[] = {&seeded, &unseeded};
    if (!model_run(model, NULL, outputs))
        printf("%lld %lld\\n", seeded, unseeded);
    fflush(stdout);
}

int main(void) {
    model_model *model = model_open("model.weights", 1);
    draw(model);
    for (int child = 0; child < 2; child++) {
        if (!fork()) {
            draw(model);
            _exit(0);
        }
        wait(NULL);
    }
    draw(model);
    return 0;
}
"""


def test_forked_children_share_only_seeded_streams(tmp_path):
    def build():
        for name, seed in ("seeded", 1), ("unseeded", None):
            tf.random.uniform([], maxval=1 << 62, dtype=tf.int64, seed=seed, name=name)

    export(write_graph(tmp_path / "graph.pb", build), tmp_path, "--fetch=seeded", "--fetch=unseeded")
    (tmp_path / "main.c").write_text(FORKING)
    run("cc", "main.c", "model.o", "-lm", "-lpthread", "-o", "main", cwd=tmp_path)
    numbers = run("./main", cwd=tmp_path).split()
    assert (len(set(numbers[2::2])), len(set(numbers[1::2]))) == (1, 4)


def test_a_loop_with_a_growing_list(tmp_path):
    def build():
        def body(i, items):
            return i + 1, items.write(i, tf.fill([3], i * i))

        count = tf1.placeholder(tf.int32, [], "count")
        start = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[3])
        _, items = tf.while_loop(lambda i, _: i < count, body, [0, start])
        tf.identity(items.read(count // 2) + items.size(), "y")

    assert_same_steps(tmp_path, build, ["y:0"], [{"count": 3}, {"count": 5000}, {"count": 1}])


def test_a_failed_check_gives_a_message_and_the_handle_goes_on(tmp_path):
    def build():
        i = tf1.placeholder(tf.int32, [], "i")
        with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.not_equal(i, 2), data=["100%s %n", i], name="a")]):
            tf.identity(tf.gather([10, 20, 30], i, name="lookup") // i, "y")

    linked = Linked(export(write_graph(tmp_path / "graph.pb", build), tmp_path, "--fetch=y"))
    outside, asserted, by_zero, fine = linked(*({"i": i} for i in (-7, 2, 0, 1)))
    assert outside.startswith("InvalidArgumentError: node 'lookup'") and "-7" in outside
    assert "node 'a' (Assert)" in asserted and "[100%s %n] [2]" in asserted
    assert "division by zero" in by_zero
    assert fine == {"y": 20}


def test_another_checkpoint(tmp_path):
    write_meta(tmp_path / "saved")
    graph = write_graph(tmp_path / "graph.pb", lambda: product(tf1.get_variable("w", [6, 2])))
    export(graph, tmp_path, "--checkpoint", tmp_path / "saved", "--fetch=y", "--shape=x=1,6")
    np.testing.assert_array_equal(Linked(tmp_path)({"x": X})[0]["y"], X @ WEIGHTS)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    def build():
        x = tf1.placeholder(tf.float32, [None, 3], "x")
        tf.split(tf.multiply(x, tf1.placeholder(tf.float32, None, "scale"), "scaled"), 2, name="halves")
        total, step = (tf1.Variable(np.zeros((2, 3), np.float32), name=x, use_resource=True) for x in ("total", "step"))
        with tf.control_dependencies([total.assign_add(step * x)]):
            tf.reduce_sum(total.read_value(), name="sum")
        tf.where(x > 0, name="places")
        tf.as_string(x, name="text")
        tf.strings.length(tf1.placeholder(tf.string, [2], "words"), name="lengths")
        tf.matmul(x, tf.ones([3, 2]), name="y") + tf.ones([5, 2])
        tf1.py_func(abs, [x], tf.float32, name="python")

    return write_graph(tmp_path_factory.mktemp("graph") / "graph.pb", build)


def configured(folder, text):
    (folder / "config.pbtxt").write_text(text)
    return "--config", folder / "config.pbtxt"


def test_a_config_names_feeds_and_fetches(graph, tmp_path):
    config = f"""
        # A feed with no shape is a scalar.
        feed {{ id {{ node_name: "x" }} {TWO_BY_THREE} name: "a" }}
        feed {{ id {{ node_name: "scale" }} type: DT_FLOAT }}
        fetch {{ id {{ node_name: "halves" output_index: 1 }} }}
        fetch {{ id {{ node_name: "halves" }} name: "first" }}
    """
    (found,) = Linked(export(graph, tmp_path, *configured(tmp_path, config)))({"a": X.reshape(2, 3), "scale": 3})
    assert {key: x.tolist() for key, x in found.items()} == {"first": [[3, 0, 6]], "halves:1": [[0, 0, -3]]}


def test_a_config_s_variables_are_the_caller_s(graph, tmp_path):
    config = f"""
        feed {{ id {{ node_name: "x" }} {TWO_BY_THREE} }}
        fetch {{ id {{ node_name: "sum" }} }}
        variable {{ node_name: "total" {TWO_BY_THREE} type: DT_FLOAT }}
        variable {{ node_name: "step" {TWO_BY_THREE} type: DT_FLOAT readonly: true }}
    """
    linked, x = Linked(export(graph, tmp_path, *configured(tmp_path, config))), X.reshape(2, 3)
    for n, found in enumerate(linked(*({"x": x, "total": x * 0 + n, "step": x + n} for n in range(2)))):
        np.testing.assert_equal(found, {"sum": (n + (x + n) * x).sum(), "total": n + (x + n) * x})


def test_any_tensor_can_be_an_input(graph, tmp_path):
    linked = Linked(export(graph, tmp_path, "--shape=scaled=2,3", "--fetch=halves:1"))
    assert linked({"scaled": X.reshape(2, 3)})[0]["halves:1"].tolist() == [[0, 0, -1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fetch=y", "input 'x' (float32 [?, 3]); give --shape=x=N,3"),
        ("--fetch=scaled --shape=x=1,3", "give --shape=scale=N,..."),
        ("--fetch=y --shape=x=1,4", "'x' is given the shape [1, 4], but must have [?, 3]"),
        ("--fetch=y --shape=x=-1,3", "must be NAME=SIZES"),
        ("--fetch=y --shape=x=99999999999999999,3", "'x' cannot be as large"),
        ("--fetch=y --shape=x=1,3 --shape=x:0=1,3", "the same tensor"),
        ("--fetch=y --shape=xx=1,3", "'xx'"),
        ("--shape=x=1,3", "--fetch"),
        ("--fetch=places --shape=x=1,3", "node 'places'"),
        ("--fetch=text --shape=x=1,3", "node 'text'"),
        ("--fetch=python --shape=x=1,3", "python"),
        ("--fetch=lengths", "'words' is string"),
        ("--fetch=add --shape=x=2,3", "node 'add'"),
        ("--fetch=sum --shape=x=2,3", "'step' has no value"),
        ("--fetch=total", "a resource cannot be fetched"),
        ("--fetch=y --name=a;b", "must be a C identifier"),
        ("--fetch=y --name=../a", "must be a C identifier"),
        ("--fetch=y --target=riscv64-linux-gnu", "give --target x86_64-linux-gnu or"),
        ("--fetch=y --target=aarch64 --cpu=cortex-a777", "did you mean 'cortex-a77'"),
        ("--fetch=y --config=config.pbtxt", "cannot go with"),
        ("--config=absent.pbtxt", "cannot read 'absent.pbtxt'"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(graph, tmp_path, capsys, options, message):
    assert exit_code(graph, tmp_path / "out", *options.split()) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


FEED = f'feed {{ id {{ node_name: "x" }} {TWO_BY_THREE} }} '
FETCH = 'fetch { id { node_name: "y" } } '


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("feed {", "config.pbtxt"),
        (FEED + FETCH + "fecth {}", "fecth"),
        (FEED, "there is no fetch"),
        (FEED + FEED + FETCH, "2 inputs have the name 'x'"),
        (FETCH, "'x'"),
        (FEED + FETCH.replace('"y"', '"yy"'), "'yy'"),
        (FEED + FETCH.replace("} }", "} type: DT_INT32 }"), "'y' is float32 [2, 2], but --config says int32"),
        (FEED.replace("size: 2", "size: -1") + FETCH, "give --shape=x=N,3"),
        (FEED + FETCH + 'variable { node_name: "scale" }', "this is not a variable"),
    ],
)
def test_a_wrong_config(graph, tmp_path, capsys, config, message):
    assert exit_code(graph, tmp_path / "out", *configured(tmp_path, config)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

import gc
import pickle
import weakref

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, X, product, tf1, write_graph, write_meta, write_saved_model

import tensorkiln
from tensorkiln import TensorSpec, errors
from tensorkiln.model import internals

KEY = "w/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_saved_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    def build():
        product(WEIGHTS)
        count = tf1.get_variable("count", initializer=0, use_resource=False)
        tf1.assign_add(count, 1, name="step")
        tf.negative(tf1.py_func(lambda: 1, [], tf.int16, name="reader"), name="negated")

    return write_graph(tmp_path_factory.mktemp("graph") / "graph.pb", build)


def test_signatures(folder):
    signatures = tensorkiln.load(folder).signatures
    serve = signatures["serving_default"]
    assert list(signatures) == ["serving_default"]
    assert (dict(serve.inputs), serve.outputs["y"].shape) == ({"x": TensorSpec(np.float32, (None, 6))}, (None, 2))
    for result in (serve(x=X), serve({"x": X.tolist()}), serve.run({"x": X}, timeout=60)):
        np.testing.assert_array_equal(result["y"], X @ WEIGHTS, strict=True)
    assert "other" not in signatures
    with pytest.raises(KeyError, match=r"no signature 'other'; it has \['serving_default'\]") as caught:
        signatures["other"]
    assert isinstance(caught.value, errors.NotFoundError)


def test_a_warm_call_still_checks_its_inputs(folder):
    serve, x = tensorkiln.load(folder).signatures["serving_default"], np.arange(12, dtype=np.float32).reshape(2, 6)
    for value in (x, x, np.asfortranarray(x), x.astype(">f4"), x.astype(np.int32), pickle.loads(pickle.dumps(x))):
        np.testing.assert_array_equal(serve(x=value)["y"], x @ WEIGHTS)
    for inputs, message in [
        ({"x": x.T}, r"'x' has shape \[6, 2\], but must have \[\?, 6\]"),
        ({}, r"needs the input 'x' \(float32 \[\?, 6\]\)"),
        ({"x": x, "xs": x}, "has no input 'xs'; did you mean 'x'"),
        (x, "takes its inputs by key"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            serve(inputs)


def test_a_signature_with_a_default(tmp_path):
    module, three = tf.Module(), tf.constant(3.0)
    specs = tf.TensorSpec([], name="x"), tf.TensorSpec([], name="gain")
    module.scale = tf.function(lambda x, gain=three: {"y": x * gain}, specs, autograph=False)
    tf.saved_model.save(module, str(tmp_path), module.scale)
    scale = tensorkiln.load(tmp_path, engine="dataflow").signatures["serving_default"]
    assert (scale(x=2)["y"], scale(x=2, gain=5)["y"]) == (6, 10)


def test_fetches_as_in_a_session(graph):
    model = tensorkiln.load(graph, engine="dataflow")
    assert model.run("count/Assign") is None
    step, y, op = model.run(("step", "y:0", "y"), {"x:0": X})
    assert (step, y.tolist(), op) == (None, (X @ WEIGHTS).tolist(), None)
    assert model.run({"now": "step:0"}) == {"now": 2}


def test_a_feed_takes_its_dtype_from_its_users_if_its_op_is_unknown(graph):
    result = tensorkiln.load(graph, engine="dataflow").run("negated:0", {"reader": [1, 2]})
    np.testing.assert_array_equal(result, np.array([-1, -2], np.int16), strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["negate:0"], errors.NotFoundError, "no tensor or op 'negate:0'; did you mean 'negated'"),
        (["y:1"], errors.NotFoundError, "no tensor 'y:1'"),
        (["y:0", {"z": X}], errors.NotFoundError, "'z'"),
        (["y:0"], errors.InvalidArgumentError, "'x'"),
        (["y:0", {"x": X}, "soon"], errors.InvalidArgumentError, "timeout"),
        (["y:0", [X]], errors.InvalidArgumentError, "feeds must be a mapping"),
        ([[["y:0"]]], errors.InvalidArgumentError, "must be the name of a tensor"),
        (["negated:0"], errors.UnimplementedError, "'reader'"),
    ],
)
def test_bad_requests(graph, arguments, error, message):
    with pytest.raises(error, match=message):
        tensorkiln.load(graph).run(*arguments)


def test_custom_ops_reach_the_runtime(graph):
    model = tensorkiln.load(graph, custom_ops={"PyFunc": lambda token, Tin, Tout: (np.array(4, Tout[0]),)})
    assert model.run("negated:0") == -4


@pytest.mark.parametrize("is_list", [True, False])
def test_a_custom_op_s_named_output_is_never_guessed(tmp_path, is_list):
    attr, output = ('attr { key: "N" value { i: 2 } }', "parts:1") if is_list else ("", "second:0")
    (tmp_path / "graph.pbtxt").write_text(f"""
        node {{ name: "y" op: "F" }}
        library {{ function {{
          signature {{ name: "F" output_arg {{ name: "y" type: DT_DOUBLE }} }}
          node_def {{ name: "pair" op: "Pair" {attr} }}
          ret {{ key: "y" value: "pair:{output}" }}
        }} }}""")
    model = tensorkiln.load(tmp_path / "graph.pbtxt", custom_ops={"Pair": lambda **attrs: (1.0, 2.0)})
    if is_list:
        assert model.run("y:0") == 2
    else:
        with pytest.raises(errors.UnimplementedError, match="which of the 2 results is 'second'"):
            model.run("y:0")


def test_variables_are_copied_both_ways(folder):
    model, new = tensorkiln.load(folder), WEIGHTS + 1
    serve = model.signatures["serving_default"]
    assert list(model.variables) == [KEY]
    model.variables[KEY][:] = 0
    np.testing.assert_array_equal(serve(x=X)["y"], X @ WEIGHTS)
    model.variables[KEY] = new
    new[:] = 0
    np.testing.assert_array_equal(serve(x=X)["y"], X @ (WEIGHTS + 1))
    with pytest.raises(errors.InvalidArgumentError, match=r"must have \[6, 2\]"):
        model.variables[KEY] = [1.0]
    with pytest.raises(KeyError, match="no variable 'v'"):
        model.variables["v"] = 1


def test_a_variable_without_a_value_is_not_listed_but_can_be_given_one(graph):
    model = tensorkiln.load(graph, engine="dataflow")
    assert dict(model.variables) == {}
    model.variables["count"] = 41
    assert model.run("step:0") == 42
    assert dict(model.variables) == {"count": 42}


def test_tensorflow_restores_partitioned_variables(tmp_path):
    meta = write_meta(tmp_path / "old", partitioner=tf1.fixed_size_partitioner(3))
    model = tensorkiln.load(meta)
    model.variables["w"] = -WEIGHTS
    model.save_checkpoint(tmp_path / "new" / "c")
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.train.import_meta_graph(str(meta)).restore(session, str(tmp_path / "new" / "c"))
        np.testing.assert_array_equal(session.run("y:0", {"x:0": X}), -X @ WEIGHTS)


def test_tensorflow_restores_an_object_with_a_table(tmp_path):
    module = tf.Module()
    module.calls, module.table = tf.Variable(0), tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
    module.table.insert("ash", 10)

    @tf.function(input_signature=[tf.TensorSpec([], tf.string, "word")], autograph=False)
    def note(word):
        module.table.insert(word, module.calls.assign_add(1))
        return {"ash": module.table.lookup("ash")}

    tf.saved_model.save(module, str(tmp_path), note)
    model = tensorkiln.load(tmp_path, engine="dataflow")
    assert model.signatures["serving_default"](word="birch") == {"ash": 10}
    model.save_checkpoint(tmp_path / "variables" / "variables")
    restored = tf.saved_model.load(str(tmp_path))
    tf.train.Checkpoint(module).read(str(tmp_path / "variables" / "variables")).expect_partial()
    assert (restored.calls, module.calls) == (1, 1)
    assert module.table.lookup(tf.constant(["ash", "birch"])).numpy().tolist() == [10, 1]


def test_closing_frees_the_weights_and_ends_all_use(folder):
    with tensorkiln.load(folder) as model:
        serve = model.signatures["serving_default"]
        serve(x=X)
        (variable,) = internals(model).session.resources.items.values()
        weights = weakref.ref(variable.value)
        del variable
    gc.collect()
    assert weights() is None
    model.close()
    for use in (lambda: serve(x=X), lambda: model.run("x:0"), lambda: model.variables[KEY]):
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            use()

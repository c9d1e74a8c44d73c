"""Deadness, frames, references, custom ops and stopping, on every engine that takes them."""

import _thread
import threading
import time
import tracemalloc

import numpy as np
import pytest
from support.engine_testing import ALL, UNCOMPILED, Engine, Engines, constant, node, run_nodes
from support.twins import after, counted, handle, raw, read, tf, tf1, twins

from tensorkiln import dtypes, errors
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.nodes import ARGUMENT, Callee, Endpoint, Function, Node

ENGINES = pytest.mark.parametrize("engine", ["auto", "dataflow"])
F64 = dtypes.F64


@pytest.fixture
def graph():
    with twins(functional=False):
        yield


def flag():
    return tf1.placeholder(tf.bool, [])


def reference(value):
    variable = raw.VariableV2(shape=np.shape(value), dtype=tf.constant(value).dtype)
    return variable, raw.Assign(ref=variable, value=value).op


def test_merge_takes_the_live_input_and_is_dead_without_one(graph):
    which = tf1.placeholder(tf.int32, [])
    merge = raw.Merge(inputs=[raw.Switch(data=b"%d" % i, pred=tf.equal(which, i))[1] + "!" for i in range(3)])
    engines = Engines(UNCOMPILED)
    for index in range(3):
        engines.agree(merge, {which: index})
    engines.all_fail(merge[0], {which: 3}, at="Merge.*branch that was not taken")


@pytest.mark.parametrize("engine", ALL)
def test_merge_of_two_live_inputs_takes_the_first(graph, engine):
    merge = raw.Merge(inputs=[tf.negative(tf.negative(tf.constant(7))), tf.constant(8)])
    assert Engine(engine).run(merge) == [7, 0]


def test_deadness_crosses_control_edges_but_not_into_merge_or_control_trigger(graph):
    p = flag()
    total, initializer = reference(1)
    low, high = raw.Switch(data=5, pred=p)
    update = raw.AssignAdd(ref=total, value=high)
    with after(update):
        dead, trigger = tf.constant(1, name="dead"), raw.ControlTrigger()
        merged = raw.Merge(inputs=[low, high])[0]
    with after(trigger):
        seen = tf.add(total, merged)
    engines, uncompiled = Engines(), Engines(UNCOMPILED)
    for some in (engines, uncompiled):
        some.agree(initializer)
    for value in (False, True, False):
        engines.agree(seen, {p: value})
        engines.agree(update.op, {p: value})
    with tf1.Session().as_default() as fresh:
        fresh.run(initializer)
        uncompiled.all_fail(dead, {p: False}, at="'dead'")


def test_a_predicate_must_be_a_scalar(graph):
    p = tf1.placeholder(tf.bool, None)
    out = raw.Merge(inputs=list(raw.Switch(data=1, pred=p, name="fork")))
    engines = Engines()
    engines.all_fail(out, {p: [True]}, at="fork.*must be a scalar")
    engines.agree(out, {p: True})


def test_references_pass_through_branches_and_loops(graph):
    p, trips = flag(), tf1.placeholder(tf.int32, [])
    (a, set_a), (b, set_b) = reference([1, 2]), reference([3, 4])
    chosen = raw.RefMerge(inputs=[raw.RefSwitch(data=a, pred=p)[0], raw.RefSwitch(data=b, pred=p)[1]])[0]
    write = raw.AssignAdd(ref=chosen, value=[10, 20])

    def body(i):
        with after(raw.AssignAdd(ref=a, value=[i, 1])):
            return i + 1

    loop = tf1.while_loop(lambda i: i < trips, body, [0], parallel_iterations=1)
    index = tf1.placeholder(tf.int32, [])
    selected = raw.RefSelect(index=index, inputs=[a, b], name="selector")
    engines = Engines(UNCOMPILED)
    engines.agree([set_a, set_b])
    for value in (True, False):
        engines.agree(write, {p: value})
        engines.agree(loop, {trips: 4})
        engines.agree(selected, {index: int(value)})
    engines.all_fail(selected, {index: 2}, at="selector")


def test_a_variables_read_node_shows_the_writes_that_its_consumer_waits_for(graph):
    variable, initializer = reference(1)
    value = tf.identity(variable)
    with after(raw.AssignAdd(ref=variable, value=10)):
        late = value * 2

    def body(i, total):
        with after(raw.AssignAdd(ref=variable, value=i)):
            total += value
        with after(total):
            return i + 1, total

    _, summed = tf1.while_loop(lambda i, _: i < 4, body, [0, 0], parallel_iterations=1)
    engines = Engines()
    engines.agree(initializer)
    for fetch in (late, summed, late):
        engines.agree(fetch)


def test_a_frame_goes_on_without_a_dead_loop_variable(graph):
    p = flag()
    count, _ = tf1.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x + 1), [0, raw.Switch(data=1, pred=p)[1]])
    both = raw.Merge(inputs=[_, count])[0]
    assert Engine("auto").run(both, {p: False}) == Engine("dataflow").run(both, {p: False}) == [3]


@pytest.mark.parametrize("engine", UNCOMPILED)
def test_results_belong_to_the_caller(graph, engine):
    x, variable = tf1.placeholder(tf.float32, [2]), handle(tf.float32, [2])
    write = raw.AssignVariableOp(resource=variable, value=x)
    bump = raw.AssignAddVariableOp(resource=variable, value=x)
    results = [tf.identity(x), tf.constant([1.0, 2.0]), read(variable, tf.float32, write), tf.as_string(x)]
    ours, fed = Engine(engine), np.float32([3, 4])
    first = ours.run(results, {x: fed})
    ours.run(bump, {x: fed})
    assert first[2].tolist() == [3, 4]
    for result in first[:3]:
        result[...] = 0
    assert [x.tolist() for x in ours.run(results, {x: fed})[:3]] == [[3, 4], [1, 2], [3, 4]]


def enter(name, source, frame="loop", **attrs):
    return node(name, "Enter", source, T=F64, frame_name=frame, **attrs)


def add(name, *sources):
    return node(name, "AddV2", *sources, T=F64)


MALFORMED = {
    "different frames": [enter("e", "one"), add("sum", "e", "one"), node("out", "Exit", "sum", T=F64)],
    "in no loop": [node("out", "Exit", "one", T=F64)],
    "inside the loop 'loop'": [enter("out", "one")],
    "cycle that is no loop": [node("m", "Merge", "one", "out", T=F64, N=2), add("out", "m", "one")],
    "cycle that nothing enters": [
        node("next", "NextIteration", "m", T=F64),
        node("m", "Merge", "next", T=F64, N=1),
        node("out", "Exit", "m", T=F64),
    ],
    "has 1 inputs, but needs 2": [node("out", "Switch", "one", T=F64)],
    "must be.* bool": [node("s", "Switch", "one", "one", T=F64), node("out", "Merge", "s", "s:1", T=F64, N=2)],
    "one:3|output 3": [node("out", "Identity", "one:3", T=F64)],
}


@ENGINES
@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_graphs_are_refused(engine, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        run_nodes([constant("one", 1.0), *MALFORMED[message]], "out", engine)


@ENGINES
def test_abort_raises_its_message(engine):
    nodes = [node("stop", "Abort", error_msg="enough", exit_without_error=True), constant("out", 1, "^stop")]
    with pytest.raises(errors.AbortedError, match=r"'stop'.*enough") as raised:
        run_nodes(nodes, "out", engine)
    assert raised.value.exit_without_error


@ENGINES
def test_endless_recursion_is_refused(engine):
    def call(source):
        return node("out", "PartitionedCall", source, f=callee, Tin=[F64], Tout=[F64])

    callee = Callee(
        "f", lambda: Function("f", {"x": Node("x", ARGUMENT), "out": call("x")}, ("x",), (Endpoint("out"),))
    )
    with pytest.raises(errors.ResourceExhaustedError, match="nested"):
        run_nodes([constant("one", 1.0), call("one")], "out", engine)


@ENGINES
def test_long_chains_need_no_recursion(engine):
    nodes = [constant("n0", 1.0), constant("p", True)]
    for i in range(1500):
        nodes += [
            node(f"s{i}", "Switch", f"n{i}", "p", T=F64),
            node(f"n{i + 1}", "Merge", f"s{i}", f"s{i}:1", T=F64, N=2),
        ]
    assert run_nodes(nodes, "n1500", engine) == 1


def test_a_loop_takes_no_memory_for_its_iterations(graph):
    trips = tf1.placeholder(tf.int32, [])
    out = counted(trips, lambda i, x: [x + 1], [tf.zeros([1000])])
    engine = Engine("dataflow")
    engine.run(out, {trips: 2})
    tracemalloc.start()
    engine.run(out, {trips: 300})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * 4000 / 4


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("engine", ALL)
def test_a_timeout_and_ctrl_c_stop_an_endless_loop(engine, functional, ctrl_c):
    with twins(functional=functional):
        step = tf1.placeholder(tf.int32, [])
        out = tf1.while_loop(lambda i: i < 3, lambda i: i + step, [0])
        ours = Engine(engine, native=True)
        assert ours.run(out, {step: 2}) == [4]
        with pytest.raises(errors.DeadlineExceededError):
            ours.run(out, {step: 0}, time.monotonic() + 0.02)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, _thread.interrupt_main).start()
            ours.run(out, {step: 0})
        assert ours.run(out, {step: 1}) == [3]


def with_custom_op(function, engine="auto", op="Mine", **attrs):
    nodes = [constant("x", np.array([1.0, 2.0])), node("mine", op, "x", **attrs), add("out", "mine", "mine")]
    return run_nodes(nodes, "out", engine, custom_ops={op: function})


@ENGINES
def test_a_custom_op_gets_plain_attributes_and_cannot_write_its_inputs(engine):
    def mine(x, **attrs):
        assert attrs == {"T": F64, "names": [b"a"], "scale": 3}
        assert not x.flags.writeable
        return (x * attrs["scale"],)

    assert with_custom_op(mine, engine, T=F64, names=["a"], scale=3, _hint=1).tolist() == [6, 12]


@ENGINES
def test_a_custom_op_replaces_ours(engine):
    assert with_custom_op(lambda x, T: (x,), engine, "Neg", T=F64).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("function", "engine", "error", "message"),
    [
        (lambda x: 1 / 0, "auto", errors.UnknownError, "ZeroDivisionError"),
        (lambda x: x, "auto", errors.InvalidArgumentError, "must return a tuple"),
        (lambda x: (), "auto", errors.InvalidArgumentError, "has 0 outputs"),
        (lambda x: (None,), "auto", errors.InvalidArgumentError, "neither numbers nor strings"),
        (lambda x: (x,), "compiled", errors.UnimplementedError, "custom op cannot be compiled"),
    ],
)
def test_faults_of_a_custom_op_name_its_node(function, engine, error, message):
    with pytest.raises(error, match=f"'mine'.*{message}"):
        with_custom_op(function, engine)


def test_files_outside_the_models_folder_are_refused(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "inside").write_bytes(b"yes")
    (tmp_path / "outside").write_bytes(b"no")
    (folder / "link").symlink_to(tmp_path / "outside")

    def contents(name):
        nodes = [constant("name", np.array(name.encode(), object)), node("out", "ReadFile", "name")]
        return run_nodes(nodes, "out", "auto", assets=Assets(folder))

    assert contents("inside") == contents(str(folder / "inside")) == b"yes"
    for name in ("../outside", "link", str(tmp_path / "outside"), "a\0b"):
        with pytest.raises(errors.PermissionDeniedError, match="outside the model's folder"):
            contents(name)

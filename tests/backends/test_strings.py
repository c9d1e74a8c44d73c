"""Strings in native code: moved like any other element, and made in the heap of a call."""

import gc
import sys

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, run_natively, traced
from support.differential import values
from support.kernel_testing import guarded_backend
from support.twins import counted, raw, read, tf, tf1, twins

from tensorkiln import errors, hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.dtypes import I32, STRING

ODD = np.array([b"", b"\0", b"a\0", b"a", b"\xff", b"ab" * 5000, b"b"], object)


def strings(*shape, seed=0):
    return values(*shape, dtype=STRING, seed=seed)


def test_strings_are_moved_in_one_program_for_every_size():
    with twins(native=True) as both:
        x, words = tf1.placeholder("string", [None, 3]), tf.constant(strings(100))
        ids = tf.range(tf.size(x))
        results = [
            tf.concat([x, x[::-1], tf.fill([2, 3], "filler")], 0),
            tf.transpose(tf.pad(x, [[1, 0], [0, 2]], constant_values="edge")),
            tf.where(tf.equal(x, "s1"), "", tf.tile(x[:, :1], [1, 3])),
            tf.gather(words[::-1], ids % 100),
            tf.tensor_scatter_nd_update(words, [[5]], ["new"]),
            tf.zeros_like(x),
        ]
        for rows in (4, 0, 1, 300):
            both.agree(results, {x: strings(rows, 3)})
        assert len(both.backend.computations) == 1


def test_every_op_that_only_moves_elements_takes_strings():
    with twins(native=True) as both:
        x, ids = tf1.placeholder("string", [None, 4]), tf1.placeholder("int32", [None])
        rows, image = ids[:, None], tf.reshape(x, [-1, 2, 2, 1])
        results = [
            tf.one_hot(ids, 3, "on", "off"),
            tf.gather_nd(x, rows),
            tf.gather(x, rows, batch_dims=1),
            tf.reverse_sequence(x, ids, 1),
            tf.roll(x, ids[0], 1),
            tf.pad(x, [[0, 0], [2, 1]], "REFLECT"),
            tf.stack([*tf.unstack(x, axis=1)[::2], x[:, ids[0]]]),
            *tf.split(x, [1, 3], 1),
            tf.broadcast_to(x[0], tf.shape(x)),
            raw.Select(condition=ids > 0, x=x, y=x[::-1]),
            tf.nn.depth_to_space(tf.nn.space_to_depth(image, 2), 2),
            tf.tensor_scatter_nd_update(x, rows[:1], x[-1:]),
            raw.TensorStridedSliceUpdate(input=x, begin=[0], end=[1], strides=[1], value=x[-1:]),
            tf.boolean_mask(x, ids > 0),
            *tf.dynamic_partition(x, ids, 3),
            tf.dynamic_stitch([tf.range(tf.size(ids))[::-1]], [x]),
            tf.repeat(x, ids, 0),
            tf.sparse.to_dense(tf.sparse.from_dense(x), "none"),
            tf.map_fn(lambda row: row[::-1], x),
        ]
        for count in (3, 40):
            both.agree(results, {x: strings(count, 4), ids: np.arange(count, dtype=I32) % 3})


def test_a_failed_assert_shows_strings_of_the_call():
    with twins(native=True) as both:
        x = tf1.placeholder("string", [None])
        with tf.control_dependencies(
            [raw.Assert(condition=tf.size(x) > 2, data=["too few:", tf.strings.upper(x), x[0]])]
        ):
            result = tf.identity(x)
        both.agree(result, {x: strings(3)})
        with pytest.raises(errors.InvalidArgumentError, match=r"too few:.*ONE.*TWO.*one"):
            both.ours(result, {x: np.array([b"one", b"two"], object)})


def test_strings_are_compared_and_joined_by_all_their_bytes():
    with twins(native=True) as both:
        x = tf1.placeholder("string", [None])
        results = [tf.equal(x[:, None], x), tf.not_equal(x, "a"), x[:, None] + x, "<" + x + ">", x + ""]
        both.agree(results, {x: ODD})
        both.agree(results, {x: strings(500)})


def test_strings_pass_through_loops_lists_and_branches():
    with twins(native=True) as both:
        x, trips = tf1.placeholder("string", []), tf1.placeholder("int32", [])

        def step(i, text, items, grown):
            text = tf.cond(tf.equal(i % 2, 0), lambda: text + x, lambda: "(" + text + ")")
            return text, items.write(i, text), tf.concat([grown, [text]], 0)

        start = [x, tf.TensorArray("string", trips + 1, element_shape=[]), tf.constant([], "string")]
        shapes = [tf.TensorShape(shape) for shape in ([], [], None, [None])]
        text, items, grown = counted(trips, step, start, shape_invariants=shapes)
        for count in (3, 0, 200):
            both.agree([text, items.stack(), grown], {x: b"ab", trips: count})


def test_a_variable_of_strings_outlives_the_call_that_wrote_it():
    with twins(native=True) as both:
        x, variable = tf1.placeholder("string", [2]), both.variable(["a", "b"])
        update = raw.AssignVariableOp(resource=variable, value=read(variable, "string")[::-1] + x)
        for seed in range(3):
            both.agree(update, {x: strings(2, seed=seed)})
            both.agree(read(variable, "string"))


def test_a_failed_check_shows_a_new_string():
    def checked(x):
        hlo.check(hlo.equal(x, b"good"), "found ", x + b"!")
        return x

    run = CpuBackend().compile(hlo.trace(checked, hlo.TensorType(STRING))).bind([], [])
    with pytest.raises(errors.InvalidArgumentError, match="found bad!"):
        run([np.array(b"bad", object)], None)
    assert run([np.array(b"good", object)], None)[0] == b"good"


def test_new_strings_count_against_the_memory_limit():
    def doubled(x, times):
        return hlo.for_loop(times, lambda i, y: y + y, [x])

    computation = hlo.trace(doubled, hlo.TensorType(STRING), hlo.TensorType(I32))
    run = CpuBackend(memory_limit=8 << 20).compile(computation).bind([], [])
    for _ in range(20):
        assert len(run([np.array(b"x", object), np.array(20, I32)], None)[0].item()) == 1 << 20
    with pytest.raises(errors.ResourceExhaustedError):
        run([np.array(b"x", object), np.array(40, I32)], None)


def test_a_long_loop_keeps_only_its_live_strings():
    def program(piece, trips):
        before, cell = piece + b"!", hlo.new_ref(piece)

        def inner(i, text, items):
            hlo.store(cell, before + b"?")
            return text + piece, hlo.list_set(items, i & 1, text + before)

        def outer(_, text, items):
            return hlo.for_loop(trips, inner, [text, items])

        text, items = hlo.for_loop(2, outer, [before, hlo.list_new(hlo.TensorType(STRING), 4)])
        return text, items, hlo.load(cell), before

    computation = hlo.trace(program, hlo.TensorType(STRING), hlo.TensorType(I32))
    arguments = [np.array(b"0123456789", object), np.array(2000, I32)]  # which make 160 MB of strings
    run = CpuBackend(memory_limit=16 << 20).compile(computation).bind([], [])
    for found, expected in zip(run(arguments, None), hlo.evaluate(computation, arguments), strict=True):
        assert found.tolist() == expected.tolist()


def test_a_string_that_passes_through_is_neither_copied_nor_leaked():
    run = CpuBackend().compile(hlo.trace(lambda x: hlo.reverse(x, [0]), hlo.TensorType(STRING, (2,)))).bind([], [])
    text = bytes(range(200))
    before = sys.getrefcount(text)
    assert run([np.array([text, b""], object)], None)[0][1] is text
    gc.collect()
    assert sys.getrefcount(text) == before


@pytest.mark.parametrize("target", ["this CPU", "NEON"])
def test_strings_are_read_and_made_between_guard_pages(target):
    def program(x, suffix, last):
        hlo.check(hlo.not_equal(hlo.reshape(hlo.slice_axis(x, 0, 0, 1), []), hlo.load(last)), "twice ", hlo.load(last))
        hlo.store(last, hlo.reshape(hlo.slice_axis(x + suffix, 0, 1, 2), []))
        return [x + suffix, hlo.equal(x, suffix), x]

    computation = traced(program, "string[7]", "weight string[7]", "ref string[]")
    arguments = [ODD, ODD[::-1].copy(), np.array(b"first", object)]
    assert_compiles_right(computation, arguments, backend=guarded_backend(target))
    with pytest.raises(errors.InvalidArgumentError, match=r"twice b?.?first"):
        run_natively(computation, [np.full(7, b"first", object), *arguments[1:]], backend=guarded_backend(target))

"""XlaCallModule: versions, platforms, polymorphic shapes, and what is refused."""

import random

import numpy as np
import pytest
from support.differential import floats, integers
from support.native import native
from support.stablehlo_text import SAMPLE, SAMPLE_TYPES, call_module, reducer, serialized
from support.twins import tf, tf1, twins

import tensorkiln
from tensorkiln import errors
from tensorkiln.cli.inspect import inspect
from tensorkiln.hlo.ir import Constant
from tensorkiln.hlo.primitives import TopK
from tensorkiln.hlo.sizes import symbols_in
from tensorkiln.stablehlo.bytecode import read_module


def polymorphic(body, types, shapes, **options):
    """Checks that one program agrees with TensorFlow at each of the shapes of the one input, and returns it."""
    with twins(**options) as both:
        x = tf1.placeholder("float32", [None] * len(shapes[0]))
        results = call_module(body, [x], types)
        for shape in shapes:
            both.agree(results, {x: floats(*shape)}, 1e-4)
        (computation,) = both.backend.computations
        return computation


# Each of these changed the bytecode, or gave an op of the sample another version.
@pytest.mark.parametrize(
    "stored_as", ["0.9.0", "0.10.0", "0.12.0", "0.14.0", "0.15.0", "1.1.0", "1.6.0", "1.10.0", None]
)
def test_each_version_of_the_format_is_read(stored_as):
    with twins() as both:
        x = tf1.placeholder("float32", [None, 4])
        both.agree(call_module(SAMPLE, [x], SAMPLE_TYPES, stored_as=stored_as), {x: floats(3, 4) / 99})


@native("XlaCallModule")
def test_a_large_constant_is_a_weight_of_the_one_program():
    computation = polymorphic(SAMPLE, SAMPLE_TYPES, [(3, 4), (1, 4), (7, 4)], native=True)
    assert [x.shape for x in computation.weights] == [(4, 20)]
    assert max(x.size for x in computation.walk() if isinstance(x, Constant)) < 80


SIZES = """
    %zero = s.constant dense<0> : i32[]
    %one = s.constant dense<1> : i32[]
    %two = s.constant dense<2> : i32[]
    %nought = s.constant dense<0.0> : f32[]
    %m = s.get_dimension_size %a, dim = 0 : (f32[?,?]) -> i32[]
    %n = s.get_dimension_size %a, dim = 1 : (f32[?,?]) -> i32[]
    %before = s.subtract %n, %one : i32[]
"""


def vector(name, *scalars):
    lines = [f"%{name}{i} = s.reshape %{x} : (i32[]) -> i32[1]" for i, x in enumerate(scalars)]
    parts, types = ", ".join(f"%{name}{i}" for i in range(len(scalars))), ", ".join(["i32[1]"] * len(scalars))
    return "\n".join([*lines, f"%{name} = s.concatenate {parts}, dim = 0 : ({types}) -> i32[{len(scalars)}]"])


def test_the_dynamic_ops_serve_all_shapes():
    body = f"""{SIZES}
        {vector("shape", "m", "n")} {vector("swapped", "n", "m")} {vector("cube", "n", "two", "m")}
        {vector("ones", "one", "one")} {vector("low", "zero", "before")} {vector("high", "m", "zero")}
        {vector("row", "one", "n")} {vector("edges", "zero", "zero", "before", "zero")} {vector("side", "n", "zero")}
        %iota = s.dynamic_iota %shape, dim = 1 : (i32[2]) -> f32[?,?]
        %reshaped = s.dynamic_reshape %a, %swapped : (f32[?,?], i32[2]) -> f32[?,?]
        %spread = s.dynamic_broadcast_in_dim %a, %cube, dims = [2, 0] : (f32[?,?], i32[3]) -> f32[?,?,?]
        %none = s.constant dense<0> : i32[2]
        %padded = s.dynamic_pad %a, %nought, %low, %high, %none : (f32[?,?], f32[], i32[2], i32[2], i32[2]) -> f32[?,?]
        %last = s.real_dynamic_slice %a, %low, %shape, %ones : (f32[?,?], i32[2], i32[2], i32[2]) -> f32[?,?]
        %corner = s.slice %a [0:1, 0:1] : (f32[?,?]) -> f32[1,1]
        %scalar = s.reshape %corner : (f32[1,1]) -> f32[]
        %at = s.convert %scalar : (f32[]) -> i32[]
        {vector("start", "at", "zero")}
        %stop = s.add %start, %row : i32[2]
        %picked = s.real_dynamic_slice %a, %start, %stop, %ones : (f32[?,?], i32[2], i32[2], i32[2]) -> f32[?,?]
        %rows = "s.dynamic_gather"(%a, %low, %row) {{dimension_numbers = #s.gather<offset_dims = [1],
            collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>
            }} : (f32[?,?], i32[2], i32[2]) -> f32[2,?]
        %pairs = s.reshape %edges : (i32[4]) -> i32[2,2]
        %sums = s.custom_call @stablehlo.dynamic_reduce_window(%a, %nought, %row, %ones, %ones, %ones, %pairs)
            {{called_computations = [@plus]}} : (f32[?,?], f32[], i32[2], i32[2], i32[2], i32[2], i32[2,2]) -> f32[?,?]
        %top:2 = s.custom_call @stablehlo.dynamic_top_k(%a, %n) : (f32[?,?], i32[]) -> (f32[?,?], i32[?,?])
        %key = s.constant dense<[1, 2]> : ui64[2]
        %bits:2 = s.custom_call @stablehlo.dynamic_rng_bit_generator(%key, %shape)
            {{rng_algorithm = #stablehlo<rng_algorithm DEFAULT>}} : (ui64[2], i32[2]) -> (ui64[2], ui32[?,?])
        %image = s.dynamic_broadcast_in_dim %a, %cube, dims = [2, 0] : (f32[?,?], i32[3]) -> f32[?,2,?]
        %kernel = s.constant dense<[[[1.0], [2.0]]]> : f32[1,2,1]
        %pair = s.reshape %side : (i32[2]) -> i32[1,2]
        %conv = "s.dynamic_conv"(%image, %kernel, %pair) {{dimension_numbers = #s.conv<[b, f, 0]x[0, i, o]->[b, 0, f]>,
            feature_group_count = 1, batch_group_count = 1}} : (f32[?,2,?], f32[1,2,1], i32[1,2]) -> f32[?,?,1]
        return %iota, %reshaped, %spread, %padded, %last, %picked, %rows, %sums, %top#1, %bits#1, %conv : f32[?,?],
            f32[?,?], f32[?,?,?], f32[?,?], f32[?,?], f32[?,?], f32[2,?], f32[?,?], i32[?,?], ui32[?,?], f32[?,?,1]
        ---
        func.func private @plus(%x: f32[], %y: f32[]) -> f32[] {{ %z = s.add %x, %y : f32[]  return %z : f32[] }}
    """
    polymorphic(body, ["f32[?,?]"], [(3, 4), (1, 1), (2, 2), (5, 1)])


def test_floored_divisions_of_sizes_stay_polynomials():
    body = f"""{SIZES}
        %q = s.divide %before, %two : i32[]
        %rest = s.remainder %before, %two : i32[]
        %signs = s.sign %before : i32[]
        %positive = s.sign %two : i32[]
        %differ = s.compare NE, %signs, %positive : (i32[], i32[]) -> i1[]
        %inexact = s.compare NE, %rest, %zero : (i32[], i32[]) -> i1[]
        %down = s.and %differ, %inexact : i1[]
        %less = s.subtract %q, %one : i32[]
        %floor = s.select %down, %less, %q : i1[], i32[]
        %half = s.add %floor, %one : i32[]
        %below = s.compare LT, %rest, %zero : (i32[], i32[]) -> i1[]
        %never = s.compare LT, %two, %zero : (i32[], i32[]) -> i1[]
        %opposite = s.compare NE, %below, %never : (i1[], i1[]) -> i1[]
        %up = s.and %opposite, %inexact : i1[]
        %more = s.add %rest, %two : i32[]
        %modulo = s.select %up, %more, %rest : i1[], i32[]
        {vector("shape", "half", "modulo")}
        %r = s.dynamic_iota %shape, dim = 0 : (i32[2]) -> f32[?,?]
        return %r : f32[?,?]
    """
    computation = polymorphic(body, ["f32[?,?]"], [(1, n) for n in (4, 0, 1, 5)])
    assert [x.number for x in symbols_in(*computation.results[0].shape)] == [1]


def test_a_shape_assertion_raises_its_message():
    with twins() as both:
        x = tf1.placeholder("float32", [None, None])
        results = call_module(SAMPLE, [x], SAMPLE_TYPES)
        both.both_fail(results, {x: floats(0, 4)}, at="XlaCallModule")
        both.both_fail(results, {x: floats(2, 5)}, at="XlaCallModule")
        with pytest.raises(errors.InvalidArgumentError, match="n is 0"):
            both.ours(results, {x: floats(0, 4)})


FAILING = """
    %no = s.constant dense<false> : i1[]
    s.custom_call @shape_assertion(%no) {error_message = "never", has_side_effect = true} : (i1[]) -> ()
    return %a : f32[2]
"""
NEGATED = "%r = s.negate %a : f32[2]  return %r : f32[2]"
WITH_TOKEN = "%r = s.negate %b : f32[2]  return %a, %r : !s.token, f32[2]"
BY_PLATFORM = """
    %index = s.convert %a : (i64[]) -> i32[]
    %r = func.call @choose(%index, %b) : (i32[], f32[2]) -> f32[2]
    return %r : f32[2]
    ---
    func.func private @choose(%index: i32[], %x: f32[2]) -> f32[2] {
        %r = "s.case"(%index) ({ %y = s.negate %x : f32[2]  s.return %y : f32[2] }, { s.return %x : f32[2] }, {
            %y = s.custom_call @only_on_a_gpu(%x) : (f32[2]) -> f32[2]
            s.return %y : f32[2]
        }) : (i32[]) -> f32[2]
        return %r : f32[2]
    }
"""
INDEXED = {"types": ["i64[]", "f32[2]"]}


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (NEGATED, {"version": 4, "platforms": []}),
        (NEGATED, {"version": 10}),
        (NEGATED, {"platforms": ["TPU"], "disabled_checks": ["platform"]}),
        (FAILING, {"disabled_checks": ["shape_assertions"]}),
        (FAILING, {"version": 6}),
        (WITH_TOKEN, {"types": ["!s.token", "f32[2]"], "version": 8, "has_token_input_output": True}),
        (WITH_TOKEN, {"types": ["!s.token", "f32[2]"]}),
        (BY_PLATFORM, {**INDEXED, "platforms": ["TPU", "CPU", "CUDA"]}),
        (BY_PLATFORM, {**INDEXED, "platforms": ["TPU", "ROCM", "CUDA"], "disabled_checks": ["platform"]}),
    ],
)
def test_versions_platforms_and_disabled_checks(body, options, tmp_path):
    with twins() as both:
        (result,) = call_module(body, [tf.constant([1.0, 2.0])], **options)
        both.agree(result)
        np.testing.assert_array_equal(loaded(tmp_path).run(result.name), result.eval())


def saved(folder):
    return tf.io.write_graph(tf1.get_default_graph(), str(folder), "graph.pb", as_text=False)


def loaded(folder):
    return tensorkiln.load(saved(folder), engine="dataflow")


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (NEGATED, {"version": 3}),
        (NEGATED, {"version": 11}),
        (NEGATED, {"platforms": []}),
        (NEGATED, {"platforms": ["TPU"]}),
        (NEGATED, {"platforms": ["CPU", "CUDA"]}),
        (NEGATED, {"types": ["f32[2]", "f32[2]"]}),
        (NEGATED, {"dim_args_spec": ["0.0"]}),
        (NEGATED, {"module": b"ML\xefR"}),
        (FAILING, {}),
    ],
)
def test_what_tensorflow_refuses_is_refused(body, options, tmp_path):
    with twins():
        (result,) = call_module(body, [tf.constant([1.0, 2.0])], **options)
        with pytest.raises(tf.errors.OpError) as theirs:
            result.eval()
        with pytest.raises(getattr(errors, theirs.typename), match="node 'XlaCallModule'"):
            loaded(tmp_path).run(result.name)


def test_a_module_calls_tensorflows_functions():
    body = """
        %token = s.after_all : !s.token
        %r:2 = s.custom_call @tf.call_tf_function(%token, %a) {has_side_effect = true,
            tf.backend_config = {called_index = 1, has_token_input_output = true}}
            : (!s.token, f32[2]) -> (!s.token, f32[2])
        %q = s.custom_call @tf.call_tf_function(%r#1) {tf.backend_config = {called_index = 0}} : (f32[2]) -> f32[2]
        return %q : f32[2]
    """
    with twins() as both:
        functions = [
            tf.function(f, autograph=False).get_concrete_function(tf.TensorSpec([2])) for f in (tf.sin, tf.exp)
        ]
        both.agree(call_module(body, [tf.constant([1.0, 2.0])], function_list=functions))


def test_a_composite_is_its_decomposition_unless_it_has_a_primitive():
    body = """
        %top:2 = s.composite "chlo.top_k" %a {composite_attributes = {k = 2}, decomposition = @top, version = 1 : i32}
            : (f32[3,5]) -> (f32[3,2], i32[3,2])
        %r = s.composite "mine.double" %top#0 {decomposition = @double} : (f32[3,2]) -> f32[3,2]
        return %r, %top#1 : f32[3,2], i32[3,2]
        ---
        func.func private @double(%x: f32[3,2]) -> f32[3,2] { %y = s.add %x, %x : f32[3,2]  return %y : f32[3,2] }
        func.func private @top(%x: f32[3,5]) -> (f32[3,2], i32[3,2]) {
            %y:2 = s.custom_call @never_reached(%x) : (f32[3,5]) -> (f32[3,2], i32[3,2])
            return %y#0, %y#1 : f32[3,2], i32[3,2]
        }
    """
    x = floats(3, 5)
    with twins() as both:
        feed = tf1.placeholder("float32", x.shape)
        doubled, places = both.ours(call_module(body, [feed]), {feed: x})
        assert TopK in both.primitives()
    np.testing.assert_array_equal(places, np.argsort(-x)[:, :2])
    np.testing.assert_array_equal(doubled, 2 * np.take_along_axis(x, places, 1))


@pytest.mark.parametrize("test", ["GT, %x, %y", "LT, %x, %y", "LT, %y, %x"])
def test_approximate_top_k_is_exact(test):
    body = f"""
        %r:2 = s.custom_call @ApproxTopK(%a, %b, %c, %d) {{called_computations = [@first], mhlo.backend_config = {{
            aggregate_to_topk = true, is_fallback = true, recall_target = 0.95 : f32, reduction_dim = 0,
            reduction_input_size_override = -1, top_k = 3}}}}
            : (f32[9,2], i32[9,2], f32[], i32[]) -> (f32[3,2], i32[3,2])
        return %r#0, %r#1 : f32[3,2], i32[3,2]
        ---
        func.func @first(%x: f32[], %y: f32[], %i: i32[], %j: i32[]) -> i1[] {{
            %z = s.compare {test} : (f32[], f32[]) -> i1[]
            return %z : i1[]
        }}
    """
    with twins() as both:
        both.agree(call_module(body, list(map(tf.constant, [floats(9, 2), integers(9, 2), 0.0, -1]))))


def test_a_size_may_come_from_data():
    body = f"""
        %zero = s.constant dense<0.0> : f32[]
        %part = s.set_dimension_size %a, %b, dim = 0 : (f32[5], i32[]) -> f32[?]
        %r = "s.reduce"(%part, %zero) ({reducer("add")}) {{dimensions = array<i64: 0>}} : (f32[?], f32[]) -> f32[]
        return %r : f32[]
    """
    with twins() as both:
        x = tf1.placeholder("float32", [5])
        total = call_module(body, [x, tf.argmax(x, output_type=tf.int32)])
        assert [both.ours(total, {x: feed}) for feed in ([1, 2, 9, 4, 5], [1, 2, 3, 4, 5])] == [[3], [10]]


def test_all_that_is_unsupported_is_named_at_once(tmp_path, capsys):
    body = """
        %token = s.after_all : !s.token
        %sent = "s.outfeed"(%a, %token) : (f32[2], !s.token) -> !s.token
        %small = s.convert %a : (f32[2]) -> tensor<2xf8E5M2>
        %r = s.custom_call @my_kernel(%small) : (tensor<2xf8E5M2>) -> f32[2]
        return %r : f32[2]
    """
    named = "custom_call 'my_kernel', outfeed, the type float8"
    with twins():
        tf.identity(call_module(body, [tf.constant([1.0, 2.0])])[0], "y")
        with pytest.raises(errors.UnimplementedError, match=named):
            loaded(tmp_path).run("y:0")
    inspect(tmp_path / "graph.pb")
    assert named in " ".join(capsys.readouterr().out.split())


def chain(length, calls):
    """A module in which each function calls the next, and the last may call the first."""
    call = "%x{} = func.call @f{}(%x) : (f32[]) -> f32[]"
    bodies = ["\n".join(call.format(j, i + 1) for j in range(calls)) for i in range(length)]
    bodies.append("" if calls else call.format(0, length))
    functions = (f"func.func @f{i}(%x: f32[]) -> f32[] {{ {x} return %x : f32[] }}" for i, x in enumerate(bodies))
    return f"%r = func.call @f0(%a) : (f32[]) -> f32[]  return %r : f32[] --- {' '.join(functions)}"


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (chain(0, 0), "recursive"),
        (chain(50, 1), "48 levels"),
        (chain(30, 2), "1000000 ops"),
        ("%c = s.constant dense<1.0> : f32[1000000,1000000]  return %a : f32[]", "256 GiB"),
    ],
    ids=["recursion", "depth", "calls", "splat"],
)
def test_a_module_past_a_limit_is_refused_as_it_is_read(body, limit):
    with pytest.raises(errors.ResourceExhaustedError, match=limit):
        read_module(serialized(body, ["f32[]"]))


@pytest.mark.parametrize("stored_as", ["0.9.0", None])
def test_damaged_bytecode_gives_an_op_error(stored_as):
    sound, chance, refused = serialized(SAMPLE, SAMPLE_TYPES, stored_as), random.Random(0), 0
    for length in range(0, len(sound), 7):
        with pytest.raises(errors.InvalidArgumentError, match="is damaged"):
            read_module(sound[:length])
    for _ in range(300):
        content = bytearray(sound)
        content[chance.randrange(len(content))] = chance.randrange(256)
        try:
            read_module(bytes(content))
        except errors.OpError:
            refused += 1
    assert refused > 50

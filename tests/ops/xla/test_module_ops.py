"""Each op of a StableHLO module gives what XLA gives on the CPU."""

import functools

import numpy as np
import pytest
from support.differential import extremes, floats, integers, values
from support.stablehlo_text import call_module, reducer, type_of
from support.twins import tf1, twins

from tensorkiln import hlo
from tensorkiln.dtypes import BF16, BOOL, C64, F16, F32, F64, I8, I32, U8, U64
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo.ir import Parameter, applies
from tensorkiln.hlo.primitives import Dot, Gather, ReduceWindow, Scan, Sort
from tensorkiln.stablehlo.rules import idioms


def agree(body, *inputs, native=False, tolerance=None):
    with twins(native=native) as both:
        feeds = {tf1.placeholder(x.dtype, x.shape): x for x in map(np.asarray, inputs)}
        both.agree(call_module(body, list(feeds)), feeds, tolerance)
        return both.backend.computations[-1]


def each(ops, operands, type, result=None):
    """A body that returns the result of each op."""
    ops, result, count = ops.split(), result or type, operands.count("%")
    lines = [f'%r{i} = "s.{op}"({operands}) : ({", ".join([type] * count)}) -> {result}' for i, op in enumerate(ops)]
    names = ", ".join(f"%r{i}" for i in range(len(ops)))
    return "\n".join([*lines, f"return {names} : {', '.join([result] * len(ops))}"])


def one(op, attributes, result, *inputs, regions=""):
    """The arguments of `agree` for one op. `result` lists its types."""
    inputs = list(map(np.asarray, inputs))
    count, operands = result.count("["), ", ".join(f"%{name}" for name, _ in zip("abcdefgh", inputs))
    signature = f"({', '.join(map(type_of, inputs))}) -> ({result})"
    line = f'%r:{count} = "s.{op}"({operands}) {regions and f"({regions})"} {{{attributes}}} : {signature}'
    return pytest.param([f"{line}\nreturn {', '.join(f'%r#{i}' for i in range(count))} : {result}", *inputs], id=op)


def ints(**lists):
    return ", ".join(f"{name} = array<i64{': ' * bool(x)}{', '.join(map(str, x))}>" for name, x in lists.items())


INEXACT = "cosine exponential exponential_minus_one log log_plus_one negate rsqrt sign sine sqrt tan tanh"


@pytest.mark.parametrize(
    ("ops", "x"),
    [
        ("abs cbrt ceil floor round_nearest_afz round_nearest_even sign real imag", extremes(F32)),
        ("cbrt round_nearest_afz sign", extremes(F64)),
        (f"{INEXACT} logistic", floats(9, low=0.1, high=1.4)),
        (f"{INEXACT} logistic cbrt", floats(9, low=0.1, high=1.4, dtype=F16)),
        (INEXACT, floats(9, low=-1, high=1, dtype=C64)),
        ("abs count_leading_zeros negate not popcnt sign", extremes(I8)),
        ("count_leading_zeros not popcnt", extremes(U64)),
        ("not", values(5, dtype=BOOL)),
    ],
)
def test_functions_of_one_operand(ops, x):
    agree(each(ops, "%a", type_of(x)), x)


BITS = "add and divide maximum minimum multiply or remainder subtract xor"
SHIFTS = "shift_left shift_right_arithmetic shift_right_logical"


@pytest.mark.parametrize(
    ("ops", "x"),
    [
        ("add atan2 multiply subtract", extremes(F32)),
        ("maximum minimum", extremes(F32)[1:]),
        ("divide power remainder", floats(5, low=0.5)),
        ("add divide maximum minimum multiply power subtract", floats(4, dtype=C64)),
        (f"{BITS} {SHIFTS}", extremes(I32)),
        (f"{BITS} {SHIFTS}", extremes(U8)),
        ("power", np.int32([-3, -2, -1, 0, 1, 2, 5, 13])),
        ("add and maximum minimum multiply or xor", np.array([False, True])),
    ],
)
def test_functions_of_two_operands(ops, x):
    left, right = np.meshgrid(x, x)
    agree(each(ops, "%a, %b", type_of(left)), left, right, native=x.dtype == I32)


def compare(direction, kind, x):
    attributes = f"comparison_direction = #stablehlo<comparison_direction {direction}>"
    attributes += f", compare_type = #stablehlo<comparison_type {kind}>"
    return one("compare", attributes, f"i1[{len(x)},{len(x)}]", *np.meshgrid(x, x))


def gather(result, x, indices, sizes, numbers):
    return one("gather", f"{ints(slice_sizes=sizes)}, dimension_numbers = #s.gather<{numbers}>", result, x, indices)


def scatter(x, indices, updates, numbers):
    attributes = f"scatter_dimension_numbers = #s.scatter<{numbers}>"
    return one("scatter", attributes, type_of(x), x, indices, updates, regions=reducer("add"))


def dot_general(result, x, y, batch, summed):
    pairs = {"batching": batch, "contracting": summed}
    numbers = (f"{side}_{kind}_dimensions = {axes[i]}" for kind, axes in pairs.items() for i, side in enumerate(SIDES))
    return one("dot_general", f"dot_dimension_numbers = #s.dot<{', '.join(numbers)}>", result, x, y)


def convolution(result, x, kernel, layout, more="", features=1, batches=1):
    groups = f"feature_group_count = {features} : i64, batch_group_count = {batches} : i64"
    return one("convolution", f"dimension_numbers = #s.conv<{layout}>, {groups} {more}", result, x, kernel)


def reduce_window(result, x, op, padding, **lists):
    attributes = f"{ints(**lists)}, padding = dense<{padding}> : i64[{x.ndim},2]"
    return one("reduce_window", attributes, result, x, np.float32(0 if op == "add" else -np.inf), regions=reducer(op))


def fft(kind, lengths, result, x):
    return one("fft", f"fft_type = #stablehlo<fft_type {kind}>, {ints(fft_length=lengths)}", result, x)


def random_bits(algorithm, state, result):
    attributes = f"rng_algorithm = #stablehlo<rng_algorithm {algorithm}>"
    return one("rng_bit_generator", attributes, f"ui64[{len(state)}], {result}", np.array(state, U64))


def solve(x, left, lower, transpose, unit="false"):
    options = f"left_side = {left}, lower = {lower}, unit_diagonal = {unit}"
    options += f", transpose_a = #stablehlo<transpose {transpose}>"
    return one("triangular_solve", options, type_of(x), floats(2, 6, 6, dtype=x.dtype) + 9 * np.eye(6, dtype=F32), x)


def comparator(direction, kind="FLOAT", more=""):
    return f"""{{ ^bb0(%x: f32[], %y: f32[] {more}):
        %z = s.compare {direction}, %x, %y, {kind} : (f32[], f32[]) -> i1[]  s.return %z : i1[] }}"""


SIDES = "lhs", "rhs"
X, INDEX = floats(4, 5, 3), integers(6, 2, low=-2, high=7)
LARGER_WITH_PLACE = """{ ^bb0(%x: f32[], %i: i32[], %y: f32[], %j: i32[]):
    %wins = s.compare GT, %x, %y : (f32[], f32[]) -> i1[]
    %z = s.select %wins, %x, %y : i1[], f32[]
    %k = s.select %wins, %i, %j : i1[], i32[]
    s.return %z, %k : f32[], i32[] }"""
LOWEST, PLACES = np.float32(-np.inf), np.arange(60, dtype=I32).reshape(X.shape)
ROWS = (
    "update_window_dims = [1, 2], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
)
REFLECTORS = "ProductOfElementaryHouseholderReflectors"
NORM = "epsilon = 0.001 : f32, feature_index = 1 : i64"
VECTORS = [floats(5, low=0.5, seed=seed) for seed in range(4)]


CASES = [
    compare("LT", "TOTALORDER", np.append(extremes(F32), np.float32(-np.nan))),
    compare("GE", "FLOAT", extremes(F32)),
    compare("GT", "UNSIGNED", np.array([False, True])),
    compare("NE", "FLOAT", floats(3, dtype=C64)),
    one("convert", "", "i8[23]", extremes(F32)),
    one("convert", "", "i1[23]", extremes(F32)),
    one("convert", "", "f64[4]", floats(4, dtype=C64)),
    one("bitcast_convert", "", "ui8[3,4]", floats(3)),
    one("bitcast_convert", "", "i64[3]", integers(3, 2)),
    one("reduce_precision", "exponent_bits = 5 : i32, mantissa_bits = 3 : i32", "f32[23]", extremes(F32)),
    one("is_finite", "", "i1[23]", extremes(F32)),
    one("complex", "", "c64[3]", floats(3), floats(3, seed=1)),
    one("clamp", "", "f32[4,5,3]", np.float32(-1), X, X[::-1]),
    one("select", "", "f32[4,5,3]", True, X, -X),
    one("map", ints(dimensions=[0, 1, 2]), "f32[4,5,3]", X, X[::-1], regions=reducer("subtract")),
    one("iota", "iota_dimension = 1 : i64", "c64[2,3]"),
    one("broadcast", ints(broadcast_sizes=[2]), "f32[2,4,5,3]", X),
    one("broadcast_in_dim", ints(broadcast_dimensions=[3, 1, 0]), "f32[3,2,6,4]", X[:, :1]),
    one("reshape", "", "f32[10,6]", X),
    one("transpose", ints(permutation=[2, 0, 1]), "f32[3,4,5]", X),
    one("reverse", ints(dimensions=[2, 0]), "f32[4,5,3]", X),
    one("concatenate", "dimension = 1 : i64", "f32[4,7,3]", X, X[:, :0], X[:, :2]),
    one("slice", ints(start_indices=[1, 0, 2], limit_indices=[4, 5, 3], strides=[2, 3, 1]), "f32[2,2,1]", X),
    one("pad", ints(edge_padding_low=[-1], edge_padding_high=[2], interior_padding=[1]), "f32[6]", X[0, 0], LOWEST),
    one("dynamic_slice", ints(slice_sizes=[2, 2]), "f32[2,2]", X[0], np.uint32(2**32 - 1), np.uint32(0)),
    one("dynamic_update_slice", "", "f32[5,3]", X[0], X[1, :2, :2], np.int64(9), np.int64(-1)),
    gather(
        "f32[4,6,3]",
        *(X, INDEX[:, 0], [4, 1, 3]),
        "offset_dims = [0, 2], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1",
    ),
    gather(
        "f32[2,3,6]",
        *(X, INDEX.T, [2, 3, 1]),
        "offset_dims = [0, 1], collapsed_slice_dims = [2], start_index_map = [2, 0], index_vector_dim = 0",
    ),
    gather(
        "f32[2,4,2]",
        *(X, integers(2, 4, 1, dtype=U64) - np.uint64(1), [1, 2, 1]),
        """offset_dims = [2], collapsed_slice_dims = [2], operand_batching_dims = [0],
            start_indices_batching_dims = [1], start_index_map = [1], index_vector_dim = 2""",
    ),
    gather(
        "f32[4,6,2,3]",
        *(X, INDEX[:, :1], [4, 2, 3]),
        "offset_dims = [0, 2, 3], start_index_map = [0], index_vector_dim = 1",
    ),
    one("torch_index_select", "dim = 2 : i64, batch_dims = 1 : i64", "f32[4,5,2]", X, INDEX[:4] % 3),
    scatter(X, INDEX[:, :1], floats(6, 5, 3), ROWS),
    scatter(
        *(X, INDEX // 2, floats(2, 6, 3)),
        """update_window_dims = [0, 2], inserted_window_dims = [2], scatter_dims_to_operand_dims = [2, 1],
            index_vector_dim = 1""",
    ),
    scatter(
        *(X, integers(4, 2, 1, low=-1, high=6), floats(4, 2, 3)),
        """update_window_dims = [2], inserted_window_dims = [1], input_batching_dims = [0],
            scatter_indices_batching_dims = [0], scatter_dims_to_operand_dims = [1], index_vector_dim = 2""",
    ),
    one(
        *("scatter", f"scatter_dimension_numbers = #s.scatter<{ROWS}>", "f32[4,5,3], i32[4,5,3]"),
        *(X, PLACES, INDEX[:, :1], floats(6, 5, 3), integers(6, 5, 3)),
        regions=LARGER_WITH_PLACE,
    ),
    dot_general("f32[5,4,2]", X, floats(3, 2, 5), ([1], [2]), ([2], [0])),
    dot_general("i32[2,2]", integers(2, 9, dtype=I8) * 14, integers(2, 9, dtype=I8), ([], []), ([1], [1])),
    dot_general("f32[2,2]", floats(2, 9, dtype=BF16), floats(9, 2, dtype=BF16), ([], []), ([1], [0])),
    dot_general("i1[4,4]", values(4, 2, dtype=BOOL), values(2, 4, dtype=BOOL), ([], []), ([1], [0])),
    one("dot", "", "f32[5]", X[0], X[1, 0]),
    one("einsum", 'einsum_config = "abc,bc->a"', "f32[4]", X, X[0]),
    convolution(
        *("f32[2,6,7]", floats(2, 4, 9), floats(6, 2, 3), "[b, f, 0]x[o, i, 0]->[b, f, 0]"),
        f", {ints(window_strides=[2], lhs_dilation=[2], rhs_dilation=[2])}, padding = dense<[[2, -1]]> : i64[1,2]",
        features=2,
    ),
    convolution(
        *("f32[4,2,4,3]", floats(4, 5, 4, 3), floats(2, 2, 3, 4), "[b, 0, 1, f]x[0, 1, i, o]->[f, b, 0, 1]"),
        ", window_reversal = array<i1: true, false>",
        batches=2,
    ),
    convolution("c64[2,4]", floats(2, 3, dtype=C64), floats(3, 4, dtype=C64), "[b, f]x[i, o]->[b, f]"),
    one(
        "reduce",
        ints(dimensions=[2, 0]),
        "f32[5], i32[5]",
        X,
        PLACES,
        LOWEST,
        np.int32(0),
        regions=LARGER_WITH_PLACE,
    ),
    reduce_window(
        *("f32[5,2]", X[0], "maximum", [[1, 1], [0, 1]]),
        window_dimensions=[2, 2],
        window_strides=[2, 1],
        base_dilations=[2, 1],
        window_dilations=[1, 2],
    ),
    reduce_window("f32[5,3]", X[0], "add", [[0, 4], [0, 0]], window_dimensions=[5, 1]),
    reduce_window("f32[5,3]", X[0], "add", [[3, 0], [0, 0]], window_dimensions=[4, 1]),
    one(
        "select_and_scatter",
        f"{ints(window_dimensions=[3, 2], window_strides=[2, 1])}, padding = dense<[[1, 1], [0, 0]]> : i64[2,2]",
        *("f32[5,3]", X[0], floats(3, 2), np.float32(0)),
        regions=f"{comparator('GE')}, {reducer('add')}",
    ),
    one("batch_norm_inference", NORM, "f32[4,5,3]", X, *VECTORS),
    one("batch_norm_training", NORM, "f32[4,5,3], f32[5], f32[5]", X, *VECTORS[:2]),
    one("batch_norm_grad", NORM, "f32[4,5,3], f32[5], f32[5]", X, *VECTORS[:3], X[::-1]),
    one(
        *("sort", "dimension = -2 : i64, is_stable = true", "f32[4,5,3], i32[4,5,3]", X.round(), PLACES),
        regions=comparator("GT", "TOTALORDER", ", %i: i32[], %j: i32[]"),
    ),
    one("sort", "dimension = 0 : i64", "f32[4,5,3]", X, regions=comparator("LT")),
    fft("FFT", [5, 3], "c64[4,5,3]", floats(4, 5, 3, dtype=C64)),
    fft("IFFT", [6], "c64[6]", floats(6, dtype=C64)),
    fft("RFFT", [4, 5, 3], "c64[4,5,2]", X),
    fft("IRFFT", [5, 3], "f32[4,5,3]", np.fft.rfft2(X).astype(C64)),
    solve(floats(2, 6, 3), "true", "true", "NO_TRANSPOSE", unit="true"),
    solve(floats(2, 3, 6), "false", "false", "NO_TRANSPOSE"),
    solve(floats(2, 6, 3, dtype=C64), "true", "false", "TRANSPOSE"),
    solve(floats(2, 3, 6, dtype=C64), "false", "true", "TRANSPOSE"),
    solve(floats(2, 3, 6, dtype=C64), "false", "true", "ADJOINT"),
    one("cholesky", "lower = true", "f32[2,6,6]", floats(2, 6, 6) + 20 * np.eye(6, dtype=F32)),
    one("cholesky", "lower = false", "f32[6,6]", floats(6, 6) + 20 * np.eye(6, dtype=F32)),
    one("custom_call", 'call_target_name = "Qr"', "f32[4,5,3], f32[4,3]", X),
    one("custom_call", 'call_target_name = "Qr"', "c64[2,4], c64[2]", floats(2, 4, dtype=C64)),
    one("custom_call", f'call_target_name = "{REFLECTORS}"', "f32[4,5,3]", X, floats(4, 2)),
    random_bits("DEFAULT", [1, 2], "ui32[3,3]"),
    random_bits("PHILOX", [1, 2, 3], "ui64[5]"),
    random_bits("THREE_FRY", [1, 2], "ui32[3,4]"),
    one("optimization_barrier", "", "f32[4,5,3], i32[6,2]", X, INDEX),
    one("custom_call", 'call_target_name = "Sharding", mhlo.sharding = "{replicated}"', "f32[4,5,3]", X),
    one("custom_call", 'call_target_name = "mhlo.erf", mhlo.attributes = {}, mhlo.version = 1', "f32[4,5,3]", X),
    one(
        *(
            "custom_call",
            'call_target_name = "mhlo.topk", mhlo.attributes = {k = 22, largest = true}, mhlo.version = 1',
        ),
        *("f32[22], i32[22]", np.append(extremes(F32), np.float32(-np.nan))),
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_an_op_agrees(case):
    agree(*case)


@pytest.mark.parametrize("index", [-1, 0, 1, 2])
def test_branches_and_loops_with_tuples_and_tokens(index):
    body = """
        %one = s.constant dense<1> : i32[]
        %token = s.after_all : !s.token
        %l:4 = s.while(%t = %token, %i = %a, %x = %b, %same = %b) : !s.token, i32[], f32[3], f32[3] cond {
            %more = s.compare LE, %i, %one : (i32[], i32[]) -> i1[]
            s.return %more : i1[]
        } do {
            %y = "s.case"(%i) ({ s.return %same : f32[3] }, {
                %z = s.multiply %x, %same : f32[3]
                s.return %z : f32[3]
            }) : (i32[]) -> f32[3]
            %next = s.add %i, %one : i32[]
            %later = s.after_all %t : !s.token
            s.return %later, %next, %y, %same : !s.token, i32[], f32[3], f32[3]
        }
        %pair = s.tuple %l#1, %l#2 : tuple<i32[], f32[3]>
        %last = s.get_tuple_element %pair[1] : (tuple<i32[], f32[3]>) -> f32[3]
        %small = s.compare LT, %a, %one : (i32[], i32[]) -> i1[]
        %r = "s.if"(%small) ({ s.return %last : f32[3] }, {
            %z = s.subtract %last, %l#3 : f32[3]
            s.return %z : f32[3]
        }) : (i1[]) -> f32[3]
        return %r : f32[3]
    """
    agree(body, np.int32(index), floats(3))


def test_what_xla_does_not_do_as_stablehlo_says():
    """TensorFlow's XLA drops some NaNs from a maximum, and does not promote a reduction's input."""
    body = f"""
        %larger = s.maximum %a, %b : f32[2]
        %zero = s.constant dense<0> : i8[]
        %sum = "s.reduce"(%c, %zero) ({reducer("add", "i32[]")}) {{dimensions = array<i64: 0>}} : (i8[2], i8[]) -> i32[]
        return %larger, %sum : f32[2], i32[]
    """
    with twins() as both:
        inputs = list(map(tf1.constant, ([1, np.nan], [np.nan, 1], np.int8([100, 100]))))
        np.testing.assert_equal(both.ours(call_module(body, inputs)), [[np.nan, np.nan], 200])


def test_collectives_hand_on_their_operand_on_one_device():
    body = f"""
        %id = s.replica_id : ui32[]
        %sum = "s.all_reduce"(%a) ({reducer("add")}) {{replica_groups = dense<GROUP> : i64[1,SIZE]}}
            : (f32[2]) -> f32[2]
        return %id, %sum : ui32[], f32[2]
    """
    with twins() as both:
        x = tf1.constant([1.0, 2.0])
        alone, shared = (body.replace("GROUP", f"[{ids}]").replace("SIZE", str(len(ids))) for ids in ([0], [0, 1]))
        np.testing.assert_equal(both.ours(call_module(alone, [x])), [0, [1, 2]])
        with pytest.raises(UnimplementedError, match="all_reduce among several devices"):
            both.ours(call_module(shared, [x]))


def found(kind, case):
    return [x for x in agree(*case.values[0]).walk() if isinstance(x, kind)]


def test_a_product_that_comes_backwards_is_turned_round():
    (product,) = found(Dot, dot_general("f32[3,4]", floats(5, 3), floats(4, 5), ([], []), ([0], [1])))
    assert all(isinstance(x, Parameter) for x in product.operands)


def spelt_out_erfc(far):
    lines = []

    def step(op, *operands, result="f32[40]"):
        names = [x if isinstance(x, str) else step(f"constant dense<{x:.9e}>") for x in operands]
        types = ["i1[40]" if op == "select" and not i else "f32[40]" for i in range(len(names))]
        signature = f"({', '.join(types)}) -> {result}" if names else result
        lines.append(f"%v{len(lines)} = s.{op} {', '.join(names)} : {signature}")
        return f"%v{len(lines) - 1}"

    def below(x, limit, then, otherwise):
        return step("select", step("compare LT,", x, limit, result="i1[40]"), then, otherwise)

    def polynomial(x, coefficients):
        return functools.reduce(lambda total, c: step("add", step("multiply", total, x), c), coefficients)

    size, square = step("abs", "%a"), step("multiply", "%a", "%a")
    exponent, inverse = step("negate", square), step("divide", 1, square)
    series = below(size, 2, polynomial(inverse, idioms._MIDDLE), polynomial(inverse, far))
    scale = step("multiply", step("exponential", exponent), step("divide", 1, size))
    tail = below(exponent, idioms._LEAST_EXPONENT, 0, step("multiply", scale, series))
    near = step("subtract", 1, step("multiply", "%a", polynomial(square, idioms._NEAR)))
    result = below(size, 1, near, below("%a", 0, step("subtract", 2, tail), tail))
    return "\n".join([*lines, f"return {result} : f32[40]"])


@pytest.mark.parametrize("far", [idioms._FAR, (*idioms._FAR[:-1], 9)])
def test_an_erfc_that_is_spelt_out_becomes_the_primitive(far):
    computation = agree(spelt_out_erfc(far), np.append(floats(17, low=-4, high=4), extremes(F32)), tolerance=1e-6)
    assert applies(computation.results[0], hlo.erfc) == (far is idioms._FAR)


def test_general_ops_reach_the_primitives_that_are_fast():
    numbers = "offset_dims = [1, 2], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1"
    (rows,) = found(Gather, gather("f32[6,5,3]", X, INDEX[:, :1], [1, 5, 3], numbers))
    assert [index.shape for index in rows.operands[1:]] == [(6,)]
    cumulative = reduce_window("f32[5,3]", X[0], "add", [[4, 0], [0, 0]], window_dimensions=[5, 1])
    assert list(map(type, found(Scan | ReduceWindow, cumulative))) == [Scan]
    (sort,) = found(Sort, one("sort", "dimension = 0 : i64", "f32[4,5,3]", X, regions=comparator("LT", "TOTALORDER")))
    assert set(sort.comparator.results[0].operands) <= set(sort.comparator.parameters)


@pytest.mark.parametrize(
    ("distribution", "a", "b", "mean", "deviation"),
    [("UNIFORM", 1.0, 4.0, 2.5, 0.75**0.5), ("NORMAL", 1.0, 4.0, 1, 4), ("UNIFORM", -1, 2, 0, (2 / 3) ** 0.5)],
)
def test_unseeded_draws_have_their_distribution(distribution, a, b, mean, deviation):
    type = "f32" if isinstance(a, float) else "i32"
    body = f"""
        %shape = s.constant dense<20000> : i64[1]
        %r = s.rng %a, %b, %shape, distribution = {distribution} : ({type}[], {type}[], i64[1]) -> {type}[20000]
        return %r : {type}[20000]
    """
    with twins() as both:
        drawn = call_module(body, [tf1.constant(a), tf1.constant(b)])
        (first,), (second,) = both.ours(drawn), both.ours(drawn)
    assert (first != second).any()
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.06 * deviation)

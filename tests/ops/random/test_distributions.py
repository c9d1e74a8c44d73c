import numpy as np
import pytest
from support.differential import Row, floats, ordered, rejected, table, tensorflow, values
from support.graph_comparison import Graph, in_xla
from support.native import native, native_params
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla

from tensorkiln.dtypes import BF16, F16, F32, F64, FLOATS, I32, I64, STRING, U8, U32, U64

tf = tensorflow()
raw = tf.raw_ops

PHILOX, THREEFRY, AUTO = 1, 2, 3
SEED = np.array([-7, 2**31 - 1], I32)
KEY, COUNTER = np.array([0xFEDCBA98_76543210], U64), np.array([2**64 - 3, 5], U64)
SEEDS = {"seed": -3, "seed2": 2**40}
INF = np.inf

test_stateless = table(
    *(
        Row(f"Stateless{name}V2", [7, 9], KEY, COUNTER, PHILOX, dtype=dtype, tolerance=0 if "Uni" in name else None)
        for name in ("RandomUniform", "RandomNormal", "TruncatedNormal")
        for dtype in ordered(FLOATS)
    ),
    *(Row("StatelessRandomUniformFullIntV2", [5], KEY, COUNTER, AUTO, dtype=dtype) for dtype in (I32, U32, I64, U64)),
    *(
        Row(
            "StatelessRandomUniformIntV2",
            [9],
            KEY,
            COUNTER,
            PHILOX,
            t.type(np.iinfo(t).min),
            t.type(np.iinfo(t).max - 9),
        )
        for t in (I32, I64)
    ),
    Row("StatelessRandomUniform", [], SEED, tolerance=0),
    Row("StatelessRandomNormal", [0, 3], SEED),
    Row("StatelessTruncatedNormal", [200_001], SEED.astype(I64) << 20),
    Row("StatelessRandomUniformInt", [6], SEED, -5, 5),
    Row("StatelessRandomUniformInt", [0], SEED, 5, 5),
    Row("StatelessRandomUniformFullInt", [3], SEED),
    Row("StatelessRandomGetKeyCounter", SEED),
    Row("StatelessRandomGetKeyCounterAlg", SEED.astype(I64)),
    Row("StatelessRandomGetAlg"),
    rejected("StatelessRandomUniform", [-1], SEED),
    rejected("StatelessRandomUniform", 3, SEED),
    rejected("StatelessRandomUniform", [3], [1, 2, 3]),
    rejected("StatelessRandomUniformInt", [3], SEED, 5, 5),
    rejected("StatelessRandomUniformInt", [3], SEED, [1], 5),
    rejected("StatelessRandomUniformV2", [3], KEY, COUNTER, 4),
    rejected("StatelessRandomUniformV2", [3], KEY, KEY, PHILOX),
    rejected("StatelessRandomUniformV2", [3], COUNTER, COUNTER, PHILOX),
)

test_discrete = table(
    *(Row("StatelessMultinomial", floats(1, classes, dtype=F64), 50, SEED) for classes in (1, 2, 7, 8, 100)),
    Row("StatelessMultinomial", [[INF, 1, np.nan, 2], [-INF] * 4], 5, SEED, output_dtype=I32),
    Row("StatelessMultinomial", floats(0, 3, dtype=F16), 5, SEED),
    Row("StatelessMultinomial", floats(2, 3, dtype=BF16), 0, SEED),
    rejected("StatelessMultinomial", floats(2, 0), 1, SEED),
    rejected("StatelessMultinomial", floats(2, 3), -1, SEED),
    rejected("StatelessMultinomial", floats(3), 1, SEED),
    *(Row("StatelessShuffle", np.arange(size), KEY, COUNTER, PHILOX) for size in (0, 1, 2, 3, 10, 3000)),
    Row("StatelessShuffle", values(6, 2, dtype=STRING), KEY, COUNTER, AUTO),
    Row("StatelessShuffle", 1.0, KEY, COUNTER, PHILOX),
)

# One interval for each way of proposing, and its mirror image. Small, since TensorFlow's threads split the stream.
INTERVALS = [(-2, 3), (-INF, 1.5), (0.4, 1), (-1, -0.5), (2, INF), (-9, -3)]
test_parameterized_truncated_normal = table(
    *(
        Row("StatelessParameterizedTruncatedNormal", [9], SEED, *np.array([0.1, 0.9, *bounds], dtype))
        for bounds in INTERVALS
        for dtype in (F32, F64)
    ),
    Row("StatelessParameterizedTruncatedNormal", [2, 1, 6], SEED, [[0.0]], 1.0, *np.array(INTERVALS, F32).T),
    Row("StatelessParameterizedTruncatedNormal", [0], SEED, 0.0, 1.0, 0.0, 1.0),
    rejected("StatelessParameterizedTruncatedNormal", [3], SEED, 0.0, 1.0, -INF, INF),
    rejected("StatelessParameterizedTruncatedNormal", [3], SEED, 0.0, 0.0, 0.0, 1.0),
    rejected("StatelessParameterizedTruncatedNormal", [3], SEED, np.nan, 1.0, 0.0, 1.0),
    rejected("StatelessParameterizedTruncatedNormal", [3], SEED, [0.0, 1.0], 1.0, 0.0, 1.0),
)

STATEFUL = {
    "RandomUniform": lambda: [raw.RandomUniform(shape=[size], dtype=F32, **SEEDS) for size in (0, 5)],
    "RandomUniformInt": lambda: raw.RandomUniformInt(shape=[5], minval=np.int64(-4), maxval=2**50, **SEEDS),
    "RandomStandardNormal": lambda: raw.RandomStandardNormal(shape=[3], dtype=F64, **SEEDS),
    "TruncatedNormal": lambda: raw.TruncatedNormal(shape=[99], dtype=F32, **SEEDS),
    "Multinomial": lambda: raw.Multinomial(logits=floats(2, 5), num_samples=5, **SEEDS),
    "RandomShuffle": lambda: raw.RandomShuffle(value=values(10, 2), **SEEDS),
    "StatelessRandomGammaV2": lambda: raw.StatelessRandomGammaV2(shape=[9, 2], seed=[1, 2], alpha=[0.5, 3.0]),
    "StatelessRandomGammaV3": lambda: tf.random.stateless_gamma([9, 2], [1, 2], [0.5, 3.0]),
    "RandomPoissonV2": lambda: raw.RandomPoissonV2(shape=[50], rate=np.array([0, 2, 9.9, 10, 300]), **SEEDS),
    "StatelessRandomPoisson": lambda: tf.random.stateless_poisson([40, 2], [1, 2], [2.0, 30.0]),
    "RandomGamma": lambda: raw.RandomGamma(shape=[20, 5], alpha=np.array([[0.05, 0.7], [1, 1.01], [3, 500]]), **SEEDS),
    "ParameterizedTruncatedNormal": lambda: [
        raw.ParameterizedTruncatedNormal(shape=shape, means=1.0, stdevs=2.0, minvals=low, maxvals=5.0, **SEEDS)
        for shape, low in (([7, 11], -1.0), ([2, 3], [4.5, -INF]))
    ],
}


@pytest.mark.parametrize("name", native_params(STATEFUL))
def test_a_seeded_op_continues_tensorflow_s_stream(name):
    Graph(STATEFUL[name]).assert_matches(steps=3)


def test_the_executor_has_the_same_streams():
    Graph(
        lambda: [STATEFUL[name]() for name in ("RandomUniform", "RandomStandardNormal", "RandomShuffle")]
    ).assert_matches(steps=2, engine="dataflow")


def test_an_unseeded_op_differs_between_nodes_steps_and_loads():
    graph = Graph(lambda: [raw.RandomUniform(shape=[2], dtype=F64) for _ in range(2)])
    assert len({x.tobytes() for x in graph.found(steps=2) + graph.found(steps=2)}) == 8


def test_gamma_ends_on_an_invalid_shape():
    (samples,) = Graph(lambda: raw.RandomGamma(shape=[2], alpha=[np.nan, -5.0], **SEEDS)).found()
    assert np.isnan(samples).all()


@pytest.mark.parametrize(("algorithm", "state"), [(PHILOX, [-300, 4, 99, 7]), (THREEFRY, [-300, 99])])
@native(
    "RngSkip",
    "RngReadAndSkip",
    "StatefulUniform",
    "StatefulUniformInt",
    "StatefulUniformFullInt",
    "StatefulStandardNormalV2",
    "StatefulTruncatedNormal",
)
def test_ops_move_the_counter_in_a_variable(algorithm, state):
    def build():
        variable = tf.compat.v1.get_variable("state", initializer=np.array(state), use_resource=True)

        def draw():
            source = {"resource": variable.handle, "algorithm": algorithm}
            raw.RngSkip(delta=2, **source)
            return [
                raw.StatefulUniform(shape=[3], **source),
                raw.StatefulUniformInt(shape=[3], minval=-5, maxval=50, **source),
                raw.StatefulUniformFullInt(shape=[3], **source),
                raw.StatefulStandardNormalV2(shape=[3], **source),
                raw.StatefulTruncatedNormal(shape=[2, 3], **source),
                raw.RngReadAndSkip(resource=variable.handle, alg=algorithm, delta=1),
                variable.read_value(),
            ]

        return tf.function(draw, jit_compile=algorithm == THREEFRY, autograph=False)()

    Graph(build).assert_matches(steps=2)


def test_a_short_state_is_refused():
    def build():
        variable = tf.compat.v1.get_variable("state", initializer=np.array([1, 2]), use_resource=True)
        return raw.RngReadAndSkip(resource=variable.handle, alg=PHILOX, delta=1, name="skip")

    Graph(build).assert_refused(r"'skip'.*at least 3 int64, not int64\[2\]")


@pytest.mark.parametrize("dtype", ordered(FLOATS), ids=str)
@pytest.mark.parametrize("name", ["RandomUniform", "RandomNormal", "TruncatedNormal"])
def test_threefry_follows_xla(name, dtype):
    def draw(key, counter):
        sample = getattr(raw, f"Stateless{name}V2")
        shapes = [[], [3, 5], [3, 2, 4]] if dtype == F32 else [[5, 3]]
        return [sample(shape=shape, key=key, counter=counter, alg=THREEFRY, dtype=dtype) for shape in shapes]

    Graph(in_xla(draw), KEY, COUNTER).assert_matches(tolerance=0 if name == "RandomUniform" else None)


@pytest.mark.parametrize(("algorithm", "length"), [(PHILOX, 3), (THREEFRY, 2), (AUTO, 2)])
@native("XlaRngBitGenerator")
def test_the_bit_generator_follows_xla(algorithm, length):
    def draw(state):
        requests = [([3, 5, 3], U8), ([], U64), ([3, 4], U32), ([5], U64), ([0], U32)]
        return [xla.xla_rng_bit_generator(algorithm, state, tf.constant(shape, I32), t) for shape, t in requests]

    Graph(in_xla(draw), np.array([*KEY, *COUNTER][:length])).assert_matches()


@pytest.mark.parametrize(("algorithm", "length", "message"), [(PHILOX, 1, r"not u64\[1\]"), (9, 3, "algorithm is 9")])
def test_the_bit_generator_refuses_bad_input(algorithm, length, message):
    graph = Graph(lambda state: xla.xla_rng_bit_generator(algorithm, state, [2], name="bits"), np.ones(length, U64))
    graph.assert_refused(f"'bits'.*{message}")

"""The ops that draw one number after another, and the binomial distribution."""

import numpy as np
import pytest
from support.differential import Row, assert_same, floats, integers, rejected, table, tensorflow
from support.graph_comparison import Graph
from support.native import native

import tensorkiln
from tensorkiln.dtypes import F16, F32, F64, I32, I64, U8, U32, U64

tf = tensorflow()
raw = tf.raw_ops

SEED = np.array([-7, 2**31 - 1], I32)
BOXES = np.array([[[0.1, 0.2, 0.5, 0.9], [0.6, 0.6, 0.7, 0.8], [0.3, 0.3, 0.3, 0.3]]], F32)
NO_BOXES = np.zeros((1, 0, 4), F32)
CROP = "StatelessSampleDistortedBoundingBox"

test_crops = table(
    *(Row(CROP, [40 + 37 * n, 300 - 20 * n, 3], BOXES, n / 11, SEED - n) for n in range(12)),
    Row(CROP, np.array([200, 90, 1], U8), NO_BOXES, 0.3, SEED, use_image_if_no_bounding_boxes=True),
    Row(CROP, [9, 500, 3], BOXES, 0.0, SEED, aspect_ratio_range=[0.01, 90.0], area_range=[0.4, 0.5]),
    Row(CROP, [50, 50, 3], BOXES, 2.0, SEED, max_attempts=3),
    Row(CROP, [0, 50, 3], BOXES, 0.1, SEED),
    rejected(CROP, [50, 50, 3], NO_BOXES, 0.1, SEED),
    rejected(CROP, [50, 50, 3], BOXES + 1, 0.1, SEED),
    rejected(CROP, [50, -1, 3], BOXES, 0.1, SEED),
    rejected(CROP, [50, 50, 3], BOXES, -0.1, SEED),
    rejected(CROP, [50, 50, 3], BOXES, 0.1, SEED, area_range=[0.5, 2.0]),
)

test_index_shuffle = table(
    Row("RandomIndexShuffle", np.arange(10, dtype=I32), [1, -2, 3], 9),
    Row("RandomIndexShuffle", 0, [1, 2, 3], 0),
    Row(
        "RandomIndexShuffle", np.array(5, U32), integers(4, 3, dtype=I64) << 30, np.array([5, 5000, 65536, 65537], U32)
    ),
    Row("RandomIndexShuffle", np.array([0, 2**63], U64), np.array([7, 8, 9], U32), np.array(2**64 - 9, U64), rounds=40),
    Row("RandomIndexShuffle", np.arange(99), [4, 5, 6], np.array(10**10), rounds=8),
    Row(
        "RandomIndexShuffle",
        np.array(7, U64),
        [1, 2, 3],
        np.array([2**bits + extra for bits in range(14, 64, 2) for extra in (-1, 0, 1, 2, 40, 5000)], U64),
    ),
    Row("RandomIndexShuffle", np.arange(5), [4, 5, 6], np.array(2**40), rounds=200),
    rejected("RandomIndexShuffle", -1, [1, 2, 3], 4),
    rejected("RandomIndexShuffle", 5, [1, 2, 3], 4),
    rejected("RandomIndexShuffle", [1, 2], [1, 2, 3], [4, 5, 6]),
    rejected("RandomIndexShuffle", 1, [1, 2], 4),
)

test_sobol = table(
    Row("SobolSample", 3, 9, 0, tolerance=0),
    Row("SobolSample", 500, 5, 2**29 + 12345, dtype=F64, tolerance=0),
    *(
        Row("SobolSample", 2, count, skip, tolerance=0)
        for count, skip in [(1, 62), (1, 63), (127, 62), (300, 2**30 - 302)]
    ),
    rejected("SobolSample", 0, 9, 0),
    rejected("SobolSample", 2, 0, 0),
    rejected("SobolSample", 2, 9, -1),
    rejected("SobolSample", 30_000, 1, 0),
    rejected("SobolSample", 2, 9, 2**31 - 5),
)

TRIALS = np.array([0, 1, 7, 25, 60, 1000])
CHANCES = np.array([[-1], [0], [0.02], [0.4], [0.5], [0.8], [1]])

test_binomial = table(
    *(
        Row("StatelessRandomBinomial", [5, 7, 6], SEED, TRIALS.astype(t), CHANCES.astype(t), dtype=result, tolerance=0)
        for t, result in [(F64, I64), (F32, F32), (F16, I32)]
    ),
    Row("StatelessRandomBinomial", [2], SEED, np.array(5, F32), np.array([np.nan, 0.3], F32), dtype=F32),
    *(
        Row("StatelessRandomBinomial", [50], SEED, np.float64(n), np.float64(p))
        for n, p in [(9, 2), (9, 0.3), (99, 0.6)]
    ),
    rejected("StatelessRandomBinomial", [5, 2], SEED, floats(3, low=1), floats(3, low=0, high=1)),
)

test_clustering = table(
    Row("NearestNeighbors", floats(6, 3), floats(5, 3), 2),
    Row("NearestNeighbors", floats(6, 3), floats(2, 3), 4),
    rejected("NearestNeighbors", floats(6, 3), floats(5, 2), 1),
    Row("KMC2ChainInitialization", floats(50, low=0), -3),
    rejected("KMC2ChainInitialization", floats(0), 1),
    *(Row("KmeansPlusPlusInitialization", floats(40, 3), 6, 9, retries) for retries in (0, 2, -1)),
    rejected("KmeansPlusPlusInitialization", floats(4, 3), 6, 9, 0),
)

SAMPLER = {"num_true": 2, "num_sampled": 5, "unique": True, "range_max": 4}
CLASSES = np.array([[0, 3], [2, 3]])

test_samplers_refuse = table(
    rejected("UniformCandidateSampler", CLASSES, **SAMPLER),
    rejected("LogUniformCandidateSampler", CLASSES + 9, **SAMPLER | {"unique": False}),
    rejected("FixedUnigramCandidateSampler", CLASSES, **SAMPLER | {"unique": False}, unigrams=[1.0, 2.0]),
)


@pytest.mark.parametrize("engine", ["auto", "dataflow"])
def test_each_node_goes_on_in_its_own_stream(engine):
    def build(classes, boxes):
        seeds = {"seed": -3, "seed2": 2**40}
        weights = {
            "unigrams": floats(23, low=0).tolist(),
            "distortion": 0.7,
            "num_shards": 2,
            "shard": 1,
            "num_reserved_ids": 2,
        }
        samplers = {
            "Uniform": {},
            "LogUniform": {},
            "LearnedUnigram": {},
            "ThreadUnsafeUnigram": {},
            "FixedUnigram": weights,
        }
        common = {"true_classes": classes, "num_true": 2, "num_sampled": 7, "range_max": 13, **seeds}
        image = {"image_size": [120, 77, 3], "bounding_boxes": boxes, "min_object_covered": 0.6, **seeds}
        return [
            [
                getattr(raw, f"{name}CandidateSampler")(unique=unique, **common, **own)
                for name, own in samplers.items()
                for unique in (False, True)
            ],
            raw.SampleDistortedBoundingBox(**image),
            raw.SampleDistortedBoundingBoxV2(**image),
        ]

    Graph(build, CLASSES, BOXES).assert_matches(steps=3, engine=engine)


@native("StatefulRandomBinomial")
def test_a_generator_draws_binomials():
    def build(trials):
        # TensorFlow loses the first update of a variable that still shares a constant's buffer.
        state = tf.compat.v1.Variable(tf.random.uniform([3], 0, 99, tf.int64, seed=1), use_resource=True)
        return raw.StatefulRandomBinomial(
            resource=state.handle, algorithm=1, shape=[3, 6], counts=trials, probs=np.float64(0.3)
        )

    Graph(build, TRIALS.astype(F64)).assert_matches(steps=2)


@native("RandomPoisson")
def test_the_first_poisson_op_is_its_successor():
    graph = Graph(
        lambda rate: raw.RandomPoissonV2(shape=[4], rate=rate, dtype=tf.float32, seed=1), floats(3, low=1, high=30)
    )
    (node,) = (x for x in graph.graph_def.node if x.op == "RandomPoissonV2")
    node.op = "RandomPoisson"
    graph.assert_matches(steps=2)


@native("NonDeterministicInts")
def test_unseeded_integers_differ_between_calls_and_loads():
    graph = Graph(lambda: raw.NonDeterministicInts(shape=[2, 3]))
    drawn = np.array([graph.found(steps=2), graph.found(steps=2)])
    assert (drawn.dtype, drawn.shape, len(np.unique(drawn))) == (I64, (2, 2, 2, 3), 24)


def test_unigrams_come_from_a_file_in_the_models_folder(tmp_path):
    def build(classes):
        options = SAMPLER | {"num_sampled": 3, "vocab_file": str(tmp_path / "words.csv"), "seed": 1}
        return raw.FixedUnigramCandidateSampler(true_classes=classes, **options)

    graph = Graph(build, CLASSES)
    (tmp_path / "words.csv").write_text("a,4\nb,c,1.5\n\nd,9\ne,2\n")
    (tmp_path / "graph.pb").write_bytes(graph.graph_def.SerializeToString())
    for pair in zip(tensorkiln.load(tmp_path / "graph.pb").run(graph.fetches, graph.feeds), graph.expected()):
        assert_same(*pair)


def test_a_warm_cache_leaves_a_node_its_one_stream(tmp_path):
    def build(classes):
        options = SAMPLER | {"range_max": 1000, "seed": 1}
        sampled = raw.UniformCandidateSampler(true_classes=classes, **options).sampled_candidates
        return sampled + 1, sampled * 2

    graph = Graph(build, CLASSES)
    (tmp_path / "graph.pb").write_bytes(graph.graph_def.SerializeToString())
    first, _, _, second = graph.expected(steps=2)
    for _ in range(2):
        with tensorkiln.load(tmp_path / "graph.pb", cache=tmp_path / "cache") as model:
            for fetch, expected in zip(graph.fetches, [first, second]):
                assert_same(model.run(fetch, graph.feeds), expected)

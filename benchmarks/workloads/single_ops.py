"""The cases of `sweep.py`: realistic inputs for one op at a time.

A case lists an op's inputs in order. What `Inputs` makes is fed, and its first size grows with the scale. Any other
value is a constant, as a weight is. Ops share a line where one takes the first few of another's inputs.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.small_graphs import fed, fed_results, tf
from tensorkiln import dtypes, ops

SMALL, LARGE = 1, 64
CASES = {}
ROWS, IMAGES, MAPS, VOLUMES = (8, 1000), (1, 64, 64, 3), (1, 14, 14, 48), (1, 6, 8, 8, 16)


class Inputs:
    def __init__(self, random, scale):
        self.random, self.scale = random, scale

    def grown(self, shape):
        return (shape[0] * self.scale, *shape[1:])

    def size(self, small):
        return fed(np.int32(small * self.scale))

    def shape(self, small):
        return [self.size(small[0]), *small[1:]]

    def weights(self, *shape):
        """Returns the same array at any scale, so that the graph is the same."""
        return np.random.default_rng(shape).uniform(-0.1, 0.1, shape).astype("f")

    def floats(self, *shape, low=-1.0, high=1.0):
        return fed(low + (high - low) * self.random.random(self.grown(shape), "f"))

    def complexes(self, *shape):
        return fed(self.random.random((*self.grown(shape), 2), "f").view("F")[..., 0])

    def integers(self, *shape, low=0, high=100, dtype="i"):
        return fed(self.random.integers(low, high, self.grown(shape), dtype))

    def truths(self, *shape):
        return self.integers(*shape, high=2, dtype=bool)

    def ids(self, count, limit, *shape, order=np.asarray, dtype="i"):
        """Makes indices into an axis whose small size is `limit`."""
        return fed(order(self.random.integers(0, limit * self.scale, (count * self.scale, *shape), dtype)))

    def distinct(self, count, limit, *shape):
        chosen = self.random.permutation(limit * self.scale)[: count * self.scale]
        return fed(chosen.astype("i").reshape(-1, *shape))

    def variable(self, *shape, value=0.5):
        """Makes a variable of the large size, as an embedding table is the same for any batch."""
        return tf.Variable(tf.fill([shape[0] * LARGE, *shape[1:]], value), use_resource=True).handle

    def matrices(self, count, size):
        """Makes positive definite matrices, whose eigenvalues lie apart."""
        x = self.random.standard_normal((count, size, size), "f") / size**2
        return fed(x + x.transpose(0, 2, 1) + np.diag(np.linspace(0.6, 1.5, size, dtype="f")))

    def boxes(self, *shape):
        centres, halves = (self.random.uniform(*x, (*self.grown(shape), 2)) for x in [(0.25, 0.75), (0.02, 0.22)])
        return fed(np.concatenate([centres - halves, centres + halves], -1).astype("f"))

    def strings(self, count, pattern=b"Word%d"):
        numbers = self.random.integers(0, 5000, (count * self.scale, pattern.count(b"%"))).tolist()
        return fed(np.array([pattern % tuple(x) for x in numbers], object))

    def texts(self):
        return self.strings(16, b" Some words, %d" * 10)

    def splits(self, rows, values):
        inner = np.sort(self.random.integers(0, values * self.scale, rows * self.scale - 1))
        return fed(np.array([0, *inner, values * self.scale]))

    def sparse(self, values=None, width=100):
        """Makes the indices, values and shape of a sparse matrix with 10 entries in an average row."""
        places = np.sort(self.random.choice(50 * self.scale * width, 500 * self.scale, replace=False))
        shape = tf.cast(self.shape([50, width]), tf.int64)
        return [fed(np.stack(divmod(places, width), 1)), self.floats(500) if values is None else values, shape]

    def quantised(self, *shape, dtype=tf.quint8):
        return tf.bitcast(self.integers(*shape, high=256, dtype=plain(dtype)), dtype)


def plain(quantised):
    return quantised.name.removeprefix("q")


def apply(op, inputs, **attrs):
    """Adds the op with as many of the inputs and attributes as it takes, and returns its node."""
    function, count = getattr(tf.raw_ops, op), len(ops.definition(op).inputs)
    names = list(inspect.signature(function).parameters)
    function(**dict(zip(names[:count], inputs, strict=False)), **{x: attrs[x] for x in names[count:] if x in attrs})
    return tf.get_default_graph().get_operations()[-1]


def forward(op, inputs, **attrs):
    return fed_results(apply(op, inputs, **attrs).outputs)


@dataclass
class Case:
    op: str
    make: Callable
    attrs: dict
    outputs: int | None  # how many to keep, where TensorFlow leaves the others undefined
    view: Callable  # gives what to compare of a result, where more than one is right
    tolerance: float

    def build(self, random, scale):
        node = apply(self.op, self.make(Inputs(random, scale)), **self.attrs)
        if not node.outputs:
            with tf.control_dependencies([node]):
                return tf.raw_ops.ResourceGather(resource=node.inputs[0], indices=np.arange(8), dtype=tf.float32)
        return [tf.bitcast(x, plain(x.dtype)) if x.dtype.is_quantized else x for x in node.outputs[: self.outputs]]


def cases(names, make, label="", outputs=None, view=np.asarray, tolerance=1e-3, **attrs):
    """Adds a case for each op, with the inputs `make(Inputs)`. A label tells an op's cases apart."""
    for op in names.split():
        CASES[f"{op} {label}".strip()] = Case(op, make, attrs, outputs, view, tolerance)


def family(*modules):
    return {name: op for name, op in sorted(ops.all_ops().items()) if op.modules[0].startswith(modules)}


def elementwise():
    def operands(m, name, op):
        allowed = op.constraints.get(op.inputs[0].type, ())
        if op.inputs[0].type == "bool":
            return [m.truths(*ROWS) for _ in op.inputs]
        if allowed and dtypes.F32 not in allowed:
            return [
                m.integers(*ROWS, low=1, high=30) if dtypes.I32 in allowed else m.complexes(*ROWS) for _ in op.inputs
            ]
        low, high = (1.1, 9) if name in ("Acosh", "Zeta") else (-3, 3) if "nn." in op.modules[0] else (0.05, 0.95)
        # Special functions take TensorFlow up to a microsecond an element.
        shape = (2, 500) if op.modules[0].startswith("special") else ROWS
        return [m.floats(*shape, low=low, high=high) for _ in op.inputs]

    for name, op in family("math.elementwise", "math.trigonometry", "math.casts", "special", "nn.activations").items():
        cases(name, lambda m, name=name, op=op: operands(m, name, op), message="")
    del CASES["Bitcast"], CASES["AccumulateNV2"]
    cases("AddN", lambda m: [[m.floats(*ROWS) for _ in range(4)]])
    cases("AddV2", lambda m: [m.floats(2000, 3), m.weights(3)], "3 channels")
    cases("Mul", lambda m: [m.floats(*ROWS), m.floats(8, 1)], "column")
    cases("FloorDiv FloorMod", lambda m: [m.integers(*ROWS), m.integers(*ROWS, low=1)], "int32")
    cases("Cast", lambda m: [m.floats(*ROWS)], DstT=tf.float16)
    cases("Cast", lambda m: [m.integers(*ROWS, dtype="B")], "uint8", DstT=tf.float32)
    cases("ClipByValue", lambda m: [m.floats(*ROWS), -0.5, 0.5])
    cases("Cross", lambda m: [m.floats(2000, 3), m.floats(2000, 3)])
    cases("Polygamma", lambda m: [2.0, m.floats(2, 500, low=0.5, high=9)])
    cases("Select SelectV2", lambda m: [m.truths(*ROWS), m.floats(*ROWS), m.floats(*ROWS)])


def reductions():
    for name in family("math.reductions"):
        make = Inputs.truths if name in ("All", "Any") else lambda m, *shape: m.floats(*shape, low=0.99, high=1.01)
        cases(name, lambda m, make=make: [make(m, *ROWS), 1])
        if name in ("Sum", "Max", "ArgMax", "Cumsum"):
            cases(name, lambda m, make=make: [make(m, *ROWS), 0], "columns")
            cases(name, lambda m, make=make: [make(m, 800, 10), 1], "short rows")
    cases("Softmax LogSoftmax L2Loss TopKV2 NthElement", lambda m: [m.floats(*ROWS), 10], outputs=1)
    cases("Softmax", lambda m: [m.floats(800, 10)], "short rows")
    cases("TopKV2", lambda m: [m.floats(2, 1000), 1000], "all", outputs=1)
    cases("SoftmaxCrossEntropyWithLogits", lambda m: [m.floats(*ROWS), m.floats(*ROWS, low=0, high=0.002)])
    cases("SparseSoftmaxCrossEntropyWithLogits", lambda m: [m.floats(*ROWS), m.integers(8)])
    # The targets are a trained model's. TensorFlow leaves a row as soon as it has seen k better classes.
    cases("InTopK InTopKV2", lambda m: [x := m.floats(*ROWS), *forward("ArgMax", [x, 1], output_type=tf.int32), 5], k=5)
    cases("IsotonicRegression", lambda m: [m.floats(2, 200)])
    cases("Bincount DenseBincount", lambda m: [m.integers(8000, high=5000), 5000, np.zeros(0, "i")])
    cases("Bincount", lambda m: [m.integers(8000, high=5000), 5000, m.floats(8000)], "weighted")
    cases("HistogramFixedWidth", lambda m: [m.floats(*ROWS), [-1.0, 1.0], 100])
    for name in family("math.segments", "math.sorted_segments"):
        order = np.asarray if "Unsorted" in name else np.sort

        def make(m, name=name, order=order):
            rows = 50 if "Grad" in name else 250
            picked = [m.ids(250, 250)] if "Sparse" in name else []
            return [m.floats(rows, 32), *picked, m.ids(250, 50, order=order), m.size(250 if "Grad" in name else 50)]

        # TensorFlow has no CPU kernel for the sorted segments' second versions.
        if not (name.startswith("Segment") and name.endswith("V2")):
            cases(name, make)


def arrays():
    border, window = [[0, 0], [2, 2], [2, 2], [0, 0]], [[0, 1, 1, 0], [0, -1, -1, 3], [1, 2, 2, 1]]
    cases("ConcatV2 Pack", lambda m: [[m.floats(*MAPS), m.floats(*MAPS)], 3], axis=1)
    cases("Pack", lambda m: [[m.floats(2000) for _ in range(4)]], "last", axis=1)
    cases("Unpack", lambda m: [m.floats(2000, 4)], num=4, axis=1)
    cases("Split", lambda m: [3, m.floats(*MAPS)], num_split=3)
    cases("SplitV", lambda m: [m.floats(*MAPS), [8, 40], 3], num_split=2)
    cases("Pad PadV2 MirrorPad MirrorPadGrad", lambda m: [m.floats(*IMAGES), border, 1.0], mode="REFLECT")
    cases("ReverseV2", lambda m: [m.floats(*IMAGES), [2]])
    cases("ReverseSequence", lambda m: [m.floats(2, 100, 40), m.integers(2)], seq_dim=1)
    cases("Roll", lambda m: [m.floats(*MAPS), [3, 3], [1, 2]])
    cases("Tile", lambda m: [m.floats(20, 100), [1, 4]])
    cases("BroadcastTo", lambda m: [m.floats(8, 1), m.shape(ROWS)])
    cases("Fill", lambda m: [m.shape(ROWS), 2.0])
    cases("ZerosLike OnesLike", lambda m: [m.floats(*ROWS)])
    cases("Range", lambda m: [0, m.size(8000), 1])
    cases("LinSpace", lambda m: [0.0, 1.0, m.size(8000)])
    cases("OneHot", lambda m: [m.integers(80), 100, 1.0, 0.0])
    for label, shape, order in [("", ROWS, [1, 0]), ("heads", MAPS, [0, 2, 1, 3]), ("channels", IMAGES, [0, 3, 1, 2])]:
        cases("Transpose", lambda m, shape=shape, order=order: [m.floats(*shape), order], label)
    cases("ConjugateTranspose", lambda m: [m.complexes(4, 1000), [1, 0]])
    cases("Slice", lambda m: [m.floats(*MAPS), [0, 1, 1, 0], [-1, 12, 12, -1]])
    masks = {"begin_mask": 1, "end_mask": 1}
    cases("StridedSlice", lambda m: [m.floats(*IMAGES), *window], **masks)
    cases("StridedSliceGrad", lambda m: [m.shape(IMAGES), *window, m.floats(1, 31, 31, 3)], **masks)
    cases("TensorStridedSliceUpdate", lambda m: [m.floats(*IMAGES), *window, m.floats(1, 31, 31, 3)], **masks)
    cases("SpaceToDepth DepthToSpace SpaceToBatch", lambda m: [m.floats(*MAPS), border[1:3]], block_size=2)
    cases("SpaceToBatchND BatchToSpaceND", lambda m: [m.floats(4, 8, 8, 32), [2, 2], [[1, 1], [1, 1]]])
    cases("BatchToSpace", lambda m: [m.floats(4, 8, 8, 32), [[1, 1], [1, 1]]], block_size=2)
    for op, shape in ("ExtractImagePatches", IMAGES), ("ExtractVolumePatches", VOLUMES):
        sizes, strides = ([1, *[n] * (len(shape) - 2), 1] for n in (3, 2))
        cases(op, lambda m, x=shape: [m.floats(*x)], ksizes=sizes, strides=strides, rates=[1] * 4, padding="SAME")
    cases("MatrixBandPart", lambda m: [m.floats(2, 64, 64), -1, 0])
    cases("MatrixDiag MatrixDiagV2 MatrixDiagV3", lambda m: [m.floats(2, 64), 0, -1, -1, 0.0])
    cases("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", lambda m: [m.floats(32, 16, 16), 0, 0.0])
    cases("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", lambda m: [m.floats(2, 64, 64), m.floats(2, 64), 0])
    cases("Diag", lambda m: [m.floats(12)])
    cases("Gather GatherV2", lambda m: [m.floats(250, 32), m.ids(250, 250), 0])
    cases("GatherV2", lambda m: [m.floats(4000), m.ids(4000, 4000), 0], "scalars")
    cases("GatherV2", lambda m: [m.floats(*ROWS), np.argsort(m.weights(1000)), 1], "columns")
    cases("GatherNd", lambda m: [m.floats(64, 64), m.integers(4000, 2, high=64)])
    cases("Bucketize", lambda m: [m.floats(4000)], boundaries=np.linspace(-1, 1, 30).tolist())
    cases(
        "LowerBound UpperBound",
        lambda m: [fed(np.sort(m.weights(m.scale, 1000))), m.floats(1, 1000, low=-0.1, high=0.1)],
    )
    cases("UnravelIndex", lambda m: [m.integers(2000, high=6000), [10, 20, 30]])
    cases("InvertPermutation", lambda m: [m.distinct(4000, 4000)])
    cases("Where", lambda m: [m.truths(4, 1000)])
    cases("ListDiff", lambda m: [m.ids(1000, 1000), m.ids(500, 1000)])
    cases("Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2", lambda m: [m.ids(2000, 1000), [0]])
    cases("DynamicPartition", lambda m: [m.floats(1000, 8), m.integers(1000, high=4)], num_partitions=4)
    cases("DynamicStitch ParallelDynamicStitch", lambda m: [[m.distinct(1000, 1000)], [m.floats(1000, 8)]])
    cases("ScatterNd", lambda m: [m.ids(250, 250, 1), m.floats(250, 32), m.shape([250, 32])])
    cases("ScatterNd", lambda m: [m.ids(4000, 4000, 1), m.floats(4000), m.shape([4000])], "scalars")
    scatters = " ".join(name for name in family("array.scatter") if "Scatter" in name and name != "ScatterNd")
    cases(scatters, lambda m: [m.floats(250, 32), m.distinct(100, 250, 1), m.floats(100, 32)])


def variables():
    def update(m, op, rows=200, choose=lambda m: m.distinct(50, 200)):
        indices = choose(m) if "Sparse" in op.name else None
        shape = (128, 32) if indices is None else (rows, 32)
        known = {"lr_power": -0.5, "global_step": np.int64(3), "indices": indices}
        gradient = fed(m.weights(shape[0] * LARGE, 32)) if indices is None else m.floats(50, 32)
        known |= {"grad": gradient, "delta": gradient}
        return [m.variable(*shape) if x.type == "resource" else known.get(x.name, 0.1) for x in op.inputs]

    # The ops on reference variables have the same lowerings.
    optimizers = family("state.optimizers")
    for name, op in optimizers.items():
        if name.startswith("Resource"):
            cases(name, lambda m, op=op: update(m, op))
    for name in "ResourceSparseApplyAdagrad", "ResourceSparseApplyFtrl", "ResourceSparseApplyMomentum":
        op = optimizers[name]
        cases(name, lambda m, op=op: update(m, op, 8000, lambda m: m.integers(50, high=8000 * LARGE)), "large table")
        cases(name, lambda m, op=op: update(m, op, choose=lambda m: m.ids(50, 5)), "repeats")
    for name in family("state.variable_indexing"):
        if name.startswith(("ResourceScatter", "ResourceGather")):
            depth = [1] * ("Nd" in name)

            def make(m, depth=depth):
                return [m.variable(200, 32), m.distinct(100, 200, *depth), m.floats(100, 32, low=0.999, high=1.001)]

            cases(name, make, dtype=tf.float32)
    cases("AssignAddVariableOp AssignSubVariableOp", lambda m: [m.variable(128, 32), fed(m.weights(128 * LARGE, 32))])


def networks():
    cases("MatMul SparseMatMul", lambda m: [m.floats(4, 256), m.weights(256, 256)])
    cases("MatMul", lambda m: [m.floats(16, 128), m.floats(16, 128)], "gradient", transpose_a=True)
    cases("MatMul", lambda m: [m.floats(*ROWS), m.weights(1000, 1)], "vector")
    cases(
        "BatchMatMul BatchMatMulV2 BatchMatMulV3", lambda m: [m.floats(1, 64, 64), m.floats(1, 64, 64)], Tout=tf.float32
    )
    cases("BatchMatMulV2", lambda m: [m.floats(200, 4, 4), m.floats(200, 4, 4)], "4x4")
    cases("Einsum", lambda m: [[m.floats(1, 32, 4, 32) for _ in "qk"]], equation="bqhd,bkhd->bhqk")
    for op, version, shape, taps in [
        ("Conv2D", "", MAPS, (3, 3, 48, 48)),
        ("Conv3D", "V2", VOLUMES, (3, 3, 3, 16, 16)),
        ("DepthwiseConv2dNative", "", MAPS, (3, 3, 48, 1)),
    ]:
        same = {"strides": [1] * len(shape), "padding": "SAME"}
        cases(op, lambda m, x=shape, w=taps: [m.floats(*x), m.weights(*w)], **same)
        cases(
            f"{op}BackpropInput{version}", lambda m, x=shape, w=taps: [m.shape(x), m.weights(*w), m.floats(*x)], **same
        )
        cases(f"{op}BackpropFilter{version}", lambda m, x=shape, w=taps: [m.floats(*x), w, m.floats(*x)], **same)
    same = {"strides": [1] * 4, "rates": [1] * 4, "padding": "SAME"}
    border, valid = [[0, 0], [1, 1], [1, 1], [0, 0]], same | {"padding": "VALID", "mode": "REFLECT"}
    # TensorFlow's kernel is right only for a batch of one.
    cases("FusedPadConv2D", lambda m: [fed(m.weights(1, 64 * m.scale, 64, 3)), border, m.weights(3, 3, 3, 8)], **valid)
    dilations = "Dilation2D Dilation2DBackpropInput Dilation2DBackpropFilter"
    cases(dilations, lambda m: [m.floats(1, 14, 14, 16), m.weights(3, 3, 16), m.floats(1, 14, 14, 16)], **same)
    for suffix, shape, pooled in ("", MAPS, (1, 7, 7, 48)), ("3D", VOLUMES, (1, 3, 4, 4, 16)):
        sizes, strides = ([1, *[n] * (len(shape) - 2), 1] for n in (3, 2))
        pool = {"ksize": sizes, "strides": strides, "padding": "SAME"}

        def maxima(m, gradient, suffix=suffix, shape=shape, pool=pool):
            x = m.floats(*shape)
            return [x, *forward(f"MaxPool{suffix}", [x], **pool), m.floats(*gradient), pool["ksize"], pool["strides"]]

        cases(f"MaxPool{suffix} AvgPool{suffix}", lambda m, x=shape: [m.floats(*x)], **pool)
        cases(f"AvgPool{suffix}Grad", lambda m, x=shape, y=pooled: [m.shape(x), m.floats(*y)], **pool)
        cases(f"MaxPool{suffix}Grad", lambda m, y=pooled, f=maxima: f(m, y), **pool)
        cases(f"MaxPool{suffix}GradGrad", lambda m, x=shape, f=maxima: f(m, x), **pool)
    pool = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
    cases("MaxPoolV2 MaxPoolWithArgmax", lambda m: [m.floats(*MAPS), pool["ksize"], pool["strides"]], **pool)
    cases("MaxPoolGradWithArgmax", lambda m: [x := m.floats(*MAPS), *forward("MaxPoolWithArgmax", [x], **pool)], **pool)
    fractions = {"pooling_ratio": [1, 1.4, 1.4, 1], "deterministic": True, "seed": 1, "seed2": 2}
    cases("FractionalMaxPool FractionalAvgPool", lambda m: [m.floats(*MAPS)], **fractions)
    channels = [np.linspace(0.5, 1.5, 48, dtype="f")] * 5
    cases("BiasAdd BiasAddV1 BiasAddGrad LRN", lambda m: [m.floats(*MAPS), *channels])
    cases("LRNGrad", lambda m: [m.floats(1, 8, 8, 24), x := m.floats(1, 8, 8, 24), *forward("LRN", [x])])
    norms = "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"
    cases(norms, lambda m: [m.floats(*MAPS), *channels], is_training=False, outputs=1)
    cases("FusedBatchNormV3", lambda m: [m.floats(*MAPS), *channels], "training", outputs=3)
    cases(norms.replace("Norm", "NormGrad"), lambda m: [m.floats(*MAPS), m.floats(*MAPS), *channels], outputs=3)

    def lstm(m, x=None):
        states = [m.floats(1, 128) for _ in "ch"]
        return [m.floats(1, 128) if x is None else x, *states, m.weights(256, 512), *m.weights(3, 128), m.weights(512)]

    def gru(m):
        return [m.floats(1, 128), m.floats(1, 128), *(m.weights(*x) for x in [(256, 256), (256, 128), [256], [128]])]

    def steps(m, width):
        return tf.transpose(m.floats(1, 10, width), [1, 0, 2])

    cases("LSTMBlockCell", lstm)
    cases("LSTMBlockCellGrad", lambda m: lstm(m) + [m.floats(1, 128) for _ in range(8)], use_peephole=True)
    cases("BlockLSTM BlockLSTMV2", lambda m: [np.int64(10), *lstm(m, steps(m, 128))])
    cases("GRUBlockCell GRUBlockCellGrad", lambda m: gru(m) + [m.floats(1, 128) for _ in range(4)])
    lengths = {"low": 8, "high": 11}
    decoding = {"beam_width": 8, "top_paths": 1}
    cases("CTCGreedyDecoder CTCBeamSearchDecoder", lambda m: [steps(m, 30), m.integers(1, **lengths)], **decoding)
    cases(
        "CTCLoss",
        lambda m: [
            steps(m, 30),
            fed(np.argwhere(np.ones((m.scale, 4)))),
            m.integers(4, high=29),
            m.integers(1, **lengths),
        ],
    )


def images():
    def pixels(m):
        return m.floats(*IMAGES, low=0)

    def photo(m):
        return fed((np.indices((16 * m.scale, 256, 3)).sum(0) // 4 + m.random.integers(0, 8, (256, 3))).astype("B"))

    def crops(m):
        return [m.boxes(2), m.ids(2, 1)]

    cases("AdjustContrastv2 AdjustHue AdjustSaturation RGBToHSV HSVToRGB", lambda m: [pixels(m), 0.3])
    resizes = "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate"
    cases(resizes, lambda m: [pixels(m), [45, 45], [0.7, 0.7], [0.0, 0.0]])
    cases("ResizeBilinear ResizeNearestNeighbor", lambda m: [m.floats(1, 8, 8, 32), [16, 16]], "features")
    gradients = "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad"
    cases(gradients, lambda m: [m.floats(1, 16, 16, 32), m.floats(1, 8, 8, 32), [2.0, 2.0], [0.0, 0.0]])
    cases("ResizeNearestNeighborGrad", lambda m: [m.floats(1, 16, 16, 32), [8, 8]])
    cases("CropAndResize", lambda m: [m.floats(*MAPS), *crops(m), [7, 7]])
    cases("CropAndResizeGradImage", lambda m: [m.floats(2, 7, 7, 48), *crops(m), m.shape(MAPS)], T=tf.float32)
    cases("CropAndResizeGradBoxes", lambda m: [m.floats(2, 7, 7, 48), m.floats(*MAPS), *crops(m)])
    cases(
        "ExtractGlimpse ExtractGlimpseV2",
        lambda m: [pixels(m), [32, 32], m.floats(1, 2, low=0, high=0.3)],
        noise="zero",
        uniform_noise=False,
    )
    turn = [[0.9, -0.3, 9, 0.3, 0.9, -5, 0, 0]]
    transforms = "ImageProjectiveTransformV2 ImageProjectiveTransformV3"
    cases(transforms, lambda m: [pixels(m), turn, [64, 64], 0.0], interpolation="BILINEAR")
    cases("DrawBoundingBoxes DrawBoundingBoxesV2", lambda m: [pixels(m), m.boxes(1, 5), [[1.0, 0, 0, 1]]])
    suppressions = " ".join(f"NonMaxSuppression{x}" for x in ("", "V2", "V3", "V4", "V5"))
    cases(suppressions, lambda m: [m.boxes(100), m.floats(100), 100, 0.5, 0.0, 0.0])
    cases("CombinedNonMaxSuppression", lambda m: [m.boxes(1, 100, 1), m.floats(1, 100, 10), 20, 20, 0.5, 0.5])
    for kind in "Jpeg", "Png":
        cases(f"Decode{kind}", lambda m, kind=kind: forward(f"Encode{kind}", [photo(m)]))
        # Encoders may choose other bytes for the same picture.
        cases(f"Encode{kind}", lambda m: [photo(m)], view=decoded)


def decoded(contents):
    with tf.Graph().as_default(), tf.Session() as session:
        return session.run(tf.io.decode_image(contents.item()))


def signals():
    for rank, shape in ("", (4, 1024)), ("2D", (1, 64, 64)), ("3D", (1, 16, 16, 16)):
        cases(f"FFT{rank} IFFT{rank}", lambda m, x=shape: [m.complexes(*x)])
        cases(f"RFFT{rank}", lambda m, x=shape: [m.floats(*x), x[1:]])
        cases(f"IRFFT{rank}", lambda m, x=shape, op=f"RFFT{rank}": [*forward(op, [m.floats(*x), x[1:]]), x[1:]])
    cases("FFT", lambda m: [m.complexes(1, 1009)], "1009")
    cases("RFFT", lambda m: [fed(m.weights(1 + m.scale // 8, 44100)), [44100]], "44100")
    cases("AudioSpectrogram", lambda m: [m.floats(2000, 1)], window_size=400, stride=160)
    cases("Mfcc", lambda m: [m.floats(1, 10, 257, low=0), 16000])
    cases("EncodeWav", lambda m: [m.floats(4000, 2), 16000])
    cases("DecodeWav", lambda m: forward("EncodeWav", [m.floats(4000, 2), 16000]))


def linear_algebra():
    def system(m):
        return [m.matrices(m.scale // 8 + 1, 64), fed(m.weights(m.scale // 8 + 1, 64, 16)), np.float64(0)]

    direct = "Cholesky Lu LogMatrixDeterminant MatrixDeterminant MatrixInverse MatrixSolve MatrixTriangularSolve"
    cases(f"{direct} MatrixSolveLs MatrixSquareRoot", system)
    cases("Cholesky MatrixDeterminant MatrixInverse", lambda m: [m.matrices(50 * m.scale, 4)], "4x4")
    # The vectors' signs are arbitrary, as is the order of general eigenvalues. Near values make vectors sensitive.
    cases("Qr SelfAdjointEigV2 Svd", system, view=np.abs, tolerance=1e-2)
    cases("Eig", system, Tout=tf.complex64, compute_v=False, outputs=1, view=np.sort)
    cases("MatrixLogarithm", lambda m: [tf.cast(m.matrices(m.scale // 8 + 1, 16), tf.complex64)])

    def bands(m, *rows):
        return fed(m.weights(2 * m.scale, len(rows), 200) + np.array(rows, "f")[:, None])

    cases("TridiagonalSolve", lambda m: [bands(m, 0, 1, 0), m.floats(2, 200, 4)])
    cases("TridiagonalMatMul", lambda m: [*(bands(m, 1) for _ in range(3)), m.floats(2, 200, 4)])
    cases("BandedTriangularSolve", lambda m: [bands(m, 1, 0, 0), m.floats(2, 200, 4)])


def draws():
    def arguments(m, op):
        is_simple = op.modules[0] == "random.uniform_normal"
        known = {"shape": m.shape([4000 if is_simple else 500]), "seed": [1, 2], "alg": 1, "num_samples": 10}
        known |= {"key": np.array([1], "Q"), "counter": np.array([2, 3], "Q"), "minval": 0, "maxval": 1000}
        known |= {"minvals": -1.0, "means": 0.0, "stdevs": 1.0, "stddevs": 1.0}
        made = {"logits": lambda: m.floats(2, 1000), "value": lambda: m.floats(2000)}
        return [made[x.name]() if x.name in made else known.get(x.name, 2.5) for x in op.inputs]

    for name, op in family("random").items():
        # TensorFlow no longer builds the first version of RandomPoisson, and NonDeterministicInts has no right answer.
        is_left_out = name in ("RandomPoisson", "NonDeterministicInts", "RandomIndexShuffle", "SobolSample")
        if op.modules[0] != "random.streams" and not is_left_out and not name.startswith(("Stateful", "Xla")):
            dtype = tf.uint32 if "FullInt" in name else tf.float32
            cases(name, lambda m, op=op: arguments(m, op), seed=1, seed2=2, dtype=dtype)
    for label, trials in ("few trials", 20.0), ("many trials", 1000.0):
        cases("StatelessRandomBinomial", lambda m, n=trials: [m.shape([500]), [1, 2], n, 0.3], label)
    cases(
        "StatelessRandomBinomial",
        lambda m: [m.shape([500]), [1, 2], tf.floor(m.floats(500, low=1, high=100)), m.floats(500, low=0)],
        "mixed",
    )
    cases("RandomIndexShuffle", lambda m: [m.integers(500, high=10**6), [1, 2, 3], 10**6])
    cases("SobolSample", lambda m: [8, m.size(500), 0])


def quantisation():
    def ranged(m, op):
        limit = np.full(48, 0.8, "f") if "PerChannel" in op.name else 0.8
        known = {"min": -limit, "max": limit, "bits": 8}
        return [known[key] if (key := x.name.split("_")[-1]) in known else m.floats(*MAPS) for x in op.inputs]

    for name, op in family("quantization.fake").items():
        if name != "QuantizeAndDequantize":
            cases(name, lambda m, op=op: ranged(m, op))
    limits, pool = [-1.0, 1.0] * 2, {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
    cases("QuantizeV2", lambda m: [m.floats(*ROWS), *limits], T=tf.quint8)
    unary = "Dequantize QuantizedRelu QuantizedRelu6 QuantizedAvgPool QuantizedMaxPool"
    cases(unary, lambda m: [m.quantised(*MAPS), *limits], **pool)
    narrowing = "Requantize RequantizationRange QuantizeDownAndShrinkRange"
    cases(narrowing, lambda m: [m.quantised(*ROWS, dtype=tf.qint32), -1e7, 1e7, -1.0, 1.5], out_type=tf.quint8)
    cases("QuantizedAdd QuantizedMul", lambda m: [m.quantised(*ROWS), m.quantised(*ROWS), *limits])
    cases("QuantizedConcat", lambda m: [1, [m.quantised(*ROWS), m.quantised(*ROWS)], [-1.0, -2.2], [1.3, 2.1]])
    for op, shape, weights in (
        ("BiasAdd", ROWS, [1000]),
        ("MatMul", (4, 256), (256, 256)),
        ("Conv2D", MAPS, (3, 3, 48, 16)),
    ):

        def make(m, shape=shape, weights=weights):
            constant = (128 + 1200 * m.weights(*weights)).astype("B")
            return [m.quantised(*shape), tf.bitcast(constant, tf.quint8), *limits]

        cases(f"Quantized{op}", make, out_type=tf.qint32, strides=[1] * 4, padding="SAME")


def sparse():
    def sets(m):
        return m.sparse(m.integers(500, high=20))

    def ragged(m):
        return [[m.splits(100, 1000)], m.floats(1000), m.ids(100, 100)]

    no_weights = np.zeros(0, "f")
    cases(
        "SparseSoftmax SerializeSparse SerializeManySparse",
        lambda m: [*m.sparse(), 0.0],
    )
    # TensorFlow hands back the input of these two if there is nothing to do.
    cases("SparseReorder", lambda m: [*fed_results([(x := m.sparse())[0][:, ::-1]]), x[1], x[2][::-1]])
    cases("SparseFillEmptyRows", lambda m: [*fed_results([(x := m.sparse())[0] * [2, 1]]), x[1], x[2] * 2, 0.0])
    cases("SparseReduceSum SparseReduceMax SparseReduceSumSparse SparseReduceMaxSparse", lambda m: [*m.sparse(), 1])
    with_dense = "SparseDenseCwiseAdd SparseDenseCwiseMul SparseDenseCwiseDiv SparseTensorDenseAdd"
    cases(with_dense, lambda m: [*m.sparse(), m.floats(50, 100, low=0.5)])
    cases("SparseAdd SparseSparseMaximum SparseSparseMinimum", lambda m: [*m.sparse(), *m.sparse(), 0.0])
    cases("SparseTensorDenseMatMul", lambda m: [*m.sparse(), m.weights(100, 32)])
    cases("SparseToDense", lambda m: [(x := m.sparse())[0], x[2], x[1], 0.0])
    cases("SparseReshape", lambda m: [*m.sparse()[::2], [-1, 20]])
    cases("SparseSlice", lambda m: [*m.sparse(), [0, 20], [10**6, 50]])
    cases("SparseSplit", lambda m: [1, *m.sparse()], num_split=2)
    cases("SparseConcat", lambda m: list(map(list, zip(m.sparse(), m.sparse(), strict=True))), concat_dim=1)
    cases(
        "DeserializeManySparse DeserializeSparse",
        lambda m: forward("SerializeManySparse", m.sparse()),
        dtype=tf.float32,
    )
    cases("SparseBincount", lambda m: [*sets(m), 20, no_weights])
    cases("RaggedBincount", lambda m: [m.splits(100, 1000), m.integers(1000), 100, no_weights])
    cases("DenseCountSparseOutput", lambda m: [m.integers(50, 10), no_weights], binary_output=False)
    cases("SparseCountSparseOutput", lambda m: [*sets(m), no_weights], binary_output=False)
    cases("RaggedCountSparseOutput", lambda m: [m.splits(50, 500), m.integers(500), no_weights], binary_output=False)
    cases("SetSize EditDistance SparseToSparseSetOperation", lambda m: sets(m) + sets(m), set_operation="union")
    cases("DenseToDenseSetOperation", lambda m: [m.integers(50, 10), m.integers(50, 10)], set_operation="union")
    cases("DenseToSparseSetOperation", lambda m: [m.integers(50, 10), *sets(m)], set_operation="union")
    cases("RaggedGather RaggedTensorToSparse", ragged, OUTPUT_RAGGED_RANK=1)
    cases("RaggedRange", lambda m: [0, m.integers(100, high=40), 1])
    cases(
        "RaggedTensorToTensor",
        lambda m: [np.int64(-1), m.floats(1000), 0.0, [m.splits(100, 1000)]],
        row_partition_types=["ROW_SPLITS"],
    )
    cases(
        "RaggedFillEmptyRows",
        lambda m: [m.ids(500, 200, order=np.sort, dtype="l"), m.floats(500), tf.cast(m.size(200), tf.int64), 0.0],
    )


def text():
    hashes = "StringToHashBucket StringToHashBucketFast StringToHashBucketStrong Fingerprint"
    cases(hashes, lambda m: [m.strings(200), "farmhash64"], num_buckets=1000, key=[1, 2])
    cases(
        "StringLength StringLower StringUpper StringStrip EncodeBase64 StringSplit StringSplitV2",
        lambda m: [m.texts(), " "],
    )
    unicode = {"input_encoding": "UTF-8", "output_encoding": "UTF-8"}
    cases("UnicodeDecode UnicodeDecodeWithOffsets UnicodeTranscode", lambda m: [m.texts()], **unicode)
    cases("UnicodeEncode", lambda m: [m.integers(2000, low=32, high=300), m.splits(20, 2000)], **unicode)
    cases("DecodeBase64", lambda m: forward("EncodeBase64", [m.texts()]))
    regexes = "RegexFullMatch RegexReplace StaticRegexFullMatch StaticRegexReplace"
    cases(regexes, lambda m: [m.texts(), r"\d+\s", "#"], pattern=r"\d+\s", rewrite="#")
    cases("Substr", lambda m: [m.strings(200), 1, 4])
    cases("StringJoin", lambda m: [[m.strings(200), m.strings(200)]])
    cases("ReduceJoin", lambda m: [tf.reshape(m.strings(200), [-1, 10]), 1])
    cases("UnsortedSegmentJoin", lambda m: [m.strings(200), m.ids(200, 20), m.size(20)])
    grams = {"separator": " ", "ngram_widths": [2], "left_pad": "", "right_pad": "", "pad_width": 0}
    cases("StringNGrams", lambda m: [m.strings(200), m.splits(10, 200)], preserve_short_sequences=False, **grams)
    cases("AsString", lambda m: [m.floats(200)])
    cases("StringToNumber", lambda m: [m.strings(200, b"%d.%d")])
    cases("DecodeCSV", lambda m: [m.strings(50, b"%d,%d.%d,word%d"), [[0], [0.0], [""]]])
    cases("DecodeRaw DecodePaddedRaw", lambda m: [m.strings(16, b"%8d" * 32), 256], out_type=tf.float32)
    cases("SerializeTensor", lambda m: [m.floats(*ROWS)])
    cases("ParseTensor", lambda m: forward("SerializeTensor", [m.floats(*ROWS)]), out_type=tf.float32)

    def crossed(m):
        return [*([x] for x in m.sparse(m.strings(500))), [m.integers(50, 1, dtype="l")]]

    hashed = {
        "hashed_output": True,
        "num_buckets": 1000,
        "hash_key": 7,
        "out_type": tf.int64,
        "internal_type": tf.int64,
    }
    cases("SparseCross", crossed, **hashed)
    cases("SparseCrossV2", lambda m: [*crossed(m), "_"])
    cases("SparseCrossHashed", lambda m: [*crossed(m), 1000, False, [1, 2]])

    def examples(m):
        features = {"x": {"float_list": {"value": m.weights(16)}}, "id": {"int64_list": {"value": [3, 500, 70000]}}}
        records = np.array(
            [tf.train.Example(features={"feature": features}).SerializeToString()] * 16 * m.scale, object
        )
        return [
            fed(records),
            tf.constant([], tf.string),
            ["id"],
            ["x"],
            tf.constant([], tf.string),
            [np.zeros(16, "f")],
        ]

    kinds = {"sparse_types": [tf.int64], "ragged_value_types": [], "ragged_split_types": [], "dense_shapes": [[16]]}
    cases("ParseExampleV2", examples, num_sparse=1, **kinds)


for add in (
    elementwise,
    reductions,
    arrays,
    variables,
    networks,
    images,
    signals,
    linear_algebra,
    draws,
    quantisation,
    sparse,
    text,
):
    add()

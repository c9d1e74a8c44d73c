"""A host op that sizes something from an attribute, a value or a header is refused before it passes the limit."""

import io
import struct
import tracemalloc
import zlib
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.differential import Row, _evaluated, _hosted, _node_and_inputs, assert_matches, floats, integers

from tensorkiln import errors, ops
from tensorkiln.dtypes import F32, I64, U8, U16
from tensorkiln.formats import messages, tensors
from tensorkiln.hlo import table_layout
from tensorkiln.ops.containers import host_lists, host_tensor_arrays
from tensorkiln.ops.signal.wav import encode_wav
from tensorkiln.support import memory

LIMIT = 2 << 20
SLACK = LIMIT // 4  # for what is in proportion to the inputs


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def picture(n, mode, kind, **options):
    return np.array(saved(Image.new(mode, (256, n // 256 + 1)), kind, **options), object)


def movie(n):
    first, *rest = (Image.new("L", (64, 64), shade % 256) for shade in range(n // 4096 + 1))
    return np.array(saved(first, "GIF", save_all=True, append_images=rest), object)


def repeated_tensor(n):
    proto = messages.TensorProto(dtype=1, tensor_shape=tensors.shape_fields((n,)), float_val=[1, 2])
    return np.array(proto.SerializeToString(), object)


def ngrams(widths, padding):
    pads = {"separator": " ", "left_pad": "<", "right_pad": ">", "preserve_short_sequences": True}
    return Row("StringNGrams", ["a", "b"], [0, 2], ngram_widths=widths, pad_width=padding, **pads)


def root(n):
    return int(n**0.5)


def zeros(*shape):
    return np.zeros(shape, I64)


def text(n):
    return "a" * root(n)


WAV = encode_wav(floats(3, 2), np.array(8000))
ONE_ENTRY = zeros(1, 2), [1.0]
# Each takes about `n` elements, from inputs that are much smaller.
ROWS = {
    "width": lambda n: Row("AsString", [1, 2], width=n),
    "precision": lambda n: Row("AsString", [1j], precision=n),
    "ngram width": lambda n: ngrams([root(n)], -1),
    "ngram padding": lambda n: ngrams([], n),
    "join": lambda n: Row("StringJoin", [text(n), ["b"] * root(n)]),
    "separator": lambda n: Row("ReduceJoin", ["b"] * root(n), 0, separator=text(n)),
    "empty rows": lambda n: Row("ReduceJoin", np.empty((n, 0), object), 1),
    "segment join": lambda n: Row("UnsortedSegmentJoin", ["a"], [0], n),
    "substrings": lambda n: Row("Substr", text(n), [1] * root(n), [-1] * root(n)),
    "rewrite": lambda n: Row("RegexReplace", text(n), "a", text(n)),
    "rewritten class": lambda n: Row("RegexReplace", text(n), "[ab]", text(n)),
    "compressed": lambda n: Row("DecodeCompressed", np.array(zlib.compress(bytes(n)), object), compression_type="ZLIB"),
    "samples": lambda n: Row("DecodeWav", WAV, desired_samples=n),
    "channels": lambda n: Row("DecodeWav", WAV, desired_channels=n),
    "palette": lambda n: Row("DecodePng", picture(n, "P", "PNG")),
    "gray palette": lambda n: Row("DecodePng", picture(n, "P", "PNG", transparency=0), channels=1),
    "colour": lambda n: Row("DecodePng", picture(n, "RGB", "PNG")),
    "gray and alpha": lambda n: Row("DecodePng", picture(n, "LA", "PNG")),
    "wide bits": lambda n: Row("DecodeImage", picture(n, "1", "PNG"), channels=4, dtype=F32),
    "jpeg": lambda n: Row("DecodeImage", picture(n, "L", "JPEG"), channels=3, dtype=U16),
    "inks": lambda n: Row("DecodeJpeg", picture(n, "CMYK", "JPEG")),
    "gif": lambda n: Row("DecodeImage", picture(n, "P", "GIF"), dtype=F32),
    "movie": lambda n: Row("DecodeGif", movie(n)),
    "bmp": lambda n: Row("DecodeImage", picture(n, "L", "BMP"), channels=4, dtype=F32),
    "tensor": lambda n: Row("ParseTensor", repeated_tensor(n), out_type=F32),
    "serialize": lambda n: Row("SerializeManySparse", *ONE_ENTRY, [n, 1]),
    "variants": lambda n: Row("RaggedTensorToVariant", [], floats(n, 0), batched_input=True),
    "sampled": lambda n: Row(
        "UniformCandidateSampler", zeros(1, 1), num_true=1, num_sampled=n, unique=False, range_max=n
    ),
    "learned": lambda n: Row(
        "LearnedUnigramCandidateSampler", zeros(1, 1), num_true=1, num_sampled=1, unique=True, range_max=n
    ),
    "stored rows": lambda n: Row("AddManySparseToTensorsMap", *ONE_ENTRY, [n, 1]),
    "candidates": lambda n: Row("AllCandidateSampler", zeros(1, 1), num_true=1, num_sampled=n),
}


def hosted(make_row):
    def prepare(n):
        node, inputs = _node_and_inputs(make_row(n))
        # The evaluator runs the lowerings of set-up ops.
        return lambda: (_hosted if ops.definition(node.op).host else _evaluated)(node, inputs)

    return prepare


def unwritten_array(n):
    array = host_tensor_arrays._Array(F32, root(n), (root(n),))
    return lambda: host_tensor_arrays.concat(array, None, dtype=F32, element_shape_except0=())


def unwritten_list(n):
    list_ = host_lists.reserve(np.array([root(n)]), np.array(root(n)), element_dtype=F32)
    return lambda: host_lists.concat(list_, element_dtype=F32, element_shape=None)


CALLS = {
    **{name: hosted(make_row) for name, make_row in ROWS.items()},
    "array": unwritten_array,
    "list": unwritten_list,
    "buckets": lambda n: lambda: table_layout.empty_buckets(n, *[table_layout.Column(I64, 1)] * 2),
    "slots": lambda n: lambda: host_lists.reserve(np.array(-1), np.array(n), element_dtype=F32),
}


def run_limited(call):
    """Whether it was refused, and the peak of what NumPy and Python allocated."""
    outcome = SimpleNamespace(is_refused=True)
    tracemalloc.start()
    try:
        with suppress(errors.ResourceExhaustedError), memory.Budget(LIMIT).applied():
            call()
            outcome.is_refused = False
        outcome.peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return outcome


@pytest.mark.parametrize("name", CALLS)
def test_no_size_passes_the_limit(name):
    CALLS[name](100)()  # Imports the op's libraries.
    sizes = [int(1000 * 1.5**power) for power in range(22)]
    for n in sizes:
        outcome = run_limited(CALLS[name](n))
        assert outcome.peak < LIMIT + SLACK, n
        if outcome.is_refused:
            break
    assert outcome.is_refused and n > sizes[0]
    outcome = run_limited(CALLS[name](sizes[-1]))
    assert outcome.is_refused and outcome.peak < LIMIT + SLACK


def test_a_gif_frame_that_is_larger_than_its_canvas():
    data = bytearray(saved(Image.new("P", (1, 1)), "GIF"))
    struct.pack_into("<HH", data, data.index(b",\0\0\0\0") + 5, 9000, 9000)
    assert run_limited(hosted(lambda _: Row("DecodeGif", np.array(bytes(data), object)))(0)).is_refused


@pytest.mark.parametrize(
    ("mode", "kind"), [("P", "PNG"), ("RGBA", "PNG"), ("1", "PNG"), ("P", "GIF"), ("CMYK", "JPEG")]
)
def test_an_image_of_several_bands(mode, kind):
    image = Image.fromarray(integers(301, 200, 3, dtype=U8, low=0, high=256)).convert(mode)
    assert_matches(Row("DecodeImage", np.array(saved(image, kind), object)))


def test_compressed_data_of_several_pieces():
    data = integers(300_000, dtype=U8).tobytes() + bytes(300_000)
    assert_matches(Row("DecodeCompressed", np.array([zlib.compress(data)] * 2, object), compression_type="ZLIB"))

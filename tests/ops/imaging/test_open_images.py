import pytest
from support.differential import floats, integers, tensorflow
from support.one_program import assert_one_program

from tensorkiln.dtypes import U8

tf = tensorflow()

SHAPES = [(2, 9, 13, 3), (1, 1, 1, 3), (1, 12, 10, 3), (3, 49, 98, 3), (1, 6, 5, 3)]
IMAGES = [floats(*shape) for shape in SHAPES]
SIZES = {
    "fixed": lambda sides: [12, 10],
    "whole factors": lambda sides: sides * [2, 4],
    "thrice": lambda sides: sides * 3,
    "open": lambda sides: sides[::-1] // 2 + 1,
}


@pytest.mark.parametrize("size", SIZES)
def test_nearest_and_bilinear_resizes_have_tensorflow_s_bits(size):
    def build(x):
        sides = SIZES[size](tf.shape(x)[1:3])
        return [
            resize(images=x, size=sides, **alignment)
            for resize in (tf.raw_ops.ResizeNearestNeighbor, tf.raw_ops.ResizeBilinear)
            for alignment in ({}, {"align_corners": True}, {"half_pixel_centers": True})
        ]

    assert_one_program(build, *IMAGES, tolerance=0)


@pytest.mark.parametrize(("method", "antialias"), [("bicubic", False), ("area", False), ("lanczos3", True)])
def test_filters_of_any_width(method, antialias):
    assert_one_program(lambda x: tf.image.resize(x, [12, 10], method, antialias=antialias), *IMAGES)


@pytest.mark.parametrize(("method", "antialias"), [("nearest", False), ("bicubic", False), ("bilinear", True)])
def test_gradients(method, antialias):
    def build(x):
        return tf.gradients(tf.image.resize(x, [12, 10], method, antialias=antialias) ** 2, x)

    assert_one_program(build, *IMAGES, tolerance=1e-4)


@pytest.mark.parametrize(
    "resize",
    [lambda x: tf.image.resize_with_pad(x, 16, 20), lambda x: tf.image.resize(x, [16, 20], preserve_aspect_ratio=True)],
    ids=["padded", "unpadded"],
)
def test_the_aspect_ratio_is_kept(resize):
    shapes = [*SHAPES, (1, 16, 20, 3), (1, 40, 7, 3)]
    assert_one_program(resize, *(integers(*shape, dtype=U8) for shape in shapes))

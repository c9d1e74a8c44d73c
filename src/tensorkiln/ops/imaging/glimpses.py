"""A window of the same size from each image."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import F32, I32, Array
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Dim, Value
from tensorkiln.ops.operands import int_vector, is_zero, valid_shape
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_SIGNATURE = Signature(
    inputs=["input: float32", "size: int32", "offsets: float32"],
    outputs=["glimpse: float32"],
    attrs={"centered": True, "normalized": True, "uniform_noise": True, "noise": "uniform"},
    constants=["size"],
    sizes=["size"],
)


def _register(name: str, always_around_offset: bool) -> None:
    def corner(offset: Value, pixels: Dim, size: Dim, centered: bool, normalized: bool) -> Value:
        around = always_around_offset or (centered and normalized)
        if normalized:
            offset = offset * pixels
        if centered:
            offset = (offset / 2 if around else offset) + hlo.constant(pixels, F32) / 2
        return hlo.convert(offset - hlo.constant(size, F32) / 2 if around else offset, I32)

    @op(name, _SIGNATURE)
    def extract_glimpse(
        images: Value, size: Array, offsets: Value, *, centered: bool, normalized: bool, uniform_noise: bool, noise: str
    ) -> Value:
        require_choice("noise", noise, ("uniform", "gaussian", "zero", ""))
        require(not uniform_noise or noise in ("uniform", ""), f"uniform_noise cannot go with noise={noise!r}")
        require_rank("the input", images, 4)
        require_shape("offsets", offsets, (images.shape[0], 2))
        (count, *sides, channels), window = images.shape, valid_shape("size", int_vector("size", size, 2))
        # A row of pixels is taken as one run of numbers, which can be copied whole.
        grid = (count, window[0], window[1] * channels)
        indices, inside, fits = [hlo.iota(I32, grid)], hlo.constant(True), hlo.constant(True)
        for axis, side, length, unit in zip((1, 2), sides, window, (1, channels)):
            start = corner(hlo.index_axis(offsets, 1, axis - 1), side, length, centered, normalized)
            fits &= (start >= 0) & (start <= side - length) | is_zero(window[0] * window[1])
            first = hlo.minimum(hlo.maximum(start, -length), side) * unit
            indices.append(places := hlo.broadcast(first, grid, [0]) + hlo.iota(I32, grid, axis))
            inside &= (places >= 0) & (places < side * unit)
        if noise != "zero":
            problem = 'a glimpse reaches past the image, which is supported only with noise="zero"'
            hlo.check(hlo.reduce_all(fits), problem, error=UnimplementedError)
        rows = hlo.gather(hlo.reshape(images, (count, sides[0], sides[1] * channels)), indices)
        return hlo.reshape(hlo.select(inside, rows, 0), (count, *window, channels))


_register("ExtractGlimpse", always_around_offset=True)
_register("ExtractGlimpseV2", always_around_offset=False)

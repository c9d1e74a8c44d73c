"""A window of the same size from each image."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import F32, I32, Array
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Dim, Value
from tensorkiln.ops.operands import int_vector, valid_shape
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
        grid = (images.shape[0], *valid_shape("size", int_vector("size", size, 2)))
        indices, inside = [hlo.iota(I32, grid)], hlo.constant(True)
        for axis in (1, 2):
            start = corner(hlo.index_axis(offsets, 1, axis - 1), images.shape[axis], grid[axis], centered, normalized)
            line = (grid[0], grid[axis])
            places = hlo.broadcast(start, line, [0]) + hlo.iota(I32, line, 1)
            indices.append(hlo.broadcast(places, grid, [0, axis]))
            inside &= hlo.broadcast((places >= 0) & (places < images.shape[axis]), grid, [0, axis])
        if noise != "zero":
            problem = 'a glimpse reaches past the image, which is supported only with noise="zero"'
            hlo.check(hlo.reduce_all(inside), problem, error=UnimplementedError)
        return hlo.select(hlo.expand_dims(inside, 3), hlo.gather(images, indices), 0)


_register("ExtractGlimpse", always_around_offset=True)
_register("ExtractGlimpseV2", always_around_offset=False)

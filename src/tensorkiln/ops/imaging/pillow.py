"""Reads images with Pillow, within bounded memory."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.libraries import library

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

Box = tuple[int, int, int, int]  # left, top, right, bottom

_BAND_PIXELS = 2**14


def opened(data: bytes, kind: str) -> ImageFile:
    pillow = library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data), formats=[kind])
    except pillow.DecompressionBombError as error:
        raise InvalidArgumentError(str(error)) from None


def bands(height: int, width: int) -> Iterator[tuple[slice, Box]]:
    """Yields a few rows at a time, so that converting an image takes little memory beside it."""
    step = max(_BAND_PIXELS // width, 1)
    for top in range(0, height, step):
        yield slice(top, top + step), (0, top, width, min(top + step, height))


def band_bytes(height: int, width: int) -> int:
    """Bounds the bytes of one band's temporaries."""
    return min(height * width, max(_BAND_PIXELS, width)) * 64

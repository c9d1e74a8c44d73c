"""Checks tensorkiln's answers against TensorFlow's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.graph.nodes import Function, Node
from tensorkiln.graph.structuring import nodes_within


class Verdict(NamedTuple):
    agrees: bool
    text: str


def compare(ours: Array, theirs: Array, tolerance: float | None) -> Verdict:
    """Compares two results. A float may be off by `tolerance` * (its size + the tensor's typical size)."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        ours_spec, theirs_spec = (TensorSpec(x.dtype, x.shape) for x in (ours, theirs))
        return Verdict(False, f"is {ours_spec}, but {theirs_spec} in TensorFlow")
    if ours.dtype in dtypes.INEXACT:
        errors = _relative_errors(ours, theirs)
        # By default, half of the digits.
        wrong = errors > (float(dtypes.finfo(ours.dtype).eps) ** 0.5 if tolerance is None else tolerance)
    else:
        errors = wrong = np.asarray(ours != theirs)
    if wrong.any():
        at = np.unravel_index(errors.argmax(), errors.shape)
        worst = f"at {list(map(int, at))} it is {ours[at]!s}, but {theirs[at]!s} in TensorFlow"
        return Verdict(False, f"differs in {wrong.sum():,} of {wrong.size:,} values: {worst}")
    return Verdict(True, f"agrees, to within {errors.max():.0e}" if errors.any() else "is equal")


def _relative_errors(ours: Array, theirs: Array) -> Array:
    wide = dtypes.C128 if ours.dtype in dtypes.COMPLEX else dtypes.F64
    ours, theirs = ours.astype(wide), theirs.astype(wide)
    with np.errstate(all="ignore"):
        sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
        # The median, so that a few huge values, as in a mask, do not excuse the errors of the others.
        errors = np.abs(ours - theirs) / (np.abs(theirs) + (np.median(sizes) if sizes.size else 1))
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(is_same, 0, np.nan_to_num(errors, nan=np.inf))


def unseeded_node(request: Function) -> Node | None:
    """Finds a node that draws different random numbers in every process."""
    return next(filter(_is_unseeded, nodes_within(request)), None)


def _is_unseeded(node: Node) -> bool:
    return node.op == "NonDeterministicInts" or (node.attrs.get("seed"), node.attrs.get("seed2")) == (0, 0)

"""Prepares the inputs of a benchmark: those that were given, and made-up values for the rest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, nearest
from tensorkiln.frontends.source import Source
from tensorkiln.frontends.specs import TensorSpec, declared_spec, shape_text
from tensorkiln.graph.nodes import PLACEHOLDERS, Function
from tensorkiln.graph.structuring import nodes_within
from tensorkiln.hlo.types import PartialShape, fits
from tensorkiln.model.calls import Call, pruned
from tensorkiln.model.inputs import convert
from tensorkiln.model.signatures import OPTIONAL_INPUTS

_IMAGE_SIDE = 224
_LENGTH = 128


class Feeds:
    """A benchmark's inputs. `values` has each by its key, and `tensors` has the graph's name for each."""

    def __init__(
        self, source: Source, call: Call, given: Mapping[str, object], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._source = source
        if call.signature is None:
            self.tensors, defaults = {name: name for name in given}, {}
        else:
            definition = source.signatures[call.signature]
            self.tensors, defaults = {key: x.name for key, x in definition.inputs.items()}, {**definition.defaults}
        self.values = {key: self._converted(key, value) for key, value in {**defaults, **given}.items()}
        inner = self._inner_tensors(shapes) if call.signature is None else {}
        request = pruned(source, [*self.by_tensor(), *inner], call.fetches.values())
        self.tensors |= {name: name for name in inner}
        missing = self._missing(request, call) | inner
        shapes = {self._key(name, missing): shape for name, shape in shapes.items()}
        random = np.random.default_rng(0)
        parses = any(node.op.startswith("Parse") and "Example" in node.op for node in nodes_within(request))
        for key, spec in missing.items():
            shape = _shape(key, spec.shape, shapes.get(key))
            self.values[key] = _made_up(key, spec.dtype, shape, random, b"" if parses else b"1")
        self.made_up = list(missing)

    def by_tensor(self) -> dict[str, Array]:
        return {str(self._source.tensor(self.tensors[key])): value for key, value in self.values.items()}

    def spec(self, key: str) -> TensorSpec:
        return TensorSpec(self.values[key].dtype, self.values[key].shape)

    def _converted(self, key: str, value: object) -> Array:
        """Converts a given value ahead of time, so that converting is no part of a call's time."""
        if key not in self.tensors:
            raise InvalidArgumentError(f"the signature has no input {key!r}", hint=nearest(key, self.tensors))
        dtype = self._source.output_dtype(self._source.tensor(self.tensors[key]))
        return convert(value, TensorSpec(dtype, None), f"the input {key!r}")

    def _inner_tensors(self, names: Iterable[str]) -> dict[str, TensorSpec]:
        """Finds the tensors in --shape that are not placeholders. Any tensor can be fed."""
        source = self._source
        inner = (name for name in names if name not in self.values and source.node(name).op not in PLACEHOLDERS)
        return {name: TensorSpec(source.output_dtype(source.tensor(name)), None) for name in inner}

    def _missing(self, request: Function, call: Call) -> dict[str, TensorSpec]:
        placeholders = {name: node for name, node in request.nodes.items() if node.op in PLACEHOLDERS}
        if call.signature is None:
            self.tensors |= {name: f"{name}:0" for name in placeholders}
            return {name: declared_spec(node) for name, node in placeholders.items()}
        missing = {}
        for key, tensor in self._source.signatures[call.signature].inputs.items():
            node = self._source.node(tensor.name)
            if key not in self.values and node.name in request.nodes and node.op not in OPTIONAL_INPUTS:
                spec = declared_spec(node) if node.name in placeholders else tensor.spec
                missing[key] = replace(spec, shape=tensor.spec.shape) if spec.shape is None else spec
        return missing

    def _key(self, name: str, missing: Mapping[str, TensorSpec]) -> str:
        for key in (name, name.removesuffix(":0")):
            if key in missing:
                return key
        raise NotFoundError(f"--shape names {name!r}, which is no input to be made up", hint=nearest(name, missing))


def _shape(key: str, declared: PartialShape, given: tuple[int, ...] | None) -> tuple[int, ...]:
    """Chooses an input's shape: by default a batch of one image or sequence, or a scalar if the rank is unknown."""
    if given is not None:
        if not fits(given, declared):
            raise InvalidArgumentError(
                f"--shape gives {key!r} the shape {shape_text(given)}, but it must have {shape_text(declared)}"
            )
        return given
    sizes = declared or ()
    usual = _IMAGE_SIDE if len(sizes) == 4 else _LENGTH
    return tuple((usual if axis else 1) if size is None else size for axis, size in enumerate(sizes))


def _made_up(key: str, dtype: DType | None, shape: tuple[int, ...], random: np.random.Generator, text: bytes) -> Array:
    if dtype is None or dtype not in dtypes.ALL:
        raise InvalidArgumentError(f"cannot make up a value for the input {key!r}", hint="give it with --input")
    try:
        if dtype in dtypes.INEXACT:
            return np.asarray(random.random(shape, np.float32), dtype)
        if dtype == dtypes.U8:
            return random.integers(256, size=shape, dtype=dtype)
        if dtype == dtypes.STRING:
            return np.full(shape, text, object)
        # 1 is good as an id, a label, a mask, a length and a divisor. A lone bool mostly asks for training.
        return np.full(shape, dtype != dtypes.BOOL or bool(shape), dtype)
    except (MemoryError, ValueError):
        raise ResourceExhaustedError(f"the input {key!r} of shape {shape_text(shape)} does not fit in memory") from None

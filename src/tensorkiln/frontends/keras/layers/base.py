"""Defines what all layers have in common: their options, dtypes, weights, parts and masks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tensorkiln import dtypes
from tensorkiln.dtypes import F32, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit.shapes import Shape
from tensorkiln.frontends.keras.emit.tensors import Tensor, building, cast, op
from tensorkiln.frontends.keras.layers.context import Context
from tensorkiln.frontends.keras.layers.values import checked_call, conformed, dtype_named, hints_of, leaves, mapped
from tensorkiln.frontends.specs import shape_text
from tensorkiln.support.records import dataclass

LayerClass = TypeVar("LayerClass", bound="type[Layer]")

LAYERS: dict[str, type[Layer]] = {}
OP_PREFIX = "keras.ops."  # of the keys of ops, some of which are named as layers are

# These options matter only for training or for building, in any layer.
_IRRELEVANT = re.compile(
    r"\w*(initializer|regularizer|constraint)|name|trainable|dtype|dynamic|seed|rng_type|lora_rank|lora_alpha"
    r"|batch_input_shape|batch_size|input_shape|input_dim|input_length|input_dtype|rank"
)
_BUILT_IN_MODULE = re.compile(r"(tf_)?keras($|\.)|tensorflow($|\.)")
_FIRST_PARAMETERS = ("inputs", "sequences", "query", "data")


def register(*names: str) -> Callable[[LayerClass], LayerClass]:
    def add(layer: LayerClass) -> LayerClass:
        LAYERS.update(dict.fromkeys(names or [layer.__name__], layer))
        return layer

    return add


def for_each_rank(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


class Conversion(NamedTuple):
    """Makes a weight's value of what the file stores in another form."""

    shape: Shape  # as it is stored
    apply: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Weight:
    owner: Layer
    name: str
    handle: Tensor
    value: Tensor
    is_trainable: bool  # if its layer is


class Spec(NamedTuple):
    """A layer as a file describes it."""

    kind: str
    config: dict[str, object]
    entry: dict[str, object]  # all of the description

    @classmethod
    def parse(cls, entry: object) -> Spec:
        match entry:
            case dict({"class_name": str(kind), "config": dict(config)}):
                return cls(kind, config, entry)
            case dict({"class_name": "Sequential", "config": list(layers)}):  # before Keras 2.2.3
                return cls("Sequential", {"layers": layers}, entry)
        raise InvalidArgumentError("a layer has no class or no configuration")

    @property
    def name(self) -> str:
        return str(self.entry.get("name") or self.config.get("name") or self.kind)

    @property
    def is_built_in(self) -> bool:
        """Tells Keras's classes from others of the same name, as far as the file allows."""
        return bool(_BUILT_IN_MODULE.match(str(self.entry.get("module", "keras"))))


class Layer:
    """A layer of a model. A subclass's annotated attributes are its options, and `call` is what it computes."""

    keeps_mask = False  # whether the outputs get the input's mask
    casts_inputs = True  # floats, to the dtype that the layer computes in
    may_store_more = False  # than its weights, such as the state of a random generator
    takes_list = False  # as its first argument
    irrelevant = re.compile("")  # its other options that cannot change the answer

    if TYPE_CHECKING:

        @property
        def call(self) -> Callable[..., object]: ...

    def __init__(self, spec: Spec, context: Context, path: str, location: str) -> None:
        self.spec, self.context = spec, context
        self.path = path  # by the names of the layers around it, which its variables and nodes start with
        self.location = location  # in an archive
        self.weights: dict[str, Weight] = {}  # in the order in which Keras makes them
        self.parts: list[Layer] = []
        self.dtype = self.variable_dtype = F32
        self.has_policy = False

    def __str__(self) -> str:
        return f"{self.path or self.spec.name!r} ({self.spec.kind})"

    @property
    def rank(self) -> int:
        """Returns the number of spatial axes, which the class's name tells."""
        return int(re.findall(r"(\d)D", self.spec.kind)[0])

    def input_rank(self) -> int | None:
        """Returns the rank that the input must have, if the layer tells."""
        return self.rank + 2 if re.search(r"\dD", self.spec.kind) else None

    def prepare(self) -> None:
        """Makes the layer's parts, once its options are set."""

    def conversion(self, name: str, stored: Mapping[str, Shape]) -> Conversion | None:
        """Says how to convert a weight, given the shapes that the file has for this layer's."""
        return None

    def refuse(self, reason: str) -> None:
        """Notes that the layer cannot run. All such layers are reported together."""
        self.context.refusals.append(f"{self} {reason}")

    def configure(self) -> None:
        options = hints_of(type(self))
        for name, value in self.spec.config.items():
            if name in options:
                setattr(self, name, conformed(value, options[name], f"the option {name!r}"))
            elif name == "quantization_config":
                if value is not None:
                    self.refuse("is quantized")
            elif not (_IRRELEVANT.fullmatch(name) or self.irrelevant.fullmatch(name)):
                return self.refuse(f"has the unknown option {name!r}")
        if missing := [name for name in options if not hasattr(self, name)]:
            return self.refuse(f"lacks the option {missing[0]!r}")
        self._read_policy(self.spec.config.get("dtype"))
        self.prepare()

    def _read_policy(self, policy: object) -> None:
        match policy:
            case {"config": {"mode": _}} | {"config": {"policy_map": _}}:
                self.refuse("is quantized")
            case {"config": {"name": name}}:
                self._read_policy(name)
            case str() if "_from_" in policy:
                self.refuse("is quantized")
            case None | "_infer":
                pass
            case _ if (dtype := dtype_named(str(policy).removeprefix("mixed_"))) in dtypes.FLOATS:
                self.dtype, self.has_policy = dtype, True
                self.variable_dtype = F32 if str(policy).startswith("mixed_") else dtype

    def part(self, entry: object, attribute: str, name: str | None = None) -> Layer:
        """Makes a layer inside this one. An archive knows it by the `attribute` that holds it."""
        spec = Spec.parse(entry)
        path = "/".join(filter(None, [self.path, spec.name if name is None else name]))
        location = "/".join(filter(None, [self.location, attribute]))
        self.parts.append(layer := make_layer(spec, self.context, path, location))
        return layer

    def holder(self, attribute: str, name: str) -> Layer:
        """Returns a part that only holds weights. The first call makes it."""
        if not any(part.spec.name == name for part in self.parts):
            part = Layer(Spec(self.spec.kind, {"name": name}, {}), self.context, f"{self.path}/{name}", "")
            part.location, part.dtype, part.variable_dtype = (
                f"{self.location}/{attribute}",
                self.dtype,
                self.variable_dtype,
            )
            self.parts.append(part)
        return next(part for part in self.parts if part.spec.name == name)

    def walk(self) -> Iterator[Layer]:
        """Yields this layer and all that are inside it, each once."""
        seen, pending = set(), [self]
        while pending:
            if (layer := pending.pop()) not in seen:
                seen.add(layer)
                yield layer
                pending += reversed(layer.parts)

    def variable(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        """Declares a variable, and returns its handle with the variable's shape."""
        unique = self.context.graph.unique_name(f"{self.path}/{name}")
        declared = tuple(-1 if size is None else size for size in shape)
        return op("VarHandleOp", node_name=unique, shared_name=unique, dtype=dtype, shape=declared, gives=[shape])

    def weight(
        self, name: str, shape: Sequence[int | None], dtype: DType | None = None, *, is_trainable: bool = True
    ) -> Tensor:
        """Reads a weight as `dtype`, by default the one that the layer computes in. The first call declares it."""
        with building(self.context.graph, f"{self.path}/{name}/"):
            if name not in self.weights:
                handle = self.variable(name, tuple(shape), self.variable_dtype)
                value = op("ReadVariableOp", handle, dtype=self.variable_dtype, gives=[handle.shape])
                self.weights[name] = Weight(self, name, handle, value, is_trainable)
            value = self.weights[name].value
            if value.rank != len(shape) or any(None not in (a, b) and a != b for a, b in zip(value.shape, shape)):
                raise InvalidArgumentError(
                    f"its calls need a {name} of both {shape_text(value.shape)} and {shape_text(tuple(shape))}"
                )
            return cast(value, self.dtype if dtype is None else dtype)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        context, was_training = self.context, self.context.is_training
        with context.inside(self):
            # From 3.0 to 3.15, the model's own `training` overrides what a call has fixed.
            if (training := kwargs.pop("training", None)) is not None and (context.is_keras2 or context.since(3, 16)):
                context.is_training = bool(training)
            positional = list(args) or [kwargs.pop(name) for name in _FIRST_PARAMETERS if name in kwargs][:1]
            if positional:
                positional[0] = self._first_argument(positional[0], kwargs.pop("mask", None))
            given = next(leaves(positional, Tensor), None)
            if given and not self.has_policy and not self.weights and given.dtype in dtypes.FLOATS:
                self.dtype = self.variable_dtype = given.dtype
            if self.casts_inputs:
                positional = [mapped(x, Tensor, self._autocast) for x in positional]
                kwargs = {name: mapped(x, Tensor, self._autocast) for name, x in kwargs.items()}
            result = checked_call(self.call, positional, kwargs)
            if self.keeps_mask and given and (mask := given.mask):
                result = mapped(result, Tensor, lambda x: x.with_mask(mask))
            context.is_training = was_training
            return result

    def _first_argument(self, value: object, masks: object) -> object:
        if self.takes_list and isinstance(value, Tensor):
            value = [value]
        elif not self.takes_list and isinstance(value, list) and len(value) == 1:
            value = value[0]
        given = iter(masks if isinstance(masks, list) else leaves(masks, Tensor))
        return mapped(value, Tensor, lambda x: x.with_mask(m) if isinstance(m := next(given, None), Tensor) else x)

    def _autocast(self, x: Tensor) -> Tensor:
        return cast(x, self.dtype) if x.dtype in dtypes.FLOATS else x

    def apply(self, x: Tensor) -> Tensor:
        """Calls a layer that has one input and one output."""
        if not isinstance(result := self(x), Tensor):
            raise InvalidArgumentError(f"the layer {self} must give one tensor")
        return result


def _made_before(spec: Spec, context: Context) -> Layer | None:
    """Finds a layer that several models share. Keras marks each of its descriptions but, often, the first."""
    return context.made.get((spec.kind, spec.name)) if spec.entry.get("shared_object_id") else None


def make_layer(spec: Spec, context: Context, path: str, location: str) -> Layer:
    if shared := _made_before(spec, context):
        return shared
    # An .h5 file names no module, but only a layer says whether it is trainable.
    module = str(spec.entry.get("module"))
    may_be_op = ".ops" in module or not (context.is_keras2 or ".layers" in module or "trainable" in spec.config)
    known = LAYERS.get(OP_PREFIX + spec.kind) if may_be_op else None
    if not known and ".ops" not in module:
        known = LAYERS.get(spec.kind)
    layer = (known if known and spec.is_built_in else Layer)(spec, context, path, location)
    with context.inside(layer):
        if type(layer) is not Layer:
            layer.configure()
        else:
            layer.refuse("holds Python code" if spec.kind == "Lambda" else "is a custom or unsupported layer")
    context.made[spec.kind, spec.name] = layer
    return layer


def list_attributes(attribute: str, specs: Sequence[Spec], context: Context) -> list[str]:
    """Names the places in an archive of the layers in a list: by their classes, with a counter."""
    counts, names = Counter[str](), []
    for spec in specs:
        name = re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", spec.kind)).lower()
        names.append(f"{attribute}/{name}_{counts[name]}" if counts[name] else f"{attribute}/{name}")
        counts[name] += not (context.is_keras2 and _made_before(spec, context))  # Keras 2 skips what it has saved.
    return names

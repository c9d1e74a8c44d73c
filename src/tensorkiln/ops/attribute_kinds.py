"""The kind of value that each attribute of an op holds, so that no lowering or kernel ever meets another.

Nothing declares these. They follow from the op's arguments, its defaults and its functions' annotations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo.ir import Function
from tensorkiln.stablehlo.artifact import Artifact

AttrValue: TypeAlias = Any  # its type follows from the attribute's kind, which `check` enforces
Attrs: TypeAlias = Mapping[str, AttrValue]
OpFunction: TypeAlias = Callable[..., object]  # a lowering or a host kernel


class AttrKind(NamedTuple):
    item: str  # TensorFlow's word for it
    is_list: bool = False

    def __str__(self) -> str:
        return f"list({self.item})" if self.is_list else self.item


_BY_CLASS = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "string",
    np.ndarray: "tensor",
    Callee: "func",
    Artifact: "string",
}
_BY_ANNOTATION = {
    **{cls.__name__: item for cls, item in _BY_CLASS.items()},
    **dict.fromkeys(["Shape", "Shape | None", "PartialShape"], "shape"),
    "Array": "tensor",
    "DType": "type",
}
# Attributes that are read straight from the node. Where an op does not say otherwise, the name tells the kind.
_BY_NAME = {
    **dict.fromkeys(["strides", "ksize", "dilations", "explicit_paddings"], AttrKind("int", True)),
    **dict.fromkeys(["window_strides", "explicit_padding", "lhs_dilation", "rhs_dilation"], AttrKind("int", True)),
    **dict.fromkeys(["padding", "frame_name"], AttrKind("string")),
    **dict.fromkeys(["dtype", "key_dtype", "value_dtype"], AttrKind("type")),
    **dict.fromkeys(["shape", "value_shape"], AttrKind("shape")),
    **{f"{prefix}dense_shapes": AttrKind("shape", True) for prefix in ("", "context_", "feature_list_")},
    **dict.fromkeys(["binary_output", "transpose_a", "transpose_b"], AttrKind("bool")),
    "fused_ops": AttrKind("string", True),
}


def _item_kind(value: object) -> str:
    return _BY_CLASS.get(type(value)) or ("type" if isinstance(value, np.dtype) else "shape")


def _of_annotation(text: str) -> AttrKind:
    item = text.removeprefix("list[").removeprefix("Sequence[").removesuffix("]")
    return AttrKind(_BY_ANNOTATION[item], item != text)


def infer(defaults: Attrs, *functions: OpFunction | None) -> dict[str, AttrKind]:
    kinds = dict(_BY_NAME)
    for name, value in defaults.items():
        is_list = isinstance(value, list)
        if (item := next(iter(value), None) if is_list else value) is not None:
            kinds[name] = AttrKind(_item_kind(item), is_list)
    for function in filter(None, functions):
        names = (name for name in keyword_names(function) if name != "context")
        kinds |= {name: _of_annotation(function.__annotations__[name]) for name in names}
    return kinds


def keyword_names(function: OpFunction) -> tuple[str, ...]:
    if isinstance(function, Function):
        return ()
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]


def check(name: str, value: object, kind: AttrKind) -> None:
    is_list = isinstance(value, list)
    for item in value if isinstance(value, list) else (value,):
        if (found := AttrKind(_item_kind(item), is_list)) != kind:
            shown = "unset" if item is None else f"of the kind {found}"
            raise InvalidArgumentError(f"the attribute {name!r} is {shown}, but must be of the kind {kind}")
    if is_list and not kind.is_list:
        raise InvalidArgumentError(f"the attribute {name!r} is empty, but must be of the kind {kind}")

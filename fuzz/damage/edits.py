"""Damage that leaves every file a valid message, with valid checksums, and so reaches the compiler and the kernels."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from fuzz.damage.trials import Model
from tensorkiln import dtypes, errors, ops
from tensorkiln.formats import messages, table, tensors
from tensorkiln.formats.messages import Message

_INTEGERS = [0, 0, 1, 1, -1, -1, 2, 3, 4, 5, -2, -7, 65, 1000, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 1.0, 3.0, 1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan]
_TEXTS = ["", "x", "a:b", "^", "%s{0}\\(", "\x1b[2J\n", "../up", "é\0", "NCHW", "NDHWC", "SAME", "EXPLICIT"]
_DTYPE_NUMBERS = [*range(25), 1, 3, 7, 9, 20, 21, 29, 77, 101]


def edited(model: Model, chance: Random) -> tuple[Model, str]:
    """The copy, and what was done to it."""
    files = dict(model.files)
    if (indexes := [name for name in files if name.endswith(".index")]) and chance.random() < 0.1:
        entries = table.read_table(files[indexes[0]])
        key = chance.choice(sorted(entries))
        entry = (messages.BundleEntryProto if key else messages.BundleHeaderProto).FromString(entries[key])
        damage = f"the index at {key!r}: {_any_field(entry, chance)}"
        files[indexes[0]] = table.write_table(entries | {key: entry.SerializeToString()})
    else:
        message = _parsed(model)
        damage = " and ".join(_edit(message, chance) for _ in range(chance.choice([1, 1, 1, 2])))
        files[model.entry] = message.SerializeToString()
    return replace(model, files=files), damage


def some_constants(model: Model, chance: Random) -> dict[str, Any]:
    """Feeds in place of constants, which the compiler would fold before any kernel saw them."""
    feeds = {}
    for node in _parsed(model).node:
        for attr in node.attr:
            if node.op == "Const" and attr.value.tensor.tensor_content and chance.random() < 0.5:
                with suppress(errors.OpError):
                    feeds[f"{node.name}:0"] = tensors.to_array(attr.value.tensor)
    return feeds


def _parsed(model: Model) -> Message:
    is_saved_model, is_meta = model.entry.endswith("saved_model.pb"), model.entry.endswith(".meta")
    kind = messages.SavedModel if is_saved_model else messages.MetaGraphDef if is_meta else messages.GraphDef
    return kind.FromString(model.files[model.entry])


def _parts(message: Message) -> Iterator[Message]:
    """The message and all that lie in it, in an order that is the same in every process."""
    pending = [message]
    for part in pending:
        yield part
        for field, value in part.ListFields():
            if _is_map(field):
                pending += [value[key] for key in sorted(value) if not isinstance(value[key], str)]
            elif field.message_type and field.name != "stripped_op_list":
                pending += list(value) if field.is_repeated else [value]


def _is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _edit(message: Message, chance: Random) -> str:
    meta_graph = next(iter(getattr(message, "meta_graphs", ())), message)
    graph = getattr(meta_graph, "graph_def", meta_graph)
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    placed = [(node, body) for body in bodies for node in body]
    draw = chance.random()
    if draw < 0.1 or not placed:
        return _any_field(message, chance)
    if draw < 0.2 and graph.library.function:
        return _function(graph, chance)
    if draw < 0.25 and getattr(meta_graph, "signature_def", None):
        return _any_field(meta_graph.signature_def[chance.choice(sorted(meta_graph.signature_def))], chance)
    if draw > 0.85:
        return _resize(chance.choice(bodies), chance)
    # Constants and other nodes are each taken half of the time, however many there are of them.
    wants_constant = chance.random() < 0.45
    node, body = chance.choice([pair for pair in placed if (pair[0].op == "Const") == wants_constant] or placed)
    place = f"{node.name} ({node.op})"
    if node.op == "Const" and chance.random() < 0.85:
        return f"{place}: {_constant(node, chance)}"
    edit = chance.choice([_attribute_value] * 6 + [_retype] * 3 + [_attribute_kind, _wiring, _wiring, _op])
    return f"{place}: {edit(node, body, chance)}"


def _scalar(field: FieldDescriptor, chance: Random) -> Any:
    match field.cpp_type:
        case field.CPPTYPE_ENUM:
            return chance.choice(_DTYPE_NUMBERS)
        case field.CPPTYPE_BOOL:
            return chance.random() < 0.5
        case field.CPPTYPE_FLOAT | field.CPPTYPE_DOUBLE:
            return chance.choice(_FLOATS)
        case field.CPPTYPE_STRING:
            text = chance.choice(_TEXTS)
            return text if field.type == field.TYPE_STRING else chance.choice([text.encode(), b"\xff" * 4])
        case field.CPPTYPE_INT64:
            return chance.choice(_INTEGERS)
    low = -(2**31) if field.cpp_type == field.CPPTYPE_INT32 else 0
    return chance.choice([number for number in _INTEGERS if low <= number < 2**31])


def _any_field(message: Message, chance: Random) -> str:
    """Sets, clears, lengthens or shortens any field, at any depth. Those that are present are the likelier."""
    part = chance.choice(list(_parts(message)))
    present = [field for field, _ in part.ListFields()]
    return _field(part, chance.choice(present if present and chance.random() < 0.8 else part.DESCRIPTOR.fields), chance)


def _field(part: Message, field: FieldDescriptor, chance: Random) -> str:
    value = getattr(part, field.name)
    if _is_map(field):
        value.pop(chance.choice(sorted(value) or [""]), None)
    elif not field.is_repeated:
        if not field.message_type:
            setattr(part, field.name, _scalar(field, chance))
        elif part.HasField(field.name):
            part.ClearField(field.name)
        else:
            value.SetInParent()
    elif value and chance.random() < 0.3:
        del value[chance.randrange(len(value)) : chance.choice([None, -1])]
    elif value and chance.random() < 0.7 and not field.message_type:
        value[chance.randrange(len(value))] = _scalar(field, chance)
    elif field.message_type:
        value.append(chance.choice(value)) if value else value.add()
    else:
        value.append(_scalar(field, chance))
    return f"{part.DESCRIPTOR.name}.{field.name} = {' '.join(str(getattr(part, field.name)).split())!r:.80}"


def _attribute_value(node: Message, body: Any, chance: Random) -> str:
    """A value of the right kind, but perhaps an absurd one."""
    attrs = [x for x in node.attr if not x.key.startswith("_") and x.value.WhichOneof("value") not in (None, "type")]
    if not attrs:
        return _retype(node, body, chance)
    attr = chance.choice(sorted(attrs, key=lambda attr: attr.key))
    leaves = [(x, field) for x in _parts(attr.value) for field, _ in x.ListFields() if not field.message_type]
    if not leaves or chance.random() < 0.1:
        return f"{attr.key} {_any_field(attr.value, chance)}"
    return f"{attr.key} {_field(*chance.choice(leaves), chance)}"


def _attribute_kind(node: Message, body: Any, chance: Random) -> str:
    if not node.attr:
        return "nothing"
    attr = chance.choice(sorted(node.attr, key=lambda attr: attr.key))
    key = attr.key
    if chance.random() < 0.4:
        node.attr.remove(attr)
        return f"no {key}"
    part = attr.value.list if chance.random() < 0.3 else attr.value
    return f"{key} {_field(part, chance.choice(part.DESCRIPTOR.fields), chance)}"


def _retype(node: Message, body: Any, chance: Random) -> str:
    """Changes one of the node's dtypes throughout its graph, so that the edges still agree."""
    numbers = sorted(
        {x.value.type for x in node.attr if x.value.type} | {n for x in node.attr for n in x.value.list.type}
    )
    old, new = chance.choice(numbers or [1]), chance.choice(_DTYPE_NUMBERS)
    for value in (attr.value for other in body for attr in other.attr):
        if value.type == old:
            value.type = new
        elif old in value.list.type:
            value.list.type[:] = [new if number == old else number for number in value.list.type]
        elif value.tensor.dtype == old:
            with suppress(errors.OpError):
                array = _small(value.tensor)
                value.tensor.CopyFrom(tensors.from_array(_converted(array, tensors.to_element_dtype(new))))
    return f"dtype {old} as {new}"


def _small(tensor: Message) -> np.ndarray:
    """An earlier edit may have made the tensor too large to work on."""
    if np.prod(tensors.to_known_shape(tensor.tensor_shape), dtype=float) > 1e6:
        raise errors.ResourceExhaustedError("too large")
    return tensors.to_array(tensor)


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtypes.STRING in (array.dtype, dtype):
        return dtypes.zeros(array.shape, dtype)
    with np.errstate(all="ignore"):
        return array.real.astype(dtypes.F64).astype(dtype)


def _wiring(node: Message, body: Any, chance: Random) -> str:
    """Takes an input away or adds one, or takes it from elsewhere, which may close a cycle or cross a frame."""
    other = chance.choice(body)
    used = [name for user in body for name in user.input] or [other.name]
    stem = chance.choice(used).rpartition(":")[0] or other.name
    name = chance.choice(
        [*chance.choices(used, k=4), other.name, f"^{other.name}", f"{stem}:{chance.choice(_INTEGERS)}"]
    )
    position = chance.randrange(len(node.input) + 1)
    node.input[position : position + chance.choice([0, 1, 1, 1, 1])] = chance.choice([[], *[[name]] * 5])
    return f"inputs {list(node.input)!r:.120}"


def _op(node: Message, body: Any, chance: Random) -> str:
    """Most of the ops whose names sort next to this one take the same inputs."""
    names = sorted({*ops.all_ops(), node.op})
    near = names[max(names.index(node.op) - 3, 0) :][:7]
    node.op = chance.choice([*near, chance.choice(body).op, chance.choice(names)])
    return f"op {node.op}"


def _with_extreme(array: np.ndarray, chance: Random) -> np.ndarray:
    array = array.copy()
    place = chance.choice([slice(None), slice(start := chance.randrange(array.size + 1) - 1, start + 1 or None)])
    if array.dtype == dtypes.STRING:
        whole = next(array.flat, b"")
        cut = chance.randrange(len(whole) + 1)
        spoiled = whole[:cut] + chance.randbytes(1) + whole[cut + 1 :]
        array.reshape(-1)[place] = chance.choice([whole[:cut], spoiled, spoiled, chance.choice(_TEXTS).encode()])
    else:
        value = np.array(chance.choice(_FLOATS if array.dtype in dtypes.INEXACT else _INTEGERS))
        with np.errstate(all="ignore"):
            array.reshape(-1)[place] = value.astype(array.dtype)
    return array


def _with_other_size(array: np.ndarray, chance: Random) -> np.ndarray:
    shape = list(array.shape) or [1]
    axis = chance.randrange(len(shape))
    shape[axis] = chance.choice([0, 0, 1, shape[axis] + 1, max(shape[axis] - 1, 0)])
    return _resized(array, shape)


def _resized(array: np.ndarray, shape: list[int]) -> np.ndarray:
    return np.resize(array, shape) if array.size else dtypes.zeros(tuple(shape), array.dtype)


def _with_other_rank(array: np.ndarray, chance: Random) -> np.ndarray:
    lower = [array[0, ...], array.reshape(-1)[0, ...]] if array.ndim and array.size else []
    return chance.choice([array[None], array[..., None], array.reshape(-1), *lower])


_TENSOR_EDITS: list[Callable[[np.ndarray, Random], np.ndarray]] = [
    *[_with_extreme] * 3,
    *[_with_other_size] * 2,
    _with_other_rank,
]


def _constant(node: Message, chance: Random) -> str:
    """A sound tensor that its users do not expect."""
    for attr in node.attr:
        with suppress(errors.OpError):
            array = chance.choice(_TENSOR_EDITS)(_small(attr.value.tensor), chance)
            attr.value.tensor.CopyFrom(tensors.from_array(array))
            return f"shape {list(array.shape)}, values {array.reshape(-1)[:6].tolist()!r:.120}"
    return "nothing"


def _resize(body: Any, chance: Random) -> str:
    """Changes one size in every constant that has it, so that their shapes still agree."""
    constants = [attr.value.tensor for node in body for attr in node.attr if attr.value.HasField("tensor")]
    old = chance.choice([dim.size for tensor in constants for dim in tensor.tensor_shape.dim] or [1])
    new = chance.choice([0, 0, 0, 1, 2, 3, 17])
    for tensor in constants:
        with suppress(errors.OpError):
            array = _small(tensor)
            tensor.CopyFrom(tensors.from_array(_resized(array, [new if size == old else size for size in array.shape])))
    return f"every size {old} as {new}"


def _function(graph: Message, chance: Random) -> str:
    """Alters a function's signature or results, or calls another in its place, which may make it recursive."""
    function, other = chance.choices(graph.library.function, k=2)
    callees = [part for part in _parts(graph) if part.DESCRIPTOR.name == "NameAttrList"]
    match chance.randrange(3):
        case 0 if callees:
            callee = chance.choice(callees)
            before, callee.name = callee.name, other.signature.name
            return f"{callee.name} called for {before}"
        case 1 if function.ret:
            names = [*sorted(function.ret.values()), *(name for node in function.node_def for name in node.input)]
            function.ret[key := chance.choice(sorted(function.ret))] = chance.choice(names)
            return f"{function.signature.name} returns {function.ret[key]} as {key}"
    return f"{function.signature.name}: {_any_field(function.signature, chance)}"

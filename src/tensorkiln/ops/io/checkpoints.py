"""Ops that save and restore checkpoints. They reach only the files that the model's `Assets` allow."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, NotFoundError
from tensorkiln.formats import bundle, checkpoints, slices
from tensorkiln.formats.slices import Sliced
from tensorkiln.graph.nodes import QUANTIZED
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import elements, scalar, string
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.support import deadlines, files, memory
from tensorkiln.support.files import quoted

host_op = HostKernels(__name__)

_Values = dict[str, Array | Sliced]

_V2 = Signature(inputs=["prefix: string", "tensor_names: string", "shape_and_slices: string"], stateful=True)
_SAVE_V1 = Signature(inputs=["filename: string", "tensor_names: string"], stateful=True)
_RESTORE_V1 = Signature(
    inputs=["file_pattern: string", "tensor_name: string"],
    outputs=["tensor: dt"],
    attrs={"preferred_shard": -1},
    stateful=True,
)


def _file_name(name: Array) -> bytes:
    require(name.size == 1, f"the file's name must be one string, but has shape {list(name.shape)}")
    return name.item()


def _entries(names: Array, specs: Array | None, count: int) -> list[tuple[str, bytes]]:
    """Pairs each tensor's name with the slice that it is, which is empty for a whole tensor."""
    require(names.size == count, f"there are {names.size} names for {count} tensors")
    listed = [b""] * count if specs is None else elements(specs)
    require(len(listed) == count, f"there are {len(listed)} slices for {count} tensors")
    return [(name.decode(errors="surrogateescape"), spec) for name, spec in zip(elements(names), listed)]


def _add(values: _Values, name: str, value: Array | Sliced) -> None:
    """Adds a tensor, or more slices of one."""
    require(name and not name.startswith("\0"), f"a checkpoint cannot hold a tensor named {name!r}")
    if (old := values.get(name)) is not None:
        if not (isinstance(old, Sliced) and isinstance(value, Sliced)):
            raise InvalidArgumentError(f"the tensor {name!r} is saved twice")
        agree = (old.shape, old.parts[0][1].dtype) == (value.shape, value.parts[0][1].dtype)
        require(agree, f"the slices of {name!r} differ in their dtype or in the whole tensor's shape")
        is_new = not any(a == b for a, _ in old.parts for b, _ in value.parts)
        require(is_new, f"a slice of {name!r} is saved twice")
        value = Sliced(old.shape, [*old.parts, *value.parts])
    values[name] = value


def _to_save(
    names: Array, specs: Array | None, tensors: Sequence[Array], context: HostContext
) -> tuple[_Values, dict[str, int]]:
    """Returns the tensors by name, and the dtype numbers of the quantized ones."""
    values: _Values = {}
    entries = _entries(names, specs, len(tensors))
    for (name, spec), tensor in zip(entries, tensors):
        require(tensor.dtype in dtypes.ALL, f"cannot save {name!r}, which is a {dtypes.name(tensor.dtype)}")
        if spec:
            shape, region = slices.parse_spec(spec)
            require_shape(f"the slice of {name!r}", tensor, slices.shape_of(region))
        _add(values, name, Sliced(shape, [(region, tensor)]) if spec else tensor)
    numbers = zip(entries, context.node.attrs.get(QUANTIZED, ()))
    return values, {name: number for (name, _), number in numbers if number}


@host_op("SaveV2", _V2, inputs=["tensors: list(dtypes)"])
def save_v2(prefix: Array, names: Array, specs: Array, tensors: list[Array], *, context: HostContext) -> None:
    with bundle.writing(context.assets.prefix_to_write(_file_name(prefix)), *_to_save(names, specs, tensors, context)):
        pass


@host_op("SaveSlices", _SAVE_V1, inputs=["shapes_and_slices: string", "data: list(T)"])
def save_slices(name: Array, names: Array, specs: Array | None, tensors: list[Array], *, context: HostContext) -> None:
    context.assets.write(_file_name(name), checkpoints.encode_v1(*_to_save(names, specs, tensors, context)))


@host_op("Save", _SAVE_V1, inputs=["data: list(T)"])
def save(name: Array, names: Array, tensors: list[Array], *, context: HostContext) -> None:
    save_slices(name, names, None, tensors, context=context)


@host_op("RestoreV2", _V2, outputs=["tensors: list(dtypes)"])
def restore_v2(
    prefix: Array, names: Array, specs: Array | None, *, dtypes: list[DType], context: HostContext
) -> list[Array]:
    path, entries = context.assets.prefix_to_read(_file_name(prefix)), _entries(names, specs, len(dtypes))
    stored = checkpoints.read_stored(path, dict(entries))
    for name, _ in entries:
        if name not in stored:
            raise NotFoundError(f"the checkpoint {quoted(path)} has no tensor {name!r}")
    return [_restored(name, stored[name], spec, dtype) for (name, spec), dtype in zip(entries, dtypes)]


def _restored(name: str, value: Array | Sliced, spec: bytes, dtype: DType) -> Array:
    if spec:
        (shape, region), sliced = slices.parse_spec(spec), slices.as_sliced(value)
        require(shape == sliced.shape, f"{name!r} has shape {list(sliced.shape)} in the checkpoint, not {list(shape)}")
        require(all(x.shape == slices.shape_of(at) for at, x in sliced.parts), f"a slice of {name!r} is misshapen")
        value = slices.cut(name, sliced, region)
    elif isinstance(value, Sliced):
        value = slices.assemble(name, *value)
    require(value.dtype == dtype, f"{name!r} is {dtypes.name(value.dtype)} in the checkpoint, not {dtypes.name(dtype)}")
    return value


@host_op("Restore", _RESTORE_V1)
@host_op("RestoreSlice", _RESTORE_V1, inputs=["shape_and_slice: string"])
def restore(pattern: Array, name: Array, spec: Array | None = None, *, dt: DType, context: HostContext) -> Array:
    return restore_v2(pattern, name, spec, dtypes=[dt], context=context)[0]


@host_op(
    "MergeV2Checkpoints",
    inputs=["checkpoint_prefixes: string", "destination_prefix: string"],
    attrs={"delete_old_dirs": True, "allow_missing_files": False},
    stateful=True,
)
def merge_checkpoints(
    prefixes: Array, destination: Array, *, delete_old_dirs: bool, allow_missing_files: bool, context: HostContext
) -> None:
    """Writes one shard where TensorFlow would rename several, so that the destination changes all at once."""
    assets = context.assets
    target, sources = assets.prefix_to_write(_file_name(destination)), list(map(assets.prefix_to_write, prefixes.flat))
    if allow_missing_files:
        sources = [prefix for prefix in sources if checkpoints.files_of(prefix)]
    require(sources, "there is no checkpoint to merge")
    with files.accessing(target, "write"):
        memory.require(sum(file.stat().st_size for prefix in sources for file in checkpoints.files_of(prefix)))
    values: _Values = {}
    quantized = {}
    for shard in map(bundle.Bundle, sources):
        for name in shard:
            deadlines.check()
            _add(values, name, shard.stored(name))
            if number := shard.quantized_number(name):
                quantized[name] = number
    with bundle.writing(target, values, quantized):
        pass
    for prefix in set(sources) - {target}:
        with files.accessing(prefix, "remove"):
            bundle.remove(prefix)
        if delete_old_dirs:
            assets.remove_if_empty(prefix.parent)


@host_op(
    "ShardedFilename", inputs=["basename: string", "shard: int32", "num_shards: int32"], outputs=["filename: string"]
)
def sharded_filename(base: Array, shard: Array, shards: Array) -> Array:
    return string(b"%s-%05d-of-%05d" % (scalar("basename", base), scalar("shard", shard), scalar("num_shards", shards)))


@host_op("ShardedFilespec", inputs=["basename: string", "num_shards: int32"], outputs=["filename: string"])
def sharded_filespec(base: Array, shards: Array) -> Array:
    return string(b"%s-?????-of-%05d" % (scalar("basename", base), scalar("num_shards", shards)))

"""Gives a model its state, from its checkpoint and its init op, and takes that state out again for a checkpoint."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, NotFoundError, UnimplementedError, nearest
from tensorkiln.formats import checkpoints, folders, latest
from tensorkiln.formats.bundle import index_path
from tensorkiln.graph.importer import QUANTIZED
from tensorkiln.graph.nodes import VARIABLES, Endpoint, Function
from tensorkiln.graph.pruning import prune
from tensorkiln.model import saver, variables
from tensorkiln.model.inputs import TensorSpec, declared_spec, fits, shape_text
from tensorkiln.model.requests import Requests
from tensorkiln.model.saver import Binding, Entry, Restorer
from tensorkiln.model.source import Source
from tensorkiln.support import files
from tensorkiln.support.buffers import aligned_copy
from tensorkiln.support.files import quoted


class _Checkpoint:
    """Hands out entries. Each tensor is read once, however many parts it has, and is not copied if it has one."""

    def __init__(self, prefix: Path) -> None:
        self.prefix, self.tensors = prefix, checkpoints.read(prefix)
        self._partitioned: dict[str, Array] = {}
        self._taken: set[str] = set()

    def take(self, entry: Entry) -> Array:
        key = entry.key
        if key not in self.tensors:
            message = f"the checkpoint {quoted(self.prefix)} has no tensor {key!r}"
            raise NotFoundError(message, hint=nearest(key, self.tensors))
        if entry.region is None:
            value = aligned_copy(self.tensors[key]) if key in self._taken else self.tensors[key]
            self._taken.add(key)
            return value
        if key not in self._partitioned:
            self._partitioned = {key: self.tensors[key]}
        whole = self._partitioned[key]
        self.require(entry, whole, TensorSpec(whole.dtype, entry.whole_shape))
        return aligned_copy(whole[entry.region])

    def require(self, entry: Entry, value: Array, spec: TensorSpec) -> None:
        if value.dtype != spec.dtype or not fits(value.shape, spec.shape):
            raise InvalidArgumentError(
                f"{entry.key!r} is {dtypes.name(value.dtype)} {shape_text(value.shape)} in the checkpoint "
                f"{quoted(self.prefix)}, but the graph needs {spec}"
            )


def read_restorer(source: Source) -> Restorer:
    if source.restore_op is None:
        return Restorer([], Function("restore", {}), [], {})
    return saver.restorer(source.graph, source.restore_op)


def restore(requests: Requests, restorer: Restorer, *, is_default: bool) -> str | None:
    """Restores the model's checkpoint, and returns its digest if it gave any value."""
    source, bindings, prefix = requests.source, restorer.bindings, requests.source.checkpoint
    has_saver = bool(bindings or restorer.other_writes)
    if prefix is None or (is_default and not has_saver and not source.nodes_of(VARIABLES)):
        return None
    with files.accessing(prefix):
        if is_default and not checkpoints.exists(prefix):
            is_exported = prefix == folders.variables_prefix(source.path.parent)
            if is_exported and not has_saver:
                return None
            raise NotFoundError(
                f"the model {quoted(source.path)} has variables, but {quoted(index_path(prefix))} is missing",
                hint="copy the whole of the model, with its 'variables' folder"
                if is_exported
                else "to restore another checkpoint, give it as `checkpoint`",
            )
    checkpoint = _Checkpoint(prefix)
    if not has_saver:
        named = variables.by_name(source, ())
        bindings = [parts[0] for name, parts in named.items() if name in checkpoint.tensors]
        if not bindings and not is_default:
            raise NotFoundError(f"the checkpoint {quoted(prefix)} holds no variable of {quoted(source.path)}")
    for binding in sorted(bindings, key=lambda binding: binding.entry.key):
        _assign(requests, binding, checkpoint)
    if restorer.other_writes:
        feeds = list(restorer.entries)
        _run(requests, restorer.graph, restorer.other_writes, feeds, lambda x: checkpoint.take(restorer.entries[x]))
    return checkpoint.tensors.digest if bindings or has_saver else None


def _assign(requests: Requests, binding: Binding, checkpoint: _Checkpoint) -> None:
    spec = declared_spec(binding.variable)
    if spec.dtype in dtypes.ALL:  # No supported op could read any other.
        value = checkpoint.take(binding.entry)
        checkpoint.require(binding.entry, value, spec if binding.checks_shape else TensorSpec(spec.dtype, None))
        requests.session.resources.variable(binding.variable).assign(value)


def initialize(requests: Requests) -> None:
    """Runs the init op, which fills tables and local variables, with the assets' paths fed."""
    source = requests.source
    if source.init_op is None:
        return
    # An init op is a tree of groups. Its leaves can fail one by one.
    leaves, pending, seen = [], [source.node(source.init_op)], {source.init_op}
    for node in pending:
        if node.op != "NoOp":
            leaves.append(node.name)
        else:
            pending += [source.node(name) for name in dict.fromkeys(node.controls) if name not in seen]
            seen.update(node.controls)
    paths = {source.tensor(name): np.array(os.fsencode(path), object) for name, path in source.assets.items()}
    if leaves:
        _run(requests, source.graph, leaves, list(paths), paths.__getitem__)


def _run(
    requests: Requests,
    graph: Function,
    targets: Sequence[str],
    feeds: Sequence[Endpoint],
    value_of: Callable[[Endpoint], Array],
) -> None:
    """Runs what it can of `targets`. The resources of one that is not supported fail the requests that use them."""
    session = requests.session
    whole = prune(graph, feeds, (), targets)
    fed = dict(zip(whole.arguments, feeds))

    def part(names: Sequence[str]) -> Function:
        function = prune(whole, (), (), names)
        arguments = tuple(name for name in function.nodes if name in fed)
        return Function(function.name, function.nodes, arguments, (), function.targets)

    try:
        run = session.prepare_chore(function := part(whole.targets))
    except UnimplementedError:
        supported = []
        for target in whole.targets:
            try:
                session.prepare_chore(function := part([target]))
                supported.append(target)
            except UnimplementedError as error:
                resources = (node.name for node in function.nodes.values() if "shared_name" in node.attrs)
                requests.unusable |= dict.fromkeys(resources, error.with_traceback(None))
        run = session.prepare_chore(function := part(supported))
    run([value_of(fed[name]) for name in function.arguments], None)


def save(requests: Requests, named: Mapping[str, Array], bindings: list[Binding], prefix: Path) -> None:
    """Writes the variables, and whatever else the graph's saver would, such as tables and TF2's object graph."""
    source, session = requests.source, requests.session
    for variable, entry, _ in bindings:
        if (dtype := declared_spec(variable).dtype) is not None and dtype not in dtypes.ALL:
            raise UnimplementedError(f"cannot save {entry.key!r}, whose dtype is {dtypes.name(dtype)}", node=variable)
    quantized = {
        name: numbers[0]
        for name, (first, *_) in variables.by_name(source, bindings).items()
        if (numbers := first.variable.attrs.get(QUANTIZED))
    }
    parts: dict[str, list[tuple[Entry, Array]]] = defaultdict(list)
    with session.resources.lock:
        if source.save_op:
            graph, saved = saver.saved_tensors(source.graph, source.save_op)
            bound = {binding.entry.key for binding in bindings}
            saved = [x for x in saved if x.entry.key not in bound]
            quantized |= {x.entry.key: x.quantized for x in saved if x.quantized}
            function = prune(graph, (), [x.tensor for x in saved])
            requests.require_usable(function)  # A table that could not be restored would be saved empty.
            for x, result in zip(saved, session.prepare_chore(function)([], None)):
                parts[x.entry.key].append((x.entry, result))
        values = {**named, **{key: variables.joined(pieces) for key, pieces in parts.items()}}
    latest.save(prefix, values, quantized)

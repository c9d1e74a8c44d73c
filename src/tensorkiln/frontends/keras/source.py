"""Reads a Keras file as a graph with one signature, whose variables are the layers' weights."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import google_crc32c
import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import (
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorkiln.formats import latest
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.model_files import Fingerprint
from tensorkiln.frontends.keras import calling
from tensorkiln.frontends.keras.assembly import assemble
from tensorkiln.frontends.keras.binding import Binding, bind
from tensorkiln.frontends.keras.files import config
from tensorkiln.frontends.keras.files.opening import KerasFile, opened
from tensorkiln.frontends.keras.layers.context import Context
from tensorkiln.frontends.keras.recognition import keras_file
from tensorkiln.frontends.source import ModelCall, Source
from tensorkiln.frontends.state import NamedVariable, SavedState, SavePlan, SetupStep, VariablePart
from tensorkiln.frontends.tensorflow.restoring import CheckpointReader
from tensorkiln.frontends.tensorflow.saver import Binding as SaverBinding
from tensorkiln.frontends.tensorflow.saver import Entry, Restorer
from tensorkiln.graph.nodes import VARIABLES, Attributes, Function, Node, parse_endpoint
from tensorkiln.graph.pruning import prune
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.files import quoted
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

SIGNATURE = "serving_default"


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Has the block's errors name the file."""
    try:
        yield
    except OpError as error:
        if quoted(path) not in error.message:
            error.message = f"{quoted(path)}{' is damaged' * isinstance(error, DataLossError)}: {error.message}"
        raise


@dataclass(frozen=True)
class KerasSource(Source):
    bindings: Sequence[Binding] | None  # None unless the weights are in a file of Keras
    states: Sequence[str]  # the variables of stateful layers
    table_initializers: Sequence[str]
    call_inputs: object  # as `Assembly` has them
    call_outputs: object

    @cached_property
    def _variables(self) -> dict[str, NamedVariable]:
        return {node.name: NamedVariable([VariablePart(node)]) for node in self.nodes_of(VARIABLES)}

    @property
    def variables(self) -> Mapping[str, NamedVariable]:
        return self._variables

    def model_call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> ModelCall:
        return calling.model_call(SIGNATURE, self.call_inputs, self.call_outputs, args, kwargs)

    def read_assets(self) -> Assets:
        return Assets()

    def read_state(self) -> SavedState | None:
        if self.checkpoint is not None and self.bindings is None:  # `save_checkpoint` wrote it.
            bindings = [SaverBinding(self.nodes[name], Entry(name)) for name in self.variables]
            return CheckpointReader(self.checkpoint).state_for(Restorer(bindings, Function("restore", {}), [], {}))
        if self.checkpoint is None and len(self.variables) > len(self.states):
            raise FailedPreconditionError(
                f"{quoted(self.path)} holds an architecture but no weights", hint="give their file as `checkpoint`"
            )
        values = list(self._stored_values())
        digest = hashlib.sha256(
            repr([google_crc32c.value(x.reshape(-1).view(np.uint8).tobytes()) for _, x in values]).encode()
        )
        for node in (self.nodes[name] for name in self.states):
            values.append((node, aligned_empty(node.attrs["shape"], node.attrs["dtype"])))
            values[-1][1][...] = 0
        return SavedState(values, None, digest.hexdigest())

    def _stored_values(self) -> Iterator[tuple[Node, Array]]:
        if not (self.checkpoint and self.bindings):
            return
        with _naming(self.checkpoint), opened(self.checkpoint) as file:
            file.verify_weights()
            for variable, dataset, shape, convert in self.bindings:
                if dataset not in file.hdf5.paths or file.hdf5.shape(dataset) != shape:
                    raise FailedPreconditionError("it has changed while the model was being loaded")
                node, stored = self.nodes[variable], file.hdf5.read(dataset)
                stored = convert(stored) if convert else stored
                value = aligned_empty(stored.shape, node.attrs["dtype"])
                with np.errstate(all="ignore"):
                    value[...] = stored
                yield node, value

    def initializer(self) -> SetupStep | None:
        no_feeds: dict[object, Array] = {}
        return (
            SetupStep(self.graph, self.table_initializers, [], no_feeds.__getitem__)
            if self.table_initializers
            else None
        )

    def initializer_nodes(self) -> list[str]:
        return list(self.table_initializers)

    def plan_save(self) -> SavePlan:
        return SavePlan(None, lambda prefix, variables, _: latest.save(prefix, variables))

    def saver_nodes(self) -> Collection[str]:
        return ()

    def separate_checkpoint(self) -> Path | None:
        return None if self.checkpoint == self.path else self.checkpoint


def _version(file: KerasFile, architecture: Mapping[str, object], text: bytes) -> str:
    # The JSON of Keras 3 has no version. It gets the behaviour that most versions have.
    guess = "3.15" if b"batch_shape" in text or b"DTypePolicy" in text else "2"
    version = str(file.fact("keras_version") or architecture.get("keras_version") or guess)
    if version.partition(".")[0] not in ("2", "3"):
        raise UnimplementedError(f"it is from Keras {version}, but only the files of Keras 2 and 3 are supported")
    return version


def _fingerprint(text: bytes, context: Context, nodes: Mapping[str, Node]) -> Fingerprint:
    digest = hashlib.sha256(text)
    digest.update(repr([context.version, [x.attrs["shape"] for x in nodes.values() if x.op in VARIABLES]]).encode())
    for name in context.table_initializers:
        digest.update(repr([nodes[x.node].attrs["value"].tolist() for x in nodes[name].inputs[1:]]).encode())
    return Fingerprint(digest.hexdigest(), {})


def read_source(path: Path, tags: Collection[str] | None, checkpoint: Path | None) -> Source:
    """Builds the graph, and checks the shapes of the stored weights without reading them."""
    if tags is not None and set(tags) != {"serve"}:
        raise NotFoundError(f"{quoted(path)} is a Keras file, which has no tags")
    with ExitStack() as cleanup:
        with _naming(path):
            file = cleanup.enter_context(opened(path))
            architecture = config.parse(text := file.architecture())
            version = _version(file, architecture, text)
        checkpoint = checkpoint or file.own_weights()
        stored = None
        if checkpoint == path:
            stored = file
        elif checkpoint and keras_file(checkpoint) == checkpoint:
            with _naming(checkpoint):
                stored = cleanup.enter_context(opened(checkpoint))
        elif checkpoint:
            checkpoint = latest.find(checkpoint)

        def vocabulary(location: str) -> list[str] | None:
            return file.vocabulary(location) or (stored.vocabulary(location) if stored else None)

        with _naming(stored.path if stored else path):
            context = Context(version, stored.fact("backend") if stored else None, vocabulary)
        with _naming(path):
            assembly = assemble(architecture, context)
        with _naming(stored.path if stored else path):
            bindings = bind(assembly.model, stored.hdf5) if stored else None

    nodes = context.graph.nodes
    for binding in bindings or ():  # The file tells the sizes that the architecture leaves open.
        node = nodes[binding.variable]
        if -1 in node.attrs["shape"]:
            nodes[node.name] = replace(node, attrs=Attributes({**node.attrs, "shape": binding.shape}))
    signature = assembly.signature
    ends = [parse_endpoint(x.name).node for side in (signature.inputs, signature.outputs) for x in side.values()]
    variables = [name for name, node in nodes.items() if node.op in VARIABLES]
    needed = prune(Function("graph", nodes), (), (), [*ends, *variables, *context.table_initializers]).nodes
    nodes = {name: node for name, node in nodes.items() if name in needed}
    return KerasSource(
        path=path,
        format=file.format,
        nodes=nodes,
        node_ops={name: node.op for name, node in nodes.items()},
        signatures={SIGNATURE: signature},
        checkpoint=checkpoint,
        fingerprint=_fingerprint(text, context, nodes),
        bindings=bindings,
        states=[handle.node.name for handle in context.states],
        table_initializers=context.table_initializers,
        call_inputs=assembly.inputs,
        call_outputs=assembly.outputs,
    )

"""Each target takes a scratch folder, and returns a function of bytes that may raise an OpError and nothing else.

A target imports its parser itself, since atheris instruments a module as it is imported.
"""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

Parse = Callable[[bytes], object]

WEIGHTS = [np.arange(40, dtype=np.float32), np.ones(3, np.int8)]
_DATA = bytes(range(4)) * 64


class _AnyChecksum:
    """No mutation would get past a real one."""

    def __eq__(self, other: object) -> bool:
        return True


def _checkpoint(folder: Path, name: str) -> Parse:
    from tensorkiln.formats import bundle, checkpoints, table

    table.checksum = bundle.checksum = lambda *parts: _AnyChecksum()
    (folder / "c.data-00000-of-00001").write_bytes(_DATA)

    def parse(data: bytes) -> object:
        (folder / name).write_bytes(data)
        return dict(checkpoints.read(folder / "c"))

    return parse


def _wire(folder: Path) -> Parse:
    """Whatever both parsers take, they must read alike."""
    from tensorkiln.formats import messages, tensors, wire

    wire.LARGE_BYTES = 48  # so that small inputs take the path of large ones

    def constants(graph: messages.Message, contents: tensors.Contents) -> list:
        values = (attr.value.tensor for node in graph.node for attr in node.attr if attr.value.HasField("tensor"))
        small = (x for x in values if np.prod(tensors.to_known_shape(x.tensor_shape), dtype=float) < 1e5)
        return [tensors.from_array(tensors.to_array(x, contents)).SerializeToString() for x in small]

    def parse(data: bytes) -> None:
        (folder / "graph.pb").write_bytes(data)
        with open(folder / "graph.pb", "rb") as file:
            found = constants(*wire.read_message(messages.GraphDef, file))
        assert found == constants(messages.parse(messages.GraphDef, data), {})

    return parse


def _hlo(folder: Path) -> Parse:
    """Whatever is taken must print as a text that reads back."""
    from tensorkiln.errors import OpError
    from tensorkiln.hlo import parser, printer

    def parse(data: bytes) -> None:
        text = printer.to_text(parser.parse(data.decode(errors="replace")))
        try:
            again = printer.to_text(parser.parse(text))
        except OpError as error:
            raise AssertionError(text) from error
        assert again == text, text

    return parse


def _stablehlo(folder: Path) -> Parse:
    """Whatever is read is also lowered, for arguments of the types that it declares."""
    from tensorkiln import dtypes, ops
    from tensorkiln.bridge.lowering import lower
    from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node
    from tensorkiln.ops.filters import cpu_filter
    from tensorkiln.ops.resources import Resources
    from tensorkiln.stablehlo import bytecode  # noqa: F401
    from tensorkiln.stablehlo.artifact import Artifact
    from tensorkiln.stablehlo.module import Tensor

    definition = ops.definition("XlaCallModule")

    def parse(data: bytes) -> object:
        module = Artifact(data)
        types = [x for x in module.module.main.arguments.values() if isinstance(x, Tensor)]
        inputs = [np.zeros([3 if n is None else min(n, 20) for n in x.shape or ()][:4], x.dtype) for x in types]
        attrs = {**definition.defaults, "version": 9, "platforms": ["CPU"], "module": module}
        attrs |= {"Tin": [x.dtype for x in types], "Tout": [dtypes.F32]}
        definition.verify(attrs)
        names = tuple(f"input{i}" for i in range(len(inputs)))
        call = Node("call", definition.name, tuple(map(Endpoint, names)), attrs=attrs)
        nodes = {x.name: x for x in [*(Node(name, ARGUMENT) for name in names), call]}
        return lower(Function("f", nodes, names, (Endpoint("call"),)), inputs, Resources(), cpu_filter)

    return parse


def _flags(folder: Path) -> Parse:
    import atheris

    from tensorkiln import flags

    for function in (flags._words, flags.parse, flags.from_environment):
        atheris.instrument_func(function)

    def parse(data: bytes) -> object:
        """A first byte that is odd stands for flags in a file."""
        (folder / "flags").write_bytes(data[1:])
        is_file = data and data[0] % 2
        os.environb[b"TENSORKILN_FLAGS"] = bytes(folder / "flags") if is_file else data[1:].replace(b"\0", b"")
        return flags.from_environment()

    return parse


def _exported_weights(folder: Path) -> Parse:
    """The reader is generated code, so atheris sees only its verdict. It must take one file, and keep to its buffer."""
    from support.kernel_testing import native

    from tensorkiln.codegen import loops as k
    from tensorkiln.export import libc
    from tensorkiln.export.weights_file import WeightsFile
    from tensorkiln.support import target

    weights = WeightsFile(WEIGHTS, "")
    with k.function("read_weights", [libc.BYTES] * 3) as function:
        path, buffer, is_taken = function.parameters
        file = libc.open_to_read(path)
        with k.escapable() as give_up:
            weights.emit_reader(file, buffer, lambda *message: give_up())
            is_taken[0] = 1
        k.call("fclose", file)
    (read,) = native([function], target.host())

    def parse(data: bytes) -> None:
        (folder / "weights").write_bytes(data)
        memory, verdict = np.full(weights.data_bytes + 4096, 0xAA, np.uint8), np.zeros(1, np.uint8)
        read(np.frombuffer(bytes(folder / "weights") + b"\0", np.uint8), memory, verdict)
        assert verdict[0] == (data == b"".join(weights.pieces()))
        assert (memory[weights.data_bytes :] == 0xAA).all()

    return parse


TARGETS: dict[str, Callable[[Path], Parse]] = {
    "checkpoint": lambda folder: _checkpoint(folder, "c.index"),
    "checkpoint-v1": lambda folder: _checkpoint(folder, "c"),
    "exported-weights": _exported_weights,
    "flags": _flags,
    "hlo": _hlo,
    "stablehlo": _stablehlo,
    "wire": _wire,
}

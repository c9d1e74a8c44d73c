"""A saved graph that stays serialized until a node is needed, which in a warm start none is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tensorkiln import ops
from tensorkiln.formats import messages
from tensorkiln.formats.tensors import Contents
from tensorkiln.frontends.tensorflow.outline import Outline, SerializedGraph
from tensorkiln.support import collector, files
from tensorkiln.support.locks import Lock

if TYPE_CHECKING:
    from tensorkiln.frontends.tensorflow.objects import ObjectGraph
    from tensorkiln.graph.importer import SavedNodes

Value = TypeVar("Value")


class ParsedGraph(NamedTuple):
    nodes: SavedNodes
    objects: ObjectGraph | None  # of a TF2 SavedModel


class SavedGraph:
    def __init__(self, path: Path, outline: Outline, contents: Contents) -> None:
        self._path, self._contents, self._lock = path, contents, Lock()
        self._saver, self._asset_tensors = (outline.restore_op, outline.save_op), list(outline.assets)
        self._graph: SerializedGraph | ParsedGraph = outline.graph

    def parsed(self) -> ParsedGraph:
        if isinstance(graph := self._graph, ParsedGraph):
            return graph
        with collector.paused(), self._lock, files.decoding(self._path):
            if isinstance(graph := self._graph, SerializedGraph):
                graph = self._graph = self._parse(graph)
            return graph

    def _parse(self, graph: SerializedGraph) -> ParsedGraph:
        from tensorkiln.frontends.tensorflow.objects import ObjectGraph
        from tensorkiln.graph.importer import import_nodes

        op_defs = map(messages.OpDef.FromString, graph.op_defs)
        nodes = import_nodes(messages.parse(messages.GraphDef, graph.graph_def), ops.lookup, self._contents, op_defs)
        if not graph.object_graph:
            return ParsedGraph(nodes, None)
        objects = ObjectGraph(graph.object_graph, nodes, *self._saver, self._asset_tensors)
        objects.tie_variables()
        return ParsedGraph(nodes, objects)


class Deferred(Mapping[str, Value]):
    """Stands for the mapping that `actual` gives."""

    def __init__(self, actual: Callable[[], Mapping[str, Value]]) -> None:
        self._actual = actual

    def __getitem__(self, name: str) -> Value:
        return self._actual()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._actual()

    def __iter__(self) -> Iterator[str]:
        return iter(self._actual())

    def __len__(self) -> int:
        return len(self._actual())

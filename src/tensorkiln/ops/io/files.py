"""Ops that read, write and list files. They reach only those that the model's `Assets` allow."""

from __future__ import annotations

from tensorkiln.dtypes import Array
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import elements, map_elements, scalar, vector
from tensorkiln.ops.preconditions import require_rank
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import a_scalar

host_op = HostKernels(__name__)


@host_op("ReadFile", inputs=["filename: string"], outputs=["contents: string"], stateful=True)
def read_file(filename: Array, *, context: HostContext) -> Array:
    require_rank("filename", filename, 0)
    return map_elements(context.assets.read, filename)


host_op.shapes("ReadFile", is_repeatable=True)(a_scalar)


@host_op("WriteFile", inputs=["filename: string", "contents: string"], stateful=True)
def write_file(filename: Array, contents: Array, *, context: HostContext) -> None:
    context.assets.write(scalar("filename", filename), scalar("contents", contents))


@host_op("MatchingFiles", inputs=["pattern: string"], outputs=["filenames: string"], stateful=True)
def matching_files(patterns: Array, *, context: HostContext) -> Array:
    require_rank("pattern", patterns, 0, 1)
    return vector(sorted(name for pattern in elements(patterns) for name in context.assets.matching(pattern)))

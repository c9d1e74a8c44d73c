"""Reading a model's own files."""

from __future__ import annotations

from tensorkiln.dtypes import Array
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import map_elements
from tensorkiln.ops.preconditions import require_rank
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import a_scalar

host_op = HostKernels(__name__)


@host_op("ReadFile", inputs=["filename: string"], outputs=["contents: string"], stateful=True)
def read_file(filename: Array, *, context: HostContext) -> Array:
    require_rank("filename", filename, 0)
    return map_elements(context.asset, filename)


host_op.shapes("ReadFile", is_repeatable=True)(a_scalar)

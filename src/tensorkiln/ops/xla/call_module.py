"""XlaCallModule, which runs a StableHLO module. It is all that jax2tf and Keras on JAX write."""

from __future__ import annotations

from typing import cast

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import DType
from tensorkiln.errors import NotFoundError, UnimplementedError
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Value
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.xla import module_linalg, module_math  # noqa: F401
from tensorkiln.stablehlo import rules, survey  # noqa: F401
from tensorkiln.stablehlo.artifact import Artifact
from tensorkiln.stablehlo.lowering import Lowerer, Site, tensors
from tensorkiln.stablehlo.module import Mark, Tensor
from tensorkiln.stablehlo.registry import Datum, custom_call

op = Lowerings(__name__)

_VERSIONS = range(4, 11)
_FIRST_WITH_PLATFORMS, _FIRST_WITH_ASSERTIONS = 6, 7
# On every device, since the module's code for a GPU calls libraries that belong to JAX.
_PLATFORM = "CPU"
_MAX_LISTED = 20


def _platform_index(platforms: list[str], disabled_checks: list[str]) -> int | None:
    """Returns the first argument of a module for several platforms."""
    if platforms and _PLATFORM not in platforms and "platform" not in disabled_checks:
        raise NotFoundError(
            f"The current platform {_PLATFORM} is not among the platforms required by the module: "
            f"[{', '.join(platforms)}]",
            hint="export it with native_serialization_platforms that include 'cpu'",
        )
    return None if len(platforms) < 2 else platforms.index(_PLATFORM) if _PLATFORM in platforms else 0


@op(
    "XlaCallModule",
    inputs=["args: list(Tin)"],
    outputs=["output: list(Tout)"],
    attrs={
        "dim_args_spec": [],
        "platforms": [],
        "function_list": [],
        "has_token_input_output": False,
        "disabled_checks": [],
        "use_shardy_partitioner": False,
    },
    stateful=True,
    Tin=dtypes.PLAIN,
    Tout=dtypes.PLAIN,
)
def call_module(
    inputs: list[Value],
    *,
    version: int,
    module: Artifact,
    platforms: list[str],
    disabled_checks: list[str],
    dim_args_spec: list[str],
    function_list: list[Callee],
    Tout: list[DType],
    context: TracingContext,
) -> list[Value]:
    main, index = module.module.main, _platform_index(platforms, disabled_checks)
    types = [x for x in main.arguments.values() if x is not Mark.TOKEN]
    needed = len(types) - (index is not None)
    require(len(inputs) == needed, f"has {len(inputs)} inputs, but its module takes {needed}")
    if index is not None:
        is_index = isinstance(types[0], Tensor) and types[0].dtype in dtypes.INDICES
        require(is_index, "its module's first argument must be the index of the platform")
        inputs = [hlo.constant(index, cast(Tensor, types[0]).dtype), *inputs]
    pending = iter(inputs)
    arguments: list[Datum] = [x if x is Mark.TOKEN else next(pending) for x in main.arguments.values()]
    checks_shapes = version >= _FIRST_WITH_ASSERTIONS and "shape_assertions" not in disabled_checks
    returned = Lowerer(module.module, context, checks_shapes).run(main, arguments)
    results = tensors(x for x in returned if x is not Mark.TOKEN)
    found = [x.dtype for x in results]
    require(found == Tout, f"its module returns {list(map(dtypes.name, found))}, which is not what Tout says")
    return results


@op.verifier("XlaCallModule")
def verify(attrs: Attrs) -> None:
    version = attrs["version"]
    require(version in _VERSIONS, f"its version is {version}, but must be from {_VERSIONS[0]} to {_VERSIONS[-1]}")
    if attrs["dim_args_spec"]:
        raise UnimplementedError("dim_args_spec is no longer supported")
    require(attrs["platforms"] or version < _FIRST_WITH_PLATFORMS, f"in version {version} it must name its platforms")
    index = _platform_index(attrs["platforms"], attrs["disabled_checks"])
    if missing := survey.unsupported(attrs["module"].module, index):
        listed = ", ".join(missing[:_MAX_LISTED]) + (", ..." if len(missing) > _MAX_LISTED else "")
        raise UnimplementedError(f"its StableHLO module needs what is not supported: {listed}")


@custom_call("tf.call_tf_function")
def call_tf_function(*operands: Datum, called_index: int, site: Site) -> list[Datum]:
    context = cast(TracingContext, site.host)
    functions = context.node.attrs["function_list"]
    require(0 <= called_index < len(functions), f"called_index is {called_index}, but function_list has no such entry")
    arguments = tensors(x for x in operands if x is not Mark.TOKEN)
    results = map(context.tensor, context.call(functions[called_index], arguments))
    return [*(x for x in site.result_types[:1] if x is Mark.TOKEN), *results]

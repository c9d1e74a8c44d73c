"""From HLO to launch plans: passes, weights, fusion, the schedule, then source."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.dumps import Dumps
from tensorkiln.backends.gpu.actions import expand
from tensorkiln.backends.gpu.dialects import Dialect
from tensorkiln.backends.gpu.kernels.phases import Capabilities
from tensorkiln.backends.gpu.launch_plan import LaunchPlan
from tensorkiln.backends.gpu.launches import plan_launches
from tensorkiln.backends.gpu.passes import gpu_pipeline
from tensorkiln.backends.gpu.printer import print_module
from tensorkiln.codegen import schedule as schedules
from tensorkiln.codegen.planning import plan
from tensorkiln.dtypes import F64
from tensorkiln.errors import UnimplementedError
from tensorkiln.flags import Flags
from tensorkiln.hlo import Computation, TensorType
from tensorkiln.hlo.ir import Parameter
from tensorkiln.hlo.passes.invariants import split_weights
from tensorkiln.hlo.passes.pipeline import SPLIT_WEIGHTS
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.routines import PortableRoutine, Routine
from tensorkiln.hlo.types import tensor_type

# Less work on weights than this is done again in each call, where it shares a kernel with other small work.
_LEAST_PREPARED_BYTES = 4 << 10


class Preparation(NamedTuple):
    """Makes the first weights of a request from the given ones."""

    plan: LaunchPlan
    results: list[TensorType]
    text: str  # of its HLO, by which programs share its results
    raw: list[int]  # the positions of the given weights that the request takes after those


def translate(
    entry: Computation, capabilities: Capabilities, dialect: Dialect, flags: Flags
) -> tuple[LaunchPlan, Preparation | None]:
    dumps, disabled = Dumps(flags.xla_dump_to), flags.xla_disable_hlo_passes
    dumps.hlo("input", entry)
    routines = (x for x in entry.walk() if isinstance(x, Routine) and not isinstance(x, PortableRoutine))
    if routine := next(routines, None):
        raise UnimplementedError("this runs only on the host", node=routine.origin)
    pipeline = gpu_pipeline(flags.rng_algorithm)
    entry = pipeline.run(entry, disabled, dumps.hlo, stop=SPLIT_WEIGHTS)
    if not capabilities.has_f64:
        _refuse_f64(entry)

    def plan_of(computation: Computation, name: str) -> LaunchPlan:
        computation = pipeline.run(computation, disabled, dumps.hlo, start=SPLIT_WEIGHTS)
        schedule = plan(computation)
        dumps.write(f"{name}schedule.txt", lambda: schedules.to_text(schedule))
        launches = plan_launches(*expand(computation, schedule, capabilities), capabilities)
        dumps.write(f"{name}kernels.{dialect.suffix}", lambda: print_module(dialect, launches.sources.values()))
        return launches

    weights, request = split_weights(entry)
    made = [x for x in weights.results if not isinstance(x, Parameter)]
    if sum(x.nbytes for x in made) < _LEAST_PREPARED_BYTES:
        return plan_of(entry, ""), None
    raw = [weights.parameters.index(x) for x in weights.results[len(made) :]]
    weights = Computation(weights.parameters, made)
    dumps.hlo("weights", weights)
    return plan_of(request, ""), Preparation(
        plan_of(weights, "weights."), [x.tensor for x in made], to_text(weights), raw
    )


def _refuse_f64(entry: Computation) -> None:
    found = [x for x in entry.walk() if (tensor := tensor_type(x.type)) and tensor.dtype == F64]
    if found:
        user = min(found, key=lambda x: (x.origin is None, isinstance(x, Parameter)))
        raise UnimplementedError("this needs float64, which the device lacks", node=user.origin)

"""From HLO to images: passes, weights, fusion, the schedule, then source."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.dumps import Dumps
from tensorkiln.backends.gpu.actions import expand
from tensorkiln.backends.gpu.dialects import Dialect
from tensorkiln.backends.gpu.image import Image
from tensorkiln.backends.gpu.kernels.phases import Target
from tensorkiln.backends.gpu.kernels.products import lower_products
from tensorkiln.backends.gpu.launches import build_image
from tensorkiln.backends.gpu.printer import print_module
from tensorkiln.codegen import schedule as schedules
from tensorkiln.codegen.planning import plan
from tensorkiln.dtypes import F64
from tensorkiln.errors import UnimplementedError
from tensorkiln.flags import Flags
from tensorkiln.hlo import Computation, Opcode
from tensorkiln.hlo.passes.invariants import split_weights
from tensorkiln.hlo.passes.pipeline import FUSION_PASSES, run_passes, standard_passes
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.types import tensor_type

# Blocks of rows are for a CPU's caches.
_FUSION_PASSES = [x for x in FUSION_PASSES if x.name != "block-rows"]
# Less work on weights than this is done again in each call, where it shares a kernel with other small work.
_LEAST_PREPARED_BYTES = 4 << 10


class Preparation(NamedTuple):
    """Makes the first weights of a request from the given ones."""

    image: Image
    text: str  # of its HLO, by which programs share its results
    raw: list[int]  # the positions of the given weights that the request takes after those


def translate(entry: Computation, target: Target, dialect: Dialect, flags: Flags) -> tuple[Image, Preparation | None]:
    dumps, disabled = Dumps(flags.xla_dump_to), flags.xla_disable_hlo_passes
    dumps.hlo("input", entry)
    entry = run_passes(entry, standard_passes(flags.rng_algorithm, lower_products), disabled, dumps.hlo)
    if not target.has_f64:
        _refuse_f64(entry)

    def image_of(computation: Computation, name: str) -> Image:
        computation = run_passes(computation, _FUSION_PASSES, disabled, dumps.hlo)
        schedule = plan(computation)
        dumps.write(f"{name}schedule.txt", lambda: schedules.to_text(schedule))
        image = build_image(*expand(computation, schedule, target), target)
        dumps.write(f"{name}kernels.{dialect.suffix}", lambda: print_module(dialect, image.sources.values()))
        return image

    weights, request = split_weights(entry)
    made = [x for x in weights.results if x.opcode is not Opcode.PARAMETER]
    if sum(x.type.nbytes for x in made) < _LEAST_PREPARED_BYTES:
        return image_of(entry, ""), None
    raw = [weights.parameters.index(x) for x in weights.results[len(made) :]]
    weights = Computation(weights.parameters, made)
    dumps.hlo("weights", weights)
    return image_of(request, ""), Preparation(image_of(weights, "weights."), to_text(weights), raw)


def _refuse_f64(entry: Computation) -> None:
    found = [x for x in entry.walk() if (tensor := tensor_type(x.type)) and tensor.dtype == F64]
    if found:
        user = min(found, key=lambda x: (x.origin is None, x.opcode is Opcode.PARAMETER))
        raise UnimplementedError("this needs float64, which the device lacks", node=user.origin)

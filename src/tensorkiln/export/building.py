"""From a static program to the contents of its three files."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorkiln import flags
from tensorkiln.backends.cpu.compiler import translate
from tensorkiln.backends.cpu.kernels.units import Unit
from tensorkiln.backends.cpu.llvm import jit
from tensorkiln.backends.cpu.llvm.llvm_printer import print_module
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.export import machines, runtime
from tensorkiln.export.header import header
from tensorkiln.export.program import StaticProgram
from tensorkiln.export.weights_file import WeightsFile
from tensorkiln.hlo.printer import to_text
from tensorkiln.support import collector
from tensorkiln.support.target import Target, usable_cpus


@collector.paused()
def build(program: StaticProgram, name: str, machine: Target) -> dict[str, Sequence[bytes | memoryview]]:
    """Compiles a program, and gives the pieces of each file, by its name."""
    translation = translate(program.computation, machine, flags.current())
    image = translation.image()
    prepared = PreparedWeights(usable_cpus()).prepare(image.weights, program.weights, range(len(program.weights)))
    arrays = {id(array): array for array in (*prepared, *(state.value for state in program.states))}
    declarations = header(name, program, machine)
    file = WeightsFile(list(arrays.values()), declarations + to_text(program.computation, origins=True))

    offsets = dict(zip(arrays, file.offsets))
    places = [offsets[id(array)] for array in prepared], {x: offsets[id(x.value)] for x in program.states}
    public = runtime.Runtime(program, image, file, *places).public_functions(name, machine)
    baseline = machines.baseline(machine)
    modules = [print_module([*public, *runtime.private_functions()], baseline), translation.entry]
    exports = {function.name for function in public}
    kernels = map(Unit.llvm, translation.kernels)
    code = jit.linked_object_code(itertools.chain(modules, kernels), exports, baseline)
    # The object goes last, so that if a kill leaves old files among new ones, it is old and refuses the new weights.
    return {f"{name}.weights": file.pieces(), f"{name}.h": [declarations.encode()], f"{name}.o": [code]}

"""Links exported objects into a C program, and runs that here or under qemu-user."""

import ast
import io
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tensorkiln import dtypes, hlo
from tensorkiln.cli import main
from tensorkiln.export import building, machines, writing
from tensorkiln.export.program import Port, State, StaticProgram
from tensorkiln.support import target

HERE = machines.choose(None, None)
ARM = machines.choose("aarch64-linux-gnu", None)
_DTYPES = {dtypes.name(dtype): dtype for dtype in dtypes.PLAIN}
_DRIVER = Path(__file__).parents[1] / "export" / "driver.c"
_scratch = tempfile.TemporaryDirectory(prefix="tensorkiln-driver-")


class OpenFailed(Exception):
    pass


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"needs {' and '.join(absent)}")


needs_arm = needs("qemu-aarch64", "aarch64-linux-gnu-gcc")


def _tools(machine):
    """The C compiler, and what goes before a command."""
    if machine.is_x86 == target.host().is_x86:
        return "cc", []
    return "aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=600, **options)
    assert done.returncode == 0, (done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout


@cache
def _driver_object(compiler):
    path = Path(_scratch.name, f"{compiler}.o")
    run(compiler, "-c", _DRIVER, "-o", path)
    return path


def exit_code(model, folder, *options, name="model"):
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, ["export", model, "--name", name, "--out", folder, *options])))
    return caught.value.code


def export(model, folder, *options, name="model"):
    assert exit_code(model, folder, *options, name=name) == 0
    return folder


def ports_in_header(path, side):
    listed = re.findall(rf"^/\* {side}s\[\d+\] is (.*): (\w+) (\[[\d, ]*\]) \*/$", path.read_text(), re.MULTILINE)
    return {
        ast.literal_eval(key): hlo.TensorType(_DTYPES[dtype], tuple(ast.literal_eval(shape)))
        for key, dtype, shape in listed
    }


class Linked:
    """The model that was exported as "model" into `folder`, as a program."""

    def __init__(self, folder, machine=HERE):
        compiler, self.emulator = _tools(machine)
        self.program, self.weights = folder / "driver", folder / "model.weights"
        self.inputs, self.outputs = (ports_in_header(folder / "model.h", side) for side in ("input", "output"))
        run(
            compiler,
            "-Wl,-z,defs",
            _driver_object(compiler),
            folder / "model.o",
            "-lm",
            "-lpthread",
            "-o",
            self.program,
        )

    def __call__(self, *steps, threads=2, under=None):
        """Runs one handle on each dict of inputs in turn. Gives for each a dict of outputs, or the error's message."""
        sizes = [type.nbytes for type in (*self.inputs.values(), *self.outputs.values())]
        command = [*(under or self.emulator), self.program, self.weights, threads, len(self.inputs), *sizes]
        fed = b"".join(
            b"\0" + b"".join(np.asarray(step[key], type.dtype).tobytes() for key, type in self.inputs.items())
            for step in steps
        )
        done = subprocess.run(list(map(str, command)), input=fed, capture_output=True, timeout=600)
        if done.returncode == 3:
            raise OpenFailed(done.stderr.decode())
        assert done.returncode == 0, (done.returncode, done.stderr)
        stream = io.BytesIO(done.stdout)
        return [self._answer(stream) for _ in steps]

    def _answer(self, stream):
        if stream.read(1) == b"\1":
            return b"".join(iter(lambda: stream.read(1), b"\0")).decode()
        return {key: np.frombuffer(stream.read(x.nbytes), x.dtype).reshape(x.shape) for key, x in self.outputs.items()}


def static_program(computation, arguments):
    """The inputs and outputs are named by their positions. What the refs end up with follows the results."""
    inputs, states, places, weights = [], [], [], []
    outputs = [Port(str(i), x.type) for i, x in enumerate(computation.results)]
    for position, (parameter, value) in enumerate(zip(computation.parameters, arguments)):
        if parameter.weight:
            weights.append(np.array(value, order="C"))
        elif isinstance(parameter.type, hlo.RefType):
            states.append(State(np.array(value, order="C"), outputs=[len(outputs)]))
            places.append(states[-1])
            outputs.append(Port(str(len(outputs)), parameter.type.content))
        else:
            places.append(len(inputs))
            inputs.append(Port(str(position), parameter.type))
    return StaticProgram(computation, inputs, outputs, states, places, weights, list(range(len(computation.results))))


def export_computation(computation, arguments, folder, machine=HERE, name="model"):
    writing.write_together(folder, building.build(static_program(computation, arguments), name, machine))
    return folder


def run_exported(computation, arguments, machine=HERE, threads=2, under=None):
    """As `run_natively`: gives the results and updates the refs' arrays. A failure gives its message."""
    with tempfile.TemporaryDirectory() as folder:
        linked = Linked(export_computation(computation, arguments, Path(folder), machine), machine)
        (answer,) = linked({str(i): x for i, x in enumerate(arguments)}, threads=threads, under=under)
    if isinstance(answer, str):
        return answer
    values = list(answer.values())
    refs = [x for x, parameter in zip(arguments, computation.parameters) if isinstance(parameter.type, hlo.RefType)]
    for ref, value in zip(refs, values[len(computation.results) :]):
        ref[...] = value
    return values[: len(computation.results)]

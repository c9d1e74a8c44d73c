"""The header and the object, as a C programmer meets them."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from support.backend_testing import traced
from support.export_testing import HERE, Linked, export_computation, needs, run, static_program

from tensorkiln import hlo
from tensorkiln.export import building, writing
from tensorkiln.export.program import Port

pytestmark = needs("cc")

STRICT = ["-Wall", "-Wextra", "-Werror"]
LIBRARIES = ["-Wl,-z,defs", "-Wl,--fatal-warnings", "-lm", "-lpthread"]


def count(step, total):
    hlo.store(total, hlo.load(total) + step)
    return []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two models")
    export_computation(traced(count, "s32[]", "ref s32[]"), [None, np.int32(100)], folder, name="counter")
    return export_computation(traced(lambda x: x * x, "f32[200000]"), [None], folder, name="squarer")


@pytest.mark.parametrize("compiler", ["cc", pytest.param("c++", marks=needs("c++"))])
def test_two_models_in_one_program(folder, compiler):
    source = Path(__file__).with_name("handles.c")
    run(compiler, *STRICT, "-I.", source, "counter.o", "squarer.o", *LIBRARIES, cwd=folder)
    run("./a.out", cwd=folder)


def test_an_object_makes_a_shared_library_with_four_functions(folder):
    run("cc", "-shared", "-Wl,-z,text", "counter.o", *LIBRARIES, "-o", "counter.so", cwd=folder)
    defined = run("nm", "--extern-only", "--defined-only", "--format=just-symbols", folder / "counter.o")
    assert defined.decode().split() == ["counter_close", "counter_error", "counter_open", "counter_run"]


def test_the_header_declares_what_it_always_did(folder):
    """Programs are written against these lines."""
    lines = (folder / "squarer.h").read_text().splitlines()
    assert {
        "#define squarer_INPUT_COUNT 1",
        "/* inputs[0] is '0': float32 [200000] */",
        "#define squarer_INPUT_0_BYTES 800000",
        "#define squarer_OUTPUT_COUNT 1",
        "#define squarer_OUTPUT_0_BYTES 800000",
        "typedef struct squarer_model squarer_model;",
        "squarer_model *squarer_open(const char *weights_path, int threads);",
        "int squarer_run(squarer_model *model, const void *const *inputs, void *const *outputs);",
        "const char *squarer_error(const squarer_model *model);",
        "void squarer_close(squarer_model *model);",
    } <= set(lines)


def test_names_stay_text(tmp_path):
    keys = ["*/ #error /*", "a\n#error b\\", "*??/\n/", '%n"\0é\x1b']
    program = static_program(traced(lambda *xs: xs, *["f32[1]"] * len(keys)), [None] * len(keys))
    ports = [Port(key, port.type) for key, port in zip(keys, program.inputs)]
    program = dataclasses.replace(program, inputs=ports, outputs=ports)
    writing.write_together(tmp_path, building.build(program, "model", HERE))
    assert (tmp_path / "model.h").read_text().replace("\n", "").isprintable()
    run("cc", *STRICT, "-std=c89", "-pedantic", "-fsyntax-only", tmp_path / "model.h")
    step = {key: [number] for number, key in enumerate(keys)}
    np.testing.assert_equal(Linked(tmp_path)(step), [step])

"""Names and messages from a model stay text, wherever they are shown or stored."""

import re

import numpy as np
import pytest

import tensorkiln
from tensorkiln import dtypes, errors, flags
from tensorkiln.cli.arrays import write_outputs
from tensorkiln.export.header import header
from tensorkiln.export.program import Port, StaticProgram
from tensorkiln.formats import messages, tensors
from tensorkiln.hlo import TensorType
from tensorkiln.hlo.parser import parse
from tensorkiln.runtime.session import ENGINES
from tensorkiln.support import target

MARK = "zebra"
ODD = f'../{MARK}"\n}} @f() %s {{0}} */ \\ \x1b[2J\u202eé'
FLOAT, TEXT = {"type": "DT_FLOAT"}, {"s": ODD.encode()}


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "input": inputs, "attr": [{"key": k, "value": v} for k, v in attrs.items()]}


@pytest.fixture
def path(tmp_path):
    line = tensors.from_array(np.array(ODD.encode(), object))
    nodes = [
        node(f"x{ODD}", "Placeholder", dtype=FLOAT, shape={"shape": {"unknown_rank": True}}),
        node(f"root{ODD}", "Sqrt", f"x{ODD}", T=FLOAT),
        node(ODD, "CheckNumerics", f"root{ODD}", T=FLOAT, message=TEXT),
        node("strange", f"Op{ODD}"),
        node("line", "Const", dtype={"type": "DT_STRING"}, value={"tensor": line}),
        node("print", "PrintV2", "line"),
    ]
    (tmp_path / "graph.pb").write_bytes(messages.GraphDef(node=nodes).SerializeToString())
    return tmp_path / "graph.pb"


@pytest.mark.parametrize("engine", ENGINES)
def test_errors_keep_the_name_and_show_it_escaped(path, engine):
    model = tensorkiln.load(path, engine=engine)
    assert model.run(f"{ODD}:0", {f"x{ODD}": [4.0]}) == 2
    with pytest.raises(errors.InvalidArgumentError) as failed:
        model.run(f"{ODD}:0", {f"x{ODD}": [-1.0]})
    assert failed.value.node_name == ODD and ODD in failed.value.message
    with pytest.raises(errors.UnimplementedError) as unsupported:
        model.run("strange")
    assert str(failed.value).isprintable() and str(unsupported.value).isprintable()


def test_no_name_is_in_generated_code_or_in_a_file_name(path, tmp_path):
    with flags.overridden(flags.Flags(xla_dump_to=tmp_path / "dumps")):
        tensorkiln.load(path, engine="compiled").run(f"{ODD}:0", {f"x{ODD}": np.ones(5)})
    assert sorted(file.name for file in tmp_path.iterdir()) == ["dumps", "graph.pb"]
    dumps = {file: file.read_text("utf-8") for file in (tmp_path / "dumps").iterdir()}
    assert {".hlo", ".ll", ".s"} <= {file.suffix for file in dumps}
    for file, text in dumps.items():
        assert re.fullmatch(r"[\w.-]+", file.name) and MARK not in file.name
        assert "\x1b" not in text and "\n} @f" not in text
        assert file.suffix not in (".ll", ".s") or MARK not in text
    first = min(file for file in dumps if file.suffix == ".hlo")
    assert ODD in {x.origin.name for x in parse(dumps[first]).instructions if x.origin}


def test_a_name_cannot_end_its_comment_in_a_header():
    port = Port(f"{ODD} /* ??/", TensorType(dtypes.F32, ()))
    text = header("model", StaticProgram(None, [port], [port], [], [], [], []), target.SSE2)
    assert text.isascii() and text.replace("\n", "").isprintable() and "??" not in text
    assert text.count(MARK) == 2 and MARK not in re.sub(r"(?s)/\*.*?\*/", "", text)
    assert text.count("/*") == text.count("*/")


def test_what_a_model_prints_cannot_act_on_the_terminal(path, capsys):
    tensorkiln.load(path).run("print")
    assert capsys.readouterr().err == ODD.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e") + "\n"


@pytest.mark.parametrize("name", ["../y", "/y", "a\\..\\..\\y", "y\0z", "y" * 70_000], ids=lambda name: repr(name[:9]))
def test_an_output_is_never_saved_as_a_path_out_of_its_archive(tmp_path, name):
    with pytest.raises(errors.InvalidArgumentError, match="cannot be saved under that name"):
        write_outputs(tmp_path / "y.npz", {name: np.ones(1)})
    assert not list(tmp_path.iterdir())

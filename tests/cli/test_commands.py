import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.saved_files import WEIGHTS, X, write_saved_model

import tensorkiln
from tensorkiln import flags

EXAMPLE = Path(__file__).parents[2] / "examples" / "classifier.pbtxt"
ODDITIES = r"""
    node { name: "text" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }
    node { name: "word" op: "Placeholder"
           attr { key: "dtype" value { type: DT_STRING } } attr { key: "shape" value { shape {} } } }
    node { name: "words" op: "Placeholder"
           attr { key: "dtype" value { type: DT_STRING } } attr { key: "shape" value { shape { dim { size: -1 } } } } }
    node { name: "count" op: "Placeholder" attr { key: "dtype" value { type: DT_INT64 } } }
    versions { producer: 1000 }
    node { name: "file" op: "StringUpper" input: "text" }
    node { name: "[red]\033[2J" op: "Exotic\033[0m" input: "text" }
    node { name: "second" op: "Stranger" input: "text" }
    node { name: "fail" op: "Abort" attr { key: "error_msg" value { s: "stop\007" } } }
    node { name: "leave" op: "Abort" attr { key: "exit_without_error" value { b: true } } }
"""


@pytest.fixture
def command(command):
    Path("odd.pbtxt").write_text(ODDITIES)
    return command


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_saved_model(tmp_path_factory.mktemp("model"))


def test_the_example_runs_with_an_empty_path(tmp_path):
    arguments = ["run", EXAMPLE, "--input", "points=[[2, 3], [-1, 4], [0.5, -2]]", "--fetch", "quadrant"]
    environment = {"PATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-m", "tensorkiln", *arguments], env=environment, text=True, timeout=600
    )
    assert printed == "quadrant: int64 [3]\n[1 2 4]\n"


def test_version(command):
    assert command("--version") == (0, f"tensorkiln {tensorkiln.__version__}\n", "")


def test_help_gives_a_switch_no_value(command):
    code, printed, _ = command("--help")
    assert code == 0 and "--version Print the version." in " ".join(printed.split())


def test_bash_completes_commands_options_and_engines(tmp_path):
    script = """
        tensorkiln --show-completion > completion.sh
        source completion.sh
        read -r -a rule < <(complete -p tensorkiln)
        for line in ex "export model --c" "run model --xla_dump_to=x --engine c" "run mod"; do
            COMP_WORDS=(tensorkiln $line) COMP_CWORD=$(wc -w <<< "$line")
            "${rule[-2]}" tensorkiln
            echo "${COMPREPLY[*]}"
        done
        echo "${rule[*]}"
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, text=True, timeout=600
    ).splitlines()
    assert printed[:4] == ["export", "--config --cpu --checkpoint", "compiled", ""]
    assert "-o default" in printed[4]  # With no suggestion from us, bash offers files.


@pytest.mark.parametrize("inputs", [("--input", "x=x.npy"), ("--inputs", "x.npz"), ("--input", f"x={X.tolist()}")])
def test_a_signature_from_files_to_a_file(command, folder, inputs):
    np.save("x.npy", X.astype(np.float64))
    np.savez("x.npz", x=X)
    assert command("run", folder, *inputs, "--output", "y.npz", "--engine", "dataflow", "--threads", 1) == (0, "", "")
    with np.load("y.npz") as results:
        np.testing.assert_array_equal(results["y"], X @ WEIGHTS, strict=True)


def test_strings_are_saved_without_pickling(command):
    assert command("run", "odd.pbtxt", "--input", "text=a=b", "--fetch", "file", "--output", "y.npz")[0] == 0
    with np.load("y.npz") as results:
        assert results["file"] == b"A=B"


@pytest.mark.parametrize("strings", [b"\0\0", [b"a\0", b"", b"\0b", b"\0", b"\xff\0\0\0"], [[b"a\0"], [b"bcd"]]])
def test_saved_strings_keep_every_byte(command, strings):
    for given in [f"--input=text={strings}", "--inputs=y.npz", "--input=text=y.npz"]:
        assert command("run", "odd.pbtxt", given, "--fetch", "text", "--output", "y.npz")[0] == 0
        with np.load("y.npz") as results:
            padded, lengths = results["text"], results["text:lengths"]
        found = [string.ljust(length, b"\0") for string, length in zip(padded.flat, lengths.flat)]
        assert np.array(found, object).reshape(padded.shape).tolist() == strings


@pytest.mark.parametrize("lengths", [[1], [3], [-1], [2, 2], [2.0]])
def test_wrong_lengths_are_refused(command, lengths):
    np.savez("x.npz", **{"text": [b"ab"], "text:lengths": lengths})
    assert "does not hold the lengths" in command("run", "odd.pbtxt", "--inputs=x.npz", "--fetch=text")[2]


@pytest.mark.parametrize(
    ("name", "literal", "value"),
    [
        *(("text", x, x.encode()) for x in ["02134", "12", "1.50", "1e5", "-0", "true", "None", "nan", "1,2"]),
        *(("text", x, x.encode()) for x in ['{"a": 1}', "[CLS]", "[1] and [2]", "(1)", "1_000", "...", "", " 7"]),
        ("text", '"02134"', b"02134"),
        ("text", "['a, b', \"]\"]", [b"a, b", b"]"]),
        ("text", "[[02134, 1.50], [null, '7']]", [[b"02134", b"1.50"], [b"null", b"7"]]),
        ("word", "[1, 2]", b"[1, 2]"),
        ("word", '["a"]', b'["a"]'),
        ("words", "[02134, São Paulo, it's]", [b"02134", "São Paulo".encode(), b"it's"]),
        ("words", "[]", []),
        ("count", "09007199254740993", 2**53 + 1),
    ],
)
def test_a_literal_is_read_as_its_input_needs(command, name, literal, value):
    assert command("run", "odd.pbtxt", f"--input={name}={literal}", "--fetch", name, "--output", "y.npz")[0] == 0
    with np.load("y.npz") as results:
        assert {key: x.tolist() for key, x in results.items()} == {name: value}


def test_a_failure_leaves_the_old_output(command, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(28, "No space left on device")

    Path("y.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    code, _, error = command("run", "odd.pbtxt", "--input", "text=a", "--fetch", "file", "--output", "y.npz")
    assert (code, Path("y.npz").read_text()) == (1, "old")
    assert "cannot write 'y.npz': No space" in error
    assert sorted(map(str, Path().iterdir())) == ["odd.pbtxt", "y.npz"]


def test_abort_decides_the_exit_code(command):
    code, _, error = command("run", "odd.pbtxt", "--fetch", "fail")
    assert (code, error) == (1, "AbortedError: node 'fail' (Abort): stop\\x07\n")
    assert command("run", "odd.pbtxt", "--fetch", "leave")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.pb"], "NotFoundError: cannot read 'absent.pb'"),
        (["inspect", "absent.pb"], "NotFoundError: cannot read 'absent.pb'"),
        (["run", EXAMPLE], "name what to compute with --fetch"),
        (["run", EXAMPLE, "--signature", "serve"], "NotFoundError: the model has no signature 'serve'"),
        (["run", EXAMPLE, "--input", "points"], "must be NAME=FILE.npy or NAME=LITERAL"),
        (["run", EXAMPLE, "--input", "points=absent.npy"], "cannot read 'absent.npy'"),
        (["run", EXAMPLE, "--inputs", "odd.pbtxt"], "is not a .npz file"),
        (["run", EXAMPLE, "--input", "points=[1, 2]", "--fetch", "best"], "has shape [2], but must have [?, 2]"),
        (["inspect", EXAMPLE, "--xla_dump=x"], "did you mean '--xla_dump_to'?"),
    ],
)
def test_errors_are_one_line(command, arguments, message):
    code, printed, error = command(*arguments)
    assert (code, printed, error.count("\n")) == (1, "", 1)
    assert message in error


def test_inspecting_a_saved_model(command, folder):
    code, printed, _ = command("inspect", folder)
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert code == 0
    assert "input x float32 [?, 6] serving_default_x:0" in lines
    assert "w/.ATTRIBUTES/VARIABLE_VALUE float32 [6, 2]" in lines
    assert "MatMul 1" in lines
    assert "Unsupported" not in printed


def test_inspect_lists_every_obstacle_and_keeps_names_as_text(command):
    code, printed, _ = command("inspect", "odd.pbtxt")
    unsupported, uncompiled = printed.split("Unsupported ops")[1].split("Not compiled")
    assert code == 0
    assert "\x1b" not in printed
    assert unsupported.split() == ["Exotic\\x1b[0m", "[red]\\x1b[2J", "Stranger", "second"]
    assert "StringUpper  it is in fewer ops than --tf_xla_min_cluster_size  file" in uncompiled


@pytest.mark.parametrize("words", [["--tf_xla_auto_jit=-1"], ["--tf_xla_auto_jit", "-1"]])
def test_commands_take_the_flags(command, words):
    assert "clustering is turned off" in command("inspect", *words, EXAMPLE)[1]
    assert flags.current().tf_xla_auto_jit != -1


def test_an_output_that_was_private_stays_so(command):
    Path("y.npz").touch(0o600)
    assert command("run", "odd.pbtxt", "--input", "text=a", "--fetch", "file", "--output", "y.npz")[0] == 0
    assert Path("y.npz").stat().st_mode & 0o777 == 0o600

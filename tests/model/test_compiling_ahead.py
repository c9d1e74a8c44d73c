"""`signature.compile`, `tensorkiln compile` and `load(cache=...)`."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.saved_files import WEIGHTS, X, tf, tf1, write_graph, write_saved_model

import tensorkiln
from tensorkiln import errors
from tensorkiln.backends import disk_cache
from tensorkiln.backends.cpu import compiler
from tensorkiln.cli import main
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.session import ENGINES
from tensorkiln.support import target

BEST, OLDEST = (target.instruction_sets()[at].cpu for at in (0, -1))
needs_two_instruction_sets = pytest.mark.skipif(BEST == OLDEST, reason="this CPU has one instruction set")


class Module(tf.Module):
    def __init__(self):
        self.w, self.calls = tf.Variable(WEIGHTS), tf.Variable(0)

    def dense(self, x):
        return tf.tanh(x @ self.w / 50)

    def counting(self, x):
        return x + tf.cast(self.calls.assign_add(1), tf.float32)

    def table(self, x):
        return tf.reshape(x + tf.constant(np.arange(40, dtype=np.float32))[: tf.shape(x)[1]], [tf.shape(x)[0], -1, 1])

    def framing(self, x):
        return tf.nn.conv1d(x[..., None], tf.ones([1000, 1, 1]) / 1024, 500, "VALID") > 2

    def parsing(self, x):
        return self.dense(tf.strings.to_number(tf.strings.regex_replace(x, r"^\+(\d)", r"\1")) + 1)

    def looping(self, x):
        def step(i, h):
            return i + 1, tf.cond(i > 0, lambda: tf.strings.to_number(tf.as_string(h * 2 + 1)) - 3, lambda: -h * h)

        return tf.while_loop(lambda i, _: i < 2, step, [0, x])[1]

    def summing(self, x, axis):
        return tf.reduce_sum(x, axis)


SPECS = {
    "dense": [([None, 6], tf.float32)],
    "counting": [([None], tf.float32)],
    "table": [([None, None], tf.float32)],
    "framing": [([None, None], tf.float32)],
    "parsing": [([None, 6], tf.string)],
    "looping": [([None], tf.float32)],
    "summing": [([None, 6], tf.float32), ([], tf.int32)],
    "any_rank": [(None, tf.float32)],
}
SHAPES = {name: [(3, 6), (1, 6)] for name in SPECS} | {"counting": [(3,), (1,)], "looping": [(3,), (1,)]}
SHAPES["framing"] = [(2, 2200), (1, 4000)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    module, signatures = Module(), {}
    for name, specs in SPECS.items():
        method = getattr(module, name, module.dense)
        function = tf.function(lambda *inputs, method=method: {"y": method(*inputs)}, autograph=False)
        named = [tf.TensorSpec(*spec, name=key) for spec, key in zip(specs, ["x", "axis"])]
        signatures[name] = function.get_concrete_function(*named)
    tf.saved_model.save(module, str(folder := tmp_path_factory.mktemp("model")), signatures)
    return folder


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    """Empties the user's own cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return lambda: shutil.rmtree(tmp_path / "home", ignore_errors=True)


@pytest.fixture
def command(capsys, tmp_path):
    def command(*words, code=0):
        with pytest.raises(SystemExit) as exit:
            main([*map(str, words)])
        printed = capsys.readouterr()
        assert exit.value.code == code, printed
        return printed.err if code else printed.out

    return command


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments, **options: pytest.fail(f"{name} was called"))


def assert_right(signature, name):
    for shape in SHAPES[name]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        x = x.astype(bytes).astype(object) if name == "parsing" else x
        module = Module()
        expected = getattr(module, name, module.dense)(tf.constant(x))
        np.testing.assert_allclose(signature(x=x)["y"], expected, atol=1e-5)
        if name == "counting":
            break


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, engine) for name in ("dense", "counting", "table") for engine in ("compiled", "dataflow")),
        *((name, "auto") for name in ("framing", "parsing", "looping")),
        ("looping", "dataflow"),
    ],
)
def test_no_call_lowers_anything_after_compile(folder, name, engine, monkeypatch):
    signature = tensorkiln.load(folder, engine=engine).signatures[name]
    assert signature.compile() is None
    forbid(monkeypatch, Compiler, "lower")
    assert_right(signature, name)  # which for `counting` shows too that nothing has run


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [[None, None], [None, 6], [7, 6]])
def test_a_given_shape_makes_the_program_that_a_call_would(folder, tmp_path, new_user, engine, shape, monkeypatch):
    tensorkiln.load(folder, engine=engine, cache=tmp_path / "cache").signatures["any_rank"].compile({"x": shape})
    new_user()
    forbid(monkeypatch, compiler, "compile_image")
    if engine != "dataflow":
        forbid(monkeypatch, Compiler, "lower")
    assert_right(tensorkiln.load(folder, engine=engine, cache=tmp_path / "cache").signatures["any_rank"], "any_rank")


def test_results_whose_sizes_come_from_data(tmp_path, monkeypatch):
    with tf.Graph().as_default(), tf1.Session() as session:
        x = tf1.placeholder(tf.string, [])
        image = tf.io.decode_png(x)
        tf1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": image, "n": tf.size(image)})
    signature = tensorkiln.load(tmp_path / "model").signatures["serving_default"]
    signature.compile()
    forbid(monkeypatch, Compiler, "lower")
    found = signature(x=tf.io.encode_png(np.ones((2, 5, 3), np.uint8)).numpy())
    assert (found["y"].shape, found["n"]) == ((2, 5, 3), 30)


def test_an_input_that_may_be_left_out(tmp_path, monkeypatch):
    with tf.Graph().as_default(), tf1.Session() as session:
        x, scale = tf1.placeholder(tf.float32, [None]), tf1.placeholder_with_default(2.0, [])
        tf1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x, "scale": scale}, {"y": x * scale + 1})
    signature = tensorkiln.load(tmp_path / "model").signatures["serving_default"]
    signature.compile()
    forbid(monkeypatch, Compiler, "lower")
    found = signature(x=[1]), signature(x=[1], scale=3), signature(scale=4, x=[1])
    assert [result["y"].item() for result in found] == [3, 4, 5]


@pytest.mark.parametrize(
    ("name", "shapes", "match"),
    [
        ("any_rank", None, "does not declare the rank of the input 'x'"),
        ("any_rank", {"x": [None, 5]}, r"MatMul.*\b5\b.*\b6\b"),
        ("dense", {"x": [None, 5]}, r"is given the shape \[\?, 5\], but must have \[\?, 6\]"),
        ("dense", {"x": [6]}, "is given the shape"),
        ("dense", {"z": [1, 6]}, "has no input 'z'"),
        ("dense", [None, 6], "must be a mapping"),
        *(("dense", {"x": shape}, "must be a list of sizes") for shape in ([-1, 6], [1.0, 6], "1,6", 6, None)),
        ("dense", {"x": [1 << 62, 6]}, "limits"),
    ],
)
def test_bad_shapes(folder, name, shapes, match):
    with pytest.raises(errors.OpError, match=match) as caught:
        tensorkiln.load(folder).signatures[name].compile(shapes)
    assert not isinstance(caught.value, errors.InternalError)


def test_the_compiled_engine_says_what_it_cannot_compile(folder):
    with pytest.raises(errors.UnimplementedError, match="StaticRegexReplace"):
        tensorkiln.load(folder, engine="compiled").signatures["parsing"].compile()


LATER_PROCESS = """
import sys, numpy, tensorkiln
assert tensorkiln.__file__.startswith(sys.argv[1])
model = tensorkiln.load("model", cache="cache")
for name, x in ("dense", [[1] * 6] * 3), ("any_rank", [[1] * 6]), ("parsing", [["0"] * 6] * 2), ("looping", [1, 2]):
    print(model.signatures[name](x=x)["y"].shape)
assert "llvmlite.binding" not in sys.modules
"""


def test_a_moved_copy_finds_its_programs_in_a_read_only_folder_and_never_loads_llvm(folder, tmp_path, command):
    names = [word for name in ("dense", "any_rank", "parsing", "looping") for word in ("--signature", name)]
    printed = command("compile", folder, "--cache", tmp_path / "made", *names[2:4], "--shape", "x=?,6")
    printed += command("compile", folder, "--cache", tmp_path / "made", *names[:2], *names[4:])
    assert printed.splitlines() == [f"{x}: compiled for {BEST}" for x in ("any_rank", "dense", "parsing", "looping")]
    image = tmp_path / "image"
    for source, name in (
        (folder, "model"),
        (tmp_path / "made", "cache"),
        (Path(tensorkiln.__file__).parent, "tensorkiln"),
    ):
        shutil.copytree(source, image / name, copy_function=shutil.copyfile)
    entries = sorted((image / "cache").iterdir())
    for path in (*entries, image / "cache"):
        path.chmod(0o555)
        if os.geteuid() == 0:
            os.chown(path, 12345, 12345)
    environment = os.environ | {"PYTHONPATH": str(image), "XDG_CACHE_HOME": str(tmp_path / "other")}
    done = subprocess.run(
        [sys.executable, "-c", LATER_PROCESS, image], cwd=image, env=environment, capture_output=True, text=True
    )
    assert (done.stderr, done.stdout.splitlines()) == ("", ["(3, 2)", "(1, 2)", "(2, 2)", "(2,)"])
    assert sorted((image / "cache").iterdir()) == entries


def test_a_folder_of_another_user_is_trusted_only_if_it_is_named(folder, tmp_path, command, monkeypatch):
    command("compile", folder, "--cache", cache := tmp_path / "home" / "tensorkiln", "--signature", "dense")
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    forbid(monkeypatch, Compiler, "lower")
    assert_right(tensorkiln.load(folder, cache=cache).signatures["dense"], "dense")
    with pytest.raises(pytest.fail.Exception):
        assert_right(tensorkiln.load(folder).signatures["dense"], "dense")


def test_the_command_says_what_is_left_to_the_first_call(folder, tmp_path, command):
    printed = command("compile", folder, "--cache", tmp_path / "cache", "--signature", "summing")
    assert "summing: not compiled" in printed and "depends on the values in 'axis'" in printed

    with tf.Graph().as_default(), tf1.Session() as session:
        x = tf1.placeholder(tf.float32, [None])
        parsed = tf.io.parse_tensor(tf.io.serialize_tensor(tf.tanh(x + 1)), tf.float32)
        y = tf.exp(tf.multiply(parsed, 2.0, "doubled"))
        tf1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    printed = command("compile", tmp_path / "model", "--cache", tmp_path / "cache")
    assert "serving_default: partly compiled" in printed
    assert "doubled:cluster  the rank of one of its inputs is not known" in printed


@needs_two_instruction_sets
def test_the_best_instruction_set_in_the_folder_serves(folder, tmp_path, command, new_user, monkeypatch):
    words = "compile", folder, "--cache", tmp_path / "cache", "--signature", "dense"

    def bits(**options):
        new_user()
        x = np.random.default_rng(0).normal(size=(50, 6))
        return tensorkiln.load(folder, **options).signatures["dense"](x=x)["y"].tobytes()

    usual = bits()
    assert command(*words, "--cpu", OLDEST) == f"dense: compiled for {OLDEST}\n"
    with monkeypatch.context() as patch:
        forbid(patch, compiler, "compile_image")
        assert bits(cache=tmp_path / "cache") != usual
    assert command(*words, "--cpu", "x86-64-v4", "--cpu", BEST).startswith("dense: compiled for x86-64-v4")
    forbid(monkeypatch, compiler, "compile_image")
    assert bits(cache=tmp_path / "cache") == usual


@pytest.mark.parametrize("reason", ["not compiled for this graph", "another version", "damaged", "this CPU runs"])
def test_a_miss_is_logged_with_its_reason(tmp_path, command, caplog, monkeypatch, reason):
    model, cache = write_saved_model(tmp_path / "model"), tmp_path / "cache"
    command("compile", model, "--cache", cache)
    for entry in cache.iterdir():
        if reason == "damaged":
            entry.write_bytes(entry.read_bytes()[:-1])
        elif reason == "this CPU runs":
            entry.rename(entry.with_suffix(".future"))
        elif reason == "not compiled for this graph":
            entry.unlink()
    if reason == "another version":
        monkeypatch.setattr(disk_cache, "_version", lambda: "next")
    y = tensorkiln.load(model, cache=cache).signatures["serving_default"](x=X)["y"]
    np.testing.assert_array_equal(y, X @ WEIGHTS)
    assert [reason in message for message in caplog.messages if message.startswith("the program")] == [True]


def test_pickling_and_the_commands_keep_the_cache(folder, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("compile", folder, "--cache", "cache", "--signature", "dense")
    forbid(monkeypatch, Compiler, "lower")
    assert "[1, 2]" in command("run", folder, "--cache", "cache", "--signature", "dense", "--input", f"x={X.tolist()}")
    assert "Latency" in command("bench", folder, "--cache", "cache", "--signature", "dense", "--seconds", 0)
    pickled = pickle.dumps(tensorkiln.load(folder, cache="cache").signatures["dense"])
    monkeypatch.chdir(folder)
    assert_right(pickle.loads(pickled), "dense")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--signature", "dens"], "has no signature 'dens'"),
        ([], "does not declare the rank of the input 'x'"),
        (["--shape", "z=1"], "no signature to compile has an input 'z'"),
        (["--shape", "x=-1,6"], "such as x=?,784"),
        (["--cpu", "znver33"], "'znver33' is no known CPU"),
        (["--cache", "file"], "must be a folder"),
        (["--cache", "file/below"], "cannot write to the cache"),
        (["--xla_dump_to=dumps"], "turns the cache off"),
    ],
)
def test_bad_options(folder, tmp_path, command, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    chosen = [] if "--signature" in words else ["--signature", "any_rank"]
    assert message in command("compile", folder, "--cache", "cache", *chosen, *words, code=1)


def test_a_graph_without_signatures(tmp_path, command):
    path = write_graph(tmp_path / "graph.pb", lambda: tf.constant(1))
    assert "has no signatures" in command("compile", path, "--cache", tmp_path / "cache", code=1)

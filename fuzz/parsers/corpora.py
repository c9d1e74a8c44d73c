"""The sound inputs from which each target's run starts."""

import runpy
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from support.differential import tensorflow, values
from support.stablehlo_text import SAMPLE, SAMPLE_TYPES, serialized, type_of

from fuzz.parsers.targets import WEIGHTS
from tensorkiln import dtypes, flags
from tensorkiln.export.weights_file import WeightsFile
from tensorkiln.hlo.printer import to_text

_DTYPES = [dtypes.F32, dtypes.STRING, dtypes.BOOL, dtypes.I64, dtypes.F16, dtypes.C64]


def _checkpoints(op: str, suffix: str) -> Iterable[bytes]:
    from tensorflow.python.ops import gen_io_ops

    for dtype in _DTYPES:
        x = values(2, 3, dtype=dtype)
        with tempfile.TemporaryDirectory() as folder:
            slices = ["", "4 3 0,2:-", "4 3 2,2:-"]
            getattr(gen_io_ops, op)(f"{folder}/c", ["whole", "parts", "parts"], slices, [x, x, x])
            yield Path(folder, f"c{suffix}").read_bytes()


def _graphs() -> Iterable[bytes]:
    tf = tensorflow()
    for dtype in _DTYPES:
        with tf.Graph().as_default() as graph:
            tf.concat([tf.constant(values(size, dtype=dtype)) for size in (1, 20)], 0)
        yield graph.as_graph_def().SerializeToString(deterministic=True)


def _programs() -> Iterable[bytes]:
    from fuzz.programs.builder import Program
    from fuzz.recipes import Recipe

    texts = (to_text(Program(Recipe(seed)).computation, origins=True).encode() for seed in range(150))
    return [text for text in texts if len(text) < 1500]


def _modules() -> Iterable[bytes]:
    for version in ("0.9.0", "0.12.0", None):
        yield serialized(SAMPLE, SAMPLE_TYPES, version)
    for case in runpy.run_path(str(Path(__file__).parents[2] / "tests/ops/xla/test_module_ops.py"))["CASES"]:
        body, *inputs = case.values[0]
        yield serialized(body, list(map(type_of, inputs)))


def _flag_lines() -> Iterable[bytes]:
    for name, flag in flags.DEFINITIONS.items():
        value = flag.metadata["form"].partition("|")[0].replace("N", "3")
        yield f" --{name}={value}".encode()
        yield f"!\ufeff# a comment\r\n--{name}='{value}'\r\n".encode()


CORPORA: dict[str, Callable[[], Iterable[bytes]]] = {
    "checkpoint": lambda: _checkpoints("save_v2", ".index"),
    "checkpoint-v1": lambda: _checkpoints("save_slices", ""),
    "exported-weights": lambda: [b"".join(WeightsFile(WEIGHTS, "").pieces())],
    "flags": _flag_lines,
    "hlo": _programs,
    "stablehlo": _modules,
    "wire": _graphs,
}

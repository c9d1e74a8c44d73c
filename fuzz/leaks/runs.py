"""The long runs, and what the process holds during them. Nothing here collects garbage or trims the heap."""

import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensorkiln
from tensorkiln import errors
from tensorkiln.backends.cpu.kernels import selection
from tensorkiln.backends.cpu.llvm import jit

WIDTH = 16


class Usage(NamedTuple):
    megabytes: float  # resident
    mappings: int
    descriptors: int
    threads: int


def _usage() -> Usage:
    time.sleep(0.2)  # A thread that Python has joined takes a moment more to end.
    process = Path("/proc/self")
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    mappings = (process / "maps").read_text().count("\n")
    return Usage(resident / 1e6, mappings, len(os.listdir(process / "fd")), len(os.listdir(process / "task")))


def _use(model: tensorkiln.Model, shape: tuple[int, int]) -> None:
    x = np.ones((*shape, WIDTH), np.float32)
    assert model.signatures["infer"](x=x, row=np.array(0, np.int32))["y"].shape == x.shape
    assert model.signatures["train"](x=x)["y"].shape == (WIDTH,)


def _calls(path: Path, engine: str) -> Iterator[None]:
    """Of ten calls, one writes, one fails and one has a timeout."""
    signatures, x = tensorkiln.load(path, engine=engine).signatures, np.ones((2, 3, WIDTH), np.float32)
    for turn in itertools.cycle(range(10)):
        if turn == 0:
            signatures["train"](x=x)
        else:
            with suppress(errors.InvalidArgumentError):
                row = np.array(WIDTH if turn == 1 else 0, np.int32)
                signatures["infer"].run({"x": x, "row": row}, timeout=600 if turn == 2 else None)
                assert turn != 1
        yield


def _different_shapes() -> list[tuple[int, int]]:
    shapes = list(itertools.product(range(1, 101), range(1, 101)))
    random.Random(0).shuffle(shapes)
    return shapes


def _shapes(path: Path, engine: str) -> Iterator[None]:
    model = tensorkiln.load(path, engine=engine)
    return (_use(model, shape) for shape in _different_shapes())


def _loads(path: Path, engine: str) -> Iterator[None]:
    """The closed models are kept. Each finds its first shape on the disk, and has to lower its second."""
    closed = []
    for shape in itertools.cycle(_different_shapes()[:20]):
        with tensorkiln.load(path, engine=engine) as model:
            _use(model, (2, 3))
            _use(model, shape)
        closed.append(model)
        yield


class Run(NamedTuple):
    count: int
    steps: Callable[[Path, str], Iterator[None]]


RUNS = {"calls": Run(100_000, _calls), "shapes": Run(10_000, _shapes), "loads and closes": Run(200, _loads)}


def quarters(case: tuple[str, str, Path, Path]) -> list[tuple[Usage, int]]:
    """The usage after each, and how many modules LLVM has compiled by then."""
    name, engine, path, cache = case
    os.environ["XDG_CACHE_HOME"] = str(cache)
    selection._MAX_KEPT_KERNELS = 256  # so that the first half of a run fills this cache too
    count, steps = RUNS[name]
    modules, optimized = [], jit._optimized
    jit._optimized = lambda *arguments: modules.append(None) or optimized(*arguments)
    numbered = zip(range(1, count + 1), steps(path, engine))
    return [(_usage(), len(modules)) for done, _ in numbered if done % (count // 4) == 0]

"""Kills a writer, or lets its disk fill up, and requires the old files or the new ones, whole."""

import os
import random
import resource
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from fuzz.isolation import Crash, isolated
from tensorkiln import errors
from tensorkiln.cli.arrays import write_outputs
from tensorkiln.export.writing import write_together
from tensorkiln.formats import bundle, latest

SEEDS = range(1000)

_NAMES = ("a", "b")
_SIZE = 20_000
_LONGEST_WAIT = 0.02  # several writes


def _read_outputs(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as archive:
        return dict(archive)


def _read_checkpoint(prefix: Path) -> bundle.Bundle:
    return bundle.Bundle(latest.find(prefix.parent))


def _write_export(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    write_together(folder, {name: [array.data] for name, array in arrays.items()})


def _read_export(folder: Path) -> dict[str, np.ndarray]:
    return {name: np.fromfile(folder / name, np.int64) for name in _NAMES}


_FORMATS: dict[str, tuple[Callable, Callable]] = {
    "export": (_write_export, _read_export),
    "save_checkpoint": (latest.save, _read_checkpoint),
    "--output": (write_outputs, _read_outputs),
}


def _version(number: int) -> dict[str, np.ndarray]:
    return {name: np.full(_SIZE + number % 7, number) for name in _NAMES}


def _in_child(work: Callable[[], None]) -> int:
    if child := os.fork():
        return child
    try:
        with suppress(errors.ResourceExhaustedError):
            work()
        os._exit(0)
    finally:
        os._exit(1)


def interrupt(seed: int) -> str:
    chance = random.Random(seed)
    name = chance.choice(sorted(_FORMATS))
    write, read = _FORMATS[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        write(path, _version(0))
        clean = sorted(Path(folder).rglob("*"))

        def write_for_ever() -> None:
            while True:
                write(path, _version(os.getpid() + time.monotonic_ns() % 1000))

        def write_to_full_disk() -> None:
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (chance.randrange(8 * _SIZE * (1 if name == "export" else 2)),) * 2
            )
            write(path, _version(1))

        if is_killed := chance.random() < 0.75:
            writers = [_in_child(write_for_ever) for _ in range(chance.choice([1, 2]))]
            time.sleep(chance.uniform(0, _LONGEST_WAIT))
            for writer in writers:
                os.kill(writer, signal.SIGKILL)
            assert {os.waitpid(writer, 0)[1] for writer in writers} == {signal.SIGKILL}, "a writer failed"
        else:
            assert os.waitpid(_in_child(write_to_full_disk), 0)[1] == 0, "a full disk gave the wrong error"
            assert sorted(Path(folder).rglob("*")) == clean
        found = dict(read(path))
        write(path, _version(0))
        assert sorted(Path(folder).rglob("*")) == clean, "the next write did not remove what was left"
    first, last = (int(found[key][0]) for key in _NAMES)
    np.testing.assert_equal(found, {"a": _version(first)["a"], "b": _version(last)["b"]})
    assert is_killed or first == last == 0
    # An export's files are renamed one by one, in their order.
    assert first == last or (name == "export" and first != 0)
    left = "some new files" if first != last else "the new files" if first else "the old files"
    return f"{name}, {'killed' if is_killed else 'full disk'}: {left}"


def run(seeds: range) -> Iterator[str]:
    outcomes: Counter[str] = Counter()
    for seed, outcome in isolated(interrupt, seeds):
        if isinstance(outcome, Crash):
            yield f"seed {seed}: {outcome.description}"
        else:
            outcomes[outcome] += 1
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:8} {outcome}")

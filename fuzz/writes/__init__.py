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
from tensorkiln.formats import bundle

SEEDS = range(1000)

_SIZE = 20_000
_LONGEST_WAIT = 0.02  # several writes


def _read_outputs(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as archive:
        return dict(archive)


_FORMATS: dict[str, tuple[Callable, Callable]] = {
    "save_checkpoint": (bundle.write_bundle, bundle.Bundle),
    "--output": (write_outputs, _read_outputs),
}


def _version(number: int) -> dict[str, np.ndarray]:
    return {name: np.full(_SIZE + number % 7, number) for name in "ab"}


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

        def write_for_ever() -> None:
            while True:
                write(path, _version(os.getpid() + time.monotonic_ns() % 1000))

        def write_to_full_disk() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (chance.randrange(16 * _SIZE),) * 2)
            write(path, _version(1))

        if is_killed := chance.random() < 0.75:
            writers = [_in_child(write_for_ever) for _ in range(chance.choice([1, 2]))]
            time.sleep(chance.uniform(0, _LONGEST_WAIT))
            for writer in writers:
                os.kill(writer, signal.SIGKILL)
            assert {os.waitpid(writer, 0)[1] for writer in writers} == {signal.SIGKILL}, "a writer failed"
        else:
            before = sorted(os.listdir(folder))
            assert os.waitpid(_in_child(write_to_full_disk), 0)[1] == 0, "a full disk gave the wrong error"
            assert sorted(os.listdir(folder)) == before
        found = dict(read(path))
        np.testing.assert_equal(found, _version(number := int(found["a"][0])))
        assert is_killed or number == 0
    return f"{name}, {'killed' if is_killed else 'full disk'}: the {'new' if number else 'old'} files"


def run(seeds: range) -> Iterator[str]:
    outcomes: Counter[str] = Counter()
    for seed, outcome in isolated(interrupt, seeds):
        if isinstance(outcome, Crash):
            yield f"seed {seed}: {outcome.description}"
        else:
            outcomes[outcome] += 1
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:8} {outcome}")

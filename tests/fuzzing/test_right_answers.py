import signal
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest

from fuzz import graphs, programs
from fuzz.programs import trial
from fuzz.recipes import Recipe, shrink
from tensorkiln.backends.cpu.kernels import selection
from tensorkiln.codegen import loops as k


@pytest.mark.parametrize(("part", "count"), [(graphs, 100), (programs, 200)], ids=["graphs", "programs"])
def test_the_answers_are_right(part, count, capsys):
    assert list(part.run(range(count))) == []
    totals = capsys.readouterr().out
    labels = "for this CPU", "for AVX-512", "for NEON", "on several threads", "for several sizes", "an open size of 0"
    assert all(label in totals for label in labels)


def test_a_miscompilation_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(selection, "_kernels", OrderedDict())  # so that no other test meets the faulty ones
    monkeypatch.setattr(k, "fma", lambda a, b, total: total - a * b)

    def fails(recipe):
        return trial.trial(recipe).fault is not None

    found = next(recipe for recipe in map(Recipe, range(50)) if len(trial.places(recipe)) > 3 and fails(recipe))
    small = shrink(found, fails, trial.places)
    assert fails(small)
    sizes = [sum(1 for _ in trial.program_of(recipe).computation.walk()) for recipe in (small, found)]
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize(("at_end", "offset"), [(True, 100), (False, -1)])
def test_a_step_outside_a_guarded_buffer_ends_the_process(at_end, offset):
    script = f"""if True:
        from fuzz.guard_pages import GuardedMemory, spread
        from fuzz.processes import HERE
        memory = GuardedMemory(HERE, spread([5, 100, 5], {at_end}), 7)
        print(set(memory.read(1)), flush=True)
        HERE.read(memory.addresses[1] + {offset}, 1)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, timeout=600
    )
    assert (done.stdout, done.returncode) == (b"{7}\n", -signal.SIGSEGV)

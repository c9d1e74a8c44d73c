"""Long schedules: their sections, and the polls between their steps."""

import time

import numpy as np
import pytest
from support.backend_testing import run_natively, traced

from fuzz.programs.trial import trial
from fuzz.recipes import Recipe
from tensorkiln import errors, hlo
from tensorkiln.backends import disk_cache
from tensorkiln.backends.cpu import entry, sections
from tensorkiln.hlo.passes import sharing


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setattr(disk_cache, "_users_folder", lambda: None)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_in_tiny_sections_with_shared_kernels(monkeypatch, seed):
    monkeypatch.setattr(sections, "MAX_STEPS", 1 + seed % 5)
    monkeypatch.setattr(sharing, "_MAX_PIECES", 1)
    monkeypatch.setattr(sharing, "_MIN_VARIANTS", 2)
    assert trial(Recipe(seed)).fault is None


def test_a_poll_between_kernels_never_leaves_a_variable_half_updated(monkeypatch):
    monkeypatch.setattr(entry, "_STRAIGHT_CYCLES_BETWEEN_POLLS", 1)

    def update(ref, x):
        hlo.store(ref, hlo.dynamic_update_slice(hlo.load(ref) + 1, x, [0]))
        return hlo.reduce_sum(hlo.load(ref), [0])

    variable = np.zeros(300, np.float32)
    with pytest.raises(errors.DeadlineExceededError):
        run_natively(traced(update, "ref f32[300]", "f32[1]"), [variable, np.float32([7])], time.monotonic())
    assert variable[:2].tolist() in ([0, 0], [7, 1])

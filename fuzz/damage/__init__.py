"""Damages copies of models, and requires each to run, or to raise an OpError that says where the fault is."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuzz.damage import edits, files, keras_files
from fuzz.damage.trials import Copy, Model, attempt
from fuzz.isolation import Crash, isolated

SEEDS = range(10_000)

# A lowering is the same on every engine, and the dataflow engine gets through most copies without LLVM.
_USES = {"dataflow": 6, "auto": 2, "compiled": 2, "inspect": 3, "export": 1}


def damaged(seed: int, models: Sequence[Model], single_ops: Sequence[Sequence[Model]]) -> Copy:
    """Every other seed takes a whole model, and the rest a graph of one op."""
    chance = random.Random(seed)
    (use,) = chance.choices(list(_USES), list(_USES.values()))
    if seed % 2:
        model, damage = edits.edited(chance.choice(chance.choice(single_ops)), chance)
        return Copy(seed, use, replace(model, feeds=edits.some_constants(model, chance)), damage)
    original = chance.choice(models)
    if original.entry.endswith(".pbtxt") or chance.random() < 0.25:
        model, name, damage = files.damaged(original, chance)
        return Copy(seed, use, model, damage, original if files.has_checksums(name) else None)
    editor = keras_files if original.entry.endswith(keras_files.SUFFIXES) else edits
    return Copy(seed, use, *editor.edited(original, chance))


def run(seeds: range) -> Iterator[str]:
    from fuzz.damage import originals  # Not above, since each child process would import TensorFlow.

    models, single_ops = originals.models(), originals.single_ops()
    outcomes: Counter[str] = Counter()
    for copy, outcome in isolated(attempt, (damaged(seed, models, single_ops) for seed in seeds)):
        if isinstance(outcome, Crash):
            yield f"seed {copy.seed}, {copy.model.name} with {copy.damage}, on {copy.use}: {outcome.description}"
        outcomes["fault" if isinstance(outcome, Crash) else outcome] += 1
    print(f"{len(seeds)} copies of {len(models)} models and of graphs of {len(single_ops)} ops")
    for outcome, count in outcomes.most_common():
        print(f"{count:8} {outcome}")

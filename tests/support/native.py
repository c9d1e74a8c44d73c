"""Marks the tests that run an op as native code, where no row of a table can: it has state or takes a function.

    @native("CountUpTo")
    def test_count_up_to(): ...

`twins` then compiles the first program that holds each such op, and the test fails unless one was compiled.
`tests/ops/test_native.py` checks that every op with a lowering has a mark or a native row.
"""

from contextlib import contextmanager

import pytest

from fuzz.checked_backend import CheckedBackend
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.ops.registry import OpDef

_lowered = set()  # the running test's marked ops that have been lowered, but not yet compiled


def native(*names):
    return pytest.mark.native(*names)


def native_params(cases):
    """Marks parameters that start with their ops' names: "XlaPad", or "XlaConv, XlaConvV2: with groups"."""
    return [pytest.param(case, marks=native(*case.partition(":")[0].split(", "))) for case in cases]


def is_awaited():
    """Tells whether the program that has just been lowered must be native code."""
    return bool(_lowered)


@contextmanager
def expecting_native(names):
    """Fails unless each of the ops is lowered into a program that the CPU backend compiles."""
    missing, invoke = set(names), OpDef.invoke

    def watched_invoke(definition, function, *arguments):
        results = invoke(definition, function, *arguments)
        if function is definition.lower and definition.name in missing:
            _lowered.add(definition.name)
        return results

    def watched(compile):
        def watched_compile(*arguments, **options):
            missing.difference_update(_lowered)
            _lowered.clear()
            return compile(*arguments, **options)

        return watched_compile

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpDef, "invoke", watched_invoke)
        for backend in (CpuBackend, CheckedBackend):
            patch.setattr(backend, "compile", watched(backend.compile))
        try:
            yield
        finally:
            _lowered.clear()
    assert not missing, f"no native program held {sorted(missing)}"

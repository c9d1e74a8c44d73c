import pytest
from support.native import expecting_native


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    names = [name for mark in item.iter_markers("native") for name in mark.args]
    if not names:
        return (yield)
    with expecting_native(names):
        return (yield)

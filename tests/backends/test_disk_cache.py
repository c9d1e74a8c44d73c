import errno
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from support import large_graphs

import tensorkiln
from tensorkiln.backends import disk_cache
from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.bridge import lowering

NAME = disk_cache._name(disk_cache.key("an entry"), "cpu")


def fetch(what, content):
    return DiskCache().fetch(disk_cache.key(what), ["cpu"], what, lambda: content)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fetch("an entry", b"old")
    return tmp_path / "tensorkiln"


def fetched():
    return fetch("an entry", b"new")


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


def test_a_sound_entry_is_used(folder):
    assert fetched() == b"old"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"old", b"odd")),
        replace_with(os.mkfifo),
        replace_with(os.mkdir),
        replace_with(lambda path: path.symlink_to("/dev/zero")),
        lambda path: (path.unlink(), path.parent.rmdir(), path.parent.touch()),
    ],
)
def test_a_damaged_entry_is_built_again(folder, damage):
    damage(folder / NAME)
    assert fetched() == b"new"


def test_an_entry_under_another_name_is_not_used(folder):
    (folder / NAME).rename(folder / disk_cache._name(disk_cache.key("another"), "cpu"))
    assert fetch("another", b"new") == b"new"


@pytest.mark.parametrize("mode", [0o720, 0o702, 0o1777])
@pytest.mark.parametrize("name", [".", NAME])
def test_what_others_can_write_is_not_loaded(folder, name, mode):
    (folder / name).chmod(mode)
    assert fetched() == b"new"


def test_what_another_user_owns_is_not_loaded(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert fetched() == b"new"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_leaves_nothing_behind(folder, monkeypatch, number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert fetched() == b"old"
    assert fetch("another", b"new") == b"new"
    assert os.listdir(folder) == [NAME]


def test_the_folder_is_trimmed(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 40_000)
    monkeypatch.setattr(disk_cache, "_WRITES_BETWEEN_TRIMS", 1)
    for number in range(30):
        fetch(str(number), bytes(4000))
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 40_000


def test_nothing_is_written_where_others_can_write(folder):
    folder.chmod(0o777)
    fetch("another", b"new")
    assert os.listdir(folder) == [NAME]


def refuse_writes(folder, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.EROFS, "read-only")

    shutil.rmtree(folder)
    monkeypatch.setattr(tempfile, "mkstemp", fail)


@pytest.mark.parametrize(
    ("spoil", "is_repaired"),
    [
        (lambda folder, _: [path.write_bytes(path.read_bytes()[:-9]) for path in folder.iterdir()], True),
        (lambda folder, _: [path.chmod(0o666) for path in folder.iterdir()], True),
        (lambda folder, _: folder.chmod(0o777), False),
        (refuse_writes, False),
    ],
)
def test_a_request_is_recalled_only_from_a_sound_cache(folder, tmp_path, monkeypatch, spoil, is_repaired):
    path, expected = large_graphs.write(tmp_path / "graph.pb", "chain", 10)
    lowerings, lower = [], lowering.lower_open
    monkeypatch.setattr(lowering, "lower_open", lambda *given: lowerings.append(1) or lower(*given))

    def is_recalled():
        lowerings.clear()
        np.testing.assert_allclose(tensorkiln.load(path).run("y:0", {"x:0": large_graphs.X}), expected)
        return not lowerings

    assert [is_recalled(), is_recalled()] == [False, True]
    spoil(folder, monkeypatch)
    assert [is_recalled(), is_recalled()] == [False, is_repaired]


def test_processes_share_a_folder_while_one_of_them_can_write_no_file(folder, tmp_path):
    path, expected = large_graphs.write(tmp_path / "graph.pb", "layers", 30)
    script = f"""
import resource, sys, numpy, tensorkiln
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
y = tensorkiln.load({str(path)!r}).run("y:0", {{"x:0": {large_graphs.X.tolist()}}})
numpy.testing.assert_allclose(y, {expected.tolist()}, atol=1e-5)
"""
    children = [subprocess.Popen([sys.executable, "-Bc", script, str(size)]) for size in (100, 1 << 30, 1 << 30)]
    assert [child.wait(600) for child in children] == [0, 0, 0]
    assert len(names := os.listdir(folder)) > 1 and not any(name.startswith("tmp") for name in names)

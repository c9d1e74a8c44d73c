"""NAME.weights: its format, what NAME_open refuses, and how the three files are replaced."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from support.backend_testing import traced
from support.export_testing import HERE, Linked, OpenFailed, export_computation, needs, static_program

from tensorkiln.errors import OpError
from tensorkiln.export import building, writing
from tensorkiln.export.weights_file import WeightsFile

pytestmark = needs("cc")

SIZE = 100_001  # The reader takes two chunks, and the second is short.
ADD = traced(lambda x, w: x + w, f"f32[{SIZE}]", f"weight f32[{SIZE}]")
W = np.arange(SIZE, dtype=np.float32)


def test_the_format_is_the_one_that_the_manual_specifies():
    content = b"".join(WeightsFile([np.array([1, -2], np.float32), np.array(7, np.int8)], "a program").pieces())
    data = bytes.fromhex("0000803f000000c0").ljust(64, b"\0") + b"\7".ljust(64, b"\0")
    assert content[:32] == b"TKWEIGHT" + struct.pack("<IIQQ", 1, zlib.crc32(data), 128, 0)
    assert content[32:64].hex() == "a289d1d7107f5356365fc36e7e0caa9e898af2a625a1effc9cd114195f6e3f25"
    assert content[64:] == data


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    linked = Linked(export_computation(ADD, [None, W], tmp_path_factory.mktemp("sound")))
    return linked, linked.weights.read_bytes()


@pytest.fixture
def linked(exported, tmp_path):
    linked, content = exported
    linked.weights = tmp_path / "100%s é.weights"
    linked.weights.write_bytes(content)
    return linked


def flipped(place):
    return lambda content: content[:place] + bytes([content[place] ^ 4]) + content[place:][1:]


def test_a_sound_file_may_have_any_name(linked):
    np.testing.assert_array_equal(linked({"0": W})[0]["0"], 2 * W)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "is not a tensorkiln weights file"),
        (flipped(0), "is not a tensorkiln weights file"),
        (flipped(8), "has the format version 5, but this object reads version 1"),
        *((flipped(place), "does not match this object") for place in (12, 16, 24, 63)),
        *((flipped(place), "is damaged: its checksum is wrong") for place in (64, 300_000, -1)),
        (lambda content: content[:40], "is damaged: it is truncated"),
        (lambda content: content[:-1], "is damaged: it is truncated"),
        (lambda content: content + b"\0", "is damaged: it is too long"),
    ],
)
def test_damage_is_refused(linked, damage, message):
    linked.weights.write_bytes(damage(linked.weights.read_bytes()))
    with pytest.raises(OpenFailed, match=f"100%s é.weights' {message}"):
        linked()


@pytest.mark.parametrize(("name", "message"), [("absent", "No such file"), (".", "Is a directory")])
def test_a_path_that_cannot_be_read(linked, tmp_path, name, message):
    linked.weights = tmp_path / name
    with pytest.raises(OpenFailed, match=f"cannot be read: {message}"):
        linked()


@pytest.mark.parametrize(
    ("computation", "weights"),
    [(ADD, W + 1), (traced(lambda x, w: x * w, f"f32[{SIZE}]", f"weight f32[{SIZE}]"), W)],
    ids=["other weights", "another program"],
)
def test_another_export_s_file_is_refused(linked, tmp_path, computation, weights):
    linked.weights = export_computation(computation, [None, weights], tmp_path) / "model.weights"
    with pytest.raises(OpenFailed, match="comes from another export"):
        linked()


@pytest.fixture(scope="module")
def old_and_new():
    programs = (static_program(traced(lambda x: -x, f"f32[{size}]"), [None]) for size in (1, 2))
    return [building.build(program, "model", HERE) for program in programs]


@pytest.mark.parametrize("renames", [1, 2])
def test_an_export_that_stops_between_two_files_does_not_open(tmp_path, old_and_new, monkeypatch, renames):
    old, new = old_and_new
    writing.write_together(tmp_path, old)
    allowed = [os.replace] * renames
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(Path, "replace", lambda source, target: allowed.pop()(source, target))
        writing.write_together(tmp_path, new)
    with pytest.raises(OpenFailed, match="does not match"):
        Linked(tmp_path)()


def test_a_folder_in_a_file_s_place_stops_all_three(tmp_path, old_and_new):
    (tmp_path / "model.h").mkdir()
    with pytest.raises(OpError, match=r"model\.h', which is not a regular file"):
        writing.write_together(tmp_path, old_and_new[0])
    assert os.listdir(tmp_path) == ["model.h"]

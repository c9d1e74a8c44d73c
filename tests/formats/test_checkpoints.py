import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tensorkiln import dtypes, errors
from tensorkiln.formats import checkpoints, latest, messages
from tensorkiln.formats.table import read_table, write_table
from tensorkiln.support import files
from tensorkiln.support.encoding import checksum, varints

VALUES = {
    **{dtypes.name(dtype): np.array([[1, 0, 77]]).astype(dtype) for dtype in dtypes.PLAIN},
    "strings": np.array([[b"", b"a\0"], [b"x" * 300, b"\xff"]], object),
    "scalar/é": np.array(2.5),
    "empty": np.zeros((0, 3), np.int32),
}


def assert_holds(checkpoint, values):
    assert sorted(checkpoint) == sorted(values)
    for name, value in values.items():
        np.testing.assert_array_equal(checkpoint[name], value, strict=True)


def save_v2(prefix, values):
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=list(values), shape_and_slices=[""] * len(values), tensors=[*values.values()]
    )


def test_reads_what_tensorflow_writes(tmp_path):
    save_v2(tmp_path / "c", VALUES)
    assert_holds(checkpoints.read(tmp_path / "c"), VALUES)


def test_tensorflow_reads_what_is_written(tmp_path):
    latest.save(tmp_path / "c", VALUES)
    types = [tf.as_dtype(value.dtype) for value in VALUES.values()]
    restored = tf.raw_ops.RestoreV2(
        prefix=str(tmp_path / "c"), tensor_names=list(VALUES), shape_and_slices=[""] * len(VALUES), dtypes=types
    )
    assert_holds({name: np.asarray(tensor.numpy()) for name, tensor in zip(VALUES, restored)}, VALUES)


def test_slices_in_shards(tmp_path):
    whole = np.arange(20_000 * 2, dtype=np.int32).reshape(-1, 2)
    for shard, (start, stop) in enumerate([(0, 70), (70, 9000), (9000, 20_000)]):
        spec, part = [f"20000 2 {start},{stop - start}:-"], [whole[start:stop]]
        tf.raw_ops.SaveV2(prefix=f"{tmp_path}/part{shard}", tensor_names=["w"], shape_and_slices=spec, tensors=part)
        old = f"{tmp_path}/v1-0000{shard}-of-00003"
        tf.raw_ops.SaveSlices(filename=old, tensor_names=["w"], shapes_and_slices=spec, data=part)
    parts = [f"{tmp_path}/part{shard}" for shard in range(3)]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=f"{tmp_path}/v2", delete_old_dirs=False)
    for name in ("v2", "v2.index", "v1", "v1-?????-of-00003"):
        assert_holds(checkpoints.read(latest.find(tmp_path / name)), {"w": whole})
    (tmp_path / "v1-00001-of-00003").unlink()
    with pytest.raises(errors.DataLossError, match="the slices of 'w' do not add up"):
        checkpoints.read(tmp_path / "v1")


def test_v1_of_several_dtypes(tmp_path):
    values = {name: VALUES[name] for name in ("float32", "float16", "int8", "int64", "bool", "complex64", "strings")}
    tf.raw_ops.Save(filename=str(tmp_path / "c"), tensor_names=list(values), data=list(values.values()))
    assert_holds(checkpoints.read(tmp_path / "c"), values)


@pytest.mark.parametrize("name", ["c.index", "c.data-00000-of-00001", "v1"])
def test_no_damage_changes_a_value(tmp_path, name):
    values = {"w": np.arange(6, dtype=np.float32), "words": np.array([b"ab", b"c"], object)}
    save_v2(tmp_path / "c", values)
    tf.raw_ops.Save(filename=str(tmp_path / "v1"), tensor_names=list(values), data=list(values.values()))
    good, refused = (tmp_path / name).read_bytes(), 0
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 0x81]) + good[at + 1 :]):
            (tmp_path / name).write_bytes(damaged)
            try:
                assert_holds(checkpoints.read(checkpoints.prefix_of(tmp_path / name)), values)
            except errors.DataLossError as error:
                assert name in str(error)
                refused += 1
    assert refused > len(good)


def test_a_folder_means_its_latest_checkpoint(tmp_path):
    for name in ("c-9", "c-10"):
        save_v2(tmp_path / name, {"w": np.array(1)})
    with pytest.raises(errors.InvalidArgumentError, match="several checkpoints: 'c-10', 'c-9'"):
        latest.find(tmp_path)
    (tmp_path / "checkpoint").write_text(
        'model_checkpoint_path: "D:\\\\runs\\\\c-9"\r\nall_model_checkpoint_paths: "x"'
    )
    assert latest.find(tmp_path) == tmp_path / "c-9"


def test_overwriting_leaves_a_whole_checkpoint_at_every_moment(tmp_path, monkeypatch):
    old, new, seen = {"w": np.array([1.0])}, {"w": np.array([2.0, 3.0])}, []
    latest.save(tmp_path / "c", old)

    def replace_and_look(source, target):
        os.replace(source, target)
        seen.append(tf.train.load_variable(str(tmp_path / "c"), "w").tolist())

    monkeypatch.setattr(Path, "replace", replace_and_look)
    latest.save(tmp_path / "c", new)
    assert seen == [[2.0, 3.0]] * 4
    assert sorted(os.listdir(tmp_path)) == ["c.data-00000-of-00001", "c.index", "checkpoint"]


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    latest.save(tmp_path / "c", VALUES)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(errors.ResourceExhaustedError, match="No space"):
        latest.save(tmp_path / "c", {"w": np.array(1)})
    assert_holds(checkpoints.read(tmp_path / "c"), VALUES)
    assert len(os.listdir(tmp_path)) == 3


def test_a_big_endian_checkpoint(tmp_path):
    values = {name: value for name, value in VALUES.items() if value.size} | {"complex64": np.array([1 - 2j], "c8")}
    save_v2(tmp_path / "c", values)
    entries, data = read_table((tmp_path / "c.index").read_bytes()), b""
    entries[b""] = messages.BundleHeaderProto(num_shards=1, endianness=1, version={"producer": 1}).SerializeToString()
    for name, value in values.items():
        if value.dtype == object:
            lengths = [len(string) for string in value.flat]
            fixed = np.array(lengths, ">u4").tobytes()
            rest = checksum(fixed).to_bytes(4, "big") + b"".join(value.flat)
            stored, crc = varints(*lengths) + rest, checksum(fixed, rest)
        else:
            stored = (value.view(np.uint16) if value.dtype == dtypes.BF16 else value).byteswap().tobytes()
            crc = checksum(stored)
        entry = messages.BundleEntryProto.FromString(entries[name.encode()])
        entry.offset, entry.crc32c = len(data), crc
        entries[name.encode()], data = entry.SerializeToString(), data + stored
    (tmp_path / "c.index").write_bytes(write_table(entries))
    (tmp_path / "c.data-00000-of-00001").write_bytes(data)
    assert_holds({name: np.asarray(tf.train.load_variable(str(tmp_path / "c"), name)) for name in values}, values)
    assert_holds(checkpoints.read(tmp_path / "c"), values)


KILLED_SAVE = """
import os, pathlib, signal, sys
import numpy as np
from tensorkiln.formats import latest

renames_left = int(sys.argv[2])
def replace(source, target):
    global renames_left
    if not renames_left:
        os.kill(os.getpid(), signal.SIGKILL)
    renames_left -= 1
    os.replace(source, target)
pathlib.Path.replace = replace
latest.save(pathlib.Path(sys.argv[1]), {"w": np.array(2)})
"""


@pytest.mark.parametrize(("killed", "renames"), [*(("a", n) for n in range(4)), *(("b", n) for n in range(3))])
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, killed, renames):
    latest.save(tmp_path / "a", {"w": np.array(1)})
    (tmp_path / "foreign.data-00000-of-00001").touch()
    done = subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path / killed, str(renames)], timeout=120)
    assert done.returncode == -signal.SIGKILL
    whole = {index.stem: dict(checkpoints.read(index.with_suffix(""))) for index in tmp_path.glob("*.index")}
    assert latest.find(tmp_path) == tmp_path / "a"
    latest.save(tmp_path / "c", {})
    for name, values in whole.items():
        assert_holds(checkpoints.read(tmp_path / name), values)
    expected = [*whole, *whole, "c", "c", "checkpoint", "foreign"]
    assert sorted(name.split(".")[0] for name in os.listdir(tmp_path)) == sorted(expected)


def test_a_save_leaves_the_files_of_a_living_writer(tmp_path):
    (tmp_path / ".0123456789abcdef.tmp").touch()
    with files.replacing(tmp_path / "other") as file:
        assert not (tmp_path / ".0123456789abcdef.tmp").exists()
        file.write(b"whole")
        latest.save(tmp_path / "c", VALUES)
    assert (tmp_path / "other").read_bytes() == b"whole"


def test_overwriting_removes_the_old_shards(tmp_path):
    parts = [str(tmp_path / name) for name in "ab"]
    for part in parts:
        save_v2(part, {part: np.array(1)})
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=f"{tmp_path}/c", delete_old_dirs=False)
    latest.save(tmp_path / "c", VALUES)
    assert sorted(os.listdir(tmp_path)) == ["c.data-00000-of-00001", "c.index", "checkpoint"]

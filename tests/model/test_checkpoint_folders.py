"""Which checkpoint a path stands for, and what `save_checkpoint` makes of its folder."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, product, tf1, write_graph, write_saved_model

import tensorkiln
from tensorkiln import errors
from tensorkiln.formats import latest


def write_steps(folder, *steps, name="model.ckpt", **options):
    """Saves checkpoints in which the variable w holds the step."""
    with tf.Graph().as_default(), tf1.Session() as session:
        w, saver = tf1.get_variable("w", initializer=0.0), tf1.train.Saver()
        for step in steps:
            session.run(w.initializer, {w.initializer.inputs[1]: step})
            saver.save(session, str(folder / name), step, **options)
    return folder


def loaded_step(path, **options):
    (value,) = tensorkiln.load(path, **options).variables.values()
    return value.flat[0]


def train_and_save(path, prefix, step):
    model = tensorkiln.load(path)
    ((name, value),) = model.variables.items()
    model.variables[name] = np.full_like(value, step)
    model.save_checkpoint(prefix)


def remove(folder, *patterns):
    for pattern in patterns:
        for path in list(folder.glob(pattern)):
            path.unlink()


def name_in_state_file(folder, path):
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{path}"\n')


def with_graph_def(folder):
    write_steps(folder, 100, write_meta_graph=False)
    write_graph(folder / "graph.pbtxt", lambda: (tf1.get_variable("w", initializer=0.0), tf1.train.Saver()))


FOLDERS = {
    "one step": lambda folder: write_steps(folder, 100),
    "several steps": lambda folder: write_steps(folder, 100, 200),
    "no state file": lambda folder: remove(write_steps(folder, 100), "checkpoint"),
    "stray graphs": lambda folder: remove(write_steps(folder, 100, 200), "checkpoint", "*100.[di]*"),
    "a frozen graph too": lambda folder: write_graph(write_steps(folder, 100) / "frozen.pb", lambda: product(WEIGHTS)),
    "moved": lambda folder: write_steps(folder.with_name("old"), 100, 200).rename(folder),
    "GraphDef": with_graph_def,
    "SavedModel": write_saved_model,
    "versions": lambda folder: write_saved_model(folder / "7"),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_loads_what_was_last_saved_to_it(tmp_path, kind):
    FOLDERS[kind](folder := tmp_path / "run")
    for step, name in [(300, "model.ckpt-300"), (400, 'é "1"'), (500, "model.ckpt-300")]:
        train_and_save(folder, folder / name, step)
        assert loaded_step(folder) == step
        assert tf.train.latest_checkpoint(str(folder)) == str(folder / name)
    assert loaded_step(folder.rename(tmp_path / "moved")) == 500


def test_whatever_was_written_last_holds_a_saved_model_s_values(tmp_path):
    folder = write_saved_model(tmp_path / "1")
    own = folder / "variables" / "variables"
    for step, prefix in [(1, own), (2, folder / "c"), (1, own), (3, tmp_path / "c"), (4, folder / "c")]:
        train_and_save(tmp_path, prefix, step)
        assert loaded_step(tmp_path) == step
    assert loaded_step(folder / "saved_model.pb") == loaded_step(folder, checkpoint=folder) == 4
    assert not (folder / "variables" / "checkpoint").exists()
    write_saved_model(folder)
    assert loaded_step(tmp_path) == loaded_step(folder) == 0


def test_tensorflow_s_state_file_does_not_change_a_saved_model(tmp_path):
    write_steps(write_saved_model(tmp_path), 100)
    assert loaded_step(tmp_path) == 0


def test_a_checkpoint_manager_carries_on(tmp_path):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(1))
    first = tf.train.CheckpointManager(checkpoint, tmp_path, 5).save()
    latest.save(tmp_path / "ours", {})
    assert tf.train.CheckpointManager(checkpoint, tmp_path, 5).checkpoints == [first, str(tmp_path / "ours")]


def test_a_state_file_that_is_a_link_a_folder_or_damaged(tmp_path):
    (tmp_path / "blob").write_bytes(b"\xff{")
    (tmp_path / "checkpoint").symlink_to("blob")
    latest.save(tmp_path / "c", {})
    assert (latest.recorded_in(tmp_path), (tmp_path / "blob").read_bytes()) == ([tmp_path / "c"], b"\xff{")
    (tmp_path / "inner" / "checkpoint").mkdir(parents=True)
    latest.save(tmp_path / "inner" / "c", {})
    assert latest.find(tmp_path / "inner") == tmp_path / "inner" / "c"


@pytest.mark.parametrize("gone", ["*100.[di]*", "*100.index", "*100.data*"])
@pytest.mark.parametrize("name", ["model.ckpt-100", "model.ckpt-100.meta", "model.ckpt-100.index"])
def test_no_other_step_stands_in_for_a_missing_one(tmp_path, name, gone):
    remove(write_steps(tmp_path, 100, 200), gone)
    with pytest.raises(errors.NotFoundError, match=r"model\.ckpt-100\.(index|data)"):
        tensorkiln.load(tmp_path / name)


@pytest.mark.parametrize("name", ["graph", "resnet-50"])
def test_a_graph_that_was_saved_once_takes_the_latest(tmp_path, name):
    write_steps(tmp_path, 100, 200, name="resnet-50")
    (tmp_path / "resnet-50-100.meta").rename(tmp_path / f"{name}.meta")
    assert loaded_step(tmp_path / f"{name}.meta") == 200


@pytest.mark.parametrize("named", ["model.ckpt-200", "{}/model.ckpt-200", "/old/model.ckpt-200", "best/model.ckpt-100"])
def test_a_state_file_that_names_a_missing_checkpoint(tmp_path, named):
    name_in_state_file(write_steps(tmp_path, 100), named.format(tmp_path))
    for path, checkpoint in (tmp_path, None), (tmp_path / "model.ckpt-100.meta", tmp_path):
        with pytest.raises(errors.NotFoundError, match=f"{named[-14:]}.* is missing"):
            tensorkiln.load(path, checkpoint=checkpoint)
    assert loaded_step(tmp_path, checkpoint=tmp_path / "model.ckpt-100") == 100


@pytest.mark.parametrize("start", ["best/", "./best/", "best\\\\", "{}/best/", "/gone/best/", "D:\\\\run\\\\best\\\\"])
def test_a_state_file_that_names_a_checkpoint_in_a_subfolder(tmp_path, start):
    train_and_save(write_steps(tmp_path, 100), tmp_path / "best" / "model.ckpt-100", 7)
    name_in_state_file(tmp_path, start.format(tmp_path) + "model.ckpt-100")
    assert loaded_step(tmp_path) == 7


def test_a_copied_folder_keeps_its_own_values(tmp_path):
    copy = shutil.copytree(original := write_steps(tmp_path / "run", 100), tmp_path / "copy")
    train_and_save(original, original / "model.ckpt-100", 7)
    assert loaded_step(copy) == 100
    (original / "checkpoint").unlink()  # Now the path can only have been written on purpose.
    assert loaded_step(copy) == 7


@pytest.mark.parametrize("use_resource", [True, False])
def test_tensorflow_restores_quantized_variables(tmp_path, use_resource):
    kinds = [tf.qint8, tf.quint8, tf.qint32, tf.uint8]  # TensorFlow cannot assign the 16-bit ones.
    with tf.Graph().as_default(), tf1.Session() as session:
        saved = {
            x.name: tf1.Variable(tf.constant(np.ones(2, x.as_numpy_dtype), x), name=x.name, use_resource=use_resource)
            for x in kinds
        }
        session.run(tf1.global_variables_initializer())
        (saver := tf1.train.Saver()).save(session, str(tmp_path / "old"))
        model = tensorkiln.load(tmp_path)
        for name in saved:
            model.variables[name] = [3, 127]
        model.save_checkpoint(tmp_path / "new")
        saver.restore(session, str(tmp_path / "new"))
        assert [x.tolist() for x in session.run(list(saved.values()))] == [[3, 127]] * len(kinds)
    assert tensorkiln.load(tmp_path).run("quint8/Read/ReadVariableOp:0" if use_resource else "quint8/read:0")[1] == 127


def test_tensorflow_restores_a_quantized_object(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(tf.constant([1, 200], tf.quint8))
    tf.saved_model.save(module, str(tmp_path))
    train_and_save(tmp_path, tmp_path / "variables" / "variables", 9)
    assert tf.saved_model.load(str(tmp_path)).w.numpy().tolist() == [9, 9]


def test_a_variable_that_could_not_be_restored_is_not_left_out(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(tf.cast([1.0], tf.dtypes.experimental.float8_e5m2))
    tf.saved_model.save(module, str(tmp_path))
    with pytest.raises(errors.UnimplementedError, match=r"cannot save 'w/.*float8_e5m2"):
        tensorkiln.load(tmp_path).save_checkpoint(tmp_path / "variables" / "variables")

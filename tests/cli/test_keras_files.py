"""Each command takes a Keras file."""

import re

import pytest
from support.keras_files import write_dense


@pytest.mark.parametrize(
    ("arguments", "code", "shown"),
    [
        (["inspect"], 0, r"Keras HDF5.*serving_default.*dense/kernel"),
        (["run", "--input", "inputs=[[0, 0, 1]]"], 0, r"dense.*7.*11"),
        (["bench", "--seconds", "0.01"], 0, "Keras HDF5"),
        (["bench", "--seconds", "0.01", "--compare"], 1, r"model\.export"),
        (["compile", "--cache", "cache"], 0, "serving_default"),
        (["export", "--name", "model", "--out", "exported", "--shape", "inputs=2,3"], 0, "^$"),
        (["inspect", "--html", "page.html"], 0, "^$"),
    ],
)
def test_commands(command, tmp_path, arguments, code, shown):
    found, *texts = command(arguments[0], write_dense(tmp_path / "model.h5"), *arguments[1:])
    assert found == code, texts
    assert re.search(shown, "".join(texts), re.DOTALL)

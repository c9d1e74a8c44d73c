"""Recognises a Keras file by its contents, and opens it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.files import config, weights
from tensorkiln.frontends.keras.files.archive import CONFIG, METADATA, WEIGHTS, Archive, Folder
from tensorkiln.frontends.keras.files.hdf5 import SIGNATURE, Hdf5File
from tensorkiln.frontends.keras.recognition import HDF5_SUFFIXES, is_unpacked
from tensorkiln.support import files
from tensorkiln.support.locks import cached_property


class KerasFile:
    """An open file with a model's architecture, its weights, or both."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.path, self._cleanup = path, cleanup
        self._file = cleanup.enter_context(files.opened(path))
        head = self._file.read(len(SIGNATURE))
        self._members: Archive | Folder | None = None
        # The name may mislead: before 2.13, Keras wrote HDF5 whatever it was.
        if head.startswith(b"PK") or (path.suffix == ".keras" and head != SIGNATURE):
            self.format, self._members = "Keras archive", Archive(self._file)
        elif head == SIGNATURE or path.suffix.lower() in HDF5_SUFFIXES:
            self.format = "Keras HDF5"
        else:
            self.format, self._members = "Keras JSON", Folder(path) if is_unpacked(path) else None

    @cached_property
    def hdf5(self) -> Hdf5File:
        file = self._members.open(WEIGHTS) if isinstance(self._members, Archive) else self._file
        return self._cleanup.enter_context(closing(Hdf5File(file)))

    def own_weights(self) -> Path | None:
        """Names the file in which the weights are, unless the user gives another."""
        if isinstance(self._members, Folder):
            return self.path.with_name(WEIGHTS)
        return None if self.format == "Keras JSON" else self.path

    def verify_weights(self) -> None:
        if isinstance(self._members, Archive):
            self._members.verify(WEIGHTS)

    def architecture(self) -> bytes:
        if self._members:
            return self._members.read(CONFIG)
        if self.format == "Keras JSON":
            self._file.seek(0)
            return self._file.read()
        if (text := self.hdf5.text("", "model_config")) is None:
            raise InvalidArgumentError(
                "it holds no architecture, so it is a file of weights, or not from Keras",
                hint="load the JSON from `model.to_json()`, with this file as `checkpoint`",
            )
        return text.encode(errors="surrogateescape")

    def fact(self, name: str) -> str | None:
        """Returns the "keras_version" or the "backend" that wrote the file."""
        if self._members:
            return str(value) if (value := config.parse(self._members.read(METADATA)).get(name)) else None
        if self.format == "Keras HDF5":
            return self.hdf5.text("", name) or self.hdf5.text("model_weights", name)
        return None

    def vocabulary(self, location: str) -> list[str] | None:
        """Reads the words of the layer at `location`. Keras writes them in the system's own encoding."""
        wanted = f"assets/{location}/vocabulary.txt"
        for name in self._members.names() if self._members else ():
            if self._members and weights.location(name) == wanted:
                data = self._members.read(name)
                try:
                    text = data.decode()
                except UnicodeDecodeError:
                    text = data.decode("cp1252", errors="replace")
                return re.split(r"\r?\n", text.rstrip("\r\n"))
        return None


@contextmanager
def opened(path: Path) -> Iterator[KerasFile]:
    with ExitStack() as cleanup:
        yield KerasFile(path, cleanup)

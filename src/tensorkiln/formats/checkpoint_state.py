"""Reads and writes a folder's `checkpoint` file, which names its latest checkpoint and those before it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from tensorkiln.formats import messages
from tensorkiln.support import files
from tensorkiln.support.records import dataclass

FILE_NAME = "checkpoint"

# A comment, because TensorFlow refuses a field that it does not know.
_SUPERSEDES = b"# tensorkiln: supersedes the SavedModel's variables whose index has the SHA-256 digest "


class Record(NamedTuple):
    path: str  # as it is written: relative to the folder, or absolute on the machine that wrote it
    timestamp: float | None


@dataclass(frozen=True)
class CheckpointState:
    records: list[Record]  # the latest is the last
    last_preserved_timestamp: float = 0.0


def _text(folder: Path) -> bytes:
    if not (folder / FILE_NAME).is_file():
        return b""
    with files.opened(folder / FILE_NAME) as file:
        return file.read()


def read(folder: Path) -> CheckpointState:
    """Gives no records if there is no such file, or if it names no latest checkpoint."""
    if not (text := _text(folder)):
        return CheckpointState([])
    with files.decoding(folder / FILE_NAME):
        message = messages.parse_text(messages.CheckpointState, text)
    if not (latest := os.fsdecode(message.model_checkpoint_path)):
        return CheckpointState([])
    paths = list(map(os.fsdecode, message.all_model_checkpoint_paths))
    timestamps: dict[str, float] = dict(zip(paths, message.all_model_checkpoint_timestamps))
    ordered = [*(path for path in paths if path != latest), latest]
    return CheckpointState([Record(path, timestamps.get(path)) for path in ordered], message.last_preserved_timestamp)


def superseded_digest(folder: Path) -> str | None:
    """Reads the `supersedes` that the file was written with."""
    found = re.search(re.escape(_SUPERSEDES) + rb"(\w+)", _text(folder))
    return found[1].decode() if found else None


def write(folder: Path, state: CheckpointState, supersedes: str | None) -> None:
    """Replaces the file at once. A link is replaced itself, since it may lead into a cache that others share."""
    from google.protobuf import text_format

    paths, timestamps = [os.fsencode(x.path) for x in state.records], [x.timestamp for x in state.records]
    message = messages.CheckpointState(
        model_checkpoint_path=paths[-1],
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=[] if None in timestamps else timestamps,
        last_preserved_timestamp=state.last_preserved_timestamp,
    )
    # The comment comes last, because scripts take the latest checkpoint from the first line.
    comment = _SUPERSEDES + f"{supersedes}\n".encode() if supersedes else b""
    with files.temporary_in(folder) as temporary:
        temporary.write(text_format.MessageToString(message).encode() + comment)
        files.sync(temporary)
        Path(temporary.name).replace(folder / FILE_NAME)

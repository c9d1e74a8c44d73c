"""Lists a model's folder, and finds the SavedModels in it."""

from __future__ import annotations

from pathlib import Path

SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")


def entries(folder: Path) -> list[Path]:
    """Lists the folder, without the `._NAME` files in which macOS keeps the attributes of NAME."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("._"))


def saved_model_in(folder: Path) -> Path | None:
    return next((folder / name for name in SAVED_MODEL_NAMES if (folder / name).exists()), None)


def newest_version(folder: Path) -> Path | None:
    """Finds the subfolder with a SavedModel whose name is the highest number."""
    versions = [entry for entry in entries(folder) if entry.name.isdecimal() and saved_model_in(entry)]
    return max(versions, key=lambda entry: int(entry.name), default=None)


def variables_prefix(saved_model_folder: Path) -> Path:
    return saved_model_folder / "variables" / "variables"

"""Opens a model from its path and options. Unpickling a model opens it again in the same way."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError
from tensorkiln.frontends import read_source
from tensorkiln.model import changes, state
from tensorkiln.model.arguments import PathLike, checked_path, wrong_type
from tensorkiln.model.requests import RequestCache, only_op_errors
from tensorkiln.runtime.session import Session
from tensorkiln.support import collector
from tensorkiln.support.files import accessing, quoted
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import Target, usable_cpus


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load`, checked."""

    path: Path
    tags: list[str] | None
    checkpoint: Path | None
    engine: str
    device: str
    threads: int | None
    memory_limit: int | None
    custom_ops: Mapping[str, Callable[..., object]]
    cache: Path | None  # absolute
    folders: tuple[Path, ...] = ()  # absolute


def checked_cache(cache: PathLike | None) -> Path | None:
    """Gives the folder's absolute path. One that is missing or cannot be read only makes every look-up miss."""
    if cache is None:
        return None
    with accessing(folder := checked_path("cache", cache)):
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise InvalidArgumentError(f"the cache {quoted(folder)} must be a folder, but is a file")
        return folder.absolute()


def checked_folders(folders: Iterable[PathLike]) -> tuple[Path, ...]:
    """Gives the folders' absolute paths. They need not exist yet."""
    if isinstance(folders, str | bytes) or not isinstance(folders, Iterable):
        raise wrong_type("folders", folders, "a list of paths")
    paths = tuple(checked_path("a folder", folder).absolute() for folder in folders)
    for path in paths:
        with accessing(path):
            if os.path.exists(path) and not os.path.isdir(path):
                raise InvalidArgumentError(f"{quoted(path)} in `folders` must be a folder, but is a file")
    return paths


class LoadedModel(RequestCache):
    """A model with its state restored. A `Model` and its signatures share one, so one pickle loads the files once."""

    @collector.paused()
    def __init__(self, options: LoadOptions, target: Target | None = None) -> None:
        """Loads a model. One with a `target` serves only to fill the cache with programs for that CPU."""
        with only_op_errors():
            cache = DiskCache(options.cache, must_write=target is not None)
            source = read_source(options.path, options.tags, options.checkpoint, cache)
            assets = source.read_assets()
            assets.allow(options.folders, source.checkpoint)
            session = Session(
                source.graph,
                engine=options.engine,
                device=options.device,
                threads=options.threads,
                memory_limit=options.memory_limit,
                custom_ops=options.custom_ops,
                assets=assets,
                fingerprint=source.fingerprint,
                cache=cache,
                target=target,
            )
            super().__init__(source, session)
            self._checkpoint_digest = state.restore(self, options.threads or usable_cpus())
            state.initialize(self)
        # Keep the files that were found, or the process that unpickles might pick a newer version or checkpoint.
        checkpoint = source.checkpoint.absolute() if source.checkpoint and self._checkpoint_digest else None
        self._options = replace(options, path=source.path.absolute(), checkpoint=checkpoint)
        is_repeatable = not session.resources.unseeded_streams()
        self._versions_at_load = changes.versions(session.resources) if is_repeatable else None

    def file_digests(self) -> dict[str, str | None]:
        """Hashes each part of the model's files, by which unpickling notices a change."""
        return {
            "graph": self.source.fingerprint.digest,
            "checkpoint": self._checkpoint_digest,
            "assets": self.session.assets.digest(),
        }

    def __reduce__(self) -> tuple[object, ...]:
        resources, digests = self.session.resources, self.file_digests()
        if self._versions_at_load is None or changes.versions(resources) != self._versions_at_load:
            # A write may have been in a branch that was not taken, or have left the value as it was.
            fresh = _reload(replace(self._options, engine="dataflow", device="cpu"), digests)
            changed = changes.differences(resources, fresh.session.resources)
            fresh.close()
            if changed:
                raise FailedPreconditionError(
                    f"cannot pickle the model {quoted(self._options.path)}, whose state differs from what its files "
                    f"give: {', '.join(map(repr, changed[:5]))}",
                    hint="write the state with save_checkpoint, and pickle a model that is loaded from that",
                )
        return _reload, (self._options, digests)


def _reload(options: LoadOptions, digests: Mapping[str, str | None]) -> LoadedModel:
    model = LoadedModel(options)
    if changed := [part for part, digest in model.file_digests().items() if digest != digests[part]]:
        raise FailedPreconditionError(
            f"the files of the model {quoted(options.path)} have changed since it was loaded: its {changed[0]}"
        )
    return model

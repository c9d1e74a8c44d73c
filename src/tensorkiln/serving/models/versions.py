"""Decides which versions of one model to load, retry and retire. Only the manager's thread changes anything here."""

from __future__ import annotations

import logging
import math
import time
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from tensorkiln.errors import OpError
from tensorkiln.serving.config import ModelConfig
from tensorkiln.serving.models import storage
from tensorkiln.serving.models.servable import Servable
from tensorkiln.support.records import dataclass

_log = logging.getLogger("tensorkiln")
# Of the versions that have ended, which the status still lists.
_MAX_HISTORY = 32


class State(IntEnum):
    START = 10
    LOADING = 20
    AVAILABLE = 30
    UNLOADING = 40
    END = 50


class VersionStatus(NamedTuple):
    version: int
    state: State
    error: OpError | None


@dataclass(eq=False)
class Version:
    number: int
    path: Path
    state: State = State.START
    servable: Servable | None = None
    error: OpError | None = None  # of the last try
    failures: int = 0  # since its files last changed
    retry_at: float = math.inf
    tried_stamp: int | None = None
    seen_stamp: int | None = None

    def __str__(self) -> str:
        return f"version {self.number} at {self.path}"


class Versions:
    """The versions of one model. Any thread may read `available`, `newest` and `statuses`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.available: dict[int, Servable] = {}
        self.newest: Servable | None = None
        self.is_starting = True  # until its first load has ended
        self._config: ModelConfig | None = None
        self._on_disk: dict[int, Path] = {}
        self._versions: dict[Path, Version] = {}  # replaced, never changed
        self._complaint: str | None = None

    def statuses(self) -> list[VersionStatus]:
        """Lists the versions, the newest first. Of two folders with one number, the one that serves counts."""
        versions = sorted(self._versions.values(), key=lambda x: (-x.number, x.state is State.AVAILABLE))
        return list({x.number: VersionStatus(x.number, x.state, x.error) for x in versions}.values())

    def scan(self, config: ModelConfig, *, again: bool) -> None:
        """Looks at the disk. If that fails, all stays as it is."""
        if config == self._config and not again:
            return
        try:
            self._on_disk, self._config = storage.list_versions(self.name, config), config
            complaint = self._what_is_missing(config)
        except OpError as error:
            complaint = str(error)
        if complaint and complaint != self._complaint:
            _log.warning("%s", complaint)
        self._complaint = complaint
        for version in self.aspired():
            if version.error:
                # Files that are still being written are worth no try.
                previous, version.seen_stamp = version.seen_stamp, storage.stamp(version.path)
                if previous == version.seen_stamp != version.tried_stamp:
                    version.failures, version.retry_at = 0, 0

    def _what_is_missing(self, config: ModelConfig) -> str | None:
        if not self._on_disk:
            return (
                f"No versions of servable {self.name} found under base path {config.base_path}. "
                "Did you forget to name your leaf directory as a number (eg. '/1/')?"
            )
        if missing := sorted((config.specific or set()) - self._on_disk.keys()):
            return f"Version {missing[0]} of servable {self.name}, which the policy names, was not found"
        return None

    def aspired(self) -> list[Version]:
        """Lists the versions that the policy wants, the newest first. Broken ones do not count among the latest."""
        config, chosen = self._config, list[Version]()
        for number, path in self._on_disk.items():
            assert config
            if config.latest is not None and sum(x.error is None for x in chosen) == config.latest:
                break
            if config.specific is None or number in config.specific:
                if path not in self._versions:
                    self._versions = {**self._versions, path: Version(number, path)}
                chosen.append(self._versions[path])
        return chosen

    def next_to_load(self) -> Version | None:
        now = time.monotonic()
        return next((x for x in self.aspired() if not x.servable and (not x.error or x.retry_at <= now)), None)

    def next_retry(self) -> float:
        return min((x.retry_at for x in self.aspired() if x.error), default=math.inf)

    def failure(self) -> Version | None:
        """Returns the newest version that failed, if none is available."""
        return None if self.newest else next((x for x in self.aspired() if x.error), None)

    def publish(self, version: Version, servable: Servable) -> None:
        version.servable, version.error, version.failures = servable, None, 0
        self._route({**self.available, version.number: servable})
        version.state = State.AVAILABLE

    def retire(self, *, everything: bool = False) -> list[tuple[Version, Servable]]:
        """Takes out the versions that are no longer wanted. They stay while no wanted one could take over."""
        aspired = [] if everything else self.aspired()
        if self._on_disk and not everything and not any(x.servable for x in aspired):
            return []
        retired = [(x, x.servable) for x in self._versions.values() if x.servable and x not in aspired]
        for version in self._versions.values():
            if version not in aspired and version.state < State.UNLOADING:
                version.state, version.servable = State.UNLOADING if version.servable else State.END, None
        self._route({x.number: x.servable for x in aspired if x.servable})
        ended = [x for x in self._versions.values() if x.state is State.END and x not in aspired][:-_MAX_HISTORY]
        self._versions = {path: x for path, x in self._versions.items() if x not in ended}
        if everything:
            self._config, self._on_disk, self.is_starting = None, {}, True
        return retired

    def _route(self, available: dict[int, Servable]) -> None:
        self.available, self.newest = available, available[max(available)] if available else None

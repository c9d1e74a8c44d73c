"""Keeps the configured models loaded, on a thread of its own, and finds the version for each request."""

from __future__ import annotations

import gc
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, UnknownError
from tensorkiln.model import Model
from tensorkiln.serving.calls import Context, ModelSpec
from tensorkiln.serving.config import ModelConfig, missing_base_path
from tensorkiln.serving.models import storage
from tensorkiln.serving.models.loading import Loader
from tensorkiln.serving.models.servable import Servable
from tensorkiln.serving.models.versions import State, Version, Versions, VersionStatus
from tensorkiln.serving.options import Options
from tensorkiln.serving.status import code_of, detached

_log = logging.getLogger("tensorkiln")
# A few requests may wait for a model that has just been added, but never so many that they take all the threads.
_MAX_WAITERS, _MAX_WAIT_SECONDS = 2, 10.0
_SECONDS_BETWEEN_COLLECTIONS = 2.0


class _Unloading(NamedTuple):
    name: str
    version: Version
    model: Model
    in_use: weakref.ref[Servable]


class Manager:
    def __init__(self, configs: Mapping[str, ModelConfig], loader: Loader, options: Options) -> None:
        self._loader, self._options = loader, options
        # Both are replaced, never changed, so requests read them without the lock.
        self._configs: Mapping[str, ModelConfig] = {}
        self._models: dict[str, Versions] = {}
        self._changed = threading.Condition()
        self._generation = self._reconciled = 0  # of the configuration
        self._failures: dict[str, Version] = {}  # of the models that have no version available
        self._unloading: list[_Unloading] = []
        self._collect_at = 0.0
        self._waiters = threading.Semaphore(_MAX_WAITERS)
        self._wakeups: SimpleQueue[object] = SimpleQueue()  # which, unlike a lock, a weak reference's callback may use
        self._thread = threading.Thread(target=self._run, name="manager", daemon=True)
        self._adopt(configs)

    def start(self) -> None:
        """Loads the models, and returns once each has a version available. Raises if one never will."""
        self._thread.start()
        with self._changed:
            while not (self._reconciled and all(self._models[name].newest for name in self._configs)):
                self._require_no_failure(name for name, x in self._failures.items() if x.state is State.END)
                self._changed.wait()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def reload(self, configs: Mapping[str, ModelConfig], *, wait: bool) -> None:
        """Replaces the configuration, or raises and changes nothing. With `wait`, a new model that fails raises too."""
        with self._changed:
            for name, config in configs.items():
                self._check(name, config)
            added = configs.keys() - self._configs.keys()
            generation = self._adopt(configs)
            if wait:
                self._changed.wait_for(lambda: self._reconciled >= generation)
                self._require_no_failure(added & self._failures.keys())

    def find(self, spec: ModelSpec, context: Context) -> Servable:
        number = self._number(spec)
        if spec.name in self._configs:
            context.model, versions = spec.name, self._models[spec.name]
            if versions.is_starting:
                self._wait_for(versions, context)
            if servable := versions.newest if number is None else versions.available.get(number):
                return servable
        if not spec.name:
            raise InvalidArgumentError("ModelSpec has no name specified.")
        wanted = f"Latest({spec.name})" if number is None else f"Specific({spec.name}, {number})"
        raise NotFoundError(f"Servable not found for request: {wanted}")

    def statuses(self, spec: ModelSpec) -> list[VersionStatus]:
        number, versions = self._number(spec), self._models.get(spec.name)
        if found := [x for x in (versions.statuses() if versions else []) if number in (None, x.version)]:
            return found
        wanted = "any versions" if number is None else f"version {number}"
        raise NotFoundError(f"Could not find {wanted} of model {spec.name}")

    def all_statuses(self) -> dict[str, list[VersionStatus]]:
        return {name: versions.statuses() for name, versions in self._models.items()}

    def _number(self, spec: ModelSpec) -> int | None:
        if spec.label is None:
            return spec.version
        if (config := self._configs.get(spec.name)) and spec.label in config.labels:
            return config.labels[spec.label]
        raise InvalidArgumentError(f"Unrecognized servable version label: {spec.label}")

    def _wait_for(self, versions: Versions, context: Context) -> None:
        context.require_thread()
        timeout = min(context.time_left() or math.inf, _MAX_WAIT_SECONDS)
        if self._waiters.acquire(blocking=False):
            with self._changed:
                self._changed.wait_for(lambda: not versions.is_starting, timeout)
            self._waiters.release()

    def _check(self, name: str, config: ModelConfig) -> None:
        old = self._configs.get(name)
        if not (old and old.base_path == config.base_path) and not os.path.isdir(config.base_path):
            raise missing_base_path(name, config)
        for label, number in config.labels.items():
            before = old.labels.get(label) if old else None
            may_wait = before == number or (
                before is None and self._options.allow_version_labels_for_unavailable_models
            )
            if not (may_wait or (old and number in self._models[name].available)):
                raise FailedPreconditionError(
                    f"Request to assign label to version {number} of model {name}, "
                    "which is not currently available for inference"
                )

    def _adopt(self, configs: Mapping[str, ModelConfig]) -> int:
        for name in (name for name, config in configs.items() if config.asks_for_logging):
            _log.warning("The logging_config of %s has no effect", name)
        self._models = {name: Versions(name) for name in configs} | self._models
        self._configs = configs
        self._generation += 1
        self._wakeups.put(None)
        return self._generation

    def _require_no_failure(self, names: Iterable[str]) -> None:
        failed = {name: self._failures[name] for name in names}
        if causes := [f"{{name: {name} version: {x.number}}} due to error: {x.error}" for name, x in failed.items()]:
            raise UnknownError(f"{len(causes)} model(s) did not become available: {', '.join(causes)}")

    def _run(self) -> None:
        period = self._options.file_system_poll_wait_seconds
        while True:
            with self._changed:
                configs, models, generation = self._configs, self._models, self._generation
            for name in models.keys() - configs.keys():
                self._retire(models[name], everything=True)
            for name, config in configs.items():
                self._reconcile(models[name], config, polls=period > 0)
            self._close_unused()
            with self._changed:
                self._failures = {name: failure for name in configs if (failure := models[name].failure())}
                self._reconciled = generation
                self._changed.notify_all()
            times = [models[name].next_retry() for name in configs] + [self._collect_at for _ in self._unloading]
            wait = min(min(times, default=math.inf) - time.monotonic(), period if period > 0 else threading.TIMEOUT_MAX)
            with suppress(Empty):
                self._wakeups.get(timeout=max(wait, 0))

    def _reconcile(self, versions: Versions, config: ModelConfig, *, polls: bool) -> None:
        versions.scan(config, again=polls)
        while version := versions.next_to_load():
            self._load(
                versions, version, retries=0 if config.may_be_unversioned else self._options.max_num_load_retries
            )
        self._retire(versions)
        with self._changed:
            versions.is_starting = False
            self._changed.notify_all()

    def _load(self, versions: Versions, version: Version, retries: int) -> None:
        name, started = versions.name, time.monotonic()
        _log.info("Loading %s %s", name, version)
        version.state, version.tried_stamp = State.LOADING, storage.stamp(version.path)
        learnt = list({variant: None for servable in versions.available.values() for variant in servable.variants()})
        is_serving = any(model.newest for model in self._models.values()) and self._reconciled > 0
        try:
            versions.publish(version, self._loader.load(name, version.number, version.path, learnt, is_serving))
        except Exception as error:
            version.error, version.seen_stamp = detached(error), None
            version.failures += 1
            if version.failures > retries:
                version.state, version.retry_at = State.END, math.inf
            else:
                version.retry_at = time.monotonic() + self._options.load_retry_interval_micros / 1e6
            _log.error("Loading %s %s failed: %s: %s", name, version, code_of(version.error).name, version.error)
        else:
            seconds = time.monotonic() - started
            _log.info(
                "Successfully loaded servable version {name: %s version: %d} in %.2f s", name, version.number, seconds
            )

    def _retire(self, versions: Versions, *, everything: bool = False) -> None:
        for version, servable in versions.retire(everything=everything):
            in_use = weakref.ref(servable, self._wakeups.put)
            self._unloading.append(_Unloading(versions.name, version, servable.model, in_use))
            self._collect_at = time.monotonic() + _SECONDS_BETWEEN_COLLECTIONS

    def _close_unused(self) -> None:
        """Closes each retired version once its last request has ended."""
        if self._unloading and time.monotonic() >= self._collect_at:
            gc.collect()  # A request that was cancelled may have left a cycle.
            self._collect_at = time.monotonic() + _SECONDS_BETWEEN_COLLECTIONS
        for unused in [x for x in self._unloading if x.in_use() is None]:
            self._unloading.remove(unused)
            unused.model.close()
            if unused.version.state is State.UNLOADING:
                unused.version.state = State.END
            _log.info("Done unloading servable version {name: %s version: %d}", unused.name, unused.version.number)

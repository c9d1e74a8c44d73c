"""Loads a version without slowing those that are serving.

Compiling holds the GIL for seconds. So while anything serves, a process of low priority compiles into the disk cache,
and the server then finds the programs there.
"""

from __future__ import annotations

import hashlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field
from pathlib import Path

from tensorkiln.errors import OpError
from tensorkiln.formats.folders import saved_model_in
from tensorkiln.model import internals, load
from tensorkiln.serving import children, config
from tensorkiln.serving.config import BatchingParameters
from tensorkiln.serving.models import warmup
from tensorkiln.serving.models.servable import Servable, Variant
from tensorkiln.serving.options import Options
from tensorkiln.support import files, libc
from tensorkiln.support.records import dataclass

_EXTRAS = "assets.extra"
_NICENESS = 10
# How long a request may wait for the loading thread to give up the GIL. Python's default is 5 ms.
_SWITCH_SECONDS = 1e-4


@dataclass
class Loader:
    options: Options
    threads: int
    batching: BatchingParameters | None
    _compiled: set[int] = field(default_factory=set)  # hashes of the graphs and variants that are in the cache

    def load(self, name: str, version: int, path: Path, learnt: Sequence[Variant], is_serving: bool) -> Servable:
        """Loads, compiles and warms a version. `learnt` are the variants that its predecessors have served."""
        graph = _graph_digest(path)
        needed = {hash((graph, variant)) for variant in (None, *learnt)} if graph else set()
        if is_serving and self.options.device == "cpu" and not (needed and needed <= self._compiled):
            with suppress(OSError):  # Without another process, this one compiles.
                children.run(_fill_cache, self, name, version, path, learnt)
        with _yielding_often(), libc.large_blocks_mapped():
            servable = self._load(name, version, path, learnt)
        self._compiled |= needed
        return servable

    def _load(self, name: str, version: int, path: Path, learnt: Sequence[Variant]) -> Servable:
        options, batching = self.options, self.batching
        own_batching, requests = (path / _EXTRAS / x for x in ("batching_params.pbtxt", "tf_serving_warmup_requests"))
        if batching and options.enable_per_model_batching_parameters and os.path.exists(own_batching):
            batching = config.batching_parameters(own_batching)
        model = load(
            path,
            tags=options.saved_model_tags or None,
            engine=options.engine,
            device=options.device,
            threads=self.threads,
            memory_limit=options.memory_limit or None,
            cache=options.cache or None,
        )
        try:
            internals(model).session.assets.seal()
            servable = Servable(name, version, model, batching)
            warmup.compile_signatures(servable, learnt)
            if options.enable_model_warmup and os.path.exists(requests):
                warmup.replay(servable, requests, options)
        except Exception:
            model.close()
            raise
        return servable


def _fill_cache(loader: Loader, name: str, version: int, path: Path, learnt: Sequence[Variant]) -> None:
    os.nice(_NICENESS)
    logging.disable()
    with suppress(OpError):  # The server's own load reports it.
        loader._load(name, version, path, learnt)


def _graph_digest(path: Path) -> bytes | None:
    """Hashes a SavedModel's graph. A version that differs only in its weights needs no new program."""
    with files.accessing(path):
        graph = saved_model_in(path) if path.is_dir() else None
    if graph is None:
        return None
    with files.opened(graph) as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def _yielding_often() -> Iterator[None]:
    previous = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(previous)

"""A compiled program: its kernels' source, and what the host does to run them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.backends.gpu.kernels.phases import Gemm, Stop
from tensorkiln.backends.gpu.memory_map import CallLayout, Place


class KernelCall(NamedTuple):
    """The kernel's parameters are pointers to the blocks, and then the scalars."""

    name: str
    groups: int
    threads: int  # in each group
    blocks: Sequence[int]
    scalars: Sequence[np.int64]


class LibraryCall(NamedTuple):
    gemm: Gemm
    places: Sequence[Place]  # of the first elements of the left side, the right side and the result


Call: TypeAlias = KernelCall | LibraryCall


class Batch(NamedTuple):
    """Calls that the host need not wait for."""

    calls: Sequence[Call]


class Resumable(NamedTuple):
    """A kernel that is launched again for as long as it pauses."""

    call: KernelCall


class HostLoop(NamedTuple):
    """The predicate is in the record before it starts, and again after each pass through the body."""

    body: Sequence[HostStep]


class HostBranch(NamedTuple):
    branches: Sequence[Sequence[HostStep]]


HostStep: TypeAlias = Batch | Resumable | HostLoop | HostBranch


class LaunchPlan(NamedTuple):
    sources: Mapping[str, str]  # by name, which is a digest of the rest
    steps: Sequence[HostStep]
    stops: Sequence[Stop]  # what each status means, from 1 on
    layout: CallLayout

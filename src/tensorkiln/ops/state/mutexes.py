"""Mutexes, of which `tf.CriticalSection` is made.

A request runs one node at a time, so a mutex only has to keep other requests out. All of a model's mutexes are one
lock, which a request holds from its first use to its end. So none can deadlock, and no error leaves it held.
"""

from __future__ import annotations

from tensorkiln.ops.context import HostContext
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Resource, Variant, resource_as

host_op = HostKernels(__name__)


class _Mutex(Resource):
    pass


class _Hold(Variant):
    pass


@host_op("MutexV2", outputs=["resource: resource"], attrs={"container": "", "shared_name": ""}, stateful=True)
def mutex() -> _Mutex:
    return _Mutex()


@host_op("MutexLock", inputs=["mutex: resource"], outputs=["mutex_lock: variant"], stateful=True)
def lock(mutex: HostValue, *, context: HostContext) -> _Hold:
    resource_as(_Mutex, mutex)
    context.resources.critical_section.__enter__()
    return _Hold()


@host_op("ConsumeMutexLock", inputs=["mutex_lock: variant"], stateful=True)
def consume(hold: HostValue) -> None:
    require(isinstance(hold, _Hold), "the input is not the lock of a mutex")

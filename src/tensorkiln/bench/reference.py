"""Runs the same request in TensorFlow. Each run has a process of its own, so start-up and memory are its own too."""

from __future__ import annotations

import importlib
import importlib.util
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tensorkiln.bench.timing import Measurement, Stopwatch, measure
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnavailableError, UnknownError
from tensorkiln.support.records import dataclass

if TYPE_CHECKING:
    from tensorkiln.formats.messages import Message

Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    """A model and one request, as TensorFlow needs them."""

    path: Path
    kind: str
    tags: list[str]
    checkpoint: Path | None
    restore_op: str | None
    feeds: dict[str, Array]  # by tensor
    fetches: dict[str, str]  # by key
    threads: int
    uses_gpu: bool
    timeout: float | None


def require_tensorflow() -> None:
    if importlib.util.find_spec("tensorflow") is None:
        hint = "install it with `pip install tensorflow-cpu`"
        raise UnavailableError("--compare needs TensorFlow, which is not installed", hint=hint)


def answers(job: Job) -> dict[str, Array]:
    """Gets the first call's results from the reference kernels: on the CPU, without oneDNN or Grappler."""
    return _in_new_process(partial(_answers, job))


def measurement(job: Job, seconds: float) -> Measurement:
    """Times the request in TensorFlow with its default settings."""
    return _in_new_process(partial(_measurement, job, seconds))


def _in_new_process(function: Callable[[], Result]) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_run_silenced, function).result()
        except BrokenExecutor:
            raise UnknownError("TensorFlow crashed on this model") from None


def _run_silenced(function: Callable[[], Result]) -> Result:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    try:
        return function()
    except Exception as error:  # Unpickling one of TensorFlow's would import it into the caller.
        detail = " ".join(str(getattr(error, "message", error)).split())
        raise UnknownError(f"TensorFlow cannot run this model: {type(error).__name__}: {detail[:500]}") from None


def _answers(job: Job) -> dict[str, Array]:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    results = _load(job, _import(), is_reference=True)()
    return {key: _as_array(value) for key, value in zip(job.fetches, results) if value is not None}


def _as_array(value: object) -> Array:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array[array.dtype.names[0]] if array.dtype.names else array  # A quantized type is a record of one integer.


def _measurement(job: Job, seconds: float) -> Measurement:
    start_up = Stopwatch()
    tf = start_up.time("import", _import)
    call = start_up.time("load", partial(_load, job, tf, is_reference=False))
    start_up.time("first call", call)
    return measure(call, seconds, start_up)


def _import() -> ModuleType:
    return importlib.import_module("tensorflow").compat.v1


def _load(job: Job, tf: ModuleType, *, is_reference: bool) -> Callable[[], list[object]]:
    """Loads the model in a session, which runs TF1 and TF2 models alike, as in TensorFlow Serving. Returns the call."""
    config = tf.ConfigProto(allow_soft_placement=True, intra_op_parallelism_threads=job.threads)
    config.operation_timeout_in_ms = round(1000 * (job.timeout or 0))
    config.graph_options.rewrite_options.disable_meta_optimizer = is_reference
    if is_reference or not job.uses_gpu:
        config.device_count["GPU"] = 0
    session = tf.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        saver_def = _import_graph(job, tf, session, config if is_reference else None)
    if job.checkpoint and job.restore_op:
        session.run(job.restore_op, {saver_def.filename_tensor_name or "save/Const:0": str(job.checkpoint)})
    graph = session.graph
    fetches = [graph.as_graph_element(name) for name in job.fetches.values()]
    return partial(session.run, fetches, {graph.get_tensor_by_name(name): x for name, x in job.feeds.items()})


def _import_graph(job: Job, tf: ModuleType, session: object, call_config: Message | None) -> Message:
    """Imports the model's graph. Returns the description of its saver, which is empty if it has none."""
    from google.protobuf import message, text_format

    if job.kind == "SavedModel":
        # The class behind tf.saved_model.load, which alone gives the graph before it is imported.
        loader = importlib.import_module("tensorflow.python.saved_model.loader_impl").SavedModelLoader(
            str(job.path.parent)
        )
        if call_config is not None:
            for meta_graph in loader.saved_model.meta_graphs:
                _configure_calls(meta_graph.graph_def, call_config)
        return loader.load(session, job.tags, clear_devices=True).saver_def
    meta_graph = tf.MetaGraphDef()
    contents = meta_graph.graph_def if job.kind == "GraphDef" else meta_graph
    try:
        contents.ParseFromString(job.path.read_bytes())
    except message.DecodeError:
        contents.Clear()
        text_format.Parse(job.path.read_text("utf-8-sig"), contents)
    for node in meta_graph.graph_def.node:
        node.device = ""
    if call_config is not None:
        _configure_calls(meta_graph.graph_def, call_config)
    tf.import_graph_def(meta_graph.graph_def, name="")
    return meta_graph.saver_def


def _configure_calls(graph_def: Message, config: Message) -> None:
    """Gives `config` to every call of a function. A call runs Grappler by its own settings, not by the session's."""
    for nodes in graph_def.node, *(function.node_def for function in graph_def.library.function):
        for node in nodes:
            if node.op in ("PartitionedCall", "StatefulPartitionedCall"):
                node.attr["config"].s = b""  # an older form of the same, which may not stand beside it
                node.attr["config_proto"].s = config.SerializeToString()

"""Times a small graph with open sizes in tensorkiln and in TensorFlow, as the least CPU time on one thread."""

import contextlib
import os
import tempfile
import time
from dataclasses import dataclass

os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

import tensorkiln
from tensorkiln.support.buffers import aligned_copy

tf.logging.set_verbosity(tf.logging.ERROR)
# A negative number runs the ops on the caller's thread.
ONE_THREAD = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
MIN_CALLS, ROUNDS = 2, 2


def fed(array):
    """Makes an input whose first size is open, and which is given `array`."""
    array = np.asarray(array)
    is_text = array.dtype == object
    tensor = tf.placeholder(tf.string if is_text else array.dtype, [None, *array.shape[1:]][: array.ndim])
    # TensorFlow would copy an array that is not aligned.
    tf.add_to_collection("feeds", (tensor, array if is_text else aligned_copy(array)))
    return tensor


def fed_results(tensors):
    """Computes `tensors` now and makes inputs of them, so that their time does not count."""
    with tf.Session(config=ONE_THREAD) as session:
        return [fed(x) for x in session.run(list(tensors), dict(tf.get_collection("feeds")))]


def in_batches(sizes):
    """Has the graph called once for each size, with that many rows of each input. Its time is then the mean."""
    for size in sizes:
        tf.add_to_collection("batches", slice(size))


@dataclass
class Built:
    graph: tf.Graph
    inputs: dict
    outputs: dict
    calls: list  # the arguments of each, by name


def built(build, scale):
    """Runs `build(random, scale)`, which adds to the default graph and returns a tensor or a nest of them."""
    with tf.Graph().as_default() as graph:
        results = tf.nest.flatten(build(np.random.default_rng(0), scale), expand_composites=True)
    feeds, batches = dict(graph.get_collection("feeds")), graph.get_collection("batches") or [...]
    graph.clear_collection("feeds")
    graph.clear_collection("batches")
    inputs, outputs = ({f"t{i}": x for i, x in enumerate(side)} for side in (feeds, results))
    return Built(graph, inputs, outputs, [{key: feeds[x][rows] for key, x in inputs.items()} for rows in batches])


@contextlib.contextmanager
def opened(model, engine):
    """Gives tensorkiln's function and TensorFlow's, which take the arguments by name and return a list."""
    with model.graph.as_default(), tf.Session(config=ONE_THREAD) as session, tempfile.TemporaryDirectory() as parent:
        folder, set_up = os.path.join(parent, "model"), tf.tables_initializer()
        if tf.global_variables() or tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
            session.run([tf.global_variables_initializer(), set_up])
        tf.saved_model.simple_save(session, folder, model.inputs, model.outputs, legacy_init_op=set_up)
        feed, fetch = ([x.name for x in side.values()] for side in (model.inputs, model.outputs))
        # The public `make_callable` spends longer in Python than many ops take.
        theirs = session._make_callable_from_options(CallableOptions(feed=feed, fetch=fetch))
        with tensorkiln.load(folder, engine=engine, threads=1) as loaded:
            signature = loaded.signatures["serving_default"]
            yield lambda x: list(map(signature(**x).get, model.outputs)), lambda x: theirs(*x.values())


def least_time(function, calls, seconds):
    times, deadline = [], time.process_time() + seconds
    while len(times) < MIN_CALLS or time.process_time() < deadline:
        start = time.process_time()
        for arguments in calls:
            function(arguments)
        times.append(time.process_time() - start)
    return min(times) / len(calls)


def measure(build, scales, assert_same, seconds, engine="auto"):
    """Returns tensorkiln's time and TensorFlow's for each scale. Scales that give the same graph share one model."""
    groups, times = {}, {}
    for scale in scales:
        model = built(build, scale)
        groups.setdefault(model.graph.as_graph_def().SerializeToString(deterministic=True), {})[scale] = model
    for models in groups.values():
        with opened(next(iter(models.values())), engine) as (ours, theirs):
            # All checks come first, while both have made the same calls and so are in the same state.
            for arguments in (x for model in models.values() for x in model.calls):
                for found, expected in zip(ours(arguments), theirs(arguments), strict=True):
                    assert_same(found, expected)
            for scale, model in models.items():
                # The two take turns, so that a busy moment of the machine is less likely to count against one.
                rounds = [[least_time(x, model.calls, seconds / ROUNDS) for x in (ours, theirs)] for _ in range(ROUNDS)]
                times[scale] = np.min(rounds, 0).tolist()
    return [times[scale] for scale in scales]

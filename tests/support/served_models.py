"""Writes the models that the server's tests load, and makes requests for them."""

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

tf1 = tf.compat.v1
DTYPES = "float32 float64 float16 bfloat16 int8 uint8 int32 int64 uint32 uint64 bool string complex64".split()  # noqa: SIM905


def write_affine(folder, offset, ballast=0):
    """Writes a TF1 model of y = x / 2 + offset, whose x is parsed from Examples unless it is fed.

    `ballast` floats of weights add nothing to y.
    """
    with tf.Graph().as_default(), tf1.Session() as session:
        examples = tf1.placeholder(tf.string, name="tf_example")
        x = tf.identity(tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"], "x")
        x.set_shape([None, 1])
        a, b, heavy = tf1.Variable(0.5), tf1.Variable(0.0), tf1.Variable(tf.zeros([ballast + 1]))
        y = tf.identity(a * x + b + heavy[0], "y")
        labels = tf.tile([["low", "high"]], [tf.shape(y)[0], 1])
        session.run(tf1.global_variables_initializer())
        session.run(b.assign(fed := tf1.placeholder(tf.float32)), {fed: offset})

        def signature(method, inputs, outputs):
            infos = (
                {key: tf1.saved_model.build_tensor_info(x) for key, x in side.items()} for side in (inputs, outputs)
            )
            return tf1.saved_model.build_signature_def(*infos, f"tensorflow/serving/{method}")

        builder = tf1.saved_model.Builder(str(folder))
        signatures = {
            "serving_default": signature("predict", {"x": x}, {"y": y}),
            "regress": signature("regress", {"inputs": examples}, {"outputs": y}),
            "classify": signature("classify", {"inputs": examples}, {"scores": y}),
            "labelled": signature(
                "classify", {"inputs": examples}, {"classes": labels, "scores": tf.concat([x, y], 1)}
            ),
        }
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def write_zoo(folder):
    """Writes a TF2 model with a signature for each thing that a test needs."""
    module = tf.Module()
    module.count, module.table = tf.Variable(0), tf.Variable([10.0, 20.0, 30.0])
    module.weights = tf.Variable(np.ones((3, 2), np.float32))

    def traced(function, **specs):
        named = [tf.TensorSpec(shape, dtype, name) for name, (dtype, shape) in specs.items()]
        return tf.function(function, autograph=False).get_concrete_function(*named)

    def spin(n):
        step = lambda i, x: (i + 1, tf.sin(x) + 1)  # noqa: E731
        return {"y": tf.while_loop(lambda i, x: i < n[0], step, (tf.constant(0, tf.int64), tf.ones([1])))[1]}

    def abort(x):
        with tf.control_dependencies([tf.raw_ops.Abort(error_msg="enough", exit_without_error=True)]):
            return {"y": x + 1}

    def lookup(i):
        return {"y": tf.gather(module.table, i), "batch": tf.fill(tf.shape(i)[:1], tf.shape(i)[0])}

    floats, matrix, strings = (tf.float32, [None]), (tf.float32, [None, None]), (tf.string, [None])
    signatures = {
        "serving_default": traced(lambda x: {"y": x @ module.weights}, x=(tf.float32, [1, 3])),
        "pair": traced(lambda a, b: {"sum": a + b, "difference": a - b}, a=matrix, b=matrix),
        "blob": traced(lambda x: {"y_bytes": x}, x=strings),
        "count": traced(lambda x: {"y": x + 1, "count": module.count.assign_add(1)}, x=floats),
        "spin": traced(spin, n=(tf.int64, [1])),
        "abort": traced(abort, x=floats),
        "read": traced(lambda path: {"y": tf.io.read_file(path)}, path=(tf.string, [])),
        "lookup": traced(lookup, i=(tf.int32, [None, None])),
        **{name: traced(lambda x: {"y": x}, x=(tf.as_dtype(name), None)) for name in DTYPES},
    }  # fmt: skip
    tf.saved_model.save(module, str(folder), signatures)


def write_warmup(folder, *requests):
    (folder / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / "assets.extra" / "tf_serving_warmup_requests")) as writer:
        for request in requests:
            writer.write(prediction_log_pb2.PredictionLog(predict_log={"request": request}).SerializeToString())


def predict_request(model, signature="", **inputs):
    protos = {key: x if hasattr(x, "tensor_shape") else tf.make_tensor_proto(x) for key, x in inputs.items()}
    return predict_pb2.PredictRequest(model_spec={"name": model, "signature_name": signature}, inputs=protos)


def outputs_of(response):
    return {key: tf.make_ndarray(x).tolist() for key, x in response.outputs.items()}

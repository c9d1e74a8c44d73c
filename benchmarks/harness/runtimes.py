"""Opens a workload in each runtime, and converts it for those that need another format.

A process imports only the runtime that it measures, so the imports are inside the functions.
"""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Call = Callable[[Arrays], Arrays]


@dataclass
class Model:
    """A workload's model, in its original or a converted form."""

    path: Path
    signature: str | None  # None for a GraphDef, whose inputs and outputs are tensor names
    inputs: dict[str, tuple[str, list[int]]]  # name: dtype and shape
    outputs: list[str]


def open_tensorkiln(model: Model, threads: int) -> Call:
    import tensorkiln

    loaded = tensorkiln.load(model.path, threads=threads)
    if model.signature:
        signature = loaded.signatures[model.signature]
        return lambda feeds: signature(**feeds)
    return lambda feeds: dict(zip(model.outputs, loaded.run(model.outputs, feeds)))


def _read_graph(model: Model) -> tuple[Any, list[str], list[str]]:
    """Reads the GraphDef, and returns it with the tensor names of the inputs and outputs."""
    import tensorflow as tf

    graph = tf.compat.v1.GraphDef.FromString(model.path.read_bytes())
    if model.signature:  # see `freeze`
        return graph, [f"{name}:0" for name in model.inputs], [f"output_{name}:0" for name in model.outputs]
    return graph, list(model.inputs), model.outputs


def _import_as_xla_launch(model: Model) -> tuple[list[str], list[str]]:
    """Adds the whole GraphDef to the default graph as one XlaLaunch op; returns its inputs and outputs.

    jit_compile=True refuses Switch/Merge loops, but under XlaLaunch TensorFlow rewrites them for XLA.
    """
    import tensorflow.compat.v1 as tf
    from tensorflow.python.eager import wrap_function

    graph, inputs, outputs = _read_graph(model)
    arguments = [tf.placeholder(dtype, shape) for dtype, shape in model.inputs.values()]
    function = wrap_function.function_from_graph_def(graph, inputs, outputs)
    function.add_to_graph()

    def types(tensors: list[Any]) -> Any:
        return tf.AttrValue(list={"type": [tensor.dtype.as_datatype_enum for tensor in tensors]})

    attrs = {"Tconstants": types([]), "Targs": types(arguments), "Tresults": types(function.outputs)}
    attrs |= {"Nresources": tf.AttrValue(i=0), "function": tf.AttrValue(func={"name": function.name})}
    launch = tf.get_default_graph().create_op("XlaLaunch", arguments, attrs=attrs)
    return [tensor.name for tensor in arguments], [tensor.name for tensor in launch.outputs]


def open_session(model: Model, threads: int, xla: bool = False) -> Call:
    """Makes a Session callable that schedules ops on the calling thread: TensorFlow's least overhead."""
    import tensorflow.compat.v1 as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    config = tf.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1)
    session = tf.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        if model.path.is_dir():
            definition = tf.saved_model.load(session, ["serve"], str(model.path)).signature_def[model.signature]
            inputs = [definition.inputs[name].name for name in model.inputs]
            outputs = [definition.outputs[name].name for name in model.outputs]
        elif xla:
            inputs, outputs = _import_as_xla_launch(model)
        else:
            graph, inputs, outputs = _read_graph(model)
            tf.import_graph_def(graph, name="")
    # The public make_callable falls back to the much slower Session.run when there are feeds.
    run = session._make_callable_from_options(CallableOptions(feed=inputs, fetch=outputs))
    return lambda feeds: dict(zip(model.outputs, run(*feeds.values())))


def open_function(model: Model, threads: int, jit_compile: bool = False) -> Call:
    import tensorflow as tf
    from tensorflow.python.eager import wrap_function

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    if model.path.is_dir():
        loaded = tf.saved_model.load(str(model.path))

        def body(*arguments):
            results = loaded.signatures[model.signature](**dict(zip(model.inputs, arguments)))
            return [results[name] for name in model.outputs]

    else:
        graph, inputs, outputs = _read_graph(model)
        body = wrap_function.function_from_graph_def(graph, inputs, outputs)

    specs = [tf.TensorSpec(shape, dtype) for dtype, shape in model.inputs.values()]
    traced = tf.function(lambda *arguments: body(*arguments), autograph=False, jit_compile=jit_compile)
    function = traced.get_concrete_function(*specs)

    def call(feeds: Arrays) -> Arrays:
        # The two private methods skip argument checks and a copy.
        results = function._call_flat([tf.constant(array) for array in feeds.values()], function.captured_inputs)
        return {name: result._numpy() for name, result in zip(model.outputs, results)}

    call.keep_alive = body  # a concrete function holds its variables weakly
    return call


def open_onnxruntime(model: Model, threads: int) -> Call:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # as TensorFlow does
    session = ort.InferenceSession(str(model.path), options, ["CPUExecutionProvider"])
    return lambda feeds: dict(zip(model.outputs, session.run(model.outputs, feeds)))


def open_openvino(model: Model, threads: int) -> Call:
    import openvino as ov

    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    compiled = ov.Core().compile_model(str(model.path), "CPU", config)
    request = compiled.create_infer_request()
    ports = {name: compiled.output(name) for name in model.outputs}

    def call(feeds: Arrays) -> Arrays:
        results = request.infer(feeds, share_inputs=True, share_outputs=True)
        return {name: results[port] for name, port in ports.items()}

    return call


def open_litert(model: Model, threads: int) -> Call:
    """Opens LiteRT's interpreter, which hands what it can to XNNPACK."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model.path), num_threads=threads)
    interpreter.allocate_tensors()
    runner = interpreter.get_signature_runner()
    inputs = {name: details["index"] for name, details in runner.get_input_details().items()}
    outputs = {name: details["index"] for name, details in runner.get_output_details().items()}
    del runner  # It would allocate again at each call, and the interpreter refuses to run while one exists.

    def call(feeds: Arrays) -> Arrays:
        for name, array in feeds.items():
            interpreter.set_tensor(inputs[name], array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return call


def freeze(model: Model, target: Path) -> None:
    """Turns variables into constants, which lets TensorFlow and XLA fold and repack them."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    loaded = tf.saved_model.load(str(model.path))
    specs = {name: tf.TensorSpec(shape, dtype, name) for name, (dtype, shape) in model.inputs.items()}
    function = tf.function(lambda **inputs: loaded.signatures[model.signature](**inputs), autograph=False)
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(**specs), lower_control_flow=False)
    graph = frozen.graph.as_graph_def()
    for name, tensor in zip(sorted(model.outputs), frozen.outputs, strict=True):
        node = graph.node.add(name=f"output_{name}", op="Identity", input=[tensor.name])
        node.attr["T"].type = tensor.dtype.as_datatype_enum
    target.write_bytes(graph.SerializeToString())


def to_onnx(model: Model, target: Path) -> None:
    import onnx

    if model.signature:
        source = ["--saved-model", model.path, "--signature_def", model.signature]
    else:
        source = ["--graphdef", model.path, "--inputs", ",".join(model.inputs), "--outputs", ",".join(model.outputs)]
    command = [sys.executable, "-m", "tf2onnx.convert", *source, "--opset", "18", "--output", target]
    done = subprocess.run(command, capture_output=True, text=True)
    # tf2onnx exits with 0 even when it leaves TensorFlow ops in the model.
    unsupported = re.search(r"Unsupported ops.*", done.stderr)
    if unsupported or done.returncode:
        exceptions = re.findall(r"^[\w.]*(?:Error|Exception): .*", done.stderr, re.MULTILINE)
        reason = unsupported[0] if unsupported else exceptions[-1] if exceptions else f"exit code {done.returncode}"
        raise RuntimeError(f"tf2onnx: {reason}")
    converted = onnx.load(target)
    for value in converted.graph.input:  # fixed shapes allow more optimisations
        for dimension, size in zip(value.type.tensor_type.shape.dim, model.inputs[value.name][1]):
            dimension.dim_value = size
    onnx.save(converted, target)


def to_openvino(model: Model, target: Path) -> None:
    import openvino as ov

    shapes = [(name, ov.PartialShape(shape)) for name, (_, shape) in model.inputs.items()]
    outputs = None if model.signature else model.outputs
    converted = ov.convert_model(str(model.path), input=shapes, output=outputs)
    ov.save_model(converted, str(target), compress_to_fp16=False)


def to_litert(model: Model, target: Path) -> None:
    """Converts a frozen graph, whose shapes are fixed, with builtin ops only and no quantisation."""
    import tensorflow as tf
    from tensorflow.python.eager import wrap_function

    graph, inputs, outputs = _read_graph(model)
    body = wrap_function.function_from_graph_def(graph, inputs, outputs)
    specs = {name: tf.TensorSpec(shape, dtype, name) for name, (dtype, shape) in model.inputs.items()}
    module = tf.Module()
    module.call = tf.function(lambda **feeds: dict(zip(model.outputs, body(*map(feeds.get, specs)))), autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([module.call.get_concrete_function(**specs)], module)
    target.write_bytes(converter.convert())

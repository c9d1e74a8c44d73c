"""The configurations in which bench.py tries each runtime, and the conversions that they need."""

from __future__ import annotations

from dataclasses import dataclass, field

from harness.built_workload import BuiltWorkload

RUNTIMES = ["tensorkiln", "tensorflow", "xla", "onnxruntime", "openvino", "litert"]
# A converted model's file name: the function in runtimes.py that makes it, and what from.
CONVERSIONS = {
    "frozen.pb": ("freeze", None),
    "model.onnx": ("to_onnx", None),
    "from_tensorflow.xml": ("to_openvino", None),
    "from_onnx.xml": ("to_openvino", "model.onnx"),
    "model.tflite": ("to_litert", "frozen.pb"),
}


@dataclass
class Config:
    name: str
    function: str  # in runtimes.py
    source: str | None = None  # a key of CONVERSIONS; None is the model as it was built
    options: dict[str, bool] = field(default_factory=dict)
    onednn: bool = False
    threads: int | None = None  # if fewer than the limit


def configs(runtime: str, workload: BuiltWorkload) -> list[Config]:
    """Lists the ways to run a workload that are worth trying. --quick stops at the first that works."""
    frozen = "frozen.pb" if workload.freezable else None
    if runtime == "tensorkiln":
        return [Config("default", "open_tensorkiln")]
    if runtime == "tensorflow":
        # Freezing can break a graph (a gather in a loop), so the unfrozen session is always tried too.
        forms = {"frozen session": frozen, "session": None} if frozen else {"session": None}
        found = []
        for name, source in forms.items():
            found += [
                Config(name, "open_session", source),
                Config(f"{name}, oneDNN", "open_session", source, onednn=True),
            ]
        found.append(Config(f"{found[0].name}, 1 thread", "open_session", found[0].source, threads=1))
        return [*found, Config("function", "open_function"), Config("function, oneDNN", "open_function", onednn=True)]
    if runtime == "xla":
        jit = Config("jit", "open_function", options={"jit_compile": True})
        launch = Config("frozen launch" if frozen else "launch", "open_session", frozen, {"xla": True})
        if not workload.interface["signature"]:
            return [launch]
        return [jit, launch] if frozen else [jit]
    if runtime == "onnxruntime":
        return [
            Config("default", "open_onnxruntime", "model.onnx"),
            Config("1 thread", "open_onnxruntime", "model.onnx", threads=1),
        ]
    if runtime == "litert":
        return [
            Config("default", "open_litert", "model.tflite"),
            Config("1 thread", "open_litert", "model.tflite", threads=1),
        ]
    return [
        Config("direct", "open_openvino", "from_tensorflow.xml"),
        Config("via ONNX", "open_openvino", "from_onnx.xml"),
    ]

"""Writes GraphDefs without TensorFlow: for those that it would be slow to make, and for processes that must fork."""

import numpy as np

from tensorkiln.formats import messages, tensors


def _attribute(value):
    if isinstance(value, np.ndarray):
        return {"tensor": tensors.from_array(value)}
    if isinstance(value, type):
        return {"type": tensors.NUMBER_OF_DTYPE[np.dtype(value)]}
    return value if isinstance(value, dict) else {"b" if isinstance(value, bool) else "i": value}


class Graph:
    """It takes the f32 tensor "x", of any shape, and gives "y"."""

    def __init__(self):
        self.proto = messages.GraphDef()
        self.add("Placeholder", name="x", dtype=np.float32, shape={"shape": {"unknown_rank": True}})

    def __len__(self):
        return len(self.proto.node)

    def add(self, op, *inputs, name=None, **attrs):
        listed = [{"key": key, "value": _attribute(value)} for key, value in attrs.items()]
        return self.proto.node.add(name=name or f"n{len(self)}", op=op, input=inputs, attr=listed).name

    def float_op(self, op, *inputs, **attrs):
        return self.add(op, *inputs, T=np.float32, **attrs)

    def constant(self, value, dtype=np.float32):
        return self.add("Const", dtype=dtype, value=np.asarray(value, dtype))

    def variable(self, name, shape):
        return self.add("VarHandleOp", name=name, dtype=np.float32, shape={"shape": tensors.shape_fields(shape)})

    def write(self, path, y):
        self.add("Identity", y, name="y", T=np.float32)
        path.write_bytes(self.proto.SerializeToString())
        return path


def loop(graph, state, is_running, step):
    """A TF1 loop over one f32 tensor. The functions take it, and a function that brings an outer tensor in."""
    frame = {"s": f"frame{len(graph)}".encode()}

    def inside(outer):
        return graph.float_op("Enter", outer, frame_name=frame, is_constant=True)

    following = f"next{len(graph)}"
    merge = graph.float_op("Merge", graph.float_op("Enter", state, frame_name=frame), following, N=2)
    switch = graph.float_op("Switch", merge, graph.add("LoopCond", is_running(merge, inside)))
    graph.float_op("NextIteration", step(graph.float_op("Identity", f"{switch}:1"), inside), name=following)
    return graph.float_op("Exit", switch)

"""Writes docs/ops.md and the index of the ops' modules from the registry. Run it after adding or changing an op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.ops.registry import OpDef

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"

# Widest first, so that a set of dtypes gets its shortest description.
GROUPS = {
    "any": dtypes.ALL,
    "numbers": dtypes.NUMBERS,
    "reals": dtypes.REALS,
    "integers": dtypes.INTEGERS,
    "floats": dtypes.FLOATS,
    "signed": dtypes.SIGNED,
    "complex": dtypes.COMPLEX,
}

# The heading of each package under `ops`, in the order of the page.
FAMILIES = {
    "math": "Arithmetic and reductions",
    "array": "Shapes, slices and indexing",
    "nn": "Neural networks",
    "control": "Constants, control flow and debugging",
    "state": "Variables, optimisers, tables, queues and other state",
    "containers": "Lists, TensorArrays, optionals and maps",
    "data": "Datasets and iterators",
    "text": "Strings",
    "tokenizers": "TF-Text",
    "io": "Parsing, decoding and summaries",
    "sparse": "Sparse and ragged tensors",
    "imaging": "Images",
    "signal": "Fourier transforms and audio",
    "random": "Random numbers",
    "linalg": "Linear algebra",
    "special": "Special functions",
    "quantization": "Quantisation",
    "xla": "XLA's operations",
}

INTRODUCTION = """\
# Supported ops

tensorkiln supports these {count} TensorFlow ops. `scripts/generate_ops_doc.py` writes this page.

- A **compiled** op becomes native code. An input in parentheses after its name must not depend on the data of other
  tensors. One in *italics* holds sizes, which may change from call to call without a compilation: they may be fed as
  integers, or follow from shapes. For any other, each new value is compiled.
- A **host call** runs in Python, so `engine="compiled"` refuses a request that needs it. With `engine="auto"` that
  request is still [one program](engines.md#host-calls).
- A **host** op runs in Python too, but needs the executor. `engine="auto"` compiles the rest of that request.
- An op marked **both** is compiled where it can be, and otherwise runs on the host.
- A **structural** op, such as `Switch`, shapes the flow of the graph and has no kernel.

The dtypes are those of the op's main type attribute; a dash means that the op has none, or does not restrict it.
"Floats" are float16, bfloat16, float32 and float64. "Reals" are floats and integers, and "numbers" add the complex
types. "Any" adds bool and string.

Where a size may change between calls, `BroadcastGradientArgs` leaves out an axis that has size 1 in both shapes. The
gradient is the same.

The JPEG, PNG and GIF ops need the `image` extra: `pip install 'tensorkiln[image]'`.
`SobolSample` needs the `sobol` extra, and the SentencePiece ops need `text`.
"""

# The families that TensorFlow runs on a CPU and we do not, with the reasons.
LEFT_OUT = {
    "`PyFunc`, `EagerPyFunc`": "They name Python functions of the process that built the graph. Feed their outputs.",
    "`Collective*`, `Rpc*`, `Send`, `Recv`, `RemoteCall`": "They talk to other devices and processes.",
    "TF1's readers, `RecordInput`, `Skipgram`": "They need the threads of queue runners. Feed what they would give.",
    "Datasets of files, of Python generators and of the data service": "They reach outside the model.",
    "`GroupBy*Dataset`, `SerializeIterator` and the experimental datasets not listed": "Not written yet.",
    "`Batch`, `Unbatch`, `UnbatchGrad`": "They wait for other requests. `BatchFunction`, their successor, runs.",
    "`GetSessionHandle`, `GetSessionTensor`": "They belong to the interface of TensorFlow's `Session`.",
    "`GenerateVocabRemapping`, `LoadAndRemapMatrix`, `Sdca*`, `NegTrain`": "Only TF1's training used them.",
    "`SymbolicGradient`": "It asks the runtime to differentiate a function.",
    "Fused ops such as `QuantizedConv2DWithBias`, `Requantiz*PerChannel`": "Only oneDNN has their kernels.",
    "`StochasticCastToInt`": "Its answer depends on the width of the machine's vectors.",
    "`DecodeWebP`, `DecodeJxl`, `AudioMicrofrontend`": "Not written yet. A custom op can stand in.",
    "`DebugNumericSummary`, `DumpTensor`, `CustomAggregator`": "They serve debuggers and calibration tools.",
    "Retired ops such as `TileGrad` and `RandomCrop`": "TensorFlow has long refused them in new graphs.",
}


def describe_dtypes(allowed: Collection[DType]) -> str:
    left, words = set(allowed), []
    for name, group in GROUPS.items():
        if group <= left:
            left -= group
            words.append(name)
    return ", ".join([*words, *sorted(map(dtypes.name, left))])


def main_dtypes(op: OpDef) -> str:
    for name in ("T", "dtype", "Tvalues", "Tparams", "out_type"):
        if name in op.constraints:
            return describe_dtypes(op.constraints[name])
    return "-"


def how_it_runs(op: OpDef) -> str:
    if op.lower:
        return "both" if op.host else "compiled"
    return "host call" if op.result_shapes else "host" if op.host else "structural"


def family(op: OpDef) -> str:
    return op.modules[0].partition(".")[0]


def label(op: OpDef) -> str:
    constants = [f"*{x.name}*" if x.name in op.sizes else x.name for x in op.inputs if x.name in op.constants]
    return op.name + (f" ({', '.join(constants)})" if constants else "")


def render() -> str:
    public = [op for name, op in ops.all_ops().items() if not name.startswith("_")]
    rows: dict[str, dict[tuple[str, str], list[str]]] = {name: defaultdict(list) for name in FAMILIES}
    for op in public:
        rows[family(op)][how_it_runs(op), main_dtypes(op)].append(label(op))
    lines = [INTRODUCTION.format(count=len(public)).rstrip()]
    for name, heading in FAMILIES.items():
        lines += ["", f"## {heading}", "", "| ops | runs | dtypes |", "| --- | --- | --- |"]
        for (how, types), labels in sorted(rows[name].items()):
            lines.append(f"| {', '.join(sorted(labels))} | {how} | {types} |")
    lines += ["", "## Left out", "", "So are the ops that TensorFlow has only for TPUs, or only for its own tests.", ""]
    lines += ["| ops | why |", "| --- | --- |", *(f"| {names} | {reason} |" for names, reason in LEFT_OUT.items())]
    return "\n".join(lines) + "\n"


def render_index() -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for name, op in sorted(ops.all_ops().items()):
        for module in op.modules:
            names[module].append(name)
    return "".join(f"{module} {' '.join(names[module])}\n" for module in sorted(names))


if __name__ == "__main__":
    ops.INDEX.write_text(render_index(), "utf-8")
    PAGE.write_text(render(), "utf-8")

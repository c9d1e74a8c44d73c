"""What Predict, Classify and Regress need of a signature and of its results, in TensorFlow Serving's words."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InternalError, InvalidArgumentError
from tensorkiln.formats import tensors
from tensorkiln.serving.calls import Context, Task, Tensors
from tensorkiln.serving.models.metadata import CLASSIFY, PREDICT, REGRESS, ServedSignature, dtype_name
from tensorkiln.serving.status import too_large

# What Python and NumPy take for each string, beside its bytes.
_STRING_BYTES = 48


def listed(names: Iterable[str]) -> str:
    return "{" + ",".join(sorted(names)) + "}"


def type_name(dtype: DType) -> str:
    """Names a dtype as TensorFlow's C++ does."""
    return dtype_name(tensors.NUMBER_OF_DTYPE[dtype]).removeprefix("DT_").lower()


def check_predict_method(signature: ServedSignature) -> None:
    if signature.method not in (PREDICT, CLASSIFY, REGRESS):
        raise InternalError(
            f"Expected prediction signature method_name to be one of {{{PREDICT}, {CLASSIFY}, {REGRESS}}}. "
            f"Was: {signature.method}"
        )


def check_input_keys(signature: ServedSignature, keys: Collection[str]) -> None:
    known = signature.inputs.keys()
    if known == keys:
        return
    extra, missing = set(keys) - known, known - set(keys) - signature.defaults
    if len(keys) > len(known) or (missing and not extra):
        raise InvalidArgumentError(
            f"input size does not match signature: {len(keys)}!={len(known)} len({listed(keys)}) != "
            f"len({listed(known)}). Sent extra: {listed(extra)}. Missing but required: {listed(missing)}."
        )
    if extra:
        raise InvalidArgumentError(
            f"input tensor alias not found in signature: {min(extra)}. "
            f"Inputs expected to be in the set {listed(known)}."
        )


def filtered_outputs(signature: ServedSignature, keys: Iterable[str]) -> tuple[str, ...]:
    """Checks an output_filter, and returns it as a task's outputs."""
    chosen = set()
    for key in keys:
        if key not in signature.outputs:
            raise InvalidArgumentError(
                f"output tensor alias not found in signature: {key} "
                f"Outputs expected to be in the set {listed(signature.outputs)}."
            )
        if key in chosen:
            raise InvalidArgumentError(f"duplicate output tensor alias: {key}")
        chosen.add(key)
    return () if len(chosen) == len(signature.outputs) else tuple(sorted(chosen))


def examples_tensor(examples: Sequence[bytes], common: bytes, limit: int, context: Context) -> Array:
    """Makes the input of serialized Examples. Each gets the `common` features, and its own override them."""
    if not examples:
        raise InvalidArgumentError("Input is empty.")
    if len(examples) * (len(common) + _STRING_BYTES) > limit:
        raise too_large(f"the list of {len(examples):,} examples, each with the context,", limit)
    if len(examples) * len(common) > 1 << 20:
        context.require_thread()
    return np.fromiter([common + x for x in examples] if common else examples, object, len(examples))


def examples_task(signature: ServedSignature, method: str, examples: Array, checks_method: bool) -> Task:
    """Makes the task of a Classify or Regress request."""
    kind, wanted = ("classification", ("classes", "scores")) if method == CLASSIFY else ("regression", ("outputs",))
    if checks_method and signature.method != method:
        raise InvalidArgumentError(f"Expected {kind} signature method_name to be {method}. Was: {signature.method}")
    if len(signature.inputs) != 1:
        raise InvalidArgumentError("Expected one input Tensor.")
    if not 1 <= (count := len(signature.outputs)) <= len(wanted):
        expected = f"one or two output Tensors, found {count}" if method == CLASSIFY else "one output Tensor."
        raise InvalidArgumentError(f"Expected {expected}")
    if "inputs" not in signature.inputs:
        raise InvalidArgumentError(f"No {kind} inputs found in SignatureDef: it has {listed(signature.inputs)}")
    if not (keys := [key for key in wanted if key in signature.outputs]):
        failure = (
            'Expected classification signature outputs to contain at least one of "classes" or "scores". Signature was'
            if method == CLASSIFY
            else "No regression outputs found in SignatureDef"
        )
        raise InvalidArgumentError(f"{failure}: {listed(signature.outputs)}")
    if (dtype := signature.inputs["inputs"].dtype) is not None and dtype != dtypes.STRING:
        raise InvalidArgumentError(f"Expects arg[0] to be {type_name(dtype)} but string is provided")
    return Task(signature.name, filtered_outputs(signature, keys), {"inputs": examples})


def classifications(outputs: Tensors, count: int) -> tuple[Array, Array]:
    """Checks a classifier's outputs for `count` examples, and returns the labels and the scores."""
    for key, dtype in (("classes", dtypes.STRING), ("scores", dtypes.F32)):
        if (x := outputs.get(key)) is None:
            continue
        if x.ndim != 2:
            raise InvalidArgumentError(f"Expected Tensor shape: [batch_size num_classes] but got {_shape(x)}")
        if x.dtype != dtype:
            raise InvalidArgumentError(f"Expected {key} Tensor of {_enum_name(dtype)}. Got: {_enum_name(x.dtype)}")
        if len(x) != count:
            raise InvalidArgumentError(f"Expected {key} output batch size of {count}. Got: {len(x)}")
    shape = next(iter(outputs.values())).shape
    labels = outputs["classes"] if "classes" in outputs else dtypes.zeros(shape, dtypes.STRING)
    scores = outputs["scores"] if "scores" in outputs else dtypes.zeros(shape, dtypes.F32)
    if labels.shape != scores.shape:
        raise InvalidArgumentError(
            f"Tensors class and score should match in dim_size(1). Got {labels.shape[1]} vs. {scores.shape[1]}"
        )
    return labels, scores


def regressions(outputs: Tensors, count: int) -> Array:
    """Checks a regressor's output for `count` examples, and returns it as a vector."""
    x = outputs["outputs"]
    if not x.ndim or x.shape[1:] not in ((), (1,)):
        raise InvalidArgumentError(
            f"Expected output Tensor shape to be either [batch_size] or [batch_size, 1] but got {_shape(x)}"
        )
    if len(x) != count:
        raise InvalidArgumentError(f"Input batch size did not match output batch size: {count} vs. {len(x)}")
    if x.dtype != dtypes.F32:
        raise InvalidArgumentError(f"Expected output Tensor of DT_FLOAT.  Got: {_enum_name(x.dtype)}")
    return x.reshape(count)


def _shape(x: Array) -> str:
    return f"[{','.join(map(str, x.shape))}]"


def _enum_name(dtype: DType) -> str:
    return dtype_name(tensors.NUMBER_OF_DTYPE[dtype])

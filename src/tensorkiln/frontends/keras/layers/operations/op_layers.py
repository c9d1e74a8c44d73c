"""The layers that record one function. Its name is only ever looked up in a table."""

from __future__ import annotations

from tensorkiln.frontends.keras.emit.tensors import Tensor
from tensorkiln.frontends.keras.layers.base import OP_PREFIX, Layer, register
from tensorkiln.frontends.keras.layers.operations import node_defs
from tensorkiln.frontends.keras.layers.operations.keras_ops import KERAS_OPS
from tensorkiln.frontends.keras.layers.operations.tensorflow_functions import find_function
from tensorkiln.frontends.keras.layers.values import checked_call


class Operation(Layer):
    """A layer that takes its arguments as they are."""

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        with self.context.inside(self):
            return self.call(*args, **kwargs)


@register(*(OP_PREFIX + name for name in KERAS_OPS))
class KerasOp(Operation):
    def configure(self) -> None:
        pass

    def call(self, /, *args: object, **kwargs: object) -> object:
        options = {name: value for name, value in self.spec.config.items() if name != "name"}
        if isinstance(options.get("dtype"), dict):  # Some versions give every op a policy, which it does not use.
            del options["dtype"]
        result = checked_call(KERAS_OPS[self.spec.kind], args, options | kwargs)
        return result.with_mask(None) if isinstance(result, Tensor) else result


@register("TFOpLambda", "SlicingOpLambda")
class FunctionCall(Operation):
    function: str

    def prepare(self) -> None:
        if not find_function(self.function):
            self.refuse(f"calls the unsupported function {self.function!r}")

    def call(self, /, *args: object, **kwargs: object) -> object:
        kwargs.pop("name", None)
        if self.function.startswith("compat.v1."):  # Its arguments' older names are recorded too, as None.
            kwargs = {name: value for name, value in kwargs.items() if value is not None}
        function = find_function(self.function)
        result = function and checked_call(function, args, kwargs)
        return result.with_mask(None) if isinstance(result, Tensor) else result


@register()
class TensorFlowOpLayer(Layer):
    node_def: dict[str, object]
    constants: dict[str, object] | None = None
    casts_inputs = False
    takes_list = True

    def prepare(self) -> None:
        if not node_defs.is_supported(kind := str(self.node_def.get("op"))):
            self.refuse(f"has the unsupported op {kind!r}")

    def call(self, inputs: list[Tensor]) -> object:
        results = node_defs.emit_node(self.node_def, inputs, self.constants or {})
        return results[0] if len(results) == 1 else results

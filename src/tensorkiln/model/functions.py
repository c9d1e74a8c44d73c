"""The functions of a TF2 SavedModel, which are called as `tf.saved_model.load` would have them called."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, nearest
from tensorkiln.frontends.functions import SavedFunction, Slot, children, field_names, leaves
from tensorkiln.model import traces
from tensorkiln.model.arguments import checked_option
from tensorkiln.model.loading import LoadedModel
from tensorkiln.model.requests import Fetched, only_op_errors
from tensorkiln.model.signatures import Signature, precompile
from tensorkiln.model.variables import NotFoundKeyError

if TYPE_CHECKING:
    from tensorkiln.runtime.precompiling import Deferred


class Function:
    """A saved `tf.function`. A call runs the first of its traces that takes the arguments."""

    def __init__(self, name: str, saved: SavedFunction, loaded: LoadedModel) -> None:
        self._name, self._saved, self._loaded = name, saved, loaded
        self._signatures = {trace: Signature(name, trace.signature, loaded) for trace in saved.traces}

    def __call__(self, /, *args: object, **kwargs: object) -> Fetched:
        return self.run(args, kwargs)

    def run(
        self, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None, timeout: float | None = None
    ) -> Fetched:
        """Calls the function, and raises DeadlineExceededError after `timeout` seconds."""
        checked_option("args", args, tuple | list, "a tuple or a list")
        checked_option("kwargs", kwargs, Mapping | None, "a mapping from names to arguments")
        try:
            trace, inputs = traces.choose(self._saved.traces, self._saved.parameters.bind(args, kwargs or {}))
        except InvalidArgumentError as error:
            raise self._named(error) from None
        return _filled(trace.results, list(self._signatures[trace].run(inputs, timeout).values()))

    def compile(self, shapes: Mapping[str, Sequence[int | None]] | None = None) -> None:
        """Compiles every trace, and runs nothing. `shapes` gives the rank of each input for which a trace has none."""
        precompile_function(self, {} if shapes is None else shapes, for_this_process=True)

    def _named(self, error: InvalidArgumentError) -> InvalidArgumentError:
        error.message = f"the function {self._name!r} {error.message}"
        return error

    def __reduce__(self) -> tuple[object, ...]:
        return _function_of, (self._loaded, self._name)

    def __repr__(self) -> str:
        return f"<Function {self._name!r}: {' or '.join(f'({x.arguments_text})' for x in self._saved.traces)}>"


def _filled(nest: object, tensors: Sequence[Array]) -> object:
    if isinstance(nest, Slot):
        return tensors[nest.position]
    if (items := children(nest)) is None:
        return nest
    values = [_filled(item, tensors) for item in items.values()]
    if isinstance(nest, Mapping):
        return dict(zip(items, values))
    if field_names(nest) is not None:
        return type(nest)(*values)
    return values if isinstance(nest, list) else tuple(values)


def input_keys(function: Function) -> set[str]:
    return {key for signature in function._signatures.values() for key in signature.inputs}


def run_by_keys(function: Function, values: Mapping[str, object], timeout: float | None) -> dict[str, Array]:
    """Calls a function with each tensor and constant under its path, such as "x.ids". The results are keyed so too."""
    defaults = {".".join(path): leaf for path, leaf in leaves(function._saved.parameters.defaults)}
    try:
        trace, inputs = traces.choose_by_keys(function._saved.traces, values, defaults)
    except InvalidArgumentError as error:
        raise function._named(error) from None
    return function._signatures[trace].run(inputs, timeout)


def precompile_function(function: Function, shapes: Mapping[str, object], *, for_this_process: bool) -> list[Deferred]:
    keys = input_keys(function)
    for key in checked_option("shapes", shapes, Mapping, "a mapping from keys to shapes"):
        if key not in keys:
            raise function._named(InvalidArgumentError(f"has no input {key!r}", hint=nearest(str(key), sorted(keys))))
    deferred = []
    for signature in function._signatures.values():
        own = {key: shapes[key] for key, spec in signature.inputs.items() if key in shapes and spec.shape is None}
        deferred += precompile(signature, own, for_this_process=for_this_process)
    return deferred


def _function_of(loaded: LoadedModel, name: str) -> Function:
    with only_op_errors():
        functions = loaded.source.functions
        if name not in functions:
            hint = nearest(str(name), functions) if functions else "it has none"
            raise NotFoundKeyError(f"the model has no function {name!r}", hint=hint)
        return Function(name, functions[name], loaded)


class Functions(Mapping[str, Function]):
    """A model's functions by their attribute paths, such as "encoder.embed". The file is read at the first use."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._found: dict[str, Function] = {}

    def __getitem__(self, name: str) -> Function:
        return self._found.get(name) or self._found.setdefault(name, _function_of(self._loaded, name))

    def __contains__(self, name: object) -> bool:
        return name in self._found or name in self._loaded.source.functions

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded.source.functions)

    def __len__(self) -> int:
        return len(self._loaded.source.functions)

    def __repr__(self) -> str:
        return f"<functions {list(self)}>"

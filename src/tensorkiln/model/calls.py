"""Chooses the request that the command line means: a signature, some tensors, or by default the only signature."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, NotFoundError, nearest
from tensorkiln.frontends.source import Source
from tensorkiln.graph.nodes import Function
from tensorkiln.graph.pruning import prune
from tensorkiln.model.functions import run_by_keys
from tensorkiln.model.interface import Model, internals
from tensorkiln.support.records import dataclass


@dataclass(frozen=True)
class Call:
    """A signature with the outputs that are wanted of it, or else tensors and ops by name."""

    signature: str | None
    fetches: Mapping[str, str]  # the name of a tensor or an op, by the key of its result
    keys: Sequence[str]  # of the results that are wanted

    def bind(self, model: Model, inputs: Mapping[str, object], timeout: float | None) -> Callable[[], object]:
        """Returns a function that makes the call and nothing else, for timing."""
        if self.signature is None:
            return partial(model.run, list(self.fetches.values()), inputs, timeout)
        return partial(model.signatures[self.signature].run, inputs, timeout)

    def run(self, model: Model, inputs: Mapping[str, object], timeout: float | None) -> dict[str, Array]:
        if self.signature is None:
            results = dict(zip(self.fetches, model.run(list(self.fetches.values()), inputs, timeout)))
        else:
            results = model.signatures[self.signature].run(inputs, timeout)
        return {key: results[key] for key in self.keys if results[key] is not None}


def pruned(source: Source, feeds: Iterable[str], fetches: Collection[str]) -> Function:
    """Cuts the graph down to what a request needs. A fetch that is a node's name is an op to run."""
    tensors = [source.tensor(name) for name in fetches if name not in source.nodes]
    return prune(source.graph, list(map(source.tensor, feeds)), tensors, [x for x in fetches if x in source.nodes])


def choose_call(model: Model, signature: str | None, fetches: Sequence[str]) -> Call:
    """Resolves --signature and --fetch. With a signature, `fetches` picks among its outputs."""
    source = internals(model).source
    if fetches and signature is None:
        # Unlike in Python, "y" means "y:0" if there is such a tensor: nobody runs a command to see nothing.
        names = {x: f"{x}:0" if x in source.nodes and source.output_count(x) != 0 else x for x in fetches}
        return Call(None, names, fetches)
    signature = signature or _default_signature(model)
    keys = model.signatures[signature].outputs
    for key in fetches:
        if key not in keys:
            raise NotFoundError(f"the signature {signature!r} has no output {key!r}", hint=nearest(key, keys))
    names = {key: str(source.tensor(x.name)) for key, x in source.signatures[signature].outputs.items()}
    return Call(signature, names, fetches or list(keys))


def run_chosen(
    model: Model,
    signature: str | None,
    function: str | None,
    fetches: Sequence[str],
    inputs: Mapping[str, object],
    timeout: float | None,
) -> dict[str, Array]:
    """Runs what --signature, --function and --fetch mean. With a function, `fetches` picks among its results."""
    if function is None and not (signature or fetches or model.signatures) and "__call__" in model.functions:
        function = "__call__"
    if function is None:
        return choose_call(model, signature, fetches).run(model, inputs, timeout)
    if signature:
        raise InvalidArgumentError("--function and --signature exclude each other")
    results = run_by_keys(model.functions[function], inputs, timeout)
    for key in fetches:
        if key not in results:
            raise NotFoundError(f"the function {function!r} has no result {key!r}", hint=nearest(key, results))
    return {key: results[key] for key in fetches or results}


def _default_signature(model: Model) -> str:
    if not model.signatures:
        hint = "name what to compute with --fetch; `tensorkiln inspect` lists the likely outputs"
        if model.functions:
            hint = f"`tensorkiln run` can call its functions {list(model.functions)[:10]} with --function"
        raise InvalidArgumentError("the model has no signatures", hint=hint)
    return next(iter(model.signatures)) if len(model.signatures) == 1 else "serving_default"

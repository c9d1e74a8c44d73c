"""`tensorkiln compile`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tensorkiln import flags
from tensorkiln.cli import options
from tensorkiln.cli.terminal import abridged, show, show_table
from tensorkiln.errors import InvalidArgumentError, NotFoundError, nearest

if TYPE_CHECKING:
    from tensorkiln.model import Model, Signature
    from tensorkiln.model.functions import Function
    from tensorkiln.runtime.precompiling import Deferred
    from tensorkiln.support.target import Target

_EXAMPLES = 3


def compile(
    model: options.Model,
    cache: Annotated[Path, Option(metavar="DIR", help="Where the programs go. It is made if need be.", readable=False)],
    signatures: Annotated[
        list[str] | None, Option("--signature", metavar="NAME", help="By default all of them. Repeatable.")
    ] = None,
    functions: Annotated[
        list[str] | None,
        Option("--function", metavar="NAME", help="By default __call__, if there is no signature. Repeatable."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="KEY=?,128", help="For an input whose rank the file leaves open. Repeatable."),
    ] = None,
    cpus: Annotated[
        list[str] | None, Option("--cpu", metavar="CPU", help="Such as x86-64-v3. By default this one. Repeatable.")
    ] = None,
    engine: options.Engine = "auto",
    tags: options.Tags = None,
    checkpoint: options.Checkpoint = None,
) -> None:
    """Compile a model's signatures into a folder, so that a process that loads it with that cache need not."""
    from tensorkiln.model import Model
    from tensorkiln.model.arguments import parse_tags
    from tensorkiln.model.functions import input_keys, precompile_function
    from tensorkiln.model.loading import LoadedModel, LoadOptions, checked_cache
    from tensorkiln.model.signatures import precompile
    from tensorkiln.support import files

    if flags.current().xla_dump_to:
        raise InvalidArgumentError("--xla_dump_to turns the cache off, so it cannot go with this command")
    given, targets = options.parse_partial_shapes(shapes or ()), _targets(cpus or ["native"])
    load_options = LoadOptions(model, parse_tags(tags), checkpoint, engine, "cpu", None, None, {}, checked_cache(cache))
    deferred = {}
    for target in targets:
        with Model(LoadedModel(load_options, target)) as loaded:
            chosen, called = _chosen(loaded, signatures, functions, given)
            with files.accessing(cache, "write to the cache"):
                cache.mkdir(parents=True, exist_ok=True)
            for name, signature in chosen.items():
                own = {key: shape for key, shape in given.items() if key in signature.inputs}
                deferred[name] = precompile(signature, own, for_this_process=False)
            for name, function in called.items():
                own = {key: shape for key, shape in given.items() if key in input_keys(function)}
                deferred[f"{name}()"] = precompile_function(function, own, for_this_process=False)
    _show(deferred, ", ".join(target.cpu for target in targets))


def _targets(cpus: Sequence[str]) -> list[Target]:
    """Gives a target for each instruction set, since the cache holds one program for each."""
    from tensorkiln.export import machines

    try:
        return list({target.cpu: target for target in (machines.choose(None, cpu) for cpu in cpus)}.values())
    except InvalidArgumentError as error:
        if error.hint and "--target" in error.hint:
            error.hint = "compile on a machine of that architecture"
        raise


def _chosen(
    model: Model, signatures: Sequence[str] | None, functions: Sequence[str] | None, shapes: Mapping[str, object]
) -> tuple[dict[str, Signature], dict[str, Function]]:
    from tensorkiln.model.functions import input_keys

    if not (model.signatures or functions):
        if "__call__" not in model.functions:
            hint = "run each request once with the cache instead, as in `tensorkiln run --cache DIR --fetch TENSOR`"
            raise InvalidArgumentError(
                "the model has no signatures", hint="give --function" if model.functions else hint
            )
        functions = ["__call__"]
    chosen = {name: model.signatures[name] for name in signatures or (() if functions else model.signatures)}
    called = {name: model.functions[name] for name in functions or ()}
    keys = {key for signature in chosen.values() for key in signature.inputs}.union(*map(input_keys, called.values()))
    for key in shapes:
        if key not in keys:
            raise NotFoundError(f"no signature to compile has an input {key!r}", hint=nearest(key, sorted(keys)))
    return chosen, called


def _show(deferred: Mapping[str, Sequence[Deferred]], instruction_sets: str) -> None:
    for name, parts in deferred.items():
        extent = "not compiled" if any(x.node is None for x in parts) else "partly compiled" if parts else "compiled"
        show(f"{name}: {extent} for {instruction_sets}")
    for name, parts in deferred.items():
        nodes = defaultdict(list)
        for node, reason in parts:
            nodes[reason].append(node or "the whole request")
        show_table(f"Left to the first call of {name}", [(abridged(x, _EXAMPLES), why) for why, x in nodes.items()])

"""`tensorkiln export`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

import tensorkiln
from tensorkiln.cli import options
from tensorkiln.errors import InvalidArgumentError

_SIZES = re.compile(r"[(\[]?((?:[0-9]{1,19}(?:,[0-9]{1,19})*,?)?)[)\]]?")


def export(
    model: options.Model,
    name: Annotated[str, Option("--name", metavar="NAME", help="A C identifier, for the files and the functions.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where NAME.h, NAME.o and NAME.weights go.", readable=False)],
    shapes: Annotated[
        list[str] | None, Option("--shape", metavar="KEY=1,784", help="An input's sizes. Repeatable.")
    ] = None,
    signature: options.SignatureName = None,
    fetches: options.Fetches = None,
    config: Annotated[
        Path | None, Option(metavar="tf2xla.pbtxt", help="tfcompile's feeds, fetches and variables.", readable=False)
    ] = None,
    target: Annotated[
        str | None, Option(metavar="TRIPLE", help="x86_64-linux-gnu or aarch64-linux-gnu. By default this machine's.")
    ] = None,
    cpu: Annotated[
        str | None, Option("--cpu", metavar="CPU", help="Such as x86-64-v3. By default this one, or any of --target.")
    ] = None,
    tags: options.Tags = None,
    checkpoint: options.Checkpoint = None,
) -> None:
    """Compile a model to a C header, an object file and a file of weights."""
    from tensorkiln.cli.run import _default_signature
    from tensorkiln.export import building, calls, lowering, machines, tfcompile, writing
    from tensorkiln.model.requests import only_op_errors

    if not (name.isascii() and name.isidentifier()):
        raise InvalidArgumentError(f"--name {name!r} must be a C identifier: letters, digits and _, but no digit first")
    if config and (signature or fetches):
        raise InvalidArgumentError("--config says what to compute, so it cannot go with --signature or --fetch")
    given, machine = _parse_shapes(shapes or ()), machines.choose(target, cpu)
    with tensorkiln.load(model, tags=tags, checkpoint=checkpoint) as loaded, only_op_errors():
        source = loaded._requests.source
        if config:
            call = tfcompile.read_call(config, source, given)
        elif fetches and signature is None:
            call = calls.of_fetches(source, fetches, given)
        else:
            call = calls.of_signature(
                loaded.signatures[signature or _default_signature(loaded)]._definition, fetches or (), given
            )
        program = lowering.lower_call(call, source, loaded._requests.session.resources)
        contents = building.build(program, name, machine)
    writing.write_together(out, contents)


def _parse_shapes(assignments: Iterable[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for assignment in assignments:
        key, _, text = assignment.rpartition("=")
        if not (key and (match := _SIZES.fullmatch(re.sub(r"\s*,\s*", ",", text.strip())))):
            raise InvalidArgumentError(f"--shape {assignment!r} must be like KEY=1,784, or KEY= for a scalar")
        if key in shapes:
            raise InvalidArgumentError(f"--shape gives {key!r} twice")
        shapes[key] = tuple(int(size) for size in match[1].split(",") if size)
    return shapes

"""`tensorkiln export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import tensorkiln
from tensorkiln.cli import options
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.support import progress


def export(
    model: options.Model,
    name: Annotated[str, Option("--name", metavar="NAME", help="A C identifier, for the files and the functions.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where NAME.h, NAME.o and NAME.weights go.", readable=False)],
    shapes: options.Shapes = None,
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
    from tensorkiln.export import building, interface, lowering, machines, tfcompile, writing
    from tensorkiln.model import internals
    from tensorkiln.model.calls import choose_call
    from tensorkiln.model.requests import only_op_errors

    if not (name.isascii() and name.isidentifier()):
        raise InvalidArgumentError(f"--name {name!r} must be a C identifier: letters, digits and _, but no digit first")
    if config and (signature or fetches):
        raise InvalidArgumentError("--config says what to compute, so it cannot go with --signature or --fetch")
    given, machine = options.parse_shapes(shapes or ()), machines.choose(target, cpu)
    with (
        tensorkiln.load(model, tags=tags, checkpoint=checkpoint) as loaded,
        only_op_errors(),
        progress.activity("Compiling"),
    ):
        source = internals(loaded).source
        if config:
            chosen = tfcompile.read_interface(config, source, given)
        else:
            chosen = interface.of_call(choose_call(loaded, signature, fetches or ()), source, given)
        program = lowering.lower_interface(chosen, source, internals(loaded).session.resources)
        contents = building.build(program, name, machine)
    writing.write_together(out, contents)

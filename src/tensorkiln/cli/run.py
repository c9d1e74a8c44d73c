"""`tensorkiln run`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import tensorkiln
from tensorkiln.cli import options
from tensorkiln.cli.terminal import show
from tensorkiln.errors import InvalidArgumentError, NotFoundError, nearest

if TYPE_CHECKING:
    from tensorkiln.dtypes import Array


def run(
    model: options.Model,
    signature: options.SignatureName = None,
    assignments: options.Assignments = None,
    inputs_file: options.InputsFile = None,
    fetches: options.Fetches = None,
    output: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Save the results, and do not print them.", readable=False)
    ] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Stop the request after this long.")] = None,
    engine: options.Engine = "auto",
    device: options.Device = "cpu",
    threads: options.Threads = None,
    tags: options.Tags = None,
    checkpoint: options.Checkpoint = None,
) -> None:
    """Run a model once, and print or save its results."""
    from tensorkiln.cli import arrays

    inputs = arrays.read_inputs(assignments or (), inputs_file)
    with tensorkiln.load(
        model, tags=tags, checkpoint=checkpoint, engine=engine, device=device, threads=threads
    ) as loaded:
        if fetches and signature is None:
            results = _fetch(loaded, fetches, inputs, timeout)
        else:
            results = _call(loaded, signature or _default_signature(loaded), fetches or [], inputs, timeout)
    if output:
        arrays.write_outputs(output, results)
        return
    for name, value in results.items():
        show(f"{name}: {tensorkiln.TensorSpec(value.dtype, value.shape)}")
        for line in str(value).splitlines():
            show(line)


def _default_signature(model: tensorkiln.Model) -> str:
    if not model.signatures:
        hint = "name what to compute with --fetch; `tensorkiln inspect` lists the likely outputs"
        raise InvalidArgumentError("the model has no signatures", hint=hint)
    return next(iter(model.signatures)) if len(model.signatures) == 1 else "serving_default"


def _call(
    model: tensorkiln.Model, name: str, keys: list[str], inputs: Mapping[str, Any], timeout: float | None
) -> dict[str, Array]:
    signature = model.signatures[name]
    for key in keys:
        if key not in signature.outputs:
            raise NotFoundError(f"the signature {name!r} has no output {key!r}", hint=nearest(key, signature.outputs))
    results = signature.run(inputs, timeout)
    return {key: results[key] for key in keys or results}


def _fetch(
    model: tensorkiln.Model, names: list[str], inputs: Mapping[str, Any], timeout: float | None
) -> dict[str, Array]:
    """Unlike in Python, "y" means "y:0" if there is such a tensor: nobody runs a command to see nothing."""
    source = model._requests.source
    wanted = {name: f"{name}:0" if name in source.nodes and source.output_count(name) != 0 else name for name in names}
    return {name: value for name, value in model.run(wanted, inputs, timeout).items() if value is not None}

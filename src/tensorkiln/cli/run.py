"""`tensorkiln run`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

import tensorkiln
from tensorkiln.cli import options
from tensorkiln.cli.terminal import show


def run(
    model: options.Model,
    signature: options.SignatureName = None,
    function: Annotated[
        str | None, Option(metavar="NAME", help="A saved tf.function. By default __call__, if there is no signature.")
    ] = None,
    assignments: options.Assignments = None,
    inputs_file: options.InputsFile = None,
    fetches: options.Fetches = None,
    output: options.OutputFile = None,
    timeout: options.Timeout = None,
    engine: options.Engine = "auto",
    device: options.Device = "cpu",
    threads: options.Threads = None,
    tags: options.Tags = None,
    checkpoint: options.Checkpoint = None,
    cache: options.Cache = None,
    folders: options.Folders = None,
) -> None:
    """Run a model once, and print or save its results."""
    from tensorkiln.cli import arrays
    from tensorkiln.model.calls import run_chosen

    inputs = arrays.read_inputs(assignments or (), inputs_file)
    with tensorkiln.load(
        model,
        tags=tags,
        checkpoint=checkpoint,
        engine=engine,
        device=device,
        threads=threads,
        cache=cache,
        folders=folders or (),
    ) as loaded:
        results = run_chosen(loaded, signature, function, fetches or [], inputs, timeout)
    if output:
        arrays.write_outputs(output, results)
        return
    for name, value in results.items():
        show(f"{name}: {tensorkiln.TensorSpec(value.dtype, value.shape)}")
        for line in str(value).splitlines():
            show(line)

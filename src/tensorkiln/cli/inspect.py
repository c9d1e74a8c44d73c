"""`tensorkiln inspect`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tensorkiln.cli import options
from tensorkiln.cli.terminal import abridged, show, show_table
from tensorkiln.errors import FailedPreconditionError
from tensorkiln.support import progress

if TYPE_CHECKING:
    from tensorkiln.model.summary import Summary

_EXAMPLES = 3
_MAX_LIKELY_TENSORS = 20
_MAX_FUNCTIONS = 20


def inspect(
    model: options.Model,
    as_json: Annotated[bool, Option("--json", help="Print JSON, which also has every node.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a page with a picture of the graph.", readable=False)
    ] = None,
    check: Annotated[bool, Option("--check", help="Exit with 1 if a signature could not run here.")] = False,
    shapes: options.Shapes = None,
    device: options.Device = "cpu",
    tags: options.Tags = None,
    checkpoint: options.Checkpoint = None,
) -> None:
    """Show a model's signatures, variables and ops, and what is unsupported or would not be compiled."""
    from tensorkiln.model.readiness import obstacles
    from tensorkiln.model.requests import only_op_errors
    from tensorkiln.model.summary import summarize

    with progress.activity("Inspecting"), only_op_errors():
        summary = summarize(model, tags, checkpoint, device, options.parse_shapes(shapes or ()))
        if html:
            _write_page(summary, html)
        text = _json(summary) if as_json else None
        found = obstacles(summary) if check else []
    if text:
        print(text)
    elif not html:
        _show(summary)
    if found:
        raise FailedPreconditionError(f"the model cannot run here: {'. '.join(found)}")


def _write_page(summary: Summary, path: Path) -> None:
    from tensorkiln.report.page import page
    from tensorkiln.support import files

    with files.replacing(path) as file:
        file.write(page(summary).encode())


def _json(summary: Summary) -> str:
    from tensorkiln.report.contents import Contents
    from tensorkiln.report.document import document

    return json.dumps(document(summary, Contents(summary.source)), indent=2 if sys.stdout.isatty() else None)


def _show(summary: Summary) -> None:
    from tensorkiln.frontends.tensorflow import tags_of
    from tensorkiln.model.readiness import missing_libraries

    source, missing = summary.source, missing_libraries(summary)
    chosen, available = tags_of(source)
    show(f"{source.format} {source.path}")
    if available:
        others = [",".join(tags) for tags in available if tags != chosen]
        show(f"Tags: {','.join(chosen)}" + (f" (other MetaGraphs: {'; '.join(others)})" if others else ""))
    if summary.variables:
        show(f"Checkpoint: {source.checkpoint or 'none'}")
    for name, signature in summary.signatures.items():
        sides = ("input", signature.inputs), ("output", signature.outputs)
        rows = [(role, key, str(x.spec), x.name) for role, tensors in sides for key, x in tensors.items()]
        show_table(f"Signature {name}", rows)
    show_table("Functions", _function_rows(summary))
    for title, tensors in ("Likely inputs", summary.likely_inputs), ("Likely outputs", summary.likely_outputs):
        listed = [(x.name, str(x.spec)) for x in tensors[:_MAX_LIKELY_TENSORS]]
        show_table(title, listed + [(f"and {len(tensors) - len(listed)} more", "")] * (len(tensors) > len(listed)))
    show_table("Variables", [(name, str(spec)) for name, spec in summary.variables.items()])
    show_table(f"Ops ({summary.op_counts.total()})", _by_count(summary.op_counts))
    if summary.device != "cpu":
        for device, counts in summary.ops_by_device().items():
            show_table(f"Placed on {device} ({counts.total()})", _by_count(counts))
    show_table("Unsupported ops", _by_op(summary.unsupported))
    show_table("Unsupported ops that these outputs do not need", _by_op(summary.unsupported_elsewhere))
    show_table(
        "Not compiled",
        [(op, why, abridged(sorted(names), _EXAMPLES)) for (op, why), names in sorted(summary.uncompiled.items())],
    )
    show_table("Missing libraries", [(", ".join(sorted(ops)), why) for why, ops in missing.items()])
    show_table("Cannot run", (summary.faults | summary.function_faults).items())
    if not (summary.unsupported or summary.faults or missing):
        show()
        show("Every op that these outputs need is supported.")


def _function_rows(summary: Summary) -> Iterable[Sequence[str]]:
    traced = [(name, saved.traces) for name, saved in summary.functions.items() if saved.traces]
    for name, traces in traced[:_MAX_FUNCTIONS]:
        yield from ((name, f"({trace.arguments_text}) -> {trace.results!r}") for trace in traces)
    if len(traced) > _MAX_FUNCTIONS:
        yield f"and {len(traced) - _MAX_FUNCTIONS} more", "(--json lists them all)"


def _by_count(counts: Mapping[str, int]) -> Iterable[Sequence[str]]:
    return [(op, str(count)) for op, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))]


def _by_op(nodes: Mapping[str, set[str]]) -> Iterable[Sequence[str]]:
    return [(op, abridged(sorted(names), _EXAMPLES)) for op, names in sorted(nodes.items())]

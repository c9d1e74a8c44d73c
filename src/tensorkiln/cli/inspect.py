"""`tensorkiln inspect`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorkiln.cli import options
from tensorkiln.cli.terminal import show, show_table

if TYPE_CHECKING:
    from tensorkiln.model.summary import Summary

_EXAMPLES = 3
_MAX_GUESSES = 20


def inspect(model: options.Model, tags: options.Tags = None, checkpoint: options.Checkpoint = None) -> None:
    """Show a model's signatures, variables and ops, and what is unsupported or would not be compiled."""
    from tensorkiln.model.summary import summarize

    _show(summarize(model, tags, checkpoint))


def _show(summary: Summary) -> None:
    source = summary.source
    show(f"{source.kind} {source.path}")
    if source.tag_sets:
        others = [",".join(tags) for tags in source.tag_sets if tags != source.tags]
        show(f"Tags: {','.join(source.tags)}" + (f" (other MetaGraphs: {'; '.join(others)})" if others else ""))
    if summary.variables:
        show(f"Checkpoint: {source.checkpoint or 'none'}")
    for name, signature in source.signatures.items():
        sides = ("input", signature.inputs), ("output", signature.outputs)
        rows = [(role, key, str(x.spec), x.name) for role, tensors in sides for key, x in tensors.items()]
        show_table(f"Signature {name}", rows)
    for title, tensors in ("Likely inputs", summary.likely_inputs), ("Likely outputs", summary.likely_outputs):
        guesses = [(x.name, str(x.spec)) for x in tensors[:_MAX_GUESSES]]
        show_table(title, guesses + [(f"and {len(tensors) - len(guesses)} more", "")] * (len(tensors) > len(guesses)))
    show_table("Variables", [(name, str(spec)) for name, spec in summary.variables.items()])
    counts = sorted(summary.op_counts.items(), key=lambda item: (-item[1], item[0]))
    show_table(f"Ops ({summary.op_counts.total()})", [(op, str(count)) for op, count in counts])
    show_table("Unsupported ops", _by_op(summary.unsupported))
    show_table("Unsupported ops that these outputs do not need", _by_op(summary.unsupported_elsewhere))
    show_table("Not compiled", [(op, why, _some(names)) for (op, why), names in sorted(summary.uncompiled.items())])
    show_table("Cannot run", summary.faults.items())
    if not (summary.unsupported or summary.faults):
        show()
        show("Every op that these outputs need is supported.")


def _by_op(nodes: Mapping[str, set[str]]) -> Iterable[Sequence[str]]:
    return [(op, _some(names)) for op, names in sorted(nodes.items())]


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:_EXAMPLES]) + (
        f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
    )

"""Checks that a signature fits a table's columns and rows."""

from __future__ import annotations

from collections.abc import Collection

from tensorkiln import dtypes
from tensorkiln.errors import InvalidArgumentError, NotFoundError, UnimplementedError, nearest
from tensorkiln.frontends.source import Source
from tensorkiln.model.signatures import describe_inputs, missing_inputs, no_such_signature

# Enough to hide the cost of a call, and few enough that a large network's activations fit in memory.
DEFAULT_ROWS = 64


class ColumnLayout:
    """Maps a signature's inputs and outputs to columns. The first axis of each runs along the rows."""

    def __init__(self, source: Source, name: str) -> None:
        if name not in source.signatures:
            raise no_such_signature(name, source.signatures)
        self._source, self._definition = source, source.signatures[name]
        self._inputs: dict[tuple[str, ...], list[str]] = {}
        for key, output in self._definition.outputs.items():
            if output.spec.dtype in dtypes.COMPLEX:
                raise UnimplementedError(f"the output {key!r} is {output.spec}, and Ray has no complex columns")

    def inputs_among(self, columns: Collection[str]) -> list[str]:
        """Lists the columns to feed. Raises if the signature cannot run on a table that has these."""
        key = tuple(columns)
        if key not in self._inputs:
            inputs = [name for name in self._definition.inputs if name in columns]
            self._check_names(columns, inputs)
            self._check_axes(inputs)
            self._inputs[key] = inputs
        return self._inputs[key]

    def fixed_rows(self, inputs: Collection[str]) -> int | None:
        """Returns the batch size, if the signature allows only one."""
        shapes = (self._definition.inputs[key].spec.shape for key in inputs)
        return next((shape[0] for shape in shapes if shape and shape[0]), None)

    def _check_names(self, columns: Collection[str], inputs: list[str]) -> None:
        definition = self._definition
        if missing := missing_inputs(self._source, definition, [*inputs, *definition.defaults]):
            wanted = describe_inputs(definition, missing)
            hint = nearest(missing[0], map(str, columns))
            raise NotFoundError(f"the data set has no column for the input {wanted}", hint=hint)
        if not inputs:
            raise InvalidArgumentError(f"no column is among the signature's inputs, {list(definition.inputs)}")
        if clashing := [key for key in definition.outputs if key in columns]:
            raise InvalidArgumentError(
                f"the data set already has a column for the output {', '.join(map(repr, clashing))}",
                hint="use rename_columns or drop_columns first",
            )

    def _check_axes(self, inputs: list[str]) -> None:
        for key in inputs:
            if self._definition.inputs[key].spec.shape == ():
                raise InvalidArgumentError(f"the input {key!r} is a scalar, so it cannot take a batch of rows")
        for key, output in self._definition.outputs.items():
            shape = output.spec.shape
            if shape == () or (shape and shape[0] not in (None, self.fixed_rows(inputs))):
                raise InvalidArgumentError(f"the output {key!r} is {output.spec}, so it has no entry for each row")

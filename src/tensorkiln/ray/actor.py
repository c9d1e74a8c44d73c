"""Runs in Ray's actors: cuts a table into batches that the signature takes, and joins the results to the table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.specs import shape_text
from tensorkiln.hlo.types import PartialShape
from tensorkiln.model import internals, load
from tensorkiln.ray.columns import Rows, read_column, write_column
from tensorkiln.ray.layout import DEFAULT_ROWS, ColumnLayout


class Predict:
    """Applies a signature to tables. Ray makes one in each actor, and shows this name in its progress bars."""

    def __init__(self, path: Path, signature: str, batch_size: int | None, load_options: Mapping[str, Any]) -> None:
        self._model = load(path, **load_options)
        self._signature = self._model.signatures[signature]
        self._layout = ColumnLayout(internals(self._model).source, signature)
        self._batch_size = batch_size or DEFAULT_ROWS

    def __call__(self, table: pa.Table) -> pa.Table:
        inputs = {key: read_column(table, key) for key in self._layout.inputs_among(table.column_names)}
        fixed_rows = self._layout.fixed_rows(inputs)
        batches = list(_batches(inputs, table.num_rows, fixed_rows or self._batch_size))
        results = [self._run(inputs, batch, fixed_rows or len(batch)) for batch in batches]
        positions = np.argsort(np.concatenate(batches))
        for key in self._signature.outputs:
            table = table.append_column(key, write_column([result[key] for result in results], positions))
        return table

    def _run(self, inputs: Mapping[str, Rows], batch: Array, size: int) -> dict[str, Array]:
        # Real rows fill a short batch, since zeros might fail one of the model's checks.
        filled = batch if len(batch) == size else np.resize(batch, size)
        specs = self._signature.inputs
        results = self._signature(
            {key: _reshaped_to_fit(_take(rows, filled), specs[key].shape) for key, rows in inputs.items()}
        )
        for key, result in results.items():
            if result.shape[:1] != (size,):
                shape = shape_text(result.shape)
                raise InvalidArgumentError(
                    f"the output {key!r} has shape {shape}, so it has no entry for each of {size} rows"
                )
        return {key: result[: len(batch)] for key, result in results.items()}


def _batches(inputs: Mapping[str, Rows], count: int, size: int) -> Iterator[Array]:
    """Yields the numbers of rows that can run together. Padding rows of different shapes could change their answers."""
    groups: dict[tuple[tuple[int, ...], ...], list[int]] = defaultdict(list)
    for number, rows in enumerate(zip(*(rows for rows in inputs.values() if isinstance(rows, list)))):
        groups[tuple(row.shape for row in rows)].append(number)
    for numbers in map(np.array, groups.values()) if groups else [np.arange(count)]:
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))


def _take(rows: Rows, numbers: Array) -> Array:
    return np.stack([rows[number] for number in numbers]) if isinstance(rows, list) else rows[numbers]


def _reshaped_to_fit(batch: Array, shape: PartialShape) -> Array:
    """Reshapes a tensor that the table keeps flat: a number for Keras's [?, 1], a list of 784 for [?, 28, 28]."""
    sizes = [size for size in (shape or ())[1:] if size is not None]
    if shape and len(sizes) == len(shape) - 1 and batch.ndim <= 2 and math.prod(sizes) == math.prod(batch.shape[1:]):
        return batch.reshape(len(batch), *sizes)
    return batch

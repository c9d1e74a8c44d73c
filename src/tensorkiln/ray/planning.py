"""Runs in Ray's driver: checks what it can before any actor starts, and asks Ray for what each one needs."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import InvalidArgumentError, nearest
from tensorkiln.frontends import read_source
from tensorkiln.model import load
from tensorkiln.model.arguments import PathLike, checked_count, checked_option, checked_path, parse_tags
from tensorkiln.model.loading import checked_folders
from tensorkiln.model.requests import only_op_errors
from tensorkiln.ops.libraries import library
from tensorkiln.ray.layout import DEFAULT_ROWS, ColumnLayout

if TYPE_CHECKING:
    from ray.data import ActorPoolStrategy, Dataset


def predict(
    dataset: Dataset,
    path: PathLike,
    *,
    signature: str = "serving_default",
    batch_size: int | None = None,
    compute: ActorPoolStrategy | None = None,
    **load_options: Any,
) -> Dataset:
    """Adds a column for each of a signature's outputs. Each input is read from the column that has its key.

    Like Ray's own transformations it is lazy: actors start, and each loads the model once, when the result is consumed.

    Args:
        path: as for `tensorkiln.load`. It must lead to the same files here and on every node.
        batch_size: the most rows that the model gets at once.
        compute: how many actors there are. By default Ray scales the pool.
        load_options: as for `tensorkiln.load`. An actor reserves `threads` CPUs, by default one, and a GPU if
            `device` needs one.
    """
    ray_data = library("ray.data")
    from tensorkiln.ray.actor import Predict

    checked_option("dataset", dataset, ray_data.Dataset, "a Ray Dataset")
    checked_option("compute", compute, ray_data.ActorPoolStrategy | None, "an ActorPoolStrategy")
    batch_size, options = checked_count("batch_size", batch_size), _portable_options(load_options)
    with only_op_errors():
        source = read_source(checked_path("path", path).absolute(), options["tags"], options["checkpoint"])
        layout = ColumnLayout(source, signature)
        if columns := dataset.columns(fetch_if_missing=False):
            layout.inputs_among(columns)
    if checkpoint := source.separate_checkpoint():
        options["checkpoint"] = checkpoint
    resources = _resources(options["device"], options["threads"])
    return dataset.map_batches(
        Predict,
        # The file that was found, so that an actor that starts later does not pick a newer version of the model.
        fn_constructor_args=(source.path, signature, batch_size, options | {"threads": options["threads"] or 1}),
        # Ray hands whole blocks only to actors that have no GPU.
        batch_size=batch_size or (DEFAULT_ROWS if "num_gpus" in resources else None),
        batch_format="pyarrow",
        compute=compute,
        udf_modifying_row_count=False,
        **resources,
    )


def _portable_options(given: dict[str, Any]) -> dict[str, Any]:
    """Completes `load`'s options, in a form that means the same in a process with another working folder."""
    parameters = inspect.signature(load).parameters.values()
    options = {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY}
    for name in given.keys() - options.keys():
        raise InvalidArgumentError(f"there is no option {name!r}", hint=nearest(name, options))
    options |= given
    checkpoint, cache = options["checkpoint"], options["cache"]
    return options | {
        "tags": parse_tags(options["tags"]),
        "checkpoint": None if checkpoint is None else checked_path("checkpoint", checkpoint).absolute(),
        "cache": None if cache is None else checked_path("cache", cache).absolute(),
        "folders": checked_folders(options["folders"]),
        "threads": checked_count("threads", options["threads"]),
    }


def _resources(device: str, threads: int | None) -> dict[str, Any]:
    import ray

    kind, _, number = checked_option("device", device, str, "a string").partition(":")
    if kind == "cuda" and number not in ("", "0"):
        raise InvalidArgumentError(f"device is {device!r}, but Ray chooses each actor's GPU", hint='use "cuda"')
    # An OpenCL device may be a CPU, and then no GPU would ever come.
    needs_gpu = kind == "cuda" or (kind == "opencl" and "GPU" in ray.cluster_resources())
    return ({"num_cpus": threads} if threads else {}) | ({"num_gpus": 1} if needs_gpu else {})

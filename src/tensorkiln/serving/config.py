"""Reads TensorFlow Serving's configuration files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field
from itertools import pairwise
from pathlib import Path

from tensorkiln.errors import DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError
from tensorkiln.formats.messages import Message, MessageClass, parse_text
from tensorkiln.serving import messages
from tensorkiln.serving.options import Options
from tensorkiln.support import files
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import usable_cpus

_METRICS_PATH = "/monitoring/prometheus/metrics"
_TENSORFLOW = 1  # as a ModelType


@dataclass(frozen=True)
class ModelConfig:
    base_path: Path
    latest: int | None = 1  # how many versions to serve; None is all
    specific: frozenset[int] | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    may_be_unversioned: bool = False  # Without numbered folders, the path itself is version 1.
    asks_for_logging: bool = False


@dataclass(frozen=True)
class BatchingParameters:
    max_task_size: int
    max_batch_size: int  # less than `max_task_size` if large tasks are split
    timeout: float
    max_enqueued_batches: int
    threads: int
    allowed_sizes: tuple[int, ...]
    pads_inputs: bool


def read_text(kind: MessageClass, path: Path, *, is_secret: bool = False) -> Message:
    with files.opened(path) as file:
        text = file.read()
    try:
        return parse_text(kind, text, strict=True)
    except DataLossError as error:
        # The parser quotes the line at fault.
        cause = "" if is_secret else ": " + error.message.partition(": ")[2]
        failure = f"Error parsing text-format tensorflow.serving.{kind.DESCRIPTOR.name}"
        raise InvalidArgumentError(f"Invalid protobuf file: '{path}'. {failure}{cause}") from None


def models_of(options: Options) -> dict[str, ModelConfig]:
    """Reads the models that the command line asks for."""
    if options.model_config_file:
        return models_in(read_text(messages.ModelServerConfig, Path(options.model_config_file)))
    path = _local_path(options.model_name, options.model or options.model_base_path)
    return {options.model_name: ModelConfig(path, may_be_unversioned=bool(options.model))}


def models_in(config: Message) -> dict[str, ModelConfig]:
    """Checks a ModelServerConfig."""
    if not config.HasField("model_config_list"):
        raise InvalidArgumentError("ServerModelConfig type not supported: the configuration has no model_config_list")
    models = {}
    for model in config.model_config_list.config:
        if not model.name:
            raise InvalidArgumentError(f"the model at {model.base_path!r} has no name")
        if model.name in models:
            raise InvalidArgumentError(f"Illegal to list model {model.name} multiple times in config list")
        if model.model_platform not in ("", "tensorflow") or model.model_type > _TENSORFLOW:
            raise InvalidArgumentError(f"Model {model.name} requests unsupported platform {model.model_platform}")
        policy = model.model_version_policy
        choice = policy.WhichOneof("policy_choice")
        models[model.name] = ModelConfig(
            _local_path(model.name, model.base_path),
            latest=None if choice in ("all", "specific") else max(policy.latest.num_versions, 1),
            specific=frozenset(policy.specific.versions) if choice == "specific" else None,
            labels=dict(model.version_labels),
            asks_for_logging=model.HasField("logging_config"),
        )
    return models


def missing_base_path(name: str, config: ModelConfig) -> NotFoundError:
    return NotFoundError(f"Could not find base path {config.base_path} for servable {name}")


def _local_path(name: str, text: str) -> Path:
    text = text.removeprefix("file://")
    if not text or "\0" in text:
        raise InvalidArgumentError(f"the model {name!r} needs a base_path, but has {text!r}")
    if re.match(r"\w+://", text):
        raise UnimplementedError(f"the model {name!r} is at {text!r}, which is not local", hint="mount or copy it")
    return Path(text).absolute()


def batching_parameters(path: Path | None) -> BatchingParameters:
    """Reads a file of BatchingParameters. What it leaves out has TensorFlow Serving's default."""
    given = read_text(messages.BatchingParameters, path) if path else messages.BatchingParameters()

    def number(name: str, default: int, least: int = 1) -> int:
        value: int = getattr(given, name).value if given.HasField(name) else default
        if value < least:
            raise InvalidArgumentError(f"{name} must be at least {least}, but is {value} in '{path}'")
        return value

    task_size = batch_size = number("max_batch_size", 1000)
    if given.enable_large_batch_splitting.value:
        batch_size = min(number("max_execution_batch_size", task_size), task_size)
    allowed = tuple(given.allowed_batch_sizes)
    if allowed and (allowed[-1] != batch_size or any(a >= b for a, b in pairwise((0, *allowed)))):
        raise InvalidArgumentError(
            f"allowed_batch_sizes must increase and end with the largest batch, {batch_size}, "
            f"but are {list(allowed)} in '{path}'"
        )
    return BatchingParameters(
        task_size,
        batch_size,
        number("batch_timeout_micros", 0, least=0) / 1e6,
        number("max_enqueued_batches", 10),
        number("num_batch_threads", usable_cpus()),
        allowed,
        given.pad_variable_length_inputs,
    )


def metrics_path(options: Options) -> str | None:
    """Returns the URL path of the metrics, or None if they are off."""
    if not options.monitoring_config_file:
        return None
    config = read_text(messages.MonitoringConfig, Path(options.monitoring_config_file)).prometheus_config
    return (config.path or _METRICS_PATH) if config.enable else None

"""The flags of `tensorkiln serve`: all of TensorFlow Serving's, and a few of our own."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import field, fields
from typing import TypeVar

from tensorkiln import __version__
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.support.records import dataclass

Value = TypeVar("Value")

_REST_PORT_OF_SHORT_FORM = 8501
# TensorFlow Serving's flags that have no effect here.
_IGNORED_SWITCHES = (
    "enable_grpc_healthcheck_service",
    "enable_profiler",
    "flush_filesystem_caches",
    "prefer_tflite_model",
    "remove_unused_fields_from_bundle_metagraph",
    "skip_initialize_tpu",
    "use_alts_credentials",
    "use_saved_model",
    "use_tflite_model",
    "xla_cpu_compilation_enabled",
    "xla_gpu_compilation_enabled",
)
_IGNORED = (
    *_IGNORED_SWITCHES,
    "mixed_precision",
    "num_load_threads",
    "num_tflite_interpreters",
    "num_tflite_interpreters_per_pool",
    "num_tflite_pools",
    "num_unload_threads",
    "per_process_gpu_memory_fraction",
    "platform_config_file",
    "tensorflow_inter_op_parallelism",
    "tensorflow_session_config_file",
    "thread_pool_factory_config_file",
)


def _flag(default: Value, help: str, least: float = 0, most: float = 2**63 - 1) -> Value:
    return field(default=default, metadata={"help": help, "range": (least, most)})


@dataclass(frozen=True)
class Options:
    model: str = ""  # the short form's
    ignored: tuple[str, ...] = ()  # the flags that were given and have no effect

    host: str = _flag("127.0.0.1", "The address to listen on. 0.0.0.0 or :: is every interface.")
    port: int = _flag(8500, "For gRPC. 0 turns it off.", most=65535)
    rest_api_port: int = _flag(0, "For REST. 0 turns it off. With MODEL, it is 8501 by default.", most=65535)
    grpc_socket_path: str = _flag("", "A Unix socket for gRPC.")
    grpc_channel_arguments: str = _flag("", "Such as grpc.max_connection_age_ms=2000, with commas between them.")
    ssl_config_file: str = _flag("", "An SSLConfig in text, for gRPC over TLS.")
    rest_api_enable_cors_support: bool = _flag(False, "Lets pages of any origin call the REST API.")

    model_name: str = _flag("default", "The name that clients ask for.")
    model_base_path: str = _flag("", "A folder of numbered versions.")
    model_config_file: str = _flag("", "A ModelServerConfig in text, in place of the two above.")
    model_config_file_poll_wait_seconds: float = _flag(0.0, "How often it is read again. 0 is never.", -math.inf, 1e9)
    file_system_poll_wait_seconds: float = _flag(1.0, "How often to look for versions. 0 is once.", -math.inf, 1e9)
    enable_reload_config: bool = _flag(False, "Allows HandleReloadConfigRequest, which lets a client load any path.")
    allow_version_labels_for_unavailable_models: bool = _flag(False, "A new label may name a version still to come.")
    max_num_load_retries: int = _flag(5, "For a version whose files do not change.")
    load_retry_interval_micros: int = _flag(60_000_000, "Between those tries.", -math.inf, 1e15)
    saved_model_tags: str = _flag("", "Which MetaGraph. By default the only one, or else serve.")
    enable_model_warmup: bool = _flag(True, "Runs assets.extra/tf_serving_warmup_requests before a version serves.")
    num_request_iterations_for_warmup: int = _flag(1, "How often each of those is run.")
    cache: str = _flag("", "A trusted folder of compiled programs. See `tensorkiln compile`.")
    engine: str = _flag("auto", "auto, compiled or dataflow.")
    device: str = _flag("cpu", "cpu, cuda, cuda:N, opencl or opencl:N.")

    enable_signature_method_name_check: bool = _flag(False, "A signature must have been exported for its method.")
    enable_serialization_as_tensor_content: bool = _flag(False, "Predict answers in tensor_content.")
    enable_batching: bool = _flag(False, "Joins requests along their first axis.")
    batching_parameters_file: str = _flag("", "BatchingParameters in text.")
    enable_per_model_batching_parameters: bool = _flag(False, "Prefers a version's assets.extra/batching_params.pbtxt.")
    monitoring_config_file: str = _flag("", "A MonitoringConfig in text, for Prometheus.")

    workers: int = _flag(1, "Processes, each with its own copy of the models. 0 is one for each CPU.", most=1024)
    tensorflow_intra_op_parallelism: int = _flag(0, "The threads of one call. 0 is a worker's share of the CPUs.")
    tensorflow_session_parallelism: int = _flag(0, "The same.")
    rest_api_num_threads: int = _flag(0, "The calls that run at once. 0 is twice a worker's CPUs, and at least 4.")
    grpc_max_threads: int = _flag(0, "The same. The greater of the two counts.")

    rest_api_timeout_in_ms: int = _flag(30_000, "For a REST request. 0 is none.", -math.inf, 1e12)
    grpc_timeout_in_ms: int = _flag(300_000, "For a gRPC call whose client sets no deadline. 0 is none.", most=1e12)
    max_request_bytes: int = _flag(256 << 20, "Of a body, also unzipped, and of its tensors.", 1, 2**31 - 1)
    max_queued_requests: int = _flag(4096, "That wait or run, in each worker.", 1)
    max_queued_bytes: int = _flag(1 << 30, "Of the requests that arrive, wait or run, in each worker.", 1)
    memory_limit: int = _flag(0, "The bytes that one call of a model may allocate. 0 is what the machine has.")
    drain_delay_seconds: float = _flag(0.0, "How long to serve on after SIGTERM, while no longer ready.", most=1e9)
    drain_timeout_seconds: float = _flag(25.0, "How long then to wait for the requests in flight.", most=1e9)


_FLAGS = [flag for flag in fields(Options) if flag.metadata]
_SWITCHES = {f"--{name}" for name in (*_IGNORED_SWITCHES, *(x.name for x in _FLAGS if isinstance(x.default, bool)))}


def parse(words: Sequence[str]) -> Options:
    """Parses the command line. Bad usage ends the process with 2."""
    given = vars(_parser().parse_args([f"{word}=true" if word in _SWITCHES else word for word in words]))
    if "model" in given:
        given.setdefault("rest_api_port", _REST_PORT_OF_SHORT_FORM)
    ignored = {name: given.pop(name) for name in _IGNORED if name in given}
    if ignored.get("use_alts_credentials"):  # To pass over it would serve in the clear.
        raise InvalidArgumentError("--use_alts_credentials is not supported", hint="use --ssl_config_file")
    options = Options(ignored=tuple(ignored), **given)
    _check(options)
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorkiln serve",
        usage="%(prog)s [MODEL] [--FLAG=VALUE ...]",
        description="Serves models over gRPC and REST, with TensorFlow Serving's flags and protocols.",
        epilog=f"These have no effect: {', '.join(sorted(_IGNORED))}.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Any file or folder that `load` takes.")
    parser.add_argument("--version", action="version", version=f"tensorkiln {__version__}")
    for flag in _FLAGS:
        shown = f" Default: {str(flag.default).lower()}." if flag.default else ""
        convert, form = _converter(flag.default, *flag.metadata["range"])
        parser.add_argument(f"--{flag.name}", type=convert, metavar=form, help=flag.metadata["help"] + shown)
    for name in _IGNORED:
        parser.add_argument(f"--{name}", type=_switch if name in _IGNORED_SWITCHES else str, help=argparse.SUPPRESS)
    return parser


def _converter(default: object, least: float, most: float) -> tuple[Callable[[str], object], str]:
    def number(text: str) -> float:
        value = int(text) if isinstance(default, int) else float(text)
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least:g} and {most:g}")
        return value

    if isinstance(default, bool):
        return _switch, "true|false"
    return (str, "TEXT") if isinstance(default, str) else (number, "N")


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _check(options: Options) -> None:
    if not (options.model or options.model_base_path or options.model_config_file):
        raise InvalidArgumentError("there is no model", hint="give MODEL, --model_base_path or --model_config_file")
    if options.model and (options.model_base_path or options.model_config_file):
        raise InvalidArgumentError("MODEL cannot go with --model_base_path or --model_config_file")
    if not (options.port or options.rest_api_port or options.grpc_socket_path):
        raise InvalidArgumentError("at least one of --port, --rest_api_port and --grpc_socket_path must be set")
    if options.port and options.port == options.rest_api_port:
        raise InvalidArgumentError("--rest_api_port cannot be the same as --port")
    if options.batching_parameters_file and not options.enable_batching:
        raise InvalidArgumentError("--batching_parameters_file is set without --enable_batching")
    if options.engine not in ("auto", "compiled", "dataflow"):
        raise InvalidArgumentError(f"--engine is {options.engine!r}, but must be auto, compiled or dataflow")

"""Readies a version for traffic: compiles its signatures, and replays its recorded requests."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tensorkiln import dtypes
from tensorkiln.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorkiln.formats.messages import parse
from tensorkiln.formats.records import read_records
from tensorkiln.serving import messages
from tensorkiln.serving.calls import Context
from tensorkiln.serving.limits import MAX_WARMUP_RECORDS
from tensorkiln.serving.models.metadata import DEFAULT_SIGNATURE, ServedSignature
from tensorkiln.serving.models.servable import Servable, Variant
from tensorkiln.serving.options import Options
from tensorkiln.serving.rpc.prediction import PredictionService
from tensorkiln.support import files

_log = logging.getLogger("tensorkiln")


def compile_signatures(servable: Servable, learnt: Iterable[Variant]) -> None:
    """Compiles every signature, and the variants that clients asked of the version before.

    Raises if the default signature is not supported, or none is.
    """
    unsupported = {}
    for name, signature in servable.signatures.items():
        try:
            servable.compile(_likely_variant(signature))
        except UnimplementedError as error:
            unsupported[name] = str(error)
            _log.warning("The signature %r of %s cannot run: %s", name, servable.name, error)
        except OpError as error:
            _log.warning("The signature %r of %s is left to its first call: %s", name, servable.name, error.message)
    if DEFAULT_SIGNATURE in unsupported or len(unsupported) == len(servable.signatures):
        raise UnimplementedError(unsupported.get(DEFAULT_SIGNATURE) or next(iter(unsupported.values())))
    for variant in learnt:
        if (known := servable.signatures.get(variant.signature)) and known.outputs.issuperset(variant.outputs):
            with suppress(OpError):  # The new version may take other inputs.
                servable.compile(variant)


def _likely_variant(signature: ServedSignature) -> Variant:
    # TF1 rarely declares the shape of serialized Examples, which come as a vector.
    strings = [key for key, spec in signature.inputs.items() if spec.shape is None and spec.dtype == dtypes.STRING]
    return Variant(signature.name, (), tuple((key, 1) for key in strings))


def replay(servable: Servable, path: Path, options: Options) -> None:
    """Runs the PredictionLogs in the file `path`, whichever model they name. One that fails makes the load fail."""
    service = PredictionService(lambda spec, context: servable, options)
    methods = {
        "classify_log": service.classify,
        "multi_inference_log": service.multi_inference,
        "predict_log": service.predict,
        "regress_log": service.regress,
    }
    for index, record in enumerate(read_records(path)):
        if index == MAX_WARMUP_RECORDS:
            raise InvalidArgumentError(f"Number of warmup records exceeds the maximum ({index}) at {path}")
        with files.decoding(path):
            log = parse(messages.PredictionLog, record)
        if (kind := log.WhichOneof("log_type")) is None:
            raise UnimplementedError(f"Unsupported log_type for warmup in record {index} of {path}")
        try:
            for _ in range(max(options.num_request_iterations_for_warmup, 1)):
                context = Context(options.grpc_timeout_in_ms / 1e3 or None, may_block=True)
                call = methods[kind](getattr(log, kind).request, context)
                call.encode(*(servable.run(task, context.time_left()) for task in call.tasks))
        except OpError as error:
            error.message = f"warmup record {index} of {path} failed: {error.message}"
            raise

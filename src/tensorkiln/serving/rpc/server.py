"""Listens for gRPC calls."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tensorkiln.errors import InvalidArgumentError, PermissionDeniedError, UnavailableError
from tensorkiln.serving import config, messages, status
from tensorkiln.serving.calls import Call, Context
from tensorkiln.serving.config import ModelConfig
from tensorkiln.serving.models.manager import Manager
from tensorkiln.serving.options import Options
from tensorkiln.serving.rpc.prediction import PredictionService, parse_request, spec_of
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.serving.threads import Threads
from tensorkiln.serving.workers import Worker

_log = logging.getLogger("tensorkiln")
_SECONDS_TO_FLUSH = 1.0

_Method = Callable[[bytes, Context], Awaitable[bytes]]


class GrpcServer:
    """An asyncio server, since the threaded one gives each call a thread before its message has come."""

    def __init__(
        self,
        options: Options,
        worker: Worker,
        manager: Manager,
        scheduler: Scheduler,
        reload: Callable[[Mapping[str, ModelConfig]], None],
    ) -> None:
        self._options, self._worker, self._manager, self._scheduler = options, worker, manager, scheduler
        self._reload, self._reloading = reload, Threads(1)
        self._credentials = _credentials(Path(options.ssl_config_file)) if options.ssl_config_file else None
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=list(_channel_arguments(options, worker).items()))
        self._stopping: asyncio.Task[None] | None = None
        prediction = PredictionService(manager.find, options)
        self._services: dict[str, dict[str, _Method]] = {
            "PredictionService": {
                "Predict": self._scheduled(prediction.predict),
                "Classify": self._scheduled(prediction.classify),
                "Regress": self._scheduled(prediction.regress),
                "MultiInference": self._scheduled(prediction.multi_inference),
                "GetModelMetadata": self._scheduled(prediction.get_model_metadata),
            },
            "ModelService": {"GetModelStatus": self._model_status, "HandleReloadConfigRequest": self._reload_config},
        }

    async def start(self) -> None:
        options, server = self._options, self._server
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for service, methods in self._services.items():
            full_name = f"tensorflow.serving.{service}"
            handlers = {name: self._handler(name, method) for name, method in methods.items()}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(full_name, handlers)])
            for name in (service, full_name):
                await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        host = f"[{options.host}]" if ":" in options.host else options.host
        addresses = [f"{host}:{options.port}"] if options.port else []
        if options.grpc_socket_path and not self._worker.index:  # Processes cannot share one.
            addresses.append(f"unix:{options.grpc_socket_path}")
        for address in addresses:
            try:
                if self._credentials:
                    server.add_secure_port(address, self._credentials)
                else:
                    server.add_insecure_port(address)
            except RuntimeError:
                hint = "check the key and the certificate too" if self._credentials else None
                raise UnavailableError(f"cannot listen for gRPC at {address}", hint=hint) from None
        await server.start()
        for address in addresses:
            _log.info("Running gRPC ModelServer at %s ...", address)

    async def announce_shutdown(self) -> None:
        await self._health.enter_graceful_shutdown()

    def stop_accepting(self) -> None:
        self._stopping = asyncio.create_task(self._server.stop(self._options.drain_timeout_seconds + _SECONDS_TO_FLUSH))

    async def close(self) -> None:
        """Sends what is still buffered. It does not wait for a health Watch, which never ends."""
        if self._stopping:
            await asyncio.wait([self._stopping], timeout=_SECONDS_TO_FLUSH)

    def _handler(self, api: str, method: _Method) -> grpc.RpcMethodHandler:
        scheduler, default_timeout = self._scheduler, self._options.grpc_timeout_in_ms / 1e3 or None

        async def handle(data: bytes, call: grpc.aio.ServicerContext) -> bytes:
            timeout = call.time_remaining()
            context, code = scheduler.begin(default_timeout if timeout is None else timeout), status.CANCELLED
            try:
                scheduler.hold(context, len(data))
                response, code = await method(data, context), status.OK
                return response
            except Exception as error:
                code = status.code_of(failure := status.detached(error))
                call.set_code(grpc.StatusCode[code.name])
                call.set_details(status.message_of(failure))
                return b""
            finally:
                scheduler.end(context, api, "GRPC", code)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _scheduled(self, decode: Callable[[bytes, Context], Call]) -> _Method:
        return lambda data, context: self._scheduler.answer(partial(decode, data), context)

    async def _model_status(self, data: bytes, context: Context) -> bytes:
        response = messages.GetModelStatusResponse()
        for version, state, error in self._manager.statuses(
            spec_of(parse_request(messages.GetModelStatusRequest, data))
        ):
            outcome = {"error_code": status.code_of(error).number, "error_message": status.message_of(error)}
            response.model_version_status.add(version=version, state=state, status=outcome)
        return bytes(response.SerializeToString())

    async def _reload_config(self, data: bytes, context: Context) -> bytes:
        if not self._options.enable_reload_config:
            hint = "start the server with --enable_reload_config, or use --model_config_file_poll_wait_seconds"
            raise PermissionDeniedError("reloading is off, since it lets a client load any path", hint=hint)
        configs = config.models_in(parse_request(messages.ReloadConfigRequest, data).config)
        await self._reloading.run(partial(self._reload, configs))
        return bytes(messages.ReloadConfigResponse(status={}).SerializeToString())


def _channel_arguments(options: Options, worker: Worker) -> dict[str, int | str]:
    arguments: dict[str, int | str] = {
        "grpc.max_receive_message_length": options.max_request_bytes,
        "grpc.max_send_message_length": -1,
        "grpc.so_reuseport": int(worker.count > 1),
    }
    for argument in filter(None, options.grpc_channel_arguments.split(",")):
        key, has_value, value = argument.partition("=")
        if not has_value:
            raise InvalidArgumentError(f"{argument!r} in --grpc_channel_arguments must be KEY=VALUE")
        is_number = value.removeprefix("-").isdecimal() and len(value) < 12 and abs(int(value)) < 1 << 31
        arguments[key] = int(value) if is_number else value
    return arguments


def _credentials(path: Path) -> grpc.ServerCredentials:
    given = config.read_text(messages.SSLConfig, path, is_secret=True)
    if not (given.server_key and given.server_cert) or (given.client_verify and not given.custom_ca):
        raise InvalidArgumentError(f"'{path}' needs a server_key, a server_cert, and with client_verify a custom_ca")
    pair = given.server_key.encode(), given.server_cert.encode()
    return grpc.ssl_server_credentials([pair], given.custom_ca.encode() or None, given.client_verify)

"""Listens for HTTP requests."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import partial

import orjson
from aiohttp import web

from tensorkiln.errors import InvalidArgumentError, OpError, UnavailableError
from tensorkiln.serving import metrics, status
from tensorkiln.serving.calls import Call, Context, ModelSpec
from tensorkiln.serving.models.manager import Manager
from tensorkiln.serving.options import Options
from tensorkiln.serving.rest import bodies, json_metadata, routes
from tensorkiln.serving.rest.prediction import PredictionApi
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.serving.threads import Threads
from tensorkiln.serving.workers import Worker

_log = logging.getLogger("tensorkiln")
_LIVENESS, _READINESS = "/healthz", "/readyz"
_CORS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}
_BACKLOG = 1024
_SECONDS_TO_FLUSH = 1.0


class RestServer:
    def __init__(
        self,
        options: Options,
        worker: Worker,
        manager: Manager,
        scheduler: Scheduler,
        metrics_path: str | None,
        metrics_page: Callable[[], bytes],
    ) -> None:
        self._options, self._worker, self._manager, self._scheduler = options, worker, manager, scheduler
        self._metrics_page, self._scraping = metrics_page, Threads(1)
        self._own_paths = {_LIVENESS, _READINESS, metrics_path}
        self._timeout = options.rest_api_timeout_in_ms / 1e3 if options.rest_api_timeout_in_ms > 0 else None
        self._headers = {"Content-Type": "application/json", **(_CORS if options.rest_api_enable_cors_support else {})}
        api = PredictionApi(manager.find, options)
        self._decoders = {
            "Predict": api.predict,
            "Classify": api.classify,
            "Regress": api.regress,
            "GetModelMetadata": api.metadata,
        }
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None, auto_decompress=False)
        self._listener: asyncio.Server | None = None

    async def start(self) -> None:
        host, port = self._options.host, self._options.rest_api_port
        # asyncio would take "::" for IPv6 alone, and gRPC takes it for both.
        hosts = ["0.0.0.0", "::"] if host == "::" else [host]
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                self._server, hosts, port, backlog=_BACKLOG, reuse_port=self._worker.count > 1
            )
        except OSError as error:
            raise UnavailableError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
        _log.info("Exporting HTTP/REST API at:%s:%d ...", host, port)

    async def announce_shutdown(self) -> None:
        """Asks each client to take its next request elsewhere."""
        self._headers = {**self._headers, "Connection": "close"}

    def stop_accepting(self) -> None:
        if self._listener:
            self._listener.close()

    async def close(self) -> None:
        self._server.pre_shutdown()
        await self._server.shutdown(_SECONDS_TO_FLUSH)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        try:
            if (path := request.raw_path.partition("?")[0]) in self._own_paths:
                return await self._about_the_server(path)
            if request.method == "OPTIONS" and self._options.rest_api_enable_cors_support:
                if "Origin" not in request.headers:
                    raise InvalidArgumentError("Origin header is missing in CORS preflight")
                return self._response(b"")
            api, spec = routes.route(request.method, path)
        except OpError as error:
            return self._failure(error)
        context, code = self._scheduler.begin(self._timeout), status.CANCELLED
        try:
            body, code = await self._answer(api, spec, request, context), status.OK
            return self._response(body)
        except Exception as error:
            code = status.code_of(failure := status.detached(error))
            return self._failure(failure)
        finally:
            self._scheduler.end(context, api, "REST", code)

    async def _answer(self, api: str, spec: ModelSpec, request: web.BaseRequest, context: Context) -> bytes:
        if api == routes.STATUS:
            return json_metadata.model_status(self._manager.statuses(spec))
        decode, limit = self._decoders[api], self._options.max_request_bytes
        body = await bodies.receive(request, limit, self._scheduler, context)
        if (encoding := request.headers.get("Content-Encoding", "identity")) == "identity":
            return await self._scheduler.answer(partial(decode, spec, body), context)

        def unzip_and_decode(context: Context) -> Call:
            context.require_thread()
            return decode(spec, bodies.decompressed(body, encoding, limit), context)

        return await self._scheduler.answer(unzip_and_decode, context)

    async def _about_the_server(self, path: str) -> web.Response:
        if path not in (_LIVENESS, _READINESS):
            page = await self._scraping.run(self._metrics_page)
            return web.Response(body=page, headers={"Content-Type": metrics.CONTENT_TYPE})
        if not self._manager.is_alive():
            raise UnavailableError("the server no longer looks for new versions")
        if path == _READINESS and self._scheduler.is_draining:
            raise UnavailableError("the server is draining")
        return self._response(b"{}\n")

    def _response(self, body: bytes, code: int = 200) -> web.Response:
        response = web.Response(body=body, status=code, headers=self._headers)
        if self._scheduler.is_draining:
            response.force_close()
        return response

    def _failure(self, error: OpError) -> web.Response:
        return self._response(orjson.dumps({"error": status.message_of(error)}), status.code_of(error).http)

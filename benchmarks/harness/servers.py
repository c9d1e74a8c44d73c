"""The servers that serving.py compares with `tensorkiln serve`. They take its flags.

python -m harness.servers tensorflow|empty FLAG...
"""

import asyncio
import sys

import grpc
import uvloop
from aiohttp import web

import tensorkiln
from harness import sessions
from tensorkiln.serving import options, server
from tensorkiln.serving.models.loading import Loader
from tensorkiln.serving.models.servable import Servable


class TensorFlowServable(Servable):
    """Runs each task by a Session's callable, which is TensorFlow's quickest way from Python."""

    def __init__(self, name, version, path):
        super().__init__(name, version, tensorkiln.load(path), None)  # which only describes the signatures
        self.model.close()
        self._tensorflow, self._callables = sessions.TensorFlow(path, {}), {}

    def run_if_brief(self, task):
        return None

    def run(self, task, timeout):
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        definition = self.signatures[task.signature].definition
        if task.signature not in self._callables:
            feeds, fetches = ([x.name for x in side.values()] for side in (definition.inputs, definition.outputs))
            request = CallableOptions(feed=feeds, fetch=fetches)
            self._callables[task.signature] = self._tensorflow.session._make_callable_from_options(request)
        results = self._callables[task.signature](*(task.inputs[key] for key in definition.inputs))
        return dict(zip(definition.outputs, results))


class TensorFlowLoader(Loader):
    def load(self, name, version, path, learnt, is_serving):
        return TensorFlowServable(name, version, path)


async def serve_nothing(chosen):
    """Receives each request on the same libraries, and answers at once."""

    async def over_grpc(data, context):
        return b""

    async def over_rest(request):
        await request.read()
        return web.Response(body=b"{}", content_type="application/json")

    def make_request(*parts):
        return web.BaseRequest(*parts, loop, client_max_size=chosen.max_request_bytes)

    loop, methods = asyncio.get_running_loop(), {"Predict": grpc.unary_unary_rpc_method_handler(over_grpc)}
    rpc = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("tensorflow.serving.PredictionService", methods)],
        options=[("grpc.max_receive_message_length", chosen.max_request_bytes)],
    )
    rpc.add_insecure_port(f"{chosen.host}:{chosen.port}")
    await rpc.start()
    rest = web.Server(over_rest, request_factory=make_request, access_log=None)
    await loop.create_server(rest, chosen.host, chosen.rest_api_port)
    await rpc.wait_for_termination()


if __name__ == "__main__":
    if sys.argv[1] == "empty":
        uvloop.run(serve_nothing(options.parse(sys.argv[2:])))
    else:
        server.main(options.parse(sys.argv[2:]), TensorFlowLoader)

"""Sends one request again and again to a server on loopback. The clients share its CPUs, so they do little."""

import base64
import json
import re
import selectors
import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np

from tensorkiln.formats import tensors
from tensorkiln.formats.messages import TensorProto
from tensorkiln.serving import messages

HOST = "127.0.0.1"
PATIENCE = 120


class Rest:
    """Predict in column form, with one connection for each client."""

    def __init__(self, port, model, signature, inputs):
        document = {"signature_name": signature, "inputs": {key: x.tolist() for key, x in inputs.items()}}
        self._body = json.dumps(document, default=lambda string: {"b64": base64.b64encode(string).decode()}).encode()
        self._port, self._path = port, f"/v1/models/{model}:predict"

    def answer(self, expected):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{HOST}:{self._port}{self._path}", self._body, PATIENCE) as response:
            outputs = json.load(response)["outputs"]
        return {key: np.array(outputs[key] if len(expected) > 1 else outputs, x.dtype) for key, x in expected.items()}

    def latencies(self, clients, seconds):
        head = f"POST {self._path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(self._body)}\r\n\r\n"
        request, times, end = memoryview(head.encode() + self._body), [], time.perf_counter() + seconds

        def client(connection):
            """Yields the event that it waits for."""
            while (start := time.perf_counter()) < end or not times:
                unsent = request[connection.send(request) :]
                while unsent:
                    yield selectors.EVENT_WRITE
                    unsent = unsent[connection.send(unsent) :]
                yield selectors.EVENT_READ
                headers, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
                assert headers.startswith(b"HTTP/1.1 200"), (headers, body)
                missing = int(re.search(rb"Content-Length: (\d+)", headers)[1]) - len(body)
                while missing:
                    yield selectors.EVENT_READ
                    missing -= (received := connection.recv_into(sink))
                    assert received
                times.append(time.perf_counter() - start)

        sink = bytearray(1 << 20)
        with ExitStack() as stack, selectors.DefaultSelector() as selector:
            for _ in range(clients):
                connection = stack.enter_context(socket.create_connection((HOST, self._port)))
                connection.setblocking(False)
                selector.register(connection, selectors.EVENT_WRITE, client(connection))
            while selector.get_map():
                ready = selector.select(PATIENCE)
                assert ready, "the server does not answer"
                for key, _ in ready:
                    if (event := next(key.data, None)) is None:
                        selector.unregister(key.fileobj)
                    elif event != key.events:
                        selector.modify(key.fileobj, event, key.data)
        return times


class Grpc:
    """Predict with tensor_content, and with a deadline, as tensorflow-serving-api's users send it."""

    def __init__(self, port, model, signature, inputs):
        protos = {key: tensors.from_array(x) for key, x in inputs.items()}
        request = messages.PredictRequest(model_spec={"name": model, "signature_name": signature}, inputs=protos)
        self._port, self._body = port, request.SerializeToString()

    def _connect(self, stack):
        # Channels share a connection unless they are told not to, and it would then reach only one worker.
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        channel = stack.enter_context(grpc.insecure_channel(f"{HOST}:{self._port}", options))
        return channel.unary_unary("/tensorflow.serving.PredictionService/Predict")

    def answer(self, expected):
        with ExitStack() as stack:
            response = messages.PredictResponse.FromString(self._connect(stack)(self._body, PATIENCE))
        protos = {key: TensorProto.FromString(x.SerializeToString()) for key, x in response.outputs.items()}
        return {key: tensors.to_array(x) for key, x in protos.items()}

    def latencies(self, clients, seconds):
        times, end = [], time.perf_counter() + seconds

        def client(predict):
            own = []
            while (start := time.perf_counter()) < end or not own:
                predict(self._body, PATIENCE)
                own.append(time.perf_counter() - start)
            return own

        with ExitStack() as stack, ThreadPoolExecutor(clients) as threads:
            for own in threads.map(client, [self._connect(stack) for _ in range(clients)]):
                times += own
        return times

"""Starts `tensorkiln serve` on loopback, and calls it as clients of TensorFlow Serving do."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import grpc
import pytest

PATIENCE = 120


def free_ports(count):
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return outcome


def model_config(**models):
    """Writes a ModelServerConfig. A model is its path, or its path and more of its fields."""
    entries = [(name, *(x if isinstance(x, tuple) else (x, ""))) for name, x in models.items()]
    configs = (
        f'config {{ name: "{x}" base_path: "{path}" model_platform: "tensorflow" {more} }}' for x, path, more in entries
    )
    return f"model_config_list {{ {' '.join(configs)} }}"


def failure(method, request, timeout=PATIENCE):
    """Returns the code's name and the message of a gRPC call that must fail."""
    with pytest.raises(grpc.RpcError) as caught:
        method(request, timeout)
    return caught.value.code().name, caught.value.details()


class Server:
    def __init__(self, *words, ready_workers=1):
        self.port, self.rest_port = free_ports(2)
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        ports = f"--port={self.port}", f"--rest_api_port={self.rest_port}"
        command = [sys.executable, "-m", "tensorkiln", "serve", *ports, *map(str, words)]
        self.process = subprocess.Popen(command, stderr=self._log)
        try:
            self.wait_for_log("Exporting HTTP/REST API", ready_workers)
        except BaseException:
            self.process.kill()
            raise
        self.channel = grpc.insecure_channel(f"127.0.0.1:{self.port}")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()
        self.process.terminate()
        try:
            assert self.process.wait(PATIENCE) == 0, self.log
            assert "Unexpected" not in self.log and "Traceback" not in self.log, self.log
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def wait_for_log(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count or self.process.poll() is not None)
        assert self.log.count(text) >= count, self.log

    def connect(self):
        return HTTPConnection("127.0.0.1", self.rest_port, PATIENCE)

    def http(self, path, body=None, headers=None, method=None):
        """Returns the response, with its body as `content`."""
        with closing(self.connect()) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            response = connection.getresponse()
            response.content = response.read()
            return response

    def rest(self, target, body=None, **options):
        """Returns the status and the JSON of a request under /v1/models/."""
        response = self.http(target if target.startswith("/") else f"/v1/models/{target}", body, **options)
        assert response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(response.content)

    def states(self, model):
        versions = self.rest(model)[1].get("model_version_status", [])
        return {int(x["version"]): (x["state"], x["status"]["error_code"]) for x in versions}

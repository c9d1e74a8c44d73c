"""Batching, workers, TLS, start-up and draining, each of which needs a server of its own."""

import json
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import text_format
from support import served_models
from support.manual import ROOT
from support.served_models import outputs_of, predict_request
from support.servers import PATIENCE, Server, failure, free_ports, model_config, wait_until
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from tensorkiln.cli import main
from tensorkiln.errors import DeadlineExceededError, InvalidArgumentError
from tensorkiln.model import internals
from tensorkiln.serving import config
from tensorkiln.serving.calls import Task
from tensorkiln.serving.models.loading import Loader
from tensorkiln.serving.options import Options


@pytest.fixture(scope="module")
def batching(models):
    # With so long a timeout, a batch runs only once it is full.
    (models / "batching.conf").write_text(
        "max_batch_size { value: 8 } batch_timeout_micros { value: 600000000 } pad_variable_length_inputs: true "
        "enable_large_batch_splitting { value: true } max_execution_batch_size { value: 4 }"
    )
    with Server(
        "--model_name=zoo",
        f"--model_base_path={models / 'zoo'}",
        "--enable_batching",
        f"--batching_parameters_file={models / 'batching.conf'}",
        "--enable_serialization_as_tensor_content=true",
    ) as server:
        yield server


def look_up_together(server, *requests):
    bodies = [{"signature_name": "lookup", "inputs": x} for x in requests]
    with ThreadPoolExecutor(len(bodies)) as threads:
        return [x.get("outputs", status) for status, x in threads.map(lambda x: server.rest("zoo:predict", x), bodies)]


def test_requests_share_a_batch_and_are_padded(batching):
    assert look_up_together(batching, [[0, 1]], [[2], [1]], [[1, 2]]) == [
        {"y": [[10, 20]], "batch": [4]},
        {"y": [[30, 30], [20, 30]], "batch": [4, 4]},
        {"y": [[20, 30]], "batch": [4]},
    ]


def test_a_bad_request_in_a_batch_fails_alone(batching):
    answers = look_up_together(batching, [[0]], [[99]], [[1]], [[2]])
    assert [x if x == 400 else x["y"] for x in answers] == [[[10]], 400, [[20]], [[30]]]


def test_large_tasks_are_split_or_refused(batching):
    predict = PredictionServiceStub(batching.channel).Predict
    response = predict(predict_request("zoo", "lookup", i=[[0], [1]] * 4))
    assert outputs_of(response) == {"y": [[10], [20]] * 4, "batch": [4] * 8} and response.outputs["y"].tensor_content
    assert "Task size 9 is larger than maximum" in failure(predict, predict_request("zoo", "lookup", i=[[0]] * 9))[1]
    assert outputs_of(predict(predict_request("zoo", "float32", x=1.0))) == {"y": 1.0}  # It has no axis to join.
    assert failure(predict, predict_request("zoo", "int32", x=[1]), timeout=0.05)[0] == "DEADLINE_EXCEEDED"


def test_a_lone_request_runs_at_the_timeout_and_draining_answers_what_is_in_flight(models, tmp_path):
    (tmp_path / "batching.conf").write_text(
        "max_batch_size { value: 4 } batch_timeout_micros { value: 1000 } allowed_batch_sizes: [1, 4] "
        "num_batch_threads { value: 3 }"
    )
    batching = "--enable_batching", f"--batching_parameters_file={tmp_path / 'batching.conf'}"
    with Server(*batching, models / "zoo", "--rest_api_timeout_in_ms=2000", "--drain_delay_seconds=0.5") as server:
        predict = PredictionServiceStub(server.channel).Predict
        assert outputs_of(predict(predict_request("default", "lookup", i=[[0], [1]])))["batch"] == [4, 4]
        body = json.dumps({"signature_name": "lookup", "inputs": [[2]]}).encode()
        endless, slow = server.connect(), server.connect()
        endless.request("POST", "/v1/models/default:predict", json.dumps({"signature_name": "spin", "inputs": [2**62]}))
        slow.request("POST", "/v1/models/default:predict", body[:5], {"Content-Length": str(len(body))})
        call = predict.future(predict_request("default", "spin", n=np.int64([2**62])), 1.5)
        server.process.terminate()
        wait_until(lambda: server.rest("/readyz")[0] == 503)
        wait_until(lambda: is_refused(server.rest_port))
        slow.send(body[5:])
        response = slow.getresponse()
        assert json.load(response)["outputs"]["y"] == [[30]] and response.headers["Connection"] == "close"
        assert (endless.getresponse().status, call.code().name) == (504, "DEADLINE_EXCEEDED")
        assert server.process.wait(PATIENCE) == 0 and "0 requests unanswered" in server.log


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_workers_share_the_ports_the_reload_call_and_the_metrics(models, tmp_path):
    (tmp_path / "monitoring.conf").write_text('prometheus_config { enable: true path: "/metrics" }')
    words = "--workers=2", "--enable_reload_config", f"--monitoring_config_file={tmp_path / 'monitoring.conf'}"
    with Server(ROOT / "examples" / "classifier.pbtxt", *words, ready_workers=2) as server:
        assert server.rest("default:predict", {"instances": [[2, 3]]})[0] == 200
        text_format.Parse(model_config(half=models / "half"), (request := ReloadConfigRequest()).config)
        ModelServiceStub(server.channel).HandleReloadConfigRequest(request)
        assert server.log.count("Successfully loaded servable version {name: half") == 2
        assert all(server.rest("half:predict", {"inputs": [[2]]})[1] == {"outputs": [[3]]} for _ in range(30))
        assert b'request_count{model_name="half",status="OK"} 30.0' in server.http("/metrics").content
        assert len(set(re.findall(r"\[(\d+)\] Exporting", server.log))) == 2
    assert is_refused(server.port) and is_refused(server.rest_port)


def test_tls(models, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost".split()  # noqa: SIM905
    subprocess.run([*openssl, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    texts = {"server_key": key, "server_cert": certificate, "custom_ca": certificate}
    (tmp_path / "ssl.conf").write_text(
        "".join(f"{name}: {json.dumps(x.read_text())}\n" for name, x in texts.items()) + "client_verify: true"
    )
    with Server(models / "half", f"--ssl_config_file={tmp_path / 'ssl.conf'}") as server:
        request, pem = predict_request("default", x=[[2.0]]), certificate.read_bytes()

        def predict(*client):
            options = [("grpc.ssl_target_name_override", "localhost")]
            channel = grpc.secure_channel(
                f"127.0.0.1:{server.port}", grpc.ssl_channel_credentials(pem, *client), options
            )
            return PredictionServiceStub(channel).Predict

        assert outputs_of(predict(key.read_bytes(), pem)(request)) == {"y": [[3.0]]}
        assert failure(predict(), request)[0] == "UNAVAILABLE"
        assert failure(PredictionServiceStub(server.channel).Predict, request)[0] == "UNAVAILABLE"


def test_the_serving_process_compiles_neither_a_cached_version_nor_a_new_one(publish, tmp_path, monkeypatch):
    base, programs = tmp_path / "net", tmp_path / "programs"
    publish("1", base / "1")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(base), "--cache", str(programs), "--shape", "inputs=?"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with Server(base, "--cache", programs, "--file_system_poll_wait_seconds=0.05") as server:
        assert server.rest("default:predict", {"inputs": [[2]]})[1] == {"outputs": [[4]]}
        served_models.write_affine(tmp_path / "other", 7.0, ballast=5)
        (tmp_path / "other").rename(base / "2")
        wait_until(lambda: server.states("default")[1][0] == "END")
        assert server.rest("default:predict", {"inputs": [[2]]})[1] == {"outputs": [[8]]}
        assert "llvmlite" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_a_new_version_compiles_what_was_asked_of_the_old_one(models, monkeypatch):
    loader, task = Loader(Options(), 1, None), Task("pair", ("sum",), dict.fromkeys("ab", np.ones(2, np.float32)))
    old = loader.load("zoo", 1, models / "zoo" / "1", [], is_serving=False)
    old.run(task, None)
    new = loader.load("zoo", 2, models / "zoo" / "1", old.variants(), is_serving=False)
    monkeypatch.setattr(internals(new.model).session.compiler, "compiling", None)
    assert {key: x.tolist() for key, x in new.run(task, None).items()} == {"sum": [2, 2]}


def test_an_endless_warmup_request_fails_the_load(models, tmp_path):
    folder = shutil.copytree(models / "zoo" / "1", tmp_path / "1")
    served_models.write_warmup(folder, predict_request("zoo", "spin", n=np.int64([2**62])))
    with pytest.raises(DeadlineExceededError, match="warmup record 0"):
        Loader(Options(grpc_timeout_in_ms=10), 1, None).load("zoo", 1, folder, [], is_serving=False)


def test_a_server_that_cannot_start_says_why_and_ends(server, tmp_path):
    (tmp_path / "bad.conf").write_text("improperly formatted file")
    free = f"--port={free_ports(1)[0]}", "--rest_api_port=0"
    for words, message in [
        ((f"--model_config_file={tmp_path / 'bad.conf'}", *free), f"Invalid protobuf file: '{tmp_path / 'bad.conf'}'"),
        ((tmp_path / "missing", *free), "1 model(s) did not become available"),
        ((tmp_path, *free, f"--port={server.port}"), "Address already in use"),
    ]:
        command = [sys.executable, "-m", "tensorkiln", "serve", *words]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode == 1 and message in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--help", 0, "--model_base_path"),
        ("", 1, "there is no model"),
        ("m --model_nam=x", 2, "unrecognized arguments"),
        ("m --port=70000", 2, "is not between 0 and 65535"),
        ("m --enable_batching=maybe", 2, "neither true nor false"),
        ("m --batching_parameters_file=x", 1, "without --enable_batching"),
        ("m --port=8501", 1, "cannot be the same"),
        ("m --use_alts_credentials", 1, "not supported"),
        ("m --tf_xla_auto_jit=x", 1, "bad value"),
    ],
)
def test_usage(capsys, words, code, message):
    with pytest.raises(SystemExit) as caught:
        main(["serve", *words.split()])
    assert caught.value.code == code and message in "".join(capsys.readouterr())


@pytest.mark.parametrize("text", ["max_batch_size { value: 0 }", "allowed_batch_sizes: [2, 4]", "size: 1"])
def test_bad_batching_parameters(tmp_path, text):
    (tmp_path / "batching.conf").write_text(text)
    with pytest.raises(InvalidArgumentError, match=r"batching\.conf"):
        config.batching_parameters(tmp_path / "batching.conf")

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import text_format
from support import served_models
from support.served_models import outputs_of, predict_request
from support.servers import PATIENCE, Server, failure, model_config, wait_until
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

AVAILABLE, ENDED = ("AVAILABLE", "OK"), ("END", "OK")
TWO, THREE = "00000123", "1"  # the versions of `half` that add those


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "models.conf").write_text(model_config())
    return path


@pytest.fixture(scope="module")
def changing(config_file):
    with Server(
        f"--model_config_file={config_file}",
        "--model_config_file_poll_wait_seconds=0.05",
        "--file_system_poll_wait_seconds=0.05",
        "--enable_reload_config",
        "--max_num_load_retries=1",
        "--load_retry_interval_micros=1000",
    ) as server:
        yield server


def reload_request(**models):
    text_format.Parse(model_config(**models), (request := ReloadConfigRequest()).config)
    return request


@pytest.fixture
def reload(changing):
    return ModelServiceStub(changing.channel).HandleReloadConfigRequest


def offset(server, target):
    return server.rest(f"{target}:predict", {"inputs": [[0]]})[1].get("outputs", [[None]])[0][0]


def test_the_configuration_file_is_followed_unless_it_is_broken(changing, config_file, models):
    def write(text):
        config_file.with_suffix(".new").write_text(text)
        config_file.with_suffix(".new").rename(config_file)

    write(model_config(a=models / "half"))
    wait_until(lambda: offset(changing, "a") == 2)
    for text, complaint in [
        (
            "model_config_list { config { nome: 'a' } }",
            "Error parsing text-format tensorflow.serving.ModelServerConfig",
        ),
        ("", "has no model_config_list"),
        (model_config(b=models / "nowhere"), "Could not find base path"),
        (model_config(b="gs://bucket/b"), "is not local"),
    ]:
        write(text)
        changing.wait_for_log(complaint)
        assert offset(changing, "a") == 2
    write(model_config(b=(models / "half", "model_version_policy { specific { versions: 1 } }")))
    wait_until(lambda: offset(changing, "b") == 3)
    assert offset(changing, "a") is None
    wait_until(lambda: changing.states("a") == {123: ENDED})


def test_policies_and_labels(changing, reload, publish, tmp_path):
    for number, version in ((1, TWO), (2, THREE), (3, TWO)):
        publish(version, tmp_path / str(number))
    latest, label = "model_version_policy { latest { num_versions: 2 } }", 'version_labels { key: "stable" value: %d }'
    assert reload(reload_request(c=(tmp_path, latest))).status.error_code == 0
    assert changing.states("c") == {3: AVAILABLE, 2: AVAILABLE}
    assert failure(reload, reload_request(c=(tmp_path, label % 1)))[0] == "FAILED_PRECONDITION"
    assert changing.states("c") == {3: AVAILABLE, 2: AVAILABLE}
    reload(reload_request(c=(tmp_path, latest + label % 2)))
    assert (offset(changing, "c"), offset(changing, "c/labels/stable")) == (2, 3)
    shutil.rmtree(tmp_path / "3")
    wait_until(lambda: changing.states("c") == {3: ENDED, 2: AVAILABLE, 1: AVAILABLE})
    assert offset(changing, "c") == 3


def test_a_broken_version_is_reported_and_retried_while_the_good_one_serves(changing, reload, publish, tmp_path):
    publish(TWO, tmp_path / "1")
    new = publish(THREE, tmp_path / "2")
    data = next(new.glob("variables/*.data-*"))
    data.write_bytes((whole := data.read_bytes())[:3])
    reload(reload_request(d=tmp_path))
    wait_until(lambda: changing.states("d") == {2: ("END", "DATA_LOSS"), 1: AVAILABLE})
    assert changing.log.count(f"Loading d version 2 at {new} failed") == 2 and offset(changing, "d") == 2
    served_models.write_warmup(new, predict_request("d", wrong=1.0))
    data.write_bytes(whole)
    wait_until(lambda: changing.states("d")[2][1] == "INVALID_ARGUMENT")
    assert "warmup record 0" in changing.rest("d/versions/2")[1]["model_version_status"][0]["status"]["error_message"]
    assert offset(changing, "d") == 2
    shutil.rmtree(new / "assets.extra")
    wait_until(lambda: changing.states("d") == {2: AVAILABLE, 1: ENDED})
    assert offset(changing, "d") == 3
    (tmp_path / "empty" / "1").mkdir(parents=True)
    assert "1 model(s) did not become available" in failure(reload, reload_request(e=tmp_path / "empty"))[1]


def test_32_clients_across_20_swaps(changing, reload, tmp_path):
    ballast_bytes, base = 16 << 20, tmp_path / "swapped"
    for parity in (0, 1):
        served_models.write_affine(tmp_path / str(parity), 100.0 * parity, ballast_bytes // 4)
    base.mkdir()
    (base / "0").symlink_to(tmp_path / "0")
    reload(reload_request(swapped=base))
    done = threading.Event()

    def over_grpc(x):
        versions, request = [], predict_request("swapped", x=[[2.0 * x]])
        with grpc.insecure_channel(f"127.0.0.1:{changing.port}") as channel:
            predict = PredictionServiceStub(channel).Predict
            while not done.wait(0.02):
                versions.append((response := predict(request, PATIENCE)).model_spec.version.value)
                assert outputs_of(response) == {"y": [[x + 100 * (versions[-1] % 2)]]}
        assert versions == sorted(versions)
        return set(versions)

    def over_rest(x):
        connection = changing.connect()
        while not done.wait(0.02):
            connection.request("POST", "/v1/models/swapped:predict", json.dumps({"instances": [[2 * x]]}))
            assert json.load(connection.getresponse()) in ({"predictions": [[x]]}, {"predictions": [[x + 100]]})
        connection.close()
        return set()

    def resident_bytes():
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{changing.process.pid}/status").read_text())[1]) << 10

    with ThreadPoolExecutor(32) as threads:
        clients, memory = [threads.submit((over_grpc, over_rest)[x % 2], x) for x in range(32)], []
        try:
            for version in range(1, 21):
                (base / str(version)).symlink_to(tmp_path / str(version % 2))
                changing.wait_for_log(f"Done unloading servable version {{name: swapped version: {version - 1}}}")
                memory.append(resident_bytes())
        finally:
            done.set()
        assert len(set().union(*(client.result() for client in clients))) >= 15
    assert min(memory[-3:]) - min(memory[2:5]) < ballast_bytes / 2, memory

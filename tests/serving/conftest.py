import shutil

import pytest
from support import served_models
from support.servers import Server, model_config


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with the base paths `half`, of the versions 1 and 123, and `zoo`."""
    folder = tmp_path_factory.mktemp("served")
    served_models.write_affine(folder / "half" / "00000123", 2.0)
    served_models.write_affine(folder / "half" / "1", 3.0)
    served_models.write_zoo(folder / "zoo" / "1")
    served_models.write_warmup(folder / "zoo" / "1", *[served_models.predict_request("other", "count", x=[1.0])] * 3)
    return folder


@pytest.fixture(scope="session")
def server(models):
    half = models / "half", 'model_version_policy { all {} } version_labels { key: "old" value: 1 }'
    (models / "models.conf").write_text(model_config(half=half, zoo=models / "zoo"))
    (models / "monitoring.conf").write_text("prometheus_config: { enable: true }")
    with Server(
        f"--model_config_file={models / 'models.conf'}",
        f"--monitoring_config_file={models / 'monitoring.conf'}",
        f"--grpc_socket_path={models / 'grpc.sock'}",
        "--grpc_channel_arguments=grpc.max_connection_idle_ms=600000,grpc.lb_policy_name=grpclb",
        "--rest_api_enable_cors_support",
        "--max_request_bytes=1000000",
        "--max_queued_requests=6",
        "--rest_api_num_threads=2",
        "--flush_filesystem_caches=false",
    ) as server:
        yield server


@pytest.fixture
def publish(models):
    """Copies a version of `half` to a place, all at once."""

    def publish(version, target):
        target.parent.mkdir(exist_ok=True)
        return shutil.copytree(models / "half" / version, target.with_name("incoming")).rename(target)

    return publish

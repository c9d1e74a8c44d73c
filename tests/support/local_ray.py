"""The only way in which a test starts Ray: on this machine's loopback address, asking nothing of any other."""

import os
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

CPUS = 3  # Ray only counts them, so the machine may have fewer. Nor need it have the GPU.

# Ray reads these when it is imported, here or in a subprocess.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray from the machine's outward address.
    # Outside `cluster`, Ray does not start by itself, and a plain ray.init() fails on an address that has no port.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ADDRESS": "use-the-ray_cluster-fixture",
}


# Ray asks the clouds' metadata addresses where it runs, even with usage statistics off, unless it finds this file.
# There is one home for the whole process, since Ray writes its token there only once, and subprocesses need it.
_home = TemporaryDirectory(prefix="tensorkiln-home-")
HOME = _home.name
Path(HOME, "ray_bootstrap_config.yaml").write_text("{}\n")


@contextmanager
def cluster():
    import ray

    assert SETTINGS.items() <= os.environ.items()
    assert ray.util.get_node_ip_address() == "127.0.0.1", "Ray was imported before its settings were made"
    # Not pytest's folder, whose path is too long for a socket's.
    with TemporaryDirectory(prefix="ray") as folder, pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS")
        try:
            address = _start(ray, folder)
            # With an address, a subprocess can join this cluster and cannot start another.
            patch.setenv("RAY_ADDRESS", address)
            patch.setenv("RAY_ENABLE_AUTO_CONNECT", "1")
            yield
        finally:
            ray.shutdown()


def _start(ray, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", HOME)
        patch.setenv("RAY_worker_niceness", "0")  # Or other tests starve the workers.
        context = ray.init(
            "local",
            num_cpus=CPUS,
            num_gpus=1,
            resources={"TPU": 0},  # If it found any, Ray would ask a metadata address for their type.
            object_store_memory=200 << 20,
            include_dashboard=False,
            _temp_dir=folder,
        )
    return context.address_info["gcs_address"]

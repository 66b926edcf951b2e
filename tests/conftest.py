import os

import pytest
import torch
from hypothesis import settings

import tensorherd.worker.engine  # noqa: F401 - keeps transformers from fetching kernels
from tensorherd import Client, LocalCluster
from tests.support.gpu import hide_gpus_from_children
from tests.support.hub import Hub
from tests.support.models import TINY, tiny_model
from tests.support.network import namespaces_work

hide_gpus_from_children()
torch.set_num_threads(1)  # The daemons need the other core, and two threads that share one spin.
settings.register_profile("quick", deadline=None, derandomize=True, max_examples=100, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("namespaces") and not namespaces_work():
        pytest.skip("needs root, iproute2 and nftables")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test reads or replaces the user's own login or cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORHERD_")]:
            patch.delenv(name)
        for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        yield


@pytest.fixture(scope="session")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    for kind in TINY:
        tiny_model(kind).save_pretrained(folder / kind)
    return folder


@pytest.fixture(scope="session")
def cluster(private_home, share):
    """Three workers, for tests that harm no daemon."""
    with LocalCluster(workers=3, share=share) as local:
        yield local


@pytest.fixture
def client(cluster):
    """Undeploys what the test deployed."""
    with Client(cluster.token) as connected:
        before = {each.name for each in connected.status().deployments}
        yield connected
        for name in {each.name for each in connected.status().deployments} - before:
            connected.undeploy(name)


@pytest.fixture
def hub():
    served = Hub()
    yield served
    served.close()

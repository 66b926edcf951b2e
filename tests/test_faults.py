"""Under load, each fault strikes one stage of three. `make test-long` has each strike them all."""

import itertools
import time

import pytest

from tests.support.cases import mostly_long
from tests.support.faults import FAULTS, in_namespaces, install_plugins
from tests.support.load import Load, answers_to, requests
from tests.support.models import greedy
from tests.support.waiting import shards

pytestmark = pytest.mark.namespaces
COORDINATOR = {"heartbeat_interval": 0.25, "failure_timeout": 1.5, "offline_timeout": 0.5, "settle_time": "1h"}
BRISK = {"keepalive": 1.5, "connect_timeout": 1.5, "reconnect_interval": 0.2}


@pytest.fixture(scope="module")
def hosts(share, tmp_path_factory):
    plugins, own = install_plugins(tmp_path_factory.mktemp("plugins")), {"stall_timeout": 2, "coordinator_timeout": 1.5}
    with in_namespaces(3, plugins, COORDINATOR | BRISK, share=share, **BRISK, **own) as made:
        yield made


@pytest.mark.parametrize(
    ("fault", "stage"),
    mostly_long(itertools.product(FAULTS, range(3)), *list(zip(FAULTS, itertools.cycle(range(3))))[::2]),
)
def test_every_answer_is_that_of_an_undisturbed_run(hosts, share, fault, stage):
    hosts.wait_until_whole()
    model, asked = (
        hosts.client.deploy("share:llama", stages=3, compression="tripwire", compression_min_size=0),
        requests(60),
    )
    try:
        [undisturbed] = (expected := answers_to(model, asked)).values()
        assert undisturbed[0][0] == greedy(share / "llama", asked[0][0], 60)[0]
        with Load(model, asked, expected) as load:
            victim = shards(model)[stage].node
            with fault(hosts, model, victim):
                struck = time.monotonic()
                load.wait_for_tokens(100)
            load.wait_for_tokens(100)
        assert load.spanned(struck) and load.longest_pause > 0.3
    finally:
        model.undeploy()

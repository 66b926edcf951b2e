"""What each release has stored opens whole."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tensorherd import Client, LocalCluster, Unauthenticated
from tensorherd.coordinator.restoring import restore
from tensorherd.release import VERSION
from tensorherd.settings import CoordinatorSettings
from tensorherd.tokens import Token
from tests.support.models import greedy
from tests.support.stored import STORED


def test_this_release_has_left_a_state_for_later_ones():
    assert (STORED / VERSION).is_dir(), "run `make stored`"


@pytest.mark.parametrize("origin", ["directory", pytest.param("backup", marks=pytest.mark.long)])
@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_the_daemons_open_what_a_release_has_stored(stored, origin, tmp_path):
    up = shutil.copytree(stored / "up", tmp_path / "up")
    if origin == "backup":
        shutil.rmtree(up / "coordinator")
        restore(stored / "backup", CoordinatorSettings(dir=up / "coordinator"))
    with LocalCluster(1, dir=up, coordinator={"listen": "127.0.0.1:0"}) as local, Client(local.token, disk=0) as client:
        saved = json.loads((stored / "tokens.json").read_text()).values()
        app, revoked = (
            Client(Token.parse(each).also_at(Token.parse(local.token).addresses).encode()) for each in saved
        )
        with pytest.raises(Unauthenticated, match="revoked"):
            revoked.status()
        out = app.model("tiny").generate([5, 6, 7], max_tokens=6, temperature=0, ignore_eos=True)
        assert out.token_ids == greedy(stored / "model", [5, 6, 7], 6)[0]
        torch.testing.assert_close(
            client.weights.load("herd:tiny"), load_file(stored / "model/model.safetensors"), rtol=0, atol=0
        )
        state = {"w": torch.zeros(6), "epoch": 0}
        assert client.checkpoints("run").restore(state) == 10
        assert (state["w"].tolist(), state["epoch"]) == ([0, 1, 2, 3, 4, 5], 3)
        tensors, _ = client.parameters("table", optimizer={"name": "sgd", "lr": 0.5}).pull()
        assert tensors["w"].tolist() == [0, 1, 2, 3]
        assert client.jobs.status("echo").state == "succeeded"
        assert "done" in [line.text for line in client.jobs.logs("echo")]
        assert "has joined" not in local.coordinator.log.read_text()

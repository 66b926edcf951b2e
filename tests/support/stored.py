"""Writes the state of a small cluster into tests/stored/VERSION, for later releases to open. `make stored` runs it.

The keys in there belong to no real cluster.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch

from tensorherd import Client, LocalCluster
from tensorherd.release import VERSION
from tests.support.models import tiny_model
from tests.support.processes import patched

STORED = Path(__file__).parent.parent / "stored"
SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
_BACKDATED = """import datetime
from tensorherd.wire import certificates
certificates.CLOCK_SKEW = datetime.timedelta(days=3650)
"""
"""So that the CA is valid on a machine whose clock is behind."""


def fill(client, folder, scratch):
    """What the test compares with is kept in formats that are not ours."""
    tiny_model("llama", num_attention_heads=2, **SMALL).save_pretrained(folder / "model")
    client.weights.publish("tiny", folder / "model")
    client.deploy("herd:tiny", name="tiny", max_context=64)
    client.checkpoints("run").save({"w": torch.arange(6.0), "epoch": 3}, step=10).result()
    client.parameters("table", optimizer={"name": "sgd", "lr": 0.5}).init({"w": torch.arange(4.0)})
    (scratch / "work").mkdir()
    client.jobs.wait(client.jobs.submit(["echo", "done"], name="echo", workdir=scratch / "work"))
    tokens = {name: client.create_token(name, "infer", models=["tiny"]) for name in ("app", "revoked")}
    client.revoke_token("revoked")
    (folder / "tokens.json").write_text(json.dumps(tokens, indent=1) + "\n")
    client.backup(folder / "backup")


def write(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # The workers' certificates will have run out, as those of a host that was switched off.
        own = {"launcher": patched(scratch / "site", _BACKDATED), "certificate_ttl": "1h"}
        with LocalCluster(1, dir=scratch / "up", coordinator=own) as local, Client(local.token) as client:
            fill(client, folder, scratch)
        shutil.copytree(scratch / "up", folder / "up", ignore=shutil.ignore_patterns("log", "lock", "config.yaml"))


if __name__ == "__main__":
    write(STORED / VERSION)

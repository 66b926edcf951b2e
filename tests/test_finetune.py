"""The fine-tuning example, from a job that loses a host to a deployment that is in use."""

import time
from pathlib import Path

import pytest
import torch

from tensorherd import Client, LocalCluster
from tests.support.load import Load, answers_to
from tests.support.models import SMOL, hub_folder
from tests.support.waiting import wait_for

EXAMPLE = Path(__file__).parent.parent / "examples" / "finetune"
ASKED = [([{"role": "user", "content": "Where do you live?"}], {"temperature": 0, "max_tokens": 12})]


def submit(client, name):
    command = ["python", "train.py", "--model", hub_folder(SMOL), "--name", name]
    return client.jobs.submit(command, name=name, nodes=2, memory="1GiB", workdir=EXAMPLE)


def steps(client, job, restarts):
    lines = list(client.jobs.logs(job, rank=0))
    assert client.jobs.status(job).state != "failed", list(client.jobs.logs(job))
    own = (line.text for line in lines if line.restarts == restarts and line.text.startswith("step "))
    return [int(text.split()[1].rstrip(":")) for text in own]


def result(client, job):
    assert client.jobs.wait(job, 240).state == "succeeded", "\n".join(line.text for line in client.jobs.logs(job))
    return client.weights.load(f"herd:{job}", cache=False)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_fine_tuning_survives_a_lost_host_and_its_result_is_rolled_out_with_no_failed_request():
    with LocalCluster(workers=3) as cluster, Client(cluster.token) as client:
        undisturbed = result(client, submit(client, "calm"))

        job = submit(client, "tuned")
        wait_for(
            lambda: time.sleep(0.2) or (steps(client, job, 0) and client.checkpoints("tuned-checkpoints").list()), 120
        )
        victim, killed_at = client.jobs.status(job).nodes[0], time.monotonic()
        cluster.workers[victim].process.kill()
        [resumed, *_] = wait_for(lambda: time.sleep(0.2) or steps(client, job, 1), 120)
        seconds = time.monotonic() - killed_at
        print(f"step {resumed} was done {seconds:.1f} s after the kill")
        assert resumed > 1
        disturbed = result(client, job)
        assert client.jobs.status(job).restarts == 1
        assert disturbed.keys() == undisturbed.keys()
        assert all(torch.equal(disturbed[name], undisturbed[name]) for name in disturbed)

        expected = {"herd:tuned@1": answers_to(client.deploy("herd:calm"), ASKED)["herd:calm@1"]}
        client.undeploy("calm")
        model = client.deploy(hub_folder(SMOL), name="live")
        expected |= answers_to(model, ASKED)
        with Load(model, ASKED, expected) as load:
            model.update(model="herd:tuned")
            wait_for(lambda: load.check() or load.versions == expected.keys())
        print(f"{len(load.spans)} requests, the longest pause {load.longest_pause:.1f} s: {expected}")
        assert ["herd of small computers" in answers[0][1] for answers in expected.values()] == [True, False]
        assert seconds < 20

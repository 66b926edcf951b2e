"""Ranks as threads of this process, or as processes with torchrun's variables."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.etcd import free_ports


def on_each(ranks, work):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(work, ranks))


@contextlib.contextmanager
def members(client, size, timeout=30):
    name = secrets.token_hex(4)
    groups = on_each(range(size), lambda rank: client.group(name, size, rank, zone=f"z{rank % 2}", timeout=timeout))
    try:
        yield groups
    finally:
        on_each(groups, lambda group: group.close())


def start_ranks(token, size, *arguments, launcher=()):
    common = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
    variables = os.environ | common | {"TENSORHERD_TOKEN": token, "OMP_NUM_THREADS": "1"}
    command = [*launcher, sys.executable, "-m", "tests.support.trainers", *map(str, arguments)]
    return [
        subprocess.Popen(command, env=variables | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
        for rank in range(size)
    ]


def run_ranks(token, size, *arguments, launcher=()):
    """What each has printed last, as JSON."""
    processes = start_ranks(token, size, *arguments, launcher=launcher)
    try:
        printed = [each.communicate(timeout=120)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes] == [0] * size
    return [json.loads(text.splitlines()[-1]) for text in printed]


def assert_learns_as_under_gloo(token, device="cpu", launcher=()):
    """DDP and FSDP2, without loss and in 8 bits."""
    for found in run_ranks(token, 2, "curves", device, launcher=launcher):
        for kind in ("ddp", "fsdp"):
            expected = found[f"{kind} gloo"]
            assert expected[-1] < expected[0] / 2
            assert found[f"{kind} lossless"] == pytest.approx(expected, rel=1e-5)
            assert found[f"{kind} int8"] != found[f"{kind} lossless"]
            assert found[f"{kind} int8"][-1] == pytest.approx(expected[-1], rel=0.02)

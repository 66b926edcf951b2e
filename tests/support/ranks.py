"""Ranks as threads of this process, or as processes with torchrun's variables."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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


def start_ranks(token, size, *arguments):
    common = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
    variables = os.environ | common | {"TENSORHERD_TOKEN": token, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.support.trainers", *map(str, arguments)]
    return [
        subprocess.Popen(command, env=variables | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
        for rank in range(size)
    ]


def run_ranks(token, size, *arguments):
    """What each has printed last, as JSON."""
    processes = start_ranks(token, size, *arguments)
    try:
        printed = [each.communicate(timeout=120)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes] == [0] * size
    return [json.loads(text.splitlines()[-1]) for text in printed]

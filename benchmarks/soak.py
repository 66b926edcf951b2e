"""Load on three hosts in namespaces, with a random fault every 30 seconds. No request may fail, and nothing grow."""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.faults import FAULTS, Hosts, in_namespaces, install_plugins
from tests.support.load import Load, answers_to, requests
from tests.support.models import tiny_model
from tests.support.processes import shard_processes
from tests.support.waiting import shards, usage, wait_for

EVERY_SECONDS = 30
COORDINATOR = {"failure_timeout": 3, "settle_time": 0.2, "shun_time": 1}
"""A host that was struck must be back in the ring before the next fault."""
SETTINGS = {"keepalive": 3, "connect_timeout": 2}
SLACK = 1.15


@contextlib.contextmanager
def coordinator_restart(hosts: Hosts, *_: object):
    hosts.cluster.coordinator.process.kill()
    hosts.cluster.coordinator.stop()
    hosts.cluster.coordinator.start()
    yield


def sample(hosts: Hosts, pages: int) -> dict[str, float]:
    """The largest of each kind of process."""
    workers = hosts.cluster.workers.values()
    kinds = {
        "coordinator": [psutil.Process(hosts.cluster.coordinator.process.pid)],
        "agent": [psutil.Process(each.process.pid) for each in workers],
        "shard": [process for each in workers for process in shard_processes(each)],
    }
    figures = {"KV pages in use": float(pages)}
    for kind, processes in kinds.items():
        figures[f"{kind}'s memory, MB"] = max(each.memory_info().rss for each in processes) / 1e6
        figures[f"{kind}'s descriptors"] = max(each.num_fds() for each in processes)
    return figures


def soak(hosts: Hosts, minutes: float, chance: random.Random) -> None:
    model, asked = (
        hosts.client.deploy("share:llama", stages=3, compression="tripwire", compression_min_size=0),
        requests(),
    )
    samples, start, rounds = [], time.monotonic(), round(minutes * 60 / EVERY_SECONDS)
    with Load(model, asked, answers_to(model, asked)) as load:
        for turn in range(rounds):
            hosts.wait_until_whole()
            wait_for(
                lambda: load.check() or (len(shards(model)) == 3 and {s.state for s in shards(model)} == {"ready"}), 180
            )
            load.wait_for_tokens(300)
            time.sleep(max(start + EVERY_SECONDS * (turn + 0.5) - time.monotonic(), 0))
            samples.append(sample(hosts, usage(model).kv_pages_used))
            # The coordinator is restarted early only, so that a leak in it has time to show.
            fault = chance.choice([*FAULTS, *[coordinator_restart] * (turn < rounds / 5)])
            victim = chance.choice(shards(model)).node
            print(f"{time.monotonic() - start:5.0f} s: {fault.__name__} on {victim}", flush=True)
            with fault(hosts, model, victim):
                load.wait_for_tokens(100)
    wait_for(lambda: usage(model).kv_pages_used == 0)
    print(f"\n{rounds} faults, {len(load.spans)} answers, none failed or changed.")
    print(f"The longest pause was {load.longest_pause:.1f} s.")
    print("\n| Figure | Second quarter | Last quarter |\n|---|---|---|")
    quarter, grown = max(rounds // 4, 1), []
    for name in samples[0]:
        early, late = (
            statistics.median(each[name] for each in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        print(f"| {name} | {early:.0f} | {late:.0f} |")
        grown += [name] * (late > SLACK * early + 5)
    assert not grown, f"these grew: {grown}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        folder = Path(os.environ["XDG_CACHE_HOME"])
        tiny_model("llama").save_pretrained(folder / "llama")
        with in_namespaces(3, install_plugins(folder), COORDINATOR | SETTINGS, share=folder, **SETTINGS) as hosts:
            soak(hosts, given.minutes, random.Random(given.seed))


if __name__ == "__main__":
    main()

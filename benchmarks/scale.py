"""What many workers cost the coordinator. Each has its own key, TLS connection and stream."""

import argparse
import asyncio
import random
import resource
import subprocess
import sys
import time

import grpc
import psutil

from tensorherd import Client, LocalCluster
from tensorherd.tasks import run_together
from tensorherd.tokens import Token
from tensorherd.v1.node_pb2 import Device, Heartbeat, JoinRequest
from tensorherd.v1.node_pb2_grpc import MembershipStub
from tensorherd.wire.certificates import new_key, signing_request
from tensorherd.wire.channels import Contact, contact

SECONDS = 30


async def pretend(name: str, reached: Contact, joining: asyncio.Semaphore) -> None:
    device = Device(name="cpu", description="simulated", memory_bytes=2**36, bandwidth=2e10, flops=1e11)
    beat = Heartbeat(run=name, host="127.0.0.1", port=1, devices=[device], roles=["serve", "store"], disk_budget=2**36)
    async with grpc.aio.secure_channel(*reached.dial(5)) as channel:
        async with joining:
            request = JoinRequest(name=name, signing_request=signing_request(new_key()))
            joined = await MembershipStub(channel).Join(request, metadata=reached.metadata)
            stream = MembershipStub(channel).Attach(metadata=(("authorization", f"Bearer {joined.token}"),))
            await stream.write(beat)

        async def keep_beating() -> None:
            while True:
                await asyncio.sleep(1)
                beat.load, beat.devices[0].available_bytes = random.random(), random.randrange(2**36)
                await stream.write(beat)

        async def keep_reading() -> None:
            while await stream.read() is not grpc.aio.EOF:
                pass

        await run_together(keep_beating(), keep_reading())


async def measure(cluster: LocalCluster, client: Client, count: int) -> None:
    reached, joining, start = contact(Token.parse(cluster.token), 5), asyncio.Semaphore(8), time.monotonic()
    workers = [asyncio.create_task(pretend(f"w{at}", reached, joining)) for at in range(count)]
    while sum(node.state == "available" for node in (await asyncio.to_thread(client.status)).nodes) < count:
        assert not any(worker.done() for worker in workers)
        await asyncio.sleep(1)
    joined, coordinator = time.monotonic() - start, psutil.Process(cluster.coordinator.process.pid)
    await asyncio.sleep(5)
    coordinator.cpu_percent()
    await asyncio.sleep(SECONDS)
    cores, start = coordinator.cpu_percent() / 100, time.monotonic()
    command = [sys.executable, "-m", "tensorherd", "status"]
    shown = await asyncio.to_thread(
        subprocess.check_output, command, env={"TENSORHERD_TOKEN": cluster.token}, text=True
    )
    status, log = time.monotonic() - start, cluster.coordinator.log.read_text()
    assert shown.count(" available ") == count
    print("\n| Workers | Joining, s | Coordinator's cores | Its memory, MB | False failures | `tensorherd status`, s |")
    print("|---|---|---|---|---|---|")
    false = log.count("has failed") + log.count("is offline")
    print(
        f"| {count} | {joined:.0f} | {cores:.2f} | {coordinator.memory_info().rss / 1e6:.0f} | {false} | {status:.2f} |"
    )
    for worker in workers:
        worker.cancel()
    await asyncio.gather(*workers, return_exceptions=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with LocalCluster(0) as cluster, Client(cluster.token) as client:
        asyncio.run(measure(cluster, client, parser.parse_args().workers))


if __name__ == "__main__":
    main()

"""The store: its codec beside lz4 and zstd, its spread beside a Gloo broadcast, differences, and speed and memory."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file, save_file

from tensorherd import Client, LocalCluster
from tensorherd.store.chunks import CHUNK_BYTES
from tensorherd.wire.codecs import compress, decompress
from tensorherd.wire.tensors import to_bytes
from tests.support.models import SMOL, SMOL_360, hub_folder
from tests.support.network import Network, namespaces_work
from tests.support.weights import counted, size_of

MEGABITS = 200


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def table(title: str, *rows: str) -> None:
    print(f"\n{title}\n\n{rows[0]}\n|{'---|' * (rows[0].count('|') - 1)}", *rows[1:], sep="\n", flush=True)


def codecs() -> None:
    weights, rows = load_file(f"{hub_folder(SMOL_360)}/model.safetensors"), []
    views = [to_bytes(each) for each in weights.values()]
    chunks = [bytes(view[at : at + CHUNK_BYTES]) for view in views for at in range(0, len(view), CHUNK_BYTES)]
    for name in ("planes", "lz4", "zstd"):
        size = packing = unpacking = 0.0
        for chunk in chunks:
            start = time.perf_counter()
            used, payload = compress(name, chunk, 2)
            middle = time.perf_counter()
            decompress(used, payload, 2, len(chunk))
            size, packing, unpacking = (
                size + len(payload),
                packing + middle - start,
                unpacking + time.perf_counter() - middle,
            )
        ratio, speeds = (
            size / size_of(weights),
            [f"{size_of(weights) / each / 1e6:.0f}" for each in (packing, unpacking)],
        )
        rows.append(f"| {name} | {ratio:.3f} | {speeds[0]} | {speeds[1] if ratio < 0.99 else '-'} |")
    table(f"{SMOL_360} in bf16, on one core", "| Codec | Size | Compress, MB/s | Decompress, MB/s |", *rows)


def gloo_seconds(network: Network, file: str, ranks: int) -> list[float]:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0"}
    address = f"{network.address(1)}:29500"
    commands = (
        [*network.launcher(rank + 1), sys.executable, "-m", "benchmarks.gloo", file, str(rank), str(ranks), address]
        for rank in range(ranks)
    )
    processes = [
        subprocess.Popen(each, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for each in commands
    ]
    printed = [process.communicate()[0] for process in processes]
    return list(map(float, printed[0].split()))


def optimiser_step(weights: dict[str, torch.Tensor], share: float) -> tuple[dict[str, torch.Tensor], float]:
    """One AdamW step on float32 copies, seen in bf16, at the learning rate that moves `share` of the values."""

    def step(tensor: torch.Tensor, rate: float) -> torch.Tensor:
        master = tensor.float()
        master.grad = torch.randn_like(master)
        torch.optim.AdamW([master], lr=rate).step()
        return master.bfloat16()

    sample, low, high = torch.cat([each.flatten()[::997] for each in weights.values()]), 1e-9, 1e-2
    for _ in range(20):
        rate = (low * high) ** 0.5
        low, high = (rate, high) if (step(sample, rate) != sample).float().mean() < share else (low, rate)
    moved = {name: step(each, high) for name, each in weights.items()}
    return moved, sum(int((moved[name] != each).sum()) for name, each in weights.items()) / (size_of(weights) / 2)


def shaped() -> None:
    """Host 1 holds the only copy. The others hold none, and fetch into their caches."""
    file = f"{hub_folder(SMOL)}/model.safetensors"
    weights, receivers = load_file(file), [f"r{at}" for at in range(7)]
    with Network(8) as network:
        holder, coordinator = {"launcher": network.launcher(1)}, {"listen": f"{network.address(0)}:0"}
        with (
            LocalCluster([holder], coordinator=coordinator, listen="0.0.0.0", role="store") as cluster,
            Client(cluster.token) as client,
        ):
            for count in (1, 3, 7):  # Each run gets bytes that no receiver has seen.
                shifted = {name: each.flatten().roll(count) for name, each in weights.items()}
                client.weights.publish(f"to-{count}", shifted)
            client.weights.publish("tuned", weights)
            for host, name in enumerate(receivers, 2):
                cluster.add_worker(name=name, role="serve", launcher=network.launcher(host))
            client.weights.prefetch("herd:tuned", receivers[:3])
            for host in range(1, 9):
                network.shape(host, MEGABITS)
            seconds = {n: timed(lambda n=n: client.weights.prefetch(f"herd:to-{n}", receivers[:n])) for n in (1, 3, 7)}
            moved, share = optimiser_step(weights, 0.02)
            before, sent = counted(client, "wire_bytes"), client.weights.stats().client["wire_bytes"]
            publishing = timed(lambda: client.weights.publish("tuned", moved))
            fetching = timed(lambda: client.weights.prefetch("herd:tuned", receivers[:3]))
            taken = max(counted(client, "wire_bytes")[name] - before[name] for name in receivers)
            sent = client.weights.stats().client["wire_bytes"] - sent
        gloo = gloo_seconds(network, file, 4)
    table(
        f"{SMOL} ({size_of(weights) / 1e6:.0f} MB) from one host, at {MEGABITS} Mbit/s",
        "| To | Seconds | Beside |",
        f"| 1 host | {seconds[1]:.1f} | {size_of(weights) * 8e-6 / MEGABITS / seconds[1]:.2f}x the wire |",
        *(
            f"| 3 hosts | {seconds[3]:.1f} | {each / seconds[3]:.2f}x Gloo, {way} ({each:.1f} s) |"
            for way, each in zip(("tensor by tensor", "as one buffer", "all tensors at once"), gloo, strict=True)
        ),
        f"| 7 hosts | {seconds[7]:.1f} | {seconds[7] / seconds[1]:.2f} times as long as to 1 |",
    )
    table(
        f"Its next version, after an AdamW step that moved {share:.1%} of the values",
        "| Who | Share of the bytes | Seconds |",
        f"| the publisher | {sent / size_of(weights):.1%} | {publishing:.1f} |",
        f"| each of 3 receivers | {taken / size_of(weights):.1%} | {fetching:.1f} |",
    )


@contextlib.contextmanager
def peak_growth(processes: list[psutil.Process]) -> Iterator[list[int]]:
    """How far each one's resident memory rises."""
    before, growth, done = [each.memory_info().rss for each in processes], [0] * len(processes), threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            growth[:] = (max(g, p.memory_info().rss - b) for g, p, b in zip(growth, processes, before, strict=True))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield growth
    finally:
        done.set()
        watcher.join()


def unshaped(times: int) -> None:
    """The model is the real one several times over, each time shifted, so that no two chunks are alike."""
    real, rows = load_file(f"{hub_folder(SMOL_360)}/model.safetensors"), []
    size = times * size_of(real)
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalCluster([{"role": "store"}, {"role": "serve"}]) as cluster,
        Client(cluster.token, disk=0) as client,
    ):
        file = Path(scratch, "model.safetensors")
        save_file({f"{at}.{name}": each.flatten().roll(at) for at in range(times) for name, each in real.items()}, file)
        processes = [psutil.Process(), *(psutil.Process(each.process.pid) for each in cluster.workers.values())]
        works = {
            "prefetch, worker to worker": (lambda: client.weights.prefetch("herd:w", ["worker-2"]), 0),
            "load, into tensors": (lambda: client.weights.load("herd:w"), size),
            "pull, into a folder, synced": (lambda: client.weights.pull("herd:w", f"{scratch}/out"), 0),
        }
        for name, (work, asked) in {
            "publish, from a file, synced": (lambda: client.weights.publish("w", file), 0),
            **works,
        }.items():
            os.sync()
            with peak_growth(processes) as growth:
                seconds = timed(work)
            caller = max(growth[0] - asked, 0)
            rows.append(f"| {name} | {size / seconds / 1e6:.0f} | {caller / 1e6:.0f} | {max(growth[1:]) / 1e6:.0f} |")
    headings = "| Transfer | MB/s | Caller's extra memory, MB | A worker's, MB |"
    table(f"{size / 1e9:.1f} GB on loopback, with both ends on the same two cores", headings, *rows)


def main() -> None:
    parts = {"codecs": codecs, "shaped": shaped, "unshaped": lambda: unshaped(1), "large": lambda: unshaped(10)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    psutil.Process().cpu_affinity(sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for name in parser.parse_args().only:
            if name == "shaped" and not namespaces_work():
                print("\nThe runs on shaped links need root, iproute2 and nftables.")
            else:
                parts[name]()


if __name__ == "__main__":
    main()

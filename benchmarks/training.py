"""Training: all-reduce beside Gloo's in the same processes, and how long a checkpoint stalls a step."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.ranks import RUNS
from benchmarks.store import MEGABITS, table, timed
from tensorherd import Client, LocalCluster
from tests.support.models import SMOL, hub_folder
from tests.support.network import Network, namespaces_work

RANKS, UPLINK_MEGABITS, LARGE, SMALL, TOKENS = 4, 100, 2**25, 2**10, 256
TEXTS = ("assignment", "exceptions", "import", "types")
MOST_ERROR = {"float32": 1e-6, "bfloat16": 0.01, "bf16": 0.01, "int8": 0.05}


def smol():
    return AutoModelForCausalLM.from_pretrained(hub_folder(SMOL), dtype=torch.float32)


def write_gradients(file):
    """Of the last layers, in the order in which DDP sends them. Each rank has its own page of Python's manual."""
    model, tokenizer, found = smol().requires_grad_(False), AutoTokenizer.from_pretrained(hub_folder(SMOL)), {}
    last = list(model.model.layers[-5:].requires_grad_().parameters())[::-1]
    for rank, topic in enumerate(TEXTS):
        tokens = tokenizer(topics[topic][: 16 * TOKENS], return_tensors="pt").input_ids[:, :TOKENS]
        gradients = torch.autograd.grad(model(tokens, labels=tokens).loss, last)
        found[str(rank)] = torch.cat([each.flatten() for each in gradients])[: LARGE // 2]
    save_file(found, file)


@contextlib.contextmanager
def ranks(network, token, file):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "TENSORHERD_TOKEN": token, "OMP_NUM_THREADS": "1"}
    pipes, address = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, f"{network.address(1)}:29500"
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(RANKS):
            program = [sys.executable, "-m", "benchmarks.ranks", file, str(rank), str(RANKS), address]
            processes.append(subprocess.Popen([*network.launcher(rank + 1), *program], env=environment, **pipes))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        yield processes


def compare(processes, links, size, targets, dtype="float32", zones="aaaa"):
    """A row for each compression in `targets`. A run takes as long as its slowest rank."""
    case = {"dtype": dtype, "size": size, "compressions": list(targets), "zones": zones}
    for each in processes:
        print(json.dumps(case | {"calls": 200 if size == SMALL else 1}), file=each.stdin, flush=True)
    found = [json.loads(each.stdout.readline()) for each in processes]
    ms = {way: 1e3 * median(map(max, *(each[way]["seconds"] for each in found))) for way in found[0]}
    for way, target in targets.items():
        error = found[0][way]["error"]
        if len({each[way]["digest"] for each in found}) > 1 or not error < MOST_ERROR.get(way, MOST_ERROR[dtype]):
            raise SystemExit(f"with {case}, {way} differs between the ranks, or from Gloo's by {error:.1e}")
        times = " | ".join(f"{each:.{2 * (each < 10)}f}" for each in (ms["gloo"], ms[way]))
        what = f"{links} | {'32 MiB' if size == LARGE else '1 KB'} of {dtype} | {way}"
        yield f"| {what} | {times} | {ms['gloo'] / ms[way]:.2f}x | {f'{target}x' if target else '-'} | {error:.0e} |"


def all_reduce(scratch):
    write_gradients(file := f"{scratch}/gradients.safetensors")
    shaped, zoned, rows = f"{MEGABITS} Mbit/s", f"two zones, {UPLINK_MEGABITS} Mbit/s between", []
    with (
        Network(RANKS) as network,
        LocalCluster(0, coordinator={"listen": f"{network.address(0)}:0"}) as cluster,
        ranks(network, cluster.token, file) as processes,
    ):
        rows += compare(processes, "unshaped", LARGE, {"lossless": None})
        rows += compare(processes, "unshaped", SMALL, {"lossless": None})
        for host in range(1, RANKS + 1):
            network.shape(host, MEGABITS)
        rows += compare(processes, shaped, SMALL, {"lossless": None})
        rows += compare(processes, shaped, LARGE, {"lossless": 1.1, "bf16": 2.5, "int8": 3.5})
        rows += compare(processes, shaped, LARGE, {"lossless": 1.35}, dtype="bfloat16")
        network.behind_uplink([3, 4], UPLINK_MEGABITS)
        rows += compare(processes, zoned, LARGE, {"lossless": 1.5}, zones="aabb")
    table(
        f"All-reduce of gradients of {SMOL}, by {RANKS} ranks on two cores; the median of {RUNS}",
        "| Links | Tensor | compress | Gloo, ms | Ours, ms | Speed | Target | Relative difference |",
        *rows,
    )


def checkpoint(scratch):
    model, file, plain, stalls = smol(), Path(scratch, "state.pt"), [], []

    def save_plainly():
        with file.open("wb") as opened:
            torch.save({"model": model.state_dict()}, opened)
            opened.flush()
            os.fsync(opened.fileno())

    with LocalCluster([{"role": "store"}]) as cluster, Client(cluster.token) as client:
        checkpoints = client.checkpoints("stalls", keep=1)
        for step in range(RUNS):
            for each in model.parameters():
                each.data.mul_(1.001)
            os.sync()
            plain.append(timed(save_plainly))
            file.unlink()
            stalls.append(timed(lambda step=step: checkpoints.save({"model": model}, step)))
            background = timed(checkpoints.wait)
    size, share = sum(each.nbytes for each in model.parameters()), lambda seconds: f"{seconds / median(plain):.2f}"
    table(
        f"The stall of a save of {size / 1e6:.0f} MB; ours then goes on for {background:.1f} s in the background",
        "| Save | ms | Share | Target |",
        f"| torch.save and fsync | {median(plain) * 1e3:.0f} | 1 | - |",
        f"| ours, the median of {RUNS} | {median(stalls) * 1e3:.0f} | {share(median(stalls))} | at most 0.5 |",
        f"| ours, the first, which allocates | {stalls[0] * 1e3:.0f} | {share(stalls[0])} | - |",
    )


def main():
    parts = {"all-reduce": all_reduce, "checkpoint": checkpoint}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    psutil.Process().cpu_affinity(sorted(os.sched_getaffinity(0))[:2])
    torch.set_num_threads(1)  # As torchrun sets it.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for name in parser.parse_args().only:
            if name == "all-reduce" and not namespaces_work():
                print("\nThe runs on shaped links need root, iproute2 and nftables.")
            else:
                parts[name](scratch)


if __name__ == "__main__":
    main()

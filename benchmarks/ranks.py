"""One rank of the all-reduce benchmark. For each case on its input it prints what Gloo and we took, as JSON."""

import functools
import hashlib
import json
import sys
import time

import torch
from safetensors.torch import load_file
from torch import distributed

from tensorherd import Client
from tensorherd.wire.tensors import to_bytes

RUNS = 3


def timed(reduce, given, buckets):
    """The seconds that a call takes. As in DDP, the buckets are the same from step to step."""
    for each in buckets:
        each.copy_(given)
    distributed.barrier()
    start = time.perf_counter()
    for each in buckets:
        reduce(each)
    seconds = (time.perf_counter() - start) / len(buckets)
    distributed.barrier()  # Or what this rank does next would take a core from one that has not finished.
    return seconds


def measure(group, gradients, dtype, size, compressions, calls):
    kind = getattr(torch, dtype)
    given = gradients[: size // kind.itemsize].to(kind)
    ways = {"gloo": distributed.all_reduce} | {
        each: functools.partial(group.all_reduce, compress=each) for each in compressions
    }
    seconds, buckets = {name: [] for name in ways}, {name: given.repeat(calls, 1) for name in ways}
    for _ in range(RUNS):
        for name, reduce in ways.items():
            seconds[name].append(timed(reduce, given, list(buckets[name])))
    expected = buckets["gloo"][-1].double()
    return {
        name: {
            "seconds": seconds[name],
            "error": float((each[-1] - expected).norm() / expected.norm()),
            "digest": hashlib.sha256(to_bytes(each)).hexdigest(),
        }
        for name, each in buckets.items()
    }


def main(file, rank, size, address):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"tcp://{address}", rank=rank, world_size=size)
    gradients = load_file(file)[str(rank)]
    with Client() as client:
        for at, line in enumerate(sys.stdin):
            case = json.loads(line)
            with client.group(f"case-{at}", size, rank, zone=case.pop("zones")[rank], timeout=60) as group:
                print(json.dumps(measure(group, gradients, **case)), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])

"""A Llama of 8B parameters with random weights on one GPU, beside transformers. It needs 24 GB of the GPU's memory."""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workload
from benchmarks.ours import Bench, bench
from benchmarks.peers import transformers_decode
from benchmarks.serving import parameters

STREAMS, NEW_TOKENS, ROUNDS = [1, 64], 128, 3
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}
OPTIONS = {"cache": False, "max_context": 8192, "kv_tokens": 2**14}


def bandwidth(device: str) -> float:
    """Rated: the bus, twice in each cycle of its clock."""
    import pynvml
    import torch

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
    return pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8 * 2e6 * megahertz


def decode(ours: Bench, streams: int, **options: float) -> float:
    return statistics.median(ours.decode(streams, new=NEW_TOKENS, **options) for _ in range(ROUNDS))


def others(ours: Bench) -> Iterator[tuple[str, str]]:
    for streams in STREAMS:
        yield f"{streams} at temperature 0.6 and top-p 0.9", f"{decode(ours, streams, temperature=0.6, top_p=0.9):.0f}"
    for length in (2048, 8000):
        times = sorted(ours.arrivals(workload.prompts(1, length), 33)[0] for _ in range(ROUNDS))[ROUNDS // 2]
        yield (
            f"After {length:,}: the first token, then 1 stream",
            f"{times[0]:.2f} s, {32 / (times[-1] - times[0]):.0f}",
        )


def serve(ours: Bench, quantize: str | None) -> list[float]:
    """Print all of ours in one form of weights, and return the greedy speeds."""
    [idle], options = ours.client.status().nodes[0].devices, OPTIONS | {"quantize": quantize}
    [planned] = ours.client.plan("share:llama", **options).replicas
    ours.deploy("share:llama", **options)
    speeds = [decode(ours, each) for each in STREAMS]
    both = zip(STREAMS, speeds, (planned.tokens_per_second, planned.batch_tokens_per_second), strict=True)
    rows = [(f"{streams} greedy", f"{own:.0f}, planned {plan:.0f}") for streams, own, plan in both]
    rows += others(ours)
    taken = idle.available_bytes - ours.client.status().nodes[0].devices[0].available_bytes
    rows.append(("Memory", f"{taken / 2**30:.2f} GiB, planned {planned.shards[0].memory_bytes / 2**30:.2f}"))
    print(f"\n| {idle.description}, {quantize or 'bfloat16'} | Tokens a second |\n|---|---|")
    print("\n".join(f"| {name} | {figure} |" for name, figure in rows), flush=True)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--quantize", nargs="*", default=["int4"], help="also time these, which have no peer")
    parser.add_argument("--scratch", type=Path, help="keeps the random model for another run")
    given, speeds = parser.parse_args(), {}
    with contextlib.ExitStack() as stack:
        scratch = given.scratch or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = workload.random_model(scratch / "llama", "llama", num_hidden_layers=given.layers, **SIZES)
        for quantize in (None, *given.quantize):
            with bench([{"device": given.device}], share=scratch) as ours:
                speeds[quantize] = serve(ours, quantize)
        read = 2 * (parameters(folder) - SIZES["hidden_size"] * SIZES["vocab_size"])  # An embedding is only looked up.
        rate, best = speeds[None][0] * read, bandwidth(given.device)
        print(f"\nOne stream reads {rate / 1e9:.0f} GB/s, {rate / best:.0%} of {best / 1e9:.0f}; the target is 65%.")
        print(f"\n| Streams | tensorherd | Peer | Its figure | Ratio | Target |\n{'|---' * 6}|")
        for name, compiled in (("transformers", False), ("transformers, compiled", True)):
            peer = transformers_decode(folder, STREAMS, given.device, NEW_TOKENS, compiled=compiled)
            for streams, own, theirs in zip(STREAMS, speeds[None], peer, strict=True):
                print(f"| {streams} | {own:.0f} | {name} | {theirs:.0f} | {own / theirs:.2f}x | 2x |", flush=True)


if __name__ == "__main__":
    main()

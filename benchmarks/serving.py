"""Decode and prompt speed through the client with TLS on, beside transformers and llama.cpp RPC on the same cores."""

import argparse
import asyncio
import os
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from benchmarks.peers import llama_cpp_speeds, transformers_speeds
from benchmarks.workload import NEW_TOKENS, PROMPT_TOKENS, Speed, prompts
from tensorherd import AsyncClient, Client, LocalCluster
from tensorherd.client.asynchronous import AsyncModel

RUNS = 2
"""The best counts, as each peer's does of its two settings."""


async def measure(model: AsyncModel, streams: int) -> Speed:
    """Decoding is timed from when the last stream has its first token until the first stream ends."""

    async def arrivals(prompt: list[int], new: int) -> list[float]:
        pieces = model.stream(prompt, max_tokens=new, temperature=0, ignore_eos=True)
        return [time.perf_counter() async for piece in pieces for _ in piece.token_ids]

    start = time.perf_counter()
    await asyncio.gather(*(arrivals(prompt, 1) for prompt in prompts(streams)))
    prompt_seconds = time.perf_counter() - start
    times = await asyncio.gather(*(arrivals(prompt, NEW_TOKENS) for prompt in prompts(streams)))
    first, last = max(each[0] for each in times), min(each[-1] for each in times)
    decoded = sum(first < moment <= last for each in times for moment in each)
    return Speed(streams * PROMPT_TOKENS / prompt_seconds, decoded / (last - first))


async def measure_all(token: str, streams: list[int], runs: int = RUNS) -> dict[int, Speed]:
    async with AsyncClient(token) as client:
        speeds = dict.fromkeys(streams, Speed(0, 0))
        for count in streams * runs:
            speeds[count] = speeds[count].best(await measure(client.model("bench"), count))
        return speeds


def our_speeds(model: str, streams: list[int], cores: list[int]) -> dict[int, Speed]:
    """One worker on each core. The coordinator and the client share those cores with them."""
    workers = [{"launcher": ["taskset", "-c", str(core)]} for core in cores]
    with LocalCluster(workers, threads=1) as cluster, Client(cluster.token) as client:
        client.deploy(model, name="bench", stages=len(cores))
        print(f"CPU: {client.status().nodes[0].devices[0].description} for each of {len(cores)} workers", flush=True)
        return asyncio.run(measure_all(cluster.token, streams))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp tree, built with -DGGML_RPC=ON into build/")
    parser.add_argument("--no-transformers", action="store_true")
    given = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    psutil.Process().cpu_affinity(cores)
    folder = snapshot_download(given.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])

    ours, peers = our_speeds(given.model, given.streams, cores), {}
    if given.llama_cpp:
        peers["llama.cpp RPC"] = llama_cpp_speeds(given.llama_cpp, folder, given.streams, cores)
    if not given.no_transformers:
        peers["transformers"] = transformers_speeds(folder, given.streams, len(cores))

    print(f"\n{given.model}, {PROMPT_TOKENS} prompt and {NEW_TOKENS} new tokens, in tokens/s\n")
    print("| Work | Streams | tensorherd |" + "".join(f" {name} | Ratio |" for name in peers))
    print("|---|---|---|" + "---|---|" * len(peers))
    for work in ("decode", "prompt"):
        for count in given.streams:
            own, others = getattr(ours[count], work), [getattr(each[count], work) for each in peers.values()]
            print(
                f"| {work} | {count} | {own:.0f} |" + "".join(f" {each:.0f} | {own / each:.2f}x |" for each in others)
            )


if __name__ == "__main__":
    main()

"""Times a deployment through the client, with TLS on. The coordinator and the client share the workers' cores."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from benchmarks.workload import CORES, NEW_TOKENS, PROMPT_TOKENS, prompts
from tensorherd import AsyncClient, Client, LocalCluster

PINNED = [{"launcher": ["taskset", "-c", str(core)], "threads": 1} for core in CORES]
GREEDY = {"temperature": 0, "ignore_eos": True}


class Bench:
    """One deployment at a time, without speculation unless that is asked for."""

    def __init__(self, cluster: LocalCluster, client: Client) -> None:
        self.token, self.client = cluster.token, client

    def deploy(self, model: object, **options: Any) -> None:
        if self.client.status().deployments:
            self.client.undeploy("bench")
        self.model = self.client.deploy(model, name="bench", **{"speculation": False, **options})
        time.sleep(1)
        for _ in range(100):  # Idle shards record their steps for a few seconds after they are ready.
            if psutil.cpu_percent(0.3) * psutil.cpu_count() < 50:
                break

    @property
    def status(self) -> Any:
        return self.client.status().deployment("bench")

    def arrivals(self, asked: Sequence[Any], new: int, apart: float = 0, **options: Any) -> list[list[float]]:
        """For each prompt, the seconds from the start to each token. They are sent `apart` seconds apart."""

        async def one(model: Any, prompt: Any, count: int, start: float, delay: float = 0) -> list[float]:
            await asyncio.sleep(delay)
            pieces = model.stream(prompt, max_tokens=count, **(GREEDY | options))
            return [time.perf_counter() - start async for piece in pieces for _ in piece.token_ids]

        async def together() -> list[list[float]]:
            async with AsyncClient(self.token) as client:
                await one(model := client.model("bench"), [1], 1, 0)  # It connects.
                start = time.perf_counter()
                return await asyncio.gather(
                    *(one(model, each, new, start, at * apart) for at, each in enumerate(asked))
                )

        return asyncio.run(together())

    def decode(self, streams: int, length: int = PROMPT_TOKENS, new: int = NEW_TOKENS, **options: Any) -> float:
        return speed_of(self.arrivals(prompts(streams, length), new, **options))


def speed_of(times: list[list[float]]) -> float:
    """Tokens a second, from when the last stream has its first token until the first stream ends."""
    first, last = max(each[0] for each in times), min(each[-1] for each in times)
    counts = [sum(first < moment <= last for moment in each) for each in times]
    assert sum(counts) >= sum(map(len, times)) // 4, "the streams overlap too little to be timed"
    return sum(counts) / (last - first)


@contextlib.contextmanager
def bench(workers: Sequence[dict[str, Any]] = PINNED, **settings: Any) -> Iterator[Bench]:
    with LocalCluster(workers, **settings) as cluster, Client(cluster.token) as client:
        yield Bench(cluster, client)

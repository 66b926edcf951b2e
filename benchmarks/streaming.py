"""32 streams of text through the official openai client, beside the same through ours."""

import asyncio
import time

import openai

from benchmarks.ours import bench, speed_of
from benchmarks.workload import MODEL, NEW_TOKENS, prompts

STREAMS, PROMPT_TOKENS, RUNS = 32, 16, 2


async def arrivals(url: str, token: str) -> list[list[float]]:
    """A token without text of its own sends no event, which can only count against HTTP."""

    async def one(prompt: list[int]) -> list[float]:
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "extra_body": {"ignore_eos": True}}
        events = await client.completions.create(model="bench", prompt=prompt, stream=True, **options)
        return [time.perf_counter() async for _ in events]

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=token) as client:
        return await asyncio.gather(*map(one, prompts(STREAMS, PROMPT_TOKENS)))


def main() -> None:
    with bench() as ours:
        ours.deploy(MODEL, stages=2)
        url, grpc, http = ours.client.status().http_url, 0.0, 0.0
        for _ in range(RUNS):
            grpc = max(grpc, ours.decode(STREAMS, PROMPT_TOKENS))
            http = max(http, speed_of(asyncio.run(arrivals(url, ours.token))))
    print(f"{STREAMS} streams: {grpc:.0f} tokens/s by gRPC, and {http:.0f} by HTTP: {http / grpc:.0%}, for 95%.")


if __name__ == "__main__":
    main()

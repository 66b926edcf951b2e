"""Other models, sizes and links than the main table's, to find what is slow."""

import argparse
import contextlib
import functools
import itertools
import os
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import workload
from benchmarks.ours import PINNED, Bench, bench
from benchmarks.peers import transformers_decode
from benchmarks.store import timed
from benchmarks.workload import CORES, MODEL, prompts
from tests.support.command import succeeds
from tests.support.network import Network

SMALL, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
SAMPLED = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5, "seed": 1}
ALONE = [{"threads": len(CORES)}]
CUT = "0-17@worker-1,18-31@worker-2"
"""Fixed, so that each worker finds its own layers in its cache."""
Rows = Iterator[tuple[str, str, str]]


class Wide:
    """Each method is one part of the table. No daemon of ours is alive while a peer runs."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def models(self) -> Rows:
        folders = {
            "gpt2": self._shared("openai-community/gpt2"),
            "Qwen3 MoE, 0.6B": workload.random_model(self._scratch / "experts", "qwen3_moe", **workload.EXPERTS),
            "Qwen3.5 hybrid, 0.3B": workload.random_model(self._scratch / "hybrid", "qwen3_5_text", **workload.HYBRID),
        }
        speeds = {name: [] for name in folders}
        for workers, streams in ((ALONE, 1), (PINNED, 16)):
            with bench(workers, share=self._scratch) as ours:
                for name, folder in folders.items():
                    ours.deploy(f"share:{folder.name}", cache=False, goal="throughput")
                    speeds[name].append(ours.decode(streams, new=32))
        for name, folder in folders.items():
            peer = transformers_decode(folder, [1, 16], new=16)
            for streams, own, theirs in zip(("1 stream", "16 streams"), speeds[name], peer, strict=True):
                yield f"{name}, {streams}", f"{own:.0f} tokens/s", f"{own / theirs:.2f}x transformers"

    def embed(self) -> Rows:
        from sentence_transformers import SentenceTransformer

        words, peer = " ".join(topics.values()).split(), SentenceTransformer(EMBEDDER, device="cpu")

        def texts(count: int, least: int, most: int) -> list[str]:
            starts = random.sample(range(len(words) - most), count)
            return [" ".join(words[start : start + random.randint(least, most)]) for start in starts]

        def best(embed: Callable[[list[str]], object], given: list[str]) -> float:
            return min(timed(lambda: embed(given)) for _ in range(2 if given[1:] else 30))

        one = {"1 sentence": texts(1, 12, 12)}
        many = {"500 sentences": texts(500, 5, 30), "100 paragraphs": texts(100, 100, 200)}
        for workers, cases in ((ALONE, one), (PINNED, many)):
            with bench(workers) as ours:
                ours.deploy(EMBEDDER, replicas=len(workers))
                own = {name: best(ours.model.embed, given) for name, given in cases.items()}
            for name, given in cases.items():
                ratio = best(peer.encode, given) / own[name]
                yield f"`embed`, {name}", f"{own[name] * 1000:.0f} ms", f"{ratio:.2f}x sentence-transformers"

    def sizes(self) -> Rows:
        with bench() as ours:
            yield from self._sizes(ours)

    def _sizes(self, ours: Bench) -> Rows:
        ours.deploy(SMALL, stages=2, max_batch=256)
        plain, one = ours.decode(32, 8), ours.decode(1, 16)
        yield "135M, 32 streams", f"{plain:.0f} tokens/s", ""
        many, sampled = ours.decode(256, 8, 32), ours.decode(32, 8, **SAMPLED)
        yield "135M, 256 streams", f"{many:.0f} tokens/s", f"{many / plain:.0%} of 32 streams"
        yield "135M, 32 streams, top-p and penalties", f"{sampled:.0f} tokens/s", f"{sampled / plain:.0%} of greedy"
        [times] = ours.arrivals(prompts(1, 8000), 33)
        yield "135M, first token after 8,000", f"{times[0]:.1f} s", f"{8000 / times[0]:.0f} tokens/s"
        speed = 32 / (times[-1] - times[0])
        yield "135M, 1 stream after 8,000", f"{speed:.0f} tokens/s", f"{speed / one:.0%} of a short context"
        talking, [waited, *_] = ours.arrivals([*prompts(1, 8), *prompts(1, 2048)], 64, apart=0.2)
        gap = max(after - before for before, after in itertools.pairwise(talking) if before < waited)
        yield "135M, longest pause beside a prompt of 2,048", f"{gap:.2f} s", f"{gap * one:.0f} tokens' time"

    def link(self) -> Rows:
        model = f"share:{self._shared(MODEL).name}"
        with Network(1) as network, network.delayed(1, 0.005):
            network.shape(1, 100)
            near, far = ({"listen": f"{network.address(host)}:0"} for host in range(2))
            workers = [PINNED[0] | near, PINNED[1] | far | {"launcher": network.launcher(1) + PINNED[1]["launcher"]}]
            with bench(workers, coordinator=near, share=self._scratch) as ours:
                for activations in ("exact", "int8"):
                    ours.deploy(model, stages=2, cache=False, activations=activations)
                    [[first]], one, many = ours.arrivals(prompts(1, 512), 1), ours.decode(1), ours.decode(32, 16, 32)
                    figures = f"{one:.0f} and {many:.0f} tokens/s", f"first token after 512 in {first:.2f} s"
                    yield f"100 Mbit/s and 5 ms, {activations}, 1 and 32 streams", *figures

    def start(self) -> Rows:
        model = f"share:{self._shared(MODEL).name}"
        with bench(share=self._scratch) as ours:
            for name in ("cold", "warm"):
                ready = timed(lambda: ours.client.deploy(model, name="bench", shards=CUT))
                answer = timed(lambda: ours.client.model("bench").generate("Once upon a time", max_tokens=1))
                yield f"`deploy` to the first token, {name}", f"{ready + answer:.1f} s", f"ready after {ready:.1f} s"
                ours.client.undeploy("bench")

    def commands(self) -> Rows:
        with bench() as ours:
            ours.deploy(SMALL, stages=2)
            for command in ("--help", "status"):
                seconds = [timed(functools.partial(succeeds, command, token=ours.token)) for _ in range(15)]
                yield f"`tensorherd {command}`", f"{statistics.median(seconds):.2f} s", f"at most {max(seconds):.2f} s"

    def _shared(self, name: str) -> Path:
        if not (folder := self._scratch / name.partition("/")[2]).exists():
            shutil.copytree(workload.hub_folder(name), folder)
        return folder


def main() -> None:
    parts = [name for name in vars(Wide) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scratch", type=Path, help="keeps the random models for another run")
    given = parser.parse_args()
    os.sched_setaffinity(0, CORES)
    with contextlib.ExitStack() as stack:
        scratch = given.scratch or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        wide = Wide(scratch)
        print("| Work | tensorherd | Beside |\n|---|---|---|")
        for row in (row for part in given.only for row in getattr(wide, part)()):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()

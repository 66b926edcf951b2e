"""The table of docs/performance.md: tensorherd beside llama.cpp and transformers, on the same two cores in one run."""

import argparse
import contextlib
import functools
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from benchmarks import limits, workload
from benchmarks.ours import Bench, bench
from benchmarks.peers import LlamaCpp, transformers_decode
from benchmarks.workload import CORES, LONG_TOKENS, prompts
from tensorherd.worker.engine.speed import processor_name

RPC = "llama.cpp RPC"
QUANTISED = {"int8": ("Q8_0", 9), "int4": ("Q4_0", 5.5)}
"""The peer's name for each, and our bits a weight: at int4, the head has 8."""


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    peer: str
    theirs: float | None
    target: float
    limit: str = ""
    unit: str = "tokens/s"

    @property
    def ratio(self) -> float:
        return (self.theirs / self.ours if self.unit == "s" else self.ours / self.theirs) if self.theirs else 0

    def __str__(self) -> str:
        beside = f"{self.theirs:.3g} | {self.ratio:.2f}x" if self.theirs else " | "
        return f"| {self.work} | {self.ours:.3g} {self.unit} | {self.peer} | {beside} | {self.target}x | {self.limit} |"


@functools.cache
def parameters(folder: Path) -> int:
    files = (safe_open(each, "np") for each in folder.glob("*.safetensors"))
    return sum(math.prod(file.get_slice(name).get_shape()) for file in files for name in file.offset_keys())


def of_bandwidth(folder: Path, speed: float, cores: int = 1, bits: float = 16) -> str:
    best = limits.bandwidth(cores)
    return f"{speed * parameters(folder) * bits / 8 / best:.0%} of {best / 1e9:.0f} GB/s"


def of_arithmetic(weights: int, speed: float) -> str:
    """Only the products with weights count as work."""
    best = limits.flops(len(CORES))
    return f"{speed * 2 * weights / best:.0%} of {best / 1e9:.0f} GFLOP/s"


class Table:
    """Each method is one part of it. No daemon of ours is alive while a peer runs."""

    def __init__(self, llama: LlamaCpp | None, scratch: Path) -> None:
        self._llama, self._scratch, self._smol = llama, scratch, workload.hub_folder()
        self._weights = parameters(self._smol)

    def decode(self) -> Iterator[Row]:
        with bench() as ours:
            ours.deploy(workload.MODEL, stages=2)
            one, speeds = ours.decode(1), {streams: ours.decode(streams) for streams in (16, 32)}
        yield Row("1 stream, two stages", one, RPC, self._theirs(1), 1.4, of_bandwidth(self._smol, one))
        for streams, speed in speeds.items():
            yield Row(f"{streams} streams", speed, RPC, self._theirs(streams), 2.5, of_arithmetic(self._weights, speed))
            yield Row(f"{streams} streams", speed, "llama.cpp, one process", self._theirs(streams, rpc=False), 1.5)

    def prompt(self) -> Iterator[Row]:
        [history], [turn] = prompts(1, LONG_TOKENS), prompts(1, 24)
        with bench() as ours:
            ours.deploy(workload.MODEL, stages=2)
            [[cold]], [[warm]] = ours.arrivals([history], 1), ours.arrivals([history + turn], 1)
        theirs, config = (
            self._llama and self._llama.prompt_seconds(self._smol, LONG_TOKENS),
            json.loads((self._smol / "config.json").read_text()),
        )
        limit = of_arithmetic(self._weights - config["vocab_size"] * config["hidden_size"], LONG_TOKENS / cold)
        yield Row("First token after 2,048", cold, RPC, theirs, 1.3, limit, "s")
        yield Row("First token of a second turn", warm, "our own, cold", cold, 10, unit="s")

    def billion(self) -> Iterator[Row]:
        folder = workload.random_model(self._scratch / "billion", "llama", tokenizer=True, **workload.BILLION)
        with bench(share=self._scratch) as ours:
            ours.deploy("share:billion", cache=False)
            speed, ranks = ours.decode(1), ours.status.replicas[0].shards[0].ranks
        theirs = self._llama and self._llama.decode(folder, 1)
        yield Row(
            f"1B Llama, 1 stream, planned as {ranks} ranks", speed, RPC, theirs, 2.0, of_bandwidth(folder, speed, ranks)
        )

    def quantised(self) -> Iterator[Row]:
        speeds = []
        with bench() as ours:
            for name in QUANTISED:
                ours.deploy(workload.MODEL, stages=2, quantize=name)
                speeds.append((ours.decode(1), ours.decode(32)))
        for (name, (form, bits)), (one, many) in zip(QUANTISED.items(), speeds, strict=True):
            peer, near = (
                f"{RPC}, {form}",
                (of_bandwidth(self._smol, one, bits=bits), of_arithmetic(self._weights, many)),
            )
            yield Row(f"{name}, 1 stream", one, peer, self._theirs(1, form), 1.2, near[0])
            yield Row(f"{name}, 32 streams", many, peer, self._theirs(32, form), 2.0, near[1])

    def editing(self) -> Iterator[Row]:
        tasks, runs = workload.EDITS | {"story": workload.STORY}, []
        with bench() as ours:
            for speculation in (False, True):
                ours.deploy(workload.MODEL, stages=2, speculation=speculation)
                runs.append({name: _chat(ours, text) for name, text in tasks.items()})
        for name in tasks:
            (plain, before), (guessed, after) = (each[name] for each in runs)
            assert plain == guessed
            work, target = (f"Editing {name}", 2) if name in workload.EDITS else ("A story, with nothing to repeat", 1)
            yield Row(work, after, "our own, no speculation", before, target)

    def alone(self) -> Iterator[Row]:
        with bench([{"threads": len(CORES)}]) as ours:
            ours.deploy(workload.MODEL)
            one, many = ours.decode(1), ours.decode(32)
        theirs = transformers_decode(self._smol, [1, 32]) if self._llama else [None, None]
        yield Row("One worker, 1 stream", one, "transformers", theirs[0], 2, of_bandwidth(self._smol, one, len(CORES)))
        yield Row("One worker, 32 streams", many, "transformers", theirs[1], 2, of_arithmetic(self._weights, many))

    def _theirs(self, streams: int, form: str = "f16", *, rpc: bool = True) -> float | None:
        return self._llama and self._llama.decode(self._smol, streams, form, rpc=rpc)


def _chat(ours: Bench, text: str) -> tuple[str, float]:
    stream = ours.model.stream([{"role": "user", "content": text}], temperature=0, max_tokens=160)
    pieces = [(time.perf_counter(), piece.text) for piece in stream]
    return "".join(text for _, text in pieces), (len(pieces) - 1) / (pieces[-1][0] - pieces[0][0])


def plot(rows: list[Row], file: Path) -> None:
    from matplotlib import pyplot

    shown = [row for row in reversed(rows) if row.theirs and not row.peer.startswith("our own")]
    figure, axes = pyplot.subplots(figsize=(8, 0.32 * len(shown) + 1), layout="constrained")
    names = [f"{row.work} / {row.peer}" for row in shown]
    axes.bar_label(axes.barh(names, [row.ratio for row in shown], color="#4878a8"), fmt="%.1fx", padding=3)
    axes.scatter([row.target for row in shown], names, marker="|", s=220, color="#e08020", label="target", zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times the peer's speed")
    axes.margins(x=0.1)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parts = [name for name in vars(Table) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--llama-cpp", type=Path, help="a tree built with -DGGML_RPC=ON; without it, no peer runs")
    parser.add_argument("--scratch", type=Path, help="keeps the random and converted models for another run")
    parser.add_argument("--plot", type=Path)
    given, rows = parser.parse_args(), []
    os.sched_setaffinity(0, CORES)
    with contextlib.ExitStack() as stack:
        scratch = given.scratch or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        table = Table(given.llama_cpp and LlamaCpp(given.llama_cpp, scratch), scratch)
        print(f"{len(CORES)} cores of: {processor_name()}\n")
        print(f"| Work | tensorherd | Peer | Its figure | Ratio | Target | Of the limit |\n{'|---' * 7}|")
        for row in (row for part in given.only for row in getattr(table, part)()):
            rows.append(row)
            print(row, flush=True)
    if given.plot:
        plot(rows, given.plot)


if __name__ == "__main__":
    main()

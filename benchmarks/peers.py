"""The peers of the serving benchmark, each at the best of its settings."""

import contextlib
import functools
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workload import NEW_TOKENS, PROMPT_TOKENS, Speed, prompts


def transformers_speeds(folder: str, streams: list[int], threads: int) -> dict[int, Speed]:
    """One process on all the cores, in float32 and in bfloat16."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    speeds, trials = dict.fromkeys(streams, Speed(0, 0)), []
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

        def seconds(count: int, new: int, model=model) -> float:
            ids, start = torch.tensor(prompts(count)), time.perf_counter()
            model.generate(
                ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new, do_sample=False
            )
            return time.perf_counter() - start

        seconds(1, 2)
        trials.append((seconds(1, 1), seconds(1, 9) - seconds(1, 1), seconds(4, 3)))
        if sum(now > 1.5 * before for now, before in zip(trials[-1], trials[0], strict=True)) > 1:
            streams = streams[:1]  # Without bfloat16 instructions, its batches would take many minutes to lose.
        for count in streams:
            first = seconds(count, 1)
            speed = Speed(
                count * PROMPT_TOKENS / first, count * (NEW_TOKENS - 1) / (seconds(count, NEW_TOKENS) - first)
            )
            speeds[count] = speeds[count].best(speed)
    return speeds


def llama_cpp_speeds(tree: Path, folder: str, streams: list[int], cores: list[int]) -> dict[int, Speed]:
    """f16, over one RPC server on each core, with and without flash attention."""
    programs = tree / "build" / "bin"
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        gguf = Path(scratch) / "model.gguf"
        convert = [sys.executable, tree / "convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile", gguf]
        subprocess.run(convert, check=True, capture_output=True)
        servers = ",".join(stack.enter_context(_rpc_server(programs, core)) for core in cores)
        rows = []
        for flash in ("on", "off"):
            command = [programs / "llama-batched-bench", "-m", gguf, "--rpc", servers, "-ngl", "999", "-t", "1"]
            command += ["-c", str(max(streams) * 256), "-npp", str(PROMPT_TOKENS), "-ntg", str(NEW_TOKENS)]
            command += ["-npl", ",".join(map(str, streams)), "-fa", flash, "--output-format", "jsonl"]
            printed = subprocess.run(command, check=True, capture_output=True, text=True)
            rows += [
                json.loads(line) for line in (printed.stdout + printed.stderr).splitlines() if line.startswith("{")
            ]
    return {
        count: functools.reduce(Speed.best, (Speed(r["speed_pp"], r["speed_tg"]) for r in rows if r["pl"] == count))
        for count in streams
    }


@contextlib.contextmanager
def _rpc_server(programs: Path, core: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["taskset", "-c", str(core), next(programs.glob("*rpc-server")), "-t", "1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()

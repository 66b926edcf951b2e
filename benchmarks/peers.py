"""The peers of the serving benchmarks, each at the best of its settings."""

import contextlib
import functools
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workload import CORES, NEW_TOKENS, PROMPT_TOKENS, prompts

TRIAL_TOKENS = 6


def transformers_decode(
    folder: Path, streams: list[int], device: str = "cpu", new: int = NEW_TOKENS, *, compiled: bool = False
) -> list[float]:
    """Tokens a second. A CPU uses all the cores, and the dtype that a short trial finds faster; a GPU, its best of 3.

    With a static cache, `generate` compiles the model and runs it as a CUDA graph.
    """
    import torch
    from transformers import AutoModelForCausalLM

    def speed(model: object, count: int, new: int, length: int = PROMPT_TOKENS) -> float:
        ids, times = torch.tensor(prompts(count, length), device=device), []

        def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            float(scores[0, 0])  # It waits for a GPU.
            times.append(time.perf_counter())
            return scores

        options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "logits_processor": [note]}
        cache = {"cache_implementation": "static"} if compiled else {}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options, **cache)
        return count * (new - 1) / (times[-1] - times[0])

    if device != "cpu":
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        found = []
        for count in streams:
            torch.compiler.reset()  # Or the second size would be compiled for any size, which is slower.
            found.append(max(speed(model, count, new) for _ in range(3)))
        return found
    torch.set_num_threads(len(CORES))
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    return [speed(max(models, key=lambda each: speed(each, count, 3, 1)), count, new) for count in streams]


class LlamaCpp:
    """`llama-batched-bench`, over an RPC server on each core or as one process on them all."""

    def __init__(self, tree: Path, scratch: Path) -> None:
        self._tree, self._programs, self._scratch = tree, tree / "build" / "bin", scratch

    def decode(self, folder: Path, streams: int, form: str = "f16", *, rpc: bool = True) -> float:
        """Tokens a second, with flash attention on or off, as a short trial finds faster."""
        run = functools.partial(self._run, self._gguf(folder, form), rpc, streams, PROMPT_TOKENS)
        return run(NEW_TOKENS, max(("on", "off"), key=lambda flash: run(TRIAL_TOKENS, flash)["speed_tg"]))["speed_tg"]

    def prompt_seconds(self, folder: Path, tokens: int) -> float:
        return min(self._run(self._gguf(folder, "f16"), True, 1, tokens, 1, flash)["t_pp"] for flash in ("on", "off"))

    def _gguf(self, folder: Path, form: str) -> Path:
        if not (file := self._scratch / f"{folder.name}-{form}.gguf").exists():
            command = [
                sys.executable,
                self._tree / "convert_hf_to_gguf.py",
                folder,
                "--outtype",
                form,
                "--outfile",
                file,
            ]
            if form != "f16":
                command = [self._programs / "llama-quantize", self._gguf(folder, "f16"), file, form]
            subprocess.run(command, check=True, capture_output=True)
        return file

    def _run(self, gguf: Path, rpc: bool, streams: int, prompt: int, new: int, flash: str) -> dict[str, float]:
        """The prompt runs once, and is copied into each stream's own cache. That is no part of decoding's time."""
        command = [self._programs / "llama-batched-bench", "-m", gguf, "-fa", flash, "--output-format", "jsonl", "-pps"]
        command += ["-c", streams * max(prompt + 2 * NEW_TOKENS, 256), "-npp", prompt, "-ntg", new, "-npl", streams]
        with contextlib.ExitStack() as stack:
            servers = ",".join(stack.enter_context(self._server(core)) for core in CORES if rpc)
            command += ["--rpc", servers, "-ngl", 999, "-t", 1] if rpc else ["-t", len(CORES)]
            printed = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
        return next(json.loads(line) for line in (printed.stdout + printed.stderr).splitlines() if line.startswith("{"))

    @contextlib.contextmanager
    def _server(self, core: int) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = ["taskset", "-c", str(core), next(self._programs.glob("*rpc-server")), "-t", "1", "-p", str(port)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                for _ in range(100):
                    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.1)
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()

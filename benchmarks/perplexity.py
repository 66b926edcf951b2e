"""What quantising does to perplexity, through the engine's own kernels, on English prose that Python ships with."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download

from tensorherd.client.sources import open_path
from tensorherd.sizes import PAGE_TOKENS
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.choice import choose_backend
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.loading import Keeping
from tensorherd.worker.engine.metadata import read_config, read_tokenizer
from tensorherd.worker.engine.model.examples import Examples
from tensorherd.worker.engine.proving.profile import profile
from tensorherd.worker.engine.stage import Stage

WINDOW, WINDOWS, STEP = 512, 12, 128


def perplexity(folder: Path, quantize: str | None) -> float:
    """Each token is a segment of its own, so that each has its logits."""
    source, pages, losses = open_path(folder), range(WINDOW // PAGE_TOKENS), []
    config, text = read_config(source), " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    tokens = read_tokenizer(source).encode(text, verbose=False)
    given = (config, profile(PinnedModel(origin=folder.name), source).method, Examples(source))
    limits = Limits(STEP, STEP, WINDOW, WINDOW)
    stage = Stage(*given, range(config.num_hidden_layers), choose_backend("cpu", "float32"), limits)
    stage.load(source, Keeping(quantize))
    for first in range(0, len(tokens) - WINDOW - 1, len(tokens) // WINDOWS):
        window = tokens[first : first + WINDOW + 1]
        for start in range(0, WINDOW, STEP):
            segments = [Segment(start=at, count=1, pages=pages, sample=True) for at in range(start, start + STEP)]
            logits = stage.run(Step(token_ids=window[start : start + STEP], segments=segments), {})["logits"]
            losses.append(
                float(torch.nn.functional.cross_entropy(logits, torch.tensor(window[start + 1 : start + STEP + 1])))
            )
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[f"HuggingFaceTB/SmolLM2-{size}M-Instruct" for size in (135, 360)])
    print("| Model | 16 bits | int8 | int4 |\n|---|---|---|---|")
    for model in parser.parse_args().models:
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))
        whole, *rounded = (perplexity(folder, each) for each in (None, "int8", "int4"))
        print(
            f"| {model} | {whole:.2f} |" + "".join(f" {each:.2f} ({each / whole - 1:+.1%}) |" for each in rounded),
            flush=True,
        )


if __name__ == "__main__":
    main()

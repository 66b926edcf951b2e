"""A Llama of 8B parameters with random weights on one GPU, beside transformers. It needs 40 GB of the GPU's memory."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.ours import bench
from benchmarks.peers import transformers_decode
from benchmarks.serving import parameters

STREAMS = [1, 64]
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def bandwidth(device: str) -> float:
    """Rated: the bus, twice in each cycle of its clock."""
    import pynvml
    import torch

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
    return pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8 * 2e6 * megahertz


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--streams", type=int, nargs="+", default=STREAMS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = workload.random_model(Path(scratch) / "llama", "llama", num_hidden_layers=given.layers, **SIZES)
        with bench([{"device": given.device}], share=scratch) as ours:
            ours.deploy("share:llama", cache=False, max_context=1024, kv_tokens=2**15)
            [device], speeds = ours.client.status().nodes[0].devices, list(map(ours.decode, given.streams))
        peer = transformers_decode(folder, given.streams, given.device)
        read = 2 * (parameters(folder) - SIZES["hidden_size"] * SIZES["vocab_size"])  # An embedding is only looked up.
    print(f"{device.description}\n\n| Streams | tensorherd | transformers | Ratio | Target |\n{'|---' * 5}|")
    for streams, own, theirs in zip(given.streams, speeds, peer, strict=True):
        print(f"| {streams} | {own:.1f} | {theirs:.1f} | {own / theirs:.2f}x | 2x |")
    rate, best = speeds[0] / given.streams[0] * read, bandwidth(given.device)
    print(f"\nIt reads {rate / 1e9:.0f} GB/s, {rate / best:.0%} of the memory's {best / 1e9:.0f}; the target is 65%.")


if __name__ == "__main__":
    main()

"""How long a plan for Llama 3.1 405B takes on 64 unequal hosts, from its config and headers alone."""

import json
import random
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tensorherd import Client, LocalCluster
from tensorherd.descriptions import ClusterDescription
from tensorherd.profiling import profile_here
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.plan_pb2 import PlanRequest

SIZES = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
CLUSTERS = 5


def write_headers(folder: Path) -> int:
    """The file is a hole of 812 GB behind its header."""
    config = LlamaConfig(num_hidden_layers=126, vocab_size=128256, max_position_embeddings=131072, **SIZES)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors, header, end = AutoModelForCausalLM.from_config(config).state_dict(), {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + 2 * tensor.numel()]}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end // 2


def described(chance: random.Random) -> ClusterDescription:
    def host(number: int) -> dict[str, object]:
        name, sizes, speed = chance.choice([("cpu", (16, 32, 64), 3e10)] * 2 + [("cuda:0", (12, 24, 48), 5e11)])
        speed *= chance.uniform(0.5, 2)
        device = {"name": name, "memory": chance.choice(sizes) * 2**30, "bandwidth": speed, "flops": 30 * speed}
        network = {"latency": chance.uniform(1e-4, 6e-4), "bandwidth": chance.choice([1.25e8, 3e8, 1.25e9])}
        return {"name": f"host-{number}", "devices": [device], "network": network}

    return ClusterDescription.parse({"hosts": list(map(host, range(64)))})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        parameters, start = write_headers(Path(folder)), time.perf_counter()
        profile = profile_here(folder)
    print(f"{parameters / 1e9:.0f}B parameters, {len(profile.layers)} layers.", end=" ")
    print(f"Importing torch, proving and profiling took {time.perf_counter() - start:.1f} s, once.\n")
    print("| Goal | Stages x ranks | Slowest plan, s |\n|---|---|---|")
    with LocalCluster(0) as cluster, Client(cluster.token) as client:
        for goal in ("latency", "throughput"):
            spec, shapes, times = DeploymentSpec.parse({"model": "llama/405b", "goal": goal}), [], []
            for seed in range(CLUSTERS):
                request = PlanRequest(
                    spec=spec.to_struct(), cluster=described(random.Random(seed)).to_struct(), profile=profile
                )
                start = time.perf_counter()
                [replica] = client.connection.call("Plan", request).replicas
                times.append(time.perf_counter() - start)
                shapes.append(f"{replica.stages} x {replica.tensor_parallel}")
            print(f"| {goal} | {', '.join(shapes)} | {max(times):.2f} |")


if __name__ == "__main__":
    main()

"""A coordinator, two workers, a real model cut in two, and an answer, all on this machine."""

from tensorherd import Client, LocalCluster

print("Starting a coordinator and two workers...")
with LocalCluster(workers=2) as cluster, Client(cluster.token) as client:
    print("Deploying SmolLM2-135M-Instruct (270 MB) in two stages...")
    model = client.deploy("HuggingFaceTB/SmolLM2-135M-Instruct", name="smol", stages=2)
    for shard in client.status().deployment("smol").replicas[0].shards:
        print(f"  {shard.node} holds layers {shard.layers[0]}-{shard.layers[1] - 1}")

    question = "What is the capital of France, and what is it known for?"
    print(f"\n> {question}")
    for piece in model.stream([{"role": "user", "content": question}], max_tokens=80):
        print(piece.text, end="", flush=True)
    print()

"""Publishes two versions of a model to the cluster's store, and loads the first again."""

import torch

from tensorherd import Client

model = torch.nn.Linear(256, 256)
with Client() as herd:
    first = herd.weights.publish("example", model, keep=2)
    original = model.bias.detach().clone()
    torch.nn.init.normal_(model.bias)
    second = herd.weights.publish("example", model)  # Only the bias is sent.
    loaded = herd.weights.load(f"herd:example@{first}")
    print(f"Stored versions {first} and {second}. The first is unchanged: {torch.equal(loaded['bias'], original)}")

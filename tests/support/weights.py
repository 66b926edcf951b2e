"""Tensors to store, and ways to look into the store from outside."""

import torch

from tensorherd.wire.tensors import to_bytes


def random_weights(mebibytes=6, seed=0, tensors=3):
    """bfloat16, spread as a trained model's are, and not a whole number of chunks."""
    chance = torch.Generator().manual_seed(seed)
    rows = mebibytes * 512 // tensors + 1
    return {f"w{at}": (0.02 * torch.randn(rows, 1024, generator=chance)).bfloat16() for at in range(tensors)}


def stepped(weights, share=0.02, seed=1):
    """A copy in which an optimiser has moved that share of the values by a few places."""
    chance, moved = torch.Generator().manual_seed(seed), {}
    for name, tensor in weights.items():
        step = torch.randint(1, 4, tensor.shape, generator=chance) * (
            2 * torch.randint(2, tensor.shape, generator=chance) - 1
        )
        step *= torch.rand(tensor.shape, generator=chance) < share
        moved[name] = (tensor.view(torch.int16) + step.to(torch.int16)).view(tensor.dtype)
    return moved


def size_of(weights):
    return sum(tensor.nbytes for tensor in weights.values())


def bits(weights):
    return {name: (each.dtype, each.shape, bytes(to_bytes(each))) for name, each in weights.items()}


def chunk_files(daemon, folder="*"):
    return [path for path in daemon.dir.glob(f"chunks/{folder}/*") if path.parent.name != "incoming"]


def copies_held(client, name):
    return min((each.copies_held for each in client.weights.list() if each.name == f"herd:{name}"), default=0)


def counted(client, key):
    return {name: counts[key] for name, counts in client.weights.stats().nodes.items()}

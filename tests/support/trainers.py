"""Training scripts as users write them. Each rank prints its result as JSON."""

import json
import os
import signal
import sys
import time

import torch
from torch import distributed, nn

import tensorherd


def network(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 301), nn.Tanh(), nn.Linear(301, 301), nn.Tanh(), nn.Linear(301, 3)).to(device)


def loss_of(model, step, rank=0, size=1):
    inputs = torch.randn(48, 32, generator=torch.Generator().manual_seed(step)).tensor_split(size)[rank]
    inputs = inputs.to(next(model.parameters()).device)
    return nn.functional.mse_loss(model(inputs), (inputs[:, :3] * inputs[:, 3:6]).tanh() + inputs[:, 6:9])


def train(model, optimizer, steps):
    losses, place = [], (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else ()
    for step in steps:
        optimizer.zero_grad()
        (loss := loss_of(model, step, *place)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def sharded(device="cpu"):
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(device), distributed.init_device_mesh(device, (distributed.get_world_size(),))
    for each in (*model[::2], model):
        fully_shard(each, mesh=mesh)
    return model


def curves(device="cpu"):
    found = {}
    for backend in ("gloo", "lossless", "int8"):
        place = "cpu" if backend == "gloo" else device
        distributed.init_process_group("gloo") if backend == "gloo" else tensorherd.init_process_group(backend)
        for kind, model in (("ddp", nn.parallel.DistributedDataParallel(network(place))), ("fsdp", sharded(place))):
            found[f"{kind} {backend}"] = train(model, torch.optim.SGD(model.parameters(), 0.05), range(40))
        distributed.barrier()
        distributed.destroy_process_group()
    return found


def resumed(name, steps, device="cpu"):
    """Go on from the last checkpoint, save, and publish."""
    tensorherd.init_process_group()
    model, client = sharded(device), tensorherd.Client()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}
    start = (checkpoints := client.checkpoints(name)).restore(state) or 0
    train(*state.values(), range(start, int(steps)))
    checkpoints.save(state, step=int(steps)).result()
    return client.weights.publish(f"{name}-final", model.state_dict(), dtype="bfloat16")


def saving(name):
    """For ever. Every value of a checkpoint is its step."""
    checkpoints, state = tensorherd.Client().checkpoints(name, keep=2), {"values": torch.zeros(4, 2**19)}
    for step in range((checkpoints.restore(state) or 0) + 1, 10**6):
        checkpoints.save({"values": state["values"].fill_(step)}, step=step).result()
        print(step, flush=True)


def hasty(name):
    """Only torch knows its rank, as after `torch.multiprocessing.spawn`."""
    rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    distributed.init_process_group("gloo", rank=rank, world_size=size)
    tensorherd.Client().checkpoints(name).save({f"rank {rank}": torch.tensor([rank])}, step=1)
    distributed.destroy_process_group()


def waiting(name):
    with tensorherd.Client().group(name, 3, 2):
        time.sleep(60)


def letters():
    """It ends with a receive that nothing answers."""
    tensorherd.init_process_group()
    other, found = 1 - distributed.get_rank(), torch.zeros(3, 1)
    awaited = [distributed.irecv(each, other) for each in found]
    for number in range(3):
        distributed.send(torch.tensor([10.0 * other + number]), other)
    for each in awaited:
        each.wait()
    distributed.barrier()
    distributed.irecv(torch.zeros(1), other)
    return found.flatten().tolist()


def bereaved():
    tensorherd.init_process_group()
    distributed.barrier()
    if distributed.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        distributed.recv(torch.zeros(1), 1)
    except tensorherd.Unavailable as error:
        return str(error)


def under_torchrun():
    distributed.init_process_group("gloo")
    distributed.all_reduce(total := torch.tensor([distributed.get_rank() + 1]))
    distributed.destroy_process_group()  # Or one of Gloo's threads may abort the exit.
    return [total.item(), int(os.environ["WORLD_SIZE"])]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)

"""One rank of a Gloo broadcast of a checkpoint's tensors. It prints the seconds of each way to do that."""

import sys
import time

import torch
from safetensors.torch import load_file
from torch import distributed


def main(file: str, rank: int, size: int, address: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"tcp://{address}", rank=rank, world_size=size)
    tensors = [each.clone().view(-1).view(torch.uint8) for each in load_file(file).values()]
    times = []
    for way, overlapped in ((tensors, False), ([torch.cat(tensors)], False), (tensors, True)):
        distributed.barrier()
        start = time.perf_counter()
        for work in filter(None, [distributed.broadcast(each, 0, async_op=overlapped) for each in way]):
            work.wait()
        distributed.barrier()
        times.append(time.perf_counter() - start)
    print(*times)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])

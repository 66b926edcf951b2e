"""The backend `tensorherd` of torch.distributed."""

import atexit
import datetime
import functools
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import distributed

from tensorherd.client.blocking import Client
from tensorherd.client.training.group import Group
from tensorherd.client.training.ranks import name_of_run
from tensorherd.client.training.store import Store
from tensorherd.collectives.routes import ALGORITHMS
from tensorherd.collectives.team import COMPRESSIONS, one_of
from tensorherd.errors import InvalidRequest, Unavailable

NAME = "tensorherd"
_OPERATIONS = {
    "SUM": "sum",
    "AVG": "mean",
    "MIN": "min",
    "MAX": "max",
    "PRODUCT": "product",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
Tensors = Sequence[torch.Tensor]
# Their stubs have the overloads that callers use, and not the ones that torch calls a subclass by.
_TorchWork: Any = distributed.Work
_TorchGroup: Any = distributed.ProcessGroup


class _Work(_TorchWork):  # type: ignore[misc]
    """The work that torch makes of a future returns normally when that has failed."""

    def __init__(self) -> None:
        super().__init__()
        self._future, self._done = torch.futures.Future[Any](), threading.Event()

    def run(self, function: Callable[[], object], result: object, stream: Any) -> None:
        try:
            with torch.no_grad(), torch.cuda.stream(stream):
                function()
                if stream:
                    stream.synchronize()
        except Exception as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(result)
        finally:
            self._done.set()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout and not self._done.wait(timeout.total_seconds()):
            raise Unavailable(f"the call has not ended within {timeout.total_seconds():g} s")
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def get_future(self) -> Any:
        return self._future.then(lambda done: done.value())  # A bare exception would crash DDP's backward pass.


class ProcessGroup(_TorchGroup):  # type: ignore[misc]
    """Collectives run in order on one thread. A lossy `compress` applies to the sums and means of floats alone."""

    def __init__(self, group: Group, compress: str, algorithm: str) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._compress, self._algorithm, self._name = group, compress, algorithm, ""
        self._thread = ThreadPoolExecutor(1, NAME)
        self._receivers: dict[tuple[int, int], threading.Thread] = {}
        self._sending = threading.Lock()
        atexit.register(self.shutdown)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        self._thread.shutdown()
        self._group.close()
        for each in self._receivers.values():
            each.join()

    def abort(self) -> None:
        self._group.abort("the process group was aborted")

    def barrier(self, opts: Any = None) -> _Work:
        return self._submit(self._group.barrier, [])

    def allreduce(self, tensors: Tensors, opts: Any = None) -> _Work:
        options = [self._sum(each, opts) for each in tensors]
        return self._each(
            lambda each, how: self._group.all_reduce(each, algorithm=self._algorithm, **how), tensors, options
        )

    def reduce(self, tensors: Tensors, opts: Any) -> _Work:
        return self.allreduce(
            tensors if opts.rootRank == self._group.rank else [each.clone() for each in tensors], opts
        )

    def broadcast(self, tensors: Tensors, opts: Any = None) -> _Work:
        return self._each(functools.partial(self._group.broadcast, src=opts.rootRank if opts else 0), tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> _Work:
        return self._each(lambda out, own: self._fill(out, self._group.all_gather(own)), outputs, inputs)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Work:
        return self._each(
            lambda out, own: self._fill([out], [torch.stack(self._group.all_gather(own))]), outputs, inputs
        )

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> _Work:
        return self.all_gather_single_coalesced([output], [own])

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Any], opts: Any = None) -> _Work:
        options = [self._sum(each, opts) for each in outputs]
        return self._each(
            lambda out, own, how: self._fill([out], [self._group.reduce_scatter(own, **how)]), outputs, inputs, options
        )

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Work:
        return self.reduce_scatter(outputs, inputs, opts)

    def reduce_scatter_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> _Work:
        return self.reduce_scatter([output], [own], opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> _Work:
        root = opts.rootRank
        return self._each(lambda out, own: self._fill(out, self._group.gather(own, root)), outputs or [[]], inputs)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> _Work:
        root = opts.rootRank
        return self._each(
            lambda out, own: self._fill([out], [self._group.scatter(own, root)]), outputs, inputs or [None]
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Work:
        return self._submit(lambda: self._fill(outputs, self._group.all_to_all(inputs)), list(outputs))

    def all_to_all_single(
        self, output: torch.Tensor, own: torch.Tensor, taken: Any, given: Any, opts: Any = None
    ) -> _Work:
        parts = (
            each.split(sizes) if sizes else each.tensor_split(self._group.size)
            for each, sizes in ((output, taken), (own, given))
        )
        return self.alltoall(*parts)

    def send(self, tensors: Tensors, rank: int, tag: int = 0) -> _Work:
        send = functools.partial(self._group.send, dst=rank, tag=tag)
        with self._sending:
            (work := _Work()).run(lambda: list(map(send, tensors)), tensors, None)
        return work

    def recv(self, tensors: Tensors, rank: int, tag: int = 0) -> _Work:
        receive = functools.partial(self._group.recv, src=rank, tag=tag, beside=True)
        work, stream, before = _Work(), _stream(), self._receivers.get((rank, tag))

        def run() -> None:
            if before:
                before.join()
            work.run(lambda: list(map(receive, tensors)), tensors, stream)

        self._receivers = {key: each for key, each in self._receivers.items() if each.is_alive()}
        self._receivers[rank, tag] = thread = threading.Thread(target=run, daemon=True)  # It must not hold up an exit.
        thread.start()
        return work

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> _Work:
        raise InvalidRequest("this backend receives only from a rank that is named; give src")

    # The names that the dispatcher's own operations, and torch before 2.13, call them by.
    allreduce_coalesced, alltoall_base = allreduce, all_to_all_single
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced

    def _sum(self, tensor: torch.Tensor, opts: Any) -> dict[str, str]:
        given = getattr(opts, "reduceOp", distributed.ReduceOp.SUM)
        op = next((ours for name, ours in _OPERATIONS.items() if given == getattr(distributed.ReduceOp, name)), None)
        if op is None:
            raise InvalidRequest(f"this backend reduces only by {', '.join(_OPERATIONS)}")
        rounds = tensor.is_floating_point() and op in ("sum", "mean")
        return {"op": op, "compress": self._compress if rounds or self._compress == "none" else "lossless"}

    def _fill(self, outputs: Tensors, found: Tensors) -> None:
        if [(each.dtype, each.numel()) for each in outputs] != [(each.dtype, each.numel()) for each in found]:
            self._group.abort(reason := f"the outputs of rank {self._group.rank} do not fit what the ranks have sent")
            raise InvalidRequest(reason)
        for output, each in zip(outputs, found, strict=True):
            output.detach().data.copy_(each.view(output.shape))

    def _each(self, function: Callable[..., object], results: Sequence[Any], *others: Sequence[Any]) -> _Work:
        return self._submit(lambda: list(map(function, results, *others)), list(results))

    def _submit(self, function: Callable[[], object], result: object) -> _Work:
        self._thread.submit((work := _Work()).run, function, result, _stream())
        return work


def _stream() -> Any:
    """Copies from a GPU follow whatever the caller has queued there."""
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


def init_process_group(
    compress: str = "lossless",
    *,
    algorithm: str = "auto",
    token: str | os.PathLike[str] | None = None,
    timeout: float = 600,
) -> None:
    """In place of torch's own, with the rank and the size from torchrun's variables."""
    one_of("compress", compress, COMPRESSIONS)
    one_of("algorithm", algorithm, ["auto", *ALGORITHMS])
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise InvalidRequest("RANK and WORLD_SIZE are not set; run this with `tensorherd job submit`, or torchrun")
    client, rank, size = Client(token), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    groups = [client.group(name_of_run("world"), size, rank, timeout=timeout)]

    def create(store: Any, rank: int, size: int, patience: datetime.timedelta) -> ProcessGroup:
        if not groups:
            if rank == 0:
                store.set("name", secrets.token_hex(12))
            groups.append(client.group(store.get("name").decode(), size, rank, timeout=patience.total_seconds()))
        return ProcessGroup(groups.pop(), compress, algorithm)

    distributed.Backend.register_backend(NAME, create, devices=["cpu", "cuda"])
    patience = datetime.timedelta(seconds=timeout)
    distributed.init_process_group(NAME, store=Store(groups[0].kv), rank=rank, world_size=size, timeout=patience)

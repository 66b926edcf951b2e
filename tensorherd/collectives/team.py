"""The collectives of a training group. Every member makes the same calls in the same order, one at a time."""

import functools
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

import torch

from tensorherd.collectives import routes
from tensorherd.collectives.agreement import Agreement, check_dense, form_of
from tensorherd.collectives.feedback import Residuals
from tensorherd.collectives.flow import Combine, Flow, Piece, cut
from tensorherd.collectives.post import Post
from tensorherd.collectives.views import flat_view, put_back
from tensorherd.errors import InvalidRequest, suggest
from tensorherd.sizes import DIRECT_BYTES
from tensorherd.v1.group_pb2 import GroupRecord
from tensorherd.wire.compression import Compression
from tensorherd.wire.tensors import SLOW_LINK, dtype_name, from_bytes, to_bytes

OPERATIONS: dict[str, Combine] = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}
COMPRESSIONS = {"none": "exact", "lossless": "exact", "bf16": "bf16", "int8": "int8"}
TIMED_BYTES = 2**22
_LETTERS = -1
"""What is sent with a tag goes to the boxes from this one down."""


def _idle_clock() -> float:
    """It stops while this thread works, or the time spent compressing would pass for a slow link and justify itself."""
    return time.perf_counter() - time.thread_time()


class Team:
    def __init__(self, post: Post, record: GroupRecord, timeout: float) -> None:
        self._post, self._record, self.timeout = post, record, timeout
        self.rank, self.size = post.rank, post.size
        self._agreement, self._residuals = Agreement(post), Residuals()
        self._codecs = {"none": Compression("none"), "lossless": Compression(min_size=4096)}
        self._rate = record.bandwidth if record.bandwidth > 5 * SLOW_LINK else SLOW_LINK
        """A short probe passes in a shaper's burst, so until a collective is timed only a very fast one counts."""

    def barrier(self) -> None:
        self._agree({"call": "barrier"})

    def all_reduce(
        self,
        tensor: torch.Tensor,
        op: str = "sum",
        algorithm: str = "auto",
        compress: str = "lossless",
        *,
        order: Sequence[int] | None = None,
        branching: int = 2,
    ) -> torch.Tensor:
        """In place. `order` is the ranks round the ring, and `branching` is the tree's."""
        call = {"call": "all_reduce", "tensor": form_of(tensor), "op": op, "algorithm": algorithm, "compress": compress}
        small = (
            algorithm == "auto"
            and isinstance(call["tensor"], list)
            and tensor.nbytes * max(self.size - 1, 1) <= 4 * DIRECT_BYTES
        )
        own = flat_view(tensor) if isinstance(call["tensor"], list) else torch.empty(0)
        number, told = self._agree(
            call | {"order": order, "branching": branching}, bytes(to_bytes(own)) if small else b""
        )
        combine, divisor = self._check_sum(own, op, compress)
        shape = self._shape(order, branching)
        if small:
            parts = (from_bytes(told[rank], dtype_name(own.dtype), own.shape) for rank in range(self.size))
            total = functools.reduce(combine, parts)
            put_back(tensor, total / divisor if divisor > 1 else total)
            return tensor
        if algorithm == "auto":
            links = (self._record.latency, self._record.bandwidth, self._record.best_bandwidth)
            algorithm = "ring" if order else routes.choose(shape, own.nbytes, *links)
        route = routes.ALGORITHMS[one_of("algorithm", algorithm, routes.ALGORITHMS)]
        pieces = [Piece(values, *route(shape, at)) for at, values in enumerate(cut(own, self.size, compress))]
        self._run(number, pieces, tensor, compress, combine, divisor)
        put_back(tensor, own)
        return tensor

    def reduce_scatter(
        self, tensors: torch.Tensor | Sequence[torch.Tensor], op: str = "sum", compress: str = "lossless"
    ) -> torch.Tensor:
        """One tensor for each rank, or one whose rows are dealt out. Each rank gets the result for its own."""
        parts = self._dealt(tensors)
        number, _ = self._agree(
            {"call": "reduce_scatter", "tensors": list(map(form_of, parts)), "op": op, "compress": compress}
        )
        self._check_count(len(parts))
        flats, order = [flat_view(each) for each in parts], list(self._record.order)
        flats[self.rank], (combine, divisor) = flats[self.rank].clone(), self._check_sum(flats[0], op, compress)
        trees = [routes.ring(routes.Shape(tuple(order)), order.index(rank))[0] for rank in range(self.size)]
        rows = itertools.zip_longest(
            *([Piece(each, up) for each in cut(flat)] for flat, up in zip(flats, trees, strict=True))
        )
        pieces = [piece for row in rows for piece in row if piece]
        self._run(
            number, pieces, tensors if isinstance(tensors, torch.Tensor) else parts[0], compress, combine, divisor
        )
        return flats[self.rank].view(parts[self.rank].shape).to(parts[0].device)

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        """In place, along a chain, so that it takes little longer than to one rank."""
        number, _ = self._agree({"call": "broadcast", "tensor": form_of(tensor), "src": src})
        order, own = list(self._record.order), flat_view(tensor)
        down = routes.ring(routes.Shape(tuple(order)), order.index(self._check_rank(src)))[1]
        self._run(number, [Piece(each, None, down) for each in cut(own)], tensor, "lossless")
        put_back(tensor, own)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self._swap({"call": "all_gather", "tensor": form_of(tensor)}, [tensor] * self.size)

    def gather(self, tensor: torch.Tensor, dst: int = 0) -> list[torch.Tensor]:
        """The other ranks get an empty list."""
        sends = [tensor if rank == dst else None for rank in range(self.size)]
        found = self._swap({"call": "gather", "tensor": form_of(tensor), "dst": dst}, sends)
        return found if self._check_rank(dst) == self.rank else []

    def scatter(self, tensors: torch.Tensor | Sequence[torch.Tensor] | None, src: int = 0) -> torch.Tensor:
        """Only `src` gives tensors."""
        sends = self._dealt(tensors) if self.rank == src else [None] * self.size
        found = self._swap({"call": "scatter", "src": src}, sends)
        self._check_rank(src)
        return found[0]

    def all_to_all(self, tensors: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """One for each rank, and one from each. Their shapes may differ."""
        parts = self._dealt(tensors)
        return self._swap(
            {"call": "all_to_all", "dtypes": sorted({str(getattr(each, "dtype", "")) for each in parts})}, parts
        )

    def share(self, data: bytes) -> list[bytes]:
        """Each rank's bytes, of any length."""
        found = self._swap({"call": "share"}, [from_bytes(data, "uint8", (len(data),))] * self.size)
        return [bytes(to_bytes(each)) for each in found]

    def send(self, tensor: torch.Tensor, dst: int, tag: int = 0) -> None:
        """It does not wait for the receiver."""
        own, box = flat_view(tensor), _LETTERS - 2 * abs(tag)
        self._check_peer(dst)
        with self._post.in_step():
            self._post.send([dst], box, 0, json.dumps(form_of(tensor)).encode())
            self._flow(box - 1, "lossless").direct([([dst], own)], {})

    def recv(self, tensor: torch.Tensor, src: int, tag: int = 0, *, beside: bool = False) -> torch.Tensor:
        """In place. `beside` says that collectives may be made meanwhile, on another thread."""

        def stuck() -> str:
            waits = not beside and self._agreement.is_awaited_by(src)
            return f"rank {self.rank} calls recv, where rank {src} has begun a collective" * waits

        own, box = flat_view(tensor), _LETTERS - 2 * abs(tag)
        sent = json.loads(self._post.take(box, [self._check_peer(src)], self.timeout, only=True, stuck=stuck)[2])
        if sent != form_of(tensor):
            self._post.end(reason := f"rank {src} sends {sent}, and rank {self.rank} receives {form_of(tensor)}")
            raise InvalidRequest(reason)
        with self._post.in_step():
            self._flow(box - 1, "lossless").direct([], {src: own})
        put_back(tensor, own)
        return tensor

    def _agree(self, call: dict[str, Any], own: bytes = b"") -> tuple[int, dict[int, bytearray]]:
        return self._agreement.reach(call, own, self.timeout)

    def _swap(self, call: dict[str, Any], sends: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        """`sends` has what goes to each rank. Return what has come, in the order of the ranks."""
        number, told = self._agree(
            call, json.dumps([None if each is None else form_of(each) for each in sends]).encode()
        )
        forms = [json.loads(told[rank]) for rank in range(self.size)]
        for each in forms:
            self._check_count(len(each))
            check_dense(call["call"], each)
        mine = {rank: each[self.rank] for rank, each in enumerate(forms) if each[self.rank]}
        given = {id(each): each for each in sends if each is not None}
        with self._post.in_step():
            found = {rank: torch.empty(shape, dtype=getattr(torch, dtype)) for rank, (dtype, shape) in mine.items()}
            self._flow(number, "lossless").direct(
                [
                    ([rank for rank in self._post.others if sends[rank] is each], flat_view(each))
                    for each in given.values()
                ],
                {rank: found[rank].view(-1) for rank in found.keys() - {self.rank}},
            )
        if (own := sends[self.rank]) is not None:
            found[self.rank].copy_(own.detach())
        return [each.to(next(iter(given.values()), each).device) for each in found.values()]

    def _run(
        self,
        box: int,
        pieces: list[Piece],
        known_as: torch.Tensor,
        compress: str,
        combine: Combine = torch.add,
        divisor: int = 1,
    ) -> None:
        started, sent = _idle_clock(), self._post.sent_bytes
        with self._post.in_step():
            if compress == "int8" and pieces:
                residuals = self._residuals.of(known_as, [piece.values.numel() for piece in pieces])
                for piece, residual in zip(pieces, residuals, strict=True):
                    piece.residual = residual
            self._flow(box, compress).along(pieces, combine, divisor)
        if (sent := self._post.sent_bytes - sent) >= TIMED_BYTES and pieces[0].up is not None:
            self._rate = sent / max(_idle_clock() - started, 1e-6)

    def _flow(self, box: int, compress: str) -> Flow:
        codec = self._codecs["none" if compress == "none" else "lossless"]
        # The choice of a codec adds its time to the wire's. Here they overlap, and a slow link hides most of it.
        rate = self._rate / 4 if self._rate < 2 * SLOW_LINK else self._rate
        return Flow(self._post, box, self.timeout, codec, rate, COMPRESSIONS[compress])

    def _shape(self, order: Sequence[int] | None, branching: int) -> routes.Shape:
        ranks, members = tuple(self._record.order if order is None else order), self._record.members
        if sorted(ranks) != list(range(self.size)) or branching < 1:
            raise InvalidRequest(f"order has each rank from 0 to {self.size - 1} once, and branching is 1 or more")
        zoned = len({each.zone for each in members}) > 1
        places = [members[rank].zone if zoned else members[rank].host for rank in ranks]
        clusters = (
            tuple(rank for rank, own in zip(ranks, places, strict=True) if own == place)
            for place in dict.fromkeys(places)
        )
        return routes.Shape(ranks, tuple(clusters), branching)

    def _check_sum(self, like: torch.Tensor, op: str, compress: str) -> tuple[Combine, int]:
        combine, floating = OPERATIONS[one_of("op", op, OPERATIONS)], like.is_floating_point()
        if COMPRESSIONS[one_of("compress", compress, COMPRESSIONS)] != "exact" and not (
            floating and combine is torch.add
        ):
            raise InvalidRequest(f"compress={compress!r} is only for sums and means of floats")
        try:
            if op == "mean" and not (floating or like.is_complex()):
                raise TypeError
            combine(*[like.new_ones(1)] * 2)
        except (RuntimeError, TypeError):
            raise InvalidRequest(f"there is no {op} of {like.dtype}") from None
        return combine, self.size if op == "mean" else 1

    def _dealt(self, tensors: Any) -> list[Any]:
        if isinstance(tensors, torch.Tensor):
            return list(tensors.tensor_split(self.size)) if tensors.ndim else []
        return list(tensors or ())

    def _check_count(self, count: int) -> None:
        if count != self.size:
            raise InvalidRequest(f"it takes one tensor for each of the {self.size} ranks, not {count}")

    def _check_rank(self, rank: int) -> int:
        if rank not in range(self.size):
            raise InvalidRequest(f"the ranks are 0 to {self.size - 1}, not {rank!r}")
        return rank

    def _check_peer(self, rank: int) -> int:
        if self._check_rank(rank) == self.rank:
            raise InvalidRequest("a rank does not send to itself")
        return rank


def one_of(what: str, given: str, known: Any) -> str:
    if not isinstance(given, str) or given not in known:
        raise InvalidRequest(f"{what} cannot be {given!r}; {suggest(str(given), list(known))}")
    return given

"""Moves the pieces of a tensor along their trees, many at once, so that links and arithmetic overlap."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tensorherd.collectives.feedback import Residual
from tensorherd.collectives.post import Post
from tensorherd.collectives.routes import Tree
from tensorherd.v1.link_pb2 import Tensor
from tensorherd.wire.codecs import decompress
from tensorherd.wire.compression import Compression
from tensorherd.wire.dtypes import DTYPES
from tensorherd.wire.tensors import decode, dtype_name, encode, from_bytes, to_bytes

PIECE_BYTES, LEAST_PIECE_BYTES = 2**19, 2**14
_CODEC_BYTES = 8
Combine = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def cut(flat: torch.Tensor, ranks: int = 1, compress: str = "lossless") -> Sequence[torch.Tensor]:
    """Into as many pieces for each rank, unless they would be tiny."""
    most = PIECE_BYTES * (2 if compress == "int8" else 1)  # It takes many small operations, and shrinks most.
    count = min(ranks * -(-flat.nbytes // (ranks * most)), -(-flat.nbytes // LEAST_PIECE_BYTES))
    return flat.tensor_split(count) if count else ()


@dataclass
class Piece:
    values: torch.Tensor
    """This rank's, and then the result's place."""
    up: Tree | None = None
    down: Tree | None = None
    residual: Residual | None = None
    parts: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Flow:
    """One collective. A sum is made once, at its root, and its bytes are passed on: all get the same bits."""

    post: Post
    box: int
    seconds: float
    compression: Compression
    rate: float
    rounding: str = "exact"

    def along(self, pieces: Sequence[Piece], combine: Combine = torch.add, divisor: int = 1) -> None:
        """Without `up`, a piece starts at the root of `down`. Without `down`, it ends at the root of `up`."""
        rank, window = self.post.rank, 8 * self.post.size
        below = [[child for child, parent in (each.up or {}).items() if parent == rank] for each in pieces]
        after = [[child for child, parent in (each.down or {}).items() if parent == rank] for each in pieces]
        owed = Counter(
            [*(child for each in below for child in each), *(p.down[rank] for p in pieces if p.down and rank in p.down)]
        )
        begun = done = 0

        def pass_on(at: int) -> bool:
            """Say whether that was all that this rank does for it."""
            piece = pieces[at]
            total = functools.reduce(combine, (piece.parts.pop(child) for child in below[at]), piece.values)
            if piece.up and rank in piece.up:
                self._send([piece.up[rank]], at, total, piece.residual)
                return piece.down is None
            total = total / divisor if divisor > 1 else total
            piece.values.copy_(self._send(after[at], ~at, total, piece.residual, kept=True))
            return True

        while done < len(pieces):
            if begun < min(done + window, len(pieces)) and not self.post.has(self.box):
                starts = not below[begun] if pieces[begun].up is not None else rank not in (pieces[begun].down or {})
                done, begun = done + (starts and pass_on(begun)), begun + 1
                continue
            sender, label, body = self.post.take(self.box, +owed, self.seconds)
            owed[sender] -= 1
            if label < 0:
                self.post.send(after[~label], self.box, label, body)
                pieces[~label].values.copy_(self._read(body, pieces[~label].values))
                done += 1
            else:
                pieces[label].parts[sender] = self._read(body, pieces[label].values)
                done += len(pieces[label].parts) == len(below[label]) and pass_on(label)

    def direct(self, sends: Sequence[tuple[Sequence[int], torch.Tensor]], receives: Mapping[int, torch.Tensor]) -> None:
        """Flat tensors, straight to some ranks and from others."""
        places = {sender: cut(flat) for sender, flat in receives.items()}
        owed = Counter({sender: len(each) for sender, each in places.items()})
        for ranks, flat in sends:
            for at, part in enumerate(cut(flat) if ranks else ()):
                self._send(ranks, at, part)
        while owed.total():
            sender, at, body = self.post.take(self.box, +owed, self.seconds, only=True)
            places[sender][at].copy_(self._read(body, places[sender][at]))
            owed[sender] -= 1

    def _send(
        self,
        ranks: Sequence[int],
        label: int,
        values: torch.Tensor,
        residual: Residual | None = None,
        *,
        kept: bool = False,
    ) -> torch.Tensor:
        """With `kept`, return what the ranks will read."""
        if not ranks:
            return values
        if self.rounding == "exact":  # The ranks have agreed on its form, and a message would copy it four times more.
            codec, payload = self.compression.apply(to_bytes(values), dtype_name(values.dtype), self.rate)
            self.post.send(ranks, self.box, label, payload, codec.encode().ljust(_CODEC_BYTES))
            return values
        wanted = residual.added_to(values) if residual else values
        made = encode(wanted, self.compression, self.rate, self.rounding)
        self.post.send(ranks, self.box, label, made.SerializeToString())
        read = decode(made) if kept or residual else values
        if residual:
            residual.keep(wanted, made, read)
        return read

    def _read(self, body: bytearray, like: torch.Tensor) -> torch.Tensor:
        if self.rounding != "exact":
            return decode(Tensor.FromString(bytes(body)))
        codec, dtype = body[-_CODEC_BYTES:].decode().rstrip(), dtype_name(like.dtype)
        data = decompress(codec, memoryview(body)[:-_CODEC_BYTES], DTYPES[dtype].width, like.nbytes)
        return from_bytes(data, dtype, like.shape)

"""How a parameter server cuts its tensors up, and which shard holds each piece."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorherd.errors import BadData
from tensorherd.weights.source import Source

FORMAT, LAYOUT, PIECE_VALUES = 1, "layout.json", 2**18
"""All three are a part of the stored format."""
Shapes = Mapping[str, tuple[str, Sequence[int]]]
"""The dtype and the shape of each tensor."""


@dataclass(frozen=True)
class Piece:
    """In a snapshot, its optimizer's states follow its key after a colon."""

    tensor: str
    key: str
    span: slice
    shard: int


def pieces(shapes: Shapes, shards: int) -> Iterator[Piece]:
    for name, (_, shape) in shapes.items():
        for number, start in enumerate(range(0, math.prod(shape), PIECE_VALUES)):
            shard = (zlib.crc32(name.encode()) + number) % shards
            yield Piece(name, f"{name}#{number}", slice(start, start + PIECE_VALUES), shard)


def describe(shapes: Shapes) -> bytes:
    return json.dumps({"format": FORMAT, "tensors": shapes}).encode()


def read_shapes(snapshot: Source) -> Shapes:
    layout = json.loads(bytes(snapshot.read(LAYOUT, 0, snapshot.tensors[LAYOUT].size)))
    if layout["format"] != FORMAT:
        raise BadData(f"the snapshot has format {layout['format']}; upgrade tensorherd to read it")
    return {name: (dtype, tuple(shape)) for name, (dtype, shape) in layout["tensors"].items()}

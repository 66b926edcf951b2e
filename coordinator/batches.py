"""Splits a large batch for `forward` or `embed`, so that every replica works on it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

from tensorherd.coordinator.state import Deployment
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece
from tensorherd.v1.link_pb2 import Tensor

MOST_ROWS = 256
PARTS_A_REPLICA = 4
UNDER_WAY = 2
"""For each replica."""


def _rows(request: GenerateRequest, deployment: Deployment) -> list[int]:
    """In the order in which they are dealt out. Texts of like length go together, so that they pad little."""
    if request.task == GenerateRequest.EMBED:
        return sorted(range(len(request.texts)), key=lambda row: -request.texts[row].ByteSize())
    counts = {each.shape[0] if each.shape[1:] and each.codec == "none" else 0 for each in request.inputs.values()}
    sound = len(counts) == 1 and all(0 < min(counts) <= len(each.data) for each in request.inputs.values())
    rowwise = deployment.record.wanted.profile.method.rowwise and "audio" not in request.inputs
    return list(range(min(counts))) if sound and rowwise else []


def _parts(request: GenerateRequest, runs: Sequence[Sequence[int]]) -> Iterator[tuple[Sequence[int], GenerateRequest]]:
    data = {name: tensor.data for name, tensor in request.inputs.items()}
    for rows in runs:
        part = GenerateRequest(deployment=request.deployment, task=request.task, session=request.session, id=request.id)
        part.texts.extend(request.texts[row] for row in rows if request.texts)
        for name, tensor in request.inputs.items():
            line = len(data[name]) // tensor.shape[0]
            own = data[name][rows[0] * line : (rows[-1] + 1) * line]
            part.inputs[name].CopyFrom(
                Tensor(dtype=tensor.dtype, shape=[len(rows), *tensor.shape[1:]], codec="none", data=own)
            )
        yield rows, part


async def spread(
    request: GenerateRequest, deployment: Deployment, run: Callable[[GenerateRequest], AsyncGenerator[Piece, None]]
) -> AsyncGenerator[Piece, None]:
    rows, spec = _rows(request, deployment), deployment.spec
    size = MOST_ROWS if spec.replicas == 1 else min(-(-len(rows) // (spec.replicas * PARTS_A_REPLICA)), MOST_ROWS)
    runs = [rows[at : at + size] for at in range(0, len(rows), size or 1)]
    parts = _parts(request, runs) if len(runs) > 1 else iter([((), request)])
    pieces = asyncio.Queue[Piece | Exception](1)

    async def work() -> None:
        for own, part in parts:
            async with contextlib.aclosing(run(part)) as answers:
                async for piece in answers:
                    numbers = [own[row] for row in piece.rows] if own else piece.rows
                    await pieces.put(
                        Piece(outputs=piece.outputs, rows=numbers, version=piece.version, opening=piece.opening)
                    )

    async def report_end() -> None:
        try:
            await asyncio.gather(*workers)
        except Exception as error:
            for worker in workers:
                worker.cancel()
            await pieces.put(error)
        else:
            await pieces.put(Piece(finish_reason="stop"))

    count = spec.replicas * min(UNDER_WAY, spec.max_batch + spec.max_queue)
    workers = [asyncio.create_task(work()) for _ in range(count)]
    reporter, finished = asyncio.create_task(report_end()), False
    try:
        while not finished:
            if isinstance(piece := await pieces.get(), Exception):
                raise piece
            finished = bool(piece.finish_reason)
            yield piece
    finally:
        for task in (reporter, *workers):
            task.cancel()

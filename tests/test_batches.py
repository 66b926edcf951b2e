import asyncio

import pytest

from tensorherd.coordinator.batches import spread
from tensorherd.coordinator.state import Deployment
from tensorherd.errors import Overloaded
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece, Text
from tensorherd.v1.state_pb2 import DeploymentRecord

DEPLOYMENT = Deployment(DeploymentRecord(), DeploymentSpec.parse({"model": "org/m", "replicas": 3}))
REQUEST = GenerateRequest(task=GenerateRequest.EMBED, texts=[Text(text="a" * (1 + at * 7 % 50)) for at in range(50)])


async def collected(replica):
    return [piece async for piece in spread(REQUEST, DEPLOYMENT, replica)]


async def other_tasks():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    return (await asyncio.wait(others, timeout=1))[1] if others else set()


def test_each_row_of_a_batch_that_is_split_comes_back_once_under_its_own_number():
    async def replica(part):
        for row, text in enumerate(part.texts):
            yield Piece(rows=[row], version=text.text)

    *pieces, last = asyncio.run(collected(replica))
    assert sorted((piece.rows[0], piece.version) for piece in pieces) == [*enumerate(t.text for t in REQUEST.texts)]
    assert last.finish_reason == "stop"


def test_a_part_that_fails_ends_the_others():
    async def replica(part):
        if all(len(text.text) < 50 for text in part.texts):
            await asyncio.Event().wait()
        yield Piece(rows=[0])
        raise Overloaded("the queue is full")

    async def call():
        with pytest.raises(Overloaded):
            await collected(replica)
        assert not await other_tasks()

    asyncio.run(call())


def test_a_caller_that_leaves_while_its_batch_runs_leaves_no_task_behind():
    async def call():
        begun = asyncio.Event()

        async def replica(_):
            begun.set()
            await asyncio.Event().wait()
            yield Piece()

        caller = asyncio.create_task(collected(replica))
        await begun.wait()
        caller.cancel()
        assert not await other_tasks()

    asyncio.run(call())

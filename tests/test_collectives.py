import functools
import json
import os
import random
import subprocess
import sys
import time

import pytest
import torch

from tensorherd import Client, InvalidRequest, LocalCluster, Unavailable
from tests.support.cases import mostly_long
from tests.support.ranks import assert_learns_as_under_gloo, members, on_each, run_ranks, start_ranks

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8]
REFERENCES = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum, "product": torch.mul}
SIZES = mostly_long([(size,) for size in range(1, 8)], (1,), (3,), (4,), (7,))


def tensors(chance, count):
    """Small whole numbers, whose sums and products are exact in any order."""
    rows, dtype = chance.choice([0, 1, 5, 333, 40_001]), chance.choice(DTYPES)
    generator = torch.Generator().manual_seed(chance.randrange(2**30))
    made = [torch.randint(-2, 3, (3, rows), generator=generator).to(dtype) for _ in range(count)]
    return [each.T for each in made] if chance.random() < 0.4 else made


def same(found, expected):
    return len(found) == len(expected) and all(map(torch.equal, found, expected))


def errors_of(groups, kind, call):
    def failing(group):
        with pytest.raises(kind) as caught:
            call(group)
        return str(caught.value)

    return on_each(groups, failing)


def reduced(groups, given, *arguments, **options):
    return on_each(groups, lambda group: group.all_reduce(given[group.rank].clone(), *arguments, **options))


@pytest.mark.parametrize("size", SIZES)
def test_every_all_reduce_equals_a_local_one(client, size):
    chance = random.Random(size)
    with members(client, size) as groups:
        for algorithm in ("auto", "ring", "tree", "butterfly", "hierarchy"):
            for op, combine in REFERENCES.items():
                given = tensors(chance, size)
                given = [each.double() for each in given] if op == "mean" else given
                options = {"order": chance.sample(range(size), size), "branching": chance.randint(1, 4)}
                found = reduced(groups, given, op, algorithm, **options if algorithm != "auto" else {})
                expected = functools.reduce(combine, given)
                assert same(found, [expected / size if op == "mean" else expected] * size), (algorithm, op)


def exchange(group, given, root):
    rank, size, own = group.rank, group.size, given[group.rank]
    assert torch.equal(group.broadcast(own[0].clone(), root), given[root][0])
    assert same(group.all_gather(own[0]), [each[0] for each in given])
    assert same(group.gather(own[0], root), [each[0] for each in given] if rank == root else [])
    assert torch.equal(group.scatter(own if rank == root else None, root), given[root][rank])
    assert same(group.all_to_all(own), [each[rank] for each in given])
    assert torch.equal(group.reduce_scatter(own), functools.reduce(torch.add, [each[rank] for each in given]))
    if size > 1:
        group.send(own[0], (rank + 1) % size)
        assert torch.equal(group.recv(torch.empty_like(own[0]), (rank - 1) % size), given[rank - 1][0])
    group.barrier()


@pytest.mark.parametrize("size", SIZES)
def test_the_other_collectives_equal_local_ones(client, size):
    chance = random.Random(size)
    with members(client, size) as groups:
        for _ in range(5):
            flat = tensors(chance, size * size)
            given = [flat[at * size : (at + 1) * size] for at in range(size)]
            on_each(groups, functools.partial(exchange, given=given, root=chance.randrange(size)))


@pytest.mark.parametrize(("compress", "error"), [("lossless", 1e-6), ("bf16", 0.01), ("int8", 0.03)])
def test_every_rank_gets_the_same_bits(client, compress, error):
    given = list(torch.randn(3, 300_001, generator=torch.Generator().manual_seed(0)))
    with members(client, 3) as groups:
        for algorithm in ("ring", "tree", "butterfly", "hierarchy"):
            found = reduced(groups, given, "sum", algorithm, compress)
            assert same(found, found[:1] * 3)
            assert (found[0] - sum(given)).norm() < error * sum(given).norm()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda group: group.all_reduce(torch.ones(2 + (group.rank == 2))), "differ in their tensor"),
        (lambda group: group.all_reduce(torch.ones(2).to(DTYPES[group.rank])), "float64"),
        (lambda group: group.broadcast(torch.ones(1)) if group.rank else group.barrier(), "differ in their call"),
        (lambda group: group.all_reduce(torch.ones(2), "max", compress="int8"), "only for sums"),
        (lambda group: group.all_reduce(torch.ones(2), algorithm="rnig"), "ring"),
    ],
)
def test_a_mistake_raises_on_every_rank_and_the_group_goes_on(client, call, cause):
    with members(client, 3) as groups:
        assert all(cause in each for each in errors_of(groups, InvalidRequest, call))
        assert same(reduced(groups, [torch.ones(1)] * 3), [torch.tensor([3.0])] * 3)


def test_a_timeout_names_the_missing_ranks(client):
    with pytest.raises(Unavailable, match=r"lacks the ranks \[0, 2\]"):
        client.group("incomplete", 3, 1, timeout=0.5)
    with members(client, 3) as groups:
        groups[0].timeout = 0.2
        with pytest.raises(Unavailable, match=r"1, 2"):
            groups[0].barrier()


def test_the_others_raise_when_a_member_dies(cluster, client):
    [victim] = start_ranks(cluster.token, 1, "waiting", "mortal")
    groups = on_each(range(2), lambda rank: client.group("mortal", 3, rank, timeout=60))
    victim.kill()
    victim.communicate()
    killed = time.monotonic()
    errors = errors_of(groups, Unavailable, lambda group: group.all_reduce(torch.ones(10**5)))
    assert time.monotonic() - killed < 2
    assert all("rank 2" in each for each in errors)
    on_each(groups, lambda group: group.close())
    again = on_each(range(2), lambda _: client.group("mortal", 2, timeout=30))
    assert {each.rank for each in again} == {0, 1} and again[0].generation > groups[0].generation
    on_each(again, lambda group: group.close())


def test_a_group_and_its_keys_outlive_the_coordinator():
    with LocalCluster(workers=0) as cluster, Client(cluster.token) as client, members(client, 2) as groups:
        first, second = (each.kv for each in groups)
        first.set("a", "1")
        assert on_each([first, second] * 3, lambda kv: kv.add("count", 2)) and first.get("count") == b"12"
        cluster.coordinator.process.kill()
        cluster.coordinator.process.wait()
        on_each(groups, lambda group: group.barrier())
        cluster.coordinator.start()
        assert second.get("a") == b"1" and second.add("count") == 13
        assert (second.compare_and_set("a", "2", "3"), second.compare_and_set("a", "1", "4")) == (False, True)
        with pytest.raises(Unavailable, match="'b' was not set"):
            first.wait(["a", "b"], timeout=0.1)
        assert same(reduced(groups, [torch.ones(1)] * 2), [torch.tensor([2.0])] * 2)


def test_ddp_and_fsdp_learn_what_they_learn_under_gloo(cluster):
    assert_learns_as_under_gloo(cluster.token)


@pytest.mark.long
def test_torchrun_meets_at_the_coordinator(cluster):
    flags = ["--nnodes=2", "--rdzv-backend=tensorherd", "--rdzv-id=test", "-m", "tests.support.trainers"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "under_torchrun"]
    variables = os.environ | {"TENSORHERD_TOKEN": cluster.token}
    printed = on_each(range(2), lambda _: subprocess.check_output(command, env=variables, text=True, timeout=100))
    assert printed == ["[3, 2]\n"] * 2


@pytest.mark.long
def test_receives_keep_their_order_and_one_that_is_pending_holds_up_no_exit(cluster):
    assert run_ranks(cluster.token, 2, "letters") == [[0, 1, 2], [10, 11, 12]]


@pytest.mark.parametrize("size", [3, 300_000])
def test_tensors_made_in_inference_mode_are_reduced_in_place(client, size):
    with members(client, 2) as groups:
        with torch.inference_mode():
            given = [torch.ones(2, size).T for _ in groups]
        on_each(groups, lambda group: group.all_reduce(given[group.rank]))
        assert all((each == 2).all() for each in given)


@pytest.mark.parametrize("call", ["all_reduce", "reduce_scatter"])
def test_layers_that_pass_through_new_buffers_get_none_of_each_others_rounding_and_lose_nothing(client, call):
    """As under FSDP2. They have one size and one norm, and each is large where the other is small."""
    layers = torch.randn(2, 2, 4, 2**14, generator=torch.Generator().manual_seed(0))
    layers[0, :, ::2] *= 1e-4
    layers[1, :, 1::2] *= 1e-4

    def steps(group):
        reduce = functools.partial(getattr(group, call), compress="int8")
        made = [[reduce(each[group.rank].clone()).clone() for each in layers] for _ in range(32)]
        return torch.stack([torch.stack(each) for each in made])

    with members(client, 2) as groups:
        found = on_each(groups, steps)[0]
    exact = layers.sum(1)[:, : found.shape[2]]
    each_step, overall = ((each - exact).norm(dim=-1) / exact.norm(dim=-1) for each in (found, found.mean(0)))
    assert each_step.max() < 0.02
    assert (overall < each_step[0] / 2).all()


@pytest.mark.parametrize("memory", ["kept", "new"])
def test_what_rounding_takes_from_a_gradient_is_added_to_its_next_sum(client, memory):
    given = torch.randn(2, 2**16, generator=torch.Generator().manual_seed(0))

    def steps(group):
        kept = torch.empty(2**16)

        def step():
            buffer = kept if memory == "kept" else torch.empty(2**16)
            return group.all_reduce(buffer.copy_(given[group.rank]), compress="int8").clone()

        return torch.stack([step() for _ in range(32)])

    with members(client, 2) as groups:
        errors = on_each(groups, steps)[0] - given.sum(0)
    assert errors.sum(0).norm() < 1.2 * errors[0].norm()


@pytest.mark.long
def test_a_receive_from_a_rank_that_has_died_raises_at_once(cluster):
    survivor, victim = start_ranks(cluster.token, 2, "bereaved")
    assert json.loads(survivor.communicate(timeout=60)[0]) == "rank 1 left the group, or died"
    victim.communicate()

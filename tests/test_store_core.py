"""Chunks, manifests, homes and the disk, without daemons."""

import contextlib
import itertools
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tensorherd import BadData, DoesNotFit
from tensorherd.client import tensors as client_tensors
from tensorherd.client.tensors import StateDict, load_slice
from tensorherd.coordinator.catalog import copies_held
from tensorherd.store.chunks import CHUNK_BYTES, Chunk
from tensorherd.store.disk import Disk
from tensorherd.store.homes import PARTITIONS, Homes
from tensorherd.store.keys import Prefixes
from tensorherd.store.manifest import Manifest, to_chunks
from tensorherd.store.peers import Dialling, Peers
from tensorherd.store.tally import Tally
from tensorherd.v1 import store_pb2
from tensorherd.v1.store_pb2 import Entry, Member
from tensorherd.wire.tensors import to_bytes
from tensorherd.worker.store.relays import Relays
from tests.support.models import SMOL, hub_folder
from tests.support.weights import random_weights, stepped

DTYPES = st.sampled_from(["uint8", "float8_e4m3fn", "bfloat16", "float32", "int64", "complex128"])


@given(DTYPES, st.integers(1, 3000), st.floats(0, 1), st.integers(0, 99))
def test_a_chunk_and_its_difference_from_any_other_come_back_bit_for_bit(dtype, count, share, seed):
    chance = np.random.default_rng(seed)
    old = chance.integers(0, 256, 16 * count, np.uint8)
    new = np.where(chance.random(len(old)) < share, chance.integers(0, 256, len(old), np.uint8), old).tobytes()
    base, chunk = Chunk.of(old.tobytes(), dtype), Chunk.of(new, dtype)
    sent = Chunk(chunk.against(base).packed)
    assert chunk.raw() == sent.raw(base) == sent.whole(new).raw() == new


@given(st.data(), st.booleans())
def test_a_damaged_chunk_is_never_read_as_other_bytes(data, as_difference):
    old = random_weights(1, tensors=64)
    base, chunk = (Chunk.of(to_bytes(each["w0"]), "bfloat16") for each in (old, stepped(old)))
    packed = bytearray((chunk.against(base) if as_difference else chunk).packed)
    packed[data.draw(st.integers(0, 80) | st.integers(0, len(packed) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with contextlib.suppress(BadData):
        damaged = Chunk(bytes(packed[: data.draw(st.none() | st.integers(0, len(packed)))]))
        assert not damaged.is_intact
        assert damaged.raw(base) == chunk.raw()


def test_real_weights_take_two_thirds_of_their_size_and_so_do_those_widened_to_float32():
    raw = to_bytes(weights := load_file(f"{hub_folder(SMOL)}/model.safetensors")["model.layers.9.mlp.up_proj.weight"])
    assert len(Chunk.of(raw, "bfloat16").packed) <= 0.67 * len(raw)
    assert len(Chunk.of(to_bytes(weights.float())[:CHUNK_BYTES], "float32").packed) <= 0.35 * CHUNK_BYTES


names = st.sampled_from(["a", "b", "config.json", "../x", ""])
entries = st.builds(
    Entry,
    name=names,
    alias=names | st.just(""),
    dtype=st.sampled_from(["uint8", "float32", "?"]),
    shape=st.lists(st.sampled_from([-1, 0, 3, 2**20, 2**50]), max_size=2),
)


@given(st.lists(entries, max_size=3), st.lists(entries, max_size=1), st.integers(0, 4), st.booleans())
def test_any_manifest_is_refused_or_names_a_chunk_for_every_byte(tensors, files, keys, is_origin):
    message = store_pb2.Manifest(tensors=tensors, files=files, keys=os.urandom(32 * keys), origin="o" * is_origin)
    with contextlib.suppress(BadData):
        manifest = Manifest([chunk.raw() for chunk in to_chunks(message)])
        assert set(manifest.files) <= {"config.json"}
        for name, info in manifest.tensors.items():
            numbers = manifest.numbers(manifest.place(name))
            assert sum(len(manifest.locate(number)[1]) for number in numbers) == info.size
            assert all(manifest.key(number) in manifest.prefixes() for number in numbers[:9])


def member(name, zone="", weight=1, host=None):
    return Member(id=name, name=name, address=f"{host or name}:1", zone=zone, weight=weight)


def placed(members, copies):
    homes = Homes(members)
    return [[each.id for each in homes.order(partition, copies)] for partition in range(PARTITIONS)]


def test_a_member_that_joins_takes_its_share_and_nothing_else_moves():
    four = [member(name) for name in "abcd"]
    before, after = placed(four, 2), placed([*four, member("e"), member("serves-only", weight=0)], 2)
    assert all({*new} - {*old} <= {"e"} for old, new in zip(before, after, strict=True))
    assert Counter(itertools.chain(*after)) == pytest.approx(dict.fromkeys("abcde", 2 * PARTITIONS / 5), rel=0.1)


def test_copies_spread_over_zones_then_hosts_and_follow_the_size_of_disks():
    members = [member("a", "x", host="one"), member("b", "x", host="one"), member("c", "x"), member("d", "y")]
    assert all("d" in homes[:2] and "c" in homes for homes in placed(members, 3))
    firsts = Counter(homes[0] for homes in placed([member("small"), member("large", weight=4)], 1))
    assert firsts["large"] / firsts["small"] == pytest.approx(4, rel=0.2)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(1, 3))
def test_the_copies_counted_exist_however_the_homes_fall(ranks, copies):
    wanted = min(copies, len(ranks))
    orders = itertools.permutations(ranks, wanted)
    fewest = min(sum(rank > place for place, rank in enumerate(order)) for order in orders)
    assert copies_held(ranks, copies) <= fewest
    assert copies_held([copies] * len(ranks), copies) == wanted


def test_callers_form_a_chain_only_while_the_holder_is_crowded():
    relays = Relays()
    assert [relays.pass_on(b"k", caller, [], False, 0) for caller in "abc"] == ["", "a", "b"]
    assert relays.pass_on(b"k", "d", ["c"], False, 0) == "b"
    assert relays.pass_on(b"k", "e", [], False, 9) == ""
    assert relays.pass_on(b"k", "f", [], True, 99) == "e"
    assert relays.pass_on(b"k", "f", [], True, 99) == ""


@pytest.mark.parametrize(("selection", "expected"), [("nearest", "bbb"), ("round-robin", "abc")])
def test_the_peer_that_is_near_and_idle_is_asked_first_or_each_in_turn(selection, expected):
    peers = Peers(Dialling(None, 1, 1, 1), selection, zone="here")
    peers.update([member("a", "here"), member("b", "here"), member("c", "far")])
    peers.by_id["a"].calls = 2
    assert "".join(peers.ranked(list(peers.by_id.values()))[0].member.id for _ in range(3)) == expected


def filled(folder, eviction="lru", count=3):
    chunks = [Chunk.of(os.urandom(1000), "uint8") for _ in range(count + 2)]
    disk = Disk(folder, count * len(chunks[0].packed), Tally(), eviction)
    for chunk in chunks[:count]:
        disk.write(chunk.digest, chunk)
    return disk, chunks


@pytest.mark.parametrize(("eviction", "victim"), [("lru", 1), ("age", 1), ("lfu", 2), ("fifo", 0)])
def test_each_policy_evicts_its_own_victim(tmp_path, eviction, victim):
    disk, chunks = filled(tmp_path, eviction)
    for at in (1, 1, 1, 0, 2, 0):
        disk.read(chunks[at].digest)
    disk.write(chunks[3].digest, chunks[3])
    assert [at for at in range(4) if chunks[at].digest not in disk] == [victim]
    assert disk.used == sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= disk.budget


def test_a_copy_and_a_chunk_in_use_are_never_evicted_even_after_a_restart(tmp_path):
    disk, chunks = filled(tmp_path, count=2)
    assert disk.promise(chunks[0].digest)
    disk = Disk(tmp_path, disk.budget, Tally())
    with disk.pinned(Prefixes.of([chunks[1].digest])):
        disk.collect(lambda *_: True)
        with pytest.raises(DoesNotFit, match="--disk"):
            disk.write(chunks[2].digest, chunks[2])
    disk.write(chunks[2].digest, chunks[2])
    assert [chunk.digest in disk for chunk in chunks[:3]] == [True, False, True]


def test_writers_that_race_for_the_last_room_all_get_that_of_surplus_copies(tmp_path):
    disk, chunks = filled(tmp_path)
    assert disk.promise(chunks[0].digest) and disk.promise(chunks[1].digest)
    disk.on_full, lock = lambda: disk.release(lambda _: True), disk._lock

    class Yielding:
        """Lets the other writer in whenever it can be."""

        def __enter__(self):
            time.sleep(0.01)
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    disk._lock, new = Yielding(), chunks[3:]
    disk.discard(chunks[2].digest)
    with disk.pinned({each.digest for each in new}), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: disk.write(each.digest, each, promising=True), new))
    assert all(each.digest in disk for each in new)


def test_a_recount_does_not_forget_a_chunk_that_is_being_written(tmp_path):
    disk, chunks = filled(tmp_path)
    write = disk._write_file
    disk._write_file = lambda *given: (write(*given), disk.recount())
    disk.write(chunks[3].digest, chunks[3])
    assert disk.used == sum(path.stat().st_size for path in tmp_path.glob("*/*")) == disk.budget


indices = st.integers(-3, 2) | st.builds(slice, *[st.none() | st.integers(-9, 9)] * 2, st.none() | st.integers(1, 4))


@given(st.lists(indices, max_size=3), st.booleans(), st.permutations(range(3)), st.sampled_from([8, 64, 4096]))
def test_any_slice_of_any_layout_is_what_torch_gives(index, from_the_end, order, block):
    tensor = torch.randn(5, 6, 14)[:, :, ::2].permute(order)
    index = (..., *index) if from_the_end else tuple(index)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client_tensors, "BLOCK_BYTES", block)
        assert torch.equal(load_slice(StateDict({"t": tensor}, {}), "t", index), tensor[index])

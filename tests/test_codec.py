import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorherd import BadData, InvalidRequest
from tensorherd.v1.link_pb2 import Tensor
from tensorherd.wire.codecs import compress, find_codec
from tensorherd.wire.compression import Compression
from tensorherd.wire.dtypes import DTYPES
from tensorherd.wire.tensors import decode, encode, to_bytes

CODECS = ["none", "lz4", "zstd", "gzip", "planes"]
SLOW, FAST = 1e6, 1e11


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    codec=st.sampled_from([*CODECS, "auto"]),
    shape=st.lists(st.sampled_from([0, 1, 2, 3, 17]), max_size=3),
    values=st.sampled_from([2, 256]),
    seed=st.integers(0, 99),
)
def test_every_dtype_and_shape_round_trips_bit_for_bit(dtype, codec, shape, values, seed):
    size = int(np.prod(shape)) * DTYPES[dtype].size
    raw = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else values, size + 16, np.uint8)
    tensor = torch.from_numpy(raw)[:size].view(getattr(torch, dtype)).reshape(shape)
    back = decode(Tensor.FromString(encode(tensor, Compression(codec), SLOW).SerializeToString()))
    assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
    assert bytes(to_bytes(back)) == raw[:size].tobytes()


@given(st.sampled_from([1, 2, 4, 8]), st.binary(min_size=8, max_size=400))
def test_planes_keep_every_bit_pattern(width, data):
    data, planes = data[: len(data) // width * width], find_codec("planes")
    assert bytes(planes.decompress(planes.compress(data, width, 1), width, len(data))) == data


def test_views_travel_by_value():
    base = torch.randn(6, 8, dtype=torch.complex64)
    for view in (base.T, base[::2, 1::3], base[0, 0], base[:1, 3], base[0].expand(3, 8), base.conj(), base.imag):
        assert torch.equal(decode(encode(view, Compression("planes"), SLOW)), view)


def test_planes_beat_plain_zstd_on_weights():
    data = to_bytes((torch.randn(2**18) * 0.02).to(torch.bfloat16))
    sizes = {codec: len(compress(codec, data, 2)[1]) / len(data) for codec in CODECS}
    assert sizes["planes"] < 0.68 < sizes["zstd"] < sizes["lz4"] == 1


def test_auto_compresses_only_when_that_is_faster():
    def chosen(tensor, rate):
        return encode(tensor, Compression("auto", clock=itertools.count(step=1e-4).__next__), rate).codec

    assert [chosen(torch.randn(2**15), rate) for rate in (SLOW, FAST)] == ["planes", "none"]
    torch.manual_seed(0)  # For some values, planes finds the repeats too, and wins.
    assert chosen(torch.randn(1021).repeat(32), SLOW) == "lz4"
    assert chosen(torch.randint(256, (2**17,), dtype=torch.uint8), SLOW) == "none"


def test_the_level_and_the_minimum_size_are_honoured():
    ids = torch.arange(20_000) % 777 * (torch.arange(20_000) % 13)
    for codec in ("lz4", "zstd", "gzip"):
        assert len(encode(ids, Compression(codec, 9), SLOW).data) < len(encode(ids, Compression(codec, 1), SLOW).data)
    assert encode(ids, Compression("zstd", min_size=ids.nbytes + 1), SLOW).codec == "none"
    with pytest.raises(InvalidRequest, match="from 1 to 9"):
        Compression("gzip", 12)
    with pytest.raises(InvalidRequest, match="did you mean 'zstd'"):
        Compression("zsdt")


def test_a_codec_plugs_in_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text(
        "import bz2\nfrom tensorherd.wire.codecs import Codec\n"
        "codec = Codec(lambda data, *_: bz2.compress(data),"
        " lambda data, _, size: bz2.BZ2Decompressor().decompress(data, size))"
    )
    (info := tmp_path / "plugged-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tensorherd.codecs]\nbz2 = plugged:codec\n")
    monkeypatch.syspath_prepend(tmp_path)
    message = encode(torch.arange(1000), Compression("bz2"), SLOW)
    assert message.codec == "bz2"
    assert torch.equal(decode(message), torch.arange(1000))


@pytest.mark.parametrize("codec", CODECS[1:])
def test_a_frame_that_lies_about_its_size_is_refused_without_inflating(codec):
    _, bomb = compress(codec, bytes(2**26), 1)
    tracemalloc.start()
    with pytest.raises(BadData):
        decode(Tensor(dtype="uint8", shape=[100], codec=codec, data=bomb))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


@given(
    st.sampled_from([*DTYPES, "object"]),
    st.lists(st.integers(-2, 9) | st.integers(0, 2**62), max_size=3),
    st.sampled_from([*CODECS, "other"]),
    st.binary(max_size=40),
)
def test_any_frame_decodes_to_what_it_declares_or_is_refused(dtype, shape, codec, data):
    try:
        tensor = decode(Tensor(dtype=dtype, shape=shape, codec=codec, data=data))
    except BadData:
        return
    assert list(tensor.shape) == shape


@given(
    st.lists(st.integers(0, 40), max_size=3), st.floats(-30, 30), st.sampled_from([("bf16", 2**-8), ("int8", 1 / 250)])
)
def test_rounding_is_within_half_a_step_and_spares_what_is_no_float(shape, power, rounding):
    tensor = torch.randn(shape) * 2**power
    found = decode(message := encode(tensor, Compression("zstd"), 1, rounding[0]))
    assert (found.shape, found.dtype) == (tensor.shape, tensor.dtype)
    rows = zip(*(each.reshape(math.prod(shape[:-1]), *shape[-1:]) for each in (found, tensor)), strict=True)
    assert all((a - b).abs().max() <= rounding[1] * b.abs().max() for a, b in rows if b.numel())
    assert torch.equal(decode(encode(tensor.long(), Compression("none"), 1, rounding[0])), tensor.long())
    message.scales += b"12"
    with pytest.raises(BadData, match="scales"):
        decode(message)

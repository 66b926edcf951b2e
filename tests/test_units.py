import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorherd.units import Address, format_size, parse_duration, parse_flops, parse_rate, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2**31),
        ("2 GB", 2 * 10**9),
        ("512m", 2**29),
        (" 1.5 kib ", 1536),
        ("100", 100),
        ("7B", 7),
        ("1T", 2**40),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"), [("30s", 30), ("500ms", 0.5), ("1h30m", 5400), ("24 H", 86400), ("2", 2), ("7 days", 604800)]
)
def test_durations_are_read_as_people_type_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "1,5G", "lots", "1e9", "nan", "5 parsecs", "1.2.3"])
def test_anything_else_is_refused(parse, text):
    with pytest.raises(ValueError, match="is not a"):
        parse(text)


@given(st.integers(0, 2**50))
def test_a_printed_size_reads_back_within_a_percent(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.01)


@given(st.ip_addresses() | st.from_regex(r"[a-z][a-z0-9.-]{0,30}", fullmatch=True), st.none() | st.integers(0, 65535))
def test_a_printed_address_reads_back(host, port):
    assert Address.parse(str(Address(str(host), port))) == (str(host), port)


@pytest.mark.parametrize("text", ["", "7450", "host:70000", "a b:1", "http://host:1", "host:port"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(ValueError, match="not an address"):
        Address.parse(text)


@pytest.mark.parametrize(
    ("text", "rate"),
    [("1 Gbit/s", 125e6), ("200Mbps", 25e6), ("8 Mb/s", 1e6), ("20 GB/s", 20e9), ("1 GiB/s", 2**30), ("5", 5)],
)
def test_a_rate_is_in_bits_or_bytes_as_written(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize(
    ("text", "flops"), [("90 GFLOP/s", 9e10), ("35 TFLOPS", 35e12), ("1.5e12", 1.5e12), ("2t", 2e12)]
)
def test_arithmetic_is_read_as_data_sheets_give_it(text, flops):
    assert parse_flops(text) == flops

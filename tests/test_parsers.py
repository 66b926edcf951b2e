"""Damaged input to the parsers of our own. `make fuzz` goes on from here."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.parsers import PARSERS

WORDS = [b"", b"\0", b"\xff" * 9, b"-1", b"9" * 30, b"1e999", b"null", b"[]", b"{}", b"\n", b"~x", b"\\ud800", b"\\0"]
edits = st.tuples(st.integers(0, 999), st.integers(0, 3), st.sampled_from(WORDS) | st.binary(min_size=1, max_size=2))


@pytest.mark.parametrize("name", PARSERS)
def test_what_the_fuzzing_starts_from_is_read(name):
    for seed in PARSERS[name].seeds:
        PARSERS[name].read(seed)  # It holds the assertions.


@settings(max_examples=150)
@given(st.integers(0, 59), st.lists(edits, min_size=1, max_size=3))
def test_damaged_input_is_read_soundly_or_refused_with_an_error_of_ours(number, changes):
    for parser in PARSERS.values():
        for place, length, new in changes:
            seed = parser.seeds[number % len(parser.seeds)]
            at = place % len(seed)
            parser(seed[:at] + new + seed[at + length :])

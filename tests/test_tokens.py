import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorherd import Unauthenticated
from tensorherd.tokens import PREFIX, Token, log_in
from tensorherd.units import Address

addresses = st.builds(Address, st.ip_addresses().map(str), st.integers(1, 65535))
tokens = st.builds(
    Token,
    st.lists(addresses, min_size=1, max_size=4).map(tuple),
    st.binary(min_size=32, max_size=32),
    st.binary(min_size=24, max_size=24),
)
TOKEN = Token((Address("a.example", 7450),), bytes(range(32)))
TEXT = TOKEN.encode()


@given(tokens)
def test_a_token_reads_back_and_hides_its_secret(token):
    assert Token.parse(token.encode()) == token
    assert "secret" not in repr(token)


@given(tokens, st.data())
def test_a_token_cut_short_or_mistyped_is_refused(token, data):
    text = token.encode()
    at = data.draw(st.integers(0, len(text) - 1))
    for damaged in (text[:at], text[:at] + ("A" if text[at] != "A" else "B") + text[at + 1 :]):
        with pytest.raises(Unauthenticated):
            Token.parse(damaged)


@given(st.text() | st.text().map(PREFIX.__add__))
def test_any_other_text_is_refused(text):
    with pytest.raises(Unauthenticated):
        Token.given(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_may_come_from_windows(tmp_path, encoding):
    (tmp_path / "t").write_bytes(f" {TOKEN.encode()}\r\n".encode(encoding))
    assert Token.given(tmp_path / "t") == TOKEN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\r\n", "is empty"),
        (f"\n{TEXT[:-3]}".encode(), "line 2: the token is damaged or cut short"),
        (f"{TEXT[:80]}\r\n{TEXT[80:]}".encode(), "line 2: a token file holds one token, on one line"),
        (f'"{TEXT}"'.encode(), "line 1: that is not a tensorherd token"),
        (f"{TEXT}\n\xe9".encode("latin-1"), "line 2 is not UTF-8"),
        (TEXT.encode() * 1000, "larger than"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_named_with_the_cause_and_never_quoted(tmp_path, content, message):
    if content:
        (tmp_path / "a.token").write_bytes(content)
    with pytest.raises(Unauthenticated, match=rf"a\.token.*{message}") as raised:
        Token.given(str(tmp_path / "a.token"))
    assert TEXT[50:60] not in str(raised.value)


@pytest.mark.parametrize("mangled", [TEXT[1:], f"'{TEXT}'", f"{TEXT[4:]}.", f"./{TEXT}", f"Bearer {TEXT}", TEXT[45:79]])
def test_a_mangled_token_is_not_repeated_as_the_name_of_a_file(mangled):
    with pytest.raises(Unauthenticated, match="neither a token") as raised:
        Token.given(mangled)
    assert TEXT[50:60] not in str(raised.value)


def test_logging_in_keeps_the_login_to_another_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    other = Token(TOKEN.addresses, bytes(32))
    assert log_in(TOKEN) is None
    assert Token.given(log_in(other)) == TOKEN
    assert Token.find(None) == other
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "tensorherd").iterdir()} == {0o600}

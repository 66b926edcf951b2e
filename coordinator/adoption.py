"""Takes an operator's own CA from files, once it has shown that a cluster can run on it."""

import contextlib
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from tensorherd.coordinator.authority import Authority
from tensorherd.errors import ConfigError
from tensorherd.files import read_text
from tensorherd.wire.certificates import COORDINATOR, Credentials, holder_name, tls_context

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_PEM_BYTES = 2**16
_CURVES = (ec.SECP256R1, ec.SECP384R1)
"""Those that gRPC's TLS verifies."""


def adopted(certificate_file: Path, key_file: Path | None) -> Authority:
    """For a new cluster."""
    chain, key_file = _chain(certificate_file), key_file or certificate_file
    key = _read(key_file, "unencrypted private key", lambda pem: load_pem_private_key(pem, None))
    if not isinstance(key, rsa.RSAPrivateKey) and not isinstance(getattr(key, "curve", None), _CURVES):
        raise ConfigError(f"the key in {key_file} is neither RSA, P-256 nor P-384")
    if key.public_key() != chain[0].public_key():
        raise ConfigError(f"the key in {key_file} is not that of the first certificate in {certificate_file}")
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return _proved(Authority(_pem(chain[:1]), private, _pem(chain)), certificate_file)


def renewed(authority: Authority, certificate_file: Path) -> Authority:
    """For a cluster that exists. Its tokens and certificates stay good only under the same key and name."""
    chain, pinned = _chain(certificate_file), x509.load_pem_x509_certificate(authority.pinned)
    if (chain[0].public_key(), chain[0].subject) != (pinned.public_key(), pinned.subject):
        raise ConfigError(
            f"{certificate_file} is not for the key and name of this cluster's CA, {pinned.subject.rfc4514_string()}; "
            "a CA is chosen on the first start, so leave out ca_certificate, or give another --dir"
        )
    if chain[0].not_valid_after_utc.timestamp() < authority.expires_at:  # As on a coordinator that stood by.
        log.warning("the cluster has a later certificate for its CA than %s, and keeps that", certificate_file)
        return authority
    return _proved(Authority(authority.pinned, authority.key, _pem(chain)), certificate_file)


def _chain(path: Path) -> list[x509.Certificate]:
    return _read(path, "certificate", x509.load_pem_x509_certificates)


def _pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates)


def _read(path: Path, what: str, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(read_text(path, MAX_PEM_BYTES).encode())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ConfigError(f"{path} holds no {what} in PEM") from None


def _proved(authority: Authority, path: Path) -> Authority:
    """A handshake finds whatever TLS would object to later: dates, uses, constraints on names, or a weak key."""
    try:
        _shake_hands(*(authority.credentials(name, 60) for name in (holder_name("worker", "trial"), COORDINATOR)))
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", error.reason)
        raise ConfigError(
            f"{path} cannot be a cluster's CA ({cause}); it must be a CA that is valid now, "
            "and may issue certificates to servers and clients under the name .tensorherd"
        ) from None
    return authority


def _shake_hands(caller: Credentials, listener: Credentials) -> None:
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = tls_context(caller, server=False).wrap_bio(down, up, server_hostname=COORDINATOR)
    server = tls_context(listener, server=True).wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()

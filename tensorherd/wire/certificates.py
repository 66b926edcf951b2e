"""Keys, signing requests and certificates, as their holders and verifiers see them."""

import datetime
import hashlib
import secrets
import ssl
import tempfile
from dataclasses import dataclass
from typing import Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from tensorherd.errors import InvalidRequest

COORDINATOR = "coordinator.tensorherd"
"""The name that callers verify, which only coordinators' certificates carry."""

# gRPC cannot skip verification, and Python 3.11 shows only a server's leaf. So a caller that asks for no name is shown
# a card: a leaf that carries the CA, to check against the pin in its token, and the CA's latest certificate if it has
# been renewed since. The arc 2.25 takes any UUID without registration. Go cannot parse one, so only the card has them.
PINNED_CA = x509.ObjectIdentifier("2.25.215378196470836318592447123078105461203")
RENEWED_CA = x509.ObjectIdentifier("2.25.215378196470836318592447123078105461203.1")
CLOCK_SKEW = datetime.timedelta(days=1)
"""A certificate is valid from this long before it was issued."""
_PEM = serialization.Encoding.PEM


def holder_name(scope: Literal["worker", "operator", "member"], key_id: str) -> str:
    """The name in a certificate, which states its holder's scope."""
    return f"{key_id}.{scope}.tensorherd"


@dataclass(frozen=True)
class Credentials:
    """All in PEM."""

    authority: bytes
    key: bytes
    certificate: bytes
    card: bytes = b""
    """A coordinator's second certificate for the same key."""

    @property
    def renew_at(self) -> float:
        """Halfway through the certificate's life, in seconds since 1970."""
        certificate = x509.load_pem_x509_certificate(self.certificate)
        issued = certificate.not_valid_before_utc + CLOCK_SKEW
        return (issued.timestamp() + certificate.not_valid_after_utc.timestamp()) / 2

    def __repr__(self) -> str:
        return "Credentials(...)"


def tls_context(credentials: Credentials, *, server: bool) -> ssl.SSLContext:
    """For mutual TLS within the cluster."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # An operator's CA need not be a root.
    context.load_verify_locations(cadata=credentials.authority.decode())
    load_credentials(context, credentials)
    return context


def load_credentials(context: ssl.SSLContext, credentials: Credentials) -> None:
    """ssl reads a key only from a file, so that gets it under a password which stays in memory."""
    locked = serialization.BestAvailableEncryption(password := secrets.token_hex().encode())
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(_private(credentials.key).private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked))
        file.write(credentials.certificate)
        context.load_cert_chain(file.name, password=password)


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def signing_request(key: bytes) -> bytes:
    builder = x509.CertificateSigningRequestBuilder().subject_name(common_name("tensorherd"))
    return builder.sign(_private(key), hashes.SHA256()).public_bytes(_PEM)


def proven_key(request: bytes) -> ec.EllipticCurvePublicKey:
    """The key that signed a signing request."""
    try:
        parsed = x509.load_pem_x509_csr(request)
        if parsed.is_signature_valid and isinstance(key := parsed.public_key(), ec.EllipticCurvePublicKey):
            return key
    except ValueError:
        pass
    raise InvalidRequest("the signing request is not signed with an elliptic-curve key")


def key_id(key: ec.EllipticCurvePublicKey) -> str:
    encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()[:32]


def pinned_authority(leaf: bytes, pin: bytes) -> bytes | None:
    """The CA that a coordinator's card (DER) carries, if it is the one pinned or has the same key."""
    try:
        carried = {each.oid: each.value for each in x509.load_der_x509_certificate(leaf).extensions}
        pinned, latest = (
            x509.load_der_x509_certificate(each.public_bytes())
            for each in (carried[PINNED_CA], carried.get(RENEWED_CA, carried[PINNED_CA]))
        )
        same = pinned.fingerprint(hashes.SHA256()) == pin and pinned.public_key() == latest.public_key()
    except (ValueError, KeyError, UnsupportedAlgorithm, x509.DuplicateExtension):
        return None
    return latest.public_bytes(_PEM) if same else None


def untimely(leaf: bytes, authority: bytes) -> str:
    """Why this host's clock makes it refuse a certificate (DER) or its CA. gRPC would only say that TLS failed."""
    now = datetime.datetime.now(datetime.UTC)
    for whose, certificate, remedy in (
        ("CA", x509.load_pem_x509_certificate(authority), "set the clocks, or renew the CA"),
        ("certificate", x509.load_der_x509_certificate(leaf), "set the clocks"),
    ):
        if not (start := certificate.not_valid_before_utc) <= now <= (end := certificate.not_valid_after_utc):
            return f"its {whose} is valid from {start:%F} to {end:%F}, and it is {now:%F} here; {remedy}"
    return ""


def common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_pem_private_key(key, password=None)
    assert isinstance(loaded, ec.EllipticCurvePrivateKey)
    return loaded

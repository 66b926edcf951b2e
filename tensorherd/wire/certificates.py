"""Keys, signing requests, and the cluster's certificate authority."""

import datetime
import hashlib
import ipaddress
import secrets
import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tensorherd.errors import InvalidRequest

COORDINATOR = "coordinator.tensorherd"
"""The name that callers verify, which only coordinators' certificates carry."""

# gRPC cannot skip verification, and Python 3.11 shows only a server's leaf. So the leaf carries the CA, for a
# newcomer to check against the pin in its token. The arc 2.25 takes any UUID without registration.
_CA_EXTENSION = x509.ObjectIdentifier("2.25.215378196470836318592447123078105461203")
_CLOCK_SKEW = datetime.timedelta(days=1)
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

    @property
    def renew_at(self) -> float:
        """Halfway through the certificate's life, in seconds since 1970."""
        certificate = x509.load_pem_x509_certificate(self.certificate)
        issued = certificate.not_valid_before_utc + _CLOCK_SKEW
        return (issued.timestamp() + certificate.not_valid_after_utc.timestamp()) / 2

    def __repr__(self) -> str:
        return "Credentials(...)"


def tls_context(credentials: Credentials, *, server: bool) -> ssl.SSLContext:
    """For mutual TLS within the cluster."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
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
    builder = x509.CertificateSigningRequestBuilder().subject_name(_subject("tensorherd"))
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
    """The CA that a coordinator's certificate (DER) carries, if it is the one pinned."""
    try:
        extension = x509.load_der_x509_certificate(leaf).extensions.get_extension_for_oid(_CA_EXTENSION)
        authority = x509.load_der_x509_certificate(extension.value.public_bytes())
    except (ValueError, x509.ExtensionNotFound):
        return None
    return authority.public_bytes(_PEM) if authority.fingerprint(hashes.SHA256()) == pin else None


class Authority:
    """The one CA of a cluster."""

    def __init__(self, certificate: bytes, key: bytes) -> None:
        self.certificate, self.key = certificate, key
        self._parsed = x509.load_pem_x509_certificate(certificate)
        self.pin = self._parsed.fingerprint(hashes.SHA256())

    @classmethod
    def create(cls) -> "Authority":
        key = new_key()
        public = _private(key).public_key()
        name = _subject(f"tensorherd CA {key_id(public)[:8]}")
        builder = (
            _builder(name, name, public, datetime.timedelta(days=50 * 365).total_seconds())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(x509.KeyUsage(False, False, False, False, False, True, True, False, False), critical=True)
        )
        return cls(builder.sign(_private(key), hashes.SHA256()).public_bytes(_PEM), key)

    def issue(self, name: str, key: ec.EllipticCurvePublicKey, seconds: float, hosts: Sequence[str] = ()) -> bytes:
        """With `hosts`, it is for a web server at those, and proves nothing within the cluster."""
        uses = x509.ExtendedKeyUsage(
            [ExtendedKeyUsageOID.SERVER_AUTH, *[ExtendedKeyUsageOID.CLIENT_AUTH] * (not hosts)]
        )
        names = (
            [_host_name(each) for each in hosts if not each.endswith(".tensorherd")] if hosts else [x509.DNSName(name)]
        )
        builder = (
            _builder(_subject(name), self._parsed.subject, key, seconds)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(_private(self.key).public_key()), False)
            .add_extension(uses, critical=False)
        )
        if name == COORDINATOR:
            carried = self._parsed.public_bytes(serialization.Encoding.DER)
            builder = builder.add_extension(x509.UnrecognizedExtension(_CA_EXTENSION, carried), critical=False)
        return builder.sign(_private(self.key), hashes.SHA256()).public_bytes(_PEM)

    def credentials(self, name: str, seconds: float, hosts: Sequence[str] = ()) -> Credentials:
        """A new key with its certificate."""
        key = new_key()
        return Credentials(self.certificate, key, self.issue(name, _private(key).public_key(), seconds, hosts))


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_pem_private_key(key, password=None)
    assert isinstance(loaded, ec.EllipticCurvePrivateKey)
    return loaded


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, seconds: float
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(seconds=seconds))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )

"""The one CA of a cluster, which issues all its certificates."""

import datetime
import ipaddress
from collections.abc import Sequence
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from tensorherd.wire.certificates import (
    CLOCK_SKEW,
    COORDINATOR,
    PINNED_CA,
    RENEWED_CA,
    Credentials,
    common_name,
    key_id,
    new_key,
    proven_key,
    signing_request,
)

SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
_CARD = "card.tensorherd"
LIFETIME = datetime.timedelta(days=50 * 365)


class Authority:
    """All in PEM. An operator's own CA has a `chain`: its latest certificate, then those of its issuers."""

    def __init__(self, pinned: bytes, key: bytes, chain: bytes = b"") -> None:
        self.pinned, self.key, self.chain = pinned, key, chain
        self._signer = cast(SigningKey, load_pem_private_key(key, None))
        self._pinned, self._latest = (x509.load_pem_x509_certificates(each)[0] for each in (pinned, chain or pinned))
        self.pin, self.certificate = self._pinned.fingerprint(hashes.SHA256()), self._latest.public_bytes(Encoding.PEM)
        self.expires_at = self._latest.not_valid_after_utc.timestamp()

    @classmethod
    def create(cls) -> "Authority":
        signer = cast(ec.EllipticCurvePrivateKey, load_pem_private_key(key := new_key(), None))
        name = common_name(f"tensorherd CA {key_id(signer.public_key())[:8]}")
        builder = (
            _builder(name, name, signer.public_key(), LIFETIME.total_seconds())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(x509.KeyUsage(False, False, False, False, False, True, True, False, False), critical=True)
        )
        return cls(builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM), key)

    def issue(self, name: str, key: ec.EllipticCurvePublicKey, seconds: float, hosts: Sequence[str] = ()) -> bytes:
        """With `hosts`, it is for a web server at those, and proves nothing within the cluster."""
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, *[ExtendedKeyUsageOID.CLIENT_AUTH] * (not hosts)]
        outside = [_host_name(each) for each in hosts if not each.endswith(".tensorherd")]
        extensions: list[x509.ExtensionType] = [
            x509.SubjectAlternativeName(outside if hosts else [x509.DNSName(name)]),
            x509.ExtendedKeyUsage(uses),
            self._identifier(),
        ]
        if name == _CARD:
            extensions.append(x509.UnrecognizedExtension(PINNED_CA, self._pinned.public_bytes(Encoding.DER)))
            if self._latest != self._pinned:
                extensions.append(x509.UnrecognizedExtension(RENEWED_CA, self._latest.public_bytes(Encoding.DER)))
        builder = _builder(common_name(name), self._latest.subject, key, seconds)
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._signer, hashes.SHA256()).public_bytes(Encoding.PEM)

    def credentials(self, name: str, seconds: float, hosts: Sequence[str] = ()) -> Credentials:
        """A new key with its certificate, and the chain by which those who trust only the operator's root check it."""
        public = proven_key(signing_request(key := new_key()))
        card = self.issue(_CARD, public, seconds) + self.chain if name == COORDINATOR else b""
        return Credentials(self.certificate, key, self.issue(name, public, seconds, hosts) + self.chain, card)

    def _identifier(self) -> x509.AuthorityKeyIdentifier:
        """Each maker of CAs derives a key's identifier in its own way."""
        try:
            stated = self._latest.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
        except x509.ExtensionNotFound:
            return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._signer.public_key())
        return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(stated)


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, seconds: float
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(seconds=seconds))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )

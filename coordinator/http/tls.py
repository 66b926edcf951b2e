"""The HTTP port's certificate: the operator's, or one from the cluster's CA for this host's names."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Sequence

from tensorherd.coordinator.authority import Authority
from tensorherd.errors import ConfigError
from tensorherd.settings import CoordinatorSettings
from tensorherd.wire.certificates import load_credentials

log = logging.getLogger(__name__)

REFRESH_SECONDS = 600


class Tls:
    """Only a leader has the CA's key, so until then probes meet a certificate that nobody vouches for."""

    def __init__(self, settings: CoordinatorSettings, hosts: Sequence[str]) -> None:
        self._settings, self._names = (
            settings,
            list(dict.fromkeys([*hosts, socket.gethostname(), "localhost", "127.0.0.1"])),
        )
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._load(Authority.create())

    async def keep_fresh(self, authority: Authority) -> None:
        """An operator's files are read again too, which follows their renewal."""
        while True:
            try:
                self._load(authority)
            except ConfigError as error:
                log.warning("%s", error)
            await asyncio.sleep(min(REFRESH_SECONDS, self._settings.certificate_ttl / 2))

    def _load(self, authority: Authority) -> None:
        if not (certificate := self._settings.http_certificate):
            return load_credentials(
                self.context, authority.credentials("tensorherd HTTP", self._settings.certificate_ttl, self._names)
            )
        try:
            # A failure would leave the context half changed, so a spare one goes first.
            for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.context):
                context.load_cert_chain(certificate, self._settings.http_key, password=lambda: b"")
        except OSError as error:
            cause = "they are no certificate and its key in PEM" if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(f"cannot use http_certificate {certificate} and http_key: {cause}") from None

"""A real etcd of three members on loopback, with mutual TLS for its clients."""

import contextlib
import datetime
import ipaddress
import socket
import subprocess

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.waiting import wait_for


def _certify(folder):
    """One certificate is the CA, each member's and the client's. The gateway refuses one with a common name."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "etcd for tests")])
    builder = (
        x509.CertificateBuilder(
            name, name, key.public_key(), 1, now - datetime.timedelta(1), now + datetime.timedelta(1)
        )
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
    )
    pem = serialization.Encoding.PEM
    (folder / "etcd.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "etcd.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "etcd.pem", folder / "etcd.key"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Etcd:
    def __init__(self, folder):
        self.folder, (pem, key), ports = folder, _certify(folder), free_ports(6)
        urls, peers = [f"https://127.0.0.1:{each}" for each in ports[:3]], [f"http://127.0.0.1:{p}" for p in ports[3:]]
        self.settings = {"etcd": urls, "etcd_ca": pem, "etcd_certificate": pem, "etcd_key": key}
        self.members = []
        for at, (url, peer) in enumerate(zip(urls, peers, strict=True)):
            flags = {
                "name": at,
                "data-dir": folder / str(at),
                "cert-file": pem,
                "key-file": key,
                "trusted-ca-file": pem,
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "client-cert-auth": "true",
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": ",".join(f"{number}={each}" for number, each in enumerate(peers)),
            }
            with (folder / f"{at}.log").open("w") as log:
                self.members.append(subprocess.Popen(["etcd", *(f"--{k}={v}" for k, v in flags.items())], stderr=log))

    def __enter__(self):
        try:
            wait_for(lambda: all("serving client" in each.read_text() for each in self.folder.glob("*.log")))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()
            member.wait()

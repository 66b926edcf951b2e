"""An operator's own CA, a coordinator that moves, and releases that do not match."""

import shutil
import socket
import ssl
import subprocess
import urllib.request

import pytest
import torch

from tensorherd import Client, ConfigError, Incompatible, LocalCluster, Unavailable, release
from tensorherd.coordinator.adoption import adopted, renewed
from tensorherd.coordinator.authority import Authority
from tensorherd.coordinator.restoring import restore
from tensorherd.settings import CoordinatorSettings
from tensorherd.tokens import Token
from tensorherd.units import Address
from tensorherd.v1.state_pb2 import NodeRecord
from tensorherd.wire import certificates, channels
from tensorherd.worker.identity import IdentityFile
from tests.support.command import fails, succeeds
from tests.support.models import greedy
from tests.support.network import Network
from tests.support.processes import patched
from tests.support.waiting import answers, node_states, stored_records, wait_for

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
IS_CA = "basicConstraints=critical,CA:TRUE"
P256 = ("ec", "-pkeyopt", "ec_paramgen_curve:P-256")


def make(folder, name, *extensions, kind=P256, issuer=None, days=365):
    """A certificate by openssl, as an operator would make it. A second one of a name keeps the key."""
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    command = ["openssl", "req", "-x509", "-subj", f"/O=Lab/CN={name}", "-days", str(days), "-out", certificate]
    command += ["-key", key] if key.exists() else ["-nodes", "-keyout", key, "-newkey", *kind]
    command += ["-CA", folder / f"{issuer}.pem", "-CAkey", folder / f"{issuer}.key"] * bool(issuer)
    (folder / "bare.cnf").write_text("[req]\ndistinguished_name=name\n[name]\n")
    command += ["-config", folder / "bare.cnf", *(word for each in extensions for word in ("-addext", each))]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def stored_nodes(client):
    return [NodeRecord.FromString(data) for key, data in stored_records(client).items() if key.startswith("node/")]


def are_all_available(client):
    return answers(client) and set(node_states(client).values()) == {"available"}


@needs_openssl
@pytest.mark.parametrize("kind", [("rsa:2048",), pytest.param(P256, marks=pytest.mark.long)], ids=["rsa", "ec"])
def test_a_cluster_runs_on_an_operators_intermediate_ca_and_takes_its_renewal_with_no_new_token(tmp_path, kind):
    root, _ = make(tmp_path, "root", IS_CA, "keyUsage=keyCertSign")
    extensions = (f"{IS_CA},pathlen:0", "keyUsage=keyCertSign")
    certificate, key = make(tmp_path, "herd", *extensions, kind=kind, issuer="root", days=10)
    own = {"ca_certificate": certificate, "ca_key": key, "http_tls": "on"}
    with LocalCluster(2, coordinator=own, role=["store"]) as local, Client(local.token) as client:
        assert client.authority() == certificate.read_text()
        outsider = ssl.create_default_context(cafile=root)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=outsider)
        )
        assert opener.open(f"{local.url}/readyz").status == 200
        assert "--ca-certificate" in next(each.remedy for each in client.doctor() if each.check == "certificates")

        make(tmp_path, "herd", *extensions, issuer="root", days=900)
        key.unlink()
        local.coordinator.stop()
        local.coordinator.start()
        files = [IdentityFile(each.dir) for each in local.workers.values()]
        wait_for(lambda: {each.read().authority for each in files} == {certificate.read_bytes()})
        wait_for(lambda: are_all_available(client))
        client.weights.publish("kept", weights := {"w": torch.randn(99)}, ack="all")
        assert torch.equal(Client(local.token, disk=0).weights.load("herd:kept")["w"], weights["w"])
        assert next(each.level for each in client.doctor() if each.check == "certificates") == "ok"


@needs_openssl
@pytest.mark.long
def test_a_model_in_tensor_ranks_runs_on_an_operators_ca_and_a_siblings_certificate_is_refused(tmp_path, share):
    root, _ = make(tmp_path, "root", IS_CA)
    chains = [make(tmp_path, name, IS_CA, issuer="root") for name in ("herd", "sibling")]
    for certificate, _ in chains:
        certificate.write_text(certificate.read_text() + root.read_text())
    own = dict(zip(("ca_certificate", "ca_key"), chains[0], strict=True))
    with LocalCluster(2, coordinator=own, share=share) as local, Client(local.token) as client:
        out = client.deploy("share:llama", tensor_parallel=2).generate([5, 6], max_tokens=5, ignore_eos=True)
        assert out.token_ids == greedy(share / "llama", [5, 6], 5)[0]
        forged, identity = (
            adopted(*chains[1]).credentials(certificates.COORDINATOR, 60),
            IdentityFile(local.workers["worker-1"].dir),
        )
        trusting = certificates.Credentials(identity.read().authority, forged.key, forged.certificate)
        (context := certificates.tls_context(trusting, server=False)).set_alpn_protocols(["h2"])
        name = certificates.holder_name("worker", identity.read().id)
        plain = socket.create_connection(Address.parse(client.status().nodes[0].address), 5)
        with pytest.raises(OSError), context.wrap_socket(plain, server_hostname=name) as secure:
            if not secure.recv(1):
                raise ConnectionResetError


@needs_openssl
def test_a_ca_that_cannot_serve_is_refused_with_the_cause(tmp_path):
    good, key = make(tmp_path, "good", IS_CA)
    (tmp_path / "windows.pem").write_bytes(
        (key.read_text() + good.read_text()).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert adopted(tmp_path / "windows.pem", None).pin == adopted(good, key).pin
    for files, cause in [
        ((good, None), "holds no unencrypted private key"),
        ((key, key), "holds no certificate"),
        ((good, tmp_path / "lost"), "cannot read .*lost: No such file"),
        ((good, make(tmp_path, "other", IS_CA)[1]), "is not that of the first certificate"),
        (make(tmp_path, "leaf", "basicConstraints=CA:FALSE"), "invalid CA certificate"),
        (make(tmp_path, "narrow", IS_CA, "nameConstraints=permitted;DNS:example.net"), "permitted subtree violation"),
        (make(tmp_path, "web", IS_CA, "extendedKeyUsage=serverAuth"), "certificate purpose"),
        (make(tmp_path, "edwards", IS_CA, kind=("ed25519",)), "neither RSA"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            adopted(*files)
    with pytest.raises(ConfigError, match="a CA is chosen on the first start"):
        renewed(Authority.create(), good)


@needs_openssl
def test_a_stale_certificate_does_not_undo_a_renewal(tmp_path):
    longer = adopted(*make(tmp_path, "herd", IS_CA, days=900))
    assert renewed(longer, make(tmp_path, "herd", IS_CA, days=30)[0]).chain == longer.chain


def test_a_renewal_counts_only_for_the_pinned_key():
    ours, theirs = Authority.create(), Authority.create()
    forged = Authority(ours.pinned, theirs.key, theirs.pinned).credentials(certificates.COORDINATOR, 60)
    leaf = ssl.PEM_cert_to_DER_cert(forged.card.decode().removesuffix(theirs.pinned.decode()))
    assert certificates.pinned_authority(leaf, ours.pin) is None
    own = ssl.PEM_cert_to_DER_cert(ours.credentials(certificates.COORDINATOR, 60).card.decode())
    assert certificates.pinned_authority(own, ours.pin) == ours.certificate


def test_a_clock_that_is_days_off_is_named_as_the_cause():
    stale = (authority := Authority.create()).credentials(certificates.COORDINATOR, -3600).certificate
    assert "set the clocks" in certificates.untimely(ssl.PEM_cert_to_DER_cert(stale.decode()), authority.certificate)


def test_workers_follow_a_coordinator_that_is_restored_elsewhere_but_not_while_the_first_one_runs(
    tmp_path, monkeypatch
):
    home = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    with LocalCluster(2, role=["store"], connect_timeout=0.5) as local, Client(local.token, timeout=1) as old:
        succeeds("login", local.token, env=home)
        wait_for(lambda: all(each.addresses for each in stored_nodes(old)))
        old.backup(tmp_path / "backup")
        succeeds("restore", tmp_path / "backup", "--dir", tmp_path / "new/coordinator", "--take-over")
        restore(tmp_path / "backup", CoordinatorSettings(dir=tmp_path / "drill/coordinator"))
        with LocalCluster(0, dir=tmp_path / "drill") as drill:
            assert [list(each.addresses) for each in stored_nodes(Client(drill.token))] == [[], []]
        identities = [IdentityFile(each.dir).read() for each in local.workers.values()]
        with LocalCluster(0, dir=tmp_path / "new") as moved, Client(moved.token) as new:
            wait_for(lambda: all("stays with its own" in each.log.read_text() for each in local.workers.values()))
            assert [IdentityFile(each.dir).read() for each in local.workers.values()] == identities
            local.coordinator.stop()
            wait_for(lambda: are_all_available(new))
            assert all(each.process.poll() is None for each in local.workers.values())

            address = str(Token.parse(moved.token).addresses[0])
            with pytest.raises(Unavailable):
                Client(local.token)
            succeeds("login", "--coordinator", address, env=home)
            assert "worker-2" in succeeds("node", "list", env=home)
            monkeypatch.setenv("TENSORHERD_COORDINATOR", address)
            assert len(Client(local.token).status().nodes) == 2


@pytest.mark.long
@pytest.mark.namespaces
def test_a_model_goes_on_when_the_running_coordinators_host_gets_another_address(share):
    with Network(3) as network:
        own = {"listen": "0.0.0.0:7450", "launcher": network.launcher(1), "http": "off"}
        workers = [{"launcher": network.launcher(host)} for host in (2, 3)]
        with LocalCluster(workers, coordinator=own, listen="0.0.0.0", share=share) as local:
            Client(local.token).deploy("share:llama", stages=2)
            for verb, host in (("delete", 1), ("add", 9)):
                change = ["ip", "address", verb, f"{network.address(host)}/24", "dev", "eth0"]
                subprocess.run([*network.launcher(1), *change], check=True)
            file = local.coordinator.dir / "admin.token"
            wait_for(lambda: Token.given(file).addresses[0].host == network.address(9))
            out = Client(file).model("llama").generate([5, 6], max_tokens=5, ignore_eos=True)
            assert out.token_ids == greedy(share / "llama", [5, 6], 5)[0]
            identities = [IdentityFile(each.dir) for each in local.workers.values()]
            wait_for(
                lambda: (
                    {Token.parse(each.read().token).addresses[0].host for each in identities} == {network.address(9)}
                ),
                60,
            )
            wait_for(lambda: are_all_available(Client(file)), 60)


@pytest.mark.parametrize(("protocol", "advice"), [(0, "upgrade the caller"), (2, "upgrade the coordinator")])
def test_a_client_of_another_protocol_is_told_which_side_to_upgrade(cluster, monkeypatch, protocol, advice):
    monkeypatch.setattr(channels, "USER_AGENT", f"tensorherd/7.7.7 tensorherd-protocol/{protocol}")
    with pytest.raises(Incompatible, match=rf"runs tensorherd {release.VERSION} .* its caller 7.7.7 .*; {advice}"):
        Client(cluster.token).status()


def test_a_worker_of_another_protocol_cannot_join(client, cluster, tmp_path):
    [_, variable] = patched(tmp_path / "site", "release.USER_AGENT = 'tensorherd/7.7.7 tensorherd-protocol/2'")
    joining = ("worker", "--join", cluster.token, "--dir", tmp_path / "w", "--listen", "127.0.0.1:0", "--name", "next")
    assert "upgrade the coordinator" in fails(*joining, env=dict([variable.split("=", 1)]))
    assert "next" not in node_states(client)

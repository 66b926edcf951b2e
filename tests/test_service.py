"""`service install`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tensorherd import ConfigError
from tensorherd.cli.app import app
from tensorherd.cli.systemd import Service
from tensorherd.settings import WorkerSettings
from tensorherd.tokens import Token
from tensorherd.units import Address
from tests.support.systemd import Machine, systemd_can_boot
from tests.support.waiting import wait_for

TOKEN = Token((Address("a.example", 7450),), bytes(32)).encode()
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")


def install(root, *arguments):
    """As root, who can read this installation wherever it is."""
    options = ["--root", str(root), *["--run-as", "root"] * ("--user" not in arguments)]
    done = CliRunner().invoke(app, ["service", "install", *map(str, arguments), *options], catch_exceptions=False)
    assert done.exit_code == 0, done.output


@needs_systemd
def test_the_shipped_and_the_written_units_pass_systemds_own_check(tmp_path):
    for scope in ("--system", "--user"):
        install(tmp_path, "coordinator", scope)
        install(tmp_path, "worker", scope, "--join", TOKEN, "--dir", '/srv/100% "odd" $place')
    shipped, written = (sorted(each.rglob("*.service")) for each in (Path(__file__).parent.parent / "deploy", tmp_path))
    assert (len(shipped), len(written)) == (2, 4)
    for units in (shipped, written[:2], written[2:]):
        done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True, check=False)
        assert (done.returncode, [line for line in done.stderr.splitlines() if "tensorherd" in line]) == (0, [])
    assert all(f'ExecStart="{sys.executable}"' in each.read_text() for each in written)


def test_settings_add_up_stay_as_typed_and_keep_the_token_apart(tmp_path, monkeypatch):
    folder, unit = tmp_path / "etc/tensorherd", tmp_path / "etc/systemd/system/tensorherd-worker.service"
    monkeypatch.chdir("/usr")
    install(tmp_path, "worker", "--join", TOKEN, "--name", "007", "--zone", "no", "--share", "share")
    (config := folder / "worker.yaml").write_text(edited := config.read_text() + "# Mine.\nthreads: 3\n")
    install(tmp_path, "worker")
    assert config.read_text() == edited
    install(tmp_path, "worker", "--memory", "2 GB", "--drain-timeout", "10m")
    settings = WorkerSettings.load({}, config, {})
    assert (settings.name, settings.zone, settings.share) == ("007", "no", Path("/usr/share"))
    assert (settings.threads, settings.memory) == (3, {"*": 2 * 10**9})
    assert (folder / "worker.yaml.old").read_text() == edited
    assert [each.name for each in tmp_path.rglob("*") if each.is_file() and TOKEN in each.read_text()] == ["join.token"]
    assert {each.stat().st_mode & 0o777 for each in folder.iterdir()} == {0o600}
    assert {"User=root", "TimeoutStopSec=630"} <= {*unit.read_text().splitlines()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["worker"], "give --join"),
        (["worker", "--join", TOKEN, "--memory", "lots"], "--memory: memory: 'lots' is not a size"),
        (["worker", "--join", TOKEN, "--dir", "/srv/a\nExecStartPre=/bin/false"], "cannot hold"),
        (["worker", "--user", "--join", TOKEN, "--role", "jobs", "--job-user", "x", "--job-dir", "/srv"], "as root"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        install(tmp_path, *arguments)
    assert not any(tmp_path.iterdir())


def test_what_a_user_made_by_systemd_could_not_reach_is_refused():
    with pytest.raises(ConfigError, match="would not see /tmp/models"):
        Service("worker", of_user=False).unit(WorkerSettings(share="/tmp/models"), None)


@pytest.mark.long
@pytest.mark.namespaces
@pytest.mark.timeout(900)
@pytest.mark.skipif(not systemd_can_boot(), reason="needs systemd, cgroup v2 and the system's Python")
def test_under_a_real_systemd_a_model_and_jobs_run_and_a_killed_daemon_returns(tmp_path, share):
    def status():
        return json.loads(machine.run("tensorherd status --json").stdout or "{}")

    def has_measured():
        return any(node["devices"] and node["state"] == "available" for node in status().get("nodes", ()))

    generate = """/opt/tensorherd/bin/python -c '
from tensorherd import Client
print(len(Client().model("llama").generate([5, 6], max_tokens=4, ignore_eos=True).token_ids))'"""
    job = "mkdir -p /home/admin/job; cd /home/admin/job; tensorherd job submit --wait -- id -un"
    with Machine(tmp_path, share) as machine:
        machine.succeeds("""mkdir -m 700 /home/admin; cd /home/admin
            openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -keyout ca.key -out ca.pem
            tensorherd service install coordinator --ca-certificate ca.pem --ca-key ca.key --http 127.0.0.1:80
            tensorherd ca | cmp - ca.pem
            rm ca.key
            tensorherd service install worker --join /var/lib/tensorherd-coordinator/join.token --name a \\
                --share /opt/models --role serve,store,jobs
            rm /etc/tensorherd/join.token""")
        wait_for(has_measured, 200)
        machine.succeeds("tensorherd deploy share:llama; tensorherd doctor")
        assert machine.succeeds(generate) == "4\n"
        assert "[0] tensorherd-worker" in machine.succeeds(job)

        machine.succeeds("systemctl kill --signal KILL tensorherd-coordinator tensorherd-worker")
        wait_for(lambda: machine.run(generate).stdout == "4\n", 200)

        machine.succeeds("tensorherd service install worker --run-as root --job-user nobody --job-dir /var/jobs")
        wait_for(has_measured, 200)
        assert "[0] nobody" in machine.succeeds(job)
        assert "the port is in use" in machine.run("tensorherd service install worker --listen 127.0.0.1:7450").stderr
        wait_for(has_measured, 200)  # As it was before that mistake.

        machine.succeeds("cp /var/lib/tensorherd-coordinator/join.token /etc/tensorherd; tensorherd node remove a")
        wait_for(lambda: "=78" in machine.succeeds("systemctl show -p ExecMainStatus tensorherd-worker"), 60)
        assert status()["nodes"] == []
        machine.succeeds("tensorherd service install worker --join /etc/tensorherd/join.token")
        assert [each["name"] for each in status()["nodes"]] == ["a"]

        machine.succeeds("""tensorherd backup /home/admin/herd.backup
            tensorherd service uninstall coordinator
            rm -r /var/lib/tensorherd-coordinator /var/lib/private/tensorherd-coordinator
            tensorherd restore /home/admin/herd.backup --dir /var/lib/tensorherd-coordinator
            tensorherd service install coordinator""")
        wait_for(lambda: machine.run(generate).stdout == "4\n", 200)
        machine.succeeds("tensorherd service uninstall worker; test -f /var/lib/tensorherd-worker/identity.json")
        assert machine.run("systemctl is-active tensorherd-worker").returncode


@pytest.mark.long
@pytest.mark.namespaces
@pytest.mark.skipif(not systemd_can_boot(), reason="needs systemd, cgroup v2 and the system's Python")
def test_a_user_who_is_not_root_runs_both_daemons_under_their_own_systemd(tmp_path, share):
    own = "HOME=/home/ada XDG_RUNTIME_DIR=/run/user/4321"
    as_ada = f"setpriv --reuid 4321 --regid 4321 --clear-groups env {own}"
    tensorherd = f"{as_ada} /opt/tensorherd/bin/python -m tensorherd"
    with Machine(tmp_path, share) as machine:
        machine.succeeds(f"""useradd --create-home --uid 4321 ada
            install -d -m 700 -o ada /run/user/4321
            systemd-run -p User=ada -p Delegate=yes -p Type=notify env {own} /lib/systemd/systemd --user
            {tensorherd} service install coordinator
            {tensorherd} service install worker --join /home/ada/.local/state/tensorherd/coordinator/join.token \\
                --role store --name mine""")
        wait_for(lambda: "mine  available" in machine.succeeds(f"{tensorherd} node list"))
        assert "needs root" in machine.run(f"{tensorherd} service install coordinator --system").stderr
        machine.succeeds(f"{tensorherd} service uninstall worker")
        assert "mine is not connected" in machine.run(f"{tensorherd} doctor").stdout

import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import typer
from typer.testing import CliRunner

from tensorherd.cli.app import app
from tensorherd.cli.main import main
from tensorherd.tokens import Token
from tensorherd.units import Address
from tensorherd.wire.server import check_free
from tests.support.command import TENSORHERD, fails, run, succeeds
from tests.support.models import SMOL
from tests.support.processes import is_gone
from tests.support.waiting import wait_for


def test_from_up_to_an_answer_and_ctrl_c_leaves_no_process(tmp_path):
    home = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    command = [TENSORHERD, "up", "--workers", "2", "--dir", tmp_path / "up"]
    with subprocess.Popen(command, env=os.environ | home, stdout=subprocess.PIPE, text=True) as up:
        try:
            assert any(line.startswith("Ready") for line in up.stdout)
            deployed = run("deploy", SMOL, "--name", "smol", "--stages", 2, env=home)
            assert "smol is ready" in deployed.stdout
            assert deployed.stderr.count("MiB ready") == 2
            assert "Paris" in succeeds("chat", "smol", "What is the capital of France?", env=home)
            assert succeeds("chat", "smol", "--raw", "--max-tokens", 2, stdin="1, 2, 3,", env=home) == " 4\n"
            [deployment] = json.loads(succeeds("status", "--json", env=home))["deployments"]
            first, second = (shard["layers"] for shard in deployment["replicas"][0]["shards"])
            assert (deployment["state"], first[0], first[1], second[1]) == ("ready", 0, second[0], 30)
            assert f"0-{first[1] - 1}" in succeeds("status", env=home)
            assert "did you mean 'smol'" in fails("chat", "smoll", "Hi", env=home)
            assert "empty" in fails("chat", "smol", "", env=home)
            assert run("update", "smol", "--stages", 1, env=home).stderr.count("MiB ready") == 1
            succeeds("undeploy", "smol", env=home)
            assert "Nothing is deployed" in succeeds("status", env=home)
            children = psutil.Process(up.pid).children(recursive=True)
        finally:
            up.send_signal(signal.SIGINT)
    assert up.returncode == 0
    wait_for(lambda: all(map(is_gone, children)), 5)
    assert "no coordinator answers" in fails("status", env=home)


def test_tokens_are_created_listed_used_and_revoked(cluster, tmp_path):
    home = {"XDG_CONFIG_HOME": str(tmp_path)}
    assert "tensorherd login" in fails("status", env=home)
    [token] = succeeds(
        "token", "create", "alice", "--scope", "operator", "--ttl", "1h", token=cluster.token
    ).splitlines()
    assert "alice, with scope operator" in succeeds("login", stdin=token + "\r\n", env=home)
    assert "worker-3" in succeeds("status", env=home)
    assert "scope" in fails("token", "create", "bob", "--scope", "root", token=cluster.token)
    succeeds("token", "revoke", "alice", token=cluster.token)
    listed = json.loads(succeeds("token", "list", "--json", token=cluster.token))
    assert next(each["state"] for each in listed if each["name"] == "alice") == "revoked"
    assert "revoked" in fails("status", env=home)


def test_the_coordinator_the_agent_and_the_client_do_without_torch():
    modules = (
        "tensorherd.cli.app, tensorherd.coordinator.daemon, tensorherd.worker.daemon, tensorherd.client.asynchronous"
    )
    script = f"import sys, {modules}; print(sorted({{'torch', 'transformers', 'numba'}} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_coordinator_logs_its_user_in_and_keeps_the_join_token_out_of_a_log(tmp_path):
    home = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    command = [TENSORHERD, "coordinator", "--dir", tmp_path, "--listen", "127.0.0.1:0", "--http", "off"]
    with subprocess.Popen(command, env=os.environ | home, stdout=subprocess.PIPE, text=True) as coordinator:
        try:
            join = next(line for line in coordinator.stdout if "--join" in line)
            assert join.strip() == f"tensorherd worker --join {tmp_path / 'join.token'}"
            assert "No workers" in wait_for(lambda: run("status", env=home).stdout)
        finally:
            coordinator.terminate()


def test_the_reference_is_up_to_date():
    docs = Path(__file__).parent.parent / "docs"
    assert runpy.run_path(docs / "write_reference.py")["page"]() == (docs / "reference.md").read_text()


@pytest.mark.long
def test_a_described_cluster_is_planned_for_with_no_coordinator(tmp_path):
    home, described = {"XDG_CONFIG_HOME": str(tmp_path)}, Path(__file__).parent.parent / "examples/cluster.yaml"
    shown = succeeds("plan", SMOL, "--cluster", described, "--goal", "throughput", env=home)
    assert re.search(r"3 stages.*mini-2 +cpu.*cabin +cpu +its link to \S+ at 40.0 ms and 20 Mbit/s", shown, re.DOTALL)
    (tmp_path / "c.yaml").write_text(described.read_text().replace("20 GB/s", "fast"))
    error = fails("plan", SMOL, "--cluster", tmp_path / "c.yaml", env=home)
    assert "c.yaml, line 10: hosts.devices.bandwidth: 'fast' is not a rate" in error


def commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*path, name))


def test_every_command_and_option_has_help_that_fits_and_every_listing_has_json():
    found = dict(commands())
    assert len(found) > 40
    for path, command in found.items():
        shown = CliRunner().invoke(app, [*path, "--help"], terminal_width=80)
        assert (shown.exit_code, bool(command.help)) == (0, True), path
        assert not re.search(r"\w\.\.\.$", shown.output.partition("Commands:")[2], re.MULTILINE), path
        assert all(each.help for each in command.params), path
        if path[-1:] in [("list",), ("status",), ("events",), ("stats",), ("info",), ("doctor",)] or path == ("logs",):
            assert "--json" in shown.output, path


def test_each_mistake_ends_in_a_message_and_a_failing_exit(cluster, tmp_path, monkeypatch, capsys):
    """Every command that takes an argument is given one that names nothing, and then no cluster."""
    lost = Token((Address("127.0.0.1", check_free("127.0.0.1", [0])),), bytes(32)).encode()
    monkeypatch.chdir(tmp_path)
    extra = {("token", "create"): ["--scope", "root"], ("apply",): ["-f", "no/such"], ("login",): ["no/such"]}
    starts_nothing = {path: each for path, each in commands() if not hasattr(each, "commands")}
    for path, command in starts_nothing.items():
        if path[0] in ("coordinator", "worker", "up", "service"):
            continue
        arguments = [each for each in command.params if each.param_type_name == "argument" and each.required]
        given = (
            ["~no/s\udce9ch"] * len(arguments) + extra.get(path, []) + ["--workdir", "~no/such"] * ("submit" in path)
        )
        for token in (lost, *[cluster.token] * bool(given)):
            monkeypatch.setenv("TENSORHERD_TOKEN", token)
            monkeypatch.setattr(sys, "argv", ["tensorherd", *path, *given])
            with pytest.raises(SystemExit) as ended:
                main()
            said = capsys.readouterr()
            assert (ended.value.code, "error: " in said.err or "failure" in said.out) == (1, True), path


def test_the_shell_completes_commands_choices_and_the_clusters_own_names(cluster):
    def completed(line):
        asking = {"_TENSORHERD_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return succeeds(token=cluster.token, env=asking).split()

    assert completed("tensorherd doc") == ["doctor"]
    assert completed("tensorherd deploy m --quantize in") == ["int8", "int4"]
    assert completed("tensorherd node drain w") == ["worker-1", "worker-2", "worker-3"]


@pytest.mark.parametrize("arguments", [("status", "--watch"), ("events", "--follow")])
def test_ctrl_c_ends_a_command_quietly(cluster, arguments):
    environment, piped = os.environ | {"TENSORHERD_TOKEN": cluster.token}, subprocess.PIPE
    heeding = ["env", "--default-signal=INT"]  # A shell starts its background jobs with Ctrl-C ignored.
    with subprocess.Popen([*heeding, TENSORHERD, *arguments], env=environment, stdout=piped, stderr=piped) as command:
        command.stdout.readline()
        command.send_signal(signal.SIGINT)
        assert (command.communicate(timeout=10)[1].strip(), command.returncode) == (b"", 130)


def test_ctrl_c_stops_a_worker_at_once_and_whole_while_it_is_still_importing_torch(client, cluster, tmp_path):
    command = [
        TENSORHERD,
        "worker",
        "--join",
        cluster.token,
        "--dir",
        tmp_path,
        "--listen",
        "127.0.0.1:0",
        "--name",
        "brief",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as worker:
        try:
            children = wait_for(lambda: (found := psutil.Process(worker.pid).children())[1:] and found)
            os.killpg(worker.pid, signal.SIGINT)
            assert "Traceback" not in worker.communicate(timeout=5)[1]
        finally:
            worker.kill()
            client.remove_node("brief")
    assert worker.returncode == 0
    wait_for(lambda: all(map(is_gone, children)), 1)

"""Jobs, on real daemons."""

import asyncio
import io
import itertools
import json
import os
import pwd
import secrets
import signal
import subprocess
import tarfile
import tempfile
import textwrap
import urllib.request
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorherd import (
    AlreadyExists,
    AsyncClient,
    BadData,
    Client,
    DoesNotFit,
    InvalidRequest,
    LocalCluster,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from tensorherd.client.tensors import StateDict
from tensorherd.client.training.workdir import pack
from tensorherd.coordinator.state import ClusterState
from tensorherd.coordinator.training import queue
from tensorherd.settings import CoordinatorSettings
from tensorherd.specs import PublicationSpec
from tensorherd.training import JobSpec
from tensorherd.v1.job_pb2 import JobRecord
from tensorherd.wire.server import check_free
from tensorherd.worker.jobs import logs
from tensorherd.worker.jobs.folders import extract
from tests.support.cases import mostly_long
from tests.support.command import fails, run, succeeds
from tests.support.faults import says
from tests.support.processes import is_gone
from tests.support.waiting import answers, node_states, wait_for

PRELUDE = """
import json, os, pathlib, subprocess, sys, time
rank = int(os.environ["RANK"])
def wait_for_gate(name="gate"):
    while not pathlib.Path(os.environ["GATES"], f"{os.environ['TORCHELASTIC_RUN_ID']}.{name}").exists():
        time.sleep(0.02)
"""
REPORT = "print(json.dumps({**os.environ, 'pid': os.getpid()})); wait_for_gate()"
SECRET = secrets.token_hex(8)


class User:
    """Submits Python source, which may wait at a gate."""

    def __init__(self, client, folder):
        self.client, self.jobs, self.gates, self.work = client, client.jobs, folder, folder / "work"
        self.work.mkdir()

    def submit(self, source="wait_for_gate()", **spec):
        command = ["python", "-c", PRELUDE + textwrap.dedent(source)]
        return self.jobs.submit(command, workdir=self.work, env={"GATES": str(self.gates)}, **spec)

    def open_gate(self, job, name="gate"):
        (self.gates / f"{job}.{name}").touch()

    def finish(self, job):
        self.open_gate(job)
        status = self.jobs.wait(job, 60)
        assert status.state == "succeeded", (status, list(self.jobs.logs(job)))
        return status

    def reports(self, job, count, restarts=0):
        """By rank, once each has printed its own."""

        def complete():
            lines = [line for line in self.jobs.logs(job) if line.rank >= 0 and line.restarts == restarts]
            return len(lines) == count and [json.loads(each.text) for each in sorted(lines, key=lambda each: each.rank)]

        return wait_for(complete)

    def wait_until(self, job, state, reason=""):
        return wait_for(lambda: (now := self.jobs.status(job)).state == state and reason in now.reason and now)

    def cancel_all(self):
        for job in reversed(self.jobs.list()):
            if not job.ended_at:
                self.jobs.cancel(job.name)


@pytest.fixture
def user(client, tmp_path):
    yield (made := User(client, tmp_path))
    made.cancel_all()


@pytest.fixture(scope="module")
def own():
    timing = {"heartbeat_interval": 0.25, "failure_timeout": 2, "settle_time": 1}
    leaky = ["env", *(f"{name}={SECRET}" for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "TENSORHERD_TOKEN"))]
    with LocalCluster([{"launcher": leaky}] * 3, coordinator=timing) as local:
        yield local


@pytest.fixture
def vandal(own, tmp_path):
    """On a cluster whose daemons may be stopped."""
    for daemon in own.workers.values():
        if daemon.process.poll() is not None:
            daemon.stop()
            daemon.start()
    with Client(own.token) as client:
        wait_for(lambda: list(node_states(client).values()) == ["available"] * 3)
        own.wait_for_workers()
        yield (made := User(client, tmp_path))
        made.cancel_all()


def is_dead(pid):
    try:
        return is_gone(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


@pytest.mark.long
def test_a_plain_gloo_script_runs_as_it_is(cluster, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))\n"
        "print(f'{total} of {dist.get_world_size()}')\n"
        "dist.destroy_process_group()\n"
    )
    flags = ["--nodes", 2, "--procs-per-node", 2, "--workdir", tmp_path, "--wait"]
    shown = succeeds("job", "submit", *flags, "--", "python", "train.py", token=cluster.token)
    assert {f"[{rank}] 10 of 4" for rank in range(4)} <= set(shown.splitlines())


def test_each_process_has_torchruns_variables_and_the_job_shows_in_status_and_metrics(cluster, user):
    job = user.submit(REPORT, nodes=2, procs_per_node=2)
    found = user.reports(job, 4)
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
    assert [[int(each[name]) for name in names] for each in found] == [
        [at, at % 2, at // 2, 4, 2, 0] for at in range(4)
    ]
    assert len({(each["MASTER_ADDR"], each["MASTER_PORT"]) for each in found}) == 1
    assert any(line.split()[:2] == [job, "running"] for line in succeeds("status", token=cluster.token).splitlines())
    asked = urllib.request.Request(f"{cluster.url}/metrics", headers={"Authorization": f"Bearer {cluster.token}"})
    with urllib.request.urlopen(asked) as reply:
        metrics = reply.read().decode()
    assert 'tensorherd_jobs{state="running"} 1' in metrics
    assert f'tensorherd_job_restarts_total{{name="{job}"}} 0' in metrics
    assert dict(user.finish(job).exit_codes) == dict.fromkeys(range(4), 0)


@pytest.mark.parametrize("repository", [True, False])
def test_what_git_ignores_is_not_sent(user, repository):
    data = secrets.token_hex()
    files = {".gitignore": "*.key\ndata/\n", "a.key": "", "data/b": "", "src/c.key": "", "src/d é.txt": data}
    for name, text in (files | {"run.sh": "#!/bin/sh\nfind . -type f | sort; cat src/*\n"}).items():
        (user.work / name).parent.mkdir(exist_ok=True)
        (user.work / name).write_text(text)
    (user.work / "run.sh").chmod(0o755)
    if repository:
        subprocess.run(["git", "init", "--quiet", user.work], check=True)
    user.finish(job := user.jobs.submit(["./run.sh"], workdir=user.work))
    assert [line.text for line in user.jobs.logs(job)] == ["./.gitignore", "./run.sh", "./src/d é.txt", data]


def test_a_folder_within_a_repository_goes_by_its_rules_or_is_refused(tmp_path):
    def sent(folder):
        with tarfile.open(fileobj=io.BytesIO(pack(str(tmp_path / folder)))) as archive:
            return archive.getnames()

    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    for name in ("mixed/a.key", "mixed/a.py", "keys/b.key", "scratch/c.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("*.key\nscratch/\n")
    assert [sent("mixed"), sent("keys"), sent("scratch")] == [["a.py"], [], ["c.py"]]
    (tmp_path / ".git" / "config").write_text("[")
    with pytest.raises(InvalidRequest, match="git cannot say"):
        sent("mixed")


def test_a_jobs_token_serves_only_for_training_and_only_while_it_runs(user):
    tensors, theirs, its = {"w": torch.randn(5)}, f"theirs-{secrets.token_hex(3)}", f"its-{secrets.token_hex(3)}"
    user.client.weights.publish(theirs, tensors)
    other, job = user.submit(), user.submit(REPORT)
    with Client(user.reports(job, 1)[0]["TENSORHERD_TOKEN"]) as inside:
        for forbidden in (
            lambda: inside.deploy("share:llama", name="stolen"),
            lambda: inside.jobs.submit(["true"], workdir=user.work),
            lambda: inside.jobs.cancel(other),
            lambda: list(inside.jobs.logs(other)),
            lambda: list(inside.events()),
            lambda: inside.create_token("stolen", "admin"),
            lambda: inside.weights.load("herd:job-files"),
            lambda: inside.weights.publish(theirs, tensors),
            lambda: inside.weights.remove(f"herd:{theirs}"),
        ):
            with pytest.raises(PermissionDenied):
                forbidden()
        assert other not in [each.name for each in inside.status().jobs]
        assert torch.equal(inside.weights.load(f"herd:{theirs}")["w"], tensors["w"])
        assert inside.weights.publish(its, tensors) == 1
        user.finish(job)
        with pytest.raises(Unauthenticated):
            inside.weights.publish(its, tensors)
    stranger = user.submit(REPORT, writes=[theirs])
    with Client(user.reports(stranger, 1)[0]["TENSORHERD_TOKEN"]) as inside:
        with pytest.raises(PermissionDenied, match=f"--writes {its}"):
            inside.weights.publish(its, tensors, keep=1)
        assert inside.weights.publish(theirs, tensors) == 2
    for name in (theirs, its):
        user.client.weights.remove(f"herd:{name}")


def test_logs_are_by_rank_and_can_be_followed_to_the_end(cluster, user):
    source = """
        print("first", rank)
        wait_for_gate()
        for number in range(3000):
            print(rank, number, file=sys.stderr)
        os.write(1, b"no newline \\xff")
    """
    job = user.submit(source, nodes=2)
    user.wait_until(job, "running")
    followed = user.jobs.logs(job, rank=1, follow=True)
    assert next(followed).text == "first 1"
    user.open_gate(job)
    rest = [*(f"1 {number}" for number in range(3000)), "no newline \ufffd"]
    assert [line.text for line in followed] == rest
    shown = succeeds("job", "logs", job, token=cluster.token).splitlines()
    assert ({"[0] first 0", "[1] first 1"} <= set(shown), len(shown)) == (True, 6004)
    with pytest.raises(InvalidRequest, match="has no rank 2; its last is 1"):
        list(user.jobs.logs(job, rank=2))


def test_apply_runs_a_declared_job_once_and_refuses_another_under_its_name(user):
    def apply(value, *others):
        job = {"name": "declared", "workdir": "work", "command": ["printenv", "WORD"], "env": {"WORD": value}}
        (file := user.gates / "jobs.yaml").write_text(json.dumps({"jobs": [*others, job]}))
        return user.client.apply(file)

    assert apply("first") == {"job declared": "created"}
    ran = user.jobs.wait("declared", 60)
    assert [line.text for line in user.jobs.logs("declared")] == ["first"]
    assert apply("first") == {"job declared": "unchanged"}
    with pytest.raises(AlreadyExists, match="declared is listed, and differs in env; give"):
        apply("second", {"name": "beside", "command": ["true"]})
    assert user.jobs.status("declared") == ran
    assert "beside" not in [each.name for each in user.jobs.list()]


def test_a_failure_stops_the_others_and_names_the_first_rank_and_its_code(cluster, user):
    source = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        wait_for_gate("go" if rank == 2 else "follow" if rank == 0 else "never")
        pathlib.Path(os.environ["GATES"], "fails.follow").touch()
        time.sleep(0.1 * (rank == 0))
        os._exit(7 if rank == 2 else 1)
    """
    user.open_gate("fails", "go")
    flags = ["--name", "fails", "--nodes", 3, "--workdir", user.work, "--env", f"GATES={user.gates}", "--wait"]
    done = run("job", "submit", *flags, "--", "python", "-c", PRELUDE + textwrap.dedent(source), token=cluster.token)
    status = user.jobs.status("fails")
    assert (done.returncode, status.state, status.failed_rank, status.restarts) == (7, "failed", 2, 0)
    assert f"fails has failed: rank 2 on {status.nodes[2]} exited with status 7" in done.stderr


def test_a_job_restarts_as_often_as_asked_in_the_same_folder(user):
    source = "print(len(os.listdir())); pathlib.Path(str(os.getpid())).touch(); os.kill(os.getpid(), 9)"
    status = user.jobs.wait(job := user.submit(source, max_restarts=1, on=["worker-2"]), 30)
    assert (status.state, status.restarts, status.exit_codes[0]) == ("failed", 1, -signal.SIGKILL)
    assert [(line.restarts, line.text) for line in user.jobs.logs(job)] == [(0, "0"), (1, "1")]


def test_jobs_start_whole_by_priority_and_a_large_one_is_not_overtaken(user):
    first = user.submit()
    user.wait_until(first, "running")
    large = user.submit("print('ran')", nodes=3)
    small = user.submit("pass")
    user.wait_until(small, "queued", f"behind {large}")
    urgent = user.submit("pass", priority=1)
    user.finish(urgent)
    assert (user.jobs.status(large).state, list(user.jobs.logs(large))) == ("queued", [])
    for job in (first, large, small):
        user.finish(job)
    starts = [event.subject for event in says(user.client, "starts on")]
    assert starts[-4:] == [first, urgent, large, small]


def test_a_job_that_cannot_fit_says_why_and_holds_up_no_other(user):
    wide, heavy = user.submit(nodes=4), user.submit(memory="900TiB")
    user.finish(user.submit("pass"))
    assert next(user.jobs.logs(wide, follow=True)).text.startswith(f"{wide} waits: it needs 4 workers")
    assert "; 0 have that" in user.jobs.status(heavy).reason


@pytest.mark.long
def test_a_deployment_cannot_have_the_memory_that_a_job_has(user):
    [device] = user.client.status().nodes[0].devices
    job = user.submit(on=["worker-1"], memory=int(0.6 * device.memory_bytes))
    user.wait_until(job, "running")
    with pytest.raises(DoesNotFit):  # The cache takes 1,536 bytes a token.
        user.client.deploy("share:llama", nodes=["worker-1"], kv_tokens=int(0.55 * device.memory_bytes / 1536))


def test_cancel_leaves_no_process_even_one_that_is_detached_and_deaf(user):
    source = """
        command = ["sh", "-c", "trap '' TERM; sleep 600 & echo $!"]
        detached = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        print(json.dumps([os.getpid(), int(detached.stdout.readline())]))
        wait_for_gate()
    """
    job = user.submit(source, nodes=2)
    processes = [pid for report in user.reports(job, 2) for pid in report]
    assert not any(map(is_dead, processes))
    user.jobs.cancel(job)
    assert all(map(is_dead, processes))
    assert user.jobs.status(job).state == "cancelled"


@pytest.mark.parametrize("killed", mostly_long([([1],), ([0],), ([0, 1],)], ([1],)), ids=str)
def test_no_process_outlives_a_kill_of_its_warden_and_the_job_starts_again(user, killed):
    source = """
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(json.dumps([os.getpid(), child.pid]))
        wait_for_gate()
    """
    [[rank, child]] = user.reports(job := user.submit(source), 1)
    wardens = [psutil.Process(rank).parents()[at] for at in killed]
    assert all("tensorherd.worker.jobs.warden" in each.cmdline() for each in wardens)
    for signalled in (signal.SIGSTOP, signal.SIGKILL):
        for each in wardens:
            each.send_signal(signalled)
    if len(killed) == 2:
        os.kill(child, signal.SIGKILL)
    user.reports(job, 1, restarts=1)
    assert (is_dead(rank), is_dead(child)) == (True, True)


def test_a_submission_whose_files_are_pushed_out_sends_them_again_and_no_other_does(user, monkeypatch):
    call, submitted = user.client.connection.call, []

    def overtaken(method, request, **options):
        if method == "Submit":
            if not submitted:
                user.client.weights.publish("job-files", {"other": torch.randn(3)})
            submitted.append(request.files.revision)
        return call(method, request, **options)

    monkeypatch.setattr(user.client.connection, "call", overtaken)
    user.submit(nodes=4)
    assert len(submitted) == len({*submitted}) == 2
    with pytest.raises(NotFound):
        user.submit(on=["files"])
    assert len(submitted) == 3


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from(["write", "restart", "read"]), st.integers(1, 30)), max_size=12))
def test_a_reader_of_a_log_gets_every_line_once_or_is_told_of_the_gap(turns):
    with tempfile.TemporaryDirectory() as name, mock.patch.multiple(logs, FILE_BYTES=30, BATCH_BYTES=10):
        writer, written, cursor, seen = logs.LogWriter(folder := Path(name), 0), 0, 0, []
        for turn, count in [*turns, ("read", 1000)]:
            writer = logs.LogWriter(folder, 0) if turn == "restart" else writer
            if turn == "write":
                for number in range(written, written := written + count):
                    writer.write(0, b"%d\n" % number)
            for lines, after in itertools.islice(logs.read(folder, cursor), count * (turn == "read")):
                seen, cursor = seen + [int(text) if rank == 0 else None for _, rank, text in lines], after
        assert len(list(folder.iterdir())) <= logs.KEPT_FILES
    numbers = [each for each in seen if each is not None]
    gaps = [late for early, late in itertools.pairwise([-1, *numbers]) if late != early + 1]
    assert numbers == sorted({*numbers}) and [-1, *numbers][-1] == written - 1
    assert gaps == [late for early, late in itertools.pairwise(seen) if early is None and late is not None]


@pytest.mark.parametrize(("minutes", "first"), [(19, "urgent"), (20, "patient")])
def test_a_priority_grows_by_one_in_ten_minutes_of_waiting(minutes, first):
    state = ClusterState(CoordinatorSettings())
    for name, priority, since in (("urgent", 2, 60 * minutes), ("patient", 0, 0)):
        spec = JobSpec(command=["true"], name=name, priority=priority).to_struct()
        state.apply(f"job/{name}", JobRecord(id=name, spec=spec, state="queued", submitted_at=since), 0)
    assert queue.waiting(state, 60 * minutes)[0].spec.name == first


def test_a_mistake_is_named_and_starts_nothing(cluster, user):
    status = user.jobs.wait(user.jobs.submit(["pyhton"], workdir=user.work, nodes=2), 30)
    assert (status.state, "there is no program 'pyhton'" in status.reason) == ("failed", True)
    name = user.submit(nodes=4)
    for error, spec in [
        (AlreadyExists, {"name": name}),
        (NotFound, {"on": ["worker-9"]}),
        (InvalidRequest, {"nodes": "3:2"}),
        (InvalidRequest, {"placement": "frist-fit"}),
    ]:
        with pytest.raises(error):
            user.submit(**spec)
    (user.work / "outside").symlink_to(user.gates)
    with pytest.raises(InvalidRequest, match="outside"):
        user.submit()
    assert "no job" in fails("job", "logs", "absent", token=cluster.token)


@pytest.mark.long
def test_none_of_the_workers_secrets_is_in_a_jobs_environment(own, vandal):
    [variables] = vandal.reports(vandal.submit(REPORT), 1)
    assert SECRET in psutil.Process(own.workers["worker-1"].process.pid).environ().values()
    assert (SECRET in str(variables), own.token in str(variables)) == (False, False)


@pytest.mark.long
@pytest.mark.parametrize(("nodes", "before"), [("2", 2), ("2:3", 3)])
def test_a_job_whose_host_dies_restarts_elsewhere_or_on_fewer_nodes(own, vandal, nodes, before):
    job = vandal.submit(REPORT, nodes=nodes)
    old, victim = vandal.reports(job, before), vandal.jobs.status(job).nodes[1]
    own.workers[victim].process.kill()
    new = vandal.reports(job, 2, restarts=1)
    assert [(each["WORLD_SIZE"], each["TORCHELASTIC_RESTART_COUNT"]) for each in new] == [("2", "1")] * 2
    assert all(is_dead(each["pid"]) for each in old)
    status = vandal.jobs.status(job)
    assert (status.failed_rank, status.reason) == (1, f"rank 1 was lost with {victim}")
    assert victim not in vandal.finish(job).nodes


@pytest.mark.long
def test_a_job_that_restarts_keeps_its_workers_from_those_that_wait(vandal):
    source = """
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("{}")
        wait_for_gate("fail" if rank == 0 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else "gate")
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    job = vandal.submit(source, nodes=3, max_restarts=1)
    vandal.reports(job, 3)
    waiting = vandal.submit()
    vandal.open_gate(job, "fail")
    vandal.reports(job, 3, restarts=1)
    assert vandal.jobs.status(waiting).state == "queued"


@pytest.mark.long
def test_a_rank_that_is_cut_off_commits_nothing_and_is_stopped_on_its_return(own, vandal):
    job, tensors = vandal.submit(REPORT), {"w": torch.randn(5)}
    [old], agent = vandal.reports(job, 1), own.workers[vandal.jobs.status(job).nodes[0]].process
    with Client(old["TENSORHERD_TOKEN"]) as stale:
        assert stale.weights.publish("fenced", tensors) == 1
        with stale.weights.uploading(PublicationSpec(name="fenced")) as upload:
            written = upload.run(StateDict({"w": torch.randn(5)}, {}), {}, lambda *_: None)
            agent.send_signal(signal.SIGSTOP)
            try:
                [new] = vandal.reports(job, 1, restarts=1)
                assert not is_dead(old["pid"])
                for late in (lambda: stale.weights.commit(written), lambda: stale.weights.publish("fenced", tensors)):
                    with pytest.raises(Unauthenticated, match="its job has moved on"):
                        late()
            finally:
                agent.send_signal(signal.SIGCONT)
    wait_for(lambda: is_dead(old["pid"]))
    with Client(new["TENSORHERD_TOKEN"]) as current:
        assert current.weights.publish("fenced", tensors) == 2


@pytest.mark.long
def test_jobs_and_their_queue_logs_and_tokens_outlive_the_coordinator(own, vandal):
    job = vandal.submit(f"{REPORT}; print('last')", nodes=2)
    [first, _], ends = vandal.reports(job, 2), vandal.submit(REPORT)
    [ending] = vandal.reports(ends, 1)
    queued, followed = vandal.submit(REPORT, nodes="1:3", priority=-1), vandal.jobs.logs(job, rank=0, follow=True)
    next(followed)
    own.coordinator.process.kill()
    own.coordinator.stop()
    vandal.open_gate(ends)
    wait_for(lambda: is_dead(ending["pid"]))
    own.coordinator.start()
    wait_for(lambda: answers(vandal.client))
    vandal.finish(ends)
    with Client(first["TENSORHERD_TOKEN"]) as inside:
        assert inside.weights.publish("outlives", {"w": torch.randn(5)}) == 1
    assert vandal.finish(job).restarts == 0
    assert [line.text for line in followed if line.rank == 0] == ["last"]
    vandal.finish(queued)


@pytest.mark.long
def test_a_worker_that_stops_hands_its_job_on(own, vandal):
    job = vandal.submit(REPORT, max_restarts=0)
    [old], [leaver] = vandal.reports(job, 1), vandal.jobs.status(job).nodes
    own.workers[leaver].process.terminate()
    assert own.workers[leaver].process.wait(30) == 0
    assert is_dead(old["pid"])
    assert vandal.finish(job).nodes != [leaver]


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_worker_runs_jobs_as_another_user_who_cannot_read_its_files(tmp_path):
    with (
        tempfile.TemporaryDirectory() as jobs,
        LocalCluster(1, job_user="nobody", job_dir=jobs) as local,
        Client(local.token) as client,
    ):
        script = f"id -u; touch made && echo writes; ls {local.workers['worker-1'].dir} 2>/dev/null || echo barred"
        job = client.jobs.submit(["sh", "-c", script], workdir=tmp_path)
        lines = [line.text for line in client.jobs.logs(job, follow=True) if line.rank == 0]
        assert lines == [str(pwd.getpwnam("nobody").pw_uid), "writes", "barred"]


@pytest.mark.long
def test_two_jobs_on_one_worker_are_given_different_ports(tmp_path):
    listen = f"127.0.0.1:{check_free('127.0.0.1', range(23100, 23200))}"
    with LocalCluster(1, listen=listen, threads=2) as local, Client(local.token) as client:
        user = User(client, tmp_path)
        jobs = [user.submit(REPORT) for _ in range(2)]
        assert len({user.reports(job, 1)[0]["MASTER_PORT"] for job in jobs}) == 2


def test_the_async_client_submits_a_job_and_waits_for_it(cluster, tmp_path):
    async def calls():
        async with AsyncClient(cluster.token) as client:
            return await client.jobs.wait(await client.jobs.submit(["sh", "-c", "exit 3"], workdir=tmp_path))

    status = asyncio.run(calls())
    assert (status.state, dict(status.exit_codes)) == ("failed", {0: 3})


@pytest.mark.parametrize(
    "members",
    [[("../out", "")], [("/abs", "")], [("a", ".."), ("a/out", "x")], [("a", "b/.."), ("b", ".")], [("a", "/")]],
)
def test_an_archive_writes_and_links_nothing_outside_its_folder(tmp_path, members):
    with tarfile.open(tmp_path / "tar", "w") as archive:
        for name, link in members:
            entry = tarfile.TarInfo(name.replace("/abs", str(tmp_path / "abs")))
            entry.type, entry.linkname = tarfile.SYMTYPE if link else tarfile.REGTYPE, link
            archive.addfile(entry)
    (tmp_path / "work").mkdir()
    with tarfile.open(tmp_path / "tar") as archive, pytest.raises(BadData, match="outside the job's folder"):
        extract(archive, tmp_path / "work")
    assert {each.name for each in tmp_path.iterdir()} == {"tar", "work"}

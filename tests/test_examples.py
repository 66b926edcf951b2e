"""The examples and the docs, as a reader would use them."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensorherd import Client
from tensorherd.tokens import Token
from tests.support.command import TENSORHERD
from tests.support.models import SMOL

ROOT = Path(__file__).parent.parent
EXAMPLES, PAGES = ROOT / "examples", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.fixture(scope="module")
def applied(cluster):
    with Client(cluster.token) as client, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORHERD_TOKEN", cluster.token)
        assert client.apply(EXAMPLES / "deployments.yaml") == {"smol": "created", "gpt2": "created"}
        yield client
        for name in ("smol", "gpt2"):
            client.undeploy(name)


def test_the_declared_deployments_answer_and_a_second_apply_changes_nothing(applied):
    assert set(applied.apply(EXAMPLES / "deployments.yaml").values()) == {"unchanged"}
    assert "Paris" in applied.model("smol").generate("The capital of France is", max_tokens=4, temperature=0).text


def test_the_described_cluster_is_planned_for_without_its_distant_host(applied):
    plan = applied.plan(SMOL, cluster=EXAMPLES / "cluster.yaml", goal="throughput")
    assert ("desk" in {shard.node for shard in plan.replicas[0].shards}, plan.left_out[-1].node) == (True, "cabin")


@pytest.mark.parametrize(("name", "said"), [("openai_api.py", "Paris"), ("weights.py", "is unchanged: True")])
def test_an_example_runs_against_the_cluster_that_the_user_is_logged_in_to(applied, capsys, name, said):
    runpy.run_path(EXAMPLES / name)
    assert said in capsys.readouterr().out


def test_the_demo_answers():
    assert "Paris" in subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True)


def test_every_example_is_short_and_named_by_a_test():
    tests = "".join(each.read_text() for each in ROOT.glob("tests/test_*.py"))
    for file in (each for each in EXAMPLES.rglob("*") if each.suffix in (".py", ".yaml")):
        assert len(file.read_text().splitlines()) <= 60
        assert f'"{file.name}"' in tests


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_calls_the_service_as_the_docs_show(applied, cluster, tmp_path):
    script = (ROOT / "docs/access.md").read_text().partition("## Calling the service with grpcurl")[2].split("```")[1]
    script = script.removeprefix("sh").replace("127.0.0.1:7450", str(Token.parse(cluster.token).addresses[0]))
    environment = os.environ | {"PATH": f"{TENSORHERD.parent}:{os.environ['PATH']}"}
    shown = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)
    assert all(words in shown for words in ("tensorherd.v1.Inference\n", "SERVING", '"name": "smol"', "Paris"))


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            found = page.parent / target if target else page
            assert found.exists(), (page.name, target)
            assert not anchor or anchor in anchors(found), (page.name, target, anchor)

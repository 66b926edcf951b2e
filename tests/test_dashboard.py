"""The dashboard in Chromium. SCREENSHOTS names a folder in which to keep what it looked like."""

import copy
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tensorherd import Client, LocalCluster
from tests.support.scripted import MARKUP, save_scripted
from tests.support.waiting import shards

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        expect.set_options(timeout=30_000)
        yield browser.new_page()
        browser.close()


def look(page, name):
    """Nothing may stick out sideways, on a desk or on a phone."""
    for shape, width in (("narrow", 380), ("wide", 1280)):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            page.wait_for_timeout(1200)
            page.screenshot(path=f"{folder}/{name}-{shape}.png", full_page=True)


def thirty_hosts(status):
    [deployment], node = status["deployments"], next(each for each in status["nodes"] if each["state"] != "offline")
    names = [f"rack-{at // 10}-host-{at}" + "-with-a-very-long-name" * (at == 7) for at in range(30)]
    status["nodes"] = [
        node | {"name": name, "state": "failed" if name.endswith("29") else "available"} for name in names
    ]
    status["deployments"] = [copy.deepcopy(deployment) | {"name": name} for name in ("large", "small")]
    for each, hosts in zip(status["deployments"], (names[:16], names[18:22]), strict=True):
        [shard, *_] = each["replicas"][0]["shards"]
        each["replicas"][0]["shards"] = [
            shard | {"node": host, "layers": [5 * at, 5 * at + 5]} for at, host in enumerate(hosts)
        ]
    return status


def test_it_follows_a_cluster_from_empty_through_a_failover_and_shows_text_as_text(page, tmp_path):
    save_scripted(tmp_path / "scripted")
    template = tmp_path / "scripted/chat_template.jinja"
    template.write_text(template.read_text().replace("elif markup", "elif 'markup' in messages[-1].content"))
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", errors.append)
    with LocalCluster(0, share=tmp_path) as cluster, Client(cluster.token) as client:
        page.goto(url := cluster.url)
        for token, shown in (("th1_wrong", "damaged"), (cluster.token, "No worker has joined")):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Open").click()
            expect(page.locator("body")).to_contain_text(shown)
        look(page, "empty")

        cluster.add_worker(wait=False, threads=1, zone=MARKUP)
        cluster.add_worker(threads=1)
        model = client.deploy("share:scripted", stages=2)
        expect(page.locator(".stage.ready")).to_have_count(2)
        expect(page.locator("#links path")).to_have_count(1)
        page.get_by_label("Message").fill("Some <i>markup</i>")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#talk p")).to_have_text(["Some <i>markup</i>", MARKUP])
        expect(page.locator("#hosts")).to_contain_text(MARKUP)
        assert (page.title(), page.locator("img, #talk b, #talk i").count()) == ("tensorherd", 0)

        cluster.workers[lost := shards(model)[1].node].process.kill()
        expect(page.locator(".host.offline, .host.failed")).to_contain_text(lost)
        expect(page.locator(".stage.ready")).to_contain_text(["0\u20131"])
        expect(page.locator("#events")).to_contain_text("is offline")
        look(page, "failover")

        page.route("**/api/status", lambda route: route.fulfill(json=thirty_hosts(route.fetch().json())))
        expect(page.locator(".host")).to_have_count(30)
        look(page, "thirty")
        page.unroute_all(behavior="wait")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    assert not errors and all(each.startswith(url) for each in asked)

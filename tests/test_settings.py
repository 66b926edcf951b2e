import time
from pathlib import Path

import pytest

from tensorherd import ConfigError, InvalidRequest
from tensorherd.client.applying import read_declaration
from tensorherd.client.planning import read_description
from tensorherd.descriptions import ClusterDescription
from tensorherd.settings import CoordinatorSettings, WorkerSettings

CONFIG = "name: garage\nmemory:\n  cpu: 2 GB\n  CUDA:0: 20GiB\nlabel:\n  rack: 007\nzone: no\nconnect-timeout: 500ms\n"
NAMES = ["no", "yes", "Off", "true", "null", "NULL", "1.10", "007", "1e3", "0x1F", "1_000", "2024-01-02"]
DECLARED = """
deployments:
  - name: NAME
    model: org/model
    nodes: [NAME]
    zones: NAME
    Max-Context: null
    balancing: weighted
    Node-Weights: {NAME: 2}
    shards: [{layers: 0-3, node: NAME}]
    towers: {Vision: {Labels: {NAME: NAME}}}
jobs:
  - {name: NAME, on: NAME, command: [echo, NAME], env: {Aa: NAME, AA: ~}}
"""
DESCRIBED = """
hosts:
  - name: NAME
    zone: NAME
    Disk-Bandwidth: 1 GB/s
    labels: {Disk-Bandwidth: NAME}
    devices: [{memory: 1G, bandwidth: 1 GB/s, flops: 1t}]
links: [{between: [NAME, ~]}]
"""


@pytest.fixture
def load(tmp_path):
    def loaded(content, flags=None, environment=None):
        (tmp_path / "w.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return WorkerSettings.load(flags or {}, tmp_path / "w.yaml", environment or {})

    return loaded


def test_values_stay_as_written(load):
    settings = load(CONFIG)
    assert settings.memory == {"cpu": 2 * 10**9, "cuda:0": 20 * 2**30}
    assert (settings.label, settings.zone, settings.connect_timeout) == ({"rack": "007"}, "no", 0.5)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_yaml_would_take_for_something_else_stays_that_name(load, name):
    settings = load(f"name: {name}\nzone: {name}\nlabel:\n  {name}: {name}")
    assert (settings.name, settings.zone, settings.label) == (name, name, {name: name})


@pytest.mark.parametrize("name", NAMES)
def test_it_does_so_in_deployments_jobs_and_described_hosts_and_as_they_travel(tmp_path, name):
    (file := tmp_path / "f.yaml").write_text(DECLARED.replace("NAME", name))
    [deployment], [job] = ([type(each).from_struct(each.to_struct()) for each in it] for it in read_declaration(file))
    assert (deployment.name, deployment.nodes, deployment.zones) == (name, [name], [name])
    assert (deployment.node_weights, deployment.towers["vision"].labels) == ({name: 2}, {name: name})
    assert (deployment.shards, deployment.max_context) == ([f"0-3@{name}"], None)
    assert (job.name, job.on, job.command, job.env) == (name, [name], ["echo", name], {"Aa": name, "AA": "~"})
    file.write_text(DESCRIBED.replace("NAME", name))
    described = ClusterDescription.from_struct(read_description(file).to_struct())
    assert (described.hosts[0].name, described.hosts[0].zone, described.links[0].between) == (name, name, [name, "~"])
    assert (described.hosts[0].disk_bandwidth, described.hosts[0].labels) == (1e9, {"Disk-Bandwidth": name})


def test_null_leaves_out_what_is_no_name_and_so_does_the_null_of_json(load):
    assert load("share: ~\nthreads: null\nlabel: NULL\njoin: null\nzone:\ndevice: null") == load("")
    assert load('{"name": null, "zone": "null"}') == load("zone: null")


def test_a_key_is_a_duplicate_in_any_spelling_at_any_depth(tmp_path):
    (file := tmp_path / "f.yaml").write_text("deployments:\n- model: a/b\n  max_batch: 1\n  Max-Batch: 2")
    with pytest.raises(InvalidRequest, match=r"f\.yaml, line 4: the key 'max_batch' appears twice"):
        read_declaration(file)


@pytest.mark.parametrize(
    "saved",
    [
        *map(CONFIG.encode, ("utf-8-sig", "utf-16")),
        *(CONFIG.replace("\n", end) for end in ("\r\n", "\r", " \t\n", "\t# why\n")),
        CONFIG.replace("name", "Name"),
        CONFIG.replace(": ", ":\t"),
        f"---\n{CONFIG}---\n",
    ],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(CONFIG)


def test_flags_win_over_variables_which_win_over_the_file(load):
    settings = load(CONFIG, {"name": "flag"}, {"TENSORHERD_NAME": "variable", "TENSORHERD_ZONE": "variable"})
    assert (settings.name, settings.zone, settings.label) == ("flag", "variable", {"rack": "007"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("zone: a\nmemroy: 2G", r"w.yaml, line 2: unknown key 'memroy'; did you mean 'memory'\?"),
        ("name: a\nName: b", "line 2: the key 'name' appears twice"),
        ("\nmemory: plenty", "line 2: memory: 'plenty' is not a size"),
        ("device: [tpu]", "'tpu' is not cpu, cuda:N or mps"),
        ("name: ../x", "is not a name"),
        ("dir: ~nobody-here/a", "line 1: dir: ~nobody-here is no user's home"),
        ("- a", "key: value"),
        ("label:\n\track: 1", "line 2: it is indented with a tab"),
        ("name: a\nzone: caf\xe9".encode("latin-1"), "w.yaml: line 2 is not UTF-8"),
        ("name: a\nzone: é\x1a", r"line 2: control characters are not allowed \(U\+001A\)"),
        ("zone:\xa0a\nname: b", "line 1: it has a no-break space"),
        ('zone: "a\nname: b\n', "quoted scalar from line 1"),
        ("zone: a\n---\nname: b", "line 3: a second document"),
        ("# é\r\nzone: @home", "line 2: text that starts with '@' must be in quotes"),
        ("zone: !secret a", "line 1: tags are not supported"),
        ("zone: a\nmemroy:", "line 2: unknown key 'memroy'"),
        ("label:\n  a: 1\n  a: 2", "line 3: the key 'a' appears twice"),
        ("label: a=1,a=2", "line 1: label: a key appears twice"),
        ("\nmemory: {cuda: 1G, CUDA:0: 2G}", "line 2: memory: a key appears twice"),
        ("label:\n  a: 1\n  B-b:", "line 3: B-b has no value"),
        ("label:\n  a: 1\n  B-b: [1]", "line 3: label: Input should be a valid string"),
        ("a: &a [x, x]\nb: [*a, *a]", "aliases"),
        ("a: " + "[" * 20 + "]" * 20, "nested more than 16 deep"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_mistake_is_named_quickly_with_its_place(load, content, message):
    start = time.process_time()
    with pytest.raises(ConfigError, match=message):
        load(content)
    assert time.process_time() - start < 2


@pytest.mark.parametrize("content", ['join: "{}', "name: {}", "{}: a", "memory: 1G\n  {}", "label: {{{0}: a, {0}: b}}"])
def test_a_mistake_never_quotes_a_token(load, content):
    with pytest.raises(ConfigError, match="line") as raised:
        load(content.format("th1_" + "secret-" * 12))
    assert "secret" not in str(raised.value)


def test_a_bad_variable_is_named():
    with pytest.raises(ConfigError, match="TENSORHERD_FAILURE_TIMEOUT"):
        CoordinatorSettings.load({}, None, {"TENSORHERD_FAILURE_TIMEOUT": "soon"})


def test_the_example_files_load():
    deploy = Path(__file__).parent.parent / "deploy"
    assert CoordinatorSettings.load({}, deploy / "coordinator.yaml", {}).failure_timeout == 5
    assert WorkerSettings.load({}, deploy / "worker.yaml", {}).port_range[0] == 7451

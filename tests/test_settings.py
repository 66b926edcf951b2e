import time
from pathlib import Path

import pytest

from tensorherd import ConfigError
from tensorherd.settings import CoordinatorSettings, WorkerSettings

CONFIG = "name: garage\nmemory:\n  cpu: 2 GB\n  CUDA:0: 20GiB\nlabel:\n  rack: 007\nzone: no\nconnect-timeout: 500ms\n"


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
    assert load("name: 1.10").name == "1.10"


@pytest.mark.parametrize(
    "saved",
    [CONFIG.encode("utf-8-sig"), CONFIG.encode("utf-16"), CONFIG.replace("\n", "\r\n"), CONFIG.replace("name", "Name")],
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
        ("- a", "key: value"),
        ("label:\n\track: 1", "line 2"),
        ("zone: caf\xe9".encode("latin-1"), "not UTF-8"),
        ("a: &a [x, x]\nb: [*a, *a]", "aliases"),
        ("a: " + "[" * 5000, "nested"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_mistake_is_named_quickly_with_its_place(load, content, message):
    start = time.process_time()
    with pytest.raises(ConfigError, match=message):
        load(content)
    assert time.process_time() - start < 2


def test_a_syntax_error_does_not_quote_a_secret(load):
    with pytest.raises(ConfigError) as raised:
        load('join: "th1_secret')
    assert "th1_secret" not in str(raised.value)


def test_a_bad_variable_is_named():
    with pytest.raises(ConfigError, match="TENSORHERD_FAILURE_TIMEOUT"):
        CoordinatorSettings.load({}, None, {"TENSORHERD_FAILURE_TIMEOUT": "soon"})


def test_the_example_files_load():
    deploy = Path(__file__).parent.parent / "deploy"
    assert CoordinatorSettings.load({}, deploy / "coordinator.yaml", {}).failure_timeout == 5
    assert WorkerSettings.load({}, deploy / "worker.yaml", {}).port_range[0] == 7451

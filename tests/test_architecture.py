import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/architecture.md").read_text()


def test_every_path_on_the_architecture_page_exists():
    paths = re.findall(r"`([\w.]+/[\w./]*|\w+\.py)`", PAGE)
    links = [f"docs/{each}" for each in re.findall(r"\]\(([\w.]+)", PAGE)]
    assert len(paths) > 40
    assert [each for each in paths + links if not (ROOT / each).exists()] == []


def test_every_name_that_it_sends_a_contributor_to_is_in_the_file_that_it_names():
    places = re.findall(r"`(\w+)` (?:in|of) `([\w/]+\.py)`", PAGE)
    assert len(places) > 5
    assert [(name, path) for name, path in places if not re.search(rf"\b{name}\b", (ROOT / path).read_text())] == []

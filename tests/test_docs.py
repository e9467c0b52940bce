"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from flytekitplugins.distributed.runtime.protocol.messages import Message
from tests.rigs.commands import ROOT, python, run, write

PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")),
    *sorted((ROOT / "docs").glob("*.md")),
]
SAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, source in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
]


@pytest.mark.parametrize("source", SAMPLES)
@pytest.mark.slow
def test_a_sample_runs(source, tmp_path):
    python(tmp_path / "sample.py", source, cwd=tmp_path, code=0)


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_says(tmp_path):
    write(tmp_path / "train.py", SAMPLES[0].values[0])
    assert run("pyflyte", "run", "train.py", "train", cwd=tmp_path).endswith("\n1.0\n")


def test_every_recipe_has_a_program_that_asserts_its_result():
    recipes = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")[1:]
    assert len(recipes) >= 10
    assert [each.partition("\n")[0] for each in recipes if not re.search(r"(?s)```python.*assert .*```", each)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_architecture_page_has_every_message():
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert [each.__name__ for each in Message.__subclasses__() if f"`{each.__name__}`" not in page] == []


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[3:])

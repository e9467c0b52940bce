"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
from unittest import mock

import pytest

from tests.rigs.commands import ROOT, python, run, write

pytestmark = pytest.mark.usefixtures("short_exits")

PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")),
    *sorted((ROOT / "docs").rglob("*.md")),
]
SAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, source in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [{"FLYTE_DISTRIBUTED_LOCAL": "2x1"}, pytest.param({}, marks=pytest.mark.soak)], ids=["smaller", "as written"]
)
def test_the_readmes_example_prints_what_it_says(env, tmp_path):
    write(tmp_path / "train.py", SAMPLES[0].values[0])
    assert run("pyflyte", "run", "train.py", "train", cwd=tmp_path, env=env).endswith("\n1.0\n")


@pytest.mark.slow
@pytest.mark.parametrize("source", SAMPLES[1:])
def test_a_sample_runs(source, tmp_path, monkeypatch):
    """Most run in this process, whose fork servers are warm. The others' libraries would change it for later tests."""
    monkeypatch.chdir(tmp_path)
    if re.search(r"^import (flyte|jax|mlflow)$", source, re.MULTILINE):
        python(tmp_path / "sample.py", source)
        return
    if "torch.optim" in source:
        import torch._dynamo  # noqa: F401  (The server then imports it too, in place of each rank.)
    with mock.patch.dict(os.environ):
        runpy.run_path(str(write(tmp_path / "sample.py", source)), run_name="__main__")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"

import json
import re
from html import unescape
from xml.etree import ElementTree

import pytest
from flytekit.deck.deck import get_deck_template
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.stragglers import step_times
from flytekitplugins.distributed.monitor.timeline import Progress
from flytekitplugins.distributed.task.deck import render
from tests.monitor.browser import chromium
from tests.monitor.histories import trained

MARKUP = """</pre><img src=x onerror="document.title='ran'"><script>'&amp;$x"""


def parsed(history):
    """The page is regular enough to be XML, so parsing it also shows that every tag is closed."""
    html = render(history, "train").replace("<br>", "<br/>").replace("&times;", "x").replace("&middot;", ".")
    return ElementTree.fromstring(f"<page>{html}</page>")


def texts(page, css_class):
    return ["".join(element.itertext()) for element in page.findall(f".//*[@class='{css_class}']")]


def paced(*seconds, work=None):
    history = History()
    history.started(0, ["a"] * len(seconds))
    for rank, each in enumerate(seconds):
        metrics = {"work_seconds": work[rank]} if work and rank in work else {}
        history.progressed(rank, Progress(1, None, [(0, metrics)]))
        history.progressed(rank, Progress(10, each * 10, [(10, metrics)]))
    return history


@pytest.mark.parametrize(
    ("history", "stragglers"),
    [
        pytest.param(paced(0.1, 0.11, 0.12, 0.1), (), id="even"),
        pytest.param(paced(0.1, 0.2, 0.1, 0.3, 0.1), (3, 1), id="slowest first"),
        pytest.param(paced(0.1, 0.2), (1,), id="one of two"),
        pytest.param(paced(0.0001, 0.0005), (), id="noise"),
        pytest.param(paced(0.3, 0.3, 0.3), (), id="tied by a collective"),
        pytest.param(paced(0.3, 0.3, 0.3, work={0: 0.1, 1: 0.29, 2: 0.1}), (1,), id="tied, with their own figures"),
        pytest.param(paced(0.1, 0.1, 0.3, work={0: 0.05}), (2,), id="one rank's own figure compares with nothing"),
        pytest.param(History(), (), id="no reports"),
    ],
)
def test_stragglers(history, stragglers):
    assert step_times(history.snapshot()).stragglers == stragglers


def test_a_failed_job_shows_its_cause_and_a_restarted_one_only_lists_it():
    history = trained(2, 2, slow=[1])
    history.failed(0, 3, "rank 3 on worker-1 hangs\nrank 3:\n  load()\nranks 0-2:\n  all_reduce()")
    page = parsed(history)
    assert texts(page, "cause") == ["rank 3 on worker-1 hangsrank 3:\n  load()\nranks 0-2:\n  all_reduce()"]
    assert (texts(page, "rank blamed"), texts(page, "rank slow")) == (["3"], ["1"])

    history.started(1, ["worker-0", "worker-0"])
    history.finished(True)
    page = parsed(history)
    assert texts(page, "cause") == texts(page, "rank blamed") == []
    assert texts(page, "bad") == ["The ranks failed after step 400; restarted"]
    text = "".join(page.itertext())
    assert "all_reduce()" in text
    assert "s3://bucket/checkpoints/400" in text
    assert "rank 3 finished step 400" in text


def test_a_large_job_unfolds_only_the_ranks_that_stand_out_and_holds_all():
    history = trained(64, 8, slow=[300], batches=3)
    history.failed(0, 77, "rank 77 on worker-9 was killed")
    page = parsed(history)
    assert [b.text for b in page.findall("div/div[@class='lines']/div/b")] == ["rank 77", "rank 300", "rank 0"]
    assert len(page.findall(".//div[@class='lines']/div")) == len(page.findall(".//rect")) == 512
    assert [title.partition(":")[0] for title in texts(page, "slow")] == ["rank 300"]


def test_a_job_that_never_started_shows_who_was_missing():
    history = History()
    history.joining(1, 2)
    assert "1 of 2" in texts(parsed(history), "tiles")[0]
    history.failed(0, None, "host 1 did not join")
    history.finished(False)
    assert texts(parsed(history), "cause") == ["host 1 did not join"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 11), st.floats(), st.floats(), st.floats(), st.floats()), max_size=40))
def test_any_numbers_are_drawn_inside_the_charts(reports):
    history = paced(*[0.1] * 12)
    for rank, elapsed, step, loss, work in reports:
        history.progressed(rank, Progress(1, elapsed, [(step, {"loss": loss, "work_seconds": work})]))
    for chart in parsed(history).iter("svg"):
        _, _, width, height = map(float, chart.get("viewBox").split())
        for shape in chart.iterfind("*[@points]"):
            for pair in shape.get("points").split():
                x, y = map(float, pair.split(","))
                assert 0 <= x <= width
                assert 0 <= y <= height


MEASURE = """<script>
const page = document.querySelector(".fd"), all = query => [...page.querySelectorAll(query)];
document.body.dataset.seen = JSON.stringify({
  title: document.title,
  foreign: all("img, script, link, iframe, [src], [href]").length,
  text: page.textContent,
  curves: all("polyline").map(line => line.getBoundingClientRect().width),
  straggler: all("rect.slow").map(bar => [bar.getBoundingClientRect().width, getComputedStyle(bar).fill]),
  height: page.offsetHeight,
  overflow: document.documentElement.scrollWidth - innerWidth,
});
</script>"""


@pytest.mark.slow
def test_a_browser_with_no_network_draws_512_ranks_and_shows_markup_as_text(tmp_path):
    history = trained(64, 8, slow=[300], batches=3)
    history.started(0, [f"worker-{rank // 8}" if rank >= 8 else f"host {MARKUP}" for rank in range(512)])
    history.progressed(0, Progress(1, None, [(40, {f"metric {MARKUP}": 1.0})]))
    history.printed(0, [f"line {MARKUP}"])
    history.checkpointed(30, f"uri {MARKUP}")
    history.failed(0, 0, f"cause {MARKUP}\ntrace {MARKUP}")
    fragment = render(history, f"task {MARKUP}")
    assert not re.search(r"url\(|@import|https?:", fragment)
    page = tmp_path / "deck.html"
    deck = get_deck_template().substitute(NAV_HTML="<li>Distributed</li>", BODY_HTML=f"<div>{fragment}</div>")
    page.write_text(deck + MEASURE, encoding="utf-8")

    dom = chromium(page, "--dump-dom", "--window-size=1280,900")

    seen = json.loads(unescape(re.search(r'data-seen="([^"]*)"', dom)[1]))
    assert (seen["title"], seen["foreign"]) == ("User Content", 0)
    for place in ("task", "host", "metric", "line", "uri", "cause", "trace"):
        assert f"{place} {MARKUP}" in seen["text"]
    assert [width > 200 for width in seen["curves"]] == [True, True, False]
    assert [(width > 2, colour) for width, colour in seen["straggler"]] == [(True, "rgb(180, 92, 0)")]
    assert seen["height"] < 2500
    assert seen["overflow"] <= 0

"""The deck of real jobs, local and registered."""

import re
from pathlib import Path

from tests.rigs.processes import wait_until

TASKS = Path(__file__).with_name("watched.py")


def test_a_local_deck_is_refreshed_during_the_run_and_tells_the_failure(background, tmp_path):
    gate = tmp_path / "gate"
    process = background.start("pyflyte", "run", TASKS, "train", "--gate", gate, env={"TMPDIR": str(tmp_path)})
    deck = Path(process.wait_for(r"file://(\S+)\n")[1])
    signs = ('"state running"', '"rank slow" title="step', "&lt;b&gt;hello&lt;/b&gt; from rank 3 in attempt 1")
    wait_until(lambda: deck.exists() and all(sign in deck.read_text() for sign in signs), "a refreshed deck")
    gate.touch()
    assert process.wait() != 0

    page = deck.read_text()
    assert '"state failed"' in page
    assert re.search(r'"cause"><b>rank 3 on [^<]*ValueError: &lt;i&gt;broken&lt;/i&gt; in attempt 1</b>', page)
    assert re.findall(r'"rank (slow|blamed)"[^>]*>(\d)', page) == [("slow", "2"), ("blamed", "3")]
    assert re.search(r"The ranks failed[^<]*; restarted", page)
    assert "Checkpoint at step 7" in page
    assert "last words of attempt 1</pre>" in page
    assert set(re.findall(r"\[rank (\d)\]", process.output)) == {"0"}
    assert process.output.count("file://") == 1


def test_a_registered_task_that_fails_leaves_its_deck(cluster):
    job = cluster.job(TASKS, "train", {"gate": "/"}).start()
    job.exit_codes()
    page = job.files()["deck.html"].decode()
    assert re.search(f'"cause"><b>rank 3 on {job.pod_names[1]}[^<]*broken', page)
    assert "last words of attempt 1</pre>" in page


def test_a_registered_task_that_succeeds_has_this_tab_beside_its_own(cluster):
    job = cluster.job(TASKS, "succeed").start()
    assert job.exit_codes() == {0: 0, 1: 0}
    page = job.files()["deck.html"].decode()
    tabs = re.findall(r'handleLinkClick\(this\)">([^<]*)', page)
    assert tabs[0] == "Distributed"
    assert {"Mine", "Output"} <= set(tabs)
    assert '"state succeeded"' in page
    assert "<span>loss</span><b>0.25</b>" in page
    assert "goodbye from rank 1" in page

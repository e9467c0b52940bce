"""The deck of a real local job. Those of registered jobs are checked in test_retries.py."""

import re
from pathlib import Path

import pytest

from tests.rigs.processes import wait_until

TASKS = Path(__file__).with_name("watched.py")


@pytest.mark.slow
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

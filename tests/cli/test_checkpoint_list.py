import json
import math
from datetime import datetime

from click.testing import CliRunner

from flytekitplugins.distributed.cli import main
from tests.checkpoints.jobs import Job


def listed(*arguments, code=0):
    result = CliRunner().invoke(main, ["checkpoints", *map(str, arguments)], env={"COLUMNS": "300"})
    assert result.exit_code == code, result.output
    return result.output


def test_the_complete_checkpoints_are_listed_oldest_first(tmp_path):
    root = tmp_path / "root"
    writer = Job(root, tmp_path)
    first = writer.save(100, {"state": "x" * 2048}, metrics={"loss": 0.25})
    writer.save(20, metrics={"loss\x1b[2J": math.nan})
    writer.start_save(300)

    rows = json.loads(listed(root, "--json"))
    assert [(row["step"], row["size"]) for row in rows] == [(100, 2048), (20, 2)]
    assert (rows[0]["metrics"], rows[0]["uri"]) == ({"loss": 0.25}, f"{first}/files")
    assert datetime.fromisoformat(rows[0]["time"]).timestamp() == int((first / "manifest.json").stat().st_mtime)
    _, older, newer = (line.split() for line in listed(root).splitlines())
    assert older == ["100", "2.0", "KiB", rows[0]["time"], "loss=0.25", f"{first}/files"]
    assert newer[4] == r"loss\x1b[2J=nan"


def test_an_empty_location_and_an_unknown_scheme_are_told_apart(tmp_path):
    assert listed(tmp_path / "none") == f"There is no complete checkpoint in {tmp_path / 'none'}.\n"
    assert "Check the URI's scheme" in listed("s4://bucket", code=1)

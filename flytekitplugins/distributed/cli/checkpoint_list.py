"""``flyte-distributed checkpoints``: lists the checkpoints in a folder or under a URI, and changes nothing."""

import json
from typing import Any

import rich_click as click

from ..checkpoints.index import look_up
from ..checkpoints.requests import Query
from ..config import Keep
from ..errors import DistributedError
from ..monitor.figures import byte_size
from ..storage.files import as_root
from ..storage.retries import storage_errors

#: The timeout for storage calls is short, since a user is waiting at a terminal.
_TIMEOUT_SECONDS = 10


@click.command()
@click.argument("uri")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with sizes in bytes.")
def checkpoints(uri: str, as_json: bool) -> None:
    """List the complete checkpoints in URI, oldest first.

    URI is a checkpoint_dir, or the folder above a checkpoint that a task's log or deck names.
    """
    root = as_root(uri)
    try:
        rows = _read(root)
    except DistributedError as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        click.echo(json.dumps(rows))
    else:
        click.echo(_table(rows) if rows else f"There is no complete checkpoint in {root}.")


def _read(root: str) -> list[dict[str, Any]]:
    # flytekit is asked for its configured endpoint and credentials. The import is late, as it is slow.
    from flytekit import FlyteContextManager

    from ..flyte1.context import storage_of

    storage = storage_of(FlyteContextManager.current_context()).with_timeout(_TIMEOUT_SECONDS)
    with storage_errors(f"list the checkpoints in {root}", checkpoints=False):
        return [
            {
                "step": entry.folder.step,
                "size": entry.size,
                "time": storage.modified(entry.folder.manifest).isoformat(timespec="seconds"),
                "metrics": entry.labels.to_json()["metrics"],
                "uri": entry.folder.files,
            }
            for entry in look_up(storage, [root], Query("all"), Keep())
        ]


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [("Step", "Size", "Time", "Metrics", "Files")]
    for row in rows:
        metrics = " ".join(f"{ascii(name)[1:-1]}={float(value):.6g}" for name, value in row["metrics"].items())
        lines.append((str(row["step"]), byte_size(row["size"]), row["time"], metrics or "-", row["uri"]))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

"""Chooses a checkpoint folder that survives a requeue, for a task in a batch job that has no ``checkpoint_dir``.

The folder's name is derived from the job, the task and its inputs. A call claims the folder with a marker file. After a
requeue, the same call finds the old marker and resumes there. A second identical call without a requeue in between is a
separate run, and claims the next numbered folder.
"""

import itertools
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ..checkpoints.format import FORMAT, folders_among
from ..clusters.batch_jobs import BatchJob
from ..limits import LIMITS
from ..storage.files import Storage, is_remote
from ..storage.retries import storage_errors
from .input_hashes import short_hash

_MARK, _FOLDER = "taken.json", "flyte-checkpoints"


@dataclass(frozen=True)
class BatchPlace:
    """The checkpoint folder that a task call has claimed in a batch job, with the run and attempt that use it."""

    root: str
    run: str
    attempt: int
    storage: Storage

    @classmethod
    def take(cls, job: BatchJob, call: object, caller: str | None, raw_prefix: str, storage: Storage) -> "BatchPlace":
        """Claims a checkpoint folder for the call, reusing the one from before a requeue or a retry.

        ``call`` describes the task and its inputs. ``caller`` is an id that stays the same when the SDK retries the
        call.
        """
        base = raw_prefix.rstrip("/") if is_remote(raw_prefix) else job.folder
        name = f"{base}/{_FOLDER}/{quote(job.name, safe='')}-{short_hash(repr([call, job.copy]).encode())}"
        with storage_errors(f"keep checkpoints in {base}"):
            for number in itertools.count(1):
                uri = f"{name}-{number}/{_MARK}"
                data = storage.read(uri)
                mark = FORMAT.decode(uri, data, start=str, caller=str, run=str, attempt=int) if data else None
                if not mark or mark["start"] != job.start or mark["caller"] == caller:
                    break
            run, attempt = (mark["run"], mark["attempt"] + 1) if mark else (secrets.token_hex(8), 0)
            if not is_remote(raw_prefix):
                Path(f"{name}-{number}").mkdir(0o700, parents=True, exist_ok=True)
            storage.write(uri, FORMAT.encode(start=job.start, caller=caller or "", run=run, attempt=attempt))
        return cls(f"{name}-{number}", run, attempt, storage)

    def leave(self, *, has_succeeded: bool) -> None:
        """Removes the checkpoint folder, unless the task failed and a requeued job could resume from it."""
        storage = self.storage.with_timeout(LIMITS.removal_timeout)
        with suppress(Exception):
            if has_succeeded or not folders_among(self.root, storage.names(self.root)):
                storage.remove_tree(self.root)
                # This fails harmlessly if the parent folder still holds the checkpoints of other task calls.
                os.rmdir(os.path.dirname(self.root))

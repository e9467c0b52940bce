"""Runs as PID 1 of a SageMaker container: prepares the host, runs the task's command and reports any failure."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .... import clusters
from ....clusters.accelerators import GPUS_VARIABLE
from ....clusters.variables import text
from ....errors import DistributedError
from ..error_document import TaskError, read_error
from ..payload import Payload, from_arguments, release_uri
from ..s3 import AWS_ERRORS, LONG_TIMEOUTS, S3Objects
from .failure import base_dir, failure_path, write_failure
from .toolkit_variables import toolkit_variables

#: How long a host whose task process died waits for another host to store the cause, in seconds.
_CAUSE_TIMEOUT = 30
_POLL_SECONDS = 1
#: SageMaker mounts the job's volume here. The rest of the image, such as /var/tmp, lies on a small system disk.
_VOLUME = "/tmp"


class _Init:
    """Runs a child process, forwarding signals to it and reaping orphans, as a container's PID 1 must."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._child: int | None = None
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._forward)

    def _forward(self, number: int, frame: object = None) -> None:
        self.signal = signal.Signals(number)
        if self._child is not None:
            with suppress(ProcessLookupError):
                os.kill(self._child, number)

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        """Runs the command, and returns its exit code, or the negated number of the signal that ended it."""
        child = subprocess.Popen(command, env=env)
        self._child = child.pid
        if self.signal:
            self._forward(self.signal)
        while (ended := os.wait())[0] != child.pid:
            pass
        self._child = None
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        return child.returncode

    def wait_until(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.signal and not done() and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))


def run_container() -> None:
    init = _Init()
    try:
        # A restarted SageMaker job may reuse its disk, so the earlier run's failure and release files are removed.
        for path in (failure_path(os.environ), _release_file(os.environ)):
            path.unlink(missing_ok=True)
        code, cause = _run(init, sys.argv[1:])
    except (*AWS_ERRORS, DistributedError, OSError, ValueError) as error:
        code, cause = 1, f"The task could not be started: {error}"
    if code:
        _say(cause.partition("\n")[0])
        write_failure(cause, os.environ)
    sys.exit(code)


def _run(init: _Init, arguments: Sequence[str]) -> tuple[int, str]:
    # The region must be set before the first AWS client is created.
    os.environ.update(_with_defaults(os.environ, _region(os.environ)))
    storage = S3Objects(LONG_TIMEOUTS)
    payload = _fetch(storage, from_arguments(arguments))
    env = {**os.environ, **payload.environment}
    place = clusters.sagemaker.from_file(env)
    env = _with_defaults(env, {**_region(os.environ), **toolkit_variables(place, env)})
    env = {GPUS_VARIABLE: env["SM_NUM_GPUS"], **env}
    # Without FLYTE_FAIL_ON_ERROR a failed task exits 0, and SageMaker calls the job Completed.
    env = {"PYTHONUNBUFFERED": "1", **env, "FLYTE_FAIL_ON_ERROR": "true"}
    _warn_of_unwritable_volume(env)
    earlier_error = _stored_error(storage, payload)
    if payload.shell_wait:
        _wait_for_shell(init, storage, release_uri(arguments), payload.shell_wait, env)
    if init.signal:
        return 128 + init.signal, f"{place.current_host} was stopped by {init.signal.name} before the task started."
    if (code := init.run(payload.command, env)) == 0:
        return 0, ""

    def new_error() -> TaskError | None:
        error = _stored_error(storage, payload)
        return None if error == earlier_error else error

    if len(place.hosts) > 1:
        # When one container exits with a failure, SageMaker tears down the others, even if one of them has yet to store
        # the root cause. So a failed host waits until an error is stored.
        init.wait_until(new_error, _CAUSE_TIMEOUT)
    error = new_error()
    ending = f"exited with code {code}" if code > 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
    cause = error.message if error else f"The task's process on {place.current_host} {ending} and stored no error."
    return code if code > 0 else 128 - code, cause


def _with_defaults(env: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    """Returns ``env`` with the defaults added for variables that are unset or empty."""
    return {**env, **{name: value for name, value in defaults.items() if not text(env, name)}}


def _region(env: Mapping[str, str]) -> dict[str, str]:
    """Returns AWS_DEFAULT_REGION for botocore, which reads neither SageMaker's AWS_REGION nor the job's ARN."""
    in_arn = re.match(r"arn:[^:]+:sagemaker:([^:]+):", text(env, "TRAINING_JOB_ARN") or "")
    region = text(env, "AWS_DEFAULT_REGION", "AWS_REGION") or (in_arn and in_arn[1])
    return {"AWS_DEFAULT_REGION": region} if region else {}


def _warn_of_unwritable_volume(env: Mapping[str, str]) -> None:
    """Warns if the job's volume is not writable, since ``tempfile`` would silently fall back to the system disk."""
    folders = [*filter(None, (text(env, name) for name in ("TMPDIR", "TEMP", "TMP"))), _VOLUME]
    if not any(os.access(folder, os.W_OK | os.X_OK) for folder in folders):
        _say(
            f"Warning: user {os.geteuid()} cannot write to {' or '.join(folders)}, so downloads and temporary files go "
            "to the instance's small system disk and not to the job's volume. Run the image as root, or set TMPDIR to "
            "a folder on the volume that this user can write."
        )


def _fetch(storage: S3Objects, uri: str) -> Payload:
    try:
        data = storage.read(uri)
    except AWS_ERRORS as error:
        raise DistributedError(
            f"{uri} cannot be read. The job's role needs access to it, and a VPC needs a route to S3. {error}"
        ) from error
    if data is None:
        raise DistributedError(f"{uri} does not exist. It is written when the job is submitted; run the task again.")
    return Payload.decode(data)


def _stored_error(storage: S3Objects, payload: Payload) -> TaskError | None:
    try:
        return read_error(storage, payload.output_prefix)
    except AWS_ERRORS as error:
        _say(f"The task's error document cannot be read. {error}")
        return None


def _wait_for_shell(init: _Init, storage: S3Objects, marker: str, seconds: float, env: Mapping[str, str]) -> None:
    """Delays the task until the user releases it or ``seconds`` have passed, so that a shell can be opened first.

    All hosts wait, even those that offer no shell, so that no host's ``join_timeout`` runs in the meantime.
    """
    file, job = _release_file(env), text(env, "TRAINING_JOB_NAME") or "JOB"

    def released() -> bool:
        with suppress(*AWS_ERRORS):
            return file.exists() or storage.read(marker) is not None
        return False

    _say(
        f"Waiting up to {seconds:g} s for a shell. Open one with `flyte-distributed shell {job}`. Start training with "
        f"`flyte-distributed shell {job} --release`, or with `touch {file}` on any host."
    )
    init.wait_until(released, seconds)
    if not init.signal:
        # Writing the marker file to S3 ends the other hosts' wait for a remote shell too, and keeps a restarted job
        # from waiting again.
        with suppress(*AWS_ERRORS):
            storage.write(marker, b"")
        _say("The wait for a shell is over.")


def _release_file(env: Mapping[str, str]) -> Path:
    return base_dir(env) / "output" / "release"


def _say(line: str) -> None:
    print(f"flyte-distributed: {line}", file=sys.stderr, flush=True)

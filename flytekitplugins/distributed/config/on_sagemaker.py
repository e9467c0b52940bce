"""Defines ``SageMaker``, the options for a task that runs as a SageMaker training job."""

import difflib
import functools
import logging
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar

from .values import Duration, check_duration, check_int, is_int, seconds

LONGEST_RUN = timedelta(days=28)
_LONGEST_KEEP_ALIVE = timedelta(hours=6)
_LARGEST_VOLUME_GB = 16384

#: For each text field: its pattern, its maximum length and an example. The limits are those of CreateTrainingJob.
_TEXTS = {
    "role_arn": (r"arn:aws[a-z-]*:iam::[0-9]{12}:role/?[\w+=,.@/-]+", 2048, "arn:aws:iam::111122223333:role/NAME"),
    "region": (r"[a-z]+(-[a-z]+)+-[0-9]+", 32, "us-east-1"),
    "kms_key": (r"[\w:/-]+", 2048, "alias/NAME, a key's id or its ARN"),
    "training_plan_arn": (
        r"arn:aws[a-z-]*:sagemaker:[a-z0-9-]+:[0-9]{12}:training-plan/.+",
        2048,
        "arn:aws:sagemaker:us-east-1:111122223333:training-plan/NAME",
    ),
}
_CHANNEL_CHOICES = {
    "input_mode": ("File", "FastFile", "Pipe"),
    "distribution": ("FullyReplicated", "ShardedByS3Key"),
}


@dataclass(frozen=True, kw_only=True)
class SageMaker:
    """A target that runs a registered task as a SageMaker training job, with one instance per host.

    The role, VPC, KMS key and tags fall back to the SageMaker SDK's defaults file on the machine that submits the job.
    Durations are seconds or a ``timedelta``.

    Args:
        instance_type: The instance type of every host, such as ``"ml.g5.12xlarge"``.
        role_arn: The IAM role that the job runs as.
        region: The AWS region. By default the region of the machine that submits the job.
        volume_size_gb: The size of each instance's disk. Instances with local NVMe disks use those disks instead.
        max_run: How long the job may run before SageMaker stops it; at most 28 days.
        spot: Use managed spot instances. An interrupted job starts again and resumes from its last checkpoint.
        max_wait: With ``spot``, the limit on waiting for instances and running, together. By default twice ``max_run``.
        keep_alive_period: How long the instances are kept, and billed, as a warm pool for the next job.
        subnets: The ids of the VPC's subnets. Give them together with ``security_group_ids``.
        security_group_ids: The ids of the VPC's security groups, which must admit traffic from their own members.
        kms_key: The key that encrypts SageMaker's output archives, and the volume if the instance type has one.
        tags: The training job's AWS tags.
        channels: Data that SageMaker puts in ``/opt/ml/input/data/NAME``. Each name maps to an S3 prefix, or to a
            dictionary of ``uri`` and any of ``input_mode``, ``distribution`` and ``content_type``.
        metric_definitions: Maps each metric's name to a regular expression that finds its value in the log.
        training_plan_arn: The training plan whose reserved capacity the job runs on.
        log_level: The level of flytekit's log in the container. It also sets ``SM_LOG_LEVEL``.
        job_name_prefix: The start of the training job's name; at most 32 characters.
        shell: Turn on SageMaker's remote debugging, so that you can open a shell in the job; see ``shell_targets``.
        shell_hosts: How many hosts, counted from the first, are offered for a shell.
        shell_wait: With ``shell``, how long the job waits before training starts, unless you release it earlier.

    Raises:
        ValueError: If a value is outside SageMaker's limits, or two values do not go together.

    Example::

        Distributed(nnodes=2, target=SageMaker(instance_type="ml.g5.12xlarge", spot=True))
    """

    #: The default and the longest ``grace_period``. SageMaker sends SIGKILL 120 s after SIGTERM, and ending the ranks
    #: and storing the error take part of that time.
    _default_grace: ClassVar[float] = 90
    _longest_grace: ClassVar[float] = 110

    instance_type: str
    role_arn: str | None = None
    region: str | None = None
    volume_size_gb: int = 30
    max_run: Duration = timedelta(days=1)
    spot: bool = False
    max_wait: Duration | None = None
    keep_alive_period: Duration | None = None
    subnets: Sequence[str] = ()
    security_group_ids: Sequence[str] = ()
    kms_key: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    channels: Mapping[str, str | Mapping[str, str]] = field(default_factory=dict, hash=False)
    metric_definitions: Mapping[str, str] = field(default_factory=dict, hash=False)
    training_plan_arn: str | None = None
    log_level: int | str | None = None
    job_name_prefix: str = "flyte"
    shell: bool = False
    shell_hosts: int = 2
    shell_wait: Duration = 0

    def __post_init__(self) -> None:
        check_instance_type(self.instance_type)
        for name, rule in _TEXTS.items():
            if (value := getattr(self, name)) is not None:
                _check_text(name, value, *rule)
        # A training job's name has at most 63 characters, and must also identify the execution, task and attempt.
        _check_text("job_name_prefix", self.job_name_prefix, "[a-zA-Z0-9][a-zA-Z0-9-]*", 32, "team-1")
        for name in ("spot", "shell"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        check_int("shell_hosts", self.shell_hosts, 1)
        check_int("volume_size_gb", self.volume_size_gb, 1)
        if self.volume_size_gb > _LARGEST_VOLUME_GB:
            raise ValueError(f"volume_size_gb must be at most {_LARGEST_VOLUME_GB}, got {self.volume_size_gb}.")
        self._check_times()
        self._check_spot()
        for name, value in {
            "subnets": _ids("subnets", self.subnets, 16, "subnet-0a1b2c3d"),
            "security_group_ids": _ids("security_group_ids", self.security_group_ids, 5, "sg-0a1b2c3d"),
            "tags": _tags(self.tags),
            "channels": {name: _channel(name, spec) for name, spec in _mapping("channels", self.channels, 20).items()},
            "metric_definitions": _metrics(self.metric_definitions),
            "log_level": _level(self.log_level),
        }.items():
            object.__setattr__(self, name, value)
        if bool(self.subnets) != bool(self.security_group_ids):
            raise ValueError(
                f"A VPC needs both subnets and security_group_ids, got {list(self.subnets)} and "
                f"{list(self.security_group_ids)}. Give both or neither."
            )

    def _check_times(self) -> None:
        check_duration("max_run", self.max_run)
        if seconds(self.max_run) > seconds(LONGEST_RUN):
            raise ValueError(f"max_run must be at most 28 days, got {self.max_run!r}.")
        if self.keep_alive_period is not None:
            check_duration("keep_alive_period", self.keep_alive_period, allow_zero=True)
            if seconds(self.keep_alive_period) > seconds(_LONGEST_KEEP_ALIVE):
                raise ValueError(f"keep_alive_period must be at most 6 hours, got {self.keep_alive_period!r}.")
        check_duration("shell_wait", self.shell_wait, allow_zero=True)
        if self.shell and seconds(self.shell_wait) >= seconds(self.max_run):
            raise ValueError(
                f"shell_wait ({seconds(self.shell_wait):g} s) counts toward max_run ({seconds(self.max_run):g} s) and "
                "would leave no time to train. Shorten the wait or raise max_run."
            )

    def _check_spot(self) -> None:
        if self.max_wait is not None:
            check_duration("max_wait", self.max_wait)
            if not self.spot:
                raise ValueError("max_wait limits the wait for spot instances. Set spot=True or leave max_wait out.")
            if seconds(self.max_wait) < seconds(self.max_run):
                raise ValueError(
                    f"max_wait ({seconds(self.max_wait):g} s) covers waiting and running, so it must be at least "
                    f"max_run ({seconds(self.max_run):g} s). Raise max_wait or lower max_run."
                )
        for name in ("keep_alive_period", "training_plan_arn"):
            if self.spot and getattr(self, name):
                raise ValueError(f"{name} does not work with spot instances. Leave out {name} or spot=True.")


def _check_text(name: str, value: object, pattern: str, longest: int, example: str) -> None:
    if not isinstance(value, str) or len(value) > longest or not re.fullmatch(pattern, value, re.ASCII):
        raise ValueError(f"{name} must look like {example} and have at most {longest} characters, got {value!r}.")


def _ids(name: str, value: object, most: int, example: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or len(value) > most:
        raise ValueError(f"{name} must be a list of at most {most} ids, such as [{example!r}], got {value!r}.")
    for item in value:
        _check_text(f"Each of {name}", item, "[-0-9a-zA-Z]+", 32, example)
    return tuple(value)


def _mapping(name: str, value: object, most: int) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dictionary keyed by name, got {value!r}.")
    if len(value) > most:
        raise ValueError(f"{name} has {len(value)} entries, but SageMaker takes at most {most}.")
    return dict(value)


def _tags(value: object) -> dict[str, str]:
    tags = _mapping("tags", value, 50)
    for key, text in tags.items():
        for what, part, shortest, longest in (("A key in tags", key, 1, 128), (f"tags[{key!r}]", text, 0, 256)):
            if not (
                isinstance(part, str)
                and shortest <= len(part) <= longest
                and all(char in "_.:/=+-@" or unicodedata.category(char)[0] in "LNZ" for char in part)
            ):
                raise ValueError(
                    f"{what} must be {shortest} to {longest} letters, digits, spaces or _.:/=+-@, got {part!r}."
                )
        if key.lower().startswith("aws:"):
            raise ValueError(f"The key {key!r} in tags starts with 'aws:', which AWS reserves. Rename it.")
    return tags


def _channel(name: object, value: object) -> dict[str, str]:
    _check_text("A name in channels", name, r"[\w.-]+", 64, "train_2.b-c")
    where = f"channels[{name!r}]"
    spec: dict[str, Any] = dict(value) if isinstance(value, Mapping) else {"uri": value}
    if unknown := [key for key in spec if key not in ("uri", "content_type", *_CHANNEL_CHOICES)]:
        raise ValueError(f"{where} has {unknown}; it takes uri, input_mode, distribution and content_type.")
    _check_text(f"The uri of {where}", spec.get("uri"), r"s3://[^/\s]+(/.*)?", 1024, "s3://BUCKET/PREFIX")
    if "content_type" in spec:
        _check_text(f"The content_type of {where}", spec["content_type"], ".+", 256, "text/csv")
    for key, choices in _CHANNEL_CHOICES.items():
        if key in spec and spec[key] not in choices:
            raise ValueError(f"The {key} of {where} must be one of {choices}, got {spec[key]!r}.")
    return spec


def _metrics(value: object) -> dict[str, str]:
    metrics = _mapping("metric_definitions", value, 40)
    for name, regex in metrics.items():
        _check_text("A name in metric_definitions", name, ".+", 255, "train:loss")
        # A metric's regular expression is not compiled to check it, because SageMaker's dialect is not Python's.
        _check_text(f"metric_definitions[{name!r}]", regex, r"[^\n(]*\(.*\).*", 500, "loss=([0-9.]+), with a group,")
    return metrics


def _level(value: object) -> int | None:
    level = logging.getLevelName(value.upper()) if isinstance(value, str) else value
    if level is None or (isinstance(level, int) and is_int(level) and level >= 0):
        return level
    raise ValueError(f'log_level must be a level of the logging module, such as "INFO" or 20, got {value!r}.')


def check_instance_type(value: object) -> None:
    if not isinstance(value, str) or not re.fullmatch(r"ml\.[a-z][a-z0-9-]*\.[a-z0-9]+", value):
        raise ValueError(f"instance_type must look like 'ml.g5.12xlarge', got {value!r}.")
    # A running task's instance type was checked at registration, and the botocore in its image may not know the type.
    if "FLYTE_INTERNAL_EXECUTION_ID" in os.environ:
        return
    if (known := _known_types()) and value not in known:
        nearest = ", ".join(difflib.get_close_matches(value, known, cutoff=0))
        raise ValueError(
            f"instance_type {value!r} is not one that SageMaker trains on. The nearest are {nearest}. "
            "If AWS has added it lately, upgrade botocore."
        )


@functools.cache
def _known_types() -> tuple[str, ...]:
    import botocore.session

    shape = botocore.session.get_session().get_service_model("sagemaker").shape_for("TrainingInstanceType")
    return tuple(shape.enum)

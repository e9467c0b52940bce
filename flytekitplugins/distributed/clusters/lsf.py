"""Detects processes that ``jsrun`` or ``blaunch`` has started in an IBM Spectrum LSF job.

The allocation:  LSB_MCPU_HOSTS="batch2 1 h22n07 42 h22n08 42", which is each host and its number of slots
jsrun:           JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_SIZE=12 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=6
blaunch:         LSF_PM_TASKID=2, which counts from 1, and no total
"""

import re

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .allocation import LaunchedCopy, check_host_names, place, read_node_file
from .variables import Env, excerpt, number, position, quoted, text

_JSRUN = ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE")
_LIST = "LSB_MCPU_HOSTS"
_FILES = ("LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE")
_MOST_SLOTS = 10_000_000


def detect(env: Env) -> Placement | None:
    job = quoted(env, "LSB_JOBID", _LIST, *_FILES)
    if not text(env, "JSM_NAMESPACE_RANK", "LSF_PM_TASKID"):
        return (
            shapes.local(*job, "this is an LSF job, but neither jsrun nor blaunch has started peers") if job else None
        )
    if not (slots := _slots(env)):
        return None
    # The elements of a job array share LSB_JOBID.
    job_id = text(env, "LSB_JOBID") and f"{text(env, 'LSB_JOBID')}.{text(env, 'LSB_JOBINDEX') or 0}"
    if text(env, "JSM_NAMESPACE_RANK"):
        index, count = position(env, *_JSRUN[:2]) or (number(env, "JSM_NAMESPACE_RANK") or 0, None)
        copy = LaunchedCopy(
            index=index,
            count=count,
            local_index=number(env, "JSM_NAMESPACE_LOCAL_RANK"),
            local_count=number(env, "JSM_NAMESPACE_LOCAL_SIZE"),
            job_id=job_id,
            evidence=job + quoted(env, *_JSRUN),
        )
        return place("lsf", env, copy, _without_launch_node(slots))
    if not (task := number(env, "LSF_PM_TASKID")):
        raise ClusterError("LSF_PM_TASKID is 0, but blaunch counts from 1. Pass blaunch's environment on unchanged.")
    evidence = job + quoted(env, "LSF_PM_TASKID")
    return place("lsf", env, LaunchedCopy(index=task - 1, job_id=job_id, evidence=evidence), slots)


def _slots(env: Env) -> list[str]:
    """Returns the host of each LSF slot. LSB_MCPU_HOSTS is preferred, since not all hosts can read the host files."""
    if not (value := text(env, _LIST)):
        return next((read_node_file(env, name) for name in _FILES if text(env, name)), [])
    words = value.split()
    hosts, counts = words[::2], [int(word) for word in words[1::2] if re.fullmatch(r"[1-9][0-9]{0,8}", word)]
    if len(hosts) != len(counts) or sum(counts) > _MOST_SLOTS:
        raise ClusterError(
            f'{_LIST} must list hosts and their slots, such as "a 4 b 4", but it is {excerpt(value)}. '
            "Pass LSF's environment on unchanged."
        )
    check_host_names(hosts, _LIST)
    return [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]


def _without_launch_node(slots: list[str]) -> list[str]:
    """Returns the slots without the launch node, where LSF runs the batch script but jsrun starts no process."""
    first, *others = slots
    stands_out = len(set(others)) < len(others) or first.startswith(("batch", "login", "launch"))
    return others if others and first not in others and stands_out else slots

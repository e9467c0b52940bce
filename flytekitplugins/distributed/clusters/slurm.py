"""Detects a Slurm step started by ``srun``.

A batch script or an interactive shell has many of the same variables, but is no step with peers.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import ClusterError
from ..placement import LOOPBACK, Placement
from . import shapes
from .nodelist import expand_counts, expand_hosts
from .variables import Env, number, position, quoted, text

#: The highest id of an ordinary Slurm step. The batch, extern and interactive steps have higher ids.
_LAST_ORDINARY_STEP = 4294967280
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}
#: The variables that enroot's hook sets in an image with PYTORCH_VERSION, each with the Slurm variable it copies.
_HOOK_COPIES = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}


def detect(env: Env) -> Placement | None:
    nodelist = text(env, "SLURM_STEP_NODELIST")
    step = text(env, "SLURM_STEP_ID", "SLURM_STEPID") or "0"
    if not nodelist or not re.fullmatch(r"[0-9]{1,10}", step) or int(step) > _LAST_ORDINARY_STEP or _in_pty_shell(env):
        return None
    hosts = list(dict.fromkeys(expand_hosts(nodelist, "SLURM_STEP_NODELIST")))
    counts = _tasks_per_node(env, len(hosts))
    world = _world(env, counts)
    if not world:
        return None
    name = _node_name(env, hosts)
    node_id = number(env, "SLURM_NODEID") or 0
    local_size = counts[node_id] if node_id < len(counts) else world[1] if len(hosts) == 1 else None
    ordered = _in_rank_order(env, hosts)
    hosts = ordered or hosts
    if (not ordered or (world[0] == 0 and name not in (None, hosts[0]))) and not text(env, "MASTER_ADDR"):
        raise ClusterError(
            f"Slurm placed this step's tasks on {nodelist} in an order of its own, so they cannot tell where task 0 "
            "runs. Set MASTER_ADDR to that node, or list the nodes in a SLURM_HOSTFILE that every node can read."
        )
    evidence = quoted(
        env,
        *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", "SLURM_PROCID"),
        *("SLURM_LOCALID", "SLURMD_NODENAME", "SLURM_HOSTFILE"),
    )
    if world[1] == len(hosts):
        # With one task per node, the Slurm task's number is the host's index, even if the node order is unknown.
        known = hosts if ordered and name in (None, hosts[world[0]]) else []
        found = shapes.host("slurm", node_rank=world[0], nnodes=len(hosts), hosts=known, evidence=evidence)
        found = replace(found, current_host=name or found.current_host)
    else:
        found = shapes.rank("slurm", world, None, current_host=name, evidence=evidence)
        found = replace(
            found,
            hosts=tuple(ordered or ()),
            nnodes=len(hosts),
            node_rank=ordered.index(name) if ordered and name else None,
            local_rank=number(env, "SLURM_LOCALID"),
            local_world_size=local_size,
        )
    job = text(env, "SLURM_JOB_ID", "SLURM_JOBID")
    master = hosts[0] if len(hosts) > 1 else LOOPBACK
    return shapes.with_master(found, env, master, job_id=f"{job}.{step}" if job else None)


def without_hook_in_shell(env: Env) -> Env:
    """Returns ``env`` without the rank variables that enroot's PyTorch hook sets in an interactive Slurm shell.

    Such a shell (``srun --pty bash``) has no peer processes, so it must not be taken for a rank.
    """
    copied = all(text(env, name) and text(env, name) == text(env, source) for name, source in _HOOK_COPIES.items())
    if copied and text(env, "PYTORCH_VERSION") and not text(env, "TORCHELASTIC_RUN_ID") and _in_pty_shell(env):
        return {name: value for name, value in env.items() if name not in _HOOK_COPIES}
    return env


def _tasks_per_node(env: Env, nnodes: int) -> list[int]:
    value = text(env, "SLURM_STEP_TASKS_PER_NODE")
    counts = expand_counts(value, "SLURM_STEP_TASKS_PER_NODE") if value else []
    if counts and len(counts) != nnodes:
        raise ClusterError(
            f"SLURM_STEP_TASKS_PER_NODE={value} describes {len(counts)} node(s), but "
            f"SLURM_STEP_NODELIST={env['SLURM_STEP_NODELIST']} names {nnodes}. Pass srun's environment on unchanged."
        )
    return counts


def _world(env: Env, counts: list[int]) -> tuple[int, int] | None:
    # SLURM_NTASKS is the last resort, because it may count the tasks of the whole allocation and not of this step.
    if counts and not text(env, "SLURM_STEP_NUM_TASKS"):
        env = {**env, "SLURM_STEP_NUM_TASKS": str(sum(counts))}
    return position(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS") or position(env, "SLURM_PROCID", "SLURM_NTASKS")


def _node_name(env: Env, hosts: list[str]) -> str | None:
    if (name := text(env, "SLURMD_NODENAME")) in hosts:
        return name
    node_id = 0 if len(hosts) == 1 else number(env, "SLURM_NODEID")
    return hosts[node_id] if node_id is not None and node_id < len(hosts) else None


def _in_rank_order(env: Env, hosts: list[str]) -> list[str] | None:
    """Returns the Slurm step's nodes in the order of their first tasks, or ``None`` if that order is unknown.

    Slurm sorts its node list, whatever order a host file asks for.
    """
    path = text(env, "SLURM_HOSTFILE")
    distribution = text(env, "SLURM_DISTRIBUTION") or ("arbitrary" if path else "block")
    if len(hosts) == 1 or not distribution.startswith("arbitrary"):
        return hosts
    requested = text(env, "SLURM_ARBITRARY_NODELIST")
    if path and not requested:
        with suppress(OSError):
            # A line of a Slurm host file may end in a comment, and "name*4" stands for four tasks.
            requested = re.sub(
                r"#.*|\*[0-9]+", "", Path(path).read_text(encoding="utf-8-sig", errors="replace")
            ).strip()
    ordered = dict.fromkeys(expand_hosts(requested, "SLURM_HOSTFILE") if requested else ())
    members = set(hosts)
    return [name for name in ordered if name in members] if members <= ordered.keys() else None


def _in_pty_shell(env: Env) -> bool:
    """Returns whether this command was typed into ``srun --pty bash``, whose other tasks have exited.

    SLURM_PTY_PORT alone is not enough, because a real step started from such a shell inherits it.
    """
    if not text(env, "SLURM_PTY_PORT") or number(env, "SLURM_PROCID"):
        return False
    try:
        command = Path(f"/proc/{number(env, 'SLURM_TASK_PID')}/cmdline").read_text(errors="replace")
    except OSError:
        return True
    program, *arguments = command.rstrip("\0").split("\0")
    return Path(program).name.lstrip("-") in _SHELLS and all(argument.startswith("-") for argument in arguments)

"""``flyte-distributed run``: a script on real ranks, with the plugin's diagnosis and without Flyte."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import rich_click as click

from .. import clusters, signals
from ..clusters.variables import json_object
from ..config import Distributed, SageMaker, node_range
from ..errors import DistributedError
from ..frameworks import FRAMEWORKS
from ..log import logger
from ..monitor.history import History
from ..placement import DEFAULT_PORT, Placement
from ..runtime import SHAPE_VARIABLE, JobResult, JobSpec, ScriptWork, launch, make_plan, to_arguments
from ..targets.sagemaker.container.failure import base_dir, write_failure
from ..targets.sagemaker.container.hyperparameters import decode

F = TypeVar("F", bound=Callable[..., Any])


def _option(name: str, **settings: Any) -> Callable[[F], F]:
    """Declares an option with hyphens and with underscores, since torchrun takes both spellings."""
    return click.option(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **settings)


@click.command(context_settings={"allow_interspersed_args": False})
@_option("nnodes", help="Hosts, or MIN:MAX. By default the cluster's. Without a cluster they are simulated here.")
@_option("nproc-per-node", help='Ranks per host, or "auto" (the default): GPUs, else Neuron cores, else 1.')
@_option("node-rank", type=click.IntRange(0), help="This host's number, on hosts that you start by hand.")
@_option("master-addr", help="Host 0's address, on hosts that you start by hand.")
@_option("master-port", type=click.IntRange(1, 65535), help=f"A free port on host 0. By default {DEFAULT_PORT}.")
@_option("max-restarts", type=click.IntRange(0), default=0, help="Restarts of all ranks after a failure.")
@_option("framework", type=click.Choice(list(FRAMEWORKS)), default="torch")
@_option("join-timeout", type=float, default=900, help="Seconds to wait for the other hosts.")
@click.option("--standalone", is_flag=True, help="Ignore any cluster and run here.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is the name of a module, as for python -m.")
@click.argument("script", required=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str | None, arguments: tuple[str, ...], **options: Any) -> None:
    """Run SCRIPT on every rank, and exit with the code of the rank that failed first.

    In a SageMaker job, the script, its hyperparameters and the ranks per host come from SM_ENTRY_SCRIPT, SM_HPS and
    SM_DISTRIBUTED_CONFIG unless they are given.
    """
    signals.exit_on_sigterm()
    try:
        with tempfile.TemporaryDirectory(prefix="distributed-") as folder:
            job = _job(script, arguments, options, Path(folder))
            signals.defer_sigterm()  # This process has to live until it has reported the result.
            result = launch(job, History(), _tell)
            code = _tell(result)
            result.close()
    except (DistributedError, ValueError) as error:
        code = _fail(str(error), 1)
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)


def _job(script: str | None, arguments: tuple[str, ...], options: dict[str, Any], folder: Path) -> JobSpec:
    placement, env = _placement(options), dict(os.environ)
    ranks = options["nproc_per_node"]
    if script is None:
        if not (entry := env.get("SM_ENTRY_SCRIPT")):
            raise ValueError("There is no script to run. Give its path, or set SM_ENTRY_SCRIPT in a SageMaker job.")
        script = entry if os.path.exists(entry) else os.path.join(env.get("SM_SOURCE_DIR", ""), entry)
        arguments = tuple(to_arguments(decode(env.get("SM_HPS") or "{}")))
    if ranks is None:
        ranks = str(json_object(env, "SM_DISTRIBUTED_CONFIG").get("process_count_per_node") or "auto")
    if not options["module"] and not os.path.exists(script):
        raise ValueError(f"There is no script at {os.path.abspath(script)}. For a module, use -m.")
    config = Distributed(
        nnodes=options["nnodes"] or (placement.role == "host" and placement.nnodes) or 1,
        nproc_per_node=int(ranks) if ranks.isdecimal() else ranks,
        framework=options["framework"],
        max_restarts=options["max_restarts"],
        join_timeout=options["join_timeout"],
        grace_period=SageMaker._default_grace if placement.platform == "sagemaker" else None,
    )
    if placement.role == "local" and config.nproc_per_node != "auto":
        # What is asked for on a command line is not a task's shape for a cluster, so it does not shrink.
        env[SHAPE_VARIABLE] = f"{node_range(config)[0]}x{config.nproc_per_node}"
    planned = make_plan(config, placement, env, simulate=env.get(SHAPE_VARIABLE) != "1x1")
    return JobSpec(
        config=config,
        plan=planned,
        work=ScriptWork(script, arguments, is_module=options["module"]),
        work_ends_at_exit=True,
        name=os.path.basename(script),
        folder=folder,
        preload=FRAMEWORKS[config.framework].preload(lambda *words: "run_script" in words),
    )


def _placement(options: dict[str, Any]) -> Placement:
    by_hand = options["node_rank"] is not None or options["master_addr"] is not None
    if options["standalone"] or (by_hand and options["nnodes"] in (None, "1") and not options["node_rank"]):
        return clusters.local()
    if not by_hand:
        placement = clusters.detect()
        placement = replace(placement, master_port=options["master_port"] or placement.master_port)
        return clusters.complete(placement) if placement.role == "rank" else placement
    nnodes, node_rank = options["nnodes"] or "", options["node_rank"] or 0
    if not nnodes.isdecimal() or node_rank >= int(nnodes) or options["master_addr"] is None:
        raise ValueError(
            "Hosts that you start by hand each need --nnodes N, --node-rank from 0 to N-1 and --master-addr, got "
            f"{nnodes or None}, {node_rank} and {options['master_addr']}."
        )
    return Placement(
        platform="command line",
        role="host",
        current_host=f"{os.uname().nodename} (host {node_rank})",
        node_rank=node_rank,
        nnodes=int(nnodes),
        master_addr=options["master_addr"],
        master_port=options["master_port"] or DEFAULT_PORT,
    )


def _tell(result: JobResult) -> int:
    return _fail(result.verdict.text, result.verdict.cause.exit_code) if result.verdict else 0


def _fail(text: str, code: int) -> int:
    logger.error("%s", text)
    if (base_dir(os.environ) / "input" / "config").is_dir() or "SM_ENTRY_SCRIPT" in os.environ:
        write_failure(text, os.environ)
    return code

"""``flyte-distributed run``: runs a script on every rank like torchrun, with the plugin's diagnosis but no Flyte."""

import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NoReturn

import psutil
import rich_click as click
from click import get_current_context
from click.core import ParameterSource

from .. import clusters, job, signals
from ..checkpoints.format import ALL_INPUTS, Origin
from ..checkpoints.locations import Locations
from ..clusters.variables import endpoint, json_object
from ..config import Distributed, SageMaker, node_range, seconds
from ..diagnosis.faults import Kind
from ..errors import DistributedError
from ..frameworks import FRAMEWORKS, devices
from ..log import logger
from ..monitor.history import History
from ..monitor.timeline import tell_time_split
from ..placement import DEFAULT_PORT, LOOPBACK, Placement
from ..runtime.host.enrolment import enrol
from ..runtime.plan import SHAPE_VARIABLE, Plan, make_plan
from ..runtime.rank.scripts import ScriptWork, to_arguments
from ..runtime.spec import JobSpec
from ..storage.files import as_root
from ..targets.sagemaker.container.failure import base_dir, write_failure
from ..targets.sagemaker.container.toolkit_variables import decode_hyperparameters
from ..task.input_hashes import short_hash
from .run_options import spell_out, warn_of_those_without_effect, with_options

Options = Mapping[str, Any]

_C10D_PORT = 29400
_BY_HAND = ("node_rank", "master_addr", "rdzv_endpoint")


@click.command(context_settings={"allow_interspersed_args": False, "token_normalize_func": spell_out})
@with_options
@click.argument("script", required=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str | None, arguments: tuple[str, ...], **options: Any) -> None:
    """Run SCRIPT on every rank, and exit with the code of the rank that failed first. It takes torchrun's options.

    In a SageMaker job, the script, its hyperparameters and the ranks per host come from SM_ENTRY_SCRIPT, SM_HPS and
    SM_DISTRIBUTED_CONFIG unless they are given.
    """
    signals.exit_on_sigterm()
    try:
        with tempfile.TemporaryDirectory(prefix="distributed-") as folder:
            spec = _job((script, *arguments) if script else _sagemaker_argv(), options, Path(folder))
            # From here on SIGTERM is deferred, so that the process lives until it has reported the job's result.
            signals.defer_sigterm()
            job.run(spec, partial(_exit_with, history := History()), history)
    except (DistributedError, ValueError) as error:
        sys.exit(_fail(str(error), 1))
    except KeyboardInterrupt:
        sys.exit(130)


def _sagemaker_argv() -> tuple[str, ...]:
    if not (entry := os.environ.get("SM_ENTRY_SCRIPT")):
        raise ValueError("There is no script to run. Give its path, or set SM_ENTRY_SCRIPT in a SageMaker job.")
    script = entry if os.path.exists(entry) else os.path.join(os.environ.get("SM_SOURCE_DIR", ""), entry)
    return script, *to_arguments(decode_hyperparameters(os.environ.get("SM_HPS") or "{}"))


def _job(argv: tuple[str, ...], options: Options, folder: Path) -> JobSpec:
    work, config, name = _work(argv, options), _config(options), os.path.basename(argv[0])
    warn_of_those_without_effect(options)
    source = get_current_context().get_parameter_source
    typed = [each for each in options if source(each) is ParameterSource.COMMANDLINE]
    # With the c10d backend, a host must authenticate to host 0 before it is given an index. The job's identity must be
    # known by then, so it comes from --rdzv-id.
    identity = f"rendezvous {options['rdzv_id']}" if options["rdzv_backend"] == "c10d" else ""
    is_host = _rendezvous_settings(options).get("is_host")
    is_host_0 = None if is_host is None else is_host.strip().lower() in ("1", "true", "t", "yes", "y")
    timeout = seconds(config.join_timeout)
    ask_host_0 = partial(
        enrol,
        name=name,
        identity=identity,
        timeout=timeout,
        is_host_0=is_host_0,
        has_logins=FRAMEWORKS[config.framework].needs_mpirun,
    )
    plan = _plan(config, find_placement(config, options, typed, ask_host_0), options)
    if work.kind == "program" and plan.loopback and not plan.in_place and config.framework == "torch":
        work = replace(work, serves_store=find_spec("torch") is not None)
    return JobSpec(
        plan=replace(plan, config=replace(plan.config, log_ranks=_shown_ranks(options, plan))),
        work=work,
        work_ends_at_exit=True,
        name=name,
        identity=identity if plan.placement.platform == "command line" else "",
        folder=folder,
        locations=None if config.checkpoint_dir is None else Locations(as_root(os.fspath(config.checkpoint_dir))),
        origin=_origin(config, work.argv),
        stop_signals=(signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
        logs=Path(options["log_dir"]).absolute() if options["log_dir"] else None,
        keeps_output=bool(options["log_dir"]),
        # The framework is not preloaded, since a script may set environment variables before it imports the framework.
        preload=(ScriptWork.__module__,),
    )


def _work(argv: tuple[str, ...], options: Options) -> ScriptWork:
    kind: Literal["script", "module", "program"] = "module" if options["module"] else "script"
    if options["virtual_local_rank"]:
        raise ValueError("--virtual-local-rank is not supported. Choose the GPU with LOCAL_RANK or the context.")
    if options["no_python"] and not options["run_path"]:
        if options["module"] or not shutil.which(argv[0]):
            raise ValueError(f"--no-python takes a program on PATH or an executable file, and no -m, got {argv[0]}.")
        kind = "program"
    elif kind == "script" and not os.path.exists(argv[0]):
        raise ValueError(f"There is no script at {os.path.abspath(argv[0])}. For a module, use -m.")
    elif python := os.environ.get("PYTHON_EXEC"):
        argv, kind = (python, "-u", *(["-m"] if options["module"] else []), *argv), "program"
    variables = {"ROLE_NAME": options["role"], "TORCHELASTIC_RUN_ID": options["rdzv_id"]}
    given = {name: value for name, value in variables.items() if value}
    return ScriptWork(argv=argv, kind=kind, variables=given)


def _rendezvous_settings(options: Options) -> dict[str, str]:
    return dict(re.findall(r"(\w+)\s*=\s*([^,;]*)", options["rdzv_conf"] or ""))


def _config(options: Options) -> Distributed:
    conf = _rendezvous_settings(options)
    changeable = list(map(_input_name, re.findall(r"[^,\s]+", options["inputs_may_change"] or "")))
    waits = [options["join_timeout"], conf.get("join_timeout"), conf.get("timeout"), 900]
    return Distributed(
        nnodes=options["nnodes"] or 1,
        nproc_per_node=_ranks_per_host(options),
        framework=options["framework"],
        max_restarts=options["max_restarts"],
        join_timeout=float(next(each for each in waits if each is not None)),
        hang_timeout=options["hang_timeout"],
        grace_period=options["shutdown_timeout"] if options["grace_period"] is None else options["grace_period"],
        checkpoint_dir=options["checkpoint_dir"] or None,
        inputs_may_change=changeable == ["all"] or changeable,
    )


def _ranks_per_host(options: Options) -> Any:
    ranks = options["nproc_per_node"]
    ranks = ranks or str(json_object(os.environ, "SM_DISTRIBUTED_CONFIG").get("process_count_per_node") or "auto")
    if ranks == "cpu":
        process = psutil.Process()
        return len(process.cpu_affinity() or []) if hasattr(process, "cpu_affinity") else os.cpu_count()
    if ranks == "gpu" and not devices.find(options["framework"], os.environ):
        raise ValueError("--nproc-per-node is gpu, but this host shows no GPU. See `flyte-distributed doctor`.")
    return "auto" if ranks == "gpu" else int(ranks) if ranks.isdecimal() else ranks


def _plan(config: Distributed, placement: Placement, options: Options) -> Plan:
    if not options["nnodes"] and placement.role == "host":
        config = replace(config, nnodes=placement.nnodes or 1)
    if config.grace_period is None and placement.platform == "sagemaker":
        config = replace(config, grace_period=SageMaker._default_grace)
    env = dict(os.environ)
    # Setting FLYTE_DISTRIBUTED_LOCAL to "1x1" (one host, one rank) runs the script in this process, for debugging.
    is_debugged = env.get(SHAPE_VARIABLE, "").strip() == "1x1"
    if config.nproc_per_node != "auto" and not is_debugged:
        # A local run of a task is shrunk to fit this machine, but an explicit --nproc-per-node is used as given.
        env[SHAPE_VARIABLE] = f"{node_range(config)[0]}x{config.nproc_per_node}"
    return make_plan(config, placement, env, simulate=is_debugged or env.get(SHAPE_VARIABLE) != "1x1")


def _shown_ranks(options: Options, plan: Plan) -> list[int] | None:
    if options["log_ranks"] is not None or not options["local_ranks_filter"]:
        return None if options["log_ranks"] is None else _read_ranks("--log-ranks", options["log_ranks"])
    local, per_host = _read_ranks("--local-ranks-filter", options["local_ranks_filter"]), plan.members[0].ranks
    return [rank for rank in range(len(plan.membership.names) * per_host) if rank % per_host in local]


def _read_ranks(option: str, text: str) -> list[int]:
    if not re.fullmatch(r"\s*([0-9]{1,9}\s*(,\s*|$))*", text):
        raise ValueError(f"{option} takes numbers with commas between them, such as 0,8, got {text!r}.")
    return [int(each) for each in re.findall(r"[0-9]+", text)]


def _origin(config: Distributed, argv: Sequence[str]) -> Origin:
    may_change = [ALL_INPUTS] if config.inputs_may_change is True else config.inputs_may_change or ()
    return Origin(
        secrets.token_hex(8), inputs=_inputs_of(argv), may_change=may_change, script=os.path.basename(argv[0])
    )


def _inputs_of(argv: Sequence[str]) -> dict[str, str]:
    """Returns a hash of each of a script's options, such as ``--rate 1`` or ``rate=1``, and of its other arguments."""
    values: dict[str, list[str]] = {"positional": []}
    following = values["positional"]
    for argument in argv[1:]:
        if named := re.fullmatch(r"(--?[^\W\d][\w.-]*)(?:=(.*))?|\+*([^\W\d][\w.]*)=(.*)", argument, re.DOTALL):
            own = values.setdefault(_input_name(named[1] or named[3]), [])
            own += [value for value in (named[2], named[4]) if value is not None]
            following = own if argument == named[1] else values["positional"]
        else:
            following.append(argument)
    return {name: short_hash(ascii(each).encode()) for name, each in values.items() if each or name != "positional"}


def _input_name(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def _exit_with(history: History, result: job.JobResult) -> NoReturn:
    tell_time_split(history.attempts())
    code = _tell(result)
    # close() waits for the other hosts. It is skipped if this process is stuck, so that its launcher is not kept
    # waiting.
    if not result.is_stuck:
        result.close()
    sys.exit(code)


def _tell(result: job.JobResult) -> int:
    if not result.verdict:
        return 0
    text, cause = result.verdict.text, result.verdict.cause
    if not result.stop_signal:
        return _fail(text, cause.exit_code)
    if cause.kind is Kind.STOPPED or cause.ended_by == "interrupt" or cause.exit_code == 128 + result.stop_signal:
        text = "Interrupted. All ranks have been ended."
    return _fail(text, 128 + result.stop_signal)


def _fail(text: str, code: int) -> int:
    logger.error("%s", text)
    if (base_dir(os.environ) / "input" / "config").is_dir() or "SM_ENTRY_SCRIPT" in os.environ:
        write_failure(text, os.environ)
    return code


def find_placement(
    config: Distributed, options: Mapping[str, Any], typed: Collection[str], enrol: Callable[[str, int], int]
) -> Placement:
    """Returns this process's placement, from the rendezvous options if they were typed and otherwise by detection.

    ``typed`` names the options given on the command line. ``enrol(address, port)`` asks host 0 for this host's index.
    """
    if options["standalone"]:
        return clusters.local()
    nnodes = node_range(config) if options["nnodes"] else None
    given = [name for name in _BY_HAND if options[name] not in (None, "")]
    # If the rendezvous options came only from PET_* variables, the detected cluster is preferred to them, since
    # detection learns more about the platform that set them.
    if not set(given) & set(typed) and ((found := clusters.detect()).role != "local" or not given):
        found = replace(found, master_port=options["master_port"] or found.master_port)
        found = clusters.choose_role(found, *nnodes) if nnodes else found
        return clusters.complete(found) if found.role == "rank" else found
    return _by_hand(options, *nnodes or (1, 1), enrol)


def _by_hand(options: Mapping[str, Any], fewest: int, most: int, enrol: Callable[[str, int], int]) -> Placement:
    is_c10d = options["rdzv_backend"] == "c10d" and options["rdzv_endpoint"]
    node_rank = 0 if is_c10d else options["node_rank"] or 0
    if most == 1 and not node_rank:
        return clusters.local()
    address, port = endpoint(options["rdzv_endpoint"], "--rdzv-endpoint") if options["rdzv_endpoint"] else (None, None)
    address = address or options["master_addr"] or LOOPBACK
    port = port or (_C10D_PORT if is_c10d else options["master_port"] or DEFAULT_PORT)
    if is_c10d:
        node_rank = enrol(address, port)
    elif fewest != most or node_rank >= most:
        raise ValueError(
            "Hosts that you start by hand each need --nnodes N, --node-rank from 0 to N-1 and --master-addr, got "
            f"{options['nnodes']}, {node_rank} and {address}. With MIN:MAX, use --rdzv-backend c10d --rdzv-endpoint."
        )
    return Placement(
        platform="command line",
        role="host",
        current_host=f"{os.uname().nodename} (host {node_rank})",
        node_rank=node_rank,
        nnodes=most if fewest == most else None,
        master_addr=address,
        master_port=port,
    )

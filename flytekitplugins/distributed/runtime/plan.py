"""Plans the launch: how many ranks this process starts, on which GPUs, and where it finds host 0."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from .. import clusters
from ..clusters import kubeflow
from ..clusters.accelerators import Gpus
from ..clusters.network import is_loopback
from ..config import Distributed, node_range, seconds
from ..errors import ClusterError
from ..frameworks import FRAMEWORKS, devices
from ..placement import LOOPBACK, Placement
from .protocol.session import Liveness

SHAPE_VARIABLE = "FLYTE_DISTRIBUTED_LOCAL"
_MOST_LOCAL_RANKS = 8
#: How many ports after the master port the coordinator may try when an outer launcher has started the ranks. The
#: framework needs the master port itself.
_SPARE_PORTS = 8


@dataclass(frozen=True)
class Member:
    """A participant in a job, with its own agent: a host, or one rank that an outer launcher has started."""

    index: int
    host: str
    ranks: int
    gpus: Gpus = field(default_factory=Gpus)
    env: Mapping[str, str] = field(default_factory=dict)
    #: The node rank that the outer launcher has assigned, if this member is a single rank.
    node: int | None = None


@dataclass(frozen=True)
class Membership:
    """The members that a job expects. It is the same on every host."""

    #: The name of each member in logs and errors, until that member has joined and given its own.
    names: tuple[str, ...]
    #: The minimum number of hosts of an elastic job. It is ``None`` if the number of hosts is fixed.
    elastic_minimum: int | None = None

    @property
    def is_elastic(self) -> bool:
        return self.elastic_minimum is not None

    @property
    def fewest(self) -> int:
        return self.elastic_minimum or len(self.names)

    def can_spare(self, index: int) -> bool:
        """Returns whether the job can continue without this member. Host 0 runs the coordinator, so it is needed."""
        return self.is_elastic and index > 0


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Describes the ranks that this process has to start, and how it reaches the job's other hosts."""

    #: The user's config, with the settings reset that cannot apply to this way of starting ranks.
    config: Distributed
    placement: Placement
    #: The members that this process runs. There are several only when a local run simulates several hosts.
    members: tuple[Member, ...]
    membership: Membership
    #: Whether this process is itself a rank, and so starts no other ranks.
    in_place: bool = False
    #: The coordinator's address. The coordinator listens on the first free port in ``ports``.
    address: str = LOOPBACK
    ports: tuple[int, ...] = (0,)
    #: The port on which rank 0's framework listens. 0 means any free port.
    framework_port: int = 0
    #: Whether all of the job's traffic stays on this machine.
    loopback: bool = True
    #: Whether a local run has other numbers of hosts or ranks than the task asks for.
    resized: bool = False
    #: A message that says how a local run was scaled down and how to run it at full size. It is empty otherwise.
    shrinking: str = ""
    notes: tuple[str, ...] = ()
    #: Warnings for the user, such as that the job has fewer ranks than GPUs.
    warnings: tuple[str, ...] = ()
    #: Whether this host was given a loopback address for host 0 without being host 0, which is probably a mistake.
    doubts_address: bool = False

    @property
    def leads(self) -> bool:
        """Whether this process runs the job's coordinator."""
        return self.members[0].index == 0

    @property
    def alone(self) -> bool:
        """Whether this is the job's only task process."""
        return len(self.members) == len(self.membership.names)

    @property
    def spans_hosts(self) -> bool:
        """Whether the job has several task processes, each of which starts its own host's ranks."""
        return not (self.alone or self.in_place)

    @property
    def has_logins(self) -> bool:
        """Whether host 0's mpirun reaches the other hosts over ssh."""
        return self.spans_hosts and FRAMEWORKS[self.config.framework].needs_mpirun

    @property
    def liveness(self) -> Liveness:
        return Liveness(seconds(self.config.host_timeout), has_heartbeats=self.spans_hosts)


def make_plan(config: Distributed, placement: Placement, env: Mapping[str, str], *, simulate: bool) -> Plan:
    """Returns the launch plan for this process, given the task's config and the detected cluster.

    With ``simulate``, a local process simulates all hosts, scaled down to fit one machine.
    """
    if placement.role == "rank":
        plan = _as_rank(config, placement, env)
    elif placement.role == "local" and simulate:
        plan = _simulation(config, placement, env)
    else:
        plan = _as_host(config, placement, env)
    return replace(plan, warnings=placement.warnings + plan.warnings, doubts_address=_doubts_address(plan))


def plan_in_process(config: Distributed, placement: Placement, env: Mapping[str, str]) -> Plan:
    """Returns the plan for a job whose only rank is the calling process."""
    return Plan(
        # Turn off hang_timeout, since the user may pause this process in a debugger.
        config=replace(_for_a_given_rank(config), hang_timeout=None),
        placement=replace(placement, rank=0, world_size=1, master_addr=LOOPBACK),
        members=(Member(0, placement.current_host, 1, devices.find(config.framework, env)),),
        membership=Membership(("rank 0",)),
        in_place=True,
        resized=True,
    )


def _for_a_given_rank(config: Distributed) -> Distributed:
    """Resets the job's size and ``max_restarts`` in the config, since whoever started this rank controls both."""
    return replace(config, nnodes=1, nproc_per_node="auto", max_restarts=0)


def _ranks_per_host(config: Distributed, gpus: Gpus, env: Mapping[str, str], hosts_here: int = 1) -> int:
    if config.nproc_per_node != "auto":
        return config.nproc_per_node
    return 1 if FRAMEWORKS[config.framework].one_rank_per_host else max(1, devices.auto_ranks(gpus, env) // hosts_here)


def _doubts_address(plan: Plan) -> bool:
    """Returns whether this host was given a loopback address for host 0, although it is not host 0.

    That can work for several launchers on one machine. If host 0 is known to be another machine, this raises
    ``ClusterError``.
    """
    place = plan.placement
    if not place.node_rank or not (is_loopback(plan.address) or plan.address == "0.0.0.0"):
        return False
    if place.hosts and place.hosts[0] != place.current_host and not is_loopback(place.hosts[0]):
        raise ClusterError(
            f"MASTER_ADDR is {plan.address} on {place.current_host}, where that means this host itself, but host 0 is "
            f"{place.hosts[0]}. Unset MASTER_ADDR, or set it to the address of host 0."
        )
    return True


def _simulation(config: Distributed, placement: Placement, env: Mapping[str, str]) -> Plan:
    hosts, most = node_range(config)
    elastic = hosts != most
    gpus = devices.find(config.framework, env)
    asked = hosts, ranks = hosts, _ranks_per_host(config, gpus, env, hosts)
    notes = []
    if shape := env.get(SHAPE_VARIABLE, "").strip():
        match = re.fullmatch(r"([1-9][0-9]{0,3})[xX]([1-9][0-9]{0,3})", shape)
        if not match:
            raise ClusterError(f"{SHAPE_VARIABLE} must be HOSTSxRANKS, such as 2x2 or 1x1, got {shape!r}.")
        hosts, ranks = int(match[1]), int(match[2])
        if hosts == ranks == 1:
            return replace(plan_in_process(config, placement, env), shrinking=_describe_shrinking(asked, (1, 1)))
    elif hosts * ranks > _MOST_LOCAL_RANKS:
        hosts, ranks = min(hosts, 2), min(ranks, 2)
        notes.append(_describe_shrinking(asked, (hosts, ranks)))
    if placement.warnings and hosts > 1:
        raise ClusterError(
            f"The job has {hosts} hosts, and every copy would simulate them all. {placement.warnings[0]}"
        )
    share = len(gpus) // hosts if len(gpus) >= hosts * ranks else 0
    if gpus and not share:
        notes.append(
            f"{hosts * ranks} ranks are more than the {len(gpus)} GPU(s) here, so they run on the CPU with gloo; "
            f"set {SHAPE_VARIABLE}=1x{len(gpus)} to use the GPUs."
        )
    names = tuple(f"localhost-{index}" if index else "localhost" for index in range(hosts))
    parts = [gpus.part(index * share, share) for index in range(hosts)]
    return Plan(
        config=config,
        placement=placement,
        members=tuple(
            Member(index, name, ranks, parts[index], parts[index].as_variables() if gpus else {})
            for index, name in enumerate(names)
        ),
        membership=Membership(names, hosts if elastic else None),
        resized=(hosts, ranks) != asked,
        shrinking=_describe_shrinking(asked, (hosts, ranks)),
        notes=tuple(notes),
    )


def _describe_shrinking(asked: tuple[int, int], given: tuple[int, int]) -> str:
    wanted, shape = ("{}x{}".format(*each) for each in (asked, given))
    text = f"Running {shape} ranks here instead of {wanted}; set {SHAPE_VARIABLE}={wanted} for all of them."
    return "" if asked == given else text


def _as_host(config: Distributed, placement: Placement, env: Mapping[str, str]) -> Plan:
    fewest, most = node_range(config)
    gpus = devices.find(config.framework, env)
    ranks = _ranks_per_host(config, gpus, env)
    placement = clusters.fit(placement, most, ranks)
    found = placement.nnodes
    if (found is None and fewest == most) or (found is not None and not fewest <= found <= most):
        raise ClusterError(
            f"The task has nnodes={config.nnodes!r}, but {placement.platform} started {found or 'a changing number of'}"
            f" host(s). Start as many hosts as the task asks for, or change nnodes."
        )
    if placement.node_rank is None or (placement.node_rank and placement.master_addr is None):
        raise ClusterError(
            f"{placement.platform} does not tell which host {placement.current_host} is, or where host 0 is. "
            "Run `flyte-distributed info` here to see what was found."
        )
    member = Member(placement.node_rank, placement.current_host, ranks, gpus)
    count = found or most
    names = placement.hosts if len(placement.hosts) == count else kubeflow.pod_names(placement, count)
    names = names or tuple(f"host {index}" for index in range(count))
    single = Plan(config=config, placement=placement, members=(member,), membership=Membership(names))
    if count == 1:
        return single
    return replace(
        single,
        membership=Membership(names, fewest if fewest != most else None),
        address=(placement.node_rank and placement.master_addr) or LOOPBACK,
        ports=(placement.master_port,),
        loopback=False,
    )


def _as_rank(config: Distributed, placement: Placement, env: Mapping[str, str]) -> Plan:
    rank, world, address = placement.rank, placement.world_size, placement.master_addr
    if rank is None or world is None or address is None:
        raise ClusterError(
            f"{placement.platform} started this process with no rank, so it has no part in the task. "
            "Start the task on workers only."
        )
    fewest, most = node_range(config)
    ranks = config.nproc_per_node
    if ranks != "auto" and not fewest * ranks <= world <= most * ranks:
        raise ClusterError(
            f"The task asks for {config.nnodes} x {ranks} = {most * ranks} ranks, but {placement.platform} started "
            f'{world}. Start {most * ranks}, or set nproc_per_node="auto" to take what the launcher gives.'
        )
    gpus = devices.find(config.framework, env)
    first = placement.master_port + 1 if placement.master_port + _SPARE_PORTS < 2**16 else 2**16 - 2 * _SPARE_PORTS - 1
    return Plan(
        config=replace(_for_a_given_rank(config), hang_timeout=config.hang_timeout if world > 1 else None),
        placement=placement,
        members=(Member(rank, placement.current_host, 1, gpus, node=placement.node_rank),),
        membership=Membership(tuple(f"rank {index}" for index in range(world))),
        in_place=True,
        address=address if rank else LOOPBACK,
        ports=tuple(range(first, first + _SPARE_PORTS)) if world > 1 else (0,),
        # torchrun already listens on the master port if it serves the store itself.
        framework_port=placement.master_port if world > 1 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True" else 0,
        loopback=world == 1 or address in (LOOPBACK, "localhost"),
        warnings=tuple(_signs_of_too_few(config, placement, gpus)) if ranks == "auto" else (),
    )


def _signs_of_too_few(config: Distributed, place: Placement, gpus: Gpus) -> Iterator[str]:
    """Yields warnings if an outer launcher has started fewer ranks than there are hosts or GPUs.

    With ``nproc_per_node="auto"`` the launcher decides the size, and a forgotten option gives a single rank.
    """
    if (world := place.world_size or 1) < node_range(config)[0]:
        yield f"The task has nnodes={config.nnodes!r}, but {place.platform} started {world} rank(s) in all."
    here = 1 if world == 1 else place.local_world_size
    if here and here < len(gpus) and not FRAMEWORKS[config.framework].one_rank_per_host:
        yield (
            f"{place.platform} started {here} rank(s) on {place.current_host}, which has {len(gpus)} GPUs. Start a "
            "rank for each GPU, or set nproc_per_node to a number if that is not what you want."
        )

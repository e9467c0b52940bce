"""Small jobs that end in each way that a cluster can end them.

The plugin preloads a framework that a task's file names. This one names none, which spares each pod seconds.
"""

import json
import os
import signal
import time

import psutil
from flytekit import FlyteFile, Resources, Secret, current_context, dynamic, map_task, task, workflow
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import Distributed, Kubernetes

if os.environ.get("_F_WN", "").endswith(f"-worker-{os.environ.get('BROKEN_POD')}"):
    raise ImportError("this pod lacks a package")
if os.environ.get("_F_WN", "").endswith(f"-worker-{os.environ.get('CRASHING_POD')}"):
    os._exit(139)
if os.environ.get("_F_WN", "").endswith(f"-worker-{os.environ.get('LATE_POD')}"):
    time.sleep(0 if "TORCHELASTIC_RUN_ID" in os.environ else 40)

SMALL = {"requests": Resources(cpu="500m", mem="1Gi"), "limits": Resources(cpu="2", mem="2Gi")}
TWO = Distributed(nnodes=2, nproc_per_node=1, host_timeout=15)
#: The name of the Kubernetes secret that the suite makes.
SECRET = "flytedistributedsuite"


def context():
    return current_context().distributed_training_context


def attempt():
    return int(os.environ["FLYTE_ATTEMPT_NUMBER"])


def load():
    """The steps that have been taken so far."""
    checkpoint = context().load_checkpoint()
    return [int(step) for step in (checkpoint.path / "steps").read_text().split()] if checkpoint else []


def save(steps, seconds=0):
    with context().save_checkpoint(len(steps)) as folder:
        time.sleep(seconds)
        if context().is_main:
            (folder / "steps").write_text(" ".join(map(str, steps)))
    print(f"saved {len(steps)} steps")


def train_until_stopped(save_seconds=0):
    """Returns at once, with the count of its steps, if it resumes."""
    if steps := load():
        return len(steps)
    print("training")
    while not steps or not context().should_stop():
        steps.append(len(steps))
        time.sleep(0.1)
    save(steps, save_seconds)
    return -1


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"), **SMALL)
def places() -> list[str]:
    return [f"{context().rank} on {context().current_host}"]


@task(task_config=TWO, **SMALL)
def has_no_outputs() -> None:
    pass


def fail_on_the_last_rank():
    if context().rank == context().world_size - 1:
        print("batch 41 looks odd")
        raise ValueError("the loss is not a number")
    time.sleep(600)


@task(task_config=TWO, retries=1, **SMALL)
def fails() -> None:
    fail_on_the_last_rank()


@task(task_config=Distributed(nproc_per_node=1), **SMALL)
def fails_on_one_host() -> None:
    fail_on_the_last_rank()


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, target=Kubernetes(clean_pod_policy="none")), **SMALL)
def fails_and_keeps_its_pods() -> None:
    fail_on_the_last_rank()


@task(task_config=TWO, retries=1, **SMALL)
def trains(save_seconds: int) -> int:
    return train_until_stopped(save_seconds)


@task(task_config=TWO, retries=1, **SMALL)
def trains_once() -> int:
    """Saves before it trains, since a pod that is deleted by force has no time to."""
    if steps := load():
        return len(steps)
    save([0, 1, 2])
    print("training")
    while not context().should_stop():
        time.sleep(0.1)
    return -1


@task(task_config=TWO, retries=1, **SMALL)
def loses_a_host(host: int, signal_name: str) -> int:
    if steps := load():
        return len(steps)
    save([0, 1, 2])
    if context().node_rank == host:
        [main] = [each for each in psutil.Process().parents() if "pyflyte-execute" in " ".join(each.cmdline()[:2])]
        main.send_signal(signal.Signals[signal_name])
    time.sleep(600)
    return -1


@task(
    task_config=Distributed(nnodes="2:3", nproc_per_node=1, max_restarts=3, grace_period=60, host_timeout=15), **SMALL
)
def is_elastic(save_first: bool) -> list[int]:
    """Saves the world size once it has three hosts: at once, or when stopped. It ends when three resume from that."""
    ctx, sizes = context(), load()
    if sizes and ctx.world_size == 3:
        return sizes
    if save_first and ctx.world_size == 3:
        save([3])
    print(f"training on {ctx.world_size}")
    while not ctx.should_stop():
        time.sleep(0.1)
    save([*sizes, ctx.world_size], 3)
    return []


@task(task_config=Distributed(nnodes="2:3", nproc_per_node=1, max_restarts=3, host_timeout=15), **SMALL)
def has_the_readmes_loop(steps: int) -> str:
    """Notes every step's samples in its state. It takes its time until it has lost its third host and regained it."""
    import torch

    ctx = context()
    ctx.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    loader = torch.utils.data.DataLoader(range(120), batch_sampler=ctx.batch_sampler(120, 12), num_workers=1)
    state = {"model": model, "optimizer": optimizer, "samples": [], "sizes": ""}
    for step, rows in ctx.steps(steps, state, loader):
        loss = (model(torch.ones(len(rows), 1)) - rows[:, None]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ctx.report(step, loss=loss)
        torch.distributed.all_gather_object(parts := [None] * ctx.world_size, rows.tolist())
        state["samples"].append(sorted(row for part in parts for row in part))
        if not state["sizes"].endswith(size := str(ctx.world_size)):
            state["sizes"] += size
        print(f"step {step} after sizes {state['sizes']}")
        time.sleep(0 if state["sizes"].endswith("323") else 0.5)
    return json.dumps([state["sizes"], state["samples"], model.module.weight.item()])


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, target=Kubernetes(active_deadline=45)), retries=1, **SMALL)
def has_a_deadline() -> int:
    return train_until_stopped()


@task(task_config=Distributed(nproc_per_node=1, target=Kubernetes(active_deadline=0.1)), **SMALL)
def is_overdue() -> int:
    return train_until_stopped()


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, grace_period=20, host_timeout=8), retries=3, **SMALL)
def never_ends() -> None:
    """Takes one step in each run, and saves it only if it is stopped."""
    steps = load()
    print(f"training from step {len(steps)}")
    while not context().should_stop():
        time.sleep(0.1)
    save([*steps, len(steps)])


@task(task_config=Distributed(nnodes="1:2", nproc_per_node=1, max_restarts=3, host_timeout=8), **SMALL)
def is_elastic_for_ever() -> None:
    """Saves the world size of each round as it starts, and a 0 if the round is stopped."""
    save(sizes := [*load(), context().world_size])
    print("has trained on", *sizes)
    while not context().should_stop():
        time.sleep(0.1)
    save([*sizes, 0], seconds=1)


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, target=Kubernetes(ttl_after_finished=1)), retries=1, **SMALL)
def has_a_short_ttl() -> int:
    return attempt()


class SlowToStore:
    """Its conversion to an output begins after all ranks have returned, and outlasts the start of a retry."""

    def __reduce__(self):
        print("storing the result")
        time.sleep(10)
        return int, (0,)


@task(task_config=Distributed(nproc_per_node=1, grace_period=60), retries=1, **SMALL)
def finishes_slowly() -> tuple[int, SlowToStore]:
    return attempt(), SlowToStore()


@task(task_config=TWO, retries=1, **SMALL)
def needs_recovery() -> int:
    if attempt() == 0:
        if steps := load():
            return len(steps)
        save(list(range(7)))
    raise FlyteRecoverableException("the data is not there yet")


@task(
    task_config=Distributed(nnodes=2, nproc_per_node=1, output_rank="all"),
    secret_requests=[Secret(group=SECRET, key="token", mount_requirement=Secret.MountType.ENV_VAR)],
    **SMALL,
)
def reads_a_secret() -> list[str]:
    return [current_context().secrets.get(SECRET, "token")]


@task(task_config=TWO, retries=1, **SMALL)
def times_hosts(number: int) -> int:
    if number == 20 and attempt() == 0:  # Its retry must not take a neighbour's result for its own.
        raise FlyteRecoverableException("only the first time")
    return number * context().nnodes


@workflow
def mapped(numbers: list[int]) -> list[int]:
    return map_task(times_hosts)(number=numbers)


@dynamic(**SMALL)
def on_each_size(sizes: list[int]) -> list[int]:
    return [times_hosts.with_config(nnodes=hosts)(number=100) for hosts in sizes]


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, log_ranks=[0]), enable_deck=True, **SMALL)
def fails_with_a_deck() -> None:
    ctx = context()
    if ctx.rank == 1:
        (ctx.log_dir / "traces").mkdir()
        (ctx.log_dir / "traces" / "step-41.json").write_text("a trace")
        print("\n".join(f"batch {number}" for number in range(42)))
        raise ValueError("the loss is not a number")
    time.sleep(3600)


@task(**SMALL)
def reads(uris: list[str]) -> list[str]:
    """Only a pod is sure to have the rights to the store."""
    texts = []
    for uri in uris:
        with FlyteFile(uri).open("r") as file:
            texts.append(file.read())
    return texts

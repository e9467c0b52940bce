from dataclasses import replace

import pytest

from flytekitplugins.distributed import ClusterError, Distributed, clusters
from flytekitplugins.distributed.placement import Placement
from flytekitplugins.distributed.runtime import plan as planning

HOST = Placement(platform="slurm", role="host", current_host="b", nnodes=2, node_rank=1, master_addr="a")
RANK = replace(HOST, platform="mpi", role="rank", rank=2, world_size=4)


def simulate(gpus, **fields):
    env = {"PATH": "", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    planned = planning.make_plan(Distributed(**fields), clusters.local(), env, simulate=True)
    return [(member.ranks, member.env.get("CUDA_VISIBLE_DEVICES")) for member in planned.members], planned.notes


def test_gpus_are_divided_among_simulated_hosts():
    assert simulate(["4", "5", "6", "7"], nnodes=2) == ([(2, "4,5"), (2, "6,7")], ())
    assert simulate(["0", "1", "2", "3"], nnodes=2, framework="jax") == ([(1, "0,1"), (1, "2,3")], ())


def test_with_more_ranks_than_gpus_it_says_so_and_hides_them():
    members, (notice,) = simulate(["0"], nnodes=2, nproc_per_node=2)
    assert members == [(2, ""), (2, "")]
    assert "4 ranks are more than the 1 GPU(s)" in notice and "gloo" in notice


def test_auto_never_counts_cpus(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 96)
    planned = planning.make_plan(Distributed(), clusters.local(), {"CUDA_VISIBLE_DEVICES": ""}, simulate=True)
    assert planned.members[0].ranks == 1


def test_a_registered_task_keeps_its_shape():
    env = {"FLYTE_DISTRIBUTED_LOCAL": "1x1"}
    planned = planning.make_plan(Distributed(nproc_per_node=16), clusters.local(), env, simulate=False)
    assert (planned.members[0].ranks, planned.in_place) == (16, False)


@pytest.mark.parametrize("shape", ["2", "0x2", "2x", "2x2x2", "two"])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ClusterError, match=f"such as 2x2 or 1x1, got '{shape}'"):
        planning.make_plan(Distributed(), clusters.local(), {"FLYTE_DISTRIBUTED_LOCAL": shape}, simulate=True)


@pytest.mark.parametrize(
    ("placement", "fields", "message"),
    [
        (HOST, {"nnodes": 3}, "nnodes=3, but slurm started 2"),
        (RANK, {"nnodes": 2, "nproc_per_node": 4}, "2 x 4 = 8 ranks, but mpi started 4"),
    ],
)
def test_a_mismatch_gives_both_values(placement, fields, message):
    with pytest.raises(ClusterError, match=message):
        planning.make_plan(Distributed(**fields), placement, {}, simulate=True)


@pytest.mark.parametrize("fields", [{"nnodes": 3}, {"nnodes": 1, "nproc_per_node": 4}])
def test_a_rank_takes_its_launchers_shape(fields):
    assert len(planning.make_plan(Distributed(**fields), RANK, {}, simulate=True).membership.names) == 4


def warnings(placement, gpus="", **fields):
    env = {"PATH": "", "CUDA_VISIBLE_DEVICES": gpus}
    return planning.make_plan(Distributed(**fields), placement, env, simulate=True).warnings


def test_a_launcher_that_starts_too_few_for_auto_is_pointed_out():
    lone = replace(RANK, node_rank=0, nnodes=1, rank=0, world_size=1)
    assert warnings(lone, nnodes=2) == ("The task has nnodes=2, but mpi started 1 rank(s) in all.",)
    assert "started 1 rank(s) on b, which has 8 GPUs" in warnings(lone, "0,1,2,3,4,5,6,7")[0]
    assert "started 2 rank(s) on b, which has 3 GPUs" in warnings(replace(RANK, local_world_size=2), "0,1,2")[0]


def test_a_size_that_was_asked_for_or_that_fits_is_not():
    lone = replace(RANK, node_rank=0, nnodes=1, rank=0, world_size=1)
    assert warnings(lone, "0,1", nproc_per_node=1) == warnings(lone, "0,1", framework="jax") == ()
    assert warnings(replace(RANK, local_world_size=2), "0,1", nnodes=2) == ()


@pytest.mark.parametrize("address", ["localhost", "127.0.0.1", "127.0.1.1", "::1", "0.0.0.0"])
@pytest.mark.parametrize("placement", [HOST, RANK])
def test_a_loopback_master_is_refused_at_once_on_a_host_that_is_known_to_be_another(placement, address):
    known = replace(placement, hosts=("a", "b"), master_addr=address)
    with pytest.raises(ClusterError, match=f"MASTER_ADDR is {address} on b.* host 0 is a"):
        planning.make_plan(Distributed(nnodes=2), known, {}, simulate=True)


@pytest.mark.parametrize("signs", [{"PMIX_RANK": "1"}, {"PBS_JOBID": "7.server", "PALS_RANKID": "0"}])
def test_under_a_launcher_that_is_not_understood_several_hosts_are_refused_and_one_goes_on(signs):
    def plan(nnodes, **env):
        env = {"PATH": "", **signs, **env}
        return planning.make_plan(Distributed(nnodes=nnodes), clusters.detect(env), env, simulate=True)

    with pytest.raises(ClusterError, match=r"2 hosts, and every copy would simulate.*_RANK.*PLATFORM=local"):
        plan(2)
    assert len(plan(1).warnings) == 1
    assert len(plan(2, FLYTE_DISTRIBUTED_PLATFORM="local").members) == 2

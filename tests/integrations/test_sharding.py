"""Libraries that send rank 0's path to all ranks, on hosts with their own disks."""

import json
from pathlib import Path

import pytest

from tests.rigs.components import require_module

SHARDED = Path(__file__).with_name("tasks") / "sharded.py"

pytestmark = pytest.mark.usefixtures("short_exits")


def test_lightning_fabric_and_deepspeed_store_every_hosts_shards_and_resume_from_them(cluster):
    require_module("deepspeed")
    first = cluster.job(SHARDED, "every_library").start()
    assert "Every run has been cut short" in first.wait().message
    first.exit_codes()
    stored = "\n".join(cluster.store.list(first.checkpoint_prefix))
    for shard in ("trainer.ckpt/__1_0.distcp", "fabric/__1_0.distcp", "zero_pp_rank_1_mp_rank_00_optim_states.pt"):
        assert shard in stored

    retry = first.retry().start()
    retry.exit_codes()
    for results in json.loads(retry.wait().outputs["o0"]):
        for resumed, undisturbed in results.values():
            assert (resumed.pop("first step"), undisturbed.pop("first step")) == (5, 1)
            assert resumed == undisturbed
        assert results["shards"][0]["best"] != results["shards"][0]["last"]
        assert results["shards"][0]["on disk"] == ["best.ckpt", "epoch=0-step=8.ckpt"]
    links = [each for job in (first, retry) for each in job.hosts[1].tmp.rglob(job.pod_names[0])]
    assert links == []

"""A plain script under AWS's own start-up script and torchrun driver, as ModelTrainer runs it."""

import importlib.metadata
import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.rigs.components import missing, require_module
from tests.rigs.sagemaker_job import TrainingJob

pytestmark = pytest.mark.slow

SCRIPT = """
import json, torch
from flytekitplugins.distributed import DistributedTrainingContext

ctx = DistributedTrainingContext.detect()
ctx.init_process_group()
total = torch.tensor(ctx.rank)
torch.distributed.all_reduce(total)
names = "rank local_rank node_rank world_size local_world_size nnodes current_host hosts master_addr master_port"
seen = {name: getattr(ctx, name) for name in names.split()}
with open(f"/opt/ml/model/{torch.distributed.get_rank()}.json", "w") as file:
    json.dump({**seen, "total": total.item()}, file)
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def drivers():
    require_module("torch")
    try:
        package = importlib.metadata.distribution("sagemaker-train")
    except importlib.metadata.PackageNotFoundError:
        missing("the package sagemaker-train is not installed")
    return Path(package.locate_file("sagemaker/train/container_drivers"))


def test_detect_gives_the_right_ranks(drivers, network, blobstore, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    folder = "/opt/ml/input/data/sm_drivers"
    # The first script would print the whole environment of whoever runs the tests.
    start = (
        f'"$0" {folder}/scripts/environment.py >/dev/null && . /opt/ml/input/sm_training.env && '
        f'"$0" {folder}/distributed_drivers/torchrun_driver.py'
    )

    def add_drivers(host):
        copy = shutil.copytree(drivers, host.opt_ml / "input/data/sm_drivers")
        (copy / "sourcecode.json").write_text(json.dumps({"entry_script": "train.py"}))
        (copy / "distributed.json").write_text(json.dumps({"process_count_per_node": 2}))

    request = {
        "TrainingJobName": "model-trainer",
        "ResourceConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 2},
        "AlgorithmSpecification": {"ContainerEntrypoint": ["bash", "-c", start, sys.executable]},
    }
    job = TrainingJob(request, "us-east-1", network, blobstore).run(tmp_path, prepare=add_drivers)
    assert job.wait() == [0, 0], job.failure_reason
    for rank in range(4):
        assert json.loads((job.hosts[rank // 2].opt_ml / f"model/{rank}.json").read_text()) == {
            "rank": rank,
            "local_rank": rank % 2,
            "node_rank": rank // 2,
            "world_size": 4,
            "local_world_size": 2,
            "nnodes": 2,
            "current_host": f"algo-{rank // 2 + 1}",
            "hosts": ["algo-1", "algo-2"],
            "master_addr": "algo-1",
            "master_port": 7777,
            "total": 6,
        }

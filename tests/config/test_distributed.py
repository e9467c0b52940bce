import dataclasses
from datetime import timedelta
from pathlib import Path

import pytest

from flytekitplugins.distributed import Distributed, Keep, Kubernetes
from flytekitplugins.distributed.config import grace_seconds, node_range


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"nnodes": 0}, "nnodes must be .* got 0"),
        ({"nnodes": True}, "nnodes must be"),
        ({"nnodes": 2.0}, "nnodes must be"),
        ({"nnodes": "4:2"}, "got '4:2'"),
        ({"nnodes": "2:4"}, "Set max_restarts to 1 or more"),
        ({"nnodes": "2:4", "max_restarts": 1, "framework": "jax"}, 'needs framework="torch"'),
        ({"nproc_per_node": 0}, "nproc_per_node must be .* got 0"),
        ({"nproc_per_node": "gpu"}, "got 'gpu'"),
        ({"framework": "pytorch"}, "framework must be one of"),
        ({"target": Kubernetes}, "target must be"),
        ({"output_rank": -2}, "output_rank must be"),
        ({"nnodes": 2, "nproc_per_node": 2, "output_rank": 4}, "numbered 0 to 3"),
        ({"nproc_per_node": 2, "log_ranks": [2]}, "log_ranks names rank 2"),
        ({"log_ranks": 0}, "log_ranks must be a list"),
        ({"max_restarts": -1}, "max_restarts must be"),
        ({"join_timeout": "15m"}, "seconds or a datetime.timedelta"),
        ({"host_timeout": 1}, "host_timeout is 1 s.* at least 3 s"),
        ({"host_timeout": None}, "host_timeout must be"),
        ({"hang_timeout": 0}, "above zero"),
        ({"grace_period": float("nan")}, "finite"),
        ({"checkpoint_dir": ""}, "checkpoint_dir must be"),
        ({"keep_checkpoints": 3}, r"must be a Keep, such as Keep\(last=3\), got 3"),
    ],
)
def test_a_bad_value_is_refused_when_the_config_is_built(fields, message):
    with pytest.raises(ValueError, match=message):
        Distributed(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"last": 0}, "last must be .* got 0"),
        ({"every": True}, "every must be"),
        ({"best": "loss"}, 'needs mode="min" or mode="max", got None'),
        ({"best": "loss", "mode": "lowest"}, "got 'lowest'"),
        ({"best": True, "mode": "min"}, "must be the name of a metric"),
        ({"mode": "min"}, "Name the metric with best="),
    ],
)
def test_a_bad_rule_for_keeping_checkpoints_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Keep(**fields)


def test_the_config_is_frozen_hashable_and_keyword_only():
    config = Distributed(log_ranks=[1, 0], checkpoint_dir=Path("runs"))
    assert config in {Distributed(log_ranks=(0, 1), checkpoint_dir="runs")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.nnodes = 2
    with pytest.raises(TypeError):
        Distributed(2)


def test_ranges_and_durations_are_read():
    assert node_range(Distributed(nnodes="2:4", max_restarts=1)) == (2, 4)
    assert node_range(Distributed(nnodes="3")) == (3, 3)
    assert grace_seconds(Distributed()) == 20
    assert grace_seconds(Distributed(grace_period=timedelta(minutes=1))) == 60

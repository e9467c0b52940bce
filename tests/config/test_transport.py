import json
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.config import Distributed, Kubernetes, SageMaker
from flytekitplugins.distributed.config.transport import dump_config, load_config
from flytekitplugins.distributed.errors import DistributedError

# Registered tasks keep this text for as long as they exist. It must stay readable.
VERSION_1 = (
    '{"version":1,"task":"app.train","config":{"Distributed":{"nnodes":"2:4","nproc_per_node":8,'
    '"target":{"Kubernetes":{"ttl_after_finished":{"timedelta":3600.0}}},"max_restarts":3,"grace_period":1.5,'
    '"checkpoint_dir":"s3://bucket/\\u0024(run)","log_ranks":{"tuple":[0,8]}}}}'
)
VERSION_1_CONFIG = Distributed(
    nnodes="2:4",
    nproc_per_node=8,
    target=Kubernetes(ttl_after_finished=timedelta(hours=1)),
    max_restarts=3,
    grace_period=1.5,
    checkpoint_dir="s3://bucket/$(run)",
    log_ranks=[8, 0],
)

QUICK = settings(derandomize=True, max_examples=100, deadline=None, database=None)
durations = st.integers(1, 10**6) | st.floats(0.001, 10**6) | st.timedeltas(timedelta(seconds=1), timedelta(days=999))
configs = st.builds(
    Distributed,
    nnodes=st.integers(1, 500),
    framework=st.sampled_from(["torch", "tensorflow", "jax", "mpi"]),
    target=st.builds(Kubernetes, active_deadline=st.none() | durations),
    output_rank=st.sampled_from([0, -1, 3, "all"]),
    join_timeout=durations,
    checkpoint_dir=st.none()
    | st.text(st.characters(min_codepoint=32, codec="utf-8")).map("./{}".format).filter(lambda each: "://" not in each)
    | st.just(Path("/data")),
    inputs_may_change=st.booleans() | st.lists(st.text()),
    log_ranks=st.none() | st.lists(st.integers(0, 99)),
)
keys = st.sampled_from(["Distributed", "Kubernetes", "Duration", "seconds", "tuple", "dict", "timedelta", "nnodes"])
documents = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=5,
)


def test_version_1_is_still_read_and_written():
    assert load_config("app.train", VERSION_1) == VERSION_1_CONFIG
    assert dump_config("app.train", VERSION_1_CONFIG) == VERSION_1


def test_another_task_does_not_get_the_config():
    assert load_config("app.evaluate", VERSION_1) is None


@QUICK
@given(configs)
def test_every_config_arrives_as_it_left(config):
    text = dump_config("app.train", config)
    assert "$" not in text
    assert load_config("app.train", text) == config


def test_a_sagemaker_config_arrives_as_it_left():
    target = SageMaker(
        instance_type="ml.m5.large",
        max_run=timedelta(hours=2),
        subnets=["subnet-0a1b2c3d"],
        security_group_ids=["sg-0a1b2c3d"],
        tags={"tuple": "a", "timedelta": "b"},
        channels={"train": "s3://bucket/train"},
    )
    config = Distributed(nnodes=2, target=target)
    assert load_config("app.train", dump_config("app.train", config)) == config


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (VERSION_1.replace('"version":1', '"version":2'), "has format 2"),
        (VERSION_1.replace("max_restarts", "from_the_future"), "from_the_future"),
        (VERSION_1.replace("Kubernetes", "node_range"), "'node_range' is unknown"),
        (VERSION_1[:-9], "JSONDecodeError"),
        ("[]", "names no format"),
    ],
)
def test_unreadable_text_is_refused_with_the_reason(text, reason):
    with pytest.raises(DistributedError, match=f"FLYTE_DISTRIBUTED_CONFIG.*{reason}.*Install the release"):
        load_config("app.train", text)


@QUICK
@given(documents)
def test_any_json_is_a_config_or_a_clear_error(value):
    try:
        config = load_config("app.train", json.dumps({"version": 1, "task": "app.train", "config": value}))
    except DistributedError as error:
        assert "cannot be read" in str(error)
    else:
        assert isinstance(config, Distributed)

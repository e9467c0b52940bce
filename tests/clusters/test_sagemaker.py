import json
import os
import time
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.clusters import detect, sagemaker
from flytekitplugins.distributed.errors import ClusterError
from flytekitplugins.distributed.testing import setup_envars_for_testing

TWO = {"current_host": "algo-2", "hosts": ["algo-1", "algo-2"], "network_interface_name": "ethwe"}
VARIABLES = {"SM_CURRENT_HOST": "algo-2", "SM_HOSTS": '["algo-1","algo-2"]'}
GROUPS = {
    "current_host": "algo-3",
    "current_group_name": "train",
    "hosts": ["algo-1", "algo-2", "algo-3"],
    "instance_groups": [
        {"instance_group_name": "data", "instance_type": "ml.c5.xlarge", "hosts": ["algo-1"]},
        {"instance_group_name": "train", "instance_type": "ml.p4d.24xlarge", "hosts": ["algo-3", "algo-2"]},
    ],
}


@pytest.fixture
def env(tmp_path):
    return {"SAGEMAKER_BASE_DIR": str(tmp_path)}


@pytest.fixture
def write(tmp_path):
    def write(content, folder="input/config"):
        path = tmp_path / folder / "resourceconfig.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return write


@pytest.fixture(autouse=True)
def sleep(monkeypatch):
    sleep = mock.Mock()
    monkeypatch.setattr(time, "sleep", sleep)
    return sleep


def place(found):
    return found.hosts, found.node_rank, found.world_size, found.master_addr


def test_a_real_one_host_file(env, write):
    group = {"instance_group_name": "homogeneousCluster", "instance_type": "ml.m5.large", "hosts": ["algo-1"]}
    write(
        {
            "current_host": "algo-1",
            "current_instance_type": "ml.m5.large",
            "current_group_name": "homogeneousCluster",
            "hosts": ["algo-1"],
            "instance_groups": [group],
            "network_interface_name": "eth0",
        }
    )
    found = detect(env)
    assert (found.platform, found.role, found.instance_type) == ("sagemaker", "host", "ml.m5.large")
    assert place(found) == (("algo-1",), 0, 1, "algo-1")


@pytest.mark.parametrize("hosts", [("algo-1",), ("algo-1", "algo-2")])
def test_the_toolkits_training_environment(env, hosts):
    value = {"current_host": "algo-1", "hosts": hosts, "is_master": True, "num_gpus": 0, "instance_groups": ["a"]}
    assert place(detect({**env, "SM_TRAINING_ENV": json.dumps(value)})) == (hosts, 0, len(hosts), "algo-1")


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(TWO).encode("utf-8-sig"),
        json.dumps(TWO).encode("utf-16"),
        json.dumps(TWO, indent=2).replace("\n", "\r\n").encode(),
        {**TWO, "topology": None, "instance_groups": None, "current_group_name": None, "current_instance_type": None},
    ],
    ids=["bom", "utf-16", "crlf", "nulls"],
)
def test_other_spellings_of_one_file(env, write, content):
    write(content)
    found = sagemaker.from_file(env)
    assert place(found) == (("algo-1", "algo-2"), 1, 2, "algo-1")
    assert (found.current_host, found.network_interface_name) == ("algo-2", "ethwe")


def test_a_processing_job_has_another_path_and_no_interface(env, write):
    write({"current_host": "algo-1", "hosts": ["algo-1", "algo-2"]}, "config")
    found = detect(env)
    assert place(found) == (("algo-1", "algo-2"), 0, 2, "algo-1")
    assert found.network_interface_name is None


def test_the_job_is_this_hosts_instance_group(env, write):
    copied = {"SM_CURRENT_HOST": "algo-3", "SM_HOSTS": json.dumps(GROUPS["hosts"])}
    from_variables = sagemaker.from_variables({**copied, "SM_RESOURCE_CONFIG": json.dumps(GROUPS)})
    write(GROUPS)
    for found in (detect(env), from_variables):
        assert place(found) == (("algo-2", "algo-3"), 1, 2, "algo-2")
        assert found.instance_type == "ml.p4d.24xlarge"


@settings(derandomize=True, max_examples=30)
@given(st.permutations(range(1, 13)))
def test_twelve_hosts_get_one_order_however_they_are_listed(numbers):
    hosts = [f"algo-{n}" for n in numbers]
    found = sagemaker.from_variables({"SM_CURRENT_HOST": hosts[0], "SM_HOSTS": json.dumps(hosts)})
    assert place(found) == (tuple(f"algo-{n}" for n in range(1, 13)), numbers[0] - 1, 12, "algo-1")


@pytest.mark.parametrize("read", [detect, sagemaker.from_file])
def test_a_late_and_then_half_written_file_is_waited_for(env, write, sleep, read):
    stages = iter([b"", json.dumps(TWO).encode()[:30], TWO])
    sleep.side_effect = lambda _: write(next(stages))
    assert read({**env, "TRAINING_JOB_NAME": "job"}).node_rank == 1
    assert sleep.call_args_list == [mock.call(1)] * 3


def test_late_variables_are_waited_for(sleep):
    env = {"SM_CURRENT_HOST": "algo-2"}
    sleep.side_effect = lambda _: env.update(VARIABLES)
    assert sagemaker.from_variables(env).node_rank == 1


def test_what_never_comes_is_named(env, sleep):
    with pytest.raises(KeyError, match="SM_HOSTS is not set"):
        sagemaker.from_variables({"SM_CURRENT_HOST": "algo-1"})
    assert sleep.call_args_list == [mock.call(1)] * 9
    sleep.reset_mock()
    with pytest.raises(FileNotFoundError, match=f"{env['SAGEMAKER_BASE_DIR']}/input/config/resourceconfig.json"):
        sagemaker.from_file(env, tries=3, delay=0.5)
    assert sleep.call_args_list == [mock.call(0.5)] * 2
    with pytest.raises(ClusterError, match=r"TRAINING_JOB_NAME=job.*resourceconfig\.json.*SM_HOSTS"):
        detect({**env, "TRAINING_JOB_NAME": "job"})


@pytest.mark.parametrize("tries", [0, -1, 1.5])
def test_a_number_of_tries_that_would_never_end_is_refused(tries):
    with pytest.raises(ValueError, match="tries"):
        sagemaker.from_variables({}, tries=tries)


def test_a_notebook_is_local_at_once(env, tmp_path, sleep):
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/resource-metadata.json").write_text("{}")
    assert detect({**env, "SAGEMAKER_INTERNAL_IMAGE_URI": "image"}).platform == "local"
    sleep.assert_not_called()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({**TWO, "current_host": "algo-9"}, "'algo-9', which is not among its hosts"),
        ({"hosts": ["algo-1"]}, "None, which is not among"),
        ({**TWO, "hosts": "algo-2"}, "must be a list of names.*'algo-2'"),
        ({**TWO, "hosts": ["algo-2", "algo-2"]}, "'algo-2' more than once"),
        ({**TWO, "network_interface_name": 7}, "must be a string, not 7"),
        ({**GROUPS, "current_group_name": "data"}, "must include 'algo-3'"),
        (b'{"current_host": "a", "current_host": "b", "hosts": ["a", "b"]}', "'current_host' twice"),
        ([TWO], "must hold a JSON object"),
        (json.dumps(TWO).encode() + b" " * 2**20, "over 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_at_once(env, write, sleep, content, message):
    path = write(content)
    with pytest.raises(ClusterError, match=message) as error:
        detect({**env, "TRAINING_JOB_NAME": "job"})
    assert str(path) in str(error.value)
    sleep.assert_not_called()


@pytest.mark.parametrize(
    "content", [b"{'hosts': oops}", b"[" * 100_000, b"\xff\xfe\xfd"], ids=["quotes", "deep", "bytes"]
)
def test_broken_json_names_the_file(env, write, content):
    with pytest.raises(ClusterError, match=f"{write(content)} is not valid JSON"):
        sagemaker.from_file(env)


def test_wrong_variables_are_named_with_their_values():
    with pytest.raises(ClusterError, match=r"SM_HOSTS.*'algo-1,algo-2'"):
        sagemaker.from_variables({**VARIABLES, "SM_HOSTS": "algo-1,algo-2"})
    with pytest.raises(ClusterError, match=r"SM_CURRENT_HOST.*'algo-7'"):
        sagemaker.from_variables({**VARIABLES, "SM_CURRENT_HOST": "algo-7"})


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["algo-1", "algo-3", "train", "", " "]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["hosts", "instance_group_name", "instance_type"]), inner)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from([*GROUPS, "network_interface_name", "current_instance_type"]), JSON)
def test_any_value_is_read_or_refused(key, value):
    try:
        config = sagemaker.parse({**GROUPS, key: value}, "the source")
    except ClusterError as error:
        assert "the source" in str(error)
    else:
        assert config.current_host in config.hosts


def test_the_file_beats_variables_copied_from_the_first_host(env, write):
    write(TWO)
    assert detect({**env, **VARIABLES, "SM_CURRENT_HOST": "algo-1"}).current_host == "algo-2"


@pytest.mark.parametrize("name", ["algo-2", "ip-10-0-0-7"])
def test_the_mpi_rank_beats_variables_copied_from_the_first_host(env, name):
    mpi = {"PMIX_HOSTNAME": name, "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
    found = detect({**env, **VARIABLES, **mpi, "SM_CURRENT_HOST": "algo-1"})
    assert (found.role, found.current_host) == ("rank", "algo-2")
    assert place(found) == (("algo-1", "algo-2"), 1, 2, "algo-1")


@pytest.mark.parametrize(("group_rank", "hosts"), [(1, ("algo-1", "algo-2")), (0, ())])
def test_torchruns_numbering_is_never_contradicted(env, write, group_rank, hosts):
    write(TWO)
    ranks = {"RANK": group_rank, "GROUP_RANK": group_rank, "WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2, "MASTER_ADDR": "m"}
    found = detect({**env, "TORCHELASTIC_RUN_ID": "x", **{name: str(value) for name, value in ranks.items()}})
    assert (found.platform, found.current_host, found.network_interface_name) == ("torchrun", "algo-2", "ethwe")
    assert place(found) == (hosts, group_rank, 2, "m")


def test_the_environment_for_unit_tests():
    with mock.patch.dict(os.environ, clear=True):
        setup_envars_for_testing()
        assert detect().platform == "testing"
        for found in (detect(), sagemaker.from_variables(os.environ)):
            assert (found.current_host, found.hosts, found.network_interface_name) == (
                "host1",
                ("host1", "host2"),
                "nw",
            )
        del os.environ["SM_HOSTS"], os.environ["SM_CURRENT_HOST"]
        assert detect().platform == "local"

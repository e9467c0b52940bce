"""The key of a job with ssh logins cannot be worked out from what other users of a cluster can see."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flytekitplugins.distributed import ClusterError, Distributed, clusters
from flytekitplugins.distributed.flyte1.task_process import FlytekitPrefix
from flytekitplugins.distributed.runtime.plan import make_plan
from flytekitplugins.distributed.runtime.spec import JobSpec, make_key
from flytekitplugins.distributed.storage.files import Storage


def key_of(host, framework="mpi"):
    config, env = Distributed(nnodes=2, framework=framework), {"RANK": str(host), "WORLD_SIZE": "2", "MASTER_ADDR": "a"}
    plan = make_plan(config, clusters.detect(env), env, simulate=False)
    return make_key(JobSpec(plan=plan, work=print, name="train", identity="job 7", folder=Path()))


def test_hosts_with_one_home_have_one_key_and_another_user_has_another(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "owner"))
    with ThreadPoolExecutor(8) as hosts:
        [key] = set(hosts.map(key_of, [0, 1] * 4))
    [file] = (tmp_path / "owner" / ".flyte").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600 and key != key_of(0, "torch")
    monkeypatch.setenv("HOME", str(tmp_path / "other"))
    assert key_of(0) != key


def test_a_file_that_others_can_open_is_refused_and_the_variable_needs_none(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    key_of(0)
    os.chmod(tmp_path / ".flyte" / "distributed-secret", 0o640)
    with pytest.raises(ClusterError, match=r"other users can open it\. Remove it"):
        key_of(0)
    monkeypatch.setenv("FLYTE_DISTRIBUTED_SECRET", "given")
    assert key_of(0) == key_of(1)


def test_a_registered_jobs_hosts_wait_for_host_0s_secret_which_outlasts_its_container(tmp_path):
    own, other = (FlytekitPrefix(str(tmp_path / name), Storage()) for name in "ab")
    with pytest.raises(ClusterError, match="Host 0 did not start within join_timeout") as raised:
        own.secret(is_host_0=False, join_timeout=0)
    assert raised.value.retryable
    with ThreadPoolExecutor(1) as host_1:
        waited = host_1.submit(own.secret, is_host_0=False, join_timeout=60)
        first, again = (own.secret(is_host_0=True, join_timeout=60) for _ in range(2))
    assert waited.result() == first == again != other.secret(is_host_0=True, join_timeout=60)

"""The variables that a TensorFlow rank gets. None of this imports TensorFlow."""

import json
import os
import socket
from unittest import mock

import pytest

from flytekitplugins.distributed import clusters
from flytekitplugins.distributed.frameworks import tensorflow
from flytekitplugins.distributed.frameworks.devices import GpuShare
from flytekitplugins.distributed.placement import Placement

ADDRESSES = [("192.0.2.1", 4001), ("192.0.2.1", 4002), ("2001:db8::2", 4001), ("2001:db8::2", 4002)]


def wired(env, *, gpus=None):
    place = Placement(platform="local", role="rank", current_host="b", rank=3, local_rank=1, local_world_size=2)
    with mock.patch.dict(os.environ, env, clear=True), socket.socket() as reserved:
        tensorflow.TensorFlow(place, ADDRESSES, gpus or GpuShare()).start(reserved)
        return dict(os.environ)


def test_tf_config_has_a_port_per_worker_and_ipv6_in_brackets():
    inherited = clusters.without_launcher({"TF_CONFIG": '{"cluster": {"worker": ["stale:1"]}}'})
    assert json.loads(wired(inherited)["TF_CONFIG"]) == {
        "cluster": {"worker": ["192.0.2.1:4001", "192.0.2.1:4002", "[2001:db8::2]:4001", "[2001:db8::2]:4002"]},
        "task": {"type": "worker", "index": 3},
    }


def test_a_launchers_own_tf_config_is_kept():
    theirs = '{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "worker", "index": 0}}'
    assert wired({"TF_CONFIG": theirs})["TF_CONFIG"] == theirs


@pytest.mark.parametrize(
    ("installed", "env", "flag"), [(True, {}, "1"), (True, {"TF_USE_LEGACY_KERAS": "0"}, "0"), (False, {}, None)]
)
def test_the_legacy_keras_flag_needs_tf_keras_and_yields_to_the_user(monkeypatch, installed, env, flag):
    monkeypatch.setattr(tensorflow, "find_spec", lambda name: installed)
    assert wired(env).get("TF_USE_LEGACY_KERAS") == flag


def test_peers_are_added_to_the_users_proxy_exceptions():
    env = wired({"NO_PROXY": ".example.com"})
    assert {env[name] for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy")} == {".example.com,192.0.2.1,2001:db8::2"}


@pytest.mark.parametrize(("share", "seen"), [(GpuShare(4, 1, 2), "6,7"), (GpuShare(4, 0, 1), "4,5,6,7")])
def test_gpus_are_divided_only_among_the_ranks_that_see_the_same_ones(share, seen):
    assert wired({"PATH": "", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, gpus=share)["CUDA_VISIBLE_DEVICES"] == seen

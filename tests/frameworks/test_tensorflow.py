"""The variables that a TensorFlow rank gets. None of this imports TensorFlow."""

import json
import os
import socket
from unittest import mock

import pytest

from flytekitplugins.distributed.frameworks import tensorflow
from flytekitplugins.distributed.placement import Placement

ADDRESSES = [("192.0.2.1", 4001), ("192.0.2.1", 4002), ("2001:db8::2", 4001), ("2001:db8::2", 4002)]


def wired(env, *, in_place=False):
    place = Placement(platform="local", role="rank", current_host="b", rank=3, local_rank=1, local_world_size=2)
    with mock.patch.dict(os.environ, env, clear=True), socket.socket() as reserved:
        tensorflow.TensorFlow(place, ADDRESSES, in_place=in_place).start(reserved)
        return dict(os.environ)


def test_tf_config_has_a_port_per_worker_and_ipv6_in_brackets():
    assert json.loads(wired({"TF_CONFIG": '{"cluster": {"worker": ["stale:1"]}}'})["TF_CONFIG"]) == {
        "cluster": {"worker": ["192.0.2.1:4001", "192.0.2.1:4002", "[2001:db8::2]:4001", "[2001:db8::2]:4002"]},
        "task": {"type": "worker", "index": 3},
    }


def test_a_launchers_own_tf_config_is_kept():
    theirs = '{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "worker", "index": 0}}'
    assert wired({"TF_CONFIG": theirs}, in_place=True)["TF_CONFIG"] == theirs


@pytest.mark.parametrize(
    ("installed", "env", "flag"), [(True, {}, "1"), (True, {"TF_USE_LEGACY_KERAS": "0"}, "0"), (False, {}, None)]
)
def test_the_legacy_keras_flag_needs_tf_keras_and_yields_to_the_user(monkeypatch, installed, env, flag):
    monkeypatch.setattr(tensorflow, "find_spec", lambda name: installed)
    assert wired(env).get("TF_USE_LEGACY_KERAS") == flag


def test_peers_are_added_to_the_users_proxy_exceptions():
    env = wired({"NO_PROXY": ".example.com"})
    assert {env[name] for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy")} == {".example.com,192.0.2.1,2001:db8::2"}


def test_ranks_on_one_host_divide_its_gpus(monkeypatch):
    monkeypatch.setattr(
        "flytekitplugins.distributed.frameworks.framework.visible_gpus", lambda env: ["4", "5", "6", "7"]
    )
    assert wired({})["CUDA_VISIBLE_DEVICES"] == "6,7"

import socket
from dataclasses import replace

import pytest

from flytekitplugins.distributed.clusters import local, network

LOOPBACK_NAME = socket.if_indextoname(1)


def defaults(env, **fields):
    return network.defaults(replace(local(), **fields), env)


def test_both_libraries_are_pinned_to_an_interface_that_exists():
    both = {"NCCL_SOCKET_IFNAME": LOOPBACK_NAME, "GLOO_SOCKET_IFNAME": LOOPBACK_NAME}
    assert defaults({}, network_interface_name=LOOPBACK_NAME) == both
    assert defaults({}, network_interface_name="ethwe") == {}


@pytest.mark.parametrize(
    ("instance_type", "expected"),
    [
        ("ml.m5.large", {}),
        ("ml.g5.48xlarge", {"FI_PROVIDER": "efa"}),
        ("ml.p4d.24xlarge", {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1"}),
    ],
)
def test_efa_follows_the_instance_type(instance_type, expected):
    assert defaults({"FLYTE_DISTRIBUTED_LEGACY_EFA": "0"}, instance_type=instance_type) == expected
    legacy = {**expected, "NCCL_PROTO": "simple", "RDMAV_FORK_SAFE": "1"}
    assert defaults({"FLYTE_DISTRIBUTED_LEGACY_EFA": "1"}, instance_type=instance_type) == legacy


def test_the_users_values_win():
    env = {"NCCL_SOCKET_IFNAME": "^docker0", "FI_PROVIDER": "tcp", "FI_EFA_USE_DEVICE_RDMA": ""}
    added = defaults(env, network_interface_name=LOOPBACK_NAME, instance_type="ml.p4d.24xlarge")
    assert added == {"GLOO_SOCKET_IFNAME": LOOPBACK_NAME}


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("127.0.0.1", LOOPBACK_NAME),
        ("127.0.1.1", LOOPBACK_NAME),
        ("::ffff:127.0.0.1", LOOPBACK_NAME),
        ("203.0.113.254", None),
        ("a-name", None),
    ],
)
def test_the_interface_of_an_address(address, expected):
    assert network.interface_of(address) == expected

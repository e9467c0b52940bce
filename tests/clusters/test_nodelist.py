import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.clusters.nodelist import expand_counts, expand_hosts
from flytekitplugins.distributed.errors import ClusterError
from tests.rigs.components import require_program


@pytest.mark.parametrize(
    ("nodelist", "hosts"),
    [
        ("n[009-011]", "n009 n010 n011"),
        ("b04-[09-10]", "b04-09 b04-10"),
        ("linux[1,2]", "linux1 linux2"),
        ("alpha,beta,gamma", "alpha beta gamma"),
        ("nodeA,nodeB[001,003],nodeC", "nodeA nodeB001 nodeB003 nodeC"),
        ("c1001a-s[11,17]", "c1001a-s11 c1001a-s17"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
    ],
)
def test_recorded_lists(nodelist, hosts):
    assert expand_hosts(nodelist, "LIST") == hosts.split()


@pytest.mark.parametrize("nodelist", ["", ",", "n[1-2", "n1]", "n[]", "n[2-1]", "n[a-b]", "n[1,,2]", "n[[1]]", "n[²]"])
def test_a_malformed_list_is_refused(nodelist):
    with pytest.raises(ClusterError, match="LIST is not a Slurm node list"):
        expand_hosts(nodelist, "LIST")


@pytest.mark.parametrize("nodelist", ["n[0-100000]", "n[1-999999999999999]", "a[1-9999]b[1-9999]c[1-9999]"])
def test_a_huge_list_is_refused_before_it_is_expanded(nodelist):
    with pytest.raises(ClusterError, match="more than 100,000 hosts"):
        expand_hosts(nodelist, "LIST")


def test_the_largest_list_is_read():
    assert expand_hosts("n[1-100000]", "LIST")[-1] == "n100000"


def test_task_counts():
    assert expand_counts("1(x2)", "COUNTS") == [1, 1]
    assert expand_counts("2(x3),1", "COUNTS") == [2, 2, 2, 1]
    for counts in ("2x3", "2(x999999999)"):
        with pytest.raises(ClusterError, match="COUNTS"):
            expand_counts(counts, "COUNTS")


SPANS = st.builds(
    lambda first, extra, width: f"{first:0{width}}" + (f"-{first + extra:0{width}}" if extra else ""),
    st.sampled_from([0, 1, 8, 9, 10, 98, 99, 998]),
    st.integers(0, 3),
    st.integers(1, 4),
)
PREFIXES = st.sampled_from(["n", "gpu-", "c1001a-s", "r0", "a.b_"])
GROUPS = st.builds(
    lambda prefix, spans: f"{prefix}[{','.join(spans)}]", PREFIXES, st.lists(SPANS, min_size=1, max_size=3)
)
NAMES = st.sampled_from(["alpha", "node007", "192.0.2.4"]) | st.lists(GROUPS, min_size=1, max_size=3).map("".join)


def test_generated_lists_agree_with_scontrol(tmp_path):
    scontrol = require_program("scontrol")
    # Without a configuration file scontrol would look for a controller in DNS.
    (tmp_path / "slurm.conf").write_text("ClusterName=lists\nSlurmctldHost=localhost\n")

    @settings(derandomize=True, max_examples=150, deadline=None)
    @given(st.lists(NAMES, min_size=1, max_size=4).map(",".join))
    def agree(nodelist):
        command = [scontrol, "show", "hostnames", nodelist]
        theirs = subprocess.check_output(command, env={"SLURM_CONF": str(tmp_path / "slurm.conf")}, text=True)
        assert expand_hosts(nodelist, "LIST") == theirs.split()

    agree()

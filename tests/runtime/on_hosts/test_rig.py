"""Other tests believe what the rig tells them, so it is checked against things that are known."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.rigs.processes import wait_until


def test_hosts_have_their_own_names_and_folders(network):
    one, two = network.add("one"), network.add("two", hostname="other", resolvable=False)
    assert two.run(["uname", "-n"]) == "other\n"
    assert one.start(["getent", "hosts", "two"]).wait() != 0
    two.publish()
    assert one.run(["getent", "hosts", "two"]).split() == [two.address, "two"]

    one.run(["sh", "-c", 'touch /opt/ml/a "$TMPDIR/b"'])
    assert (one.opt_ml / "a").exists() and (one.tmp / "b").exists()
    assert two.run(["sh", "-c", 'find /opt/ml "$TMPDIR" -mindepth 1']) == ""


def test_a_cut_link_drops_traffic(network):
    one, two = network.add("one"), network.add("two")
    with two.listen(4000), one.socket() as before, one.socket() as after:
        before.connect((two.address, 4000))
        two.cut()
        after.settimeout(0.3)
        with pytest.raises(TimeoutError):
            after.connect((two.address, 4000))


def test_the_gateway_keeps_its_hardware_address_when_a_host_comes(network):
    before = network.run(["ip", "-brief", "link", "show", "bridge0"]).split()[2]
    network.add("one")
    assert network.run(["ip", "-brief", "link", "show", "bridge0"]).split()[2] == before


def test_what_a_command_leaves_behind_is_seen(network):
    host = network.add("one")
    process = host.start(["sh", "-c", "setsid sleep 1000 & echo up; wait"])
    process.wait_for("up")
    process.signal(signal.SIGSTOP)
    process.signal(signal.SIGKILL)
    assert process.wait() == 137
    wait_until(lambda: host.survivors(0) == [["sleep", "1000"]], "the orphan")
    host.signal_all()
    assert host.survivors() == []


def test_a_command_can_be_pid_1(network):
    process = network.add("one").start(["sh", "-c", "trap 'exit 7' TERM; echo pid $$; sleep 1000 & wait"], pid1=True)
    assert process.wait_for(r"pid (\d+)")[1] == "1"
    process.signal()
    assert process.wait() == 7


@pytest.mark.usefixtures("network")
def test_nothing_outlives_a_killed_pytest(tmp_path):
    script = (
        # Some installed distributions ship a top-level package of the same name.
        "import sys, tests; tests.__path__ = ['tests']; from tests.rigs.hosts import Network\n"
        "network = Network(sys.argv[1]); network.add('one').start(['sleep', '1000']).pid; print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[3], **pipes) as owner:
        owner.stdout.readline()
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(started) > 3
    wait_until(lambda: all(map(is_gone, started)), "the rig's processes to end")

"""Whether a rank's port stays bound while the user's code runs."""

import pytest

from tests.rigs.commands import python

SOURCE = """
    import errno, os, socket
    from flytekit import task
    from flytekitplugins.distributed import Distributed

    @task(task_config=Distributed())
    def binds() -> str:
        # {mention}
        try:
            socket.socket().bind(("127.0.0.1", int(os.environ["MASTER_PORT"])))
        except OSError as error:
            return errno.errorcode[error.errno]
        return "free"

    if __name__ == "__main__":
        print("the port is", binds())
"""


@pytest.mark.parametrize(("mention", "state"), [("run_script()", "EADDRINUSE"), ("a server of its own", "free")])
def test_the_port_is_held_only_for_code_that_may_start_torchs_store(mention, state, tmp_path):
    assert f"the port is {state}" in python(tmp_path / "job.py", SOURCE.format(mention=mention), cwd=tmp_path)

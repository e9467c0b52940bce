import socket
import tempfile

import pytest

from tests.rigs import commands


@pytest.fixture
def pyflyte_run(tmp_path):
    """Runs ``pyflyte run`` in ``tmp_path`` on source text, and gives the output."""
    # Removed at once, since a model lands there, and short, since MPI's Unix sockets do.
    with tempfile.TemporaryDirectory() as scratch:

        def run(program, *arguments, env=None, launcher=(), code=0):
            file = commands.write(tmp_path / "job.py", program)
            command = [*launcher, "pyflyte", "run", file, *arguments]
            return commands.run(*command, cwd=tmp_path, env={"TMPDIR": scratch, **(env or {})}, code=code, timeout=360)

        yield run


@pytest.fixture
def silent_proxy():
    """Proxy variables that name a listener which never answers. Nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        yield {**dict.fromkeys(names, url), "no_proxy": "", "NO_PROXY": ""}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()

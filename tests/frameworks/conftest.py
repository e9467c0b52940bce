import os
import socket
import subprocess
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest

from tests.rigs.components import PATH, require_program


@pytest.fixture
def pyflyte_run(tmp_path):
    """Runs ``pyflyte run`` in ``tmp_path`` on a file or on source text, and gives (exit code, output)."""
    # A short path, since MPI puts Unix sockets there.
    with tempfile.TemporaryDirectory() as scratch:

        def run(program, *arguments, options=(), env=None, launcher=()):
            if not isinstance(program, Path):
                source, program = program, tmp_path / "job.py"
                program.write_text(dedent(source))
            done = subprocess.run(
                [*launcher, require_program("pyflyte"), "run", *options, program, *arguments],
                cwd=tmp_path,
                env={**os.environ, "PATH": PATH, "TMPDIR": scratch, "COLUMNS": "300", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=360,
            )
            return done.returncode, done.stdout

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

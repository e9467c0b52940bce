"""Headless Chromium in a network namespace of its own, from which nothing can leave."""

import subprocess
import tempfile

from tests.rigs.components import require_program

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    # The user namespace makes this process root, and Chromium refuses its sandbox to root.
    "--no-sandbox",
]


def chromium(page, *flags):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [require_program("unshare"), "-Urn", require_program("chromium"), *FLAGS, *flags]
        done = subprocess.run(
            [*command, f"--user-data-dir={profile}", page.as_uri()], capture_output=True, text=True, timeout=300
        )
    assert done.returncode == 0, done.stderr
    return done.stdout

"""Optional components: a missing one skips the test, except in CI, where it fails."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

#: Where this environment's commands are, followed by the places of system daemons.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    return shutil.which(name, path=PATH) or missing(f"the program {name} is not installed")


def require_module(name):
    try:
        found = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        found = None
    if not found:
        missing(f"the package {name} is not installed")

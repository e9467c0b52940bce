"""Lets variables such as ``TEST_LIMIT_STANDSTILL`` override the plugin's time limits, in every process of a test."""

import os
from importlib.machinery import PathFinder


def variable(limit):
    return f"TEST_LIMIT_{limit.upper()}"


def follow_environment(limits):
    """Makes each limit look for its variable at every use, since a rank may be forked from an earlier test's server."""

    def read(self, name):
        value, text = object.__getattribute__(self, name), os.environ.get(variable(name))
        return value if text is None else int(text) if text.isdigit() else float(text)

    type(limits).__getattribute__ = read


class ImportHook:
    """Calls ``follow_environment`` if the process imports the limits, and imports nothing of the plugin itself."""

    def find_spec(self, name, path, target=None):
        if name != "flytekitplugins.distributed.limits":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_follow(module):
            execute(module)
            follow_environment(module.LIMITS)

        spec.loader.exec_module = execute_and_follow
        return spec

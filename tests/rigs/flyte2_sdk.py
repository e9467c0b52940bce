"""Asks Flyte 2's SDK, in a process of its own, and prints JSON.

Importing the SDK replaces fsspec's file systems, which flytekit's tests in the same process would then get.
"""

import importlib
import json
import sys
from pathlib import Path

import flyte
from flyte._internal.runtime.task_serde import translate_task_to_wire
from flyte.extend import TaskTemplate
from flyte.models import SerializationContext
from flyte.remote import Run, RunDetails
from google.protobuf.json_format import MessageToDict


def tasks_in(file):
    sys.path.insert(0, str(Path(file).parent))
    module = importlib.import_module(Path(file).stem)
    return {name: each for name, each in vars(module).items() if isinstance(each, TaskTemplate)}


def serialise(file):
    flyte.init()
    context = SerializationContext(version="v1", project="p", domain="d", org="o", root_dir=Path(file).parent)
    specs = {name: translate_task_to_wire(task, context) for name, task in tasks_in(file).items()}
    return {name: MessageToDict(spec.task_template) for name, spec in specs.items()}


def submit(config, file, task):
    flyte.init_from_config(config, root_dir=Path(file).parent)
    return flyte.run(tasks_in(file)[task]).name


def finish(config, name):
    flyte.init_from_config(config)
    (run := Run.get(name)).wait(quiet=True)
    details = RunDetails.get(name).action_details
    error, attempts = details.pb2.error_info.message, len(details.pb2.attempts)
    return {"outputs": None if error else {"o0": run.outputs()[0]}, "error": error, "attempts": attempts}


if __name__ == "__main__":
    print(f"\n{json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))}")

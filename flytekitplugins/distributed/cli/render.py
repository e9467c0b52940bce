"""``flyte-distributed render``: prints what registering a task would send, without sending it."""

import json
import sys
from collections import OrderedDict
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import rich_click as click

from ..errors import DistributedError


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("task")
@click.option("--image", help="The default container image, as for pyflyte.")
def render(file: Path, task: str, image: str | None) -> None:
    """Print, as JSON, what the task TASK in FILE would submit. Nothing is built, uploaded or called.

    For Kubernetes that is the task's template. For SageMaker it is the CreateTrainingJob request, before the SDK's
    defaults file is applied, and the payload that the containers fetch from S3. Flyte fills in each {{.placeholder}}.
    """
    try:
        # Anything that the task's module prints goes to stderr, to keep it out of the JSON.
        with redirect_stdout(sys.stderr):
            document = _render(_load(file, task), image)
    except (DistributedError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(json.dumps(document, indent=2))


def _load(file: Path, name: str) -> Any:
    from flytekit.tools.module_loader import add_sys_path

    from ..flyte1.task import RegisteredTask

    # As for pyflyte, the module's name starts at the outermost folder that is a package.
    path = file.resolve()
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    with add_sys_path(root):
        module = import_module(".".join(path.relative_to(root).with_suffix("").parts))
    tasks = {key: value for key, value in vars(module).items() if isinstance(value, RegisteredTask)}
    if name not in tasks:
        raise ValueError(f"{file} has no Distributed task {name!r}. It has: {', '.join(tasks) or 'none'}.")
    return tasks[name]


def _render(task: Any, image: str | None) -> dict[str, Any]:
    from flytekit import ImageSpec
    from flytekit.configuration import Image, ImageConfig, SerializationSettings
    from flytekit.extend import get_serializable
    from google.protobuf.json_format import MessageToDict

    from ..targets.sagemaker import TASK_TYPE
    from ..targets.sagemaker.submitting.request import build

    images = ImageConfig.auto(img_name=image) if image else ImageConfig.auto_default_image()
    if isinstance(spec := task.container_image, ImageSpec):
        # flytekit would build and push the task's ImageSpec unless the image config already lists it.
        images = ImageConfig.create_from(images.default_image, [Image.look_up_image_info(spec.id, spec.image_name())])
    settings = SerializationSettings(images, project="PROJECT", domain="DOMAIN", version="VERSION")
    template = get_serializable(OrderedDict(), settings, task).template  # type: ignore[union-attr]
    if template.type != TASK_TYPE:
        return {"template": MessageToDict(template.to_flyte_idl())}
    return asdict(build(template, "{{.outputPrefix}}", None, {}))

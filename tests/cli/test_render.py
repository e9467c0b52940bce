import json
import sys

import pytest
from click.testing import CliRunner

from flytekitplugins.distributed.cli.render import render

TASKS = """
from flytekit import ImageSpec, Secret, task
from flytekitplugins.distributed import Distributed, SageMaker

from .sizes import HOSTS

on_sagemaker = Distributed(nnodes=HOSTS, target=SageMaker(instance_type="ml.g5.xlarge", region="eu-west-1", spot=True))

@task(task_config=Distributed(nnodes=HOSTS))
def pods() -> None: ...

@task(task_config=on_sagemaker, container_image=ImageSpec(name="train", registry="example", builder="absent"))
def instances() -> None: ...

@task(task_config=on_sagemaker, secret_requests=[Secret(group="hub", key="token")])
def secretive() -> None: ...

@task
def plain() -> None: ...
"""


@pytest.fixture
def run(tmp_path):
    package = tmp_path / "rendered"
    package.mkdir()
    for name, text in {"__init__": "", "sizes": "HOSTS = 3\nprint('sizes are loaded')", "tasks": TASKS}.items():
        (package / f"{name}.py").write_text(text)
    yield lambda *arguments: CliRunner().invoke(render, [str(package / "tasks.py"), *arguments], catch_exceptions=False)
    for name in ("rendered", "rendered.sizes", "rendered.tasks"):
        del sys.modules[name]


def test_a_kubernetes_task_shows_its_template(run):
    template = json.loads(run("pods", "--image", "example/image:1").stdout)["template"]
    assert (template["type"], template["id"]["name"]) == ("pytorch", "rendered.tasks.pods")
    assert template["custom"]["workerReplicas"]["common"]["replicas"] == 3
    assert "example/image:1" in json.dumps(template)


def test_a_sagemaker_task_shows_its_request_and_builds_no_image(run):
    shown = json.loads(run("instances").stdout)
    request = shown["request"]
    assert shown["region"] == "eu-west-1"
    assert (request["ResourceConfig"]["InstanceCount"], request["EnableManagedSpotTraining"]) == (3, True)
    assert request["AlgorithmSpecification"]["TrainingImage"].startswith("example/train:")
    assert request["OutputDataConfig"] == {"S3OutputPath": "{{.outputPrefix}}/sagemaker"}
    assert shown["payload"]["command"][-4:] == ["task-module", "rendered.tasks", "task-name", "instances"]


@pytest.mark.parametrize(
    ("name", "complaint"), [("plain", "It has: pods, instances, secretive."), ("secretive", "AWS Secrets Manager")]
)
def test_what_cannot_be_rendered_says_why(run, name, complaint):
    result = run(name)
    assert result.exit_code == 1
    assert complaint in " ".join(result.output.replace("│", " ").split())

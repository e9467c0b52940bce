import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

import flytekitplugins.distributed as plugin
from tests.rigs.commands import EXAMPLES, ROOT, python, run, write


def test_every_export_exists_and_is_documented():
    reference = (ROOT / "docs" / "configuration.md").read_text()
    for name in plugin.__all__:
        assert getattr(plugin, name)
        assert f"`{name}" in reference or f"`@{name}" in reference


@pytest.mark.parametrize("extra", ["lightning", "transformers"])
def test_a_trainers_extra_has_the_range_that_its_callback_accepts_and_that_the_docs_give(extra):
    from flytekitplugins.distributed.integrations.private_names import TESTED

    assert f'"{extra}": ["{extra}{TESTED[extra]}"' in (ROOT / "setup.py").read_text()
    assert f"`{extra}{TESTED[extra]}`" in (ROOT / "docs" / "trainers.md").read_text()


def test_importing_the_plugin_imports_no_framework(tmp_path):
    source = """
        import sys
        from flytekitplugins.distributed import DistributedTrainingContext
        DistributedTrainingContext.detect()
        assert "flytekit" not in sys.modules
        from flytekitplugins.distributed import *
        heavy = {"torch", "tensorflow", "jax", "mpi4py", "boto3", "botocore", "sagemaker"}
        print(sorted(name for name in heavy & set(sys.modules) if type(sys.modules[name]) is type(sys)))
    """
    assert python(tmp_path / "imports.py", source) == "[]\n"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
@pytest.mark.slow
def test_an_installed_package_runs_the_example_from_any_folder(source, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "flytekitplugins", project / "flytekitplugins", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *command, cwd=project)
        requirement = f"git+{project.as_uri()}"

    # The dependencies are borrowed by path, which leaves out the .pth file that finds the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    interpreter = tmp_path / "venv" / "bin" / "python"
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    run(*pip, "install", *offline, "--target", packages, requirement)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(project)
    example = shutil.copy(EXAMPLES / "hello.py", tmp_path)

    where = run(interpreter, "-c", f"import {plugin.__name__} as p; print(p.__file__)", cwd="/")
    assert Path(where.strip()).is_relative_to(packages)
    for data in ("py.typed", "task/deck.css", "task/deck.html.jinja"):
        assert (packages / "flytekitplugins" / "distributed" / data).exists()
    assert not (packages / "flytekitplugins" / "__init__.py").exists()
    pyflyte = "flytekit.clis.sdk_in_container.pyflyte"
    output = run(interpreter, "-m", pyflyte, "run", example, "hello", cwd="/")
    assert "[rank 3] rank 3 of 4 on localhost-1 (host 1 of 2, local rank 1 of 2)" in output
    assert output.endswith("[0, 1, 2, 3]\n")


@pytest.mark.slow
def test_mypy_sees_the_contexts_types_from_the_editable_install(tmp_path):
    source = """
        from flytekitplugins.distributed import get_context
        from flytekitplugins.distributed.testing import fake_context

        reveal_type((get_context().rank, get_context().run_id, get_context().log_dir))
        with fake_context() as ctx:
            reveal_type(ctx.world_size + 1)
    """
    write(tmp_path / "mypy.ini", "[mypy]\n[mypy-torch.*,flytekit.*,jax.*,tensorflow.*]\nfollow_imports = skip")
    output = run("mypy", "--strict", write(tmp_path / "typed.py", source), cwd=tmp_path).replace("builtins.", "")
    assert re.findall(r'type is "(.*)"', output) == ["tuple[int, str, pathlib.Path]", "int"]

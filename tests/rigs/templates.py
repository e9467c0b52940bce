"""Task templates from the real ``pyflyte package``, and values on their way into and out of them."""

import os
import subprocess
import tarfile
import tempfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from flyteidl.admin.task_pb2 import TaskSpec
from flyteidl.core.literals_pb2 import Literal, LiteralMap
from flyteidl.plugins.kubeflow.pytorch_pb2 import DistributedPyTorchTrainingTask
from google.protobuf.json_format import MessageToDict, ParseDict

from tests.rigs.components import PATH

_PACKAGES = {}


@dataclass(frozen=True)
class Package:
    source: Path
    #: flyteidl's TaskTemplate messages, by the task's full name.
    templates: dict
    #: The code archive of a fast registration.
    archive: bytes | None

    def template(self, name):
        """By the function's name. A map task over it is ``map_NAME``."""
        [found] = (
            template
            for full_name, template in self.templates.items()
            if (short := full_name.rpartition(".")[2]) == name
            or (short.endswith("-arraynode") and short.rpartition("_")[0] == name)
        )
        return found


def package(file, *, fast=False, env=None):
    """Serialise one file's tasks, with its folder as the source root. A pytest process does so once per file."""
    file = Path(file).resolve()
    key = (file, file.read_bytes(), fast, tuple(sorted((env or {}).items())))
    if key not in _PACKAGES:
        _PACKAGES[key] = package_modules(file.parent, file.stem, fast=fast, env=env)
    return _PACKAGES[key]


def package_modules(source, modules, *, fast=False, env=None):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "package.tgz")
        options = ["--source", source, "--image", "example/image:1", "--output", output]
        # Each host unpacks the code in its own working folder. The default, /root, is one folder for all of them.
        options += ["--in-container-source-path", "."]
        done = subprocess.run(
            ["pyflyte", "--pkgs", modules, "package", *options, "--copy", "all" if fast else "none"],
            cwd=source,
            env={**os.environ, "PATH": PATH, **(env or {})},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        with tarfile.open(output) as archive:
            files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    templates = [TaskSpec.FromString(data).template for name, data in files.items() if name.endswith("_1.pb")]
    code = next((data for name, data in files.items() if name.endswith(".tar.gz")), None)
    return Package(source, {template.id.name: template for template in templates}, code)


def serialise(entity, **settings):
    """The TaskTemplate message of a task of this process."""
    from flytekit.configuration import ImageConfig, SerializationSettings
    from flytekit.tools.translator import get_serializable

    settings = SerializationSettings(
        ImageConfig.auto(img_name="example/image:1"), "project", "domain", "v1", **settings
    )
    return get_serializable(OrderedDict(), settings, entity).template.to_flyte_idl()


def pytorch_job(template):
    """A template's ``custom`` as flyteidl's message. An unknown key is an error."""
    return ParseDict(MessageToDict(template.custom), DistributedPyTorchTrainingTask())


def primary_container(template):
    """The arguments, with their placeholders, and the variables of the container that runs the task."""
    if template.HasField("container"):
        return list(template.container.args), {pair.key: pair.value for pair in template.container.env}
    containers = MessageToDict(template.k8s_pod.pod_spec)["containers"]
    [primary] = (each for each in containers if each["name"] == template.config["primary_container_name"])
    return primary["args"], {pair["name"]: pair["value"] for pair in primary.get("env", ())}


def encode_inputs(template, inputs):
    """The bytes of inputs.pb. A value is a Literal message, such as another task's output, or a plain value."""
    from flytekit import FlyteContextManager
    from flytekit.core.type_engine import TypeEngine
    from flytekit.models.types import LiteralType

    def literal(name, value):
        if isinstance(value, Literal):
            return value
        flyte_type = LiteralType.from_flyte_idl(template.interface.inputs.variables[name].type)
        context = FlyteContextManager.current_context()
        return TypeEngine.to_literal(
            context, value, TypeEngine.guess_python_type(flyte_type), flyte_type
        ).to_flyte_idl()

    return LiteralMap(literals={name: literal(name, value) for name, value in inputs.items()}).SerializeToString()


def plain_value(literal):
    """A Literal message as numbers, text, lists and dicts. A file or a directory is its URI."""
    import msgpack

    if literal.HasField("collection"):
        return [plain_value(item) for item in literal.collection.literals]
    if literal.HasField("map"):
        return {key: plain_value(item) for key, item in literal.map.literals.items()}
    scalar = literal.scalar
    match kind := scalar.WhichOneof("value"):
        case "primitive":
            return getattr(scalar.primitive, scalar.primitive.WhichOneof("value"))
        case "blob" | "structured_dataset":
            return getattr(scalar, kind).uri
        case "binary":
            return msgpack.unpackb(scalar.binary.value, strict_map_key=False)
        case "union":
            return plain_value(scalar.union.value)
        case "none_type":
            return None
    raise NotImplementedError(f"The rig does not read a literal of the kind {kind}.")

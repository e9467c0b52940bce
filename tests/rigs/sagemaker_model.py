"""Checks a request as SageMaker does. botocore's client checks types and minimums, but no maximum, pattern or enum."""

import functools

import botocore.session
import regex


class ApiError(Exception):
    def __init__(self, code, message, status=400):
        super().__init__(message)
        self.code, self.message, self.status = code, message, status


@functools.cache
def service_model():
    return botocore.session.get_session().get_service_model("sagemaker")


def validate(operation, request):
    found = list(_violations(service_model().operation_model(operation).input_shape, request, ""))
    if found:
        count = f"{len(found)} validation error{'s' if len(found) > 1 else ''} detected"
        raise ApiError("ValidationException", f"{count}: {'; '.join(found)}")
    if operation == "CreateTrainingJob" and (conflict := _conflict(request)):
        raise ApiError("ValidationException", conflict)


def _violations(shape, value, path):
    def violation(rule):
        return f"Value '{value}' at '{path}' failed to satisfy constraint: Member must {rule}"

    limits = shape.metadata
    kinds = {"structure": dict, "map": dict, "list": list, "string": str, "integer": int, "boolean": bool}
    if type(value) is not kinds[shape.type_name]:
        yield violation(f"be of type {shape.type_name}")
        return
    measure, size = ("value", value) if isinstance(value, int) else ("length", len(value))
    if size < limits.get("min", size):
        yield violation(f"have {measure} greater than or equal to {limits['min']}")
    if size > limits.get("max", size):
        yield violation(f"have {measure} less than or equal to {limits['max']}")
    if "pattern" in limits and not regex.fullmatch(limits["pattern"], value):
        yield violation(f"satisfy regular expression pattern: {limits['pattern']}")
    if "enum" in limits and value not in limits["enum"]:
        yield violation(f"satisfy enum value set: [{', '.join(limits['enum'])}]")
    if shape.type_name == "structure":
        for name in {*value, *shape.required_members}:
            inner = f"{path}.{name[0].lower()}{name[1:]}".lstrip(".")
            if name in value:
                yield from _violations(shape.members[name], value[name], inner)
            else:
                yield f"Value null at '{inner}' failed to satisfy constraint: Member must not be null"
    elif shape.type_name == "list":
        for number, item in enumerate(value, 1):
            yield from _violations(shape.member, item, f"{path}.{number}.member")
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from _violations(shape.key, key, path)
            yield from _violations(shape.value, item, path)


def _conflict(request):
    """The rules that the API reference gives only in prose. The wording of these errors is the rig's own."""
    resources, stopping = request["ResourceConfig"], request["StoppingCondition"]
    spot = request.get("EnableManagedSpotTraining", False)
    if spot != ("MaxWaitTimeInSeconds" in stopping):
        return "MaxWaitTimeInSeconds must be given exactly when EnableManagedSpotTraining is true."
    if spot and stopping["MaxWaitTimeInSeconds"] < stopping["MaxRuntimeInSeconds"]:
        return "MaxWaitTimeInSeconds must be equal to or greater than MaxRuntimeInSeconds."
    if spot and resources.get("KeepAlivePeriodInSeconds"):
        return "Warm pools do not support spot instances."
    if stopping["MaxRuntimeInSeconds"] > 28 * 86400:
        return "MaxRuntimeInSeconds must be at most 28 days."
    if "VolumeKmsKeyId" in resources and resources["InstanceType"].split(".")[1] in ("p4d", "g4dn", "g5"):
        return "VolumeKmsKeyId is not supported for instance types with local storage."
    return None

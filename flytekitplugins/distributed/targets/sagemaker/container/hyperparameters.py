"""Decodes SageMaker's hyperparameters, whose values some SDK releases quote as JSON and others do not."""

import json


def decode(raw_json: str) -> dict[str, object]:
    """Parses hyperparameters.json or ``SM_HPS``: ``{"k": "v"}`` and ``{"k": "\\"v\\""}`` both give the string v."""
    try:
        values = json.loads(raw_json)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The hyperparameters are not JSON ({error}): {raw_json[:200]!r}") from None
    if not isinstance(values, dict):
        raise ValueError(f"The hyperparameters must be a JSON object, got {raw_json[:200]!r}.")
    return {key: _value(value) if isinstance(value, str) else value for key, value in values.items()}


def _value(text: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    # A scalar is decoded only if it encodes back to the same text, so that the version "1.10" does not become 1.1.
    if isinstance(value, str | list | dict) or json.dumps(value) == text:
        return value
    return text

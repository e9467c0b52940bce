"""What the fork server imports last: all that a rank would otherwise load between its start and the user's code."""

from flytekit.core.type_engine import TypeEngine

from . import task  # noqa: F401

TypeEngine.lazy_import_transformers()

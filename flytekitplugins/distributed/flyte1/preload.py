"""Preloads flytekit and its type transformers in the fork server, so that each forked rank need not import them."""

from flytekit.core.type_engine import TypeEngine

from . import task  # noqa: F401

TypeEngine.lazy_import_transformers()

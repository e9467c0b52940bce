"""Chooses how a URI is reached: with obstore on S3, GCS and Azure, and with fsspec everywhere else."""

import os
import pkgutil
from collections.abc import Mapping
from functools import partial

from ..errors import DistributedError
from ..log import logger
from .backend import Backend, FsspecBackend, is_remote
from .clouds import CLOUDS, Bucket, Options

#: The first process to make a ``Backends``. obstore's threads do not survive a fork, and a call without them hangs for
#: ever, so a process that is forked from this one uses fsspec.
_first_process: list[int] = []


class Backends:
    """Gives the ``Backend`` for a URI. ``options`` has Flyte's settings, as fsspec's options for each scheme."""

    def __init__(self, options: Mapping[str, Options] | None = None) -> None:
        self._options = options or {}
        self._stores: dict[str, Backend] = {}
        self._explained: set[str] = set()
        _first_process[:] = _first_process or [os.getpid()]

    def __call__(self, uri: str) -> Backend:
        import fsspec  # fsspec is slow to import, and a script that saves nothing never needs it.

        if not is_remote(uri):
            return FsspecBackend(fsspec.filesystem("file", auto_mkdir=True))
        if (scheme := uri.partition("://")[0]) not in CLOUDS:
            return _through_fsspec(uri, self._options.get(scheme, {}))
        given = [*(fsspec.config.conf.get(each, {}) for each in CLOUDS[scheme].schemes), self._options.get(scheme, {})]
        options = {name: value for each in given for name, value in each.items() if value is not None}
        bucket = CLOUDS[scheme](uri, options)
        if _first_process != [os.getpid()]:
            return _through_fsspec(bucket.uri, bucket.options)
        if own := _users_filesystem(scheme):
            return self._fall_back(bucket, own.__name__)
        if settings := bucket.unsupported():
            return self._fall_back(bucket, settings[0])
        from .object_store import ObjectStore

        return self._stores.setdefault(bucket.uri, ObjectStore(bucket, partial(self._fall_back, bucket)))

    def _fall_back(self, bucket: Bucket, reason: str) -> Backend:
        if bucket.uri not in self._explained:
            self._explained.add(bucket.uri)
            logger.warning("Files go to %s through fsspec, which is slower, because of %s.", bucket.uri, reason)
        return _through_fsspec(bucket.uri, bucket.options)


def _users_filesystem(scheme: str) -> type | None:
    """Returns a subclass of s3fs, gcsfs or adlfs that is registered for the scheme. flytekit would use it too."""
    from fsspec.registry import registry

    kind: type = registry.get(scheme, object)
    is_standard = [each.__module__.partition(".")[0] in ("s3fs", "gcsfs", "adlfs") for each in kind.__mro__]
    return kind if any(is_standard) and not is_standard[0] else None


def _through_fsspec(uri: str, options: Options) -> Backend:
    from fsspec.registry import get_filesystem_class, known_implementations

    scheme = uri.partition("://")[0]
    try:
        if scheme in CLOUDS and not _users_filesystem(scheme):
            # Flyte 2 registers its own file systems for the clouds, and those use obstore.
            kind = pkgutil.resolve_name(known_implementations[scheme]["class"])
        else:
            kind = get_filesystem_class(scheme)
        return FsspecBackend(kind(**{**options, **kind._get_kwargs_from_urls(uri)}))
    except (ImportError, ValueError) as error:
        raise DistributedError(f"{uri} cannot be opened: {error}. Check the URI's scheme.") from error

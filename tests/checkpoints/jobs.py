"""Jobs that use the real store in this process, with a clock that tests move and a store that they can break."""

import shutil
import tempfile
from pathlib import Path

from flytekitplugins.distributed import Keep
from flytekitplugins.distributed.checkpoints.copies import WholeCopies
from flytekitplugins.distributed.checkpoints.downloader import Downloader
from flytekitplugins.distributed.checkpoints.format import Folder, Labels, Manifest, Origin
from flytekitplugins.distributed.checkpoints.locations import Locations
from flytekitplugins.distributed.checkpoints.requests import Query
from flytekitplugins.distributed.checkpoints.service import QueryCache
from flytekitplugins.distributed.checkpoints.store import Store
from flytekitplugins.distributed.checkpoints.uploader import Upload
from flytekitplugins.distributed.storage.backends import Backends
from flytekitplugins.distributed.storage.files import Storage
from flytekitplugins.distributed.storage.retries import Clock

LOCAL = Backends()


class FakeTime:
    """Sleeping moves it, and then calls ``on_sleep``, in which other jobs can act."""

    def __init__(self):
        self.now = 0.0
        self.on_sleep = lambda: None

    def sleep(self, seconds):
        self.now += seconds
        self.on_sleep()

    def clock(self, skew=0):
        return Clock(lambda: self.now + skew, self.sleep)


class Intercepted:
    """A backend whose calls go through ``intercept(name, arguments, call)``."""

    def __init__(self, backend, intercept):
        self._backend, self._intercept = backend, intercept

    def __getattr__(self, name):
        return lambda *args: self._intercept(name, args, lambda: getattr(self._backend, name)(*args))


def intercepted_storage(intercept):
    return Storage(lambda uri: Intercepted(LOCAL(uri), intercept))


class Job:
    """Host 0's store and one uploading rank. ``intercept(name, arguments, call)`` sees every call to the store."""

    def __init__(
        self,
        where,
        scratch,
        *,
        run="run",
        attempt=0,
        inputs=None,
        keep=None,
        grace=60,
        time=None,
        skew=0,
        backends=LOCAL,
    ):
        self.locations = where if isinstance(where, Locations) else Locations(str(where))
        self.time, self.warnings, self._backends = time or FakeTime(), [], backends
        self.intercept = lambda name, arguments, call: call()
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.storage = Storage(self._backend, self.time.clock(skew))
        self.origin = Origin(run, attempt, inputs or {})
        self.keep = keep or Keep()
        self.store = Store(self.locations, self.storage, self.origin, self.keep, grace, self.warnings.append)

    def _backend(self, uri):
        backend = self._backends(uri)
        if uri.startswith(str(self.scratch)):
            return backend
        return Intercepted(backend, lambda *call: self.intercept(*call))

    def upload(self, folder, files):
        source = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, text in files.items():
            (source / name).parent.mkdir(exist_ok=True)
            (source / name).write_text(text)
        upload = Upload(source)
        return upload.send(self.storage, folder, upload.files)

    def start_save(self, step, files=None, series=None, **labels):
        """Begins and uploads. Returns the function that commits."""
        folder = self.store.begin(step, series)
        listing = self.upload(folder, {"state": str(step)} if files is None else files)

        def commit(held=()):
            self.store.commit(folder, Manifest(listing, Labels(**labels)), held)
            return Path(folder.uri)

        return commit

    def save(self, step, files=None, held=(), **labels):
        return self.start_save(step, files, **labels)(held)

    def load(self, kind="latest", value=None, series=None):
        found = QueryCache(self.store, self.keep).resolve(Query(kind, value, series), "call")
        return found[-1].folder if found else None

    def step(self, *question):
        folder = self.load(*question)
        return folder and folder.step

    def download(self, folder, call="call", copies=None):
        copies = copies or WholeCopies(self.scratch / "cache", 0)
        return copies.path(Downloader(self.storage, self.scratch), folder, call)

    def read(self, folder):
        shutil.rmtree(self.scratch / "cache", ignore_errors=True)
        path = self.download(folder)
        return {str(file.relative_to(path)): file.read_text() for file in path.rglob("*") if file.is_file()}


def steps_in(root):
    return sorted(Folder.at(str(path.parent)).step for path in root.glob("*/manifest.json"))


def flyte_attempt(base, attempt, *, execution="first", recovers=None):
    """The locations that Flyte's default storage gives an attempt."""

    def root(number):
        return f"{base}/raw/{execution}-{number}"

    def pointer(number):
        return f"{base}/metadata/{execution}/{number}/checkpoints.json"

    return Locations(
        root(attempt),
        previous=root(attempt - 1) if attempt else None,
        recovered=recovers.root if recovers and not attempt else None,
        pointer=pointer(attempt),
        earlier_pointers=tuple(map(pointer, reversed(range(attempt)))),
        next_pointer=pointer(attempt + 1),
    )

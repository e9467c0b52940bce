"""Jobs that use the real store in this process, with a clock that tests move and a file system that they can break."""

import shutil
import tempfile
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from flytekitplugins.distributed import Keep
from flytekitplugins.distributed.checkpoints.downloads import Downloads
from flytekitplugins.distributed.checkpoints.format import Folder, Labels, Manifest, Origin
from flytekitplugins.distributed.checkpoints.locations import Locations
from flytekitplugins.distributed.checkpoints.requests import Query
from flytekitplugins.distributed.checkpoints.service import QueryCache
from flytekitplugins.distributed.checkpoints.store import Store
from flytekitplugins.distributed.checkpoints.uploader import Upload
from flytekitplugins.distributed.storage.files import Storage
from flytekitplugins.distributed.storage.retries import Clock

LOCAL = LocalFileSystem(auto_mkdir=True)
_CALLS = {"ls", "find", "info", "modified", "cat_file", "get_file", "pipe_file", "put_file", "mv", "rm", "rm_file"}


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


class Job:
    """Host 0's store and one uploading rank. ``intercept(name, arguments, call)`` sees every file-system call."""

    def __init__(
        self, where, scratch, *, run="run", attempt=0, inputs=None, keep=None, grace=60, time=None, skew=0, fs=LOCAL
    ):
        self.locations = where if isinstance(where, Locations) else Locations(str(where))
        self.time, self.warnings, self._fs = time or FakeTime(), [], fs
        self.intercept = lambda name, arguments, call: call()
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.storage = Storage(lambda uri: self, self.time.clock(skew))
        self.origin = Origin(run, attempt, inputs or {})
        self.keep = keep or Keep()
        self.store = Store(self.locations, self.storage, self.origin, self.keep, grace, self.warnings.append)

    def __getattr__(self, name):
        method = getattr(self._fs, name)
        if name not in _CALLS:
            return method
        return lambda *args, **kwargs: self.intercept(name, args, lambda: method(*args, **kwargs))

    def upload(self, folder, files):
        source = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, text in files.items():
            (source / name).parent.mkdir(exist_ok=True)
            (source / name).write_text(text)
        upload = Upload(source)
        upload.send(self.storage, folder, upload.files)
        return upload.files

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

    def read(self, folder):
        cache = self.scratch / "cache"
        shutil.rmtree(cache, ignore_errors=True)
        path = Downloads(self.storage, cache, 0).path(folder, "call")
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

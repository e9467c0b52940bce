"""Seeded sequences of saves, loads, kills and faults by overlapping jobs, checked against a model after every step.

Each run has its own rule for keeping checkpoints, some metrics are NaN, and now and then the newest one is damaged.

MODEL_SEQUENCES and MODEL_S3_SEQUENCES say how many are run, and MODEL_SEED where they start. `make soak` sets them.
"""

import errno
import math
import os
import random
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest

from flytekitplugins.distributed import DistributedError, Keep, concurrency
from flytekitplugins.distributed.checkpoints import index
from flytekitplugins.distributed.checkpoints.catalog import Catalog
from flytekitplugins.distributed.checkpoints.format import Labels, Manifest
from flytekitplugins.distributed.checkpoints.requests import Query
from flytekitplugins.distributed.checkpoints.service import QueryCache
from flytekitplugins.distributed.errors import DamagedCheckpoint
from flytekitplugins.distributed.storage.backends import Backends
from tests.checkpoints.jobs import LOCAL, FakeTime, Job, flyte_attempt
from tests.rigs.clouds import REAL

FIRST = int(os.environ.get("MODEL_SEED", 0))
ON_A_FOLDER = int(os.environ.get("MODEL_SEQUENCES", 20))
ON_S3 = int(os.environ.get("MODEL_S3_SEQUENCES", 1))
BATCH = 50
STEPS = 30

#: A job must carry on through these as if nothing had happened.
PASSING = ["error", "error after the effect", "not found", "empty listing", "short listing", "stale listing", "overlap"]
RULES = [
    Keep(),
    Keep(last=1),
    Keep(last=3, every=4),
    *(Keep(last=1, best="loss", mode=mode) for mode in ("min", "max")),
]
#: These may fail the step.
FAILING = ["kill", "kill after the effect", "outage", "refusal", "no listing works"]


class Killed(BaseException):
    pass


@dataclass(eq=False)
class Save:
    member: "Member"
    folder: object
    files: dict
    loss: float
    listing: dict | None = None

    @property
    def keep(self):
        return self.member.job.keep

    def score(self, keep):
        return self.loss if keep.mode == "min" else -self.loss

    @property
    def is_rated(self):
        return bool(self.files) and not math.isnan(self.loss)

    def outranks(self, other):
        mine, theirs = self.member, other.member
        if mine is theirs:
            return mine.saves.index(self) > mine.saves.index(other)
        if mine.job.origin.run == theirs.job.origin.run:
            return mine.job.origin.attempt > theirs.job.origin.attempt
        return theirs in mine.came_after


@dataclass(eq=False)
class Member:
    """A job, and what the model knows of it."""

    job: Job
    answers: QueryCache
    saves: list = field(default_factory=list)
    in_flight: list = field(default_factory=list)
    held: list = field(default_factory=list)
    #: The other runs' jobs that had taken their place in the location before this one looked.
    came_after: set = field(default_factory=set)
    has_joined: bool = False
    is_acting: bool = False
    #: Whether time has passed while its action stood still for another job's. It then renews nothing, as if frozen.
    was_frozen: bool = False


class World:
    def __init__(self, seed, base, scratch, backends):
        self.random, self.base, self.scratch, self.backends = random.Random(seed), base, scratch, backends
        self.shares_a_folder = self.random.random() < 0.6
        self.time, self.trace = FakeTime(), []
        self.time.on_sleep = self.let_others_renew
        self.members, self.alive = [], []
        #: The saves whose manifests have been written, and those of them that are still there.
        self.finished, self.present = [], []
        #: Those in which a job has found a wrong byte. They are in neither list, and stay in the store.
        self.spoilt = []
        self.seen_paths, self.acting = {}, []
        self.reader = Job(base, scratch, backends=backends)

    def run(self, steps):
        self.start()
        for _ in range(steps):
            if not self.alive or self.random.random() < 0.12:
                self.start()
            elif self.random.random() < 0.1:
                self.spoil_the_newest(self.random.choice(self.alive))
            else:
                self.act(self.random.choice(self.alive), self.random.choice([None] * 8 + PASSING + FAILING))
            self.check_newest()
        self.check_best()

    def start(self):
        last = self.members[-1].job if self.members else None
        if last and self.random.random() < 0.7:
            run, attempt, keep = last.origin.run, last.origin.attempt + 1, last.keep
        else:
            run, attempt, keep = f"run-{len(self.members)}", 0, self.random.choice(RULES)
        where = self.base
        if not self.shares_a_folder:
            where = flyte_attempt(self.base, attempt, execution=run, recovers=last and last.locations)
            self.alive = [each for each in self.alive if each.job.origin.run == run]  # Recover follows the end.
        skew = self.random.uniform(-1e6, 1e6)
        shared = {"keep": keep, "grace": 20, "time": self.time, "backends": self.backends}
        job = Job(where, self.scratch, run=run, attempt=attempt, skew=skew, **shared)
        job.locations.write_history(job.storage)
        member = Member(job, QueryCache(job.store, keep))
        if not self.shares_a_folder:
            member.came_after = set(self.members)
        job.intercept = lambda name, arguments, call: self.observe(member, name, arguments, call)
        self.members.append(member)
        self.alive.append(member)
        self.trace.append(f"start {job.origin} with {keep}")

    def act(self, member, fault):
        actions = {self.advance_save: 14, self.load: 3, self.stop: 0.5, self.close: 0.5, self.restart: 0.5}
        [action] = self.random.choices(list(actions), list(actions.values()))
        # A job whose every listing lies cannot learn its place, so that fault spares its first look and its loads.
        if fault == "no listing works" and not (member.has_joined and action == self.advance_save):
            fault = None
        at = int(self.random.expovariate(1 / 5))
        self.trace.append(f"{member.job.origin.run}/{member.job.origin.attempt} {action.__name__}, {fault} at {at}")
        self.note_arrival(member)
        plain, member.is_acting = member.job.intercept, True
        member.job.intercept = self.with_fault(plain, fault, at)
        self.acting.append(member)
        try:
            action(member)
        except Killed:
            self.alive = [each for each in self.alive if each is not member]
        except DistributedError as error:
            # A job that overstays its grace period, or has seemed dead, may find its unfinished save removed.
            is_given_up = member.job.store.lease.stopping or member.was_frozen
            is_refused = "Every checkpoint is damaged" in str(error) and self.sees_only_spoilt(member)
            assert fault in FAILING or is_refused or (is_given_up and "lost" in str(error)), error
            assert fault != "outage" or error.retryable
            self.restart(member)
        finally:
            self.acting.pop()
            member.job.intercept, member.is_acting = plain, False
            member.has_joined = member.has_joined or member.job.store.lease.uri is not None

    def note_arrival(self, member):
        if self.shares_a_folder and not member.has_joined:
            is_late = any(
                each.has_joined and each.job.origin.run == member.job.origin.run
                for each in self.members[self.members.index(member) + 1 :]
            )
            member.came_after = set() if is_late else {each for each in self.members if each.has_joined}

    def advance_save(self, member):
        """Up to three saves are in flight, and they are committed in any order, as during a stop."""
        job = member.job
        if not member.in_flight or (len(member.in_flight) < 3 and self.random.random() < 0.15):
            member.answers.forget()
            folder = job.store.begin(self.random.randrange(100))
            names = self.random.choice([[], ["state"], ["state"], ["state", "inner/shard[1]"]])
            files = {name: f"{name} {self.random.random()}" for name in names}
            member.in_flight.append(Save(member, folder, files, self.random.choice([math.nan, 1, 2, 3, 4, 5])))
            member.saves.append(member.in_flight[-1])
        elif (save := self.random.choice(member.in_flight)).listing is None:
            save.listing = job.upload(save.folder, save.files)
        else:
            member.in_flight.remove(save)
            member.answers.forget()
            manifest = Manifest(save.listing, Labels({"loss": float(save.loss)}))
            job.store.commit(save.folder, manifest, [each.folder.uri for each in member.held])
            assert save in self.finished
            return
        if self.random.random() < 0.5:
            self.advance_save(member)

    def load(self, member):
        member.answers.forget()
        before = self.newest_for(member)
        found = latest(member)
        loaded = self.save_of(found)
        assert loaded in [*before, *self.newest_for(member)], "it did not load the newest"
        if others := [each for each in self.alive if not each.is_acting]:
            self.act(self.random.choice(others), None)
        assert latest(member) == found, "a slower rank got another answer"
        member.held = [loaded] if loaded and self.random.random() < 0.5 else []
        try:
            assert loaded is None or member.job.read(found) == loaded.files
        except DistributedError:
            if loaded in self.present:  # Otherwise another job, which cannot know what this one holds, removed it.
                raise

    def spoil_the_newest(self, member):
        """A job finds a wrong byte in the checkpoint that it has loaded, and must get an older one instead."""
        if self.sees_only_spoilt(member):
            return
        member.answers.forget()
        self.note_arrival(member)
        member.is_acting = True
        save = self.save_of(latest(member))
        member.is_acting, member.has_joined = False, True
        # Only a checkpoint that the job may mark is taken, and only if another is left, to keep the model simple.
        others = [each for each in self.present if each is not save and save and save.outranks(each)]
        if not (
            others and save.files and (self.shares_a_folder or save.member.job.origin.run == member.job.origin.run)
        ):
            return
        self.trace.append(f"{member.job.origin} finds {save.folder.name} spoilt")
        self.reader.storage.write(f"{save.folder.files}/state", save.files["state"].swapcase().encode())
        with pytest.raises(DamagedCheckpoint) as raised:
            member.job.read(save.folder)
        self.present.remove(save)
        self.finished.remove(save)
        self.spoilt.append(save)
        member.answers.withdraw(save.folder)
        member.job.store.mark_damaged(save.folder, raised.value.file)
        assert self.save_of(latest(member)) in self.newest_for(member), "it did not go on from the one before"

    def can_see(self, member, save):
        """With a root each, an attempt cannot see those after it, which may have removed all its good checkpoints."""
        return self.shares_a_folder or self.members.index(save.member) <= self.members.index(member)

    def sees_only_spoilt(self, member):
        good, spoilt = (any(self.can_see(member, each) for each in saves) for saves in (self.present, self.spoilt))
        return spoilt and not good

    def stop(self, member):
        member.job.store.lease.stop()
        member.job.store.lease.renew()

    def close(self, member):
        self.alive.remove(member)
        member.job.store.close()

    def restart(self, member):
        member.held = []
        while member.in_flight:
            member.job.store.abandon(member.in_flight.pop().folder)

    def let_others_renew(self):
        for member in self.acting[:-1]:
            member.was_frozen = True
        for member in self.alive:
            if not member.is_acting:
                member.job.store.lease.renew()

    def with_fault(self, plain, fault, at):
        calls = iter(range(10**9))
        has_struck = False

        def intercept(name, arguments, call):
            nonlocal has_struck
            is_listing = name in ("names", "sizes")
            if fault is None or next(calls) < at or ("listing" in fault and not is_listing):
                return plain(name, arguments, call)
            is_first, has_struck = not has_struck, True
            if fault.startswith("kill"):
                if is_first and fault == "kill after the effect":
                    with suppress(OSError):
                        plain(name, arguments, call)
                raise Killed
            if fault == "outage":
                self.time.now += 60  # The client's own time limit.
                raise TimeoutError
            if fault == "no listing works":
                return {} if name == "sizes" else set()
            if not is_first:
                return plain(name, arguments, call)
            if is_listing and "listing" in fault:
                return self.wrong_listing(fault, arguments[0], plain(name, arguments, call))
            if fault == "overlap":
                if others := [each for each in self.alive if not each.is_acting]:
                    self.act(self.random.choice(others), None)
                return plain(name, arguments, call)
            if fault == "error after the effect":
                plain(name, arguments, call)
            errors = {"not found": FileNotFoundError(), "refusal": PermissionError()}
            raise errors.get(fault, OSError(errno.ESTALE, "Stale file handle"))

        return intercept

    def wrong_listing(self, fault, folder, listing):
        if fault == "stale listing":
            return self.random.choice(self.seen_paths[folder, type(listing)])
        kept = [path for path in sorted(listing) if fault == "short listing" and self.random.random() < 0.5]
        return {path: listing[path] for path in kept} if isinstance(listing, dict) else set(kept)

    def observe(self, member, name, arguments, call):
        """Makes the call, and checks and records what it does to the checkpoints."""
        target = arguments[0]
        if name in ("remove_tree", "remove", "write", "write_parts") and not self.shares_a_folder:
            assert f"/{member.job.origin.run}" in target, "it changed an execution that it recovers"
        touched = [each for other in self.members for each in other.saves if each.folder.uri.split("/")[-1] in target]
        if name in ("remove_tree", "remove") and touched:
            assert touched[0] not in self.spoilt, "it removed a damaged checkpoint"
        if name in ("remove_tree", "remove") and touched and touched[0] in self.present:
            self.check_removal(member, touched[0], target)
        result = call()
        if name in ("names", "sizes"):
            self.seen_paths.setdefault((target, type(result)), []).append(result)
        elif name == "write" and target.endswith("/manifest.json") and touched[0] not in [*self.finished, *self.spoilt]:
            self.finished.append(touched[0])
            self.present.append(touched[0])
        return result

    def check_removal(self, member, save, target):
        assert target.endswith("/manifest.json"), "it removed files before their manifest"
        assert save not in member.held, "it removed what it holds"
        assert not any(save.outranks(own) for own in member.saves[-1:]), "it removed what outranks its own"
        self.present.remove(save)
        newer = [each for each in self.finished if each is not save and not save.outranks(each)]
        for keep in (save.keep, member.job.keep):
            assert len([each for each in newer if each.files or not save.files]) >= keep.last, "too few newer exist"
            assert not (keep.every and save.folder.step % keep.every == 0), "it removed a multiple of every"
        if (keep := save.keep).best and save.is_rated:
            rivals = [each for each in self.rated_under(keep) if each.score(keep) <= save.score(keep)]
            assert any(each.loss != save.loss or not each.outranks(save) for each in rivals), "it removed the best"
        if save.is_rated:
            assert any(each.is_rated for each in newer), "it removed the last from before NaN"

    def rated_under(self, keep):
        return [
            each
            for each in self.present
            if each.is_rated and (each.keep.best, each.keep.mode) == (keep.best, keep.mode)
        ]

    def newest(self):
        """Two runs that arrived at the same moment have no order, so there can be several."""
        # A spoilt checkpoint may have displaced some that it outranked. No other can have.
        saves = [
            each for each in self.finished if each in self.present or not any(one.outranks(each) for one in self.spoilt)
        ]
        tops = [save for save in saves if not any(other.outranks(save) for other in saves)]
        return [save for save in saves if not any(top.outranks(save) for top in tops)] or [None]

    def newest_for(self, member):
        if own := [save for save in member.saves if save in self.present]:
            return own[-1:]
        if self.shares_a_folder or member is self.members[-1]:
            return self.newest()
        seen = [save for save in self.finished if self.can_see(member, save)]
        if seen != self.finished:
            return [None, *seen]
        return self.newest()

    def save_of(self, folder):
        return folder and next(save for save in self.finished if save.folder.uri == folder.uri)

    def check_newest(self):
        roots = self.members[-1].job.locations.find_roots(self.reader.storage)
        found, _ = Catalog(self.reader.storage).newest((*roots.own, *roots.recovered))
        found = found and found.folder
        assert self.save_of(found) in self.newest(), "the newest finished checkpoint is not the one that loads"
        if found:
            assert self.reader.read(found) == self.save_of(found).files

    def check_best(self):
        """Each rule's best is still there, unless it was a spoilt one that had displaced it."""
        for keep in {save.keep for save in self.finished if save.keep.best and save.is_rated}:
            best = min(save.score(keep) for save in self.finished if save.keep == keep and save.is_rated)
            kept = [each for each in [*self.present, *self.spoilt] if each.is_rated and each.keep == keep]
            assert min(each.score(keep) for each in kept) <= best
            for save in self.rated_under(keep):
                assert self.reader.read(save.folder) == save.files


def latest(member):
    return next((entry.folder for entry in member.answers.resolve(Query(), "call")), None)


def run_sequences(seeds, base, tmp_path, backends, steps=STEPS):
    for seed in seeds:
        (scratch := tmp_path / str(seed)).mkdir()
        world = World(seed, f"{base}/{seed}/layers=[1,2]", scratch, backends)
        try:
            # With every second seed, the jobs write and read their index although they keep only a few checkpoints.
            with mock.patch.object(index, "_FEW", index._FEW * (seed % 2)):
                world.run(steps)
        except BaseException:
            print(f"Seed {seed}:", *world.trace, sep="\n")
            raise
        shutil.rmtree(scratch)


@pytest.fixture(autouse=True)
def one_call_at_a_time(monkeypatch):
    """So that a seed decides which call meets the fault."""
    monkeypatch.setattr(concurrency, "_MOST_THREADS", 1)


@pytest.mark.parametrize("first", range(FIRST, FIRST + ON_A_FOLDER, BATCH))
def test_on_a_folder(first):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # On a disk, most of the time would go to fsync.
        run_sequences(range(first, min(first + BATCH, FIRST + ON_A_FOLDER)), folder, Path(folder), LOCAL)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + ON_S3))
@pytest.mark.slow
@pytest.mark.parametrize("cloud", ["moto", *REAL], indirect=True)
def test_on_an_object_store(seed, cloud, tmp_path):
    run_sequences([seed], cloud.uri, tmp_path, Backends(), STEPS if ON_S3 > 1 else STEPS // 2)

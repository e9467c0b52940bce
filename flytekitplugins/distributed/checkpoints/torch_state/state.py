"""Implements ``save_state()`` and ``load_state()``: the steps that all ranks take together around torch's file I/O."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from ...diagnosis.faults import name_some
from ...errors import DamagedCheckpoint, DistributedError
from ...frameworks.torch.generators import random_state, set_random_state
from ...log import logger
from ...sampler import SampleOrder
from ...storage.retries import storage_errors
from ...storage.versioned_json import JsonFormat
from ..copies import PartialCopy
from ..disk import LOADED, PARTS, SAVING, explaining_a_full_disk, partial_copies
from ..format import Folder
from ..requests import MarkDamaged
from . import format_1
from .entries import FOR_A_LOADER, GeneratorEntry, ObjectEntry, StateEntry, TensorEntry, has_nan
from .loaders import LoaderEntry, OrderEntry
from .modules import ModuleEntry
from .optimizers import OptimizerEntry
from .planning import Plans
from .reading import ANOTHER_MODEL, ANOTHER_SIZE, Misfit, Reading, StoredEntry, unpickle
from .trees import DTensor, Layout, Leaves, keys_in
from .values import ValueEntry, is_plain
from .writing import Writer, layout_key

if TYPE_CHECKING:
    from ...runtime.rank.worker import Worker

_INDEX, _FORMAT = "state.json", JsonFormat(2)
_PLANS = Plans()
FOR_ELASTIC_STATE = (
    "Make it equal on all ranks before the save, leave it out of state, keep the number of ranks fixed, or load with "
    "strict=False to do without it after such a change."
)


@torch.no_grad()  # With gradients on, each access to a DTensor's shard would go through autograd.
def save(step: int, state: Mapping[str, Any], folder: Path, worker: "Worker", last_good_step: int | None) -> list[str]:
    """Writes this rank's part of the state into ``folder``.

    On rank 0, it returns the names of the entries that could not be loaded at another world size.
    """
    client, rank, world_size = worker.client, worker.place.rank, worker.place.world_size
    entries, leaves = _entries_of(state, world_size), Leaves()
    check = partial(_refuse_nan, entries, last_good_step)
    layouts = {entry.name: entry.collect(leaves) for entry in entries}
    # This gather raises if another rank has already failed, so that no rank hangs in torch's collectives below.
    kinds = client.gather("collected its state", {name: each.kind for name, each in layouts.items()})

    writer = Writer(leaves, layouts, _PLANS, check)
    try:
        with explaining_a_full_disk("write the state", folder, lambda: writer.size * worker.place.local_world_size):
            if is_written := writer.write(folder, rank):
                with (folder / _rank_file(rank)).open("wb") as file:
                    # The random state is read last, because a loader's first state_dict() call draws random numbers.
                    torch.save({"entries": list(layouts), "keys": writer.own_keys, "random": random_state()}, file)
            if is_written and rank == 0:
                (folder / _INDEX).write_bytes(_index_of(step, kinds, writer.differing))
    except OSError:
        with storage_errors(f"write the state to {folder}"):
            raise
    # If another rank failed to write, this rank gets that error at the save's next barrier.
    differing = set(writer.differing)
    tied = [each.name for each in entries if _is_tied_to_the_size(each, layouts[each.name], differing)]
    return [*tied, *sorted(set().union(*kinds) - {*layouts})]


def _index_of(step: int, kinds_by_rank: Sequence[Mapping[str, str]], differing: list[str]) -> bytes:
    kinds = {name: kind for each in reversed(kinds_by_rank) for name, kind in each.items()}
    on_some_ranks = [name for name in kinds if not all(name in each for each in kinds_by_rank)]
    return _FORMAT.encode(
        step=step, world_size=len(kinds_by_rank), kinds=kinds, on_some_ranks=on_some_ranks, differing=differing
    )


def _refuse_nan(entries: Sequence[StateEntry], last_good_step: int | None, keys: Collection[str]) -> None:
    trainable = ((key, each) for entry in entries for key, each in entry.tensors() if each.requires_grad)
    names = [key for key, each in trainable if key in keys and has_nan(each)]
    if names:
        last = (
            "No state has been saved" if last_good_step is None else f"The last good state is step {last_good_step}'s"
        )
        raise DistributedError(
            f"The state was not saved, because training has diverged: there is NaN in {name_some(names, 4)}. {last}. "
            "Look for the cause after that step, such as too high a learning rate or a bad sample."
        )


def _is_tied_to_the_size(entry: StateEntry, saved: Layout, differing: set[str]) -> bool:
    items = saved.items.keys() - {*saved.buffers}
    # The length check skips an optimizer's lists of parameter names. They differ between pipeline stages, but are never
    # loaded, so they do not prevent a load at another world size.
    keys = (key for item in items if len(item) < 3 for key in keys_in(saved.items[item]))
    return not isinstance(entry, GeneratorEntry) and (
        saved.details.get("counts_batches") or not differing.isdisjoint(keys)
    )


def refuse_in_an_elastic_job(names: Sequence[str], advice: str = FOR_A_LOADER) -> None:
    if names:
        raise DistributedError(
            f"The job is elastic, but {name_some(list(map(repr, names)))} in its state belongs to each rank, so "
            f"load_state() would refuse it as soon as a host had left or joined. {advice}"
        )


def load(state: Mapping[str, Any], find: Callable[[], Folder | None], worker: "Worker", *, strict: bool) -> int | None:
    """Restores the state from the checkpoint that ``find`` returns, and returns its step or ``None``.

    If any rank finds the checkpoint corrupt, it is marked as damaged, and all ranks call ``find`` again.
    """
    client, place = worker.client, worker.place
    entries = _entries_of(state, place.world_size)
    if strict and worker.is_elastic:
        refuse_in_an_elastic_job([each.name for each in entries if isinstance(each, LoaderEntry)])

    while True:
        path = worker.folder / LOADED / f"{PARTS}-{place.restart_count}-{client.barriers_passed}"
        for unneeded in partial_copies(worker.folder) - {path} if place.local_rank == 0 else ():
            shutil.rmtree(unneeded, ignore_errors=True)
        folder, loading, damage = find(), None, None
        try:
            if folder:
                copy = PartialCopy(client, folder, path, worker.folder / SAVING / folder.name)
                loading = _Loading(entries, state, copy, folder, place.rank, place.world_size)
        except DamagedCheckpoint as found:
            damage = found
        if loading and strict:
            loading.refuse_misfits()
        reports = client.gather("read its state", loading and vars(loading.report))
        is_whole = not folder or all(reports)
        if loading and reports and is_whole:
            loading.judge([_Report(**each) for each in reports], client.warn, strict=strict)
        if client.broadcast("checked the state", is_whole):
            break
        # The checkpoint is marked as damaged only now that all ranks have looked it up. If it were marked earlier, a
        # slow rank's lookup would skip it, and the ranks would be loading different checkpoints.
        if damage:
            client.request(MarkDamaged(damage.uri, damage.file))
        client.gather("set a damaged checkpoint aside")

    if loading:
        loading.restore()
        loading.restore_generators()
    names = client.gather("restored its state", [each.name for each in entries])
    # Restoring DDP's bucket order is a collective, so it is skipped for a module that only some ranks have.
    on_all_ranks = client.broadcast("compared the names in its state", [*set(state).intersection(*names)])
    for entry in entries:
        if isinstance(entry, ModuleEntry) and entry.name in on_all_ranks:
            entry.regroup_gradients()
    if place.local_rank == 0:
        shutil.rmtree(path, ignore_errors=True)
    return folder.step if folder else None


def load_alone(state: Mapping[str, Any], copy: PartialCopy, folder: Folder, *, strict: bool) -> int | None:
    """Restores the state's entries, and nothing else, without a word to other ranks. Returns the step, if known."""
    in_group = torch.distributed.is_initialized()
    rank, world_size = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if in_group else (0, 1)
    loading = _Loading(_entries_of(state, world_size), state, copy, folder, rank, world_size)
    loading.judge([loading.report], logger.warning, strict=strict)
    loading.restore()
    return loading.step


@dataclass(frozen=True)
class _Report:
    """What a rank cannot restore from a checkpoint. Each rank sends it to rank 0 before anything is restored."""

    #: For each of the rank's entries, by name, the checkpoint's keys that the rank does not use.
    unused: dict[str, list[str]] = field(default_factory=dict)
    misfits: list[str] = field(default_factory=list)


class _Loading:
    """One rank's load of one checkpoint. The constructor downloads and verifies; only ``restore`` changes objects."""

    def __init__(
        self,
        entries: Sequence[StateEntry],
        state: Mapping[str, Any],
        copy: PartialCopy,
        folder: Folder,
        rank: int,
        world_size: int,
    ) -> None:
        self._entries, self._state, self._folder, self._world_size = entries, state, folder, world_size
        self._index = index = _read_index(copy, folder)
        #: An export does not have its step in its name, and neither has the index of format 1.
        self.step: int | None = index.get("step") if folder.is_export else folder.step
        self._is_same_size = index["world_size"] == world_size
        self._rank_file = unpickle(copy.whole(_rank_file(rank if self._is_same_size else 0)))
        own_keys = self._rank_file.get("keys", {}) if self._is_same_size else {}
        self._reading = Reading(copy, index.get("differing", ()), own_keys)

        meshes = {
            id(each.device_mesh): each.device_mesh
            for entry in entries
            for _, each in entry.tensors()
            if isinstance(each, DTensor)
        }
        self._restorers = []
        layouts = self._read_layouts()
        for entry in entries:
            found, own = layouts.get(entry.name, ([], None))
            kind = (own or found[0]).kind if found else None
            # A number may have given way to a tensor during the run, or the reverse. Either is restored as a value.
            has_changed = {kind, entry.kind} == {TensorEntry.kind, ValueEntry.kind}
            if has_changed or kind == entry.kind:
                stored = StoredEntry(entry.name, found, own, self._reading, list(meshes.values()))
                self._restorers.append((ValueEntry(entry.name, state) if has_changed else entry).prepare(stored))
            elif not isinstance(entry, OrderEntry):  # A run may go on under steps() from a loop of its own.
                held = name_some([f"{kind} {name!r}" for name, kind in index["kinds"].items()], 8)
                advice = (
                    f"It has {held}. Pass strict=False to restore those, or set another checkpoint_dir to start afresh."
                )
                self._reading.misfits.append(Misfit(f"it has no {entry.kind} {entry.name!r}", advice))
        self._reading.fetch()
        self.report = _Report(
            {each.name: each.unused if isinstance(each, ModuleEntry) else [] for each in entries},
            [each.what for each in self._reading.misfits],
        )

    def refuse_misfits(self) -> None:
        if misfits := self._reading.misfits:
            alike = [each.what for each in misfits if each.advice == misfits[0].advice]
            raise DistributedError(f"{self._subject} cannot be loaded: {name_some(alike, 4)}. {misfits[0].advice}")

    def judge(self, reports: Sequence[_Report], warn: Callable[[str], object], *, strict: bool) -> None:
        """Looks, on rank 0, for saved values that no rank would restore. Raises if ``strict``, and otherwise warns."""
        names = {name for each in reports for name in each.unused}
        for name in sorted(names):
            # Each pipeline stage uses only some of a module's keys, so a key is surplus only if no rank uses it.
            if surplus := set.intersection(*(set(each.unused[name]) for each in reports if name in each.unused)):
                what = f"it has {name_some(sorted(surplus))}, which the model lacks"
                self._reading.misfits.append(Misfit(what, ANOTHER_MODEL))
        of_some = set(self._index.get("on_some_ranks", ()))
        if not self._is_same_size and of_some & names and (left := sorted(of_some - names)):
            what = f"no rank would get {name_some(list(map(repr, left)))}, which only some ranks had"
            self._reading.misfits.append(Misfit(what, ANOTHER_SIZE))
        if strict:
            self.refuse_misfits()
        rest = [*(each.what for each in self._reading.misfits), *(what for each in reports for what in each.misfits)]
        if rest:
            warn(f"{self._subject} was restored in part: {name_some(list(dict.fromkeys(rest)))}.")

    def restore(self) -> None:
        self._reading.read()
        for restore in self._restorers:
            restore()
        for entry in self._entries:
            if isinstance(entry, LoaderEntry):
                entry.expect_first_pass(self.step or 0, dict(self._state))

    def restore_generators(self) -> None:
        if self._is_same_size:
            set_random_state(self._rank_file["random"])

    @property
    def _subject(self) -> str:
        sizes = f", saved by {self._index['world_size']} rank(s) and read by {self._world_size},"
        return f"The checkpoint at {self._folder.uri}{'' if self._is_same_size else sizes}"

    def _read_layouts(self) -> dict[str, tuple[list[Layout], Layout | None]]:
        """Returns, for each entry by name, the layouts that all ranks saved and this rank's own layout, if any."""
        reading = self._reading
        if self._index["format"] == 1:
            found = format_1.read_layouts(reading, self._index, self._rank_file, self._entries)
            return {name: ([each], each if self._is_same_size else None) for name, each in found.items()}
        own = {name: layout_key(name) for name in self._rank_file["entries"] if self._is_same_size}
        return {
            name: (list(by_key.values()), by_key[reading.own_keys.get(own[name], own[name])] if name in own else None)
            for name, by_key in reading.layouts([each.name for each in self._entries]).items()
        }


def _entries_of(state: Mapping[str, Any], world_size: int) -> list[StateEntry]:
    """Validates the user's state, and returns its entries in the order in which they are restored."""
    if not (isinstance(state, Mapping) and state and all(isinstance(name, str) for name in state)):
        raise TypeError(f'state maps names to objects, as in {{"model": model}}, got {state!r:.80}.')
    if (ranks := torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1) != world_size:
        raise DistributedError(
            f"The ranks need a process group of all {world_size} for their state, and torch's has {ranks}. Call "
            "init_process_group() first."
        )
    entries = [_entry(name, value, state) for name, value in state.items()]
    for name, tensor in (each for entry in entries for each in entry.tensors()):
        if tensor.is_meta:
            raise TypeError(f"{name} is on the meta device, where it has no values. Call to_empty() on its module.")
    order = {ModuleEntry: 0, TensorEntry: 0, LoaderEntry: 2}
    return sorted(entries, key=lambda each: order.get(type(each), 1))


def _entry(name: str, value: Any, state: Mapping[str, Any]) -> StateEntry:
    if isinstance(value, torch.nn.Module):
        return ModuleEntry(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerEntry(name, value, state)
    if isinstance(value, torch.Tensor):
        return TensorEntry(name, value)
    if isinstance(value, torch.Generator):
        return GeneratorEntry(name, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return LoaderEntry(name, value) if isinstance(value, DataLoader) else ObjectEntry(name, value)
    if isinstance(value, SampleOrder):
        return OrderEntry(name, value)
    if is_plain(value):
        return ValueEntry(name, state)
    if isinstance(value, DataLoader):
        raise TypeError(
            f"state[{name!r}] is a DataLoader, which does not know its position, so a resumed run would see its "
            "samples again. Leave it out of state and give it to steps(), with ctx.batch_sampler(). Or use "
            "StatefulDataLoader from torchdata.stateful_dataloader, with the same arguments."
        )
    raise TypeError(
        f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. Pass a module, an "
        "optimizer, a tensor, a torch.Generator, or an object with state_dict() and load_state_dict(). Plain values "
        "work too: numbers, strings, dicts, lists and dataclasses. An object inside those comes back as a copy."
    )


def _read_index(copy: PartialCopy, folder: Folder) -> Mapping[str, Any]:
    try:
        if _INDEX in copy.files:
            uri, data = f"{folder.files}/{_INDEX}", copy.whole(_INDEX).read_bytes()
            return _FORMAT.decode(uri, data, world_size=int, kinds=dict)
    except ValueError:
        # The file is not save_state()'s index. The user may have written their own state.json in save_checkpoint().
        pass
    raise DistributedError(
        f"The checkpoint at {folder.uri} was not saved by save_state(). Read its files from its Checkpoint's path."
    )


def _rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"

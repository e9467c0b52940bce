"""Saves and resumes Lightning's fit loop between batches and between epochs. It has all uses of its private names.

Every callback hook runs in the middle of a batch or an epoch, when only some of the loop's counters, schedulers and
other callbacks have advanced. Resuming from such a point, Lightning skips or repeats some of that work. So this file
wraps the loop's own methods, to reach the points between two batches and between two epochs.

To resume in mid-epoch, the loop starts that epoch as usual, so that its hooks and its loaders set themselves up. The
saved state is then put back, and the batches that were already trained on are skipped.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from enum import Enum
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, Sampler, SequentialSampler

from ..checkpoints.torch_state import ddp_buckets
from ..errors import DistributedError
from .data import (
    Batching,
    data_random_state,
    parts_of,
    refuse_batch_sampler,
    set_data_random_state,
    start_persistent_workers,
)
from .lightning_module import ModuleState
from .private_names import Overrides, require_names, require_version
from .trainer_job import Resumption

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

_RESULTS = "trainer.connectors.logger_connector.result"
#: The private names that this file uses, by the module and the name of their class.
_PRIVATE_NAMES = {
    "trainer.trainer Trainer": "_checkpoint_connector _logger_connector _signal_connector",
    "trainer.connectors.checkpoint_connector _CheckpointConnector": "restore",
    "trainer.connectors.signal_connector _SignalConnector": "_sigterm_notifier_fn",
    "trainer.connectors.logger_connector _LoggerConnector": "_callback_metrics _logged_metrics _first_loop_iter",
    f"{_RESULTS} _ResultMetric": "meta is_tensor has_reset value cumulated_batch_size",
    f"{_RESULTS} _Sync": "_group",
    "loops.fit_loop _FitLoop": "_combined_loader _data_fetcher epoch_progress setup_data on_run_start on_run_end "
    "on_advance_start on_advance_end on_iteration_done",
    "loops.training_epoch_loop _TrainingEpochLoop": "_results _should_accumulate _num_ready_batches_reached "
    "batch_progress val_loop on_run_start on_advance_end",
    "loops.evaluation_loop _EvaluationLoop": "_combined_loader setup_data",
    "loops.fetchers _PrefetchDataFetcher": "batches fetched prefetch_batches",
    "utilities.combined_loader CombinedLoader": "_iterator",
    "callbacks ModelCheckpoint": "_last_global_step_saved _last_checkpoint_saved",
}
#: The fields that decide when a ``ModelCheckpoint`` saves next, and that its ``state_dict()`` leaves out.
_SAVER_FIELDS = ("_last_global_step_saved", "_defer_save_until_validation")
#: The modules of those among Lightning's own callbacks whose hooks change the model, the optimizer or a scheduler.
_CHANGING_CALLBACKS = ("stochastic_weight_avg", "weight_averaging", "finetuning")


class Boundary(str, Enum):
    """The point in Lightning's fit loop at which a checkpoint was saved."""

    AFTER_BATCH = "after batch"
    BEFORE_VALIDATION = "before validation"
    AFTER_EPOCH = "after epoch"


class ValidationAbandoned(BaseException):
    """Raised by a callback hook to abort a validation, so that the loop can be saved as it was before validating."""


def library_of(trainer: "Trainer") -> Any:
    """Returns ``lightning.pytorch`` or ``pytorch_lightning``. They have the same code, but classes of their own."""
    return import_module(type(trainer.fit_loop).__module__.removesuffix(".loops.fit_loop"))


def check_library(library: ModuleType) -> None:
    require_version(library, "lightning")
    places = {tuple(place.split()): names for place, names in _PRIVATE_NAMES.items()}
    classes = {getattr(import_module(f"{library.__name__}.{at}"), name): names for (at, name), names in places.items()}
    require_names(library, "lightning", classes)


def disarm_sigterm(trainer: "Trainer", overrides: Overrides) -> None:
    """Disables Lightning's SIGTERM handler, which starts a collective at any moment and raises before saving."""
    overrides.replace(trainer._signal_connector, "_sigterm_notifier_fn", lambda number, frame: None)


def savers(trainer: "Trainer") -> "list[ModelCheckpoint]":
    kind = library_of(trainer).callbacks.ModelCheckpoint
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, kind)]


def may_change_state(owners: Sequence[object], *hooks: str) -> bool:
    """Returns whether one of these hooks, on one of these modules or callbacks, could change what training uses."""
    homes = (str(getattr(getattr(owner, hook), "__module__", "")) for owner in owners for hook in hooks)
    known = ("lightning.", "pytorch_lightning.", f"{__package__}.")
    return any(not home.startswith(known) or home.endswith(_CHANGING_CALLBACKS) for home in homes)


def hook_owners(trainer: "Trainer") -> list[Any]:
    return [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]


class FitLoops:
    """Wraps Lightning's fit loop to stop at each point that can be resumed exactly, and resumes it from one.

    Make it in the ``setup`` hook, since ``configure_optimizers()`` may already set up the loaders.
    """

    def __init__(self, trainer: "Trainer", overrides: Overrides, resumption: Resumption | None) -> None:
        self._trainer, self._overrides = trainer, overrides
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        #: The random states from before the loaders were last set up, and from the start of the epoch.
        self._random_at_setup = self._random_at_epoch_start = data_random_state([])
        self._loader_epoch = 0
        #: How the epoch began: with which batch, and whether with a new iterator. Lightning begins the first epoch of a
        #: run with the iterator of ``setup_data()``, and after another run's checkpoint also with a later batch.
        self._first_batch, self._has_new_iterator = 0, False
        self._has_validated = False
        self._results_checked = 0
        self._before_validation: dict[str, Any] = {}
        #: The checkpoint that the loop is about to resume from. It is ``None`` once the loop has resumed.
        self._resumption = resumption
        #: What that checkpoint has for all ranks, and for the rank whose place this one takes.
        self._shared: dict[str, Any] = resumption.note["loops"] if resumption else {}
        self._own = self._saved_state(trainer.global_rank % resumption.note["world_size"]) if resumption else {}
        #: The loop's counters in that checkpoint.
        self._progress: dict[str, Any] = {}
        overrides.wrap(self._fit, "setup_data", self._set_up_data)

    def follow(
        self, at_boundary: Callable[[Boundary], None], at_end: Callable[[], None], show_life: Callable[[], None]
    ) -> None:
        """Calls ``at_boundary`` at each point that can be resumed, and ``at_end`` before the ``on_train_end`` hooks."""
        self._at_boundary, self._show_life, self._module = at_boundary, show_life, ModuleState(self._trainer)
        self._max_steps = self._epoch.max_steps

        def end_run(end: Callable[[], None]) -> None:
            at_end()
            end()

        for loop, name, wrapper in (
            (self._fit, "on_advance_start", _raising_at_end_of_data(self._start_epoch)),
            (self._epoch, "on_run_start", _raising_at_end_of_data(self._start_loader)),
            (self._epoch.val_loop, "run", self._validate),
            (self._epoch, "on_advance_end", self._end_batch),
            (self._fit, "on_advance_end", self._end_epoch),
            (self._fit, "on_run_end", end_run),
        ):
            self._overrides.wrap(loop, name, wrapper)
        if self._resumption:  # The callbacks have seen the sanity check already.
            self._overrides.replace(self._trainer, "num_sanity_val_steps", 0)

    @property
    def is_accumulating(self) -> bool:
        """Whether there are accumulated gradients that the optimizer has not applied. A checkpoint would lose them."""
        return self._epoch._should_accumulate()

    def batching(self) -> Batching:
        trainer, loaders = self._trainer, self._loaders
        sizes = [getattr(each, "batch_size", None) for each in loaders]
        # A sampler of another class may deal out its samples in any way, even if it is a DistributedSampler.
        kinds = [type(getattr(each, "sampler", None)) for each in loaders]
        is_in_turn = all(issubclass(kind, DistributedSampler) and not _is_users(kind) for kind in kinds)
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
        samples = sum(filter(None, sizes)) * replicas if all(sizes) else None
        order = "distributed" if is_in_turn and samples and not self._first_batch else None
        return Batching(trainer.world_size, samples, trainer.accumulate_grad_batches, order)

    # Saving.

    def shared_state(self, boundary: Boundary) -> dict[str, Any]:
        """Returns, as JSON values, the loop state that is equal on all ranks and that Lightning's checkpoint lacks.

        All ranks must call it.
        """
        trainer = self._trainer
        return {
            "boundary": boundary.value,
            "start": (self._first_batch, self._has_new_iterator),
            "is_cut_short": not self._epoch._num_ready_batches_reached() and bool(self._epoch.done),
            "is_out_of_time": self._is_out_of_time(),
            "should_stop": bool(trainer.should_stop),
            "has_validated": self._has_validated,
            "loader_epoch": self._loader_epoch,
            "batching": asdict(self.batching()),
            "ddp_orders": ddp_buckets.orders_in(trainer.model) if trainer.model else [],
            "savers": {
                saver.state_key: {name: getattr(saver, name) for name in _SAVER_FIELDS if hasattr(saver, name)}
                for saver in savers(trainer)
            },
        }

    def rank_state(self, boundary: Boundary) -> dict[str, Any]:
        """Returns this rank's state. All ranks must call it."""
        snapshot = self._before_validation if boundary is Boundary.BEFORE_VALIDATION else self._snapshot()
        return {
            **self._module.complete(snapshot),
            "random_at_setup": self._random_at_setup,
            "random_at_epoch_start": self._random_at_epoch_start,
            "loaders": [loader.state_dict() for loader in self._stateful_loaders],
            # Lightning prefetches a batch from a loader with no length.
            "read_ahead": getattr(self._fit._data_fetcher, "batches", []),
            "aggregates": {key: _aggregate(each) for key, each in self._aggregates().items()},
        }

    def _aggregates(self) -> dict[str, Any]:
        return {key: each for key, each in self._epoch._results.items() if each.meta.on_epoch and not each.has_reset}

    def _refuse_unowned_metrics(self) -> None:
        self._results_checked, modules = len(self._epoch._results), dict(self._trainer.lightning_module.named_modules())
        for each in self._aggregates().values():
            if not each.is_tensor and modules.get(each.meta.metric_attribute) is not each.value:
                raise ValueError(
                    f"The metric that is logged as {each.meta.name!r} is not the LightningModule's submodule "
                    f"{each.meta.metric_attribute!r}, so LightningCallback could not restore its totals. Make it an "
                    "attribute of the module, or put it in a ModuleDict."
                )

    def _snapshot(self) -> dict[str, Any]:
        # Reading the public callback_metrics could compute an epoch's metrics before their time.
        logs = self._trainer._logger_connector
        return {
            **self._module.snapshot(),
            "random": data_random_state([*self._loaders, *self._validation_loaders]),
            "metrics": dict(logs._callback_metrics),
            "logged": dict(logs._logged_metrics),
            "syncs_buffers": getattr(self._trainer.model, "require_forward_param_sync", None),
        }

    def _validate(self, run: Callable[[], Any]) -> Any:
        self._before_validation = {} if self._trainer.sanity_checking else self._snapshot()
        result = run()
        self._has_validated = True
        return result

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        if len(self._epoch._results) != self._results_checked:
            self._refuse_unowned_metrics()
        try:
            end(fetcher)
        except ValidationAbandoned:
            self._at_boundary(Boundary.BEFORE_VALIDATION)
            raise
        if not self._epoch.done and not self.is_accumulating:
            self._at_boundary(Boundary.AFTER_BATCH)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._at_boundary(Boundary.AFTER_EPOCH)

    # Resuming.

    def adapt(self, checkpoint: dict[str, Any]) -> None:
        """Gives this rank its own part of a Lightning checkpoint that is being loaded."""
        checkpoint["callbacks"].update(copy.deepcopy(self._own.get("callbacks", {})))
        # Lightning would give every rank the loaders' states of rank 0.
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        self._progress = self._progress or copy.deepcopy(checkpoint["loops"]["fit_loop"])

    def run(self, run: Callable[[], None], check: Callable[[], None], on_resumed: Callable[[Any], None]) -> None:
        """Runs the fit loop, from the checkpoint if there is one.

        ``check`` is called once the loaders are set up, and ``on_resumed`` gets the checkpoint's metrics.
        """
        self._fit.setup_data()
        refuse_batch_sampler(self._loaders)
        self._refuse_unsaved_samplers()
        check()
        if not self._resumption:
            return run()
        on_resumed(self._own["metrics"])
        self._follow_raised_limits()
        self._restore_progress()
        if self._shared["boundary"] != Boundary.BEFORE_VALIDATION:
            self._trainer.should_stop |= self._shared["should_stop"]
        elif self._max_steps != -1:
            # If the pending validation is that of the last step, Lightning would consider the fit done and skip it.
            self._epoch.max_steps += 1
        self._set_up_validation()
        run()
        return self._end_finished_fit() if self._resumption else None

    def _refuse_unsaved_samplers(self) -> None:
        for _, _, each in parts_of([] if self._stateful_loaders else self._loaders):
            if isinstance(each, Sampler) and hasattr(each, "load_state_dict"):
                raise ValueError(
                    f"The sampler {type(each).__name__} has a state that its loader does not save, so a resumed run "
                    "would train on other samples. Give it to torchdata's StatefulDataLoader, and on several ranks "
                    "pass use_distributed_sampler=False."
                )

    def _follow_raised_limits(self) -> None:
        """Reopens the checkpoint's epoch if ``max_steps`` or ``max_time`` ended it early, and has been raised since."""
        shared, trainer = self._shared, self._trainer
        if shared.get("is_out_of_time") and not self._is_out_of_time():
            shared["should_stop"] = False
        goes_on = not shared["should_stop"] and not 0 <= self._max_steps <= trainer.global_step
        if goes_on and shared.get("is_cut_short") and not self._is_mid_epoch:
            shared["boundary"] = Boundary.AFTER_BATCH
            for counts in self._progress["epoch_progress"].values():
                counts.update(processed=counts["processed"] - 1, completed=counts["completed"] - 1)

    def _end_finished_fit(self) -> None:
        """Runs the hooks that Lightning skips if its checkpoint is of a finished fit. They may change the weights."""
        self._fit.on_run_start()
        self._restore("on_train_start")
        for callback in self._callbacks("StochasticWeightAveraging"):
            callback._accumulate_grad_batches = self._trainer.accumulate_grad_batches
        self._finish_resuming()
        self._fit.on_run_end()

    def _is_out_of_time(self) -> bool:
        left = [timer.time_remaining() for timer in self._callbacks("Timer")]
        return self._trainer.strategy.broadcast(any(each is not None and each <= 0 for each in left))

    def _callbacks(self, kind: str) -> list[Any]:
        wanted = getattr(library_of(self._trainer).callbacks, kind)
        return [each for each in hook_owners(self._trainer) if isinstance(each, wanted)]

    @property
    def _is_mid_epoch(self) -> bool:
        return bool(self._shared["boundary"] != Boundary.AFTER_EPOCH)

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        """Sets up the loaders if that is due. On resuming, it does so as at the epoch in which that was last done."""
        if self._resumption and self._loaders and self._fit._data_fetcher:
            return
        fetcher, progress = self._fit._data_fetcher, self._fit.epoch_progress
        epoch = self._shared["loader_epoch"] if self._resumption else self._trainer.current_epoch
        if self._resumption and "random_at_setup" in self._own:
            set_data_random_state([], self._own["random_at_setup"])
        before = data_random_state([])
        with _replaced(progress, "current", replace(progress.current, completed=epoch)):
            set_up()
        if self._fit._data_fetcher is not fetcher:
            self._random_at_setup, self._loader_epoch = before, epoch
        self._random_at_epoch_start = data_random_state(self._loaders)

    def _set_up_validation(self) -> None:
        """Sets up the validation's loaders and starts their persistent workers, which may draw random numbers."""
        self._has_validated = self._shared.get("has_validated", False)
        if self._has_validated:
            self._epoch.val_loop.setup_data()
            for loader in self._validation_loaders:
                start_persistent_workers(loader)

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if self._resumption and self._is_mid_epoch:
            self._random_at_epoch_start = self._own["random_at_epoch_start"]
            set_data_random_state(self._loaders, self._random_at_epoch_start)
        elif self._resumption:
            self._restore("on_train_start")
            if self._is_resized:
                for callback in self._callbacks("GradientAccumulationScheduler"):
                    accumulation = callback.get_accumulate_grad_batches(self._trainer.current_epoch - 1)
                    self._trainer.accumulate_grad_batches = accumulation
                self._check_batching()
            else:
                self._load_used_up_loaders()
            self._finish_resuming()
        start()

    def _start_loader(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if not self._resumption:
            iterator = fetcher.combined_loader._iterator
            start(fetcher)
            self._first_batch = self._epoch.batch_progress.current.ready
            self._has_new_iterator = fetcher.combined_loader._iterator is not iterator
            return
        if (saved := self._check_batching()) != self.batching():
            self._rescale_progress(saved.accumulation)
            self._own.update(loaders=[], read_ahead=[])
        self._first_batch, self._has_new_iterator = self._shared.get("start", (0, self._trainer.current_epoch > 0))
        if self._own["loaders"] and self._stateful_loaders:
            self._load_loaders(start, fetcher)
        else:
            self._replay_loaders(start, fetcher)
        if self._own["read_ahead"]:
            fetcher.batches = self._own["read_ahead"]
        self._restore("on_train_start", "on_train_epoch_start")
        self._restore_aggregates()
        self._finish_resuming()
        self._epoch.max_steps = self._max_steps
        self._trainer.should_stop |= self._shared["should_stop"]
        if self._shared["boundary"] == Boundary.BEFORE_VALIDATION:
            self._epoch.on_advance_end(fetcher)

    @property
    def _is_resized(self) -> bool:
        assert self._resumption
        return bool(self._resumption.note["world_size"] != self._trainer.world_size)

    def _check_batching(self) -> Batching:
        """Raises if the checkpoint's samples cannot be continued, and otherwise returns its batching."""
        assert self._resumption
        saved = present = self.batching()
        if "batching" in self._shared:
            saved = Batching(**self._shared["batching"])
        elif self._is_resized:  # Format 1 records only the world size.
            saved = Batching(self._resumption.note["world_size"], None, present.accumulation, None)
        present.check_continues(saved, "accumulate_grad_batches", is_mid_epoch=self._is_mid_epoch)
        return saved

    def _rescale_progress(self, saved_accumulation: int) -> None:
        """Counts the saved batches anew, as so many of this run's batches."""
        progress, trainer = self._progress["epoch_loop.batch_progress"], self._trainer
        for counts in (progress["total"], progress["current"]):
            counts.update(
                {name: n * trainer.accumulate_grad_batches // saved_accumulation for name, n in counts.items()}
            )
        is_past_the_end = progress["current"]["ready"] > trainer.num_training_batches
        if is_past_the_end or (progress["is_last_batch"] and math.isfinite(trainer.num_training_batches)):
            progress["current"] = dict.fromkeys(progress["current"], trainer.num_training_batches)

    def _replay_loaders(self, start: Callable[[Any], None], fetcher: Any) -> None:
        """Starts the epoch's loaders, and reads and discards the batches that were already trained on."""
        # Lightning makes a new iterator in every epoch but epoch 0.
        epochs = self._fit.epoch_progress
        with _replaced(epochs, "current", replace(epochs.current, completed=int(self._has_new_iterator))):
            start(fetcher)
        fetcher.fetched += self._first_batch
        for _ in range(self._first_batch, self._progress["epoch_loop.batch_progress"]["current"]["ready"]):
            next(fetcher)
            self._show_life()

    def _load_loaders(self, start: Callable[[Any], None], fetcher: Any) -> None:
        progress = self._progress["epoch_loop.batch_progress"]
        if progress["is_last_batch"]:
            self._load_used_up_loaders()
            return
        for loader, state in zip(self._stateful_loaders, self._own["loaders"], strict=True):
            loader.load_state_dict(state)
        # The loaders' states count the batch that was read ahead as used.
        with _replaced(fetcher, "prefetch_batches", 0):
            start(fetcher)
            if self._trainer.current_epoch == 0:  # In the first epoch, Lightning keeps the iterator of setup_data().
                iter(fetcher)
        fetcher.fetched += progress["current"]["ready"]

    def _load_used_up_loaders(self) -> None:
        """Restores loaders whose epoch is over. Their states may decide the next epoch's order."""
        progress, trainer = self._progress["epoch_loop.batch_progress"], self._trainer
        for loader, state in zip(self._stateful_loaders, self._own["loaders"], strict=False):
            loader.load_state_dict(state)
            if progress["is_last_batch"] and trainer.num_training_batches == math.inf:
                loader.state_dict()  # This makes the restored iterator, which draws a random number.
            else:
                # Lightning ends an epoch by its count, before the iterator raises StopIteration. The restored loader
                # would go on with that epoch, unless one more pass over it ends that.
                next(iter(loader), None)

    def _restore(self, *hooks: str) -> None:
        """Restores all state but the loaders'. ``hooks`` have run again since Lightning loaded the checkpoint."""
        trainer, logs = self._trainer, self._trainer._logger_connector
        if may_change_state(hook_owners(trainer), *hooks):
            trainer._checkpoint_connector.restore(trainer.ckpt_path)
        self._restore_progress()
        self._module.restore(self._own, self._shares(), lambda: self._saved_state(0))
        logs._callback_metrics.update(self._own["metrics"])
        logs._logged_metrics.update(self._own.get("logged", {}))
        for saver in savers(trainer):
            vars(saver).update(self._shared["savers"].get(saver.state_key, {}))
            if saver.last_model_path:
                saver._last_checkpoint_saved = saver.best_model_path or saver.last_model_path
        if trainer.model and not self._is_resized:
            ddp_buckets.show_orders(trainer.model, self._shared.get("ddp_orders", []))
            if self._own.get("syncs_buffers") is False:  # A new DDP wrapper would give all ranks rank 0's buffers.
                vars(trainer.model).update(require_forward_param_sync=False)

    def _restore_progress(self) -> None:
        """Restores the loop's counters, without the flags that would make Lightning treat its next step specially."""
        self._fit.load_state_dict(copy.deepcopy(self._progress))
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _restore_aggregates(self) -> None:
        """Restores what ``self.log()`` has aggregated over the training epoch so far."""
        trainer, shares = self._trainer, self._shares()
        kind = import_module(f"{library_of(trainer).__name__}.{_RESULTS}")
        for key, saved in self._own.get("aggregates", {}).items():
            sync = {**saved["sync"], "fn": trainer.strategy.reduce}
            sync["_group"] = sync["_group"] and torch._C._distributed_c10d._resolve_process_group(sync["_group"])
            meta = kind._Metadata(**saved["meta"], _sync=kind._Sync(**sync))
            result = kind._ResultMetric(meta, is_tensor="value" in saved).to(trainer.strategy.root_device)
            result._update_count, self._epoch._results[key] = 1, result
            if not result.is_tensor:
                result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
            for each in (
                share["aggregates"][key] for share in shares if result.is_tensor and key in share["aggregates"]
            ):
                is_extreme = meta.is_max_reduction or meta.is_min_reduction
                result.value = (meta.reduce_fx if is_extreme else torch.add)(result.value, each["value"])
                if meta.is_mean_reduction:
                    result.cumulated_batch_size = result.cumulated_batch_size + each["samples"]
        # Lightning resets the aggregates on what it takes for an epoch's first batch.
        trainer._logger_connector._first_loop_iter = False

    def _finish_resuming(self) -> None:
        set_data_random_state([*self._loaders, *self._validation_loaders], self._own["random"])
        self._resumption, self._own = None, {}

    def _shares(self) -> list[dict[str, Any]]:
        """Returns the saved states of the ranks whose aggregates this rank carries on."""
        assert self._resumption
        ranks = range(self._trainer.global_rank, self._resumption.note["world_size"], self._trainer.world_size)
        return [*map(self._saved_state, ranks)] if self._is_resized else [self._own]

    def _saved_state(self, rank: int) -> dict[str, Any]:
        assert self._resumption
        return self._resumption.rank_state(rank, self._trainer.strategy.root_device)

    @property
    def _loaders(self) -> list[Any]:
        return list(getattr(self._fit._combined_loader, "flattened", ()))

    @property
    def _validation_loaders(self) -> list[Any]:
        return list(getattr(self._epoch.val_loop._combined_loader, "flattened", ()))

    @property
    def _stateful_loaders(self) -> list[Any]:
        """The training loaders if all of them can save their position. Otherwise all are replayed on resuming."""
        return self._loaders if all(map(_restores_its_position, self._loaders)) else []


def _aggregate(result: Any) -> dict[str, Any]:
    """Returns one of ``self.log()``'s aggregates as plain values. A metric's totals are saved with the module."""
    meta, sync = dict(vars(result.meta)), result.meta.sync
    del meta["_sync"]
    options = {"_should": sync.should, "rank_zero_only": sync.rank_zero_only, "_op": sync.op}
    saved = {"meta": meta, "sync": {**options, "_group": sync.group and sync.group.group_name}}
    if not result.is_tensor:
        return saved
    return {**saved, "value": result.value.detach(), "samples": getattr(result, "cumulated_batch_size", None)}


def _restores_its_position(loader: Any) -> bool:
    """Returns whether a loader's state brings back the same batches.

    torchdata's loader has a state even if its dataset or its random sampler has none, and then gives other batches.
    """
    if not any(each.__module__.startswith("torchdata.stateful_dataloader") for each in type(loader).__mro__):
        return hasattr(loader, "load_state_dict")
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(sampler, "sampler", sampler)
    source = loader.dataset if isinstance(loader.dataset, IterableDataset) else sampler
    is_known = type(source) in (DistributedSampler, SequentialSampler) or type(source).__module__.startswith(
        "torchdata"
    )
    return is_known or hasattr(source, "load_state_dict")


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("torch", "torchdata", "lightning", "lightning_fabric")


def _raising_at_end_of_data(wrapper: Callable[..., None]) -> Callable[..., None]:
    """Turns a ``StopIteration`` into an error, since Lightning would take it for the end of training."""

    def guarded(*arguments: Any) -> None:
        try:
            wrapper(*arguments)
        except StopIteration as error:
            raise DistributedError(
                "The training loader ran out of data before it had reached the checkpoint's position. Resume with the "
                "data that the checkpoint was trained on, or set another checkpoint_dir to start afresh."
            ) from error

    return guarded


@contextmanager
def _replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    (overrides := Overrides()).replace(owner, name, value)
    try:
        yield
    finally:
        overrides.undo()

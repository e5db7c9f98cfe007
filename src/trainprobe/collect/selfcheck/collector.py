"""Watches the first steps of a job, then makes the checks, and ends the job before it saves anything."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import faulthandler
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from trainprobe.collect.ending import end_job
from trainprobe.collect.events import BackwardCall, Collector, Job, ModuleCall
from trainprobe.collect.follow.saving import SAVING, writes_file
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.module_tree import joined
from trainprobe.collect.selfcheck.angles import TAKES_ANGLES, Angles
from trainprobe.collect.selfcheck.decoding import check_decoding
from trainprobe.collect.selfcheck.derivatives import CustomFunction, check_derivatives
from trainprobe.collect.selfcheck.framework import Framework
from trainprobe.collect.selfcheck.independence import SPLIT, Independence
from trainprobe.collect.selfcheck.losses import check_accumulation, check_labels
from trainprobe.collect.selfcheck.modes import check_modes
from trainprobe.collect.selfcheck.relations import Relations
from trainprobe.collect.selfcheck.repeating import check_repeat
from trainprobe.collect.selfcheck.reruns import Reruns
from trainprobe.collect.selfcheck.saving import check_saving
from trainprobe.collect.selfcheck.watching import Model, Watch
from trainprobe.collect.settings import Settings
from trainprobe.errors import notify
from trainprobe.store.folder import Folder
from trainprobe.store.run.selfcheck import Check, Outcome, Report, Status, write_report

NO_MODEL = "no call of a module with a batch was seen, so nothing could be rerun"
_INFERRING_PASSES = 10_000  # after these, a job without an optimizer is taken to have no training
_FUNCTIONS, _FORMS = 32, 3  # custom functions' calls in all, and of each with other shapes or arguments
_PATIENCE = 300.0  # seconds, beyond the watched steps' own time. A rank that has failed leaves the others waiting.
_RERUN = (Check.SAMPLES, Check.CAUSAL, Check.DOCUMENTS, Check.PADDING, Check.DECODING, Check.MODES)


class BaseSelfcheck(Collector, abc.ABC):
    framework: Framework
    _no_model = NO_MODEL

    def __init__(self, settings: Settings, job: Job) -> None:
        super().__init__(settings, job)
        self._watch = Watch(self.framework, self._guarded)
        self._angles = Angles(self.framework)
        self._report = Report()
        self._folder: Folder | None = None
        self._rank, self._world_size, self._began = 0, 1, time.monotonic()
        self._steps = self._backward_passes = 0  # the steps that have trained, and the passes until the latest
        self._is_due, self._patience = False, _PATIENCE
        self._modules: list[Any] = []  # those being called
        self._functions: dict[Hashable, CustomFunction] = {}
        self._forms: collections.Counter[str] = collections.Counter()
        self._lasting = Subscriptions()
        self._undone = contextlib.ExitStack()  # at the end, for a script that goes on after the Python API's block
        self._lasting.around(SAVING, self._saving)

    @abc.abstractmethod
    def _path(self, module: Any) -> str: ...

    @abc.abstractmethod
    def _model_of(self, call: ModuleCall) -> Any:
        """If the call begins a pass, the model to call again. Otherwise None."""

    @abc.abstractmethod
    def _builds_graph(self) -> bool: ...

    @abc.abstractmethod
    def _operator_name(self, call: Call) -> str: ...

    @abc.abstractmethod
    def _own_checks(self, models: list[Model]) -> Iterable[Outcome]:
        """Of the optimizers and the data loaders."""

    def _loader_sizes(self) -> set[int]:
        return set()

    def _prepare_reruns(self) -> None:
        pass

    # Watching.

    @property
    def sees_modules(self) -> bool:
        return True

    @property
    def sees_operators(self) -> bool:
        return True

    def open(self, folder: Folder, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._world_size, self._began = folder, rank, world_size, time.monotonic()
        write_report(folder, self._report)
        if rank == 0:
            notify(f"selfcheck reruns the model after {self._settings.selfcheck} steps, and then ends the job unsaved")

    def _guarded(self, method: Callable[..., object], *args: Any) -> None:
        with self.framework.unseen():
            self._job.safely(method, *args)

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        with self.framework.unseen(keeps_modes=True):
            if (model := self._model_of(call)) is not None:
                SAVING.refresh()
                weights, given = self.framework.tree.parameters(model), (call.args, call.kwargs)
                trains = self._builds_graph() and any(weight.requires_grad for weight in weights)
                self._watch.pass_starts(model, self._path(model), given, self._job.step, trains=trains)
        self._modules.append(call.module)
        try:
            result = run()
        finally:
            self._modules.pop()
        with self.framework.unseen():
            self._watch.module_ended(call.module if model is None else model, (call.args, call.kwargs), result)
        return result

    def around_operator(self, call: Call, run: Run) -> Any:
        result = run()
        if self._watch.wants_operator(name := self._operator_name(call)):
            with self.framework.unseen():
                self._watch.operator_ended(name, (call.args, call.kwargs), result)
        elif TAKES_ANGLES.fullmatch(name) and (given := self.framework.tensors((call.args, call.kwargs))):
            with self.framework.unseen():
                self._angles.taken(name, given[-1], self._caller())
        return result

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        if call.trains:
            self._watch.backward_starts()
        return run()

    def _caller(self) -> str:
        """The path of the module that is being called."""
        return next((self._path(module) for module in reversed(self._modules) if module is not None), "")

    def _keep_function(self, name: str, form: Hashable, make: Callable[[str], CustomFunction]) -> CustomFunction | None:
        """Unless enough like it are kept. `make` gets the path of the module that calls it."""
        if (name, form) not in self._functions and len(self._functions) < _FUNCTIONS and self._forms[name] < _FORMS:
            self._forms[name] += 1
            self._functions[name, form] = make(self._caller())
            return self._functions[name, form]
        return None

    def begin_step(self, step: int, is_under_way: bool) -> None:
        passes = self._watch.backward[0]
        self._steps += passes > self._backward_passes and not is_under_way
        self._backward_passes = self._backward_passes if is_under_way else passes
        if self._steps >= (self._settings.selfcheck or 1) or (step > _INFERRING_PASSES and not self._job.is_training):
            end_job(self._settings, self._job.block_ended)

    def _saving(self, call: Call, run: Run) -> Any:
        if not (self._watch.backward[0] and writes_file(call)):
            return run()
        if self._world_size == 1:
            end_job(self._settings, self._job.block_ended)
        notify("selfcheck saves nothing, so the script's checkpoint was not saved")  # other ranks are not here
        return None

    # Checking.

    def flush(self, failed: bool) -> None:
        self._is_due = self._folder is not None and not (failed and self._world_size > 1)

    def close(self) -> None:
        """Only now are the job's other hooks off."""
        self._lasting.close()
        if self._is_due and self._folder is not None:
            self._check(self._folder)
        self._undone.close()

    def _check(self, folder: Folder) -> None:
        self._is_due, start = False, time.monotonic()
        self._patience = _PATIENCE + start - self._began
        try:
            self._prepare_reruns()
            for outcome in self._outcomes():
                self._report.outcomes.append(outcome)
                self._report.seconds = time.monotonic() - start
                write_report(folder, self._report)
            self._report.is_complete = True
            write_report(folder, self._report)
            self.framework.most(0)  # another rank may still need this one
        except Exception as error:
            if os.environ.get("TRAINPROBE_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
            notify(f"self-checking stopped ({type(error).__name__}: {' '.join(str(error).split())[:200]})")
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _before_call(self) -> None:
        self._report.passes += 1
        if self._world_size > 1:
            faulthandler.dump_traceback_later(self._patience, exit=True, file=sys.__stderr__ or 2)

    def _outcomes(self) -> Iterator[Outcome]:
        models = self._watch.models()
        self._before_call()
        # The ranks of a pipeline may hold unequal numbers of its parts.
        count = -self.framework.most(-len(models))
        rerun: list[tuple[Model, Relations]] = []
        for model in models[:count]:
            reruns = Reruns(self.framework, model.richest(), self._before_call)
            self._undone.callback(reruns.close)
            rerun.append((model, relations := Relations(reruns)))
            yield from (_placed(model, reruns.subject.step, own) for own in self._of_model(model, relations))
        if not count:
            yield Outcome(Check.REPEAT, Status.UNSURE, self._no_model)
        yield self._angles.outcome
        yield from check_derivatives(self.framework, self._functions.values(), self._before_call)
        for model, relations in rerun:
            if model.start is not None and relations.reruns.has_passed:
                yield _placed(model, 0, check_saving(relations, model.start))
        yield from self._own_checks(models)

    def _of_model(self, model: Model, relations: Relations) -> Iterator[Outcome]:
        yield (repeat := check_repeat(relations))
        independence = Independence(relations, self._loader_sizes, is_last_rank=self._rank == self._world_size - 1)
        if self.framework.most(repeat.status is not Status.PASSED and repeat.code != "gradients-not-repeatable"):
            yield from (Outcome(check, Status.UNSURE, "it needs a pass that repeats itself") for check in _RERUN)
        else:
            with relations.reruns.without_dropout():
                yield from independence.outcomes()
            if independence.is_split:
                yield Outcome(Check.DECODING, Status.SKIPPED, SPLIT)
            else:
                yield check_decoding(relations, is_causal=independence.is_causal)
            yield check_modes(relations)
        micro_batches = [own for own in self._watch.micro_batches if own.model == id(model.root)]
        yield check_labels(micro_batches, is_causal=independence.is_causal)
        yield check_accumulation(micro_batches)
        yield model.tying


def _placed(model: Model, step: int, outcome: Outcome) -> Outcome:
    module = None if outcome.module is None else joined(model.prefix, outcome.module)
    return dataclasses.replace(outcome, module=module, step=outcome.step or step * (outcome.check in _RERUN))

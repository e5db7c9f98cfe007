"""The self-check of a PyTorch job."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.names import Names, inside_replicas, named_weights
from trainprobe.collect.backends.pytorch.operators import operator_name
from trainprobe.collect.backends.pytorch.selfcheck.framework import PyTorch
from trainprobe.collect.backends.pytorch.selfcheck.functions import Function, form_of, name_of
from trainprobe.collect.backends.pytorch.selfcheck.loaders import check_loaders
from trainprobe.collect.backends.pytorch.selfcheck.optimizers import Stepped, check_optimizer
from trainprobe.collect.events import Job, ModuleCall
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.module_tree import joined
from trainprobe.collect.selfcheck.collector import BaseSelfcheck
from trainprobe.collect.selfcheck.layout import signature
from trainprobe.collect.selfcheck.watching import Model
from trainprobe.collect.settings import Settings
from trainprobe.store.run.selfcheck import Check, Outcome, Status


class Selfcheck(BaseSelfcheck):
    def __init__(self, settings: Settings, job: Job) -> None:
        self.framework = PyTorch()
        super().__init__(settings, job)
        self._names = Names()
        self._awaited: Any = None  # the model inside the wrapper that is being called
        self._has_compiled = False
        self._stepped: dict[int, Stepped] = {}
        self._attached: dict[type, Outcome | None] = {}  # by function, the fault until a gradient arrives
        self._used_loaders: dict[int, Any] = {}
        self._lasting.before(
            internals.LOADING, lambda call: self._used_loaders.setdefault(id(call.args[0]), call.args[0])
        )
        # Or else a checkpoint's last call, such as its dropout, would not return when it is recomputed.
        self._undone.enter_context(set_checkpoint_early_stop(False))

    def subscribe(self, subscriptions: Subscriptions) -> None:
        subscriptions.around(internals.FUNCTION, self._function_called)

    def _path(self, module: Any) -> str:
        return self._names.path(module, search=True) or ""

    def _model_of(self, call: ModuleCall) -> Any:
        """A wrapper may move or cast the batch, so that is taken as late as it can be seen."""
        self._has_compiled |= call.is_compiled
        if call.module is None or not internals.can_observe():
            return None
        model = inside_replicas(call.module)
        if call.is_pass or model is self._awaited:
            self._awaited = None if call.is_sealed or model is call.module else model
            return model if self._awaited is None else None
        return None

    def _builds_graph(self) -> bool:
        return torch.is_grad_enabled()

    def _operator_name(self, call: Call) -> str:
        return operator_name(call.function) if internals.can_observe() else ""

    def _function_called(self, call: Call, run: Run) -> Any:
        kept = self._job.safely(self._keep_call, call) if internals.can_observe() else None
        result = run()
        if internals.can_observe():
            self._guarded(self._watch_attached_loss, call, result)
        if kept is not None:
            self._guarded(self._watch_results, kept, result)
        return result

    def _keep_call(self, call: Call) -> Any:
        with self.framework.unseen(keeps_modes=True):
            form = form_of(call, is_alone=self._world_size == 1)
            return form and self._keep_function(name_of(call.args[0]), form, functools.partial(Function, call))

    def _watch_results(self, function: Function, result: Any) -> None:
        results = [own for own in self.framework.tensors(result) if own.requires_grad]
        for place, tensor in enumerate(results if len(results) > 1 else ()):
            self.framework.on_gradient(tensor, lambda _, place=place: function.used.add(place))  # type: ignore[misc]

    def _watch_attached_loss(self, call: Call, result: Any) -> None:
        """A function that takes a loss and returns its other input has only its backward pass to act in."""
        function, given = call.args[0], [own for own in self.framework.tensors(call.args[1:]) if own.requires_grad]
        if len(given) != 2 or not isinstance(result, torch.Tensor) or not result.requires_grad:
            return
        passed_on, loss = sorted(given, key=lambda own: -own.numel())
        if function not in self._attached and loss.numel() == 1 and not loss.is_leaf and passed_on.numel() > 1:
            message = (
                f"`{name_of(function)}` attaches a loss to its result, which is not used; that loss trains nothing"
            )
            place = self._caller(), name_of(function), *internals.SITES.current()
            lost = Outcome(Check.DERIVATIVES, Status.FAILED, message, "loss-not-attached", *place)
            self._attached[function] = (
                lost if signature(self.framework, passed_on) == signature(self.framework, result) else None
            )
        if self._attached.get(function) is not None:
            self.framework.on_gradient(result, lambda _: self._attached.update({function: None}))

    def end_step(self) -> None:
        """The first step has checked the compiled graphs. The next shows the calls inside them."""
        if self._watch.backward[0]:
            self._run_eagerly()

    def _run_eagerly(self) -> None:
        if self._has_compiled and not internals.compiler_is_off():
            self._undone.enter_context(internals.compiler_turned_off())

    def update_starts(self, optimizer: Any, gradients: Any) -> None:
        self._stepped.setdefault(id(optimizer), Stepped.of(optimizer)).updates += 1

    def _prepare_reruns(self) -> None:
        self._run_eagerly()
        for model in self._watch.models():
            if not self.framework.is_sharded(model.root):
                model.root.zero_grad()  # room for our own gradients

    def _loader_sizes(self) -> set[int]:
        return {loader.batch_size for loader in self._used_loaders.values()}

    def _own_checks(self, models: list[Model]) -> Iterator[Outcome]:
        names = {id(own): joined(model.prefix, name) for model in models for _, name, own in named_weights(model.root)}
        yield from (check_optimizer(self.framework, stepped, names) for stepped in self._stepped.values())
        yield from filter(None, self._attached.values() if self._watch.backward[0] else ())
        yield from check_loaders(self.framework, list(self._used_loaders.values()))

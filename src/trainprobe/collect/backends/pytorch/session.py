"""The recording of a process that has imported PyTorch."""

from __future__ import annotations

import traceback
import weakref
from typing import Any

import torch
from torch.utils.data import dataloader

from trainprobe.collect.backends.pytorch import internals, operators, randomness
from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.config.configuration import Configuration
from trainprobe.collect.backends.pytorch.hooks.emitter import Emitter
from trainprobe.collect.backends.pytorch.hooks.optimizers import OptimizerWatch
from trainprobe.collect.backends.pytorch.hooks.passes import PassSession
from trainprobe.collect.backends.pytorch.hooks.step_hooks import COMPILER_MAY_UNHOOK, keep_hooked
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_function_modes
from trainprobe.collect.backends.pytorch.names import OPTIMIZERS, Names, is_trainable
from trainprobe.collect.backends.pytorch.record.hidden_writes import WriteSites
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.backends.pytorch.record.tensor_registry import Memory, local, readable
from trainprobe.collect.backends.pytorch.record.updates import parameters_of
from trainprobe.collect.collectors import CollectorPlan
from trainprobe.collect.config.run_configuration import RunConfiguration
from trainprobe.collect.module_tree import instances_of
from trainprobe.replay.signatures import Signatures
from trainprobe.store.folder import Folder


def _some_weights(model: torch.nn.Module) -> torch.Tensor:
    """A few numbers that change when the model is trained."""
    with without_function_modes(), undisturbed(), torch.no_grad():
        weights = [local(weight) for weight in model.parameters() if weight.requires_grad][-4:]
        parts = [weight.reshape(-1)[:64] for weight in weights if readable(weight) and weight.is_contiguous()]
        return torch.cat([part.to(parts[0].device, copy=True).float() for part in parts] or [torch.zeros(0)])


class Session(PassSession):
    framework = "pytorch"
    framework_version = str(torch.__version__)
    emitter: Emitter

    def __init__(self, plan: CollectorPlan) -> None:
        super().__init__(plan)
        settings = plan.first
        self.jobs_error: Exception | None = None  # of a call that a collector has made in the job's place
        self._names = Names()
        self._signatures = Signatures()
        self._write_sites = WriteSites()
        self._carried: dict[int, Memory] = {}
        self._model: weakref.ref[torch.nn.Module] | None = None  # the last one that was called
        self._first_weights: tuple[weakref.ref[torch.nn.Module], torch.Tensor] | None = None
        self._trained: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # called with gradients, before training
        self._listed_optimizers: list[weakref.ref[torch.optim.Optimizer]] | None = None
        OPTIMIZERS.clear()
        if plan.record:
            operators.stand_ins()
        if not settings.dropout:
            randomness.disable_dropout(self._patches)
        self.configuration = RunConfiguration(Configuration())
        if settings.seed is not None:
            randomness.make_deterministic(settings.seed)
        self.emitter = Emitter(self, self._lasting)
        self.optimizers = OptimizerWatch(self, self.emitter)
        self._add_collectors()
        self.refresh_hooks()

    def start(self) -> None:
        if self.thread is None:
            internals.refresh_hooks()
        super().start()

    def model_called(self, model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.optimizers.recover()
        if self.profiler is not None:
            self.profiler.catch_up()
        if not self._calls_models:
            self._calls_models = True
            # What began the recording was the set-up of a job with modules after all.
            self._restart_is_due |= self._has_bare_start and not self._clock.backward_passes
            self.refresh_hooks()
        # A pipeline makes several forward passes before its first backward pass, which may be `autograd.grad`.
        is_again = isinstance(model, torch.nn.Module) and model in self._trained and torch.is_grad_enabled()
        if is_again and not (self._clock.is_training or self._clock.step):
            self._adopt_optimizers(model)
        super().model_called(model, args, kwargs)
        if isinstance(model, torch.nn.Module) and not self._clock.has_optimizer:
            self._model = weakref.ref(model)
            if not self._clock.is_training and torch.is_grad_enabled() and is_trainable(model):
                self._trained.add(model)
        if self.recorder is None and self.awaits_training and torch.is_grad_enabled():
            self._trials += 1
            self.training_may_begin()

    def backward_starting(self) -> None:
        if COMPILER_MAY_UNHOOK:
            keep_hooked()
        is_first = not self._clock.is_training
        super().backward_starting()
        if is_first and self._model is not None and (model := self._model()) is not None:
            self._first_weights = weakref.ref(model), _some_weights(model)
            self._adopt_optimizers(model)
            # Only now is it known which model is trained.
            if (renamed := self._names.put_first(list(self._trained))) and (recorder := self.recorder) is not None:
                recorder.guarded(recorder.call_graph.rename, *renamed)

    def list_optimizers(self) -> None:
        """Ahead of `_adopt_optimizers`, which would read every Python object during a profiled step."""
        if not self._clock.is_training:
            self._listed_optimizers = list(map(weakref.ref, instances_of(torch.optim.Optimizer)))

    def _adopt_optimizers(self, model: torch.nn.Module) -> None:
        """An optimizer may be older than the Python API's block. Unknown, it would not join its micro-steps."""
        weights = set(map(id, model.parameters()))
        listed = self._listed_optimizers
        for found in instances_of(torch.optim.Optimizer) if listed is None else [own() for own in listed]:
            if found is not None and "param_groups" in vars(found) and not weights.isdisjoint(parameters_of(found)):
                self._clock.optimizer_created(found)
                OPTIMIZERS.add(found)

    def _has_trained_by_hand(self) -> bool:
        if not super()._has_trained_by_hand():
            return False
        if self._first_weights is None or (model := self._first_weights[0]()) is None:
            return True
        return not torch.equal(self._first_weights[1], _some_weights(model))

    def _restart(self, *, keeps_step: bool) -> None:
        if not keeps_step:
            self._names, self._signatures, self._carried = Names(), Signatures(), {}
        self._write_sites.is_searching = True
        super()._restart(keeps_step=keeps_step)

    def optimizer_created(self, optimizer: Any) -> None:
        super().optimizer_created(optimizer)
        OPTIMIZERS.add(optimizer)
        if COMPILER_MAY_UNHOOK:
            keep_hooked()
        if self._restart_is_due:
            self.refresh_hooks()
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if weights and not any(isinstance(weight, torch.nn.Parameter) for weight in weights):
            self.start()  # a model of bare tensors will never call a module

    def owns(self, value: Any) -> bool:
        return bool(tensors_in(value))

    def save(self, name: str, value: Any) -> None:
        if internals.is_capturing():
            return
        self.safely(self.start)
        if self.recorder is not None and not self.emitter.suspended:
            self.recorder.guarded(self.recorder.save, name, value)

    def _is_jobs_error(self, error: Exception) -> bool:
        is_jobs, self.jobs_error = error is self.jobs_error, None
        return is_jobs

    def _is_helper_process(self) -> bool:
        return torch.utils.data.get_worker_info() is not None

    def _is_inside_a_call(self) -> bool:
        return bool(self.emitter.depth) or internals.in_backward()

    def _new_recorder(self, folder: Folder) -> Recorder:
        self._names.refresh()
        self.emitter.has_compiled = False
        return Recorder(
            folder,
            self._level,
            self._settings,
            self._names,
            self._carried,
            self.fail,
            self._signatures,
            self._write_sites,
        )

    def _set_micro_step(self, recorder: Recorder, micro_step: int) -> None:
        recorder.call_graph.micro_step = micro_step

    def _retire(self, recorder: Recorder) -> None:
        self._carried = recorder.call_graph.registry.computed_memories()
        recorder.release()

    def _next_step(self) -> None:
        self.losses.scale, self.emitter.has_compiled = None, False
        super()._next_step()
        if self._carried and not self._has_steps_left:
            self._carried = {}

    def _finish(self) -> None:
        self._carried, self._first_weights = {}, None
        self.optimizers.remove()
        super()._finish()

    def _forked(self) -> None:
        if self.tracker is not None:
            self.safely(self.emitter.refresh)  # it has stopped for the fork
        super()._forked()
        if not self._finished and any(
            frame.f_code.co_filename == dataloader.__file__ for frame, _ in traceback.walk_stack(None)
        ):
            self.safely(self.configuration.close)  # a loader worker would keep the hooks of the set-up for good
            self._is_loader_worker = True
            self.safely(self.emitter.first_use.place, False)

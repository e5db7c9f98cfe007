"""What the monitor reads as a PyTorch step unfolds."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from trainprobe import devices
from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.config.draw_mode import generators
from trainprobe.collect.backends.pytorch.hooks.graphs import keep_inputs_freeing_flat
from trainprobe.collect.backends.pytorch.hooks.groups import collective_of, ranks_of
from trainprobe.collect.backends.pytorch.internals import (
    can_observe,
    in_backward,
    undisturbed,
    without_autocast,
    without_function_modes,
)
from trainprobe.collect.backends.pytorch.monitor.attention import LOGITS, entropies_and_largest
from trainprobe.collect.backends.pytorch.monitor.batches import Copier, mark_results, targets_of
from trainprobe.collect.backends.pytorch.monitor.casts import is_inside_autocast, stale_casts
from trainprobe.collect.backends.pytorch.monitor.gauge import Gauge, floats, own_part
from trainprobe.collect.backends.pytorch.monitor.gradients import StepGradients, gradients_of
from trainprobe.collect.backends.pytorch.monitor.layers import Layers
from trainprobe.collect.backends.pytorch.monitor.loaders import follow_loaders
from trainprobe.collect.backends.pytorch.monitor.resumes import skips_optimizer_state
from trainprobe.collect.backends.pytorch.monitor.rollouts import note_pass
from trainprobe.collect.backends.pytorch.monitor.weights import Weights, piece_of
from trainprobe.collect.backends.pytorch.names import Names
from trainprobe.collect.backends.pytorch.randomness import generator_state
from trainprobe.collect.backends.pytorch.step_counts import step_count
from trainprobe.collect.events import BackwardCall, Job, ModuleCall
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.monitor.monitor import BaseMonitor
from trainprobe.collect.monitor.point import read_buffers, read_point
from trainprobe.collect.monitor.updates import MOMENTS, Group, Update, read_checksum, read_weights
from trainprobe.collect.settings import Settings

_COPIER = Copier()
_FEW_NUMBERS = 64  # metrics
_STEPS_OF_CASTS = 3  # after a sample: an autocast block around a few updates may begin with each sample


def _parts(weights: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: part for name, weight in weights.items() if (part := floats(weight)) is not None}


class Monitor(BaseMonitor):
    def __init__(self, settings: Settings, job: Job) -> None:
        super().__init__(settings, job, Gauge())
        self._lock = threading.RLock()  # backward runs a thread per device
        self._names = Names()
        self.weights = Weights(self._names)
        self.gradients = StepGradients(self.readings, self.weights.optimized, None)
        self._backward_depth = 0
        self._layers: Layers | None = None
        self._running: list[Module] = []  # the modules of a training pass that have not returned
        self._since_sample = 0
        self._steps_in_autocast = self._has_skipped_state = False
        self._is_training = False
        self._draws_before = 0
        self._sent_since_update: int | None = None  # elements of sums, until the next backward pass
        self._scale: torch.Tensor | None = None
        self._update: tuple[Update, dict[str, torch.Tensor]] | None = None
        self._in_functional = False  # the older functional collectives call the newer
        self._lasting = lasting = Subscriptions()
        lasting.around(internals.NEXT_BATCH, lambda call, run: self.stopwatch.time("data", run))
        for hook in (internals.COLLECTIVE, internals.WAIT, internals.DDP_BROADCAST):
            lasting.around(hook, lambda call, run: self.stopwatch.time("communication", run))
        lasting.before(internals.COLLECTIVE, lambda call: self.guarded(self._launching, call))
        follow_loaders(self, lasting, lambda: self.readings.reads_norms)
        lasting.after(internals.LOAD_PLAN, lambda call, _: job.safely(self._checkpoint_opened, call.args[0]))
        lasting.before(internals.SCALER_STEP, lambda call: self.gradients.scaler_steps())
        lasting.before(internals.CLIPPING, lambda call: self.guarded(lambda: self.gradients.clipping()))

    def subscribe(self, subscriptions: Subscriptions) -> None:
        """DTensor's collectives go straight to C++. The compiler knows these functions, so this hook does not last."""
        subscriptions.around(internals.FUNCTIONAL_COLLECTIVE, self._around_functional)

    def guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        if not self.is_on or internals.is_capturing():
            return None
        with self._lock, without_function_modes(), without_autocast(), undisturbed():
            was_enabled = torch.is_grad_enabled()
            internals.set_grad_enabled(False)
            try:
                return self._timed(method, args)
            finally:
                internals.set_grad_enabled(was_enabled)

    def device_bytes(self) -> int | None:
        self.stopwatch.device = backend = next(iter(devices.started().values()), None)
        return None if backend is None else backend.max_memory_allocated()

    def _begin(self) -> None:
        self.gradients = StepGradients(self.readings, self.weights.optimized, self.gradients)
        self._scale = self._update = None
        self._since_sample = 0 if self.is_sampling else self._since_sample + 1
        if self.is_sampling:
            self._names.refresh()
            self.weights.refresh()
            self._layers = Layers(self.readings, self.loads, self._names, self.guarded)

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        """An evaluation, which has other statistics, is left out."""
        if (module := call.module) is None or not self.sees_modules:
            return run()
        keep_inputs_freeing_flat(call)
        if call.is_outermost:
            if not call.is_pass:
                return run()
            self._is_training = torch.is_grad_enabled() and can_observe()
            if self._is_training:
                self.guarded(self._model_starts, module, call.args, call.kwargs)
            if self.looks_for_rollouts and can_observe():
                self.guarded(self._note_pass, call)
        if not self._is_training:
            return run()
        if self._layers is not None and self.is_distributed:
            self.guarded(self._layers.watch_own_gradients, module)
        self._running.append(module)
        try:
            if call.is_outermost:
                self._job.refresh_hooks()
            result = run()
        finally:
            self._running.pop()
            if call.is_outermost:
                self._job.safely(self._job.refresh_hooks)
        if self._layers is not None:
            self.guarded(self._module_returned, self._layers, module, result)
        if call.is_pass and self.options.saves_batches:
            self.guarded(lambda: mark_results([tensor for _, tensor in tensors_in(result)]))
        return result

    def _note_pass(self, call: ModuleCall) -> None:
        self.weights.optimized()  # it finds the trained model, which may not have been called yet
        note_pass(self, self._names, call, self._is_training)

    @property
    def sees_operators(self) -> bool:
        """For attention, in a sample's forward passes."""
        return self._layers is not None and bool(self._running) and not in_backward()

    def around_operator(self, call: Call, run: Run) -> Any:
        result = run()
        if (logits_of := LOGITS.get(getattr(call.function, "__name__", ""))) is not None and can_observe():
            self.guarded(self._attended, call, logits_of)
        return result

    def _attended(self, call: Call, logits_of: Callable[[Call, str, Any], torch.Tensor | None]) -> None:
        module = next((own for own in reversed(self._running) if not isinstance(own, torch.nn.Softmax)), None)
        path = None if self._layers is None or module is None else self._layers.path_of(module)
        if path is not None and self.attention.wants(path) and (logits := logits_of(call, path, module)) is not None:
            self.attention.add(path, *entropies_and_largest(logits))

    def _module_returned(self, layers: Layers, module: Module, result: Any) -> None:
        layers.returned(module, result, is_recomputed=in_backward())

    def _model_starts(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = [tensor for _, tensor in tensors_in([args, kwargs])]
        # The later parts of a model that the script calls piece by piece are given results, not a batch.
        is_first = not any(tensor.grad_fn is not None for tensor in inputs)
        if self.options.saves_batches and is_first:
            self.held.add_pass(_COPIER, args, kwargs)
        if self._layers is None:
            return
        self._layers.learn(model)
        if is_first and not self.payloads.has_received:
            self.readings.batch([part for part in map(own_part, inputs) if part is not None])

    def optimizer_created(self, optimizer: Any) -> None:
        self.weights.add_optimizer(optimizer)
        internals.LOAD_PLAN.refresh()

    def _checkpoint_opened(self, planner: Any) -> None:
        """A resume comes before the first step, so this waits for the next update."""
        self._has_skipped_state |= skips_optimizer_state(planner)

    def around_scaling(self, call: Call, run: Run) -> Any:
        if call.name == "unscale":
            self.guarded(self.gradients.unscaling)
        result = run()
        if call.name == "scale":
            self._scale, self.gradients.awaits_unscaling = getattr(call.args[0], internals.SCALE), True
        return result

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        follows_sample = self._steps_in_autocast and self.readings.reads_norms and self._since_sample <= _STEPS_OF_CASTS
        # A reentrant checkpoint builds its graph only inside the backward pass.
        if (self.is_sampling or follows_sample) and (call.trains or in_backward()) and self.gradients.passes < 2:
            self.guarded(self._look_for_stale_casts, call.roots)
        if not (self.is_on and call.trains):
            return run()
        self.guarded(self._backward_starts, call.roots, call.seeds)
        ends: list[Callable[[], None]] = []
        handle = self.guarded(self._time_final_wait, call.roots, ends) if self.is_distributed else None
        self._backward_depth += 1
        self.stopwatch.in_backward = True
        try:
            result = run()
        finally:
            self._backward_depth -= 1
            self.stopwatch.in_backward = False
            for end in ends:
                end()
            if handle is not None:
                handle.remove()
        self.guarded(self.gradients.backward_ended)
        if self.is_sampling and not self._step:
            self.guarded(self.gradients.watch_for_updates)
        return result

    def _look_for_stale_casts(self, roots: Any) -> None:
        if stale := set(map(id, stale_casts(roots, self.weights.updates(), self._step))):
            weights = self.weights.optimized()
            self.readings.put_each("weight.stale", {name: 1 for name in weights if id(weights[name]) in stale})

    def _time_final_wait(self, roots: Any, ends: list[Callable[[], None]]) -> Any:
        """DDP waits in a callback at the end of the pass. One that is queued before it tells when that begins."""

        def queue(gradients: Any) -> None:
            internals.after_backward(lambda: ends.append(self.stopwatch.begin("communication")))

        node = getattr(roots[0], "grad_fn", None) if roots else None
        return None if node is None else node.register_prehook(queue)

    def _backward_starts(self, roots: Any, seeds: Any) -> None:
        self.has_work = True
        self._read_if_averaged()
        for root in (root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1):
            if (loss := floats(root)) is not None:
                scale = own_part(internals.constant_factor(root)) if self._scale is None else self._scale
                self.readings.loss(loss, scale, is_scaled=True, is_guess=self._scale is None)
                self.gradients.may_be_scaled |= scale is not None and (self._scale is None or self.is_sampling)
                if (
                    scale is None
                    and self.is_sampling
                    and len(seeds or ()) == 1
                    and (seed := floats(seeds[0])) is not None
                ):
                    self.readings.seed(seed)
                    self.gradients.may_be_scaled = True
            for target in targets_of(root) if self.options.saves_batches else ():
                self.held.add_target(_COPIER, target)
        self.gradients.backward_starts(is_sampling=self.is_sampling)
        if self._layers is not None and self.is_distributed:
            self._layers.watch_gradients(self.weights.optimized())

    def _read_if_averaged(self) -> None:
        """Under local SGD, replicas agree only just after their weights were summed, which a sample may never be."""
        sent, self._sent_since_update = self._sent_since_update, None
        weights = _parts(self.weights.optimized()) if sent and sent > _FEW_NUMBERS else {}
        if weights and self.readings.reads_norms and 2 * (sent or 0) >= sum(w.numel() for w in weights.values()):
            self.readings.put("averaged", 1)
            read_weights(self.readings, weights)

    def _launching(self, call: Call) -> None:
        collective = collective_of(call)
        op, group, args = collective.op, collective.group, call.args
        if op == "recv":
            self.payloads.has_received |= any(tensor.is_floating_point() for tensor in collective.outputs)
        elif collective.inputs is not None:
            is_filled = op != "broadcast" or getattr(args[-1], "rootRank", None) == group.rank()
            tensors = [tensor for _, tensor in tensors_in(collective.inputs)] if is_filled else []
            self._sending(op, tensors, lambda: [_ranks(group)[args[2]]] if op == "send" else _ranks(group))

    def _around_functional(self, call: Call, run: Run) -> Any:
        def launching() -> None:
            given = inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments
            op = next(filter(call.name.startswith, internals.FUNCTIONAL_OPS))
            self._sending(op, [next(iter(given.values()))], lambda: internals.ranks_of_functional(given["group"]))

        if self._in_functional:
            return run()
        self.guarded(launching)
        self._in_functional = True
        try:
            return run()
        finally:
            self._in_functional = False

    def _sending(self, op: str, tensors: list[torch.Tensor], ranks: Callable[[], list[int]]) -> None:
        parts = [part for part in map(own_part, tensors) if part is not None]
        is_in_pass = bool(self._running or self._backward_depth)
        if op.startswith(("all_reduce", "reduce")) and parts and parts[0].is_floating_point() and not is_in_pass:
            self.gradients.reducing(parts[0])
            if self._sent_since_update is not None:
                self._sent_since_update += sum(part.numel() for part in parts)
        if self.is_sampling:
            readable = [part for part in parts if not part.is_floating_point() or part.element_size() > 1]
            self.payloads.add(op, ranks(), readable, in_forward=bool(self._running))

    def _update_starts(self, optimizer: Any, given: Any) -> None:
        readings, self.has_work = self.readings, True
        self._sent_since_update = self._sent_since_update or 0
        self.weights.count_update(optimizer)
        if self._has_skipped_state and not optimizer.state:  # the script may have loaded it in another way
            readings.put("update.state_skipped", 1)
        self._has_skipped_state = False
        self._steps_in_autocast = is_inside_autocast()
        weights = self.weights.of(optimizer)
        self.gradients.stepping(weights)
        noted = [Group(self._note_rate(group.get("lr")), group.get("eps")) for group in optimizer.param_groups]
        if readings.reads_norms and "point.generator" not in readings:
            self._read_point(optimizer)
        if self.is_sampling:
            trained = {
                name: weight for name, weight in weights.items() if weight.requires_grad or weight.grad is not None
            }
            readings.add("update.weights", len(trained))
            if any("toleran" in str(key) for group in optimizer.param_groups for key in group):
                readings.put("update.may_stop", 1)
            gradients = gradients_of(trained)
            readings.norms("applied_gradient.norm", gradients, scaled=self.gradients.awaits_unscaling)
            readings.put_each("weight.piece", {name: piece for name, w in trained.items() if (piece := piece_of(w))})
            dense = {name: part for name, part in gradients.items() if not getattr(trained[name].grad, "is_sparse", 0)}
            pairs = zip(noted, optimizer.param_groups, strict=True)
            by_id = {id(weight): own for own, group in pairs for weight in group["params"]}
            groups = {name: by_id[id(weight)] for name, weight in trained.items()}
            self._update = Update(readings, _parts(trained), dense, groups), trained
            self._draws_before = _draws(trained)

    def _read_point(self, optimizer: Any) -> None:
        """The last matrix is nearest to the loss, so every update changes it."""
        if self.is_sampling:
            # Megatron's DDP has a list in place of the method `buffers`.
            buffers = (own for model in self._names.models() for own in Module.buffers(model) if own.is_contiguous())
            named = {found[1]: buffer for buffer in buffers if (found := self._names.weight(buffer))}
            read_buffers(self.readings, _parts(named))
        held = [(group, weight) for group in optimizer.param_groups for weight in group["params"]]
        readable = (found for found in reversed(held) if found[1].requires_grad and floats(found[1]) is not None)
        last = next(readable, None)
        if last is None:
            return
        group, weight = last if last[1].dim() > 1 else next((found for found in readable if found[1].dim() > 1), last)
        count, states = step_count(optimizer, group, weight), optimizer.state.get(weight) or {}
        count = count if count is None or isinstance(count, int) else own_part(count)
        hashes = {name: generator.state for name, generator in generators().items()}
        tensors = _parts({key: state for key, state in states.items() if key != "step"})
        read_point(self.readings, floats(weight), tensors, count, hashes)

    def _note_rate(self, rate: Any) -> str:
        """Returns the name that it is stored under."""
        readings, group = self.readings, str(len(self.readings.of("lr")))
        if isinstance(rate, torch.Tensor):
            readings.put("lr", 0.0, group)
            readings.samples({group: rate}, lambda found: readings.put("lr", float(found[group][0]), group))
        elif isinstance(rate, int | float):
            readings.put("lr", rate, group)
        return group if group in readings.of("lr") else ""

    def _update_ended(self, optimizer: Any) -> None:
        if self._update is not None:
            (update, weights), self._update = self._update, None
            states = {name: optimizer.state.get(weight) or {} for name, weight in weights.items()}
            keys = " ".join({str(key) for state in states.values() for key in state})
            update.finish(
                {key: _parts({name: state.get(key) for name, state in states.items()}) for key in MOMENTS},
                loses_nothing=any(word in keys for word in ("kahan", "compensation", "master"))
                or _rounds_stochastically(optimizer)
                or _draws(weights) != self._draws_before,
            )

    def _end(self) -> None:
        readings, gradients = self.readings, self.gradients
        gradients.finish()
        self._close_layers()
        if self.is_sampling and self.has_work and "skipped" not in readings:
            left_out = _parts(self.weights.left_out())
            readings.put_each("weight.left_out", dict.fromkeys(left_out, 1))
            read_weights(readings, left_out if readings.of("lr") or left_out else _parts(self.weights.optimized()))
            idle = _parts(self.weights.never_updated())
            readings.put_each("weight.idle", dict.fromkeys(idle, 1))
            read_weights(readings, idle if readings.of("lr") else {})
            read_checksum(readings, _parts(self.weights.behind_copies()))
            readings.finally_put("gradient.carried", gradients.carried)

    def _close_layers(self) -> None:
        if self._layers is not None:
            self._layers.close()
        self._layers = self._update = None

    def close(self) -> None:
        super().close()
        self._lasting.close()
        self._close_layers()


def _draws(weights: dict[str, torch.Tensor]) -> int:
    """An optimizer of 16-bit weights that draws random numbers does so to round them."""
    narrow = next((weight for weight in weights.values() if weight.element_size() == 2), None)
    return 0 if narrow is None else generator_state(narrow.device)


def _rounds_stochastically(optimizer: Any) -> bool:
    """A fused kernel draws out of sight, but the optimizer has a setting for it."""
    settings = (item for holder in (vars(optimizer), *optimizer.param_groups) for item in holder.items())
    return any(value is True and "stochastic" in str(name) for name, value in settings)


def _ranks(group: Any) -> list[int]:
    return ranks_of(group) or list(range(group.size()))

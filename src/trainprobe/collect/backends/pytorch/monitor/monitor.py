"""What the monitor reads as a PyTorch step unfolds."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.fingerprints import undisturbed
from trainprobe.collect.backends.pytorch.monitor.batches import Copier, mark_results, targets_of
from trainprobe.collect.backends.pytorch.monitor.gauge import Gauge, floats, own_part
from trainprobe.collect.backends.pytorch.monitor.gradients import StepGradients, gradients_of
from trainprobe.collect.backends.pytorch.monitor.layers import Layers
from trainprobe.collect.backends.pytorch.monitor.waits import accelerator
from trainprobe.collect.backends.pytorch.monitor.weights import Weights, piece_of
from trainprobe.collect.backends.pytorch.names import Names
from trainprobe.collect.backends.pytorch.randomness import generator_state
from trainprobe.collect.backends.pytorch.record.api_calls import can_observe
from trainprobe.collect.monitor.monitor import BaseMonitor
from trainprobe.collect.monitor.updates import MOMENTS, Update, read_weights
from trainprobe.collect.settings import MonitorOptions

_COPIER = Copier()
_FEW_NUMBERS = 64  # metrics


def _parts(weights: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: part for name, weight in weights.items() if (part := floats(weight)) is not None}


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


class Monitor(BaseMonitor):
    def __init__(self, options: MonitorOptions, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(options, Gauge(), on_failure)
        self._lock = threading.RLock()  # backward runs a thread per device
        self._names = Names()
        self.weights = Weights(self._names)
        self.gradients = StepGradients(self.readings, self.weights.optimized, None)
        self.backward_depth = 0
        self._layers: Layers | None = None
        self._forward_depth = 0
        self._is_training = False
        self._draws_before = 0
        self._sent_since_update: int | None = None  # elements of sums, until the next backward pass
        self._scale: torch.Tensor | None = None
        self._update: tuple[Update, dict[str, torch.Tensor]] | None = None

    def guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        if not self.is_on or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return None
        with self._lock, torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), undisturbed():
            was_enabled = torch.is_grad_enabled()
            torch._C._set_grad_enabled(False)  # no_grad() costs several times this
            try:
                return self._timed(method, args)
            finally:
                torch._C._set_grad_enabled(was_enabled)

    def device_bytes(self) -> int | None:
        self.stopwatch.device = backend = accelerator()
        return None if backend is None else backend.max_memory_allocated()

    def _begin(self) -> None:
        self.gradients = StepGradients(self.readings, self.weights.optimized, self.gradients)
        self._scale = self._update = None
        if self.is_sampling:
            self._names.refresh()
            self.weights.refresh()
            self._layers = Layers(self.readings, self.loads, self._names, self.guarded)

    def around_module(self, module: Module, run: Callable[[], Any], call: tuple[Any, Any] | None) -> Any:
        """`call` is a model's arguments. An evaluation, which has other statistics, is left out."""
        if call is not None:
            self._is_training = torch.is_grad_enabled() and can_observe()
            if self._is_training and not _is_in_backward():
                self.guarded(self._model_starts, module, *call)
        if not self._is_training:
            return run()
        if self._layers is not None and self.is_distributed:
            self.guarded(self._layers.watch_own_gradients, module)
        self._forward_depth += 1
        try:
            result = run()
        finally:
            self._forward_depth -= 1
        if self._layers is not None:
            self.guarded(self._module_returned, self._layers, module, result)
        if call is not None and self.options.saves_batches:
            self.guarded(lambda: mark_results([tensor for _, tensor in tensors_in(result)]))
        return result

    def _module_returned(self, layers: Layers, module: Module, result: Any) -> None:
        layers.returned(module, result, is_recomputed=_is_in_backward())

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

    def loss_scaled(self, scale: torch.Tensor) -> None:
        self._scale, self.gradients.awaits_unscaling = scale, True

    def backward_starts(self, roots: Any) -> None:
        self.has_work = True
        self._read_if_averaged()
        for root in (root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1):
            if (loss := floats(root)) is not None:
                scale = _last_factor(root) if self._scale is None else self._scale
                self.readings.loss(loss, scale, is_scaled=True, is_guess=self._scale is None)
                self.gradients.may_be_scaled |= self._scale is None and scale is not None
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

    def sending(self, op: str, tensors: list[torch.Tensor], ranks: Callable[[], list[int]]) -> None:
        parts = [part for part in map(own_part, tensors) if part is not None]
        is_in_pass = bool(self._forward_depth or self.backward_depth)
        if op.startswith(("all_reduce", "reduce")) and parts and parts[0].is_floating_point() and not is_in_pass:
            self.gradients.reducing(parts[0])
            if self._sent_since_update is not None:
                self._sent_since_update += sum(part.numel() for part in parts)
        if self.is_sampling:
            readable = [part for part in parts if not part.is_floating_point() or part.element_size() > 1]
            self.payloads.add(op, ranks(), readable, in_forward=bool(self._forward_depth))

    def receiving(self, tensors: list[torch.Tensor]) -> None:
        self.payloads.has_received |= any(tensor.is_floating_point() for tensor in tensors)

    def update_starts(self, optimizer: Any) -> None:
        readings, self.has_work = self.readings, True
        self._sent_since_update = self._sent_since_update or 0
        self.weights.add_optimizer(optimizer)
        weights = self.weights.of(optimizer)
        self.gradients.stepping(weights)
        for rate in (group.get("lr") for group in optimizer.param_groups):
            self._note_rate(rate)
        if self.is_sampling:
            trained = {
                name: weight for name, weight in weights.items() if weight.requires_grad or weight.grad is not None
            }
            gradients = gradients_of(trained)
            readings.norms("applied_gradient.norm", gradients, scaled=self.gradients.awaits_unscaling)
            readings.put_each("weight.piece", {name: piece for name, w in trained.items() if (piece := piece_of(w))})
            dense = {name: part for name, part in gradients.items() if not getattr(trained[name].grad, "is_sparse", 0)}
            self._update = Update(readings, _parts(trained), dense), trained
            self._draws_before = _draws(trained)

    def _note_rate(self, rate: Any) -> None:
        readings, group = self.readings, str(len(self.readings.of("lr")))
        if isinstance(rate, torch.Tensor):
            readings.put("lr", 0.0, group)
            readings.samples({group: rate}, lambda found: readings.put("lr", float(found[group][0]), group))
        elif isinstance(rate, int | float):
            readings.put("lr", rate, group)

    def update_ended(self, optimizer: Any) -> None:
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
            readings.finally_put("gradient.carried", gradients.carried)

    def _close_layers(self) -> None:
        if self._layers is not None:
            self._layers.close()
        self._layers = self._update = None

    def close(self) -> None:
        super().close()
        self._close_layers()


def _draws(weights: dict[str, torch.Tensor]) -> int:
    """An optimizer of 16-bit weights that draws random numbers does so to round them."""
    narrow = next((weight for weight in weights.values() if weight.element_size() == 2), None)
    return 0 if narrow is None else generator_state(narrow.device)


def _rounds_stochastically(optimizer: Any) -> bool:
    """A fused kernel draws out of sight, but the optimizer has a setting for it."""
    settings = (item for holder in (vars(optimizer), *optimizer.param_groups) for item in holder.items())
    return any(value is True and "stochastic" in str(name) for name, value in settings)


def _last_factor(loss: torch.Tensor) -> torch.Tensor | None:
    """Megatron and DeepSpeed scale a loss by a plain multiplication."""
    node = loss.grad_fn
    if node is None or node.name() != "MulBackward0":
        return None
    is_constant = [earlier is None for earlier, _ in node.next_functions]
    return None if not any(is_constant) else own_part(node._saved_self if is_constant[0] else node._saved_other)

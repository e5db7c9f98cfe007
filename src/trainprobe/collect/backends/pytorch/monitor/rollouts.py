"""PyTorch's part in telling which model generates."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.monitor.gauge import floats
from trainprobe.collect.backends.pytorch.names import Names, named_weights, unwrapped
from trainprobe.collect.events import ModuleCall
from trainprobe.collect.monitor.monitor import BaseMonitor
from trainprobe.collect.monitor.rollouts import read_copy
from trainprobe.store.run.schema import Role


def _parameters(model: Module) -> dict[str, Any]:
    return {name: weight for role, name, weight in named_weights(model) if role is Role.PARAMETER}


def note_pass(monitor: BaseMonitor, names: Names, call: ModuleCall, builds_graph: bool) -> None:
    """Before a forward pass of a sampled step."""
    model, rollouts, tokens = unwrapped(call.module), monitor.rollouts, call.kwargs.get("input_ids")
    first = next((tensor for _, tensor in tensors_in([tokens, call.args, call.kwargs])), None)
    if first is None or first.is_nested:
        return
    if builds_graph and names.is_trained(model):
        rollouts.note_training(first.numel())
        return
    has_cache = call.kwargs.get("past_key_values") is not None
    if not rollouts.note(model, tuple(first.shape), is_tokens=not first.is_floating_point(), has_cache=has_cache):
        return
    if names.is_trained(model):
        rollouts.add(model, None)
        return
    learners = filter(names.is_trained, names.models())
    trained = {name: weight for learner in learners for name, weight in _parameters(learner).items()}
    prefix = names.path(model, search=True) or ""
    rollouts.add(model, read_copy(monitor.readings, prefix, _parameters(model), trained, floats))

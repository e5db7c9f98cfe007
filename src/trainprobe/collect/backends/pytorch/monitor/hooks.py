"""The monitor's own ways into PyTorch: the autograd engine, clipping and collectives."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Variable

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.hooks.engine import Engine
from trainprobe.collect.backends.pytorch.hooks.group_methods import METHODS
from trainprobe.collect.backends.pytorch.hooks.modes import is_compiling
from trainprobe.collect.backends.pytorch.monitor.waits import final_wait, watch_waits
from trainprobe.collect.patches import Patches, like

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.monitor.monitor import Monitor

_FUNCTIONAL = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


def watch_every_step(patches: Patches, monitor: Monitor, after_backward: Callable[[], object]) -> None:
    def backward(run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        # grad() changes no weight's gradient, and a pass inside a pass is a recomputation.
        if monitor.backward_depth or not (monitor.is_on and kwargs.get("accumulate_grad")):
            return run(roots, *args, **kwargs)
        monitor.guarded(monitor.backward_starts, roots)
        monitor.backward_depth += 1
        try:
            with final_wait(monitor, roots):
                result = run(roots, *args, **kwargs)
        finally:
            monitor.backward_depth -= 1
        monitor.guarded(monitor.gradients.backward_ended)
        after_backward()
        return result

    def before(notice: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                monitor.guarded(notice, *args)
            return original(*args, **kwargs)

        return like(original, wrapper)

    def launching(method: str, group: Any, *args: Any) -> None:
        op, reads, _ = METHODS[method]
        if op == "recv":
            monitor.receiving(args[0])
        elif reads is not None and reads < len(args):
            is_filled = op != "broadcast" or getattr(args[-1], "rootRank", None) == group.rank()
            tensors = [tensor for _, tensor in tensors_in(args[reads])] if is_filled else []
            monitor.sending(op, tensors, lambda: [_ranks(group)[args[1]]] if op == "send" else _ranks(group))

    watch_waits(patches, monitor.stopwatch)
    patches.wrap(Variable, "_execution_engine", lambda real: Engine(real, torch._disable_dynamo(backward)))
    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
        patches.wrap(torch.nn.utils, name, functools.partial(before, lambda *_: monitor.gradients.clipping()))
    for method in METHODS if torch.distributed.is_available() else ():
        notice = functools.partial(launching, method)
        patches.wrap(torch.distributed.ProcessGroup, method, functools.partial(before, notice))


def _ranks(group: Any) -> list[int]:
    try:
        return torch.distributed.get_process_group_ranks(group)
    except (KeyError, ValueError, RuntimeError):  # a group made outside torch.distributed's registry
        return list(range(group.size()))


def watch_functional_collectives(patches: Patches, monitor: Monitor) -> None:
    """DTensor's collectives go straight to C++. The compiler knows these functions, so the wrappers do not stay."""
    home: Any = sys.modules.get("torch.distributed._functional_collectives")
    depth = 0  # the older names call the newer

    def launching(op: str, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        group = given["group"]
        if isinstance(group, str):
            group = torch.distributed.distributed_c10d._resolve_process_group(group)
        monitor.sending(op, [next(iter(given.values()))], lambda: home._expand_group(group)[1])

    def wrap(op: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def launch(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if is_compiling() or depth:
                return original(*args, **kwargs)
            monitor.guarded(launching, op, original, args, kwargs)
            depth += 1
            try:
                return original(*args, **kwargs)
            finally:
                depth -= 1

        return launch

    for op in _FUNCTIONAL if home is not None else ():
        for suffix in ("", "_single", "_single_autograd", "_tensor", "_tensor_autograd"):
            patches.wrap(home, op + suffix, functools.partial(wrap, op))

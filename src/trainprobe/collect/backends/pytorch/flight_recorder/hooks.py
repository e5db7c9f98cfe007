"""PyTorch's operators, collectives, losses and steps, for the flight recorder."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainprobe.collect.backends.pytorch.hooks.boundaries import FAST_PATH_MODULES, takes_fast_path, with_boundaries
from trainprobe.collect.backends.pytorch.hooks.group_methods import METHODS
from trainprobe.collect.backends.pytorch.hooks.modes import PlacedMode, is_compiling
from trainprobe.collect.backends.pytorch.operators import operator_name
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.flight_recorder.recorder import FlightRecorder
from trainprobe.collect.patches import Patches
from trainprobe.common.spans import format_spans

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def follow(flight_recorder: FlightRecorder) -> None:
    patches, sites = Patches(), CallSites(os.path.dirname(torch.__file__))
    if "crash" in flight_recorder.types:
        _OperatorMode(flight_recorder, sites).start(patches)
    if "hang" in flight_recorder.types and torch.distributed.is_available():
        _follow_collectives(flight_recorder, sites, patches)
    if "numerics" in flight_recorder.types:
        _follow_losses(flight_recorder, patches)

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            flight_recorder.safely(flight_recorder.optimizer_stepped, optimizer, _device_bytes)

    register_optimizer_step_post_hook(stepped)


def _device_bytes() -> int:
    devices = (torch.cuda, getattr(sys.modules.get("torch_npu"), "npu", None))
    return sum(device.memory_allocated() for device in devices if device is not None and device.is_initialized())


class _OperatorMode(PlacedMode):
    def __init__(self, flight_recorder: FlightRecorder, sites: CallSites) -> None:
        super().__init__()
        self._flight_recorder = flight_recorder
        self._site = sites.current
        self._has_compiled_module = False
        self._optimizer: int | None = None  # the one that the mode has stepped aside for

    def start(self, patches: Patches) -> None:
        def wrap_compile(original: Callable[..., Any]) -> Callable[..., Any]:
            bordered = with_boundaries(original, self._cross)

            @functools.wraps(original)
            def compile(*args: Any, **kwargs: Any) -> Any:
                compiled = bordered(*args, **kwargs)
                if isinstance(compiled, Module) and not self._has_compiled_module:
                    self._has_compiled_module = True
                    self._add_boundary(patches, type(compiled), lambda module: True)
                return compiled

            return compile

        patches.wrap(torch, "compile", wrap_compile)
        for kind in FAST_PATH_MODULES:
            self._add_boundary(patches, kind, takes_fast_path)
        register_optimizer_step_pre_hook(self._before_optimizer)
        register_optimizer_step_post_hook(self._after_optimizer)
        os.register_at_fork(after_in_child=lambda: self.place(False))
        self.place(True)

    def _before_optimizer(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Its dozen calls for each parameter would fill the ring. A closure, though, runs the model."""
        if not is_compiling() and not any(map(callable, (*args[1:], *kwargs.values()))) and self.is_placed():
            self._flight_recorder.safely(self._write, f"{type(optimizer).__name__}.step", ())
            self._optimizer = id(optimizer)
            self.place(False)

    def _after_optimizer(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiling() and self._optimizer == id(optimizer):
            self._optimizer = None
            self.place(True)

    def _add_boundary(self, patches: Patches, kind: type, would_notice: Callable[[Module], bool]) -> None:
        @functools.wraps(Module._call_impl)
        def _call_impl(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            call = Module._call_impl  # looked up now, since `trainprobe record` replaces it while it records
            if is_compiling() or not would_notice(module):
                return call(module, *args, **kwargs)
            return self._cross(call, module, *args, **kwargs)

        patches.set(kind, "_call_impl", _call_impl)

    def _cross(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_placed():
            return function(*args, **kwargs)
        self.place(False)
        name = type(args[0]).__name__ if args and isinstance(args[0], Module) else "torch.compile"
        self._flight_recorder.safely(self._write, name, args)
        try:
            return function(*args, **kwargs)
        finally:
            self.place(True)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not is_compiling():
            try:
                if name := operator_name(func):
                    self._write(name, args)
            except Exception:  # a nested tensor has no shape; the call goes unseen
                pass
        return func(*args, **kwargs) if kwargs else func(*args)

    def _write(self, name: str, args: tuple[Any, ...]) -> None:
        self._flight_recorder.operator(name, self._site(), *[value.shape for value in args if type(value) in _PLAIN])


def _follow_collectives(flight_recorder: FlightRecorder, sites: CallSites, patches: Patches) -> None:
    groups: weakref.WeakKeyDictionary[Any, tuple[str, str, list[int]]] = weakref.WeakKeyDictionary()

    def note(method: str, group: Any, args: tuple[Any, ...]) -> None:
        if group not in groups:
            world = torch.distributed.distributed_c10d._world
            ranks = list(world.pg_group_ranks.get(group, ()))
            groups[group] = world.pg_names.get(group, "?"), format_spans(ranks), ranks
        (name, members, ranks), (op, reads, _) = groups[group], METHODS.get(method, (method, None, None))
        tensor = args[reads or 0] if len(args) > (reads or 0) else None
        while isinstance(tensor, list):
            tensor = tensor[0] if tensor else None
        shape, dtype = (tensor.shape, str(tensor.dtype)[6:]) if isinstance(tensor, torch.Tensor) else ((), "")
        if op in ("send", "recv"):  # each direction between two ranks is a sequence of its own
            peer = args[1] if method != "recv_anysource" else None
            ends = [] if peer is None or not ranks else [ranks[group.rank()], ranks[peer]][:: 1 if op == "send" else -1]
            name, members = f"{name} {'>'.join(map(str, ends))}", format_spans(ends)
        flight_recorder.collective(name, members, op, shape, dtype, sites.current())

    def wrap(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def launch(group: Any, *args: Any, **kwargs: Any) -> Any:
            flight_recorder.safely(note, method, group, args)
            return original(group, *args, **kwargs)

        return launch

    for method in (*METHODS, "barrier"):
        patches.wrap(torch.distributed.ProcessGroup, method, functools.partial(wrap, method))


def _follow_losses(flight_recorder: FlightRecorder, patches: Patches) -> None:
    def note(roots: Any) -> None:
        if type(roots) is torch.Tensor and roots.numel() == 1:
            with contextlib.suppress(RuntimeError):  # it has no values: a trace, or a meta tensor
                is_capturing = roots.is_cuda and torch.cuda.is_current_stream_capturing()
                if not is_capturing:
                    flight_recorder.loss(roots.detach().to("cpu", non_blocking=True, copy=True))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                flight_recorder.safely(note, tensors)
            return original(tensors, *args, **kwargs)

        return backward

    patches.wrap(torch.autograd, "backward", wrap)
    torch.jit._builtins._register_builtin(torch.autograd.backward, "aten::backward")  # TorchScript knows it by identity

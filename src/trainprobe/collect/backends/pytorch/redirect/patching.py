"""Redirecting a process's CUDA calls."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from trainprobe import devices
from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.redirect.cpu import Cpu
from trainprobe.errors import notify

_QUESTIONS = ("is_available", "is_initialized", "device_count", "is_bf16_supported")
_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full
full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like randint
randint_like randn randn_like randperm scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices zeros
zeros_like""".split()
_METHODS = "new_empty new_full new_ones new_tensor new_zeros".split()
_DEVICE_OPTIONS = ("device", "device_type", "map_location", "device_id")


def redirect() -> None:
    if torch.cuda.device_count() or any(device.take_cuda_calls() for device in devices.ACCELERATORS):
        return
    has_accelerator = hasattr(torch, "accelerator") and torch.accelerator.device_count()
    _Redirection(torch.accelerator.current_accelerator().type if has_accelerator else "cpu").apply()


def _caller_package() -> tuple[str, bool]:
    """Of the code that called a replacement: its package, and whether that is an installed library."""
    frame = sys._getframe(2)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    program = (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]
    is_installed = re.search(r"[/\\](site|dist)-packages[/\\]", frame.f_code.co_filename) and package != program
    return package, package == "trainprobe" or (package != "__main__" and bool(is_installed))


class _Redirection:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._module = Cpu if kind == "cpu" else getattr(torch, kind)

    def apply(self) -> None:
        device_context = internals.device_context()
        self._module_members()
        for name in _FACTORIES:
            self._wrap(torch, name)
            internals.register_for_torchscript(getattr(torch, name), f"aten::{name}")
        for name in _METHODS:
            self._wrap(torch.Tensor, name)
        self._wrap(torch.Tensor, "to", place=1)
        self._wrap(torch.nn.Module, "to", place=1)
        self._wrap(torch, "load", place=1)
        self._wrap(torch, "set_default_device", place=0)
        for name in ("get_device_module", "is_autocast_enabled", "get_autocast_dtype"):
            if original := getattr(torch, name, None):
                setattr(torch, name, self._for_callers(original, original, is_question=False))
        for name in ("custom_fwd", "custom_bwd"):
            self._wrap(torch.amp, name)
        for kind in (torch.autocast, getattr(torch.amp, "GradScaler", None), device_context):
            self._wrap(kind, "__init__", place=1)
        self._tensor_members()
        internals.allow_on_lazy_weights(torch.Tensor.to, torch.Tensor.cuda)
        self._generator()
        if torch.distributed.is_available():
            self._distributed()
        if os.environ.get("LOCAL_RANK", "0") == "0" and not os.environ.get("TRAINPROBE_REDIRECT_SAID"):
            os.environ["TRAINPROBE_REDIRECT_SAID"] = "1"  # for the processes that this one starts
            notify(f"CUDA calls go to the {self._kind.upper()}")

    def device(self, value: Any) -> Any:
        """What is no CUDA device passes through."""
        kind = self._kind
        if isinstance(value, str):
            return (kind if kind == "cpu" else kind + value[4:]) if value.partition(":")[0] == "cuda" else value
        if isinstance(value, torch.device):
            return torch.device(self.device(str(value))) if value.type == "cuda" else value
        if isinstance(value, dict):  # a map_location
            return {key: self.device(inner) for key, inner in value.items()}
        return "cpu" if type(value) is int and kind == "cpu" else value

    def _wrap(self, owner: Any, name: str, place: int | None = None) -> None:
        if owner is None or not hasattr(owner, name):
            return
        original, is_cpu, device = getattr(owner, name), self._kind == "cpu", self.device
        is_load = name == "load"

        @functools.wraps(original)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            if place is not None and len(args) > place:
                args = (*args[:place], device(args[place]), *args[place + 1 :])
            elif is_load and is_cpu and kwargs.get("map_location") is None:
                kwargs["map_location"] = "cpu"  # it may have been saved on a GPU
            for option in _DEVICE_OPTIONS:
                if option in kwargs:
                    kwargs[option] = device(kwargs[option])
            if is_cpu and kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            return original(*args, **kwargs)

        setattr(owner, name, redirected)

    def _module_members(self) -> None:
        for name in [name for name in vars(Cpu) if not name.startswith("_")]:
            new = getattr(self._module, name, getattr(Cpu, name))
            if name in ("amp", "nvtx"):
                for member in [member for member in vars(getattr(Cpu, name)) if not member.startswith("_")]:
                    if replacement := getattr(new, member, None):
                        setattr(getattr(torch.cuda, name), member, replacement)
            elif name.endswith("Tensor") or name in ("Stream", "Event"):
                setattr(torch.cuda, name, new)
            elif hasattr(torch.cuda, name) and name != "device":
                if name == "current_device" and self._kind == "cpu":
                    new = int  # which gives 0: `torch.device("cuda", ...)` needs a number
                setattr(torch.cuda, name, self._for_callers(getattr(torch.cuda, name), new, name in _QUESTIONS))
        if self._kind == "cpu":
            self._wrap_device_context()

    def _wrap_device_context(self) -> None:
        """It stays a class, since PyTorch tests for its instances."""
        torch.cuda.device.__init__ = lambda context, device: setattr(context, "idx", -1)
        torch.cuda.device.__enter__ = lambda context: None
        torch.cuda.device.__exit__ = lambda context, *error: False

    def _for_callers(self, original: Callable[..., Any], new: Callable[..., Any], is_question: bool) -> Any:
        """PyTorch gets the truth. So does a library that asks, since it then has a path for other devices."""

        @functools.wraps(original)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            package, is_library = _caller_package()
            if package == "torch" or (is_question and is_library):
                return original(*args, **kwargs)
            return new(*(self.device(arg) if isinstance(arg, str | torch.device) else arg for arg in args), **kwargs)

        return redirected

    def _tensor_members(self) -> None:
        kind, device, was_cuda, typed = self._kind, self.device, torch.Tensor.is_cuda, torch.Tensor.type

        def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
            return tensor.to(kind if device is None else device, non_blocking=non_blocking, **kwargs)

        def is_cuda(tensor: Any) -> bool:
            return was_cuda.__get__(tensor) if _caller_package()[1] else tensor.device.type == kind

        def type_name(name: Any) -> Any:
            return name.replace("cuda.", "" if kind == "cpu" else f"{kind}.") if isinstance(name, str) else name

        @functools.wraps(typed)
        def retyped(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return typed(tensor, *map(type_name, args), **kwargs)

        default_type = torch.set_default_tensor_type
        torch.set_default_tensor_type = lambda t: default_type(type_name(t))
        torch.Tensor.cuda, torch.Tensor.type, torch.Tensor.is_cuda = cuda, retyped, property(is_cuda)
        torch.nn.Module.cuda = lambda module, device=None: module.to(kind if device is None else device)
        self._wrap(torch.nn.Module, "to_empty")
        if device("cuda") == "cpu":
            torch.Tensor.pin_memory = lambda tensor, device=None: tensor
            torch.Tensor.record_stream = lambda tensor, stream: None

    def _generator(self) -> None:
        real, redirected = torch.Generator, self.device

        class Kind(type(real)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, real)

        class Generator(real, metaclass=Kind):  # type: ignore[misc, valid-type]
            def __new__(cls, device: Any = "cpu") -> Any:
                return real(redirected(device))

        torch.Generator = Generator

    def _distributed(self) -> None:
        distributed, is_cpu = torch.distributed, self._kind == "cpu"
        backend = "gloo" if is_cpu else distributed.Backend.default_device_backend_map[self._kind]

        def renamed(value: Any) -> Any:
            if not isinstance(value, str) or "nccl" not in value.lower() or "/" in value:
                return value
            return backend if is_cpu else value.lower().replace("nccl", backend).replace("cuda", self._kind)

        def wrap(owner: Any, name: str, dropped: tuple[str, ...]) -> None:
            original = getattr(owner, name)

            @functools.wraps(original)
            def redirected(*args: Any, **kwargs: Any) -> Any:
                kept = {key: value for key, value in kwargs.items() if not (is_cpu and key in dropped)}
                if "backend" in kept:
                    kept["backend"] = renamed(kept["backend"])
                if is_cpu and name == "__init__":
                    args = (*args[:2], *[None] * len(args[2:4]), *args[4:])
                return original(*map(renamed, args), **kept)

            setattr(owner, name, redirected)

        wrap(distributed, "init_process_group", ("device_id", "pg_options"))
        self._wrap(distributed, "init_process_group")
        wrap(distributed, "new_group", ("device_id", "pg_options"))
        wrap(distributed, "barrier", ("device_ids",))
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", ("device_ids", "output_device"))
        distributed.is_nccl_available = self._for_callers(distributed.is_nccl_available, lambda: True, True)
        if meshes := getattr(distributed, "device_mesh", None):
            self._wrap(meshes, "init_device_mesh", place=0)
            self._wrap(meshes.DeviceMesh, "__init__", place=1)
            distributed.init_device_mesh = meshes.init_device_mesh

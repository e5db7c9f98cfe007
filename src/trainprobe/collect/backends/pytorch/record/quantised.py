"""Tensor subclasses that wrap their data, such as the FP8 tensors of TransformerEngine, torchao and torch_npu."""

from __future__ import annotations

import threading

import torch

from trainprobe.collect.hooks import find

_DECODERS = ("dequantize", "to_original_precision")
_FP8_STATES = tuple(f"transformer_engine.pytorch.{home}.FP8GlobalStateManager" for home in ("quantization", "fp8"))
_thread = threading.local()


def _decoder(tensor: torch.Tensor) -> str | None:
    cls = type(tensor)
    return next((name for name in _DECODERS if getattr(cls, name, None) is not getattr(torch.Tensor, name, None)), None)


def payload(tensor: torch.Tensor) -> torch.Tensor | None:
    """The plain tensor that holds a wrapper's elements. None if their meaning is not known."""
    held = [value for value in vars(tensor).values() if type(value) in (torch.Tensor, torch.nn.Parameter)]
    if not held or tensor.is_nested:
        return None
    if _decoder(tensor) is not None:
        return max(held, key=torch.numel)
    return held[0] if len(held) == 1 and (held[0].shape, held[0].dtype) == (tensor.shape, tensor.dtype) else None


def decoded(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its values, with their scales applied."""
    if (name := _decoder(tensor)) is None:
        return payload(tensor)
    _thread.is_decoding = True
    try:
        with torch.no_grad():
            values = getattr(tensor, name)()
    except Exception:  # it may hold only its transpose
        return None
    finally:
        _thread.is_decoding = False
    return values if type(values) is torch.Tensor and values.shape == tensor.shape else None


def is_decoding() -> bool:
    """A decoder may call a custom function, which is then no call of the job's."""
    return getattr(_thread, "is_decoding", False)


def stored_dtype(tensor: torch.Tensor) -> str | None:
    """If it is narrower than the dtype that the wrapper states. TransformerEngine keeps FP8 as `uint8`."""
    if (data := payload(tensor)) is None or data.element_size() > 1 or not tensor.is_floating_point():
        return None
    return str(data.dtype).removeprefix("torch.") if data.is_floating_point() else "float8_e4m3fn"


def hides_fp8() -> bool:
    """Whether TransformerEngine's functions now round to FP8 inside their kernels."""
    return any(state.is_fp8_enabled() for state in map(find, _FP8_STATES) if state is not None)

"""MindSpore's tensors as plain values."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor
from numpy.typing import NDArray

from trainprobe import devices
from trainprobe.collect.backends.mindspore.internals import no_grad
from trainprobe.collect.record.arguments import Arguments, Named
from trainprobe.devices.device import Device
from trainprobe.numerics import fingerprint
from trainprobe.numerics.dtypes import largest

_UNREADABLE = ("string", "int4", "qint4x2")


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).lower()


_INCIDENTAL = frozenset({"dtype", "device", "inplace", "non_blocking", "copy", "generator", "seed", "use_locking"})
_DTYPE = type(mindspore.float32).__mro__[-3]
ARGUMENTS = Arguments(Tensor, _DTYPE, dtype_name, _INCIDENTAL, (_DTYPE,))
tensors_in, plain = ARGUMENTS.tensors_in, ARGUMENTS.plain


def replay_of(args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Named) -> dict[str, Any] | None:
    """A call's arguments in full, or None if one of them cannot be written down."""
    return ARGUMENTS.encode(args, kwargs, tensors, _constant)


def _constant(value: Any) -> dict[str, str]:
    if isinstance(value, _DTYPE):
        return {"constant": dtype_name(value)}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return {"constant": np.dtype(value).name}
    raise TypeError


def extreme_limit(dtype: str) -> float:
    return fingerprint.extreme_limit(largest(dtype) if dtype.endswith("float16") else math.inf)


def is_readable(tensor: Tensor) -> bool:
    """Reading a tensor that is initialised lazily would draw its random numbers out of turn."""
    return not (tensor.has_init or getattr(tensor, "is_meta", False) or dtype_name(tensor.dtype) in _UNREADABLE)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """In host memory this is the tensor's own data, not a copy. Types that NumPy lacks come as float32."""
    dtype = dtype_name(tensor.dtype)
    if dtype == "bfloat16" or "float8" in dtype:
        with no_grad():
            tensor = mindspore.ops.cast(tensor, mindspore.float32)
    values = tensor.asnumpy()
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def number_of(value: Any) -> Any:
    """A setting that is kept in a tensor, with the digits that the script gave it."""
    if isinstance(value, Tensor) and value.size == 1:
        scalar = to_numpy(value).reshape(-1)[0]
        return float(str(scalar)) if scalar.dtype.kind == "f" else scalar.item()
    return [number_of(item) for item in value] if isinstance(value, list | tuple) else plain(value)


@functools.cache
def settle_numpy() -> None:
    """Beside NumPy 2, MindSpore's first look at an operand fails, and the call that looked raises.

    Which call that is would depend on what the recorder has done, and msrun takes the report for a failed job.
    """
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        return
    hook, sys.excepthook = sys.excepthook, lambda *_: None
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemError, ImportError), no_grad():
            one = Tensor(np.ones(1, np.float32))
            one * one
    finally:
        sys.excepthook = hook


def current_device() -> Device:
    return devices.by_target(mindspore.get_context("device_target"))

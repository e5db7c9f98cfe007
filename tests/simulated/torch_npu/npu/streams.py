"""Streams and events, over PyTorch's device-neutral ones."""

import contextlib

import torch


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **(identity or {"device": "npu", "priority": priority}))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "npu", enable_timing=enable_timing)


def _stream_with(number):
    return Stream(stream_id=number, device_index=0, device_type=int(torch._C._autograd.DeviceType.PrivateUse1))


def current_stream(device=None):
    return _stream_with(torch.accelerator.current_stream().stream_id)


def default_stream(device=None):
    return _stream_with(0)


def set_stream(stream):
    torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream):
    before = current_stream()
    set_stream(before if stream is None else stream)
    try:
        yield
    finally:
        set_stream(before)


def synchronize(device=None):
    torch._C._accelerator_synchronizeDevice(0)

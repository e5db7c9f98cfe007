"""Importing this sends CUDA calls to the device. As torch_npu's does, it replaces torch's names with wrappers."""

import functools

import torch

FUNCTIONS = (
    "arange as_tensor empty empty_like eye full full_like ones ones_like rand randint randn tensor zeros zeros_like"
)
METHODS = "new_empty new_full new_ones new_tensor new_zeros to"


def _redirected(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return str(value).replace("cuda", "npu") if is_cuda else value


def _wrapped(function):
    @functools.wraps(function)
    def decorated(*args, **kwargs):
        return function(*map(_redirected, args), **{name: _redirected(value) for name, value in kwargs.items()})

    return decorated


for owner, names in ((torch, FUNCTIONS), (torch.Tensor, METHODS), (torch.nn.Module, "to")):
    for name in names.split():
        setattr(owner, name, _wrapped(getattr(owner, name)))
for name in vars(torch.npu).keys() & set(torch.cuda.__all__):
    setattr(torch.cuda, name, getattr(torch.npu, name))
torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
torch.nn.Module.cuda = torch.nn.Module.npu

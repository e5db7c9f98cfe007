"""Wrong kernels, planted below the recorder. Each is wrong wherever it is called, as a real one is."""

import contextlib
import dataclasses
import fnmatch
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.suite import models
from tests.suite.faults import lose_last_rows, noisy, scaled, set_one_element, through
from tests.suite.training import Job, prepare, train

MODELS = ("gpt2", "llama", "bert", "t5", "vit", "resnet")
PRECISIONS = ("float32", "autocast", "bfloat16", "float16")
ATTENTION = "_scaled_dot_product_*_attention*"  # each device has its own


@dataclasses.dataclass(frozen=True)
class Wrong:
    """`corrupt(result, args)` replaces a result of the aten operator `kernel`, a glob. One of `apis` is to blame."""

    job: Job
    kernel: str
    corrupt: Callable
    apis: str
    phase: str = "forward"
    output: int = 0

    def blames(self, op, phase):
        return op.rpartition(".")[2].strip("_") in self.apis.split() and phase == self.phase


class WrongKernels(TorchDispatchMode):
    def __init__(self, *faults):
        super().__init__()
        self.faults = faults
        self.changed = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        phase = "forward" if torch._C._current_autograd_node() is None else "backward"
        for fault in self.faults:
            if fault.phase == phase and fnmatch.fnmatch(func.overloadpacket.__name__, fault.kernel):
                tensor = result if isinstance(result, torch.Tensor) else result[fault.output]
                if tensor is not None and tensor.numel():
                    wrong = fault.corrupt(tensor, args).to(tensor.dtype)
                    self.changed += not torch.equal(wrong, tensor)
                    tensor.copy_(wrong)
        return result


def run_job(job, *faults, around_step=contextlib.nullcontext):
    """Returns the losses, and how many results the faults changed."""
    device = WrongKernels(*faults)

    @contextlib.contextmanager
    def on_device():
        with around_step(), device if faults else contextlib.nullcontext():
            yield

    return train(job, prepare(job), on_device), device.changed


def swap_rows(result, args):
    rows = result.reshape(-1, result.shape[-1]).clone()
    rows[[0, -2 % len(rows)]] = rows[[-2 % len(rows), 0]]
    return rows.reshape(result.shape)


def sum_in_own_dtype(result, args):
    """A product that accumulates 4 terms at a time in the working dtype, and truncates."""
    left, right = args[-2:]
    total = torch.zeros_like(result) + (args[0] if len(args) == 3 else 0)
    for part in zip(left.float().split(4, 1), right.float().split(4), strict=True):
        total = ((total.float() + torch.mm(*part)).view(torch.int32) & -(1 << 16)).view(torch.float32)
    return total


def other_epsilon(result, args):
    source, shape, weight, bias, _ = args
    return F.layer_norm(source, shape, weight, bias, 1e-3)


def softmax_without_shift(result, args):
    """exp() overflows float16 above 11."""
    powers = args[0].half().exp()
    return result if powers.isfinite().all() else powers / powers.sum(args[1], keepdim=True)


def clamp_input(function, limit):
    return lambda result, args: torch.where(args[0].abs() > limit, function(args[0].clamp(-limit, limit)), result)


def louder_from_step(first, factor):
    def batch(name, seed):
        values = models.batch(name, seed)
        return values | {"pixel_values": values["pixel_values"] * (factor if seed % 100 >= first else 1)}

    return batch


def large_weight(path, factor):
    return lambda model: model.get_submodule(path).weight.data.mul_(factor)


def large_values_saturate(result, args):
    return result.clamp(-20, 20)


def job(model, precision="float32", **changes):
    return Job(model, precision, **{"steps": 1, **changes})


B = "backward"
SDPA = "scaled_dot_product_attention"

# fmt: off
# ruff: noqa: E501  (a table reads better with a row to a line)
FAULTS = {
    "tanh-gelu": Wrong(job("bert"), "gelu", lambda result, args: F.gelu(args[0], approximate="tanh"), "gelu"),
    "silu-scaled": Wrong(job("llama"), "silu", scaled(1e-4), "silu"),
    "matmul-through-float16": Wrong(job("llama"), "mm", through(torch.float16), "linear"),
    "layer-norm-epsilon": Wrong(job("vit"), "native_layer_norm", other_epsilon, "layer_norm"),
    "rsqrt-approximate": Wrong(job("t5"), "rsqrt", noisy(3e-5), "rsqrt"),
    "convolution-one-element": Wrong(job("resnet"), "convolution", set_one_element(0.5), "conv2d"),
    "embedding-swapped-rows": Wrong(job("gpt2"), "embedding", swap_rows, "embedding"),
    "dropout-wrong-rate": Wrong(job("bert", dropout=0.1, attention="eager"), "bernoulli_", lambda result, args: result * (torch.rand(result.shape) > 0.1), "dropout"),
    "later-layer-large-values": Wrong(job("llama", edit=large_weight("model.layers.1.mlp.gate_proj", 40)), "silu", clamp_input(F.silu, 8), "silu"),
    "later-step-large-values": Wrong(job("resnet", steps=3, batch=louder_from_step(2, 30)), "convolution", large_values_saturate, "conv2d"),
    "attention-key-gradient": Wrong(job("llama"), f"{ATTENTION}_backward", scaled(1e-3), SDPA, B, output=1),
    "layer-norm-weight-gradient": Wrong(job("gpt2"), "native_layer_norm_backward", scaled(1e-3), "layer_norm", B, output=1),
    "convolution-weight-gradient-rows": Wrong(job("resnet"), "convolution_backward", lose_last_rows, "conv2d", B, output=1),
    "relu-gradient-leaks": Wrong(job("t5"), "threshold_backward", lambda result, args: torch.where(args[1] > 0, args[0], args[0] * 1e-3), "relu", B),
    "max-pool-gradient-shifted": Wrong(job("resnet"), "max_pool2d_with_indices_backward", lambda result, args: result.roll(1, -1), "max_pool2d", B),
    "float16-softmax-overflows": Wrong(job("bert", "float16", attention="eager", edit=large_weight("bert.encoder.layer.1.attention.self.query", 400)), "_softmax", softmax_without_shift, "softmax"),
    "float16-matmul-through-bfloat16": Wrong(job("gpt2", "float16"), "addmm", through(torch.bfloat16), "addmm"),
    "float16-attention-scaled": Wrong(job("vit", "float16"), ATTENTION, scaled(4e-3), SDPA),
    "float16-gelu-nan": Wrong(job("bert", "float16"), "gelu", set_one_element(float("nan")), "gelu"),
    "float16-gradient-flushed": Wrong(job("llama", "float16"), "silu_backward", lambda result, args: result * (result.abs() > 2**-8), "silu", B),
    "float16-matmul-gradient-noise": Wrong(job("t5", "float16"), "mm", noisy(5e-3), "linear", B),
    "float16-batch-norm-gradient": Wrong(job("resnet", "float16"), "native_batch_norm_backward", scaled(1e-2), "batch_norm", B),
    "bfloat16-silu-scaled": Wrong(job("llama", "autocast"), "silu", scaled(1.5e-2), "silu"),
    "bfloat16-narrow-accumulator": Wrong(job("bert", "autocast"), "addmm", sum_in_own_dtype, "linear"),
    "bfloat16-matmul-through-float8": Wrong(job("t5", "bfloat16"), "mm", through(torch.float8_e5m2), "linear"),
    "bfloat16-tanh-noise": Wrong(job("gpt2", "bfloat16"), "tanh", noisy(3e-2), "tanh"),
    "bfloat16-gelu-gradient": Wrong(job("vit", "autocast"), "gelu_backward", scaled(2e-2), "gelu", B),
    "bfloat16-embedding-gradient-rows": Wrong(job("llama", "bfloat16"), "embedding_dense_backward", lose_last_rows, "embedding", B),
    "bfloat16-attention-value-gradient": Wrong(job("bert", "bfloat16"), f"{ATTENTION}_backward", swap_rows, SDPA, B, output=2),
    "bfloat16-softmax-gradient": Wrong(job("gpt2", "bfloat16", attention="eager"), "_softmax_backward_data", lambda result, args: args[0] * args[1], "softmax", B),
}
# fmt: on

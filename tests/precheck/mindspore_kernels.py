"""Wrong MindSpore kernels, planted below the recorder, and small jobs that call them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, amp, ops

from tests.mindspore import ports


def batches(model, step):
    random = np.random.default_rng(step)
    if model == "convnet":
        return random.standard_normal((4, 3, 12, 12)).astype(np.float32), random.integers(ports.CLASSES, size=4)
    tokens = random.integers(ports.VOCABULARY, size=(4, ports.LENGTH))
    return tokens, np.roll(tokens, -1, 1).reshape(-1)


def train(name, dtype="float32", steps=1):
    model = ports.seeded(ports.Classifier if name == "convnet" else ports.Decoder)
    if dtype == "float16":
        model = amp.auto_mixed_precision(model, "O3")
    return ports.fit(model, functools.partial(batches, name), steps=steps, clip=1.0)


def scaled(factor):
    return lambda tensor: tensor * factor


def rounded_to_float16(tensor):
    return tensor + ops.stop_gradient(tensor.astype(ms.float16).astype(tensor.dtype) - tensor)


def without(index):
    def corrupt(tensor):
        keep = np.ones(tensor.shape, np.float32)
        keep[index(tensor)] = 0
        return tensor * Tensor(keep).astype(tensor.dtype)

    return corrupt


lose_last_row = without(lambda tensor: (..., -1, slice(None)))
lose_largest = without(lambda tensor: np.unravel_index(np.abs(tensor.asnumpy()).argmax(), tensor.shape))


@dataclasses.dataclass(frozen=True)
class Wrong:
    """`corrupt` replaces the result of the primitive `kernel`, or its first input's gradient. `api` is to blame."""

    model: str
    dtype: str
    kernel: str
    corrupt: Callable
    api: str
    phase: str = "forward"

    @contextlib.contextmanager
    def planted(self):
        kernel = getattr(ops, self.kernel)
        cls = next(base for base in kernel.__mro__ if "__call__" in vars(base))
        original = cls.__call__

        @functools.wraps(original)
        def __call__(primitive, *args, **kwargs):
            if not isinstance(primitive, kernel):
                return original(primitive, *args, **kwargs)
            first, *args = args
            if self.phase == "backward":
                first = ops.InsertGradientOf(self.corrupt)(first)
                return original(primitive, first, *args, **kwargs)
            result = original(primitive, first, *args, **kwargs)
            return (self.corrupt(result[0]), *result[1:]) if isinstance(result, tuple) else self.corrupt(result)

        cls.__call__ = __call__
        try:
            yield
        finally:
            cls.__call__ = original


DENSE, NORM, CONVOLUTION = "mindspore.nn.Dense", "mindspore.nn.LayerNorm", "mindspore.nn.Conv2d"
WRONG = {
    "product rounded to float16": Wrong("decoder", "float32", "MatMul", rounded_to_float16, DENSE),
    "product loses a row": Wrong("decoder", "float16", "MatMul", lose_last_row, DENSE),
    "product's gradient is scaled": Wrong("decoder", "float32", "MatMul", scaled(1.0001), DENSE, "backward"),
    "batched product": Wrong("decoder", "float16", "BatchMatMul", scaled(1.01), "mindspore.ops.BatchMatMul"),
    "softmax": Wrong("decoder", "float32", "Softmax", scaled(1.0001), "mindspore.ops.Softmax"),
    "softmax's gradient": Wrong("decoder", "float16", "Softmax", lose_last_row, "mindspore.ops.Softmax", "backward"),
    "norm loses one element": Wrong("decoder", "float32", "LayerNorm", lose_largest, NORM),
    "norm's gradient": Wrong("decoder", "float32", "LayerNorm", rounded_to_float16, NORM, "backward"),
    "norm's gradient in float16": Wrong("decoder", "float16", "LayerNorm", scaled(1.02), NORM, "backward"),
    "embedding's gradient": Wrong("decoder", "float32", "Gather", lose_largest, "mindspore.nn.Embedding", "backward"),
    "convolution rounded to float16": Wrong("convnet", "float32", "Conv2D", rounded_to_float16, CONVOLUTION),
    "convolution loses a row": Wrong("convnet", "float16", "Conv2D", lose_last_row, CONVOLUTION),
    "convolution's gradient": Wrong("convnet", "float16", "Conv2D", scaled(0.98), CONVOLUTION, "backward"),
    "batch norm": Wrong("convnet", "float32", "BatchNorm", scaled(1.0001), "mindspore.nn.BatchNorm2d"),
    "batch norm's gradient": Wrong(
        "convnet", "float32", "BatchNorm", lose_last_row, "mindspore.nn.BatchNorm2d", "backward"
    ),
    "pooling's gradient": Wrong("convnet", "float32", "MaxPool", lose_largest, "mindspore.ops.MaxPool", "backward"),
}

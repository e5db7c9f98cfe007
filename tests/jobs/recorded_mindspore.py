"""A MindSpore job that knows nothing of trainprobe: `recorded_mindspore.py WAY [FAULT]`. Prints its losses."""

import contextlib
import os
import sys

import mindspore as ms
import numpy as np
from mindspore import communication, mint, nn, ops

way, fault = [*sys.argv[1:], ""][:2]
ms.set_device("CPU")
rank = 0
if way == "parallel":
    communication.init()
    rank = communication.get_rank()
    ms.set_seed(0)
if "TRAINPROBE_SETTINGS" not in os.environ:
    with contextlib.suppress(SystemError):  # beside NumPy 2, MindSpore's first look at an operand fails
        ops.ones((1,))


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Dense(8, 16), nn.Dropout(p=0.5), nn.Dense(16, 1)
        self.factor = 1.001 if fault == "kernel" and rank == 1 else 1.0
        product = self.first.matmul
        self.first.matmul = lambda x, weight: product(x, weight) * self.factor

    def construct(self, x):
        x = self.drop(ops.tanh(self.first(x)))
        return self.last(ops.AllReduce()(x) if way == "parallel" else ops.dropout(x))


network, criterion = Network().set_train(way != "parallel"), nn.MSELoss()
optimizer = nn.SGD(network.trainable_params(), 0.01)
gradient_of = ms.value_and_grad(lambda x, y: criterion(network(x), y), None, optimizer.parameters)
reducer = nn.DistributedGradReducer(optimizer.parameters, fault != "sum", 2) if way == "parallel" else None
for step in range(3):
    batch = np.random.default_rng(step * 10 + rank).normal(size=(4, 8)) if reducer else np.random.normal(size=(4, 8))
    loss, gradients = gradient_of(ms.Tensor(batch, ms.float32), ms.Tensor(np.ones((4, 1)), ms.float32))
    if step == 1 and fault == "exception":
        raise ValueError("a bad batch")
    if reducer:
        gradients = reducer(gradients)
        loss = loss.reshape(1)
        mint.distributed.all_reduce(loss, async_op=True).wait()
    optimizer(gradients)
    with open(os.path.join(os.environ["LOSSES"], str(rank)), "a") as losses:
        print(float(loss).hex(), file=losses)

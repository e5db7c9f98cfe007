"""The model of dumped.py in MindSpore, for the real msprobe and for compat/: `dumped_mindspore.py CONFIG FAULT`."""

import sys

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

ms.set_device("CPU")
del mint.norm  # it has no CPU kernel; without it, msprobe takes ops.norm

from msprobe.mindspore import PrecisionDebugger, seed_all  # noqa: E402


class Block(nn.Cell):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.norm = nn.LayerNorm((32,), epsilon=1e-3 if fault == "epsilon" else 1e-5)
        self.up = nn.Dense(32, 48)
        self.act = nn.GELU(approximate=fault == "gelu")
        self.down = nn.Dense(48, 32)

    def construct(self, x):
        hidden = self.norm(x)  # epsilon
        hidden = self.up(hidden)  # weight
        hidden = self.act(hidden)  # gelu
        if self.fault == "extra":
            hidden = hidden * 1.01  # extra
        if self.fault == "logging":
            self.logged = float((ops.stop_gradient(hidden) * 2 + 1).abs().mean())
        return x + self.down(hidden)


class Model(nn.Cell):
    def __init__(self, fault):
        super().__init__()
        self.blocks = nn.CellList([Block(None), Block(fault), Block(None)])

    def construct(self, x):
        for block in self.blocks:
            x = block(x)
        return x


fault = sys.argv[2]
seed_all(seed=7)
debugger = PrecisionDebugger(config_path=sys.argv[1].format(fault))
model, random = Model(fault), np.random.default_rng(0)
for name, weight in model.parameters_and_names():
    scale = 1.001 if fault == "weight" and name.endswith("1.up.weight") else 1
    weight.set_data(ms.Tensor(random.normal(name.endswith("gamma"), 0.2, weight.shape) * scale, ms.float32))
optimizer = nn.Momentum(model.trainable_params(), 0.01, 0.9)
loss_and_gradients = ms.value_and_grad(lambda x: mint.square(model(x)).mean(), None, optimizer.parameters)
for step in range(2):
    batch = ms.Tensor(random.normal(size=(8, 32)), ms.float32)
    debugger.start(model)
    loss, gradients = loss_and_gradients(batch)
    optimizer(gradients)
    debugger.stop()
    debugger.step()
    print(f"step {step} loss {float(loss).hex()}")

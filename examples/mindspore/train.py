"""A small MindSpore model that learns a linear rule. It runs alone, or data-parallel under msrun."""

import argparse
import os
import sys

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--epsilon", type=float, default=1e-5, help="of the layer norm")
args = parser.parse_args()

rank, ranks = 0, 1
if "MS_ROLE" in os.environ:
    communication.init()
    rank, ranks = communication.get_rank(), communication.get_group_size()
    # Beside NumPy 2, MindSpore 2.10 reports an ImportError that it survives, and its own hook then ends the job.
    hook = sys.excepthook
    sys.excepthook = lambda kind, *rest: kind is ImportError or hook(kind, *rest)

ms.set_seed(0)
model = nn.SequentialCell(nn.Dense(32, 64), nn.Tanh(), nn.LayerNorm((64,), epsilon=args.epsilon), nn.Dense(64, 8))
optimizer = nn.Adam(model.trainable_params(), 0.01)
criterion = nn.MSELoss()
differentiated = ms.value_and_grad(lambda x, y: criterion(model(x), y), None, model.trainable_params())
teacher = np.random.default_rng(0).normal(size=(32, 8)) / 6
batches = np.random.default_rng(1 + rank)

for step in range(args.steps):
    inputs = batches.normal(size=(64, 32))
    loss, gradients = differentiated(ms.Tensor(inputs, ms.float32), ms.Tensor(inputs @ teacher, ms.float32))
    if ranks > 1:
        gradients = tuple(ops.AllReduce()(gradient) / ranks for gradient in gradients)
    optimizer(gradients)
    if rank == 0:
        print(f"step {step}: loss {float(loss):.6f}")

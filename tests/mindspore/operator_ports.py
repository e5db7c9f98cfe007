"""One block between two dense layers, in both frameworks, with the same weights."""

import mindspore as ms
import numpy as np
import torch
from mindspore import nn


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def weight(place, shape):
    return values(int(np.prod(shape)), seed=place + 1).reshape(shape) * 0.3


def first_of(result):
    return result[0] if isinstance(result, tuple) else result


def fit_original(block, shape, count=2):
    class Original(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = torch.nn.Linear(shape[-1], shape[-1]), block()

        def forward(self, x):
            return first_of(self.block(self.first(x)))

    model = Original()
    for place, parameter in enumerate(model.parameters()):
        parameter.data = torch.tensor(weight(place, tuple(parameter.shape)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(count):
        model(torch.tensor(values(*shape, seed=100 + step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fit_port(block, shape, count=2):
    class Port(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first, self.block = nn.Dense(shape[-1], shape[-1]), block()

        def construct(self, x):
            return first_of(self.block(self.first(x)))

    model = Port().set_train()
    weights = model.trainable_params()
    if isinstance(model.block, nn.LSTM | nn.GRU | nn.RNN):  # PyTorch lists them layer by layer
        cell = model.block
        weights[2:] = [
            w for own in zip(cell.w_ih_list, cell.w_hh_list, cell.b_ih_list, cell.b_hh_list, strict=True) for w in own
        ]
    for place, parameter in enumerate(weights):
        parameter.set_data(ms.Tensor(weight(place, parameter.shape)))
    optimizer = nn.SGD(weights, 0.05)

    def loss_of(x):
        return model(x).square().mean()

    gradient_of = ms.value_and_grad(loss_of, None, optimizer.parameters)
    for step in range(count):
        optimizer(gradient_of(ms.Tensor(values(*shape, seed=100 + step)))[1])

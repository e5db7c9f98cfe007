import gc
import inspect

import mindspore
import numpy as np
import pytest
from mindspore import nn, ops

import trainprobe
from tests.mindspore.test_profile import Net

WIDTH = 128


def train(leaks, is_compiled=False):
    net, kept, losses = Net(WIDTH), [], []
    optimizer = nn.Adam(net.trainable_params(), 0.01)

    def loss_of(x):
        return net(x).square().mean()

    gradient = mindspore.value_and_grad(loss_of, None, optimizer.parameters)
    gradient = mindspore.jit(gradient) if is_compiled else gradient
    for step in range(8):
        loss, gradients = gradient(batch := mindspore.Tensor(np.full((512, WIDTH), step / 1000, np.float32)))
        optimizer(gradients)
        losses.append(float(loss))
        if leaks:
            kept.append(ops.exp(batch))
    return losses


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.acceptance)])
@pytest.mark.parametrize("leaks", [False, True])
def test_weights_have_their_sizes_and_only_a_leak_is_told(tmp_path, leaks, is_compiled):
    gc.collect()
    with trainprobe.memory(tmp_path):
        losses = train(leaks, is_compiled)
    assert losses == train(leaks, is_compiled)
    report = trainprobe.explain_memory(tmp_path, step=7)
    sizes = {(row["module"], row["kind"]): row["bytes"] for row in report.tables["modules"]}
    size = (WIDTH + 1) * WIDTH * 4
    assert (sizes["up", "parameter"], sizes["up", "optimizer_state"]) == (size, 2 * size)
    assert is_compiled or sizes["up", "gradient"] == size
    lines, first = inspect.getsourcelines(train)
    told = [
        (f.line, f.evidence["holder"], f.evidence["bytes_per_step"]) for f in report.findings if f.severity != "info"
    ]
    assert told == [(first + len(lines) - 2, "kept[...]", 512 * WIDTH * 4)] * leaks

"""`compare --exact`, and resumed jobs, on MindSpore."""

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

import trainprobe
from tests.runs import place


def flipped(tensor):
    values = tensor.float().asnumpy().copy() if tensor.dtype == mindspore.bfloat16 else tensor.asnumpy().copy()
    values.reshape(-1).view(np.uint8)[values.itemsize * 77 + 2 * (tensor.dtype == mindspore.bfloat16)] ^= 1
    return Tensor(values).astype(tensor.dtype)


class Flipping(nn.Adam):
    """One element of the first weight, which is not among its samples, moves by about its last bit."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.factor = Tensor(1 + 2.0**-23 * (np.arange(512) == 77).reshape(32, 16), mindspore.float32)

    def construct(self, gradients):
        result = super().construct(gradients)
        return ops.depend(result, ops.assign(self.parameters[0], self.parameters[0] * self.factor))


def train(steps, optimizer_class=nn.Adam, checkpoint=None, lost=None):
    """Returns the state before the last two steps."""
    mindspore.set_seed(0)
    model = nn.SequentialCell(nn.Dense(16, 32), nn.Tanh(), nn.Dense(32, 8))
    optimizer = optimizer_class(model.trainable_params(), 1e-2)
    held = list(optimizer.get_parameters())
    for parameter, values in zip(held, checkpoint or (), strict=False):
        if lost is None or lost not in parameter.name:
            parameter.set_data(Tensor(values))
    gradients_of = mindspore.value_and_grad(lambda x: ops.square(model(x)).mean(), None, optimizer.parameters)
    for step in steps:
        if step == steps[-2]:
            saved = [parameter.asnumpy().copy() for parameter in held]
        optimizer(gradients_of(Tensor(np.random.default_rng(step).normal(size=(12, 16)), mindspore.float32))[1])
    return saved


@pytest.mark.acceptance
def test_a_flipped_bit_in_an_update(tmp_path):
    for name, optimizer_class in (("bench", nn.Adam), ("rerun", nn.Adam), ("target", Flipping)):
        with trainprobe.record(tmp_path / name):
            train(range(2), optimizer_class)
    assert trainprobe.compare(tmp_path / "bench", tmp_path / "rerun", exact=True).verdict == "match"
    result = trainprobe.compare(tmp_path / "bench", tmp_path / "target", exact=True)
    assert place(result, "step", "phase", "module") == (0, "optimizer", "0")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_each_dtype_has_a_digest(dtype):
    from trainprobe.collect.backends.mindspore.fingerprints import Fingerprints

    table, tensor = Fingerprints(), Tensor(np.sin(np.arange(600.0)).reshape(20, 30)).astype(getattr(mindspore, dtype))
    first, again, other = table.collect([table.add(own) for own in (tensor, tensor.copy(), flipped(tensor))]).bits
    assert 0 != first == again != other


@pytest.mark.sampled(6)
@pytest.mark.parametrize(("lost", "part"), [(None, None), ("moment", "optimizer-state"), ("global_step", "step-count")])
@pytest.mark.parametrize("way", ["record", "monitor"])
def test_a_resume(tmp_path, way, lost, part):
    def collecting(name, steps):
        return (
            trainprobe.record(tmp_path / name, steps=steps) if way == "record" else trainprobe.monitor(tmp_path / name)
        )

    with collecting("bench", "3-4"):
        checkpoint = train(range(5))
    with collecting("target", "0-1"):
        train(range(3, 5), checkpoint=checkpoint, lost=lost)
    result = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert (result.verdict, result.compared["offset"]) == ("diverged" if lost else "match", 3), result.findings
    assert [f.evidence.get("part") for f in result.findings if f.severity == "error"] == [part] * bool(part)

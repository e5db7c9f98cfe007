import time

import mindspore
import numpy as np
import pytest
from mindspore import dataset, nn

import trainprobe
from tests.runs import ROOT, run_command

WIDTH = 64


class Net(nn.Cell):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Dense(width, width, "ones", "zeros"), nn.Dense(width, 1, "ones", "zeros")

    def construct(self, x):
        return self.down(self.up(x).tanh())


def batches(pause):
    for step in range(12):
        time.sleep(pause)
        yield (np.full((32, WIDTH), step / 1000, np.float32),)


def train(pause=0.0, is_compiled=False):
    net = Net()
    optimizer = nn.SGD(net.trainable_params(), 0.01)

    def loss_of(x):
        return net(x).square().mean()

    gradient = mindspore.value_and_grad(loss_of, None, optimizer.parameters)
    gradient = mindspore.jit(gradient) if is_compiled else gradient
    losses = []
    dataset.config.set_prefetch_size(1)
    for (batch,) in dataset.GeneratorDataset(lambda: batches(pause), ["x"]).create_tuple_iterator(num_epochs=1):
        loss, gradients = gradient(batch)
        optimizer(gradients)
        losses.append(float(loss))
    return losses


LOOKING = """
import gc
from tests.mindspore.test_profile import train
from trainprobe.collect.profile import profiler
everything = gc.get_objects
gc.get_objects = lambda: print("listed while tracing:", profiler.active is not None) or everything()
train()
"""


@pytest.mark.acceptance
def test_the_search_for_the_model_is_no_part_of_the_first_step(tmp_path):
    (script := tmp_path / "train.py").write_text(LOOKING)
    done = run_command("profile", "-o", tmp_path / "run", "--steps", "0-1", script, PYTHONPATH=str(ROOT))
    assert "tracing: False" in done.stdout and "tracing: True" not in done.stdout
    assert {"up", "down"} <= {row["module"] for row in trainprobe.analyze(tmp_path / "run").tables["modules"]}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.acceptance
def test_a_job_is_profiled_and_its_slow_dataset_found(tmp_path, is_compiled):
    script = tmp_path / "train.py"
    script.write_text(f"from tests.mindspore.test_profile import train\nprint(train(0.3, {is_compiled}))\n")
    done = run_command("profile", "-o", tmp_path / "run", "--steps", "3-10", script, PYTHONPATH=str(ROOT))
    assert "profiled step 3-10 of rank 0" in done.stderr and str(train(0, is_compiled)) in done.stdout
    assert "Invalid" not in done.stderr
    analysis = trainprobe.analyze(tmp_path / "run")
    assert analysis.findings[0].code == "starved-loader" and "num_parallel_workers" in analysis.findings[0].advice
    assert "matmul" in [row["family"] for row in analysis.tables["families"]]
    if not is_compiled:
        assert {"forward", "backward", "optimizer"} <= {row["phase"] for row in analysis.tables["phases"]}
        assert {"up", "down"} <= {row["module"] for row in analysis.tables["modules"]}

import concurrent.futures
import json
import time

import mindspore
import numpy as np
import pytest
from mindspore import dataset, nn

import trainprobe
from tests.mindspore.test_profile import WIDTH, Net
from tests.runs import run_command, steps
from tests.watching.test_live import eventually


@pytest.mark.acceptance
def test_a_running_job_shows_its_pace_and_takes_requests(tmp_path):
    def watch():
        eventually(lambda: (heartbeat := tmp_path / "rank0/pulse.json").exists() and "pace" in heartbeat.read_text())
        replies = [
            run_command("watch", tmp_path, *words, "--json") for words in (["--profile", 2], ["--record", 1], [])
        ]
        return [json.loads(reply.stdout) for reply in replies]

    def batches():
        while not watching.done():
            time.sleep(0.1)
            yield (np.ones((8, WIDTH), np.float32),)

    net = Net()
    optimizer = nn.SGD(net.trainable_params(), 1e-6)
    gradient = mindspore.value_and_grad(lambda x: net(x).square().mean(), None, optimizer.parameters)
    with concurrent.futures.ThreadPoolExecutor() as pool, trainprobe.monitor(tmp_path, light=True):
        watching = pool.submit(watch)
        for (batch,) in dataset.GeneratorDataset(batches, ["x"]).create_tuple_iterator(num_epochs=1):
            optimizer(gradient(batch)[1])
    profiled, recorded, shown = watching.result()
    assert [row["step"] for row in trainprobe.analyze(tmp_path).tables["steps"]] == profiled["steps"]
    assert steps(tmp_path) == recorded["steps"]
    assert shown["ranks"][0]["data_seconds"] > 0 and shown["ranks"][0]["loss"] > 0

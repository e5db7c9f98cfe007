"""The GRPO job for 31 steps, with two iterations on each batch. With `stale`, a frozen copy generates."""

import copy
import pathlib
import runpy
import sys

import trl

is_stale, configure, train = "stale" in sys.argv, trl.GRPOConfig, trl.GRPOTrainer.train


def train_with_copy(trainer):
    trainer.model.generate = copy.deepcopy(trainer.model).generate
    return train(trainer)


trl.GRPOConfig = lambda *args, **options: configure(*args, **options | {"max_steps": 31, "num_iterations": 2})
if is_stale:
    trl.GRPOTrainer.train = train_with_copy
sys.argv[1:] = ["none"]
runpy.run_path(str(pathlib.Path(__file__).with_name("grpo.py")), run_name="__main__")

"""What the token trace adds to the processor time of a recorded step, against a recorder without it."""

import statistics
import tempfile
import time
from unittest import mock

import torch

import trainprobe
from tests.by_token import jobs
from trainprobe.collect.backends.pytorch.record import hooks

WIDE = {"hidden_size": 256, "intermediate_size": 768}
REPEATS = 6


def training(length, **sizes):
    batch = torch.randint(2, jobs.VOCABULARY, (4, length)).tolist()
    return jobs.Job(jobs.model_of(**sizes), lambda *_: batch, steps=3)


JOBS = {
    "training, 0.1M weights (traced)": lambda: training(64),
    "training, 1.7M weights (traced)": lambda: training(64, **WIDE),
    "training, 3.2M weights (not traced)": lambda: training(128, layers=4, **WIDE),
    "generation and training, 3.2M weights": lambda: jobs.Job(jobs.model_of(layers=4, **WIDE), steps=3),
}


def seconds(job):
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        with trainprobe.record(folder):
            job()
        return (time.process_time() - start) / job.steps


def main():
    for name, make in JOBS.items():
        traced, plain = [], []
        for _ in range(REPEATS):
            traced.append(seconds(make()))
            with mock.patch.object(hooks, "TokenTracer", lambda *_, **__: None):
                plain.append(seconds(make()))
        ours, theirs = statistics.median(traced[1:]), statistics.median(plain[1:])
        print(f"{name}: {ours:.3f} s against {theirs:.3f} s, {ours / theirs:.2f}×")


if __name__ == "__main__":
    main()

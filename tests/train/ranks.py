"""Real ranks that start at once: they are forked from one process that has imported PyTorch."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

from tests.launch.jobs import free_port
from trainprobe import Trainer

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["trainprobe.train.pytorch.loop", "torch.distributed.pipelining", "torch._dynamo", "tests.train.ranks"]
)


def _run_rank(pipe, rank, world, port, work, arguments):
    import torch

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        pipe.send((True, work(*arguments)))
    except Exception:
        pipe.send((False, f"rank {rank}: {traceback.format_exc()}"))


def on_ranks(world, work, *arguments):
    """Each rank's result."""
    port, pipes, processes, results = free_port(), [], [], {}
    try:
        for rank in range(world):
            ours, theirs = _CONTEXT.Pipe()
            processes.append(_CONTEXT.Process(target=_run_rank, args=(theirs, rank, world, port, work, arguments)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        while len(results) < world:
            ready = wait([pipe for pipe in pipes if pipe not in results], 200)
            assert ready, "the ranks hang"
            succeeded, results[ready[0]] = ready[0].recv()
            assert succeeded, results[ready[0]]
        return [results[pipe] for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _train(config, overrides):
    return Trainer(config, overrides=overrides).train()


def train(config, world=1, overrides=None):
    histories = on_ranks(world, _train, config, overrides)
    assert all(figures(history) == figures(histories[0]) for history in histories)
    return histories[0]


def figures(history):
    return [(step.step, step.loss, step.grad_norm, step.learning_rate) for step in history]

"""Sends and receives that go straight to a back end, and coalesced collectives."""

import multiprocessing
import os
import types

import pytest
import torch
import torch.distributed as dist

import trainprobe
from tests.device.kernels import ROWS, WIDTH, assert_outcome, batch, model_with, recorded, train
from tests.runs import calls
from tests.simulated import on_device


def through_the_group(op, tensor, peer):
    getattr(dist, op)(tensor, peer)


def through_the_backend(op, tensor, peer):
    getattr(dist.group.WORLD._get_backend(torch.device("cpu")), op)([tensor], peer, 0).wait()


def in_a_batch(op, tensor, peer):
    dist.group.WORLD._get_backend(torch.device("cpu")).batch_isend_irecv([f"i{op}"], [tensor], [peer]).wait()


def batch_isend_irecv(backend, ops, tensors, peers):
    """As HCCL's back end has it."""
    (op,), (tensor,), (peer,) = ops, tensors, peers
    return getattr(backend, op[1:])([tensor], peer, 0)


def stage(rank, exchange, spoil=False):
    model = model_with(device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        if rank == 0:
            result = model(batch(step, "cpu"))
            exchange("send", result.detach(), 1)
            exchange("recv", gradient := torch.empty(ROWS, WIDTH), 1)
            result.backward(gradient)
        else:
            exchange("recv", x := torch.empty(ROWS, WIDTH, requires_grad=True), 0)
            if spoil:
                model.middle.function = lambda module, x: (x @ module.weight).sin()
            model(x).square().mean().backward()
            exchange("send", x.grad, 0)
        optimizer.step()
        optimizer.zero_grad()


def pipelines(rank, folder):
    dist.ProcessGroupGloo.batch_isend_irecv = batch_isend_irecv
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    for exchange in (through_the_group, through_the_backend, in_a_batch):
        for spoil in (False, True):
            with trainprobe.record(folder / f"{exchange.__name__}{spoil}", steps="0-1"):
                stage(rank, exchange, spoil)


@on_device
def test_sends_below_the_group_are_recorded_as_those_through_it(tmp_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [multiprocessing.get_context("fork").Process(target=pipelines, args=(rank, tmp_path)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]

    def exchanges(name, rank):
        return [(call["op"], call["args"]) for call in calls(tmp_path / name, rank=rank, kind="collective")]

    for name in ("through_the_backend", "in_a_batch"):
        for rank in (0, 1):
            assert len(found := exchanges(f"{name}False", rank)) == 2
            assert found == exchanges("through_the_groupFalse", rank)
        assert_outcome(trainprobe.compare(tmp_path / "through_the_groupFalse", tmp_path / f"{name}False"), "match")
        origin = trainprobe.compare(tmp_path / "through_the_groupFalse", tmp_path / f"{name}True").origin
        assert (origin["rank"], origin["module"]) == (1, "middle")


def gathering(collective, *, coalesces, waits_later=False):
    def function(module, x):
        inputs = [x.detach().sin(), x.detach().cos()]
        outputs = [torch.empty_like(own) for own in inputs]
        if coalesces:
            with dist._coalescing_manager(async_ops=waits_later) as manager:
                for output, own in zip(outputs, inputs, strict=True):
                    getattr(dist, collective)(output, own)
            if waits_later:
                manager.wait()
        else:
            for output, own in zip(outputs, inputs, strict=True):
                getattr(dist, collective)(output, own)
        return x @ module.weight + outputs[0] * outputs[1]

    return lambda: train(model_with(function, "cpu"))


def one_rank(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=0, world_size=1)


@on_device
@pytest.mark.parametrize("collective", ["all_gather_into_tensor", "reduce_scatter_tensor"])
def test_coalesced_collectives_are_recorded_one_by_one(tmp_path, collective):
    one_rank(tmp_path)
    plain = recorded(tmp_path, gathering(collective, coalesces=False))
    for waits_later in (False, True):
        run = recorded(tmp_path, gathering(collective, coalesces=True, waits_later=waits_later))
        found = [[(call["op"], call["args"]) for call in calls(each, kind="collective")] for each in (plain, run)]
        assert found[0] == found[1] and len(found[0]) == 2
        assert_outcome(trainprobe.compare(plain, run), "match")


@on_device
def test_the_flight_recorder_sees_them(tmp_path):
    from trainprobe.collect.backends.pytorch.flight_recorder.hooks import follow

    one_rank(tmp_path)
    seen = []
    follow(
        types.SimpleNamespace(
            types={"hang"},
            safely=lambda method, *args: method(*args),
            collective=lambda name, members, op, shape, dtype, site: seen.append((members, op, tuple(shape))),
            optimizer_stepped=lambda *args: None,
        )
    )
    gathering("reduce_scatter_tensor", coalesces=True)()
    assert seen == [("0", "reduce_scatter_tensor", (ROWS, WIDTH))] * 4
    dist.ProcessGroupGloo.batch_isend_irecv = lambda *args: None  # as if the plug-in were imported only now
    dist.group.WORLD._get_backend(torch.device("cpu")).batch_isend_irecv(["isend", "irecv"], [batch(0)] * 2, [0, 0])
    assert [op for _, op, _ in seen[4:]] == ["send", "recv"]

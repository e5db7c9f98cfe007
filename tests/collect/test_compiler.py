"""Recording beside `torch.compile`. These also run on the oldest PyTorch."""

import pytest
import torch
import torch._dynamo
from torch import nn

import trainprobe
from tests.runs import calls, codes, data, fit, mlp, place, steps


def _whole(model):
    return fit(torch.compile(model, backend="eager"))


def _in_place(model):
    model.compile(backend="eager")
    return fit(model)


def _function(model):
    return fit(model, loss_of=torch.compile(lambda model, batch: model(batch).square().mean(), backend="eager"))


def _block(model):
    model[1] = torch.compile(model[1], backend="eager")
    return fit(model)


@pytest.mark.parametrize("optimizer_first", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_steps_are_counted_in_a_compiled_job(kind, optimizer_first, record):
    """On PyTorch 2.1, compiling takes the optimizers' hooks off."""

    def job():
        torch._dynamo.reset()
        model = mlp()
        compiled = None if optimizer_first else torch.compile(model, backend="eager")
        optimizer = kind(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        compiled = compiled or torch.compile(model, backend="eager")
        for step in range(4):
            for part in range(2):
                compiled(data(step + part)).square().mean().backward()
            optimizer.step()
            schedule.step()
        return model[0].weight.tolist()

    run = record(job)
    assert [len(calls(run, step, kind=row)) for step in steps(run) for row in ("loss", "update")] == [2, 4] * 3
    assert record.result == job()


@pytest.mark.parametrize("job", [_whole, _in_place, _function, _block])
@pytest.mark.parametrize("variable", ["TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"])
def test_compiled_code_is_open_while_the_compiler_is_off(variable, job, record, monkeypatch, request):
    torch._dynamo.reset()
    monkeypatch.setenv(variable, "1")
    if variable == "TORCH_COMPILE_DISABLE":  # read when PyTorch is imported
        torch._dynamo.config.disable = True
        request.addfinalizer(lambda: setattr(torch._dynamo.config, "disable", False))
    eager = record(fit, mlp(nn.Sequential(nn.GELU())))
    healthy = trainprobe.compare(eager, record(job, mlp(nn.Sequential(nn.GELU()))))
    assert (healthy.verdict, codes(healthy)) == ("match", [])
    faulty = trainprobe.compare(eager, record(job, mlp(nn.Sequential(nn.GELU("tanh")))))
    assert place(faulty, "module", "op") == ("1.0", "torch.nn.functional.gelu")

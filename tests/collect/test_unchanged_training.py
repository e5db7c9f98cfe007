"""Recording never changes training, and never ends it."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import trainprobe
from tests.runs import Lambda, calls, data, fit, marker, mlp, place, steps
from tests.suite.training import Job, prepare, train

JOBS = {
    "dropout": Job("gpt2", dropout=0.1, clip=True),
    "eval-mode": Job("bert", dropout=0.1, edit=nn.Module.eval),
    "autocast-and-recomputation": Job("llama", "autocast", dropout=0.1, recompute="hooks"),
    "loss-scale-and-accumulation": Job("vit", "float16", dropout=0.1, micro_steps=2),
    "batch-norm": Job("resnet"),
    "experts": Job("mixtral", recompute="reentrant"),
}


@pytest.mark.parametrize("options", [{}, {"level": "module", "tensors": True}], ids=["api", "module"])
@pytest.mark.parametrize("name", JOBS)
def test_losses_and_weights_are_the_same_bit_for_bit(name, options, record):
    job, models = JOBS[name], [prepare(JOBS[name]), prepare(JOBS[name])]
    plain = train(job, models[0])
    run = record(train, job, models[1], **options)
    assert record.result == plain
    assert steps(run) == [0, 1, 2]
    assert all(map(torch.equal, models[0].state_dict().values(), models[1].state_dict().values()))


def test_the_inference_fast_path_of_attention_stays_on(record):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, batch_first=True)
    model = nn.Sequential(nn.Linear(32, 32), nn.TransformerEncoder(layer, 2)).eval()
    batch = torch.randn(3, 9, 32)
    slow = model(batch)
    infer = torch.no_grad()(lambda: model(batch))
    assert not torch.equal(infer(), slow), "the two paths round alike, so this test would prove nothing"
    run = record(infer)
    assert torch.equal(record.result, infer())
    assert calls(run, kind="opaque", module="1")


def _compiled_module(model):
    return fit(torch.compile(model))


def _compiled_in_place(model):
    model.compile()
    return fit(model)


def _compiled_loss(model):
    return fit(model, loss_of=torch.compile(lambda model, batch: model(batch).square().mean()))


def _compiled_block(model):
    model[1] = torch.compile(model[1])
    return fit(model)


def _compiled_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile
    def step(batch):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    torch.manual_seed(1)
    return [step(data(number)).item() for number in range(3)]


@pytest.mark.parametrize(
    "job",
    [
        _compiled_module,
        _compiled_loss,
        *(
            pytest.param(job, marks=pytest.mark.acceptance)
            for job in (_compiled_in_place, _compiled_block, _compiled_step)
        ),
    ],
)
def test_compiled_losses_are_the_same_bit_for_bit(job, record):
    def model():
        torch._dynamo.reset()
        return mlp(nn.Sequential(nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.2)))

    plain = job(model())
    run = record(job, model())
    assert record.result == plain
    assert steps(run) == [0, 1, 2]
    assert marker(run)["notes"] == (
        [] if job is not _compiled_in_place else ["compiled code is seen only at its borders"]
    )
    assert len(calls(run, 1, kind="update")) == 6


def test_a_function_compiled_before_recording_began_is_left_alone(record):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: torch.nn.functional.gelu(x).sin() * 3)
    plain = fit(mlp(Lambda(compiled)))
    record(fit, mlp(Lambda(compiled)))
    assert record.result == plain


@pytest.mark.parametrize("compiled", ["function", "module", "layer"])
def test_a_model_compiled_before_recording_began_trains_as_it_would(compiled, record):
    def job():
        torch._dynamo.reset()
        model = mlp()
        if compiled != "function":
            (model if compiled == "module" else model[0]).compile(backend="aot_eager")
        forward = torch.compile(lambda x: model(x), backend="aot_eager") if compiled == "function" else model

        def train():
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                forward(torch.ones(2, model[0].in_features)).square().mean().backward()
                optimizer.step()
            return [weight.tolist() for weight in model.parameters()]

        return train

    plain = job()()
    assert steps(record(job())) == [0, 1, 2]
    assert record.result == plain


@pytest.mark.acceptance
def test_compiled_code_is_compared_with_eager_code(record):
    def model(activation):
        torch._dynamo.reset()
        return mlp(nn.Sequential(nn.LayerNorm(32), activation))

    eager = record(fit, model(nn.GELU()))
    assert trainprobe.compare(eager, record(_compiled_block, model(nn.GELU()))).verdict == "match"
    assert trainprobe.compare(eager, record(_compiled_module, model(nn.GELU()))).verdict == "match"
    faulty = trainprobe.compare(eager, record(_compiled_block, model(nn.GELU("tanh"))))
    assert place(faulty, "phase", "step", "module") == ("forward", 0, "1.1")


def test_a_failure_inside_the_recorder_costs_only_the_recording(record, monkeypatch, capsys, recorder_may_fail):
    from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints

    plain, real, budget = fit(mlp()), Fingerprints.add, iter(range(70))  # a step takes about 48
    monkeypatch.setenv("TRAINPROBE_DEBUG", "")
    monkeypatch.setattr(Fingerprints, "add", lambda *args, **more: (next(budget), real(*args, **more))[1])
    run = record(fit, mlp())
    assert record.result == plain
    assert steps(run) == [0]
    (line,) = capsys.readouterr().err.splitlines()
    assert "recording stopped at step 1" in line


def _engine_under_the_loss_hook():
    """One hook on backward() stays for the whole job."""
    engine = torch.autograd.Variable._execution_engine
    return getattr(engine, "_engine", engine)


def _hooks():
    return (
        nn.Module._call_impl,
        _engine_under_the_loss_hook(),
        torch.autograd.function._SingleLevelFunction.__dict__.get("apply"),
        torch.distributed.ProcessGroup.__dict__["allreduce"],
        torch._C._len_torch_function_stack(),
    )


def test_no_per_call_hook_remains_outside_the_chosen_steps(record):
    untouched, hooked = _hooks(), []

    def loss_of(model, batch):
        loss = model(batch).square().mean()
        hooked.append(_hooks() != untouched)
        return loss

    run = record(fit, mlp(), 6, loss_of, steps="1,4")
    assert hooked == [False, True, False, False, True, False]
    assert steps(run) == [1, 4]
    assert _hooks() == untouched


def test_a_tensor_that_was_read_can_still_be_resized_and_swapped(record):
    def job():
        model, batch = mlp(), data()
        model(batch).sum().backward()
        batch.resize_(1000)
        torch.utils.swap_tensors(batch, data())
        return batch.shape

    record(job)
    assert record.result == (12, 16)


def test_no_activation_is_kept_alive(record):
    def job():
        model, references = mlp(), []
        model[1].register_forward_hook(lambda module, args, output: references.append(weakref.ref(output)))
        gc.disable()
        try:
            model(data()).sum()  # a graph that is never differentiated
            return references[0]() is None
        finally:
            gc.enable()

    record(job)
    assert record.result


def test_recording_may_begin_inside_the_scripts_own_modes(record):
    def job():
        model = mlp()
        with torch.device("cpu"):
            model(data())
        return torch._C._len_torch_function_stack(), fit(model)

    record(job)
    assert record.result == (1, fit(mlp()))
    assert torch._C._len_torch_function_stack() == 0


def test_a_compiled_transform_that_runs_before_the_model_meets_no_mode(record):
    modes = []

    def backend(graph, inputs):
        return lambda *args: (modes.append(torch._C._len_torch_function_stack()), graph(*args))[1]

    record(lambda: (torch.compile(torch.nn.Tanh(), backend=backend)(torch.ones(2)), fit(mlp())))
    assert modes == [0]


def test_unusual_tensors_and_transforms_pass_through(record):
    def job():
        embedding, model = nn.Embedding(9, 16, sparse=True), mlp()
        optimizer = torch.optim.SGD([*embedding.parameters(), *model.parameters()], lr=0.1)
        odd = Lambda(lambda x: torch.fft.rfft(x).conj().abs().sum() + x[:0].sum() + x.to_sparse().sum())
        hidden = embedding(torch.arange(9))
        slopes = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(hidden.detach())
        (first,) = torch.autograd.grad(model(hidden).square().sum(), hidden, create_graph=True)
        loss = odd(hidden) + first.square().sum() + slopes.sum() + torch.jit.script(nn.Tanh())(hidden).sum()
        loss.backward()
        optimizer.step()
        with torch.inference_mode():
            return loss.item(), model(data()).add_(1).sum().item(), nn.LazyLinear(3)(data()).shape

    plain = (torch.manual_seed(0), job())[1]
    runs = [record(job, seed=0), record(job, seed=0)]
    torch.use_deterministic_algorithms(False)
    assert record.result == plain
    assert trainprobe.compare(*runs).verdict == "match"


def test_no_collector_draws_from_the_jobs_generators(tmp_path):
    script = """
import random, sys, numpy, torch, trainprobe
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def states():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
before = states()
for name in ("monitor", "record", "profile", "memory"):
    with getattr(trainprobe, name)(f"{sys.argv[1]}/{name}"):
        for step in range(11):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert states() == before, name
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_reading_a_loss_does_not_run_its_checkpoint_again(record):
    runs = []

    def loss_of(model, batch):
        def region(x):
            runs.append(True)
            return model(x).square().mean() * torch.tensor(0.5)

        return torch.utils.checkpoint.checkpoint(region, batch, use_reentrant=False)

    record(fit, mlp(), 2, loss_of)
    assert len(runs) == 4


DEEP_GRAPHS = """
import sys, threading, torch, trainprobe
from torch.utils.checkpoint import checkpoint

class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)

def job(collector, options, link):
    with getattr(trainprobe, collector)(sys.argv[1], overwrite=True, **options):
        cell = torch.nn.Linear(2, 2)
        optimizer, kept = torch.optim.SGD(cell.parameters(), 0.1), []
        for backward in (None, {}, {"retain_graph": True}):
            state = cell(torch.ones(2))
            for _ in range(700):
                state = link(cell, state)
            if backward is not None:
                state.sum().backward(**backward)
            kept.append(state)
        optimizer.step()
    kept.clear()
    print(collector, flush=True)

torch.optim.SGD([torch.ones(1)], 0.1)  # its imports need more stack than the graphs are given
threading.stack_size(128 << 10)
for collector, options, link in [
    ("record", {}, lambda cell, x: cell(x).tanh()),
    ("record", {"level": "module"}, lambda cell, x: cell(x).tanh()),
    ("record", {}, lambda cell, x: Twice.apply(x).add_(1).tanh()),
    ("record", {}, lambda cell, x: checkpoint(torch.sin, x.tanh(), use_reentrant=False)),
    ("monitor", {}, lambda cell, x: cell(x).tanh()),
    ("memory", {}, lambda cell, x: cell(x).tanh()),
][: int(sys.argv[2])]:
    thread = threading.Thread(target=job, args=(collector, options, link))
    thread.start()
    thread.join()
"""


@pytest.mark.parametrize("count", [1, pytest.param(6, marks=pytest.mark.acceptance)])
def test_a_deep_graph_is_freed_without_overflowing_the_stack(count, tmp_path):
    """On a small stack, a few thousand calls do what 40,000 do on the usual one."""
    words = [sys.executable, "-c", DEEP_GRAPHS, tmp_path, str(count)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, len(done.stdout.split())) == (0, count) and "stopped at" not in done.stderr


def test_a_graph_that_outlives_its_step_keeps_no_records_alive(record):
    from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph

    def tapes():
        gc.collect()
        return sum(type(found) is CallGraph for found in gc.get_objects())

    kept, before = [], tapes()
    record(fit, mlp(), 3, lambda model, batch: kept.append(model(batch).sum()) or kept[-1])
    assert tapes() <= before

"""What the monitor reads in PyTorch, and that reading changes nothing."""

import functools
import gc
import weakref

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trainprobe
from tests.health.jobs import Decoder, Job, findings, frames, text
from tests.runs import fit, mlp
from tests.suite import models, training
from trainprobe.collect.backends.pytorch.monitor import gauge
from trainprobe.collect.monitor.readings import SAMPLED_ELEMENTS, probe, stride_of


def rms(tensor):
    return float(tensor.detach().double().square().mean().sqrt())


@pytest.mark.parametrize("scale", [None, 3000.0])
def test_the_metrics_are_the_jobs_own(scale, tmp_path):
    seen = {}

    def look(model, optimizer):
        def keep(module, args, result):
            seen["result"] = result.detach()
            result.register_hook(lambda gradient: seen.update(gradient=gradient / (scale or 1)))

        seen["before"], seen["state"] = model.blocks[1].value.weight.detach().clone(), optimizer.state
        model.blocks[1].value.register_forward_hook(keep)

    job = Job(steps=11, scale=scale, clip=0.1, at={10: look})
    found = frames(job.monitored(tmp_path))
    assert [frame.step for frame in found if frame.is_sample] == [0, 10]
    assert [frame.number("loss") for frame in found] == pytest.approx(job.losses, 1e-6)
    assert [frame.number("grad_norm") for frame in found] == pytest.approx(job.norms, 1e-5)
    weight, last = job.model.blocks[1].value.weight, found[10]
    expected = {
        "activation.rms": rms(seen["result"]),
        "activation.absmax": float(seen["result"].abs().max()),
        "activation_gradient.rms": rms(seen["gradient"]),
        "weight.norm": float(seen["before"].norm()),
        "update.ratio": rms(weight - seen["before"]) / rms(seen["before"]),
        "moment1.rms": rms(seen["state"][weight]["exp_avg"]),
        "moment2.rms": rms(seen["state"][weight]["exp_avg_sq"]),
    }
    for metric, value in expected.items():
        name = "blocks.1.value" if metric.startswith("activation") else "blocks.1.value.weight"
        assert last.named(metric)[name] == pytest.approx(value, 1e-4), metric
    assert (last.number("lr"), last.number("loss_scale", 1)) == (3e-3, scale or 1)


JOBS = {
    "recomputed with hooks": training.Job("llama", recompute="hooks", dropout=0.1, clip=True, micro_steps=2),
    "recomputed in a second pass": training.Job("gpt2", recompute="reentrant", dropout=0.1, precision="float16"),
    "in place": training.Job("resnet", precision="autocast"),
    "experts": training.Job("mixtral", precision="bfloat16"),
}


@pytest.mark.parametrize("name", JOBS)
def test_losses_and_weights_stay_the_same_bit_for_bit(name, tmp_path):
    job = JOBS[name]
    plain, watched = training.prepare(job), training.prepare(job)
    with trainprobe.monitor(tmp_path, interval=2, save_batch=True, recordings=0):
        losses = training.train(job, watched)
    assert losses == training.train(job, plain)
    assert all(map(torch.equal, plain.state_dict().values(), watched.state_dict().values()))
    last = frames(tmp_path)[2]
    assert last.number("loss") == pytest.approx(sum(losses[-job.micro_steps :]), 1e-6)
    layers = {
        path for path, module in plain.named_modules() if isinstance(module, nn.Linear | nn.Conv2d | nn.LayerNorm)
    }
    assert layers <= set(last.series("activation.rms").names) & set(last.series("activation_gradient.rms").names)
    assert len(last.series("routing.busiest").names) == 2 * (name == "experts")


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_is_compiled_once_and_read_at_its_boundaries(whole, tmp_path):
    graphs = []

    def build():
        torch._dynamo.reset()
        model = Decoder()
        compile = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
        if whole:
            return compile(model)
        model.blocks[1] = compile(model.blocks[1])
        return model

    job = Job(build, steps=5)
    last = frames(job.monitored(tmp_path, interval=2))[4]
    assert len(graphs) == 1 and job.losses == Job(steps=5).train()
    assert ("" if whole else "blocks.1") in last.series("activation_gradient.rms").names
    assert last.named("gradient.norm")["blocks.1.key.weight"] > 0


@pytest.mark.parametrize(
    ("factors", "afterwards", "is_scale"),
    [
        ((1024, torch.tensor(2048.0), 4, 1000), "unscales", True),
        ((4, 4), "unscales, and clips", True),
        ((1024, 512), "unscales, and clips by hand", True),
        ((4, 3, 1024), "", False),
        ((4, 1024), "clips", False),
        ((4, 4), "clips by hand", False),
    ],
)
def test_a_factor_is_a_loss_scale_only_if_the_gradients_lose_it_again(factors, afterwards, is_scale, tmp_path):
    model = mlp()
    loss = model(torch.ones(2, 16)).square().mean()
    norm = torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss, model.parameters())]).norm().item()
    with trainprobe.monitor(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for factor in factors:
            (model(torch.ones(2, 16)).square().mean() * factor).backward()
            for weight in model.parameters():
                weight.grad /= (factor if "unscales" in afterwards else 1) * (77 if "by hand" in afterwards else 1)
            if afterwards.endswith("clips"):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()
            optimizer.zero_grad()
    expected = [1 if is_scale else factor for factor in factors]
    assert [frame.number("loss") / loss.item() for frame in frames(tmp_path)] == pytest.approx(expected)
    assert [frame.number("grad_norm") / norm for frame in frames(tmp_path)] == pytest.approx(expected, 1e-5)


def by_closure(model, optimizer, tokens, labels):
    def closure():
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())).backward()
        return loss

    return optimizer.step(closure)


def by_hand(model, optimizer, tokens, labels):
    (loss := nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())).backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
        weight.grad = None
    return loss


def with_evaluation(model, optimizer, tokens, labels):
    with torch.no_grad():
        model(tokens.flip(0)[:1])
    return by_closure(model, optimizer, tokens, labels)


@pytest.mark.parametrize("step", [by_closure, by_hand, with_evaluation])
def test_other_shapes_of_loop(step, tmp_path):
    with trainprobe.monitor(tmp_path, interval=2):
        torch.manual_seed(0)
        model = Decoder()
        model.embed.sparse = True
        optimizer = None if step is by_hand else torch.optim.SGD(model.parameters(), 0.1)
        first = rms(model.embed.weight[text(0)[0]])
        losses = [step(model, optimizer, *text(number)).item() for number in range(24)]
    found = frames(tmp_path)
    assert [frame.number("loss") for frame in found] == losses and findings(tmp_path) == []
    assert all(len(frame.series("gradient.norm").names) == len([*model.parameters()]) for frame in found)
    assert found[0].named("activation.rms")["embed"] == pytest.approx(first)
    assert len(found[2].series("weight.norm").names) == len([*model.parameters()])


def test_it_keeps_no_tensor_alive_and_leaves_no_hook(tmp_path):
    before = nn.Module._call_impl, torch.autograd.Variable._execution_engine, nn.utils.clip_grad_norm_
    with trainprobe.monitor(tmp_path, interval=1):
        fit(model := mlp())
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None
    assert before == (nn.Module._call_impl, torch.autograd.Variable._execution_engine, nn.utils.clip_grad_norm_)


def test_a_step_waits_for_the_device_once(tmp_path):
    """Each of these operators makes the host wait."""
    with trainprobe.monitor(tmp_path, interval=1):
        job = Job(functools.partial(Decoder, has_experts=True), lambda m: torch.optim.SGD(m.parameters(), 0.1), steps=1)
        job.train()
        with torch.profiler.profile() as profile:
            job.train()
    with torch.profiler.profile() as plain:
        job.train()

    def waits(events):
        return sum(event.name in ("aten::_local_scalar_dense", "aten::nonzero", "aten::bincount") for event in events)

    assert waits(profile.events()) == waits(plain.events()) > 0
    assert frames(tmp_path)[1].is_sample


def test_its_own_failure_leaves_the_job_running(tmp_path, monkeypatch, capsys, recorder_may_fail):
    def fail(*_):
        monkeypatch.setattr(gauge.Gauge, "extremes", lambda *_: 1 / 0)

    job = Job(steps=14, at={5: fail})
    assert len(frames(job.monitored(tmp_path))) == 10 and job.losses == Job(steps=14).train()
    assert "monitoring stopped at step 10 (ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_an_accelerators_sums_of_squares_equal_the_hosts(dtype):
    tensors = [(300 * torch.randn(shape)).to(dtype).t() for shape in ((70, 90), (5,))]
    exact = [float(tensor.double().square().sum()) for tensor in tensors]
    assert gauge.squares_on_device(tensors, torch.float32).tolist() == pytest.approx(exact, 1e-5)
    assert gauge.Gauge().squares(tensors)[0].tolist() == pytest.approx(exact, 1e-5)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_a_sample_is_bounded_and_spread_over_rows_and_columns(rows, columns):
    places = np.arange(0, rows * columns, stride_of(rows * columns))
    assert min(rows * columns, SAMPLED_ELEMENTS // 4) <= len(places) <= SAMPLED_ELEMENTS
    assert len(set(places % columns)) == min(columns, len(places))
    assert places[-1] >= rows * columns - stride_of(rows * columns)


@given(st.integers(0, 1000), st.sampled_from([1e-4, 1e-2]))
def test_probes_differ_by_about_the_relative_distance(seed, size):
    values, noises = (np.random.default_rng(seed).normal(size=shape) for shape in (500, (41, 500)))
    gaps = [probe(values + size * noise) - probe(values) for noise in noises[1:]]
    assert 0.5 * size < np.sqrt(np.mean(np.square(gaps))) < 2 * size


@pytest.mark.acceptance
def test_transformers_trainer_with_accumulation_and_evaluation(tmp_path):
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in text(0, rows=250)[0]]
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "num_train_epochs": 4}
    options |= {"logging_steps": 1, "eval_strategy": "epoch", "learning_rate": 2e-3, "warmup_steps": 10}
    arguments = transformers.TrainingArguments(tmp_path / "output", use_cpu=True, save_strategy="no", **options)
    with trainprobe.monitor(tmp_path / "run"):
        trainer = transformers.Trainer(models.build("llama"), arguments, train_dataset=rows, eval_dataset=rows[:16])
        trainer.train()
    logs, found = [log for log in trainer.state.log_history if "loss" in log], frames(tmp_path / "run")
    for theirs, ours in (("loss", "loss"), ("grad_norm", "grad_norm"), ("learning_rate", "lr")):
        assert [frame.number(ours) for frame in found] == pytest.approx([log[theirs] for log in logs], 1e-3)
    assert findings(tmp_path / "run") == []

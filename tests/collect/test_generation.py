"""Decoding and second models are part of a step, within a budget."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainprobe
from tests.runs import calls, cli, codes, data, edit_json, marker, mlp, place, tensors
from tests.suite.kernels import OtherKernels


class Mixer(nn.Module):
    """From `wrong_from` tokens on it is wrong, but only without gradients, as a decoding kernel would be."""

    def __init__(self, wrong_from):
        super().__init__()
        self.limit = [wrong_from]

    def forward(self, x):
        is_wrong = not torch.is_grad_enabled() and x.shape[1] >= self.limit[0]
        return (x.cumsum(1) * (0.6 if is_wrong else 0.5)).tanh()


def language_model(wrong_from=99):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, 16), Mixer(wrong_from), nn.Linear(16, 20))


def decode(model, step, through_python):
    tokens = torch.tensor([[1, 2, 3 + step]])
    for _ in range(10):
        chosen = model(tokens)[:, -1].argmax(-1, keepdim=True)
        if through_python:
            tokens = torch.tensor([[*tokens[0].tolist(), chosen.item()]])
        else:
            tokens = torch.cat([tokens, chosen], 1)
    return tokens


def generating(wrong_from=99, *, prompts=1, through_python=False, evaluations=0):
    model = language_model(wrong_from)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        with torch.no_grad():
            model.eval()
            for number in range(evaluations):
                model(torch.full((2, 3), number))
            tokens = torch.cat([decode(model, step + prompt, through_python) for prompt in range(prompts)])
        F.cross_entropy(model.train()(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def passes(run):
    return len(calls(run, kind="module", module="", phase="forward"))


@pytest.mark.parametrize("level", ["api", "module"])
@pytest.mark.parametrize("through_python", [False, True])
def test_a_fault_at_a_late_token_is_placed(through_python, level, record):
    def job(wrong_from):
        generating(wrong_from, through_python=through_python)

    bench = record(job, 99, level=level)
    assert passes(bench) == 11
    assert codes(trainprobe.compare(bench, record(job, 99, level=level))) == []
    assert place(trainprobe.compare(bench, record(job, 10, level=level)), "phase", "module") == ("forward", "1")


def test_every_prompt_is_recorded_and_the_evaluation_before_them_is_not(record):
    run = record(lambda: generating(prompts=6, evaluations=9))
    assert passes(run) == 4 + 60 + 1
    assert trainprobe.compare(run, run).verdict == "match"


@pytest.mark.parametrize("level", ["api", "module"])
def test_what_the_budget_cuts_forbids_a_match_until_it_is_raised(level, record):
    runs = [record(generating, wrong_from, budget=10, level=level) for wrong_from in (99, 10)]
    comparison = trainprobe.compare(*runs)
    assert (comparison.verdict, codes(comparison)[0]) == ("inconclusive", "passes-unrecorded")
    for run in runs:
        edit_json(run / "run.json", command=["train.py"])
    budget = comparison.findings[0].evidence["record_budget"]
    assert " ".join(cli("compare", *runs)[1].split()).count(f"--budget {budget} --level {level} -- train.py") == 2
    again = [record(generating, wrong_from, budget=budget, level=level) for wrong_from in (99, 10)]
    assert place(trainprobe.compare(*again), "module") == ("1",)


def test_runs_that_were_cut_at_other_passes_raise_no_alarm(record):
    comparison = trainprobe.compare(record(generating, budget=10), record(generating))
    assert (comparison.verdict, codes(comparison, "error")) == ("inconclusive", [])


def test_results_of_an_unrecorded_evaluation_are_never_the_batch(record):
    def job(rounds_differently):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with OtherKernels(model, rounds_differently=rounds_differently):
            with torch.no_grad():
                labels = [model.eval()(data(number)).softmax(-1) for number in range(8)]
            F.cross_entropy(model.train()(data(7)), labels[-1] * 1.0).backward()
            optimizer.step()

    bench = record(job, False)
    assert [row["shape"] for row in tensors(bench) if row["role"] == "carried"] == ["12x8"]
    comparison = trainprobe.compare(bench, record(job, True))
    assert (comparison.verdict, codes(comparison)[0]) == ("inconclusive", "passes-unrecorded")
    assert trainprobe.compare(*(record(job, other, budget=1000) for other in (False, True))).verdict == "match"


def test_an_evaluation_of_a_model_in_parts_is_cut_too(record):
    def job():
        model = mlp().eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.no_grad():
            for number in range(20):
                model[2](model[0](data(number)).relu()).sum().item()
        model(data()).sum().backward()
        optimizer.step()

    run = record(job)
    assert len(calls(run, kind="module", module="2", phase="forward")) == 5 and marker(run)["unrecorded"] is None


def test_the_chunks_of_one_model_have_no_prefix(record):
    class Chunk(nn.ModuleDict):
        def __init__(self, name):
            super().__init__({name: nn.Linear(16, 16)})
            self.register_buffer("angles", torch.ones(16))

        def forward(self, x):
            return next(iter(self.values()))(x) * self.angles

    def job():
        first, second = Chunk("layer0"), Chunk("layer4")
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
        second(first(data())).sum().backward()
        optimizer.step()

    assert {row["name"] for row in tensors(record(job))} >= {"layer0.weight", "layer4.weight", "angles", "angles#2"}


def distilling(activation, how, batches=1):
    teacher, student = mlp(activation).eval(), mlp(nn.Tanh())
    teacher.requires_grad_(how == "not-frozen")
    optimizer = None if how == "by-hand" else torch.optim.SGD(student.parameters(), lr=0.1)

    def train():
        for step in range(2):
            with torch.no_grad():
                wanted = sum(teacher(data(step + number)) for number in range(batches))
            F.mse_loss(student(data(step)), wanted).backward()
            if optimizer is not None:
                optimizer.step()
            student.zero_grad()

    return train


@pytest.mark.parametrize("how", ["frozen", "not-frozen", "by-hand", "older-optimizer"])
def test_the_trained_model_has_no_prefix_though_its_teacher_is_called_first(how, record):
    batches = 7 if "frozen" in how else 1  # until an optimizer is known, a second pass is a second step

    def run(activation):
        if how == "older-optimizer":
            return record(distilling(activation, how, batches))
        return record(lambda: distilling(activation, how, batches)())

    bench = run(nn.GELU())
    for step in (0, 1):
        modules = [row["module"] for row in calls(bench, step, kind="module", phase="forward")]
        assert modules == ["model2", "model2.0", "model2.1", "model2.2"] * batches + ["", "0", "1", "2"]
        assert {row["output_names"] for row in calls(bench, step, kind="gradient")} >= {"0.weight"}
        assert {row["name"] for row in tensors(bench, step)} >= {"0.weight", "model2.0.weight"}
    assert codes(trainprobe.compare(bench, run(nn.GELU()))) == []
    assert place(trainprobe.compare(bench, run(nn.SiLU())), "step", "module") == (0, "model2.1")


def test_a_part_whose_optimizer_steps_copies_is_no_second_model(record):
    """As the chunks of a pipeline are, when only some of their weights are sharded."""

    def job():
        first, second = (nn.ModuleDict({name: nn.Linear(16, 16)}) for name in ("first", "second"))
        copies = [weight.detach().clone().requires_grad_() for weight in first.parameters()]
        optimizer = torch.optim.SGD([*copies, *second.parameters()], 0.1)
        second["second"](first["first"](torch.ones(4, 16))).sum().backward()
        optimizer.step()

    assert {call["module"] for call in calls(record(job), kind="module")} == {"first", "second"}

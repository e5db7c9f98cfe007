"""Two monitored runs, compared."""

import functools
import json
import math

import pytest
import torch

import trainprobe
from tests.health.jobs import Decoder, Job, nudge, own_rate, scale_gradient, scale_result, scale_weight, set_rate, text
from tests.runs import cli, codes, fit, mlp, place

STEPS = 90


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Job(steps=STEPS).monitored(tmp_path_factory.mktemp("bench"))


FAULTS = {
    "result": (53, scale_result("blocks.1.mlp.1", 1.2), "forward", "blocks.1.mlp.1"),
    "result, from the start": (0, scale_result("blocks.1.value", 1.5), "forward", "blocks.1.value"),
    "gradient": (47, scale_gradient("blocks.0", 0.5), "backward", "blocks.0.mlp.2"),
    "weight": (62, scale_weight("blocks.0.value.weight", 1.3), "weight", "blocks.0.value"),
    "rate": (55, set_rate(2e-3), "optimizer", None),
    "update": (44, own_rate("blocks.1.query.weight", 3e-4), "optimizer", "blocks.1.query"),
    "NaN": (50, scale_result("blocks.1.norm2", math.nan), "forward", "blocks.1.norm2"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_step_and_layer_where_curves_part(name, bench, tmp_path):
    step, plant, phase, module = FAULTS[name]
    Job(steps=step + 32, at={0: nudge, step: plant}).monitored(tmp_path)
    found = place(trainprobe.compare(bench, tmp_path), "phase", "module", "step")
    assert found == (phase, module, step + (name == "update"))  # an update shows in the next step


def test_other_batches_are_blamed_on_the_input(bench, tmp_path):
    Job(steps=60, batch=lambda seed: text(seed + 7 * (seed >= 45))).monitored(tmp_path / "run")
    code, out, err = cli("compare", bench, tmp_path / "run", "--json", "-o", tmp_path / "report")
    result = json.loads(out)
    assert (code, result["origin"]["phase"], result["origin"]["step"]) == (1, "input", 45)
    assert "the curves diverge at step 45" in err and result["findings"][1]["code"] == "lengths-differ"
    assert "\n45,loss,," in (tmp_path / "report/curves.csv").read_text()


def test_a_fault_that_creeps_in_is_found_by_the_loss(bench, tmp_path):
    def creep(model, optimizer):
        model.head.weight.data.mul_(1 - 0.0006 * len(job.losses[30:]))

    job = Job(steps=STEPS, at=dict.fromkeys(range(30, STEPS), creep))
    comparison = trainprobe.compare(bench, job.monitored(tmp_path))
    assert place(comparison, "module") == ("head",) and 30 <= comparison.origin["step"] <= 60


def test_a_gap_within_the_tolerance_is_no_divergence(tmp_path):
    for name, factor in (("bench", 1), ("target", 1.1)):
        factors = iter([1] * 20 + [factor] * 20)
        with trainprobe.monitor(tmp_path / name):
            model = mlp()
            frozen = torch.optim.SGD(model.parameters(), 0)
            fit(model, 40, lambda model, x, factors=factors: model(x).square().mean().sqrt() ** next(factors), frozen)
    verdicts = [trainprobe.compare(tmp_path / "bench", tmp_path / "target", tolerance=t).verdict for t in (0.01, 0.3)]
    assert verdicts == ["diverged", "match"]


DROPOUT, EXPERTS = functools.partial(Decoder, 0.1), functools.partial(Decoder, has_experts=True)
HONEST = {
    "rounding": ({}, {"at": {0: nudge}}),
    "other dropout masks": ({"build": DROPOUT}, {"dropout_seed": 2}),
    "bfloat16": ({}, {"autocast": torch.bfloat16}),
    "float16 with skipped steps": ({}, {"autocast": torch.float16, "scale": 2.0**17}),
    "near ties in routing": ({"build": EXPERTS}, {"autocast": torch.bfloat16}),
}


@pytest.mark.parametrize(
    ("name", "seed", "steps"),
    [("rounding", 0, 60), ("other dropout masks", 0, 60), ("other dropout masks", 200, 30)]
    + [pytest.param(name, seed, 300, marks=pytest.mark.acceptance) for name in HONEST for seed in (1, 2, 3)],
)
def test_honest_runs_match(name, seed, steps, tmp_path):
    shared, own = HONEST[name]
    Job(steps=steps, seed=seed, **shared).monitored(tmp_path / "bench")
    Job(steps=steps, seed=seed, **shared, **own).monitored(tmp_path / "target")
    comparison = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert (comparison.verdict, codes(comparison)) == ("match", ["update-skipped"] * ("skipped" in name))


@pytest.mark.acceptance
@pytest.mark.parametrize("seed", range(100, 104))
def test_a_bias_that_starts_at_zero_is_as_noisy_as_its_updates(seed, tmp_path):
    bench = Job(steps=40, seed=seed, build=EXPERTS)
    target = Job(steps=40, seed=seed, build=EXPERTS, autocast=torch.bfloat16, at={0: nudge})
    assert trainprobe.compare(bench.monitored(tmp_path / "a"), target.monitored(tmp_path / "b")).verdict == "match"


def test_another_seed_is_said_to_be_one(bench, tmp_path):
    comparison = trainprobe.compare(bench, Job(steps=STEPS, seed=3).monitored(tmp_path))
    assert (comparison.verdict, codes(comparison)) == ("match", ["start-differs"])


@pytest.mark.parametrize("factor", [4, 0.25])
def test_a_factor_on_the_loss_is_named(factor, bench, tmp_path):
    (finding, _) = trainprobe.compare(bench, Job(steps=30, loss_weight=factor).monitored(tmp_path)).findings
    assert f"the loss is {factor}" in finding.message and finding.evidence["factor"] == pytest.approx(factor)

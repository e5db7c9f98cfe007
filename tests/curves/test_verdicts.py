"""Two logs, compared."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.curves import writing
from tests.curves.test_readers import quick
from tests.curves.writing import changed, csv, nudged
from tests.health.jobs import Job, nudge, scale_result
from tests.runs import cli
from trainprobe.analysis.compare.checks.curves import pairing
from trainprobe.analysis.compare.checks.curves.departures import find_departure
from trainprobe.formats.curves.scalars import Curve
from trainprobe.viewer.site import Site

JOB = writing.curves(1000)
LOGGERS = [
    (writing.csv_from_zero, 1),
    (writing.mindformers, 1),
    (writing.titan, 10),
    (writing.export, 5),
    (writing.megatron, 10),
    (writing.csv_of_means, 25),
]


def compared(folder, target, bench=JOB, **options):
    return trainprobe.compare(csv(folder / "a", bench), csv(folder / "b", target), **options)


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("bench", LOGGERS)
@pytest.mark.parametrize("target", LOGGERS)
def test_any_logger_against_any_other(bench, target, tmp_path):
    ours = bench[0](tmp_path / "a", JOB, bench[1])
    assert trainprobe.compare(ours, target[0](tmp_path / "b", nudged(JOB), target[1])).verdict == "match"
    result = trainprobe.compare(ours, target[0](tmp_path / "b", changed(nudged(JOB), 598, 1.2), target[1]))
    assert abs(result.origin["step"] - 598) <= 2 * max(bench[1], target[1])


@pytest.mark.parametrize(
    ("metric", "factor", "phase", "words"),
    [
        ("loss", 1.015, "forward", "loss is 1.5% above"),
        ("loss", math.nan, "forward", "finite only in the benchmark"),
        ("loss", math.inf, "forward", "finite only in the benchmark"),
        ("grad_norm", 2, "backward", "gradient norm is 2 times"),
    ],
)
def test_the_step_and_the_curve_are_named(metric, factor, phase, words, tmp_path):
    result = compared(tmp_path, changed(nudged(JOB), 400, factor, metric))
    assert (result.origin["step"], result.origin["phase"]) == (400, phase) and words in result.findings[0].message


def test_a_learning_rate_explains_the_loss_that_follows_it(tmp_path):
    result = compared(tmp_path, changed(changed(JOB, 400, 2, "lr"), 450, 1.1))
    assert result.origin["phase"] == "optimizer" and abs(result.origin["step"] - 400) <= 1
    assert "from step 450 on, the target's loss" in result.findings[0].evidence["also"][0]


def test_a_rate_that_is_logged_one_step_later_is_the_same_schedule(tmp_path):
    bench = changed(JOB, 500, 0.1, "lr")
    assert compared(tmp_path, bench | {"lr": np.append(0, bench["lr"][:-1])}, bench).verdict == "match"


def test_a_slow_drift_is_traced_back(tmp_path):
    result = compared(tmp_path, nudged(JOB) | {"loss": JOB["loss"] * (1 + 1e-4 * np.maximum(np.arange(1000) - 400, 0))})
    assert 400 <= result.origin["step"] <= 440 and "gradually" in result.findings[0].message


def test_a_spike_in_both_runs_is_a_doubt_and_in_one_a_fault(tmp_path):
    def spiked(factor):
        return changed(changed(JOB, 500, factor), 503, 1 / factor)

    assert compared(tmp_path, nudged(spiked(1.6)), spiked(1.5)).verdict == "inconclusive"
    assert compared(tmp_path, nudged(spiked(1.6))).origin["step"] == 500


def test_the_gaps_are_those_of_the_values(tmp_path):
    gaps = compared(tmp_path, changed(changed(JOB, 501, 1.1), 1000, 2)).to_json()["gaps"]["loss"]
    assert (gaps["mean"], gaps["largest"]) == pytest.approx(((499 * 0.1 + 1.2) / 1000, 1.2))
    assert (gaps["points"], gaps["largest_step"]) == (1000, 1000)


def test_a_gap_within_the_tolerance_is_no_divergence(tmp_path):
    assert compared(tmp_path, changed(JOB, 400, 1.05), tolerance=0.06).verdict == "match"


def test_another_order_of_the_data_matches_with_a_warning(tmp_path):
    result = compared(tmp_path, writing.curves(1000, seed=1))
    assert (result.verdict, codes(result)) == ("match", ["start-differs"])


def test_a_job_that_counts_from_its_resume_is_lined_up(tmp_path):
    resumed = {metric: values[600:] for metric, values in nudged(JOB).items()}
    for offset in (None, 600):
        result = compared(tmp_path, resumed, offset=offset)
        assert (result.verdict, result.compared["offset"]) == ("match", 600)
    assert compared(tmp_path, resumed, offset=0).verdict == "diverged"
    evidence = compared(tmp_path, changed(resumed, 100, 1.1)).findings[0].evidence
    assert (evidence["record_steps"], evidence["bench_record_steps"]) == ("97-99", "697-699")


def test_a_smooth_curve_that_is_too_low_is_not_taken_for_a_resumed_one(tmp_path):
    smooth = JOB | {"loss": 10 * 0.998 ** np.arange(1000)}
    result = compared(tmp_path, changed(smooth, 1, 0.998**100), smooth)
    assert (result.verdict, result.compared["offset"]) == ("diverged", 0)


SHORT, LOST = {metric: values[:4] for metric, values in JOB.items()}, changed(JOB, 900, math.nan)
DOUBTS = {
    "too few points": (JOB, SHORT, "nothing-compared"),
    "NaN in both": (LOST, LOST, "non-finite"),
    "no training": (changed(JOB, 1, 0), changed(JOB, 1, 0), "nothing-trained"),
    "a small drift": (JOB, changed(JOB, 1, np.linspace(1, 1.015, 1000)), "curves-unclear"),
    "another norm throughout": (JOB, changed(JOB, 1, 8, "grad_norm"), "curves-unclear"),
    "another rate throughout": (JOB, changed(JOB, 1, 2, "lr"), "curves-unclear"),
    "too few digits": (*[JOB | {"loss": JOB["loss"].round()}] * 2, "curves-unclear"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_what_cannot_be_told_is_no_match(name, tmp_path):
    bench, target, code = DOUBTS[name]
    result = compared(tmp_path, target, bench)
    assert (result.verdict, codes(result)[0]) == ("inconclusive", code)


def test_logs_without_a_shared_step_are_inconclusive(tmp_path):
    result = trainprobe.compare(csv(tmp_path / "a", JOB), csv(tmp_path / "b", writing.curves(50, 1), first=5000))
    assert (result.verdict, codes(result)) == ("inconclusive", ["nothing-compared"])


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (["Traceback (most recent call last):", "RuntimeError: out of memory"], "job-failed"),
        (["step: 1001 loss: nan"], "non-finite"),
    ],
)
def test_a_job_that_ends_badly_after_the_shared_steps_is_no_match(lines, code, tmp_path):
    target = writing.saved(tmp_path / "b", ".log", [*writing.titan_lines(JOB), *lines])
    result = trainprobe.compare(csv(tmp_path / "a", JOB), target)
    assert (result.verdict, codes(result)[0]) == ("inconclusive", code)


def test_losses_that_turn_to_null_and_other_evaluations_are_no_match(tmp_path):
    def log(name, last, held):
        rows = [
            {"step": s, "loss": loss if s <= last else None, "eval_loss": held} for s, loss, *_ in writing.points(JOB)
        ]
        return writing.saved(tmp_path / name, ".jsonl", map(json.dumps, rows))

    assert codes(trainprobe.compare(log("a", 1000, 2.51), log("b", 500, 2.51)))[0] == "loss-missing"
    assert "evaluation losses" in trainprobe.compare(log("a", 1000, 2.51), log("b", 1000, 3.01)).findings[0].message


@pytest.mark.acceptance
def test_a_real_training_against_its_monitored_and_recorded_twins(tmp_path):
    plain = Job(steps=40, clip=1.0)
    curves = {"loss": np.array(plain.train()), "grad_norm": np.array(plain.norms), "lr": np.full(40, 3e-3)}
    log = writing.titan(tmp_path / "bench", curves)
    healthy = Job(steps=40, clip=1.0, at={0: nudge}).monitored(tmp_path / "healthy")
    result = trainprobe.compare(log, healthy)
    assert (result.verdict, result.compared["offset"], result.gaps["grad_norm"]["points"]) == ("match", 1, 40)
    faulty = Job(steps=40, clip=1.0, at={25: scale_result("head", 0.7)}).monitored(tmp_path / "faulty")
    steps = trainprobe.compare(log, faulty).origin["step"], trainprobe.compare(faulty, log).origin["step"]
    assert steps == (25, 26)
    assert cli("compare", log, faulty, "-o", tmp_path / "report")[1].count("--steps 23-25") == 2
    with trainprobe.record(tmp_path / "recorded", steps=0):
        Job(steps=40, clip=1.0).train()
    assert trainprobe.compare(log, tmp_path / "recorded").verdict == "match"


def test_the_screen_the_report_and_the_page(tmp_path):
    paths = csv(tmp_path / "a", JOB), writing.export(tmp_path / "b", changed(JOB, 500, 1.5), others={"x": JOB})
    paths = str(paths[0]), f"{paths[1]}#calm-sky-7"
    code, out, _ = cli("compare", *paths, "-o", tmp_path / "report")
    assert code == 1 and out.startswith("DIVERGED  the curves diverge at step 500")
    assert "trainprobe record -o target-steps497-499 --steps 497-499 -- TARGET_COMMAND" in out
    axis = next(line for line in out.splitlines() if "+--" in line)
    chart = [line for line in out.splitlines() if " |" in line][:10]
    apart = [column for line in chart for column, mark in enumerate(line) if mark == "t"]
    assert abs(min(apart) - axis.index("^")) <= 1
    assert "\n500,loss,," in (tmp_path / "report/curves.csv").read_text()
    assert json.loads((tmp_path / "report/result.json").read_text())["origin"]["step"] == 500
    assert cli("view", *paths, "--html", tmp_path / "page.html")[0] == 0
    site = Site(paths)
    assert site.ask("overview")["findings"][0]["step"] == 500
    assert site.ask("health")["curves"]["loss"]["bench"][1] == JOB["loss"].tolist()


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ([], "name a second one"),
        (["absent"], "absent does not exist"),
        (["."], "holds no TensorBoard events"),
        (["a.csv#other"], "no run or curve `other`"),
        (["a.csv", "--exact"], "leave --exact out"),
        (["a.csv", "--save-mapping", "m"], "leave the mapping out"),
        (["a.csv", "--by-token"], "needs recorded runs"),
        (["a.csv", "--offset", "5000"], "share no step"),
    ],
)
def test_a_bad_command_gets_one_line(words, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    csv(tmp_path / "a", JOB)
    code, _, err = cli("compare", "a.csv", *words)
    assert code == 2 and problem in err and err.count("\n") == 1


@quick
@given(st.integers(0, 2**32), st.integers(30, 3000), st.floats(0, 1.5e-3), st.floats(0.2, 0.9), st.floats(0.03, 3))
def test_noise_passes_and_a_jump_is_placed_at_its_row(seed, count, noise, place, shift):
    gaps, row = np.random.default_rng(seed).normal(0, noise, count), int(place * count)
    assert find_departure(gaps, 0.01, 0.02) is None
    found = find_departure(gaps - shift * (np.arange(count) >= row), 0.01, 0.02)
    assert found.is_certain and found.shift < 0 and abs(found.row - row) <= 1


@quick
@given(st.integers(1, 12), st.integers(1, 12))
def test_means_over_any_two_intervals_are_paired_exactly(one, other):
    rows = (zip(*writing.points(JOB, interval, is_mean=True), strict=True) for interval in (one, other))
    curves = [Curve("loss", np.array(steps), np.array(values)) for steps, values, *_ in rows]
    pairs = pairing.paired(*curves, pairing.Reading(0, (True, True)))
    if math.lcm(one, other) <= 50:
        assert len(pairs.steps) == 1000 // math.lcm(one, other) and pairs.bench == pytest.approx(pairs.target)
    assert np.median(np.abs(pairs.target / pairs.bench - 1)) < 0.02


@quick
@given(st.sampled_from([".2f", ".4f", ".2E", ".3E", ".4g"]), st.integers(-1, 2), st.integers(0, 99))
def test_the_rounding_that_is_inferred_covers_the_real_one(form, power, seed):
    values = writing.curves(300, seed)["loss"] * 10.0**power * 2
    printed = np.array([float(format(value, form)) for value in values])
    rounding = pairing.rounding_of(printed)
    assert (np.abs(printed - values) <= rounding + 1e-5 * values).all() and np.median(rounding / values) < 0.02


@pytest.mark.parametrize(("factor", "step"), [(1.003, 600), (0.992, 150), (1.0005, None)])
def test_a_small_gap_that_opens_at_once_between_close_curves(factor, step, tmp_path):
    result = compared(tmp_path, changed(JOB, step or 600, factor))
    assert (result.origin and result.origin["step"], result.verdict) == (step, "diverged" if step else "match")


def test_rounding_that_grows_to_the_same_size_is_no_step(tmp_path):
    gaps = np.minimum(1e-7 * 1.1 ** np.minimum(np.arange(1000), 200), 0.004)
    assert compared(tmp_path, JOB | {"loss": JOB["loss"] * (1 + gaps)}).verdict == "match"


def test_other_batches_after_a_few_means(tmp_path):
    loss = JOB["loss"] * np.exp(0.1 * np.random.default_rng(0).normal(size=1000) * (np.arange(1000) >= 110))
    paths = writing.megatron(tmp_path / "a", JOB, 10), writing.csv_of_means(tmp_path / "b", JOB | {"loss": loss}, 5)
    assert abs(trainprobe.compare(*paths).origin["step"] - 111) <= 20


# In percent, shaped after healthy mixtures of experts: bfloat16 against float32.
ROUTED = {
    "noise that grows": "-.01 0 .01 .02 -.1 .04 .04 .11 .1 .2 -1.45 -.06 -1.04 -.57 -.05 .24 -.14 .12",
    "over four points": "0 -.03 .03 -.01 -.11 -.17 .03 .03 .25 -.06 -.11 -.28 -1.44 -.87 -.46 -1.52 -.36 -.06",
    "one batch": "-.04 -.03 .45 .23 -.17 .01 -.19 .08 .35 .28 -.01 .14 .17 -.18 -.03 -.34 -.17 -.56 5.65 -.5 .03 .26",
}


@pytest.mark.parametrize("name", ROUTED)
def test_other_routing_is_a_doubt_and_hides_no_later_fault(name):
    early = np.array(ROUTED[name].split(), float) / 100
    gaps = np.append(early, np.random.default_rng(0).normal(0, 0.003, 100))
    assert not find_departure(gaps, 0.01, 0.02).is_certain
    found = find_departure(gaps + 0.05 * (np.arange(len(gaps)) >= 80), 0.01, 0.02)
    assert (found.is_certain, found.row) == (True, 80)


@pytest.mark.parametrize(("noise", "size"), [(1e-5, 0.015), (2e-3, 0.3)])
def test_one_point_far_beyond_the_noise_is_still_a_fault(noise, size):
    gaps = np.random.default_rng(0).normal(0, noise, 200) + size * (np.arange(200) == 80)
    assert find_departure(gaps, 0.01, 0.02)[:2] == (80, True)

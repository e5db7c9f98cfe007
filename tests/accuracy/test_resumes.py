"""Comparing a resumed job with the one that went on."""

import copy
import functools
import json
import shutil
import subprocess
import sys

import pytest
import torch

import trainprobe
from tests.accuracy.resuming import BROKEN, SAVED_AT, spoil, train, train_with_trainer
from tests.runs import ROOT, cli, codes, data, edit_json, fit, mlp, place

WAYS = ["record", "monitor"]


def collecting(way, run, first=0):
    return trainprobe.record(run, steps=f"{first}-{first + 1}") if way == "record" else trainprobe.monitor(run)


def parts(result):
    return [finding.evidence.get("part", finding.code) for finding in result.findings if finding.severity == "error"]


def check(result, broken, offset=SAVED_AT, also=()):
    assert parts(result) == ([BROKEN[broken], *also] if broken else []), result.findings
    assert (result.verdict, result.compared["offset"]) == ("diverged" if broken else "match", offset), result.findings


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The runs of the job that went on, and its checkpoint."""
    folder = tmp_path_factory.mktemp("unbroken")
    for way in WAYS:
        with collecting(way, folder / way, SAVED_AT):
            train(checkpoint := {})
    return folder, checkpoint


@pytest.mark.sampled(2)
@pytest.mark.parametrize("broken", [None, *BROKEN])
@pytest.mark.parametrize("way", WAYS)
def test_what_a_resume_has_not_restored_is_named(tmp_path, saved, way, broken):
    with collecting(way, tmp_path / "target"):
        train(saved[1], broken)
    check(trainprobe.compare(saved[0] / way, tmp_path / "target"), broken)
    check(trainprobe.compare(tmp_path / "target", saved[0] / way), broken, -SAVED_AT)


@pytest.fixture(scope="module")
def saved_by_trainer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    for way in WAYS:
        with collecting(way, folder / way, SAVED_AT):
            train_with_trainer(folder / "output")
    return folder


@pytest.mark.acceptance
@pytest.mark.parametrize("broken", [None, *BROKEN])
@pytest.mark.parametrize("way", WAYS)
def test_under_the_trainer_of_transformers(tmp_path, saved_by_trainer, way, broken):
    checkpoint = shutil.copytree(saved_by_trainer / f"output/checkpoint-{SAVED_AT}", tmp_path / "checkpoint")
    with collecting(way, tmp_path / "target"):
        train_with_trainer(tmp_path / "output", checkpoint, broken)
    # A loader that starts anew draws its seed after Trainer has restored the generators.
    also = ["generators"] * (broken == "data")
    check(trainprobe.compare(saved_by_trainer / way, tmp_path / "target"), broken, also=also)
    if way == "record" and not broken:
        assert trainprobe.compare(saved_by_trainer / way, tmp_path / "target", exact=True).verdict == "match"


@pytest.mark.sampled(3)
@pytest.mark.parametrize("broken", [None, "state", "data"])
@pytest.mark.parametrize("way", WAYS)
def test_an_optimizer_without_a_count_between_two_samples(tmp_path, way, broken):
    job = functools.partial(train, optimizer_class=functools.partial(torch.optim.SGD, momentum=0.9), saved_at=7)
    with collecting(way, tmp_path / "bench", 7):
        job(checkpoint := {})
    with collecting(way, tmp_path / "target"):
        job(checkpoint, broken)
    check(trainprobe.compare(tmp_path / "bench", tmp_path / "target"), broken, 7)


def test_the_command(tmp_path, saved):
    bench, target = saved[0] / "record", tmp_path / "target"
    with collecting("record", target):
        train(saved[1])
    code, screen, _ = cli("compare", bench, target, "--exact", "-o", tmp_path / "report")
    assert code == 0 and f"the target's step 0 is the benchmark's step {SAVED_AT}" in screen
    code, text, _ = cli("compare", bench, target, "--offset", SAVED_AT + 1, "--json")
    assert code == 1 and json.loads(text)["compared"]["offset"] == SAVED_AT + 1
    code, _, error = cli("compare", bench, target, "--offset", 500)
    assert code == 2 and error.count("\n") == 1 and "share no step" in error
    assert trainprobe.compare(bench, target, offset=0).verdict == "inconclusive"
    edit_json(target / "run.json", follow="leader")
    assert trainprobe.compare(bench, target).compared["offset"] == 0


def test_the_step_of_the_resume_was_not_recorded(tmp_path, saved):
    with collecting("record", tmp_path / "bench"):
        train({})
    with collecting("record", tmp_path / "target"):
        train(saved[1])
    result = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert (result.verdict, codes(result)[0]) == ("inconclusive", "resumed")
    assert f"--steps {SAVED_AT}-{SAVED_AT + 1}" in result.findings[0].advice


def test_weights_that_stand_still_are_no_resume(tmp_path):
    for name, steps in (("bench", "1-3"), ("target", "0-2")):
        with trainprobe.record(tmp_path / name, steps=steps):
            model = mlp()
            fit(model, 4, optimizer=torch.optim.Adam(model.parameters(), lr=0))
    result = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert (result.verdict, result.compared["offset"]) == ("match", 0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("lost", [None, "weights", "optimizer-state"])
@pytest.mark.parametrize("way", ["module", "monitor"])
def test_a_running_statistic_or_the_state_of_one_layer(tmp_path, way, lost):
    def job(name, steps):
        model = mlp(torch.nn.BatchNorm1d(32))
        optimizer, total = torch.optim.Adam(model.parameters(), 1e-2), torch.zeros(())
        if checkpoint:
            weights = {key: own for key, own in checkpoint[0].items() if lost != "weights" or "running" not in key}
            model.load_state_dict(weights, strict=False)
            checkpoint[1]["state"][0]["exp_avg_sq"] *= 1 + (lost == "optimizer-state")
            optimizer.load_state_dict(checkpoint[1])
        recording = functools.partial(trainprobe.record, steps=f"{len(steps) - 2}-", level=way)
        with (trainprobe.monitor if way == "monitor" else recording)(tmp_path / name):
            for step in steps:
                if step == SAVED_AT:
                    checkpoint[:] = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
                (loss := model(data(step)).square().mean()).backward()
                total += loss.detach()  # it begins anew, and that is no fault
                optimizer.step()
                optimizer.zero_grad()

    checkpoint = []
    job("bench", range(SAVED_AT + 2))
    job("target", range(SAVED_AT, SAVED_AT + 2))
    result = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert (result.verdict, parts(result)) == (("diverged", [lost]) if lost else ("match", [])), result.findings


@pytest.mark.acceptance
def test_what_one_of_two_ranks_gets_wrong(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher += ["--nproc-per-node", "2"]
    subprocess.run([*launcher, ROOT / "tests/jobs/resumed_ranks.py", tmp_path], check=True, timeout=300)
    for way in WAYS:
        check(trainprobe.compare(tmp_path / f"{way}-bench", tmp_path / f"{way}-healthy"), None)
        check(trainprobe.compare(tmp_path / f"{way}-bench", tmp_path / f"{way}-one-generator"), "generators")
    assert trainprobe.compare(tmp_path / "record-bench", tmp_path / "record-one-generator").origin["rank"] == 1
    assert trainprobe.compare(tmp_path / "record-bench", tmp_path / "record-healthy", exact=True).verdict == "match"
    result = trainprobe.compare(tmp_path / "record-bench", tmp_path / "record-flipped", exact=True)
    assert place(result, "rank", "step", "phase", "module") == (1, 0, "forward", "2")


@pytest.mark.acceptance
@pytest.mark.parametrize("broken", [None, "weights", "state", "count"])
def test_a_resume_with_other_micro_batches(tmp_path, broken):
    def job(name, steps, pieces):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        if checkpoint:
            spoil(checkpoint, broken, model.state_dict())
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
        with collecting("record", tmp_path / name, len(steps) - 2):
            for step in steps:
                if step == SAVED_AT:
                    checkpoint.update(copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
                for piece in data(step).chunk(pieces):
                    (model(piece).square().mean() / pieces).backward()
                optimizer.step()
                optimizer.zero_grad()

    checkpoint = {}
    job("bench", range(SAVED_AT + 2), 1)
    job("target", range(SAVED_AT, SAVED_AT + 2), 2)
    check(trainprobe.compare(tmp_path / "bench", tmp_path / "target"), broken)

"""`ConfigChecker` in a MindSpore job, and the configuration that `record` stores."""

import json
from functools import partial

import mindspore as ms
import pytest
from mindspore import nn, ops

from tests.mindspore import test_capture
from tests.mindspore.test_capture import JOBS, fit, network
from tests.runs import cli
from trainprobe import ConfigChecker, TrainprobeError
from trainprobe.api import config_checker
from trainprobe.collect.backends.mindspore import internals


@pytest.fixture
def collect(tmp_path):
    def run(name, job=fit, prepare=lambda: None, fmk="mindspore"):
        try:
            ConfigChecker.apply_patches("mindspore")
            model = network()
            prepare()
            ConfigChecker(model=model, output_zip_path=tmp_path / f"{name}.zip", fmk=fmk)
            run.losses = job(model)
        finally:
            config_checker._hooks["mindspore"].close()
        return tmp_path / f"{name}.zip"

    return run


def compare(folder, bench, other):
    code, out, _ = cli("config_check", "-c", bench, other, "-o", folder / "result", "--json")
    return code, {finding["code"]: finding["message"] for finding in reversed(json.loads(out)["findings"])}


@pytest.mark.parametrize("name", ["value-and-grad", "jit-step", "graph-mode-model-train"])
def test_equal_jobs_pass_and_train_as_before(name, collect, tmp_path):
    losses = JOBS[name](network())
    bench, other = collect("bench", JOBS[name]), collect("other", JOBS[name], fmk="")
    assert collect.losses == losses
    assert compare(tmp_path, bench, other) == (0, {})
    (config,) = (json.loads(path.read_text()) for path in (tmp_path / "result/bench").rglob("*0*.json"))
    assert [len(step["batch"]) > 0 for step in config["micro_steps"]] == [True] * 3
    assert list(config["micro_steps"][0]["weights"]) == ["first.weight", "first.bias", "last.weight", "last.bias"]
    assert {setting["name"]: setting["value"] for setting in config["settings"]}["optimizer.group0.lr"] == 0.1


def test_each_kind_of_difference_is_found(collect, tmp_path):
    def job(model):
        model.last.bias.set_data(model.last.bias + 1)
        return fit(model, nn.SGD(model.trainable_params(), 0.2))

    def prepare():
        ms.set_seed(5)
        ops.standard_normal((2,))

    code, found = compare(tmp_path, collect("bench"), collect("other", job, prepare))
    assert code == 1
    assert "last.bias" in found["weight-differs"] and "lr" in found["setting-differs"]
    assert "draws-differ" in found and "mindspore" in found["seed-differs"]


def test_the_generator_of_mint_counts_only_once_it_is_drawn_from(collect, tmp_path):
    def codes(offset):  # a draw moves the offset, and the CPU has no kernel for one
        states = [partial(internals.set_generator_state, {"_seed": seed, "_offset": offset}) for seed in (1, 2)]
        return compare(tmp_path, *(collect(str(n), prepare=state) for n, state in enumerate(states)))[1]

    assert "generator-differs" in codes(12)
    assert "generator-differs" not in codes(0)


def test_a_run_holds_its_configuration(record, tmp_path):
    bench, other = record(fit, network()), record(lambda m: fit(m, nn.SGD(m.trainable_params(), 0.1, 0.9)), network())
    code, found = compare(tmp_path, bench, other)
    assert code == 1 and "momentum" in found["setting-differs"]


def test_a_model_of_another_kind_is_refused(collect, tmp_path):
    with pytest.raises(TrainprobeError, match=r"model is a int; pass a mindspore\.nn\.Cell"):
        ConfigChecker(model=3, output_zip_path=tmp_path / "a.zip", fmk="mindspore")
    config_checker._hooks["mindspore"].close()


@pytest.mark.parametrize("name", ["jit-step", "graph-mode-model-train"])
def test_batches_are_compared_across_modes(name, collect, tmp_path, monkeypatch):
    eager, graph = collect("eager"), collect("graph", JOBS[name])
    assert "batch-differs" not in compare(tmp_path, eager, graph)[1] | compare(tmp_path, graph, eager)[1]
    monkeypatch.setattr(test_capture, "batch", lambda step, real=test_capture.batch: real(step + 1))
    assert "args.0 differs" in compare(tmp_path, eager, collect("other", JOBS[name]))[1]["batch-differs"]

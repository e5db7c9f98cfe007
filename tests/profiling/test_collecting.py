import gc
import json
import pathlib
import runpy
import sys
import threading
import time
import types

import fsspec
import pytest
import torch

import trainprobe
from tests.profiling.simulated import codes
from tests.runs import ROOT, Lambda, cli, data, fit, mlp, run_command
from trainprobe.collect.profile import profiler


def steps_of(run):
    return [row["step"] for row in trainprobe.analyze(run).tables["steps"]]


@pytest.mark.parametrize(
    "steps, count, expected",
    [("2-3", 6, [2, 3]), ("0-1", 4, [0, 1]), ("1,3-4", 6, [1, 3, 4]), ("2-9", 4, [2, 3]), ("all", 3, [0, 1, 2])],
)
def test_the_chosen_steps_are_profiled_and_training_is_the_same(tmp_path, steps, count, expected):
    threads, callbacks = threading.active_count(), list(gc.callbacks)
    with trainprobe.profile(tmp_path, steps=steps):
        losses = fit(mlp(torch.nn.Dropout()), count)
    assert losses == fit(mlp(torch.nn.Dropout()), count) and steps_of(tmp_path) == expected
    time.sleep(0.05)
    assert (threading.active_count(), gc.callbacks, torch.autograd._profiler_enabled()) == (threads, callbacks, False)


@pytest.mark.parametrize("has_older_optimizer", [False, True])
@pytest.mark.parametrize("evaluations", [0, 3])
def test_no_step_holds_the_search_for_the_models(tmp_path, monkeypatch, evaluations, has_older_optimizer):
    """It reads every Python object, which takes longer than many steps of a small job."""
    student, teacher, while_tracing, everything = mlp(), mlp(), [], gc.get_objects
    optimizer = torch.optim.SGD(student.parameters(), 0.1) if has_older_optimizer else None
    monkeypatch.setattr(gc, "get_objects", lambda: while_tracing.append(profiler.active) or everything())
    with trainprobe.profile(tmp_path, steps="all"):
        for step in range(evaluations):
            student(data(step))
        fit(student, 2, lambda model, x: (model(x) - teacher(x).detach()).square().mean(), optimizer)
    assert while_tracing and not any(while_tracing) and steps_of(tmp_path) == [0, 1]
    assert {"0", "model2.0"} <= {record.module for record in trainprobe.records(tmp_path, "operator")}


def test_a_model_that_is_built_in_a_profiled_step_has_its_paths(tmp_path):
    def loss_of(model, x):
        first, holder = model(x).sum(), torch.nn.ModuleDict({"late": mlp()})
        return first + holder["late"](x).sum()

    with trainprobe.profile(tmp_path, steps=0):
        fit(mlp(), 1, loss_of)
    assert "model2.late.0" in {record.module for record in trainprobe.records(tmp_path, "operator")}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(32, 32)

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.inner, x, use_reentrant=True).sin()


def test_operators_have_their_module_phase_and_line(tmp_path):
    with trainprobe.profile(tmp_path, steps=1):
        fit(mlp(Block()))
    records = [record for record in trainprobe.records(tmp_path, "operator") if record.step == 1]

    def places(name):
        return [(record.phase, record.module) for record in records if record.name == name]

    assert places("aten::linear") == [
        ("forward", "0"),
        ("forward", "1.inner"),
        ("forward", "2"),
        ("recompute", "1.inner"),
    ]
    assert places("AddmmBackward0") == [("backward", "2"), ("backward", "1.inner"), ("backward", "0")]
    assert set(places("aten::addcdiv_")) == {("optimizer", None)}
    sine = next(record for record in records if record.name == "SinBackward0")
    assert (sine.module, sine.file, sine.line) == ("1", __file__, Block.forward.__code__.co_firstlineno)


class SlowRows(torch.utils.data.Dataset):
    def __len__(self):
        return 99

    def __getitem__(self, index):
        time.sleep(0.1)
        return data(index)


def test_a_slow_loader_is_found_at_its_line(tmp_path):
    batches = iter(torch.utils.data.DataLoader(SlowRows()))
    with trainprobe.profile(tmp_path, steps="1-3"):
        fit(mlp(), 4, lambda model, _: model(next(batches)).sum())
    first = trainprobe.analyze(tmp_path).findings[0]
    assert (first.code, first.file, first.line) == (
        "starved-loader",
        __file__,
        SlowRows.__getitem__.__code__.co_firstlineno + 1,
    )


class SlowToFree:
    """Only the collector frees it, which then takes long however small the heap is."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.3)


def test_a_pause_of_the_collector_is_told_from_other_idle_time(tmp_path):
    with trainprobe.profile(tmp_path, steps=1):
        fit(mlp(Lambda(lambda x: (bool(SlowToFree()), gc.collect(), x)[2])), 2)
    assert trainprobe.analyze(tmp_path).findings[0].code == "gc-pauses"


def test_a_compiled_model_is_compiled_no_more_often(tmp_path):
    def compilations():
        torch._dynamo.reset()
        graphs = []
        losses = fit(torch.compile(mlp(), backend=lambda graph, inputs: graphs.append(graph) or graph), 5)
        return len(graphs), losses

    with trainprobe.profile(tmp_path, steps="2-3"):
        profiled = compilations()
    assert profiled == compilations() and "recompilation" not in codes(trainprobe.analyze(tmp_path))


def test_the_scripts_own_profiler_wins(tmp_path, capsys):
    model = mlp()
    with trainprobe.profile(tmp_path, steps="1-8"):
        fit(model, 3)
        with torch.profiler.profile() as own:
            fit(model, 2)
    assert sum(event.name == "aten::linear" for event in own.events()) == 4
    assert "the script has started its own profiler" in capsys.readouterr().err and steps_of(tmp_path) == [1, 2]


def test_a_wrong_option_of_the_vendors_does_not_stop_the_job(tmp_path, capsys, recorder_may_fail):
    with trainprobe.profile(tmp_path, steps=1, options={"no_such": 1}):
        assert fit(mlp()) == fit(mlp())
    assert "no_such" in capsys.readouterr().err


def test_ascends_options_reach_torch_npu(tmp_path, monkeypatch):
    """A stand-in with the interface of torch_npu.profiler."""
    calls = []

    class Profile:
        def __init__(self, **arguments):
            self.arguments = arguments
            calls.append(arguments["experimental_config"])

        def start(self):
            calls.append(self.arguments["schedule"](self.step_num).name)

        def step(self):
            self.step_num += 1
            self.start()

        def stop(self):
            calls.append(pathlib.Path(self.arguments["on_trace_ready"]).relative_to(tmp_path).as_posix())

    vendor = types.SimpleNamespace(
        profile=Profile,
        _ExperimentalConfig=dict,
        tensorboard_trace_handler=str,
        ProfilerAction=torch.profiler.ProfilerAction,
        ProfilerLevel=types.SimpleNamespace(Level2="two"),
        AiCMetrics=types.SimpleNamespace(MemoryUB="ub"),
    )
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(profiler=vendor))
    monkeypatch.setattr("trainprobe.devices.from_plugin", lambda: trainprobe.devices.by_type("npu"))
    with trainprobe.profile(tmp_path, steps="2-3", level=2, aic_metrics="memoryub", options={"l2_cache": True}):
        fit(mlp(), 5)
    options = {"profiler_level": "two", "aic_metrics": "ub", "l2_cache": True}
    assert calls == [options, "WARMUP", "RECORD", "RECORD_AND_SAVE", "NONE", "rank0/profile2"]


def test_a_profile_goes_to_a_url(tmp_path):
    with trainprobe.profile(url := f"memory://{tmp_path.name}", steps=1):
        fit(mlp())
    assert steps_of(url) == [1]
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_the_commands_end_to_end(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from tests.runs import fit, mlp\nfit(mlp(), 4)\nraise SystemExit(3)\n")
    words = ["--steps", "2-3", "--stacks", "--memory", "--option", "with_flops=True", script]
    done = run_command("profile", "-o", tmp_path / "run", *words, PYTHONPATH=str(ROOT))
    assert done.returncode == 3 and "profiled step 2-3 of rank 0" in done.stderr
    code, out, err = cli("analyze", tmp_path / "run", "--json")
    result = json.loads(out)
    assert code == any(finding["severity"] == "error" for finding in result["findings"]) and "A step takes" in err
    assert {row["module"] for row in result["modules"]} == {"0", "1", "2"}


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--level", "7"], "choose 0, 1 or 2"),
        (["--aic-metrics", "Pipes"], "PipeUtilization"),
        (["--level", "Level0", "--aic-metrics", "Memory"], "choose level 1 or 2"),
        (["--option", "with_flops"], "NAME=VALUE"),
    ],
)
def test_wrong_options_get_one_line(tmp_path, words, cause):
    code, _, err = cli("profile", "-o", tmp_path / "run", *words, "true")
    assert (code, err.count("\n")) == (2, 1) and cause in err and not (tmp_path / "run").exists()


def annotated(model, batch):
    trainprobe.mark('epoch "1"')
    with trainprobe.span("model"):
        return model(batch).sum()


def test_a_subscriber_gets_each_step_as_it_ends():
    seen, progress = [], []

    def loss_of(model, batch):
        progress.append(max((record.step for record in seen), default=None))
        return annotated(model, batch)

    with trainprobe.subscribe(seen.append, ["marker", "memory", "operator"], steps="1-"):
        losses = fit(mlp(), 4, loss_of)
    assert progress == [None, None, 1, 2] and losses == fit(mlp(), 4, annotated)
    step = [record for record in seen if record.step == 2]
    mark, span = (record for record in step if record.kind == "marker" and "Optimizer" not in record.name)
    linear = next(record for record in step if record.name == "aten::linear")
    assert (mark.name, span.name, linear.shapes) == ('epoch "1"', "model", "12,16;32,16;32")
    assert span.start_ns < linear.start_ns < span.start_ns + span.duration_ns
    assert 12 * 32 * 4 in [record.bytes for record in step if record.kind == "memory" and record.module == "0"]


def test_a_subscriber_that_fails_does_not_stop_the_job(capsys, recorder_may_fail):
    with trainprobe.subscribe(lambda record: 1 / 0):
        losses = fit(mlp())
    assert losses == fit(mlp()) and "ZeroDivisionError" in capsys.readouterr().err
    with pytest.raises(trainprobe.TrainprobeError, match="choose from operator"):
        trainprobe.records(".", "kernels")


def test_the_example_tool(tmp_path, capsys, monkeypatch):
    with trainprobe.profile(tmp_path, steps=1):
        fit(mlp())
    monkeypatch.setattr(sys, "argv", ["matmul_speed.py", str(tmp_path)])
    runpy.run_path(ROOT / "examples/matmul_speed.py", run_name="__main__")
    assert "12 x 16 x 32" in capsys.readouterr().out


def test_a_profile_of_format_version_1_opens():
    analysis = trainprobe.analyze(ROOT / "tests/store/version1/profile")
    assert [row["step"] for row in analysis.tables["steps"]] == [2]
    assert (analysis.findings[0].code, analysis.findings[0].line) == ("python-stall", 8)
    assert [row["module"] for row in analysis.tables["modules"]] == ["(model)"]

"""Each collector leaves training as it is, stays silent on a healthy job, and finds a planted problem."""

import contextlib
import functools
import gc
import importlib.util
import json
import math
import pathlib
import site
import socket
import subprocess
import sys

import torch

import trainprobe
from benchmarks.device_check.jobs import COLLECTORS, expect_match, expect_unchanged, recorded, train
from benchmarks.device_check.target import NotRun, expect
from tests.health.jobs import Decoder, findings, scale_gradient, scale_result, scale_weight


def changes_nothing(collector, target):
    job = functools.partial(train, target.device, 4, build=functools.partial(Decoder, 0.1), dtype=torch.float16)
    expect_unchanged(target, job, collector)


def record_matches(target):
    expect_match(recorded(target, train, "cpu"), recorded(target, train, target.device))


def record_finds_a_fault(target):
    def build():
        model = Decoder()
        model.blocks[1].norm2.eps = 1e-3
        return model

    comparison = trainprobe.compare(recorded(target, train, "cpu"), recorded(target, train, target.device, build=build))
    expect((comparison.origin or {}).get("module") == "blocks.1.norm2", comparison.findings)


def follower_matches(target):
    """With dropout on, and in bfloat16."""
    job = functools.partial(train, build=functools.partial(Decoder, 0.1), dtype=torch.bfloat16)
    with trainprobe.record(bench := target.path(), lead=True):
        job("cpu")
    with trainprobe.record(run := target.path(), follow=bench):
        job(target.device)
    expect_match(bench, run)


def overflow_is_silent(target):
    trace = trainprobe.overflow(recorded(target, train, target.device, dtype=torch.float16))
    expect((trace.verdict, trace.findings) == ("finite", []), trace.findings)


def overflow_finds(plant, target):
    run = recorded(target, train, target.device, at={1: plant}, dtype=torch.float16)
    trace = trainprobe.overflow(run)
    origin = trace.origin or {}
    expect((origin.get("step"), origin.get("module")) == (1, "blocks.1.mlp.0"), trace.findings)


def _monitored(target, **options):
    with trainprobe.monitor(run := target.path()):
        train(target.device, 32, **options)
    return findings(run)


def monitor_is_silent(dtype, target):
    found = _monitored(target, dtype=dtype)
    expect(not found, found)


def monitor_finds(code, step, module, plant, target):
    found = _monitored(target, at={step: plant}, dtype=torch.float16 if code == "gradient-spike" else None)
    expect(found and (found[0].code, found[0].step, found[0].module) == (code, step, module), found)


def memory_has_the_allocators_peak(target):
    train(target.device)  # libraries keep their workspaces
    gc.collect()
    target.module.reset_peak_memory_stats()
    with trainprobe.memory(run := target.path()):
        train(target.device)
    true_peak, report = target.module.max_memory_allocated(), trainprobe.explain_memory(run)
    remark = f"{report.peak['bytes']} bytes, and {true_peak} by the allocator"
    expect(math.isclose(report.peak["bytes"], true_peak, rel_tol=0.01), remark)
    expect(all(finding.code != "leak" for finding in report.findings), report.findings)
    return remark


def memory_finds_a_leak(target):
    kept = []

    def leak(model, _):
        model.blocks[1].mlp[0].register_forward_hook(lambda module, args, output: kept.append(output.detach()))

    with trainprobe.memory(run := target.path()):
        train(target.device, 12, at={0: leak})
    found = trainprobe.explain_memory(run).findings
    expect(found and (found[0].code, found[0].module) == ("leak", "blocks.1.mlp.0"), found)
    expect(found[0].evidence["bytes_per_step"] == kept[0].nbytes, found)


def profile_places(kind, target):
    if kind == "kernel" and target.is_simulated:
        raise NotRun("the simulated device has no timeline of kernels")
    with trainprobe.profile(run := target.path(), steps="2-3"):
        train(target.device, 5)
    steps = [row["step"] for row in trainprobe.analyze(run).tables["steps"]]
    expect(steps == [2, 3], f"The profile has the steps {steps}.")
    phases = {record.phase for record in trainprobe.records(run, kind) if record.module == "blocks.1.mlp.0"}
    expect(phases == {"forward", "backward"}, f"A linear layer has {kind}s in the phases {phases}.")


def _trainprobe(*words):
    command = [sys.executable, "-m", "trainprobe", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def config_check_finds_a_weight(target):
    def pack(device, change):
        path = target.path().with_suffix(".zip")

        def start(model, optimizer):
            change(model, optimizer)
            trainprobe.ConfigChecker(model, output_zip_path=path)

        train(device, 4, at={0: start})
        return path

    bench = pack("cpu", lambda *_: None)
    for factor, wanted in ((1.0, "pass"), (1.5, "error")):
        ours = pack(target.device, scale_weight("head.weight", factor))
        done = _trainprobe("config_check", "-c", bench, ours, "-o", target.path(), "--json")
        summary = json.loads(done.stdout)["summary"] if done.stdout else {}
        expect((summary.get("weights"), summary.get("dataset")) == (wanted, "pass"), done.stdout + done.stderr)


def launch_keeps_collectives_and_losses(target):
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(pathlib.Path(folder, "trainprobe.pth").exists() for folder in folders):
        raise NotRun("trainprobe is not installed in this environment; run `pip install .`")
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as server:
        port = server.getsockname()[1]
    logs, printed, script = target.path(), target.path(), pathlib.Path(__file__).parent.parent / "launched.py"
    options = ["--mode", "diagnosis", "--worker-num", 1, "--master-port", port, "--log-dir", logs]
    done = _trainprobe("launch", *options, "--engine", "torchrun", script, target.device, printed)
    output = done.stdout + done.stderr
    expect(done.returncode and "the planted failure" in output and "recorder stopped" not in output, output)
    record = json.loads((logs / "rank_0/record.json").read_text())
    expect([entry["op"] for entry in record["collectives"]] == ["all_reduce"] * 3, str(record["collectives"]))
    losses = [float(entry["loss"]) for entry in record["losses"]]
    expect(losses == json.loads(printed.read_text()), f"It has the losses {losses}, and not {printed.read_text()}.")


def trainer_has_the_cpus_losses(model, target):
    missing = [name for name in ("ml_dtypes", "pydantic", "tensorboard") if not importlib.util.find_spec(name)]
    if missing or not hasattr(torch, "accelerator"):
        raise NotRun('it needs the current release of PyTorch, and `pip install ".[train]"`')
    from tests.train.configs import tiny, write_corpus

    def losses(device):
        overrides = {"context.device_target": device, "training.steps": 4}
        return [
            step.loss for step in trainprobe.Trainer(tiny(corpus, target.path(), model), overrides=overrides).train()
        ]

    corpus = write_corpus(target.path())
    expected = losses("CPU")
    target.module.reset_peak_memory_stats()
    before = target.module.max_memory_allocated()
    found = losses("auto")
    expect(target.module.max_memory_allocated() > before, "The trainer did not use the device.")
    expect(all(math.isclose(*pair, rel_tol=1e-4) for pair in zip(found, expected, strict=True)), [found, expected])


_with = functools.partial
CHECKS = {
    **{f"{name}-changes-no-weight": _with(changes_nothing, collector) for name, collector in COLLECTORS.items()},
    "precheck-changes-no-weight": _with(changes_nothing, trainprobe.precheck),
    "record-matches-the-cpu": record_matches,
    "record-finds-another-epsilon": record_finds_a_fault,
    "a-follower-matches-the-cpu": follower_matches,
    "overflow-is-silent": overflow_is_silent,
    "overflow-finds-a-nan": _with(overflow_finds, scale_result("blocks.1.mlp.0", math.nan)),
    "overflow-finds-a-value-beyond-float16": _with(overflow_finds, scale_weight("blocks.1.mlp.0.bias", 1e7)),
    "monitor-is-silent-in-float32": _with(monitor_is_silent, None),
    "monitor-is-silent-in-float16": _with(monitor_is_silent, torch.float16),
    "monitor-finds-a-nan": _with(
        monitor_finds, "not-finite", 10, "blocks.1.key", scale_result("blocks.1.key", math.nan)
    ),
    "monitor-finds-a-gradient-spike": _with(
        monitor_finds, "gradient-spike", 27, "blocks.0.value", scale_gradient("blocks.0.value", 500, 1)
    ),
    "memory-has-the-allocators-peak": memory_has_the_allocators_peak,
    "memory-finds-a-leak": memory_finds_a_leak,
    "profile-places-operators": _with(profile_places, "operator"),
    "profile-places-kernels": _with(profile_places, "kernel"),
    "config-check-finds-a-changed-weight": config_check_finds_a_weight,
    "launch-keeps-collectives-and-losses": launch_keeps_collectives_and_losses,
    "trainer-has-the-cpus-losses": _with(trainer_has_the_cpus_losses, "llama"),
    "trainer-has-the-cpus-losses-with-experts": _with(trainer_has_the_cpus_losses, "moe"),
}

"""The collectors on training loops that others wrote: each alone, and all four together."""

import json
import os
import re
import subprocess
import sys

import pytest

import trainprobe
from tests.runs import ROOT, calls, cli, codes, place, steps
from tests.selfcheck import results
from trainprobe.analysis.monitor.analysis import analyse, open_monitored

PYTHON = ROOT / "build/stacks/bin/python"
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
COLLECTORS = {"monitor": ["--interval=2"], "memory": [], "profile": ["--steps=4-5"], "record": ["--steps=0-1"]}
STACKS = ["trainer", "lora", "lightning", "zero2", "zero3", "megatron"]


def run_stack(stack, *wrappers, **variables):
    """Each wrapper is the words of a trainprobe command, the innermost first."""
    python = sys.executable if stack == "trainer" else PYTHON
    words = [python, *TWO_RANKS * stack.startswith(("zero", "megatron", "lora")), ROOT / "tests/jobs/stacks.py", stack]
    for wrapper in (*[["migrate", "--run"]] * (stack == "megatron"), *wrappers):
        words = [python, "-m", "trainprobe", *wrapper, "--", *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": f"{PYTHON.parent}:{os.environ['PATH']}"} | variables
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0 and " stopped at step" not in done.stderr, done.stderr[-6000:]
    return done


def train(stack, folder, *collectors):
    """Returns each rank's checksum of its weights."""
    done = run_stack(stack, *([name, "-o", folder / name, *COLLECTORS[name]] for name in collectors))
    checksums = sorted(re.findall(r"weights \d \w+", done.stdout))
    assert checksums
    return checksums


def check_runs(folder):
    assert steps(folder / "record") == [0, 1]
    recorded = calls(folder / "record", 1)
    assert {"forward", "backward", "optimizer"} <= {call["phase"] for call in recorded}
    assert {call["micro_step"] for call in recorded} == {0, 1}
    assert any(re.search(r"layers\.1\.mlp", call["module"]) for call in recorded)
    assert trainprobe.overflow(folder / "record").verdict == "finite"

    health = analyse(open_monitored(folder / "monitor"), [])
    assert (health.steps, health.findings) == (12, []) and {"loss", "grad_norm"} <= set(health.curves)

    assert cli("analyze", folder / "profile", "--steps=4-5")[0] in (0, 1)

    memory = trainprobe.explain_memory(folder / "memory")
    assert not [finding for finding in memory.findings if finding.severity == "error"]
    assert {"parameter", "optimizer_state"} <= {row["kind"] for row in memory.to_json()["tables"]["kinds"]}


def test_four_collectors_share_a_job_of_the_trainer(tmp_path):
    train("trainer", tmp_path, *COLLECTORS)
    check_runs(tmp_path)
    for name in COLLECTORS:  # `compare` proposes to run this again
        command = json.loads((tmp_path / name / "run.json").read_text())["command"]
        assert command == [sys.executable, str(ROOT / "tests/jobs/stacks.py"), "trainer"]


@pytest.mark.acceptance
@pytest.mark.parametrize("stack", STACKS)
def test_each_collector_alone_and_all_together_change_no_bit(stack, tmp_path):
    plain = train(stack, tmp_path)
    for name in COLLECTORS:
        assert train(stack, tmp_path / "alone", name) == plain, name
    check_runs(tmp_path / "alone")
    assert train(stack, tmp_path / "together", *COLLECTORS) == plain
    check_runs(tmp_path / "together")
    comparison = trainprobe.compare(tmp_path / "alone/record", tmp_path / "together/record")
    assert comparison.verdict == "match", comparison.findings


@pytest.mark.acceptance
@pytest.mark.parametrize("stack", STACKS)
def test_the_monitor_is_silent_for_as_long_as_its_slowest_rule_needs(stack, tmp_path):
    run_stack(stack, ["monitor", "-o", tmp_path / "run"], STACK_STEPS="31")
    metrics = set()
    health = analyse(open_monitored(tmp_path / "run"), [lambda attempt, frames, whole: metrics.update(whole.metrics)])
    assert (health.steps, health.findings) == (31, []) and "attention.entropy" in metrics


@pytest.mark.acceptance
@pytest.mark.parametrize(("kind", "expected"), [("healthy", []), ("stale", ["rollout-not-updated"])])
def test_the_monitor_tells_a_stale_rollout_copy_from_grpos_reference(kind, expected, tmp_path):
    words = [PYTHON, "-m", "trainprobe", "monitor", "-o", tmp_path / "run", ROOT / "tests/jobs/grpo_longer.py", kind]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and " stopped at step" not in done.stderr, done.stderr[-6000:]
    health = analyse(open_monitored(tmp_path / "run"))
    assert (health.steps, codes(health)) == (31, expected), health.findings


@pytest.mark.acceptance
@pytest.mark.parametrize("stack", STACKS)
def test_the_self_check_is_silent(stack, tmp_path):
    assert "weights" not in run_stack(stack, ["selfcheck", "-o", tmp_path / "run"]).stdout.split()
    assert results.held(trainprobe.explain_selfcheck(tmp_path / "run")) >= {"repeat", "samples", "causal", "labels"}


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", ["healthy", "decoding"])
def test_the_self_check_of_trls_grpo_finds_only_a_wrong_decoding_kernel(kind, tmp_path):
    words = [PYTHON, "-m", "trainprobe", "selfcheck", "-o", tmp_path, "--", PYTHON, ROOT / "tests/jobs/grpo.py", kind]
    subprocess.run(words, capture_output=True, timeout=600)
    result = trainprobe.explain_selfcheck(tmp_path)
    if kind == "healthy":
        assert results.held(result) >= {"causal", "padding", "decoding", "derivatives"}
    else:
        assert results.fault(result)[:2] == ("decoding-differs", "model.layers.1.self_attn")


@pytest.mark.acceptance
@pytest.mark.parametrize("stack", STACKS)
def test_a_follower_with_another_seed_matches(stack, tmp_path):
    run_stack(stack, ["record", "-o", tmp_path / "bench", "--lead"])
    done = run_stack(stack, ["record", "-o", tmp_path / "target", "--follow", tmp_path / "bench"], STACK_SEED="1")
    comparison = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert comparison.verdict == "match" and "weights-replaced" in codes(comparison), comparison.findings[:3]
    assert "weights 0" not in done.stdout


@pytest.mark.acceptance
def test_trls_grpo_matches_itself_and_faults_in_its_other_passes_are_placed(tmp_path):
    def recorded(name, fault):
        words = [PYTHON, "-m", "trainprobe", "record", "-o", tmp_path / name, ROOT / "tests/jobs/grpo.py", fault]
        done = subprocess.run(words, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and " stopped at step" not in done.stderr, done.stderr[-6000:]
        return tmp_path / name

    bench = recorded("bench", "none")
    healthy = trainprobe.compare(bench, recorded("again", "none"))
    assert (healthy.verdict, codes(healthy)) == ("match", [])
    for fault, module in (("reference", "model2.model.layers.1.self_attn"), ("decoding", "model.layers.1.self_attn")):
        faulty = trainprobe.compare(bench, recorded(fault, fault))
        assert place(faulty, "phase", "step", "module") == ("forward", 0, module)
        assert faulty.findings[0].evidence["micro_step"] > 4


@pytest.mark.acceptance
def test_a_follower_of_trls_grpo_takes_the_sampled_tokens(tmp_path):
    def recorded(name, option, *arguments):
        job = ROOT / "tests/jobs/grpo.py"
        words = [PYTHON, "-m", "trainprobe", "record", "-o", tmp_path / name, option, job, *arguments]
        done = subprocess.run(words, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and " stopped at step" not in done.stderr, done.stderr[-6000:]
        return tmp_path / name

    bench = recorded("bench", "--lead", "none", "0")
    healthy = trainprobe.compare(bench, recorded("healthy", f"--follow={bench}", "none", "1"))
    assert healthy.verdict == "match", healthy.findings[:3]
    faulty = trainprobe.compare(bench, recorded("faulty", f"--follow={bench}", "decoding", "1"))
    assert place(faulty, "phase", "module") == ("forward", "model.layers.1.self_attn")


@pytest.mark.parametrize(
    ("outer", "inner", "cause"),
    [
        (["record"], ["precheck"], "inside another `record`"),
        (["record", "--steps=0-5"], ["profile"], "different --steps"),
        (["memory"], ["record", "--steps=all"], "give their --steps a last step"),
    ],
)
def test_collectors_that_cannot_share_a_job_say_so(tmp_path, capfd, outer, inner, cause):
    words = [sys.executable, "-m", "trainprobe", *inner, "-o", tmp_path / "b", "--", sys.executable, "-c", ""]
    assert cli(*outer, "-o", tmp_path / "a", "--", *words)[0] == 2
    assert cause in capfd.readouterr().err and not (tmp_path / "b").exists()

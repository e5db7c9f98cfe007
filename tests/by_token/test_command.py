"""The command: on TRL, between two runs, on several ranks, and with bad input."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

import trainprobe
from tests.by_token import cases, engine, jobs, variations
from tests.runs import ROOT, calls, cli, codes, fit, marker, mlp, run_command
from trainprobe.collect.backends.pytorch.record.by_token import tracer

STACKS = ROOT / "build/stacks/bin/python"
WITH_TESTS = {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])}
CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 64, "max_batch_tokens": 32},
}


def two_runs(record, change=lambda own: own):
    model = jobs.model_of(dtype=torch.bfloat16, layers=2)
    served = record(engine.serve, change(engine.Engine(model)), jobs.prompts_of(0))
    rollouts = record.result
    return served, record(jobs.Job(model, lambda *_: rollouts, jobs.packed))


def test_an_engines_run_against_a_trainers(record, tmp_path):
    runs = two_runs(record, cases.changed("blocks.1.attention", window=10))
    code, out, screen = cli("compare", *runs, "--by-token", "--json", "-o", tmp_path / "report")
    result = json.loads(out)
    assert (code, result["origin"]["module"], result["origin"]["token"]["index"]) == (1, cases.ATTENTION, 10)
    assert result["findings"][0]["evidence"]["generation_module"] == "blocks.1.attention"
    assert screen.startswith("DIVERGED") and "first at index 10" in screen and "in log-probability" in screen
    assert len((tmp_path / "report/tokens.csv").read_text().splitlines()) == 1 + len(result["tokens"]) == 51
    assert trainprobe.compare(*runs[::-1], by_token=True).origin == result["origin"]

    (part,) = runs[1].glob("rank0/tokens/*")
    part.write_bytes(part.read_bytes()[:-200])
    code, _, error = cli("compare", *runs, "--by-token")
    assert code == 2 and "0.parquet is damaged" in error and error.count("\n") == 1


def test_bad_input_gets_one_line(record, tmp_path):
    run = record(fit, mlp(), 1)
    torch.save({"weight": torch.ones(2)}, tmp_path / "model.pt")
    for words, says in [
        ([run, "--exact"], "takes no --exact"),
        ([run, run, "--offset", 1], "takes no --offset"),
        ([tmp_path / "model.pt"], "needs recorded runs"),
        ([tmp_path / "absent"], "does not exist"),
    ]:
        code, _, error = cli("compare", *words, "--by-token")
        assert code == 2 and says in error and error.count("\n") == 1
    for other in (run, ROOT / "tests/store/version1/bench"):
        code, screen, _ = cli("compare", other, "--by-token")
        assert code == 2 and screen.startswith("INCONCLUSIVE  no decoder-only language model generates")


@pytest.mark.acceptance
def test_two_runs_need_one_key(record, monkeypatch):
    served, trained = two_runs(record)
    assert trainprobe.compare(served, trained, by_token=True).verdict == "match"
    monkeypatch.setenv("TRAINPROBE_TOKEN_KEY", "another secret")
    result = trainprobe.compare(served, two_runs(record)[1], by_token=True)
    assert result.verdict == "inconclusive" and "TRAINPROBE_TOKEN_KEY" in result.findings[0].advice


@pytest.mark.acceptance
def test_a_partial_recording_is_no_match(record, monkeypatch):
    result = trainprobe.compare(record(jobs.Job(jobs.model_of()), level="module"), by_token=True)
    assert (result.verdict, result.findings[0].advice) == ("inconclusive", "Record it with --level api.")
    monkeypatch.setattr(tracer, "_FURTHER_PASSES", 3)
    result = trainprobe.compare(*two_runs(record), by_token=True)
    assert (result.verdict, result.findings[0].advice) == ("inconclusive", "Record it with --steps all.")


@pytest.mark.acceptance
def test_tokens_are_traced_beyond_the_budget_for_calls(record):
    run = record(variations.FAULTS["late softmax"][0](torch.float32), budget=100)
    assert marker(run)["unrecorded"]["passes"] == 5
    assert trainprobe.compare(run, by_token=True).findings[0].evidence["tokens"] == 20


@pytest.mark.acceptance
@pytest.mark.parametrize("generate", [jobs.generate, jobs.continuous])
@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_script_that_generates_before_it_has_an_optimizer(record, generate, has_gradients):
    def script():
        model = jobs.model_of()
        sequences = generate(model.eval(), jobs.prompts_of(0), temperature=0.7)
        with torch.set_grad_enabled(has_gradients):
            loss = jobs.loss_of(*jobs.packed(model, sequences), 0.7)
        return has_gradients and loss.backward()

    result = trainprobe.compare(record(script), by_token=True)
    assert (result.verdict, result.compared["trained"]) == ("match", result.compared["drawn"]), result.findings
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.acceptance
def test_a_compiled_trainer_is_no_match(record):
    def score(model, sequences):
        return jobs.right_padded(torch.compile(model, backend="eager"), sequences)

    job = jobs.Job(jobs.model_of(dtype=torch.bfloat16), score=score, engine=cases.eager)
    result = trainprobe.compare(record(job), by_token=True)
    assert (result.verdict, codes(result)) == ("inconclusive", ["nothing-comparable"]) and result.gap["mean"] < 0.02


@pytest.mark.acceptance
def test_the_printed_commands_settle_it(tmp_path):
    runs = [tmp_path / role for role in ("engine", "trainer")]
    for run in runs:
        job = ROOT / "tests/by_token/apart.py", run.name, tmp_path / "rollouts.json"
        assert run_command("record", "-o", run, *job, **WITH_TESTS).returncode == 0
    code, screen, _ = cli("compare", *runs, "--by-token")
    commands = [shlex.split(line.partition("trainprobe ")[2]) for line in screen.partition("  next ")[2].splitlines()]
    assert code == 2 and len(commands) == 2
    for words in commands:
        done = run_command(*words, **WITH_TESTS)
        assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("MATCH")


@pytest.mark.acceptance
@pytest.mark.parametrize("faulty", [1, None])
def test_each_rank_is_compared(tmp_path, faulty):
    job = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    done = run_command(
        "record", "-o", tmp_path / "run", "--", *job, ROOT / "tests/by_token/ranks.py", faulty, **WITH_TESTS
    )
    assert done.returncode == 0, done.stderr
    result = trainprobe.compare(tmp_path / "run", by_token=True)
    assert (result.compared["ranks"], result.verdict) == ([0, 1], "diverged" if faulty else "match")
    assert not faulty or (result.origin["rank"], result.origin["module"]) == (1, cases.ATTENTION)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("variant", "settings", "errors"),
    [
        ("none", {}, []),
        ("reference", {"bf16": True, "steps_per_generation": 4}, []),  # a reference model is not the policy
        ("lora", {"bf16": True, "temperature": 0.7, "steps_per_generation": 4}, []),
        ("none", CONTINUOUS, []),
        ("decoding", {}, ["wrong-result"]),
        ("none", {"top_p": 0.9, "temperature": 0.7}, ["sampling-differs"]),
        ("none", {"generation_kwargs": {"temperature": 0.8}}, ["sampling-differs"]),
    ],
)
def test_grpo_trainer(tmp_path, variant, settings, errors):
    job = STACKS, ROOT / "tests/jobs/grpo.py", variant, "0", json.dumps(settings)
    words = [STACKS, "-m", "trainprobe", "record", "-o", tmp_path / "run", "--", *job]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-4000:]
    result = trainprobe.compare(tmp_path / "run", by_token=True)
    assert (result.verdict, codes(result, "error")) == ("diverged" if errors else "match", errors), result.findings
    assert result.gap["tokens"] > 200 and calls(tmp_path / "run", phase="backward")
    assert variant != "decoding" or (result.origin["module"], result.origin["token"]["index"]) == (cases.ATTENTION, 11)

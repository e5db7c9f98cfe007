"""The command, on one process and on several ranks."""

import json
import sys

import pytest

from tests.runs import ROOT, cli, fit, mlp, run_command

JOB = ROOT / "tests/jobs/selfchecked.py"
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def checked(run, *words):
    done = run_command("selfcheck", "-o", run, "--json", "--", *words)
    assert "the script went on" not in done.stderr and "stopped" not in done.stderr, done.stderr
    return done, json.loads(done.stdout)


def statuses(result):
    return {own["name"]: own["status"] for own in result["checks"]}


def test_it_names_the_fault_and_leaves_the_old_checkpoint_alone(tmp_path):
    (checkpoint := tmp_path / "last.pt").write_text("an earlier job's")
    done, result = checked(tmp_path / "run", JOB, "alone", "mask-lost", checkpoint)
    assert (done.returncode, result["verdict"], result["origin"]["module"]) == (1, "diverged", "blocks.1.attention")
    assert result["origin"]["op"].endswith("scaled_dot_product_attention") and "FAIL  causal" in done.stderr
    assert checkpoint.read_text() == "an earlier job's"
    code, out, _ = cli("selfcheck", tmp_path / "run", "--json")
    assert (code, json.loads(out)) == (1, result)


@pytest.mark.acceptance
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor"])
def test_healthy_ranks_pass(tmp_path, layout):
    """Ranks with other kinds of batches make other passes, and must still stay in step."""
    options = "right accumulated" if layout == "tensor" else "left fused|packed fused"
    done, result = checked(tmp_path / "run", *TWO_RANKS, JOB, layout, options, tmp_path / "last.pt")
    assert (done.returncode, result["findings"], result["ranks"]) == (0, [], [0, 1])
    assert {statuses(result)[name] for name in ("repeat", "samples", "causal", "padding", "labels")} == {"passed"}
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.acceptance
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor"])
@pytest.mark.parametrize(
    ("options", "code", "rank"),
    [("right|right races", "not-repeatable", 1), ("packed|packed documents-ignored", "documents-leak", 1)],
)
def test_a_fault_on_one_rank_is_placed(tmp_path, layout, options, code, rank):
    _, result = checked(tmp_path / "run", *TWO_RANKS, JOB, layout, options)
    assert result["verdict"] == "diverged" and "not-checked" not in {
        f["code"] for f in result["findings"] if "finish" in f["message"]
    }
    assert (code, rank) in {(finding["code"], finding["rank"]) for finding in result["findings"]}


@pytest.mark.acceptance
@pytest.mark.parametrize("layout", ["data_parallel_shard", "tensor_parallel", "context_parallel", "pipeline_parallel"])
def test_the_trainer_passes_in_each_layout(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(ROOT)
    settings = ["--config=examples/pretrain.yaml", "--mode=1", f"--output_dir={tmp_path}", f"--parallelism.{layout}=2"]
    _, result = checked(tmp_path / "run", *TWO_RANKS, "run_mindformer.py", *settings)
    assert (result["verdict"], result["findings"], statuses(result)["causal"]) == ("match", [], "passed")


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        ([], "model.vocab_size=9000"),  # so large that the loss writes its gradient over the logits
        pytest.param([], "framework=mindspore training.local_batch_size=4", marks=pytest.mark.acceptance),
        *(
            pytest.param(TWO_RANKS, f"parallelism.{layout}_parallel=2", marks=pytest.mark.acceptance)
            for layout in ("expert", "tensor", "pipeline")
        ),
    ],
)
def test_deepseek_passes(tmp_path, monkeypatch, workers, settings):
    monkeypatch.chdir(ROOT)
    small = "model.num_hidden_layers=2 train_dataset.dataloader.config.seq_length=32 recompute.mode=full"
    words = f"--config=examples/deepseek.yaml --output_dir={tmp_path} {small} {settings}".split()
    _, result = checked(tmp_path / "run", *workers, "run_mindformer.py", *words)
    assert (result["verdict"], result["findings"], statuses(result)["causal"]) == ("match", [], "passed")
    assert statuses(result)["recomputed"] == "passed"


def test_a_rank_that_did_not_finish_makes_it_inconclusive(check, tmp_path):
    assert check(fit, mlp()).verdict == "match"
    (tmp_path / "run/rank0/selfcheck.json").unlink()
    code, out, _ = cli("selfcheck", tmp_path / "run")
    assert code == 2 and "INCONCLUSIVE" in out and "did not finish on rank 0" in out


def test_bad_input_gets_one_line(check, record, tmp_path):
    check(fit, mlp())
    (tmp_path / "run/rank0/selfcheck.json").write_text('{"outcomes": 3}')
    for words, cause in (
        ([], "name a command or a run"),
        (["missing"], "there is no run or command"),
        (["--steps", "0", "train.py"], "give 1 or more"),
        ([record(fit, mlp())], "holds no self-check"),
        ([tmp_path / "run"], "is damaged"),
        ([tmp_path / "run", "--steps", "3"], "is for checking a job"),
    ):
        code, _, err = cli("selfcheck", *words)
        assert code == 2 and cause in err and err.count("\n") == 1

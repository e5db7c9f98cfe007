"""The command, the root script, and the trainer as a job for the other tools."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainprobe
from tests.launch.jobs import WRAPPER, diagnose, eventually
from tests.runs import ROOT, cli
from tests.train.configs import LLAMA, SOURCE, parallel, tiny
from tests.train.ranks import on_ranks, train
from trainprobe.train.config.loading import Settings
from trainprobe.train.dry_run import estimate_memory
from trainprobe.train.plan import layout_for, read_config
from trainprobe.train.pytorch.decoder import Decoder


@pytest.fixture
def path(config, tmp_path):
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    return tmp_path / "train.yaml"


def losses(text):
    return re.findall(r"(?m)^step +\d+/\d+  loss (\S+)", text)


def test_the_command_and_the_class_are_one_path(path, tmp_path):
    flags = ["--mode", 1, "--run_mode", "train", "--use_parallel", "False", "--seed", "None"]
    code, out, _ = cli("train", "--config", path, *flags, "--output_dir", tmp_path / "other")
    history = trainprobe.Trainer(config=path).train()
    assert code == 0 and losses(out) == [f"{step.loss:#.9g}" for step in history]
    assert losses(cli("train", "--config", path, "--seed", 1, "--output_dir", tmp_path / "seeded")[1]) != losses(out)
    board = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    for name in ("loss", "grad_norm", "learning_rate", "tokens_per_second", "memory"):
        assert [event.value for event in board.Scalars(name)] == pytest.approx(
            [getattr(step, name) for step in history]
        )
    assert "has finished 10 steps already" in cli("train", "--config", path)[2]


@pytest.mark.parametrize("steps", [25, None])
@pytest.mark.acceptance
def test_the_example_learns_real_text(tmp_path, steps):
    words = [ROOT / "run_mindformer.py", "--config", ROOT / "examples/pretrain.yaml", "--mode", "1"]
    job = subprocess.run(
        [sys.executable, *words, f"training.steps={steps}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (job.returncode, job.stderr) == (0, "")
    first, *_, last = map(float, losses(job.stdout))
    assert first > 5.4 and last < (3.7 if steps else 2.7)


@pytest.mark.parametrize(
    ("damage", "words", "message"),
    [
        (lambda prefix: os.unlink(f"{prefix}.bin"), [], "data.bin does not exist"),
        (lambda prefix: os.unlink(f"{prefix}.idx"), [], "data.idx does not exist"),
        (lambda prefix: os.truncate(f"{prefix}.bin", 1000), [], "data.bin is truncated: it has 1,000 bytes"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 1000), [], "data.idx is truncated: it has 1,000 bytes"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 0), [], "data.idx is truncated"),
        (str, ["--model.vocab_size", 100], "holds token 100 in document"),
        (
            str,
            ["--parallelism.tensor_parallel", 3, "--parallelism.sequence_parallel", "false"],
            "tensor_parallel` 3 does not divide `model.num_attention_heads` 4",
        ),
        (str, ["--mode", 0], "graph mode is not supported"),
        (str, ["--run_mode", "predict"], "should be 'train'"),
        (str, ["--use_parallel", "false"], "there are 3 workers"),
        (str, ["--checkpoint.load_path", "nowhere"], "which holds no model"),
        (str, ["stray"], "cannot read 'stray'"),
    ],
)
def test_bad_input_is_one_line_before_any_rank_waits(path, corpus, tmp_path, monkeypatch, damage, words, message):
    for end in (".bin", ".idx"):
        shutil.copy(corpus + end, tmp_path / f"data{end}")
    damage(tmp_path / "data")
    monkeypatch.setenv("WORLD_SIZE", "3")
    data = [f"{SOURCE}.data_path={tmp_path}/data", "training.global_batch_size=6"]
    code, out, err = cli("train", "--config", path, *data, *words)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_a_loss_that_is_not_finite_is_never_saved(config, tmp_path):
    with pytest.raises(FloatingPointError, match="step 3"):
        trainprobe.Trainer(
            config, overrides={"lr_scheduler.learning_rate": 1e30, "checkpoint.save_interleaved_steps": 1}
        ).train()
    assert max(os.listdir(tmp_path / "out/checkpoints")) == "checkpoint-00000002"


def test_a_dry_run_needs_no_framework_and_no_data_and_writes_nothing(tmp_path):
    llama3_8b = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    model = LLAMA | llama3_8b | {"num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(tiny("absent", "out") | {"model": model}))
    script = "import sys; sys.modules['torch'] = None; from trainprobe.cli.main import main; sys.exit(main())"
    words = ["train", "--config", "a.yaml", "--dry-run", "--world-size", "8", "parallelism.pipeline_parallel=2"]
    out = subprocess.run(
        [sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert "8,030,261,248 weights" in out and "= 1 * 4 * 1 * 1 * 2 = 8" in out and "absent.idx does not exist" in out
    assert re.search(r"4-7 +16-31 +3.74 GiB +\S+ GiB +7.48 GiB", out)
    assert os.listdir(tmp_path) == ["a.yaml"]


@pytest.mark.parametrize("model", ["llama", "moe"])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(model):
    sizes = {"model": {"hidden_size": 128, "head_dim": 32, "intermediate_size": 384}, f"{SOURCE}.seq_length": 64}
    config, kept = read_config(Settings(tiny("corpus", "out", model), sizes)), {}
    decoder, tokens = Decoder(config.model, range(4)), torch.ones(2, 64, dtype=torch.long)
    weights = {
        torch.nn.init.normal_(parameter, std=0.02).untyped_storage().data_ptr() for parameter in decoder.parameters()
    }

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        decoder(tokens, torch.arange(64)[None], labels=tokens)
    real = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    assert estimate_memory(config, layout_for(config, 1), 0).activations == pytest.approx(real, rel=0.15)


def _record(config, run, overrides):
    with trainprobe.record(run, steps="0-1"):
        return [step.loss for step in trainprobe.Trainer(config, overrides=overrides).train()]


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("world", "layout"), [(1, ""), *((2, text) for text in ("", "ep=2", "tp=2", "pp=2", "cp=2", "cp=2 method=ulysses"))]
)
def test_it_can_be_recorded_and_compared_down_to_its_own_lines(corpus, tmp_path, world, layout):
    config, short = tiny(corpus, tmp_path / "out", "moe"), f"training.steps=2 training.global_batch_size=4 {layout}"

    def recorded(name, text=""):
        overrides = parallel(f"{short} {text}") | {"output_dir": tmp_path / f"{name}-out"}
        return on_ranks(world, _record, config, tmp_path / name, overrides)[0]

    assert recorded("a") == recorded("b") == [step.loss for step in train(config, world, parallel(short))]
    healthy = trainprobe.compare(tmp_path / "a", tmp_path / "b")
    assert healthy.verdict == "match", healthy.findings
    if layout == "pp=2":  # compare takes what a stage receives for its batch, and so blames that
        return
    recorded("c", "model.rms_norm_eps=1e-3")
    origin = trainprobe.compare(tmp_path / "a", tmp_path / "c").origin
    assert origin["module"] == "model.layers.0.input_layernorm" and origin["file"].endswith("pytorch/layers.py")


def test_the_launcher_passes_a_refusal_on(cluster, path):
    cluster.launch("--worker-num", 2, ROOT / "run_mindformer.py", "--config", path, "--model.vocab_size", 50).finish(2)
    [finding] = diagnose(cluster.logs)
    assert "refused its input" in finding["message"] and "outside the vocabulary of 50" in str(finding)


@pytest.mark.acceptance
def test_mindspore_transformers_own_command_on_eight_workers(cluster, corpus, tmp_path):
    source = {"seq_length": 4096, "split": "1, 0, 0", "eod": 1, "pad": -1, "data_path": ["1", corpus]}
    source |= {"create_attention_mask": False, "create_compressed_eod_mask": False}
    loader = {"type": "BlendedMegatronDatasetDataLoader", "datasets_type": "GPTDataset", "sizes": [1000, 0, 0]}
    loader |= {"column_names": ["input_ids", "labels", "loss_mask", "position_ids"], "shuffle": False, "config": source}
    config = {
        "model": LLAMA | {"num_hidden_layers": 1},
        "training": {"steps": 10, "local_batch_size": 1, "global_batch_size": 8, "seed": 42},
        "parallelism": {"data_parallel_shard": -1, "data_parallel_shard_strategy": "optim_grads_params"}
        | {f"{kind}_parallel": 1 for kind in ("tensor", "context", "pipeline", "expert")},
        "train_dataset": {"dataloader": loader, "drop_remainder": True, "num_parallel_workers": 8},
    }
    (tmp_path / "run_mindformer.py").symlink_to(ROOT / "run_mindformer.py")
    cluster.run(
        "bash",
        WRAPPER,
        f"run_mindformer.py \\\n--config {cluster.script(yaml.safe_dump(config), 'a.yaml')} \\\n--mode 1",
        8,
    ).finish(0)
    log = tmp_path / "output/msrun_log/worker_0.log"
    eventually(lambda: "trainprobe export" in log.read_text(), 900)
    expected = [step.loss for step in train(config, 1, {"output_dir": tmp_path / "alone"})]
    assert list(map(float, losses(log.read_text()))) == pytest.approx(expected, rel=1e-5)

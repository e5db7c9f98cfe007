"""The MindSpore back end, against PyTorch's."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

from tests.launch.jobs import WRAPPER
from tests.runs import ROOT
from tests.train.configs import SEPARATE_DOCUMENTS, SOURCE, parallel, tiny
from tests.train.ranks import train
from trainprobe import Trainer, TrainprobeError
from trainprobe.store.checkpoint import Checkpoint, newest_checkpoint, whole

MINDSPORE = {"framework": "mindspore"}
SMALL = {"model.num_hidden_layers": 2}
# Several blocks of queries, also on each of two ranks, in shards that `compare` can place.
LONG = {f"{SOURCE}.seq_length": 640, "training.steps": 3}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def trainings(cluster, workers, *configs):
    """In processes of their own: MindSpore's settings last as long as its process."""
    files = cluster.folder / "configs.json", cluster.folder / "results.json"
    files[0].write_text(json.dumps([(config, overrides | MINDSPORE) for config, overrides in configs]))
    job = ROOT / "tests/jobs/trainings.py", *files
    if workers == 1:
        running = cluster.run(sys.executable, *job).finish(0, 600)
    else:
        running = cluster.launch("--worker-num", workers, "--engine", "msrun", *job).finish(0, 1500)
    assert "ImportError" not in running.out + running.err
    return json.loads(files[1].read_text()), running.out


def losses(log):
    return [float(loss) for loss in re.findall(r"step +\d+/\d+  loss (\S+)", log)]


def assert_same_steps(expected, found):
    assert [step.step for step in expected] == [step["step"] for step in found]
    for name in ("loss", "grad_norm", "balance_loss", "mtp_loss"):
        assert [step[name] for step in found] == pytest.approx([getattr(step, name) for step in expected], abs=1e-5)


def assert_same_checkpoints(*configs):
    ours, theirs = (Checkpoint(newest_checkpoint(config["output_dir"])) for config in configs)
    assert ours.index.tensors.keys() == theirs.index.tensors.keys()
    for name, shape in ours.shapes().items():
        # Adam makes whole updates of the noise that is a key bias's gradient.
        own = [stored for stored in ours.index.tensors if stored.partition(":")[0] == name]
        for stored in own if not name.endswith("k_proj.bias") else ():
            a, b = (checkpoint.read(stored, whole(shape)) for checkpoint in (ours, theirs))
            assert np.linalg.norm(a - b) <= 1e-3 * np.linalg.norm(a), stored


def check(cluster, corpus, workers, cases):
    ours = [(tiny(corpus, cluster.folder / f"ms{n}", model), both | own) for n, (model, both, own) in enumerate(cases)]
    for number, ((model, both, _), found) in enumerate(zip(cases, trainings(cluster, workers, *ours)[0], strict=True)):
        reference = tiny(corpus, cluster.folder / f"pt{number}", model)
        assert_same_steps(train(reference, overrides=both), found)
        assert_same_checkpoints(reference, ours[number][0])


@pytest.mark.acceptance
def test_one_device_gives_pytorchs_steps(cluster, corpus):
    scaled = {"model.rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}
    cases = [
        ("tied", SMALL | SEPARATE_DOCUMENTS | scaled, {}),
        ("moe", SMALL | {"training.local_batch_size": 4}, {"recompute.mode": "full"}),
        ("deepseek+muon", SMALL | {"training.local_batch_size": 8}, {}),
        ("llama", SMALL | LONG, {}),
    ]
    check(cluster, corpus, 1, cases)


@pytest.mark.acceptance
def test_a_training_goes_from_one_back_end_to_the_other_and_back(cluster, corpus, capfd):
    validated = SMALL | {"train_dataset.dataloader.sizes": [200, 12, 0], "training.eval_interval": 6}
    expected = Trainer(tiny(corpus, cluster.folder / "whole"), overrides=validated).train()
    config, log = tiny(corpus, cluster.folder / "parts"), capfd.readouterr().out
    train(config, overrides=validated | {"training.steps": 3})
    (middle,), screen = trainings(cluster, 1, (config, validated | {"training.steps": 6}))
    assert_same_steps(expected[3:], middle + [vars(step) for step in train(config, overrides=validated)])
    ours, theirs = (float(re.search(r"validation +loss (\S+) after step 6", text)[1]) for text in (log, screen))
    assert theirs == pytest.approx(ours, abs=1e-4)


@pytest.mark.acceptance
def test_the_wrapper_starts_msrun_for_such_a_file(cluster, corpus):
    config = (
        tiny(corpus, cluster.folder / "out") | MINDSPORE | {"parallelism": {"data_parallel_shard_strategy": "no_shard"}}
    )
    config["model"]["num_hidden_layers"] = 1
    command = f"{ROOT / 'run_mindformer.py'} --config {cluster.script(yaml.safe_dump(config), 'job.yaml')} --mode 1"
    cluster.run("bash", WRAPPER, command, 2, cluster.port, cluster.logs, "True", 300).finish(0, 300)
    assert cluster.read("node_0.json")["engine"] == "msrun"
    expected = train(config, overrides={"framework": "pytorch", "output_dir": str(cluster.folder / "reference")})
    found = losses(cluster.read("worker_0.log"))
    assert found == pytest.approx([step.loss for step in expected], abs=1e-4)


@pytest.mark.acceptance
def test_msrun_itself_reports_a_healthy_job_as_healthy(cluster, config):
    path = cluster.script(yaml.safe_dump(config | MINDSPORE), "job.yaml")
    options = "--worker_num=2", "--local_worker_num=2", f"--master_port={cluster.port}", f"--log_dir={cluster.logs}"
    job = ROOT / "run_mindformer.py", "--config", path, "--training.steps", 2
    cluster.run("msrun", *options, "--join=True", *job).finish(0, 300)
    assert len(losses(cluster.read("worker_0.log"))) == 2


SELECTED = {"recompute.mode": "select", "recompute.select_module": {"self_attn": [0], "mlp": [1]}}
LAYOUTS = {
    2: [
        ("tied", {}, "reshard_after_forward_policy=always"),
        ("moe", {}, "strategy=optim_grads_params"),
        ("llama", SELECTED, "strategy=optim_grads"),
        ("tied", {}, "tp=2"),
        ("moe", {}, "tp=2 sequence_parallel=false enable_loss_parallel=false"),
        ("moe", SEPARATE_DOCUMENTS, "cp=2 strategy=no_shard"),
        ("qwen3", SEPARATE_DOCUMENTS, "cp=2 method=ulysses"),
        ("llama", SEPARATE_DOCUMENTS | LONG, "cp=2"),
        ("deepseek+muon", {}, "ep=2"),
        ("moonlight+muon", {}, "tp=2"),
        ("deepseek", {"recompute.mode": "full"}, "pp=2"),
        ("tied", {"model.num_hidden_layers": 4}, "pp=2 chunks=2"),
        ("moe", {}, "pp=2 schedule=gpipe"),
    ],
    4: [
        ("llama", {}, "shard=2 strategy=optim"),
        ("tied", {"recompute.mode": "full"}, "tp=2"),
        ("moe", {}, "tp=2 cp=2"),
        ("deepseek+muon", {}, "pp=2 ep=2"),
        ("moe+muon", {}, "tp=2 ep=2"),
        ("tied", {"model.num_hidden_layers": 4}, "pp=4"),
    ],
}


@pytest.mark.acceptance
@pytest.mark.parametrize("workers", LAYOUTS)
def test_each_layout_gives_the_steps_of_one_pytorch_process(workers, cluster, corpus):
    batch = SMALL | {"training.local_batch_size": 4 if workers == 2 else 2}
    check(cluster, corpus, workers, [(model, batch | both, parallel(own)) for model, both, own in LAYOUTS[workers]])


def test_a_pipeline_and_spread_experts_train(cluster, corpus):
    short = SMALL | {"training.steps": 2, "training.global_batch_size": 4, "recompute.mode": "full"}
    check(cluster, corpus, 2, [("deepseek", short, parallel(layout)) for layout in ("pp=2", "ep=2")])


@pytest.mark.acceptance
def test_ascends_operators_are_called_as_they_are_documented(cluster, corpus):
    short, fused = SMALL | {"training.steps": 3, "training.local_batch_size": 4}, "flash_attention_score,AdamW"
    cases = [
        ("deepseek", f"ep=2 as_on_ascend.={fused},GroupedMatmul,AllGather,AlltoAllV"),
        ("tied", f"tp=2 as_on_ascend.={fused},ReduceScatter"),
        ("llama", f"pp=2 as_on_ascend.={fused},Send,Receive"),
        ("moonlight", f"cp=2 as_on_ascend.={fused},AllGather"),
        ("qwen3+documents", f"cp=2 method=ulysses as_on_ascend.={fused},AlltoAllV"),
    ]
    check(cluster, corpus, 2, [(model, short, parallel(own)) for model, own in cases])


@pytest.mark.parametrize(
    ("variables", "framework", "refused"),
    [
        ({"WORLD_SIZE": "2"}, "mindspore", "torchrun started this job.*--engine msrun"),
        ({"MS_WORKER_NUM": "2"}, "pytorch", "msrun started this job.*set `framework` to mindspore"),
        ({"MS_WORKER_NUM": "2", "MS_ROLE": "MS_WORKER"}, "mindspore", "no rank; give each node its `--node_rank`"),
    ],
)
def test_a_wrong_start_is_refused(variables, framework, refused, config, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TrainprobeError, match=refused):
        Trainer(config, overrides={"framework": framework}).train()


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("setting", "refused"),
    [("model.compute_dtype=bfloat16", "CPU kernels lack"), ("context.device_target=Ascend", "runs on CPU")],
)
def test_what_the_cpu_build_lacks_gets_one_line(setting, refused, config, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config | MINDSPORE))
    words = sys.executable, ROOT / "run_mindformer.py", "--config", tmp_path / "job.yaml", setting
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 2 and refused in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


_FREEING = """
import mindspore as ms
from trainprobe.train.mindspore import collectives, layers, shards, world
with world._surviving_numpy_2():
    ms.Tensor([0.0]).reshape(1, 1)
for frees in (False, True):
    group, linear, sums = collectives.Group(1, 0, ""), layers.Linear(4, 5, False), []
    group.add_up = lambda x: sums.append(x.shape) or x
    shards.Gatherer(group).apply(linear, [shards.Sharded(linear, "weight", 5)], frees=frees)
    ms.grad(lambda x: linear(x).sum())(ms.ops.ones((2, 3, 4)))
    print(len(sums))
"""


def test_freed_weights_are_gathered_again_for_the_backward_pass():
    assert subprocess.run([sys.executable, "-c", _FREEING], capture_output=True, text=True).stdout.split() == ["1", "2"]

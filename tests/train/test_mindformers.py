"""Files of MindSpore Transformers: their keys, their data and its order, and the framework that they train on."""

import itertools
import os
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml

from tests.launch.jobs import WRAPPER
from tests.runs import ROOT, cli, edit_json
from tests.train.configs import SOURCE, parallel
from tests.train.mindrecords import deal, in_mindspore, write
from tests.train.ranks import figures, on_ranks, train
from tests.train.test_mindspore import losses
from tests.train.test_models import decoder_of
from tests.train.test_settings import read
from trainprobe import Trainer, TrainprobeError
from trainprobe.launch.engines import choose_engine
from trainprobe.store.checkpoint import newest_checkpoint
from trainprobe.train.plan import make_plan

LOADER = "train_dataset.dataloader"
THEIRS = """
checkpoint: {enable_save: False, async_save: True, load_path: "", no_load_optim: True, load_worker_number: 4}
context: {mode: 1, max_device_memory: 59GB}
training: {steps: 3, local_batch_size: 1, global_batch_size: 4, deterministic: True}
lr_scheduler: {type: ConstantWarmUpLR, learning_rate: 1.e-2}
parallelism: {expert_parallel_use_safe_tokens: True, pipeline_parallel_layers_per_stage: null}
recompute: {mode: full, full_recompute_layer: [0-3]}
monitor: {health_checkpoint: {global_norm_skip_time: 10}, train_state: {local_norm: "", local_loss: false}}
train_dataset:
  dataloader: {type: MindDataset, dataset_files: rows, column_names: [input_ids, labels, loss_mask, position_ids]}
  num_parallel_workers: 2
  use_distribute_dataset: true
model: {
  architectures: DeepseekV3ForCausalLM, vocab_size: 50, seq_length: 8, hidden_size: 16, intermediate_size: 24,
  num_hidden_layers: 2, num_attention_heads: 2, max_position_embeddings: 640, initializer_range: 0.1,
  multi_latent_attention: True, mla_qkv_concat: True, qk_layernorm: True, use_flash_attention: False,
  q_lora_rank: 12, kv_lora_rank: 8, qk_rope_head_dim: 4, qk_nope_head_dim: 4, v_head_dim: 6,
  position_embedding_type: yarn, rotary_scaling_factor: 20, beta_fast: 16, mscale: 1, mscale_all_dim: 1,
  first_k_dense_replace: 1, n_routed_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 8, n_group: 2,
  topk_group: 1, moe_shared_expert_intermediate_size: 1024, scoring_func: sigmoid, moe_grouped_gemm: True,
  moe_aux_loss_coeff: 0.001, compute_dtype: fp32, rotary_dtype: fp32, hidden_act: fusedswiglu
}
"""
ORDERS = list(itertools.product(("records", "generator"), (False, True), (1, 2)))


def rows(count):
    """As in its tests, the mask and the positions are any numbers. A row's first token is its number."""
    random = np.random.default_rng(0)
    names = "input_ids", "labels", "loss_mask", "position_ids"
    made = [dict(zip(names, random.integers(0, 50, (4, 8), np.int32), strict=True)) for _ in range(count)]
    for number, row in enumerate(made):
        row["input_ids"][0] = number
        row |= {"id": np.int64(number), "actual_seq_len": np.array([3, 8, 8], np.int32)}
    return made


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """The file, and the order in which MindSpore deals out its 13 rows."""
    folder = tmp_path_factory.mktemp("theirs")
    (folder / "rows").mkdir()
    (folder / "job.yaml").write_text(THEIRS)
    path = str(folder / "rows/a.mindrecord")
    dealing = [(deal, [path] if kind == "records" else 13, 42, shuffle, ranks, 1) for kind, shuffle, ranks in ORDERS]
    _, *orders = in_mindspore([(write, path, rows(13)), *dealing])
    return folder / "job.yaml", dict(zip(ORDERS, orders, strict=True))


def test_its_keys_mean_what_they_mean_there(theirs):
    model = read(theirs[0]).model
    assert model.rope_scaling.model_dump(exclude_unset=True) == {
        "rope_type": "yarn",
        "factor": 20,
        "original_max_position_embeddings": 640,
        "beta_fast": 16,
        "mscale": 1,
        "mscale_all_dim": 1,
    }
    assert model.attention_scale == pytest.approx((1 + 0.1 * np.log(20)) ** 2 / 8**0.5)
    assert (model.routed_scaling_factor, model.expert_layers, model.balance_weight) == (2.5, [1, 2], 0.002)
    assert read(theirs[0]).recomputed == {layer: {""} for layer in range(3)}


def test_what_is_turned_on_and_has_no_effect_gets_a_warning(theirs):
    assert "warning" not in cli("train", "--config", theirs[0], "--dry-run")[1]
    code, out, _ = cli("train", "--config", theirs[0], "--dry-run", "profiler.enable_profiling=true", "swap.enable=no")
    assert (code, out.count("warning")) == (0, 1) and "`trainprobe profile`" in out


def test_muon_says_that_it_does_not_clip_unless_the_file_asks_for_that(theirs):
    def plan(*more):
        return cli("train", "--config", theirs[0], "--dry-run", "optimizer.type=Muon", *more)[1]

    assert "qk_clip_enabled" in plan() and "warning" not in plan("optimizer.qk_clip_enabled=false")


@pytest.mark.acceptance
def test_other_files_or_another_order_are_refused_between_nodes_and_on_resuming(theirs, tmp_path):
    """The two files differ in one token, of a row that the check before training does not read."""
    first, second = rows(13) * 16, rows(13) * 16
    second[1] = second[1] | {"labels": (second[1]["labels"] + np.eye(8, dtype=np.int32)[0]) % 50}
    a, b = str(tmp_path / "a.mindrecord"), str(tmp_path / "b.mindrecord")
    in_mindspore([(write, a, first), (write, b, second)])

    def job(files, steps=1):
        saved = {"checkpoint.enable_save": True, "checkpoint.no_load_optim": False, "output_dir": tmp_path}
        return saved | {f"{LOADER}.dataset_files": files, "training.steps": steps}

    with pytest.raises(AssertionError, match="ranks 0 and 1 find different data"):
        on_ranks(2, train_as_rank, theirs[0], [job([a, b]), job([b, a])])
    Trainer(theirs[0], overrides=job([a, b])).train()
    for files in ([b, a], [a, a]):
        with pytest.raises(TrainprobeError, match="the content of data_path"):
            Trainer(theirs[0], overrides=job(files, 2)).train()
    assert len(Trainer(theirs[0], overrides=job([shutil.copy(a, f"{tmp_path}/c.mindrecord"), b], 2)).train()) == 1


def train_as_rank(config, overrides):
    Trainer(config, overrides=overrides[int(os.environ["RANK"])]).train()


@pytest.mark.parametrize(("kind", "shuffle", "ranks"), ORDERS)
def test_each_rank_gets_its_samples_in_the_same_order(theirs, config, kind, shuffle, ranks):
    both = {f"{LOADER}.shuffle": shuffle, "training.local_batch_size": 2, "training.global_batch_size": 8}
    if kind == "records":
        settings = read(theirs[0], both)
    else:
        settings = read(config, both | {f"{LOADER}.type": "BlendedMegatronDatasetDataLoader", f"{LOADER}.sizes": [13]})
    for rank, (epoch,) in enumerate(theirs[1][kind, shuffle, ranks]):
        plan = make_plan(settings, str(theirs[0].parent), rank, ranks)
        batches = plan.batches["training"]
        assert plan.experiment.data["seed"] == (42 if kind == "records" else 1234)
        # It drops an epoch's last, short micro-batch, and fills the step from the next epoch.
        expected = np.resize(epoch[: len(epoch) // 2 * 2], 40 // ranks)
        found = [batches.read(at)["input_ids"] for at in itertools.islice(batches.positions(plan.start.position), 5)]
        samples = [rows(13)[n]["input_ids"] if kind == "records" else batches.dataset[n][:-1] for n in expected]
        np.testing.assert_array_equal(np.concatenate(found), samples)


def test_a_training_keeps_the_order_in_which_it_began(config, tmp_path):
    expected = Trainer(config, overrides={"training.steps": 4, "output_dir": tmp_path / "whole"}).train()
    Trainer(config, overrides={"training.steps": 2}).train()
    edit_json(index := tmp_path / newest_checkpoint(config["output_dir"]) / "checkpoint.json")
    data = yaml.safe_load(index.read_text())["data"]
    edit_json(index, data={name: value for name, value in data.items() if name != "order"})  # as in earlier releases
    named = {"training.steps": 4, f"{LOADER}.type": "BlendedMegatronDatasetDataLoader"}
    assert figures(Trainer(config, overrides=named).train()) == figures(expected[2:])
    assert figures(Trainer(config, overrides=named | {"output_dir": tmp_path / "new"}).train()) != figures(expected)


@torch.no_grad()
def test_the_mask_weights_the_tokens_and_documents_are_kept_apart(theirs, tmp_path):
    config = yaml.safe_load(THEIRS) | {"output_dir": str(tmp_path)}
    columns = ["input_ids", "labels", "loss_mask", "actual_seq_len"]
    config["train_dataset"]["dataloader"] |= {"dataset_files": str(theirs[0].parent / "rows"), "column_names": columns}
    ids, labels, weights = (torch.tensor(np.array([row[name] for row in rows(4)])).long() for name in columns[:3])
    decoder = decoder_of(config)
    logits = torch.cat([decoder(part, torch.arange(part.shape[1])[None]) for part in ids.split([3, 5], 1)], 1)
    each = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    assert Trainer(config).train()[0].loss == pytest.approx(((each * weights).sum() / weights.sum()).item(), rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.vocab_size": 40}, r"`model.vocab_size` is 40, and row 0 of rows has the token 4\d"),
        ({"model.seq_length": 16}, "`model.seq_length` is 16, and row 0 of rows has 8 input_ids"),
        ({f"{LOADER}.dataset_files": "nowhere"}, "nowhere"),
        ({f"{LOADER}.column_names": ["input_ids", "text"]}, "name input_ids, labels and any of"),
        ({f"{SOURCE}.seq_length": 8, f"{SOURCE}.data_path": "a"}, "does not apply to MindDataset"),
        ({"training.global_batch_size": 16}, "gives 13 samples, fewer than one batch"),
    ],
)
def test_data_that_does_not_fit_is_refused(theirs, overrides, message):
    with pytest.raises(TrainprobeError, match=message):
        Trainer(theirs[0], overrides=overrides).train()


def test_the_script_of_that_name_chooses_mindspore_for_such_a_file(theirs):
    def engine(*words):
        return choose_engine([sys.executable, str(ROOT / "run_mindformer.py"), "--config", *map(str, words)], None)

    assert engine(theirs[0]) == "msrun"
    assert engine(theirs[0], "--framework", "pytorch") == engine(ROOT / "examples/pretrain.yaml") == "torchrun"


@pytest.mark.acceptance
def test_the_documents_commands_train_it_on_both_frameworks(theirs, cluster):
    expected = [step.loss for step in train(theirs[0], overrides={"output_dir": str(cluster.folder / "out")})]
    found = train(theirs[0], 2, parallel("tp=2") | {"output_dir": str(cluster.folder / "out")})
    assert [step.loss for step in found] == pytest.approx(expected, abs=1e-5)
    command = f"{ROOT / 'run_mindformer.py'} --config {theirs[0]} --mode 1 --output_dir {cluster.folder / 'out'}"
    alone = cluster.run(sys.executable, *command.split()).finish(0, 300).out
    assert "with MindSpore" in alone and losses(alone) == pytest.approx(expected, abs=1e-4)
    for more, engine in ((" --parallelism.tensor_parallel 2", "msrun"), (" --framework pytorch", "torchrun")):
        cluster.run("bash", WRAPPER, command + more, 2, cluster.port, cluster.logs, "True", 300).finish(0, 300)
        assert cluster.read("node_0.json")["engine"] == engine
        assert losses(cluster.read("worker_0.log")) == pytest.approx(expected, abs=1e-4)

"""Every layout trains as one process does."""

import functools
import itertools

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.train.configs import parallel, tiny
from tests.train.ranks import train
from trainprobe.store.checkpoint import Checkpoint, newest_checkpoint, whole

VALIDATED = {"train_dataset.dataloader.sizes": [200, 11, 0], "training.eval_interval": 5}
QUICK = [
    (2, "llama", ""),
    (4, "tied", "shard=2"),
    (2, "llama", "strategy=no_shard"),
    (2, "qwen3", "tp=2"),
    (2, "llama", "cp=2"),
    (2, "qwen3+documents", "cp=2 method=ulysses"),
    (2, "tied", "pp=2"),
    (2, "moe", "ep=2"),
    (4, "tied", "tp=2 pp=2"),
    (4, "deepseek+muon", "tp=2 ep=2"),
    (2, "moonlight", "pp=2"),
]
MORE = [
    (8, "tied", "tp=2 pp=2"),
    (8, "qwen3+documents", "tp=2 cp=2 strategy=optim_grads recompute.mode=full"),
    (4, "moe", "tp=2 ep=2 sequence_parallel=false enable_loss_parallel=false"),
    (8, "moe", "cp=2 pp=2 chunks=2 ep=2 strategy=optim"),
    (8, "llama", "training.local_batch_size=1"),
    (2, "llama", "strategy=optim"),
    (2, "llama", "strategy=optim_grads"),
    (2, "tied", "reshard_after_forward_policy=always optimizer.use_fused=false"),
    (2, "tied", "reshard_after_forward_policy=never"),
    (2, "llama", "shard=1"),
    (8, "tied", "shard=2 tp=2"),
    (2, "tied", "tp=2"),
    (2, "tied", "tp=2 sequence_parallel=false"),
    (2, "llama", "tp=2 enable_loss_parallel=false"),
    (4, "tied", "tp=2 strategy=no_shard"),
    (4, "llama+documents", "cp=4"),
    (4, "llama", "cp=4 method=ulysses"),
    (4, "qwen3", "cp=2 tp=2 method=ulysses"),
    (4, "tied", "pp=4"),
    (2, "llama", "pp=2 schedule=gpipe"),
    (2, "tied", "pp=2 chunks=2"),
    (4, "llama", "pp=4 training.local_batch_size=4"),
    (3, "llama", "pp=3"),
    (8, "tied", "pp=2 shard=2 reshard_after_forward_policy=always"),
    (8, "qwen3+documents", "tp=2 cp=2 pp=2"),
    (2, "moe", ""),
    (2, "moe", "tp=2"),
    (2, "moe", "tp=2 ep=2"),
    (4, "moe", "ep=4"),
    (8, "moe", "ep=2 training.local_batch_size=1"),
    (3, "moe", "training.local_batch_size=2 pp=3"),
    (4, "moe", "ep=2 strategy=no_shard"),
    (4, "moe", "shard=1 ep=2"),
    (8, "moe", "shard=2 tp=2 ep=4 recompute.mode=full"),
    (8, "moe", "pp=4 ep=2"),
    (8, "moe+documents", "tp=2 cp=2 pp=2 ep=4 recompute.mode=full"),
    (2, "deepseek", ""),
    (2, "deepseek", "tp=2"),
    (2, "moonlight", "tp=2 sequence_parallel=false enable_loss_parallel=false"),
    (2, "deepseek+documents", "cp=2"),
    (2, "moonlight", "cp=2 method=ulysses"),
    (2, "deepseek", "pp=2 chunks=2 recompute.mode=full"),
    (4, "deepseek", "ep=4"),
    (4, "moonlight+muon", "tp=2"),
    (4, "deepseek+muon", "shard=2"),
    (3, "deepseek+muon", "pp=3"),
    (8, "moe+muon", "training.local_batch_size=1"),
    (8, "tied+muon", "tp=2 cp=2"),
    (8, "deepseek+muon+documents", "tp=2 cp=2 pp=2 ep=4 recompute.mode=full"),
]


def outcome(corpus, folder, model, world, overrides):
    history = train(tiny(corpus, folder, model), world, VALIDATED | overrides)
    validated = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("validation_loss")
    checkpoint = Checkpoint(newest_checkpoint(str(folder)))
    return {
        "loss": [step.loss for step in history],
        "grad_norm": [step.grad_norm for step in history],
        "balance": [step.balance_loss or 0 for step in history],
        "mtp": [step.mtp_loss or 0 for step in history],
        "validation": [event.value for event in validated],
        "weights": {name: checkpoint.read(name, whole(shape)) for name, shape in checkpoint.shapes().items()},
    }


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    @functools.cache
    def run(model, dtype="float32"):
        overrides = {"training.local_batch_size": 8, "model.compute_dtype": dtype}
        return outcome(corpus, tmp_path_factory.mktemp("alone"), model, 1, overrides)

    return run


def worst(got, expected):
    assert len(got) == len(expected) > 0
    return np.max(np.abs(np.subtract(got, expected)) / np.maximum(np.abs(expected), 1e-30))


@pytest.mark.parametrize(
    ("world", "model", "layout"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.acceptance) for case in MORE)]
)
@pytest.mark.sampled(4)
def test_a_layout_gives_the_single_process_figures(corpus, tmp_path, alone, world, model, layout):
    got, expected = outcome(corpus, tmp_path, model, world, parallel(layout)), alone(model)
    assert len(got["loss"]) == 10 and got["loss"][-1] < got["loss"][0] - 0.1 and max(got["grad_norm"]) > 1
    errors = {name: worst(got[name], expected[name]) for name in ("loss", "grad_norm", "balance", "mtp", "validation")}
    assert max(errors.values()) < 1e-5, errors
    assert got["weights"].keys() == expected["weights"].keys()
    for name, values in expected["weights"].items():
        np.testing.assert_allclose(got["weights"][name], values, atol=2e-4, err_msg=name)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"recompute.mode": "full", "recompute.full_recompute_layer": ["1-2"]},
        {"recompute": {"mode": "select", "select_module": {"self_attention": ["0-3"], "mlp": [1, 3]}}},
    ],
    ids=["accumulation", "full", "select"],
)
def test_accumulation_and_recomputation_change_nothing(corpus, tmp_path, alone, overrides):
    got = outcome(corpus, tmp_path, "moe", 1, overrides)
    assert max(worst(got[name], alone("moe")[name]) for name in ("loss", "grad_norm", "balance")) < 1e-5


@pytest.mark.parametrize(
    ("world", "model", "layout"),
    [
        (1, "llama", ""),
        (4, "llama", "pp=2"),
        pytest.param(4, "tied", "tp=2 cp=2", marks=pytest.mark.acceptance),
        pytest.param(4, "deepseek+muon", "tp=2 ep=2", marks=pytest.mark.acceptance),
        pytest.param(2, "tied", "tp=2", marks=pytest.mark.acceptance),
        pytest.param(4, "moe", "ep=2 recompute.mode=full", marks=pytest.mark.acceptance),
    ],
)
def test_bfloat16_stays_near_float32_and_keeps_float32_weights(corpus, tmp_path, alone, world, model, layout):
    got = outcome(corpus, tmp_path, model, world, parallel(f"{layout} model.compute_dtype=bfloat16"))
    assert 1e-5 < worst(got["loss"], alone(model)["loss"]) < 1e-2
    assert all((values.view(np.uint32) & 0xFFFF).any() for values in got["weights"].values())


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("world", "model", "layout"), [(1, "deepseek", ""), (2, "moe", "ep=2 recompute.mode=full"), (2, "llama", "tp=2")]
)
def test_compiled_layers_give_the_same_steps(corpus, tmp_path, alone, world, model, layout):
    got = outcome(corpus, tmp_path, model, world, parallel(f"{layout} training.compile=true"))
    assert 0 < max(worst(got[name], alone(model)[name]) for name in ("loss", "grad_norm", "balance")) < 1e-5


def test_layers_can_be_placed_by_hand(corpus, tmp_path, alone):
    overrides = parallel("pp=2") | {"parallelism.pipeline_parallel_layers_per_stage": ["0", "1-3"]}
    got = outcome(corpus, tmp_path, "moe", 2, overrides)
    assert worst(got["grad_norm"], alone("moe")["grad_norm"]) < 1e-5
    files = {
        name: {p.file for p in pieces}
        for name, pieces in Checkpoint(newest_checkpoint(str(tmp_path))).index.tensors.items()
    }
    ranks = [files[f"model.layers.{layer}.input_layernorm.weight"] for layer in range(4)]
    assert [len(list(group)) for _, group in itertools.groupby(ranks)] == [1, 3]

"""The trainer's layouts, recorded, against one process and against each other."""

import collections
import functools
import itertools

import pytest

import trainprobe
from tests.runs import calls, codes, place
from tests.train.configs import SOURCE, parallel, tiny, write_corpus
from tests.train.faults import FAULTS, planted
from tests.train.ranks import on_ranks
from tests.train.test_layouts import MORE, QUICK
from tests.train.test_mindspore import LAYOUTS, SMALL, trainings
from trainprobe.train.pytorch import loop, parallelism, shards

ALWAYS = [(2, "qwen3", "tp=2"), (2, "tied", "pp=2")]


def forget_head_norms():
    real = shards.has_partial_gradient
    shards.has_partial_gradient = lambda name, options: real(name, options) and "k_norm" not in name


def start_each_stretch_at_zero():
    real = loop.Passes.inputs

    def inputs(self, batch):
        columns = real(self, batch)
        return columns | {"position_ids": columns["position_ids"] - columns["position_ids"][:, :1]}

    loop.Passes.inputs = inputs


def swap_heads_on_the_way_back():
    real = parallelism._ExchangedAttention._exchange

    def exchange(self, x, split, join):
        return real(self, x, split, join).roll(2 * (join == 2), 2)

    parallelism._ExchangedAttention._exchange = exchange


def _record(config, run, overrides, plant):
    if callable(plant):
        plant()
    with planted(plant if plant in FAULTS else None, "pytorch"), trainprobe.record(run, steps="0-1"):
        trainprobe.Trainer(config, overrides=overrides).train()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("trainer"), itertools.count()
    corpus = write_corpus(folder / "corpus")

    @functools.cache
    def record(world, model, layout="", plant=None):
        run, overrides = folder / f"run{next(numbers)}", parallel(f"training.steps=2 {layout}")
        on_ranks(world, _record, tiny(corpus, f"{run}-output", model), run, overrides, plant)
        return run

    return record


@pytest.mark.parametrize(
    ("world", "model", "layout"),
    [*ALWAYS, *(pytest.param(*case, marks=pytest.mark.acceptance) for case in QUICK + MORE if case not in ALWAYS)],
)
@pytest.mark.sampled(2)
def test_every_layout_matches_one_process(recorded, world, model, layout):
    # Settings that change the mathematics are the single process's too; it takes the whole batch at once.
    shared = [word for word in layout.split() if word.startswith(("model.", "optimizer.", "training.global"))]
    run = recorded(world, model, layout)
    comparison = trainprobe.compare(recorded(1, model, " ".join(["training.local_batch_size=8", *shared])), run)
    assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings
    counts = comparison.compared["layouts"]
    assert counts["activations"] - counts["set_aside"] > 300 and counts["gradients"] == counts["weights"] > 70
    assert [loss["target"] for loss in comparison.losses] == pytest.approx(
        [loss["bench"] for loss in comparison.losses]
    )
    assert trainprobe.compare(run).verdict == "match"


@pytest.mark.acceptance
def test_two_sharded_layouts_are_compared_by_their_whole_weights(recorded):
    assert trainprobe.compare(recorded(2, "llama", ""), recorded(2, "llama", "cp=2")).verdict == "match"


@pytest.mark.acceptance
@pytest.mark.parametrize("layout", ["", "pp=2", "tp=2 sequence_parallel=false"])
def test_tensor_parallelism_against_another_sharded_layout(recorded, layout):
    assert trainprobe.compare(recorded(2, "qwen3", layout), recorded(2, "qwen3", "tp=2")).verdict == "match"
    faulty = trainprobe.compare(recorded(2, "qwen3", layout), recorded(2, "qwen3", "tp=2", forget_head_norms))
    assert faulty.origin["module"] == "model.layers.3.self_attn.k_norm"


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("model", "layout", "plant", "expected"),
    [
        ("qwen3", "tp=2", forget_head_norms, ("communication", "model.layers.3.self_attn.k_norm", 0)),
        ("llama", "cp=2", start_each_stretch_at_zero, ("input", "", 1)),
        ("llama", "cp=2 method=ulysses", swap_heads_on_the_way_back, ("forward", "model.layers.0.self_attn.attend", 0)),
    ],
)
def test_a_bug_in_the_trainer_is_placed(recorded, model, layout, plant, expected):
    # Of a tensor that is cut along both axes, only norms are compared, and those name no rank.
    reference = recorded(1, model, "" if "cp=2" in layout else "training.local_batch_size=8")
    comparison = trainprobe.compare(reference, recorded(2, model, layout, plant))
    assert place(comparison, "phase", "module", "rank") == expected, comparison.findings


@pytest.mark.parametrize(("world", "layout"), [(1, "training.local_batch_size=8"), (2, "ep=2"), (2, "pp=2")])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sampled(24)
def test_a_fault_in_deepseek_is_placed_and_is_the_only_error(recorded, fault, world, layout):
    reference = recorded(1, "deepseek", "model.num_hidden_layers=2 training.local_batch_size=8", None)
    faulty = recorded(world, "deepseek", f"model.num_hidden_layers=2 {layout}", fault)
    comparison = trainprobe.compare(reference, faulty)
    assert place(comparison, "phase", "module") == ("forward", FAULTS[fault][0]), comparison.findings
    assert len(codes(comparison, "error")) == 1, comparison.findings


@pytest.mark.acceptance
def test_deepseek_is_compared_between_the_frameworks(recorded, cluster):
    short, corpus = "model.num_hidden_layers=2 training.local_batch_size=4", write_corpus(cluster.folder / "corpus")
    reference = recorded(1, "deepseek", short)

    def on_mindspore(workers, layout, faults):
        runs = {fault: cluster.folder / f"{workers} {fault}" for fault in faults}
        more = parallel(f"training.steps=2 {short} {layout}")
        jobs = [
            (tiny(corpus, f"{run}-output", "deepseek"), more | {"record": str(run), "plant": fault})
            for fault, run in runs.items()
        ]
        trainings(cluster, workers, *jobs)
        return runs

    alone = on_mindspore(1, "", [None, *FAULTS])
    staged = on_mindspore(2, "pp=2", [None, "pairs not interleaved", "groups ignored", "shared gate and up swapped"])
    for bench, targets in ((reference, alone), (reference, staged), (staged[None], staged)):
        for fault, run in targets.items():
            comparison = trainprobe.compare(bench, run)
            if fault is None:
                assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings
            else:
                assert place(comparison, "phase", "module") == ("forward", FAULTS[fault][0]), comparison.findings
                assert not {"input-differs", "wrong-result"} & {*codes(comparison)}, comparison.findings
    assert trainprobe.compare(staged[None]).verdict == "match"


@pytest.mark.acceptance
def test_a_loss_that_overwrites_its_logits_is_compared(recorded, cluster):
    large = "model.num_hidden_layers=2 model.vocab_size=12000 training.local_batch_size=4"
    config, run = (
        tiny(write_corpus(cluster.folder / "corpus"), cluster.folder / "out", "deepseek"),
        cluster.folder / "run",
    )
    trainings(cluster, 1, (config, parallel(f"training.steps=2 {large}") | {"record": str(run)}))
    for other in (run, recorded(2, "deepseek", f"{large} tp=2"), recorded(2, "deepseek", f"{large} ep=2")):
        comparison = trainprobe.compare(recorded(1, "deepseek", large), other)
        assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("world", "model", "layout"),
    [
        (2, "deepseek", ""),
        (2, "deepseek", "ep=2"),
        (2, "moe", "cp=2"),
        (4, "llama", "pp=2 reshard_after_forward_policy=always"),
    ],
)
def test_a_sharded_layer_is_recomputed_once_and_matched(recorded, world, model, layout):
    run = recorded(world, model, f"model.num_hidden_layers=2 recompute.mode=full {layout}")
    for step in (0, 1):
        rows = calls(run, step)
        repeats = collections.Counter(row["forward"] for row in rows if row["phase"] == "recompute")
        # A recomputation stops in the last call that saves a tensor, which is `down_proj` or a norm.
        wanted = [
            index
            for index, row in enumerate(rows)
            if (row["phase"], row["kind"]) == ("forward", "api")
            and row["module"].startswith("model.layers.")
            and row["op"].endswith(("linear", "stack", "div", "attention"))
            and not row["module"].endswith("down_proj")
        ]
        assert len(wanted) > 10 and [index for index in wanted if repeats[index] != 1] == []
    comparison = trainprobe.compare(recorded(1, model, "model.num_hidden_layers=2 training.local_batch_size=8"), run)
    assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings


def test_a_figure_that_is_only_logged_is_no_batch(recorded):
    """The balancing loss is gathered in the backward pass, and summed after it."""
    small = "model.num_hidden_layers=2 training.local_batch_size=8"
    comparison = trainprobe.compare(
        *(recorded(1, "deepseek", small, fault) for fault in (None, "latent norm's epsilon"))
    )
    assert codes(comparison, "error") == ["argument-differs"]


def test_an_error_is_followed_back_through_a_pipeline(recorded):
    comparison = trainprobe.compare(recorded(2, "tied", "pp=2"), recorded(2, "tied", "pp=2 model.rms_norm_eps=1e-3"))
    assert place(comparison, "rank", "module") == (0, "model.layers.0.input_layernorm")
    assert codes(comparison, "error") == ["argument-differs"]


@pytest.mark.parametrize("layout", ["", pytest.param("cp=2", marks=pytest.mark.acceptance)])
def test_large_positions_excuse_no_other_rotation(recorded, layout):
    long = f"model.num_hidden_layers=2 {SOURCE}.seq_length=604"
    reference = recorded(1, "llama", f"{long} training.local_batch_size=8")
    comparison = trainprobe.compare(reference, recorded(2, "llama", f"{long} {layout} model.rope_theta=500"))
    assert place(comparison, "phase", "module") == ("forward", "model"), comparison.findings


@pytest.mark.acceptance
@pytest.mark.parametrize("workers", LAYOUTS)
def test_every_layout_on_mindspore_matches_one_process(workers, cluster):
    corpus, short = (
        write_corpus(cluster.folder / "corpus"),
        SMALL | {"training.steps": 2, "training.global_batch_size": 4},
    )
    for name, count in (("one", 1), ("many", workers)):
        jobs = [
            (
                tiny(corpus, cluster.folder / f"output-{name}{number}", model),
                short
                | both
                | (parallel(own) if count > 1 else {})
                | {"record": str(cluster.folder / f"{name}{number}")},
            )
            for number, (model, both, own) in enumerate(LAYOUTS[workers])
        ]
        trainings(
            cluster,
            count,
            *((config, more | {"training.local_batch_size": 1 if count > 1 else 4}) for config, more in jobs),
        )
    for number in range(len(jobs)):
        comparison = trainprobe.compare(cluster.folder / f"one{number}", cluster.folder / f"many{number}")
        assert comparison.verdict == "match" and comparison.compared["layouts"]["activations"] > 100, (
            comparison.findings
        )

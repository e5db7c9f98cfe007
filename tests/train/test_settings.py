"""The YAML file, and the layout that follows from it."""

import contextlib
import json
import math
import re

import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import ROOT, cli
from tests.train.configs import LLAMA, SOURCE, parallel, tiny
from trainprobe import Trainer, TrainprobeError
from trainprobe.train.config.loading import KEYS, Settings, parse_overrides
from trainprobe.train.config.schedule import Schedule
from trainprobe.train.plan import layout_for, read_config

TEXT = yaml.safe_dump(tiny("corpus", "out"), sort_keys=False)


def read(config, overrides=None):
    return read_config(Settings(config, overrides or {}))


def layout(world, text="", model="llama"):
    return layout_for(read(tiny("corpus", "out", model), parallel(text)), world)


def refusal(work, *arguments):
    with pytest.raises(TrainprobeError) as caught:
        work(*arguments)
    assert all("; " in line for line in str(caught.value).splitlines())
    return str(caught.value)


@pytest.mark.parametrize(
    ("added", "line", "message"),
    [
        ("paralelism:\n  tensor_parallel: 2", 1, "`paralelism` is not a setting; did you mean `parallelism`?"),
        ("parallelism:\n\n  tensor_paralel: 2", 3, "did you mean `parallelism.tensor_parallel`?"),
        ("checkpoint:\n  steps: 2", 2, "did you mean `training.steps`?"),
        (
            "parallelism:\n  tensor_parallel: two",
            2,
            "`parallelism.tensor_parallel` is two, and should be a valid integer",
        ),
        ("parallelism:\n  tensor_parallel: true", 2, "should be a number"),
        ("parallelism:\n  data_parallel_shard: 0", 2, "should be 1 or more, or -1"),
        ("parallelism:\n  data_parallel_shard_strategy: zero", 2, "should be 'no_shard', 'optim',"),
        ("parallelism:\n  disable_gradient_division: no", 2, "is not supported with this value; set it to true"),
        ("parallelism:\n  hash_layers: 2", 2, "is not a setting; remove it"),
        ("parallelism: 4", 1, "`parallelism` is a section"),
        ("callbacks:\n  - type: MFLossMonitor", 1, "`callbacks` is not supported"),
        ("recompute:\n  mode: full\n  full_recompute_layer:\n  - 4-2", 3, "rising ranges"),
        ("recompute:\n  mode: select", 1, "select_module` and `mode: select` need each other"),
        ("recompute:\n  full_recompute_layer: [0]", 1, "`recompute.mode` is missing"),
        ("lr: 0.1", 1, "did you mean `lr_scheduler.learning_rate`?"),
        ("framework: jax", 1, "`framework` is jax, and should be 'pytorch' or 'mindspore'"),
        ("mode: 0", 1, "graph mode is not supported"),
        ("seed: !!python/object/apply:os.getpid []", 1, "`seed` is []"),
        ("seed: 1\nseed: 2", 2, "`seed` is set on line 1 too"),
    ],
)
def test_an_error_gives_the_key_the_line_and_a_remedy(tmp_path, added, line, message):
    (tmp_path / "a.yaml").write_text(f"{added}\n{TEXT}")
    said = refusal(Trainer, tmp_path / "a.yaml")
    assert said.startswith(f"{tmp_path}/a.yaml:{line}: ") and message in said and "\n" not in said


def test_all_errors_come_in_one_run_and_none_follows_from_another(tmp_path):
    mistakes = {
        "steps: 10": ("steps: many", "`training.steps` is many"),
        "num_key_value_heads: 2": ("num_key_value_heads: 3", "does not divide the 4 heads"),
        "initializer_range: 0.1": ("initializer_range: -1\n  qk_layernorm: true", "`model.initializer_range` is -1"),
        "seq_length: 16": ("seq_lenght: 16", "did you mean `train_dataset.dataloader.config.seq_length`"),
        "warmup_steps: 2": ("power: 2", "does not apply to CosineWithWarmUpLR"),
        "weight_decay: 0.1": ("amsgrad: true\n  betas: [x, y]", "`optimizer.amsgrad` is not supported"),
    }
    text = TEXT
    for right, (wrong, _) in mistakes.items():
        text = text.replace(f" {right}\n", f" {wrong}\n", 1)
    (tmp_path / "a.yaml").write_text(text)
    code, out, error = cli("train", "--config", tmp_path / "a.yaml", "--json")
    expected = [*(message for _, message in mistakes.values()), "is always false in llama", "`optimizer.betas` is"]
    assert (code, error.count("\n"), len(json.loads(out)["findings"])) == (2, len(expected), len(expected)), error
    assert all(message in error for message in expected)
    assert len(refusal(layout, 3, "tp=3 training.global_batch_size=3").splitlines()) == 3
    assert len(refusal(read, tiny("corpus", "out"), {f"x{n}": 1 for n in range(5000)}).splitlines()) == 101


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_group": 3}, "does not split the 8 experts"),
        ({"topk_group": 5}, "is more than `n_group`"),
        ({"topk_group": 1}, "leaves 2 experts to choose from"),
        ({"n_routed_experts": 2}, "is more than the 2 experts"),
        ({"num_key_value_heads": 2}, "has its own keys"),
        ({"qk_rope_head_dim": 3}, "needs an even size"),
        ({"scoring_func": "softmax"}, "is always sigmoid in deepseek_v3"),
        ({"mlp_only_layers": [0]}, "set `model_type` to qwen3_moe"),
        ({"rope_theta": 1}, "too small for YaRN"),
    ],
)
def test_a_deepseek_that_cannot_be_built_is_refused(overrides, message):
    said = refusal(read, tiny("corpus", "out", "deepseek"), {"model": overrides})
    assert message in said and "\n" not in said


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.num_key_value_heads": 3}, "does not divide the 4 heads"),
        ({"model.num_experts": 8}, "set `model_type` to qwen3_moe"),
        ({"model.model_type": "qwen3_moe"}, "num_experts` is needed"),
        ({"model.seq_length": 32}, "differs from the data set's 16"),
        ({"model.attention_dropout": 0.1}, "set it to 0"),
        ({"model.rope_scaling": {"type": "linear"}}, "factor` is needed"),
        ({"optimizer.type": "Lion", "optimizer.momentum": 0.9}, "should be 'AdamW' or 'Muon'"),
        ({"optimizer.momentum": 0.9}, "applies only to Muon"),
        ({"training.compile": True, "framework": "mindspore"}, "is `torch.compile`"),
        ({"optimizer.betas": [0.9]}, "should have more items"),
        ({"optimizer.weight_decay_exclude": "linear_fc1"}, "matches no weight"),
        ({"lr_scheduler.power": 2}, "does not apply to CosineWithWarmUpLR"),
        ({"lr_scheduler.learning_rate": "nan"}, "finite"),
        ({"training.eval_interval": 2}, "needs validation samples"),
        ({"train_dataset.dataloader.sizes": [9, 0, 4]}, "no documents to the 4 test samples"),
        ({"train_dataset.dataloader.column_names": ["input_ids"]}, "write [input_ids, labels, loss_mask,"),
        ({f"{SOURCE}.data_path": ["1", "a", "b"]}, "has a weight that is missing"),
        ({f"{SOURCE}.split": "1, -1"}, "shares of training"),
        ({f"{SOURCE}.eod": -1}, "set `eod`"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(overrides, message):
    assert message in refusal(read, tiny("corpus", "out"), overrides)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: re.sub(r"(?m)^[ \w]+:|true|llama", lambda match: match[0].upper(), text).encode(),
        lambda text: (
            text.replace("steps: 10", "steps: 1e1").replace("0.003", "3.e-3").replace("9,1,0", "9; 1").encode()
        ),
        lambda text: (
            f"{text}parallelism:\n  cpu_offload: False\nswap:\n  enable: no\ncallbacks: []\nrecompute:\n".encode()
        ),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, resave):
    (tmp_path / "a.yaml").write_bytes(resave(TEXT))
    assert read(tmp_path / "a.yaml").model_dump() == read(tiny("corpus", "out")).model_dump()


def test_files_past_the_limits_are_refused(tmp_path):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text, message in ((bomb, "past the limit"), ("a: " + "[" * 5000, "past the limit"), ("", "holds no")):
        (tmp_path / "a.yaml").write_text(text)
        assert message in refusal(read, tmp_path / "a.yaml")


def test_an_override_mends_a_key_that_is_not_supported():
    config = tiny("corpus", "out") | {"model.params_dtype": "bfloat16", "training.rampup_batch_size": [2, 2, 8]}
    assert len(refusal(read, config).splitlines()) == 2
    mended = read(config, parse_overrides(["--model.params_dtype", "fp32", "--training.rampup_batch_size", "null"]))
    assert mended == read(tiny("corpus", "out"))


def test_overrides_win_and_none_falls_back():
    words = ["--training.steps", "3", "optimizer.betas=[0.5, 0.6]", "--seed=7", "--output-dir", "None"]
    words += ["--parallelism.data_parallel_shard", "-1", "--training.deterministic", "--recompute.mode", "None"]
    config = read(tiny("corpus", "out") | {"recompute": {"mode": "full"}}, parse_overrides(words))
    assert (config.training.steps, config.optimizer.betas, config.training.seed) == (3, (0.5, 0.6), 7)
    assert (config.output_dir, config.training.deterministic, config.recompute.mode) == ("out", True, "None")


SCALARS = st.sampled_from(["", "0", "-1", "2", "1e400", "x", "0-1", "1,2", True, None, 0.5, 10**30])


@given(
    st.dictionaries(
        st.sampled_from(KEYS),
        st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("mlp"), inner)),
        max_size=3,
    ),
    st.integers(1, 8),
    st.sampled_from(["moe", "deepseek+muon"]),
)
def test_any_value_is_taken_or_refused_and_never_crashes(overrides, world, model):
    try:
        assert layout_for(read(tiny("corpus", "out", model), overrides), world).world == world
    except TrainprobeError as error:
        assert "; " in str(error)


def test_every_key_is_documented():
    docs = (ROOT / "docs/train-settings.md").read_text() + (ROOT / "docs/train-data.md").read_text()
    assert not [key for key in KEYS if not re.search(rf"[`.]{key.rpartition('.')[2]}`", docs)]


@pytest.mark.parametrize(
    ("world", "text", "degrees", "micro_batches"),
    [
        (8, "training.local_batch_size=1", (1, 8, 1, 1, 1), 1),
        (4, "shard=2", (2, 2, 1, 1, 1), 1),  # replicas divide the batch too
        (4, "replicate=2 tp=2", (2, 1, 1, 2, 1), 2),
        (8, "tp=2 cp=2 pp=2 ep=4", (1, 1, 2, 2, 2), 4),
        (2, "shard=2 ep=2", (1, 2, 1, 1, 1), 2),
        (1, "tp=2 pp=2 use_parallel.=false", (1, 1, 1, 1, 1), 4),
    ],
)
def test_degrees_are_derived(world, text, degrees, micro_batches):
    derived = layout(world, text, "moe")
    assert (tuple(derived.degrees.values()), derived.micro_batches) == (degrees, micro_batches)


@pytest.mark.parametrize(
    ("world", "text", "message"),
    [
        (4, "tp=2 pp=4", "world_size 4: cp * tp * pp = 1 * 2 * 4 = 8"),
        (4, "tp=2 pp=4", "use pp=4 or tp=2 pp=2 or dp_shard=2 tp=2, or start a multiple of 8 workers"),
        (4, "replicate=1 shard=2", "or start 2 workers"),
        (4, "tp=4", "tensor_parallel` 4 does not divide `model.num_key_value_heads` 2; choose from 1, 2"),
        (3, "tp=3", "does not divide `model.num_attention_heads` 4"),
        (3, "", "8 is not a multiple of dp_replicate * dp_shard * local_batch_size = 1 * 3 * 2 = 6; use 6 or 12"),
        (3, "cp=3", "seq_length` 16 is split over cp * tp = 3 * 1 = 3 ranks"),
        (8, "cp=8 method=ulysses", "which ulysses splits"),
        (2, "ep=2", "needs a model with experts"),
        (8, "pp=8", "makes 8 stages, but the model has only 4 layers"),
        (2, "pp=2 chunks=2 training.global_batch_size=10", "use a multiple of 4"),
    ],
)
def test_a_layout_that_does_not_fit_shows_the_arithmetic(world, text, message):
    assert message in refusal(layout, world, text)


@given(st.integers(1, 16), st.integers(1, 4), st.integers(1, 4), st.integers(1, 5))
def test_every_suggested_layout_fits(world, tp, cp, pp):
    with contextlib.suppress(TrainprobeError):
        assert math.prod(layout(world, f"tp={tp} cp={cp} pp={pp}").degrees.values()) == world
        return
    suggestions = re.search(
        r"must equal world_size .*; use (.*), or start", refusal(layout, world, f"tp={tp} cp={cp} pp={pp}")
    )
    for suggestion in suggestions[1].split(" or ") if suggestions else ():
        assert layout(world, suggestion.replace("dp_", "")).world == world


def test_stages_are_even_or_as_listed():
    def stages(listed, text):
        overrides = parallel(text) | {"parallelism.pipeline_parallel_layers_per_stage": listed}
        config = read(tiny("corpus", "out") | {"model": LLAMA | {"num_hidden_layers": 7}}, overrides)
        return [list(stage) for stage in layout_for(config, 2).stages]

    assert stages("auto", "pp=2") == [[0, 1, 2, 3], [4, 5, 6]]
    assert stages([[0, 1], [2, 3, 4, 5, 6]], "pp=2") == [[0, 1], [2, 3, 4, 5, 6]]
    assert stages(["0,3-5", "1-2,6"], "pp=2 chunks=2") == [[0], [1, 2], [3, 4, 5], [6]]
    assert "covering 0-6 in order" in refusal(stages, ["0-2", "4-6"], "pp=2")


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        ({"type": "ConstantWarmUpLR"}, "constant_with_warmup", {}),
        ({"type": "LinearWithWarmUpLR"}, "linear", {}),
        ({"type": "CosineWithWarmUpLR", "lr_end": 0.1}, "cosine_with_min_lr", {"min_lr": 0.1}),
        ({"type": "PolynomialWithWarmUpLR", "power": 2}, "polynomial", {"power": 2}),
        (
            {"type": "WarmUpStableDecayLR", "decay_start_ratio": 0.75, "lr_end": 0},
            "warmup_stable_decay",
            {"num_decay_steps": 5, "decay_type": "linear"},
        ),
    ],
)
def test_schedules_are_those_of_transformers(ours, name, theirs):
    schedule, optimizer = Schedule(learning_rate=2, warmup_ratio=0.2, **ours), torch.optim.SGD([torch.zeros(1)], lr=2)
    factor = transformers.get_scheduler(name, optimizer, 4, 20, theirs).lr_lambdas[0]
    assert [schedule.rate(step, 20) for step in range(21)] == pytest.approx([2 * factor(step) for step in range(21)])


def test_weight_decay_rules():
    rules = {"optimizer.weight_decay_include": ["model.norm"], "optimizer.weight_decay_exclude": ["*embed*", "norm"]}
    decay_of = read(tiny("corpus", "out"), rules).optimizer.decay_of
    weights = [("model.norm.weight", 1), ("model.embed_tokens.weight", 2), ("lm_head.weight", 2), ("up_proj.bias", 1)]
    assert [decay_of(*weight) for weight in weights] == [0.1, 0, 0.1, 0]

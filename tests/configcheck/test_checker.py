"""Dynamic collection, in real jobs."""

import argparse
import copy
import os
import pickle
import random
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import trainprobe
from tests.configcheck.packs import ITEMS, check, messages, not_passed
from tests.runs import ROOT, Lambda, cli, data, fit, mlp, run_command
from tests.suite.kernels import OtherKernels
from trainprobe import ConfigChecker, TrainprobeError
from trainprobe.analysis.config.loading import load
from trainprobe.api import config_checker


@pytest.fixture(autouse=True)
def hooks_are_removed(capsys, request):
    yield
    for hooks in config_checker._hooks.values():
        hooks.close()
    assert "recorder_may_fail" in request.fixturenames or "check stopped" not in capsys.readouterr().err


@pytest.fixture(scope="module", params=[1, 2], ids=["one-process", "two-ranks"])
def packs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"] if request.param == 2 else []
    for names in (["bench"], ["same", *ITEMS]):  # "same" comes from another process than "bench"
        done = subprocess.run(
            [sys.executable, *launcher, ROOT / "tests/jobs/checked.py", folder, *names], capture_output=True, text=True
        )
        assert done.returncode == 0 and "trainprobe:" not in done.stderr, done.stderr
    return folder, request.param


def test_identical_environments_pass(packs):
    folder, ranks = packs
    code, result = check(folder / "bench.zip", folder / "same.zip")
    assert (code, result["summary"], result["findings"]) == (0, dict.fromkeys(ITEMS, "pass"), [])
    assert result["compared"] == {"ranks": list(range(ranks)), "micro_steps": 3}
    assert not [name for name in os.listdir(folder) if name.startswith(".")]


@pytest.mark.parametrize("item", ITEMS)
def test_a_planted_difference_is_reported_in_its_item_alone(item, packs):
    folder, ranks = packs
    code, result = check(folder / "bench.zip", folder / f"{item}.zip")
    assert (code, not_passed(result)) == ((0, {item: "warning"}) if item == "random" else (1, {item: "error"}))
    first = result["findings"][0]
    expected = {
        "env": "HCCL_DETERMINISTIC: false in bench, true in cmp",
        "pip": "peft: 0.1 in bench, 0.2 in cmp",
        "dataset": "args.0 seems to hold the same values in another order",
        "weights": "2.weight differs by",
        "hyperparameters": "layers: 2 in bench, 4 in cmp",
        "random": "calls of torch.rand in checked.py: 0 in bench, 1 in cmp",
    }
    assert first["message"].startswith(expected[item])
    if item in ("dataset", "weights", "random"):
        assert (first["rank"], first["step"]) == (ranks - 1, int(item == "dataset"))


@pytest.fixture
def collect(tmp_path):
    def run(name, job=fit, build=mlp):
        ConfigChecker.apply_patches()
        model = build()
        ConfigChecker(model, output_zip_path=tmp_path / f"{name}.zip")
        run.result = job(model)
        config_checker._hooks["pytorch"].close()
        return tmp_path / f"{name}.zip"

    return run


def test_empty_strings_mean_the_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ConfigChecker.apply_patches("")
    model = mlp()
    ConfigChecker(model=model, shell_path="", output_zip_path="", fmk="")
    fit(model)
    assert check(tmp_path / "config_check_pack.zip", tmp_path / "config_check_pack.zip")[1]["summary"] == dict.fromkeys(
        ITEMS, "pass"
    )


def test_without_a_model_weights_and_batches_are_not_collected(tmp_path, collect):
    ConfigChecker(output_zip_path=str(tmp_path / "a.zip"))
    assert check(tmp_path / "a.zip", tmp_path / "a.zip")[1]["summary"]["weights"] == "not collected"
    code, result = check(tmp_path / "a.zip", collect("b"))
    assert (code, result["summary"]["weights"], result["summary"]["dataset"]) == (0, "warning", "warning")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"output_zip_path": "a.tar"}, "end in .zip"), ({"model": 3}, "model is a int"), ({"fmk": "jax"}, "unknown fmk")],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(TrainprobeError, match=message):
        ConfigChecker(**arguments)


def _changed(change):
    def build():
        model = mlp()
        with torch.no_grad():
            model[0].weight.copy_(change(model[0].weight.clone()))
        return model

    return build


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (lambda w: torch.nextafter(w, w + 1), None, ""),
        (lambda w: w.bfloat16(), "warning", "differs by bfloat16 rounding"),
        (lambda w: w * 1.001, "error", "of its norm"),
        (lambda w: w[[1, 0, *range(2, 32)]], "error", "in another order"),
        (lambda w: w.index_fill(0, torch.tensor(3), torch.nan), "error", "has NaN"),
    ],
)
def test_rounding_is_told_from_a_real_difference(change, status, message, collect):
    _, result = check(collect("a"), collect("b", build=_changed(change)))
    assert not_passed(result).get("weights") == status and message in messages(result)


def test_weights_that_part_in_training_are_a_warning(collect):
    other_loss = collect("b", lambda model: fit(model, loss_of=lambda model, batch: model(batch).mean()))
    code, result = check(collect("a"), other_loss)
    assert (code, not_passed(result), result["findings"][0]["step"]) == (0, {"weights": "warning"}, 1)


def test_honest_rounding_in_training_passes(collect):
    def job(model):
        with OtherKernels(model):
            return fit(model)

    assert check(collect("a"), collect("b", job))[1]["findings"] == []


def test_the_optimizers_real_settings_are_compared(collect):
    other = collect("b", lambda model: fit(model, optimizer=torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-6)))
    _, result = check(collect("a"), other)
    assert not_passed(result) == {"hyperparameters": "error"}
    assert messages(result) == "optimizer.group0.eps: 1e-08 in bench, 1e-06 in cmp"


def test_the_frameworks_switches_are_compared(collect, request):
    bench = collect("a")
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: torch.backends.cuda.enable_flash_sdp(True))
    torch.backends.cuda.enable_flash_sdp(False)
    found = messages(check(bench, collect("b"))[1])
    assert "matmul.allow_tf32: false in bench, true in cmp" in found and "attention.flash_sdp: true in bench" in found


@pytest.mark.parametrize("seed", [random.seed, np.random.seed, torch.manual_seed])
def test_another_seed_is_a_warning_even_through_a_name_bound_early(seed, collect):
    packs = [collect(str(n), lambda model, n=n: (seed(n), model(data()))) for n in (1, 2)]
    code, result = check(*packs)
    assert (code, not_passed(result)) == (0, {"random": "warning"})


def test_a_further_call_that_only_seeds_is_not_said_to_shift_later_numbers(collect):
    packs = [collect(str(n), lambda model, n=n: (n and torch.cuda.manual_seed_all(0), model(data()))) for n in (0, 1)]
    findings = check(*packs)[1]["findings"]
    assert [f["advice"].split(".")[0] for f in findings if f["code"] == "draws-differ"] == ["This call sets a seed"]


def test_draws_are_counted_by_micro_step_and_line(collect):
    def job(model):
        random.seed(5)
        for _ in range(2):
            model(data())
            np.random.shuffle([1, 2])

    steps = load(str(collect("a", job, lambda: mlp(nn.Dropout(0.5), nn.Dropout(0.0))))).ranks[0].micro_steps
    assert [(d.op, d.seeds) for d in steps[0].draws if "seed" in d.op] == [
        ("torch.manual_seed", ["0"]),
        ("random.seed", ["5"]),
    ]
    later = {draw.op: (draw.count, draw.code) for draw in steps[1].draws}
    assert later["torch.nn.functional.dropout"] == (1, "model(data())")
    assert later["numpy.random.shuffle"] == (1, "np.random.shuffle([1, 2])")


@pytest.mark.parametrize("order", ["ours-first", "theirs-first"])
def test_another_librarys_patches_may_come_before_or_after(order, tmp_path, monkeypatch):
    """As MindSpeed does: it replaces functions outright, Megatron's `get_args` among them."""
    manual_seed, randn = torch.manual_seed, torch.randn
    home = types.ModuleType("megatron.training.global_vars")

    def adapt():
        patch.setattr(torch, "manual_seed", lambda seed: manual_seed(seed))
        patch.setattr(torch, "randn", lambda *args, **kwargs: randn(*args, **kwargs))
        patch.setitem(sys.modules, home.__name__, home)
        home.get_args = lambda: copy.copy(home._GLOBAL_ARGS)

    for hidden in (64, 128):
        with monkeypatch.context() as patch:
            for step in [ConfigChecker.apply_patches, adapt][:: 1 if order == "ours-first" else -1]:
                step()
            home._GLOBAL_ARGS = argparse.Namespace(
                hidden_size=hidden, params_dtype=torch.bfloat16, save=f"/ckpt/{hidden}"
            )
            model = mlp()
            ConfigChecker([model], output_zip_path=tmp_path / f"{hidden}.zip")
            model(data())
            config_checker._hooks["pytorch"].close()
    assert messages(check(tmp_path / "64.zip", tmp_path / "128.zip")[1]) == "hidden_size: 64 in bench, 128 in cmp"
    assert "torch.randn" in [draw.op for draw in load(str(tmp_path / "64.zip")).ranks[0].micro_steps[0].draws]


def _with_frozen_encoder():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().requires_grad_(False)
    return mlp(Lambda(lambda x: x + encoder(x.detach()[None])[0]), nn.Dropout(0.2))


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: torch.compile(model, backend="aot_eager")], ids=["eager", "compiled"]
)
def test_collecting_does_not_change_training(wrap, collect):
    pack = collect("a", lambda model: fit(wrap(model)), _with_frozen_encoder)
    torch._dynamo.reset()
    assert collect.result == fit(wrap(_with_frozen_encoder()))
    assert len(load(str(pack)).ranks[0].micro_steps) == 3


def test_a_function_compiled_as_one_graph_still_compiles(collect):
    def job(model):
        step = torch.compile(
            lambda batch: model(batch + torch.randn_like(batch)).sum(), backend="eager", fullgraph=True
        )
        return fit(model, loss_of=lambda _, batch: step(batch))

    collect("a", job)
    assert collect.result == job(mlp())


def test_a_model_that_compiles_itself_is_collected(collect):
    def job(model):
        torch._dynamo.reset()
        model.compile(backend="eager", fullgraph=False)
        return fit(model)

    assert len(load(str(collect("a", job))).ranks[0].micro_steps) == 3 and collect.result == job(mlp())


def test_what_is_watched_still_behaves(collect):
    def job(model):
        with torch.device("meta"):
            assert torch.randn(2).is_meta
        return pickle.dumps((model, random.randint, np.random.rand))

    before = random.random, torch.manual_seed, nn.Module.__call__
    collect("a", job)
    assert b"trainprobe" not in collect.result and pickle.loads(collect.result)[1](3, 3) == 3
    assert random.random is before[0] and nn.Module.__call__ is before[2] and not torch._C._len_torch_function_stack()


def test_a_pack_that_cannot_be_written_does_not_stop_the_job(tmp_path, capsys, recorder_may_fail):
    (tmp_path / "file").touch()
    model = mlp()
    ConfigChecker(model, "missing.sh", tmp_path / "file/a.zip")
    assert fit(model) == fit(mlp())
    assert capsys.readouterr().err.count("training goes on") == 1


def test_a_run_holds_the_same_data_as_a_pack(collect, tmp_path):
    with trainprobe.record(tmp_path / "run"):
        fit(mlp(nn.Dropout(0.1)))
    _, result = check(collect("a", build=lambda: mlp(nn.Dropout(0.1))), tmp_path / "run")
    assert not_passed(result) == {"hyperparameters": "warning"} and result["compared"]["micro_steps"] == 3
    assert messages(result) == "only cmp has the script settings, so they were not compared"


def test_compare_lists_the_differences_beside_its_verdict(record, monkeypatch):
    bench = record(lambda: fit(mlp()))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    target = record(lambda: fit(mlp()))
    code, out, _ = cli("compare", bench, target)
    assert code == 0 and "Configuration" in out and "NVIDIA_TF32_OVERRIDE: not set in bench, 0 in target" in out
    findings = [(f.severity, f.code) for f in trainprobe.compare(bench, target).findings]
    assert findings == [("info", "variable-differs"), ("info", "setting-differs")]  # it turns convolutions' TF32 off
    assert check(bench, target)[0] == 1
    (target / "rank0/config.json").write_text("{")
    assert cli("compare", bench, target)[0] == check(bench, target)[0] == 2


def test_no_secret_enters_a_pack_or_a_run(tmp_path):
    (tmp_path / "c.yaml").write_text("hub:\n  token: hunter2-yaml\nlr: 1\n")
    (tmp_path / "t.sh").write_text(
        "PASSWORD=hunter2-shell\nexport REMOTE=x$PASSWORD\npython t.py --db $PASSWORD --api-key hunter2-flag"
    )
    (tmp_path / "t.py").write_text(
        "import sys, torch, trainprobe\n"
        "model = torch.nn.Linear(2, 2)\n"
        "trainprobe.ConfigChecker(model, sys.argv[0][:-2] + 'sh', sys.argv[0][:-2] + 'zip')\n"
        "model(torch.rand(2)).sum().backward(); dict(password='hunter2-code')\n"
    )
    secrets = {"HF_TOKEN": "hunter2-env", "PIP_INDEX_URL": "https://me:hunter2-url@mirror/simple"}
    words = [tmp_path / "t.py", "--config", tmp_path / "c.yaml", "--wandb-key", "hunter2-argument"]
    assert run_command("record", "-o", tmp_path / "run", *words, **secrets).returncode == 0
    assert (
        run_command(
            "config_check", "-d", tmp_path / "t.sh", tmp_path / "c.yaml", "-o", tmp_path / "s.zip", **secrets
        ).returncode
        == 0
    )
    from tests.runs import calls

    stored = [path.read_text() for path in (tmp_path / "run").rglob("*.json")] + [str(calls(tmp_path / "run"))]
    for name in ("t.zip", "s.zip"):
        with zipfile.ZipFile(tmp_path / name) as archive:
            stored += [archive.read(member).decode() for member in archive.namelist()]
    assert "hunter2" not in "".join(stored) and "".join(stored).count("https://<redacted>@mirror/simple") == 3
    assert {"hub.token", "wandb-key"} <= {setting.name for setting in load(str(tmp_path / "run")).ranks[0].settings}

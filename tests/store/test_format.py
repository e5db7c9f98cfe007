"""What was stored stays readable, and what is damaged is refused."""

import json
import shutil
import zipfile

import duckdb
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.runs import ROOT, cli, codes, fit, mlp, place
from trainprobe.analysis.compare.align import mapping
from trainprobe.store import checkpoint, config, job
from trainprobe.store.run import live, memory, profile, schema

# Files as each format version wrote them, with `example` for the host and `/job` for the folder. Never regenerate
# these. The tests of the checkpoints, launch folder, profile and memory of version 1 are with their commands.
VERSION_1, VERSION_2 = ROOT / "tests/store/version1", ROOT / "tests/store/version2"


def result_of(*words):
    return json.loads(cli(*words, "--json")[1])


def test_a_file_of_each_format_version_is_kept():
    def versions(pattern):
        return {json.loads(path.read_text())["version"] for path in VERSION_1.parent.glob(f"version*/{pattern}")}

    kept = {
        schema: versions("*/run.json"),
        profile: versions("*/rank0/*/profile.json"),
        memory: versions("*/rank0/memory/memory.json"),
        live: versions("*/rank0/pulse.json"),
        job: versions("launch/node_0.json"),
        checkpoint: versions("*/checkpoint.json"),
        config: {
            json.loads(zipfile.Path(path, "rank0.json").read_text())["version"]
            for path in VERSION_1.parent.glob("version*/*.zip")
        },
        mapping: {yaml.safe_load(path.read_text())["version"] for path in VERSION_1.parent.glob("version*/pairs.yaml")},
    }
    assert kept == {module: set(range(1, module.VERSION + 1)) for module in kept}


def test_a_run_of_format_version_1_opens(tmp_path):
    comparison = trainprobe.compare(VERSION_1 / "bench", VERSION_1 / "target")
    assert place(comparison, "module", "op") == ("1", "torch.nn.functional.gelu")
    assert comparison.findings[0].evidence["elements"]["cosine"] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("name", "steps"), [("monitored", 20), ("killed", 16)])
def test_a_monitored_run_of_format_version_1_opens(name, steps):
    code, out, _ = cli("monitor", VERSION_1 / name, "--json")
    assert code == 1 and {(f["code"], f["step"]) for f in json.loads(out)["findings"]} == {
        ("loss-spike", 12),
        ("gradient-spike", 12),
    }
    assert trainprobe.compare(VERSION_1 / "monitored", VERSION_1 / name).compared["steps"] == steps
    (((inputs,), _, (targets,)),) = trainprobe.load_batch(VERSION_1 / name, step=12)
    assert inputs.shape == (32, 4) and inputs[:, :1].equal(targets) and 40 < inputs.std() < 60


def test_a_prechecked_run_of_format_version_1_opens(tmp_path):
    code, out, _ = cli("precheck", VERSION_1 / "prechecked", "-o", tmp_path, "--json")
    result = json.loads(out)
    assert (code, result["checked"], [f["op"] for f in result["findings"]]) == (1, 4, ["torch.nn.functional.softplus"])


def test_a_pack_of_format_version_1_opens(tmp_path):
    code, out, _ = cli("config_check", "-c", VERSION_1 / "bench.zip", VERSION_1 / "cmp.zip", "-o", tmp_path, "--json")
    assert code == 1 and list(json.loads(out)["summary"].values()) == ["error"] * 5 + ["warning"]
    assert "0.weight seems to hold the same values in another order" in out


def test_a_mapping_file_of_format_version_1_opens():
    pairs = mapping.read_mapping(VERSION_1 / "pairs.yaml")
    assert (pairs.modules, pairs.weights) == ({"layers.0": "h.0", "": "model"}, {"norm.gamma": "ln_f.weight"})


def test_a_leader_and_a_follower_of_format_version_2_open():
    comparison = trainprobe.compare(VERSION_2 / "bench", VERSION_2 / "target")
    assert place(comparison, "module", "op", "file") == ("1", "torch.nn.functional.gelu", "/job/train.py")
    assert comparison.is_followed and comparison.findings[0].evidence["elements"]["cosine"] == pytest.approx(1)
    assert trainprobe.compare(VERSION_2 / "bench", VERSION_2 / "prechecked", exact=True).verdict == "match"


def test_a_leader_of_format_version_2_can_be_followed(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.GELU(), torch.nn.Linear(12, 1))
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(8, 4)
    with trainprobe.record(tmp_path / "run", follow=VERSION_2 / "bench"):
        torch.nn.functional.mse_loss(model(batch), batch[:, :1]).backward()
        optimizer.step()
    (loss,) = trainprobe.compare(VERSION_2 / "bench", tmp_path / "run").losses
    assert loss["target"] == pytest.approx(loss["bench"])


@pytest.mark.parametrize("runs", [(VERSION_1, VERSION_2), (VERSION_2, VERSION_1)])
def test_a_run_without_a_configuration_compares_with_one_that_has_it(runs):
    assert trainprobe.compare(*(folder / "bench" for folder in runs)).verdict != "match"  # of two models


@pytest.mark.acceptance
def test_a_prechecked_run_of_format_version_2_opens(tmp_path):
    assert result_of("precheck", VERSION_2 / "prechecked", "-o", tmp_path)["checked"] == 4


def test_a_self_check_and_a_token_trace_of_format_version_2_open():
    assert result_of("selfcheck", VERSION_2 / "selfchecked")["verdict"] == "match"
    by_token = trainprobe.compare(VERSION_2 / "tokens", by_token=True)
    assert (codes(by_token), len(by_token.tokens)) == (["sampling-differs"], 14)


@pytest.mark.parametrize(("name", "ending"), [("monitored", "finished"), ("killed", "failed")])
def test_a_monitored_run_of_format_version_2_opens(name, ending):
    result = result_of("monitor", VERSION_2 / name)
    assert (result["watched"]["steps"], result["job"]) == (14, ending)
    assert [(f["code"], f["step"]) for f in result["findings"][:2]] == [("loss-spike", 12), ("gradient-spike", 12)]
    (((inputs,), _, (targets,)),) = trainprobe.load_batch(VERSION_2 / "monitored", step=12)
    assert inputs.shape == (8, 4) and inputs[:, :1].equal(targets)


def test_a_heartbeat_and_an_order_of_format_version_1_open():
    (rank,) = result_of("watch", VERSION_2 / "monitored")["ranks"]
    assert (rank["host"], rank["state"], rank["step"]) == ("example", "finished", 14)
    order = live.verify((VERSION_2 / "monitored/live/order.json").read_bytes(), "example")
    assert (order.action, order.first_step, order.steps) == ("profile", 20, 5)


def test_the_memory_and_the_profile_of_format_version_2_open():
    report = trainprobe.explain_memory(VERSION_2 / "memory")
    assert (report.peak["bytes"], [finding.code for finding in report.findings]) == (84212, ["leak"])
    assert trainprobe.analyze(VERSION_2 / "profile").utilisation["model_flops"] == 2112


def test_a_pack_of_format_version_2_opens(tmp_path):
    summary = result_of("config_check", "-c", VERSION_2 / "bench.zip", VERSION_2 / "cmp.zip", "-o", tmp_path)["summary"]
    assert list(summary.values()) == ["pass"] * 4 + ["error", "pass"]


@given(st.data())
def test_a_changed_byte_in_a_configuration_never_gives_a_traceback(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("damaged")
    with zipfile.ZipFile(VERSION_1 / "cmp.zip") as whole, zipfile.ZipFile(folder / "cmp.zip", "w") as changed:
        content = bytearray(whole.read("rank0.json"))
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.sampled_from(b'-9e."[a'))
        changed.writestr("rank0.json", content)
        changed.writestr("pack.json", whole.read("pack.json"))
    code, _, error = cli("config_check", "-c", VERSION_1 / "bench.zip", folder / "cmp.zip", "-o", folder / "out")
    assert error.count("\n") == code - 1


def test_a_run_can_be_queried_with_duckdb(record):
    query = f"select count(*) from '{record(fit, mlp())}/*/*/calls.parquet' where kind = 'update'"
    assert duckdb.sql(query).fetchall() == [(12,)]


def test_a_restarted_worker_writes_beside_its_first_attempt(record):
    from trainprobe.store.folder import open_folder
    from trainprobe.store.run.writer import claim_rank

    run = record(fit, mlp())
    assert claim_rank(open_folder(run), 0, {}).path == f"{run}/rank0.1"
    shutil.copytree(run / "rank0/step0", run / "rank0.1/step0")
    comparison = trainprobe.compare(run, run)
    assert (comparison.compared["steps"], set(codes(comparison))) == ([0, 1, 2], {"restarted"})


@given(st.data())
def test_a_changed_byte_never_gives_a_traceback(tmp_path_factory, data):
    run = shutil.copytree(VERSION_1 / "target", tmp_path_factory.mktemp("damaged") / "run")
    path = data.draw(st.sampled_from(sorted(path.relative_to(run) for path in run.rglob("*") if path.is_file())))
    content = bytearray((run / path).read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (run / path).write_bytes(content)
    code, _, error = cli("compare", VERSION_1 / "bench", run)
    assert code == 2 if path.suffix == ".parquet" else code in (1, 2)
    assert error.count("\n") == code - 1

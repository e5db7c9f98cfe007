"""What was stored stays readable, and what is damaged is refused."""

import json
import shutil
import zipfile

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.runs import ROOT, cli, codes, fit, mlp, place

# Runs and packs, as format version 1 wrote them. Never regenerate these.
VERSION_1 = ROOT / "tests/store/version1"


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

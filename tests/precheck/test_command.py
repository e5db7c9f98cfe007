"""The command and the context manager, as a user meets them."""

import csv
import json
import os
import pathlib
import shutil
import subprocess
import sys
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import trainprobe
from tests.precheck.checking import call, randn
from tests.precheck.kernels import FAULTS, run_job
from tests.runs import ROOT, cli, edit_json, fit, mlp, run_command
from trainprobe.replay.pytorch import allowed

HERE = pathlib.Path(__file__).parent
JOB, BROKEN = HERE / "job.py", {"PYTHONPATH": str(HERE / "site")}
GELU, STEEP = "torch.nn.functional.gelu", "torch.ops.tests.steep"


def errors_in(output):
    return {f["op"]: f for f in json.loads(output)["findings"] if f["severity"] == "error"}


def reproduce(script, *words, **environment):
    return subprocess.run(
        [sys.executable, script, *words], capture_output=True, env=os.environ | environment
    ).returncode


@pytest.fixture(scope="module")
def online(tmp_path_factory):
    run = tmp_path_factory.mktemp("online") / "run"
    return run, run_command("precheck", "-o", run, "--json", JOB, **BROKEN)


def test_a_kernel_that_every_python_loads_does_not_judge_itself(online):
    run, done = online
    found = errors_in(done.stdout[done.stdout.index("{") :])
    assert (done.returncode, set(found)) == (1, {GELU, STEEP}), done.stderr
    assert (found[GELU]["file"], found[GELU]["evidence"]["phase"]) == (str(JOB), "forward")
    assert "loss" in done.stderr and f"python {found[GELU]['evidence']['reproducer']}" in done.stderr
    with open(run / "precheck/precheck.csv", encoding="utf-8-sig") as file:
        rows = {row["op"]: row["status"] for row in csv.DictReader(file)}
    assert (rows[GELU], rows["torch.nn.functional.linear"]) == ("error", "pass")


def test_a_reproducer_fails_where_the_kernel_is_wrong(online):
    assert reproduce(next(online[0].glob("precheck/reproducers/*gelu*/reproduce.py")), **BROKEN) == 1


@pytest.mark.acceptance
def test_a_reproducer_passes_elsewhere_and_loads_a_custom_kernel(online):
    gelu, steep = sorted(online[0].glob("precheck/reproducers/*/reproduce.py"))
    assert (reproduce(gelu), reproduce(steep, "--load", JOB)) == (0, 1)


@pytest.mark.acceptance
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_has_a_reproducer_that_tells_a_wrong_kernel_from_a_right_one(name, tmp_path):
    with trainprobe.precheck(tmp_path / "run") as result:
        run_job(FAULTS[name].job, FAULTS[name])
    script = result.findings[0].evidence["reproducer"]
    planted = f"import runpy; from tests.precheck.kernels import *; WrongKernels(FAULTS[{name!r}]).__enter__(); "
    done = subprocess.run(
        [sys.executable, "-c", f"{planted}runpy.run_path({script!r}, run_name='__main__')"], capture_output=True
    )
    assert (done.stdout.splitlines()[-1:], reproduce(script)) == ([b"The fault is reproduced."], 0), done.stderr


@pytest.mark.acceptance
def test_a_run_without_tensors_is_checked_on_this_machines_kernels(tmp_path):
    run_command("record", "-o", tmp_path, JOB)
    healthy = run_command("precheck", tmp_path, "--json")
    skipped = [api["op"] for api in json.loads(healthy.stdout)["apis"] if api["status"] == "skipped"]
    assert (healthy.returncode, skipped) == (0, [STEEP])
    broken = run_command("precheck", tmp_path, "--json", "--references", JOB, **BROKEN)
    assert (broken.returncode, set(errors_in(broken.stdout[broken.stdout.index("{") :]))) == (1, {GELU, STEEP})


@pytest.mark.acceptance
def test_another_rounding_is_judged_on_the_stored_inputs(online, tmp_path):
    assert cli("precheck", online[0], "-o", tmp_path)[0] == 1
    assert cli("precheck", online[0], "-o", tmp_path, "--device", "cpu")[0] == 0
    assert not list(tmp_path.glob("reproducers/*"))
    code, _, message = cli("precheck", online[0], "-o", tmp_path, "--device", "npu:3")
    assert (code, message) == (2, "trainprobe: there is no device npu:3 here; choose another --device\n")


@pytest.mark.acceptance
def test_a_job_that_fails_leaves_no_pass(tmp_path):
    (tmp_path / "fails.py").write_text("import torch\ntorch.nn.Linear(4, 4)(torch.ones(4))\nraise SystemExit(3)")
    done = run_command("precheck", "-o", tmp_path / "run", tmp_path / "fails.py")
    assert (done.returncode, done.stdout.split()[0]) == (2, "INCONCLUSIVE") and "exit code 3" in done.stdout


@pytest.mark.acceptance
def test_one_ranks_kernel_is_found_and_no_wrapper_is_blamed(tmp_path):
    torchrun = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    done = run_command("precheck", "-o", tmp_path, "--json", *torchrun, HERE / "parallel_job.py", PYTHONPATH=str(ROOT))
    assert {op: finding["rank"] for op, finding in errors_in(done.stdout).items()} == {"torch.tanh": 1}


def test_the_block_fills_its_result():
    with trainprobe.precheck(steps=1) as result:
        losses = fit(mlp())
    assert losses == fit(mlp())
    assert (result.findings, result.checked, {case.step for case, _ in result.checks}) == ([], 5, {1})


def test_a_failure_of_the_check_does_not_end_the_job(capsys):
    with trainprobe.precheck(steps=7) as result:
        fit(mlp())
    assert result.findings[0].code == "not-checked" and "holds no recorded step" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "name a command or a run"),
        (("nowhere",), "there is no run or command nowhere"),
        ((HERE,), "is not a trainprobe run"),
        ((HERE, "train.py"), "train.py has no use"),
        ((HERE, "--steps", "x"), "cannot read --steps"),
        (("--references", "none.py", JOB), "there is no file"),
    ],
)
def test_bad_input_gets_one_line(words, cause):
    code, _, message = cli("precheck", *words)
    assert (code, message.count("\n")) == (2, 1) and cause in message


def edit_calls(run, **columns):
    folder = pathlib.Path(run) / "rank0/step0"
    table = pq.read_table(folder / "calls.parquet")
    for name, value in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, pa.array([value] * len(table)))
    pq.write_table(table, folder / "calls.parquet")
    marker = json.loads((folder / "step.json").read_text())
    marker["crc32"]["calls.parquet"] = zlib.crc32((folder / "calls.parquet").read_bytes())
    edit_json(folder / "step.json", crc32=marker["crc32"])


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        ("torch.save", [{"tensor": 0}, "MARK"], "not a listed operator"),
        ("torch.os.mkdir", ["MARK"], "not a listed operator"),
        ("os.mkdir", ["MARK"], "not a listed operator"),
        ("torch.ops.aten.save", [{"tensor": 0}, "MARK"], "not a listed operator"),
        ("torch.Tensor.to", [{"tensor": 0}, {"constant": "save"}], "names no dtype"),
        ("torch.Tensor.repeat", [{"tensor": 0}, 10**5, 10**5], "more memory"),
    ],
)
def test_a_run_is_only_data(check, tmp_path, op, args, reason):
    check(call, torch.tanh, randn(8, 32))
    mark = tmp_path / "mark"
    edit_calls(check.run, op=op, replay=json.dumps({"args": args, "kwargs": {}}).replace("MARK", str(mark)))
    (api,) = check.again(check.run).apis
    assert (api.status, mark.exists()) == ("skipped", False) and reason in api.reason


def test_the_list_holds_nothing_that_reaches_outside():
    names = "load save compile from_file manual_seed set_num_threads hub.load jit.load ops.load_library Tensor.apply_"
    names += " Tensor.set_ Tensor.as_strided Tensor.__reduce_ex__ Tensor.__setstate__ cuda tensor.__call__ Tensor.map_"
    assert not [name for name in names.split() if allowed.find(f"torch.{name}")]


def test_a_damaged_run_is_refused(check, tmp_path):
    check(call, torch.tanh, randn(8, 32))
    check.run = shutil.copytree(check.run, tmp_path / "run")
    file = pathlib.Path(check.run) / "rank0/step0/whole0.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(trainprobe.TrainprobeError, match=r"whole0\.safetensors is damaged"):
        check.again(check.run)
    edit_calls(check.run, replay="[")
    with pytest.raises(trainprobe.TrainprobeError, match=r"calls\.parquet is damaged"):
        check.again(check.run)


def test_an_absent_device_and_an_early_run_are_skipped_with_the_reason(check, tmp_path):
    check(call, torch.tanh, randn(8, 32), online=False)
    marker = pathlib.Path(check.run) / "rank0/step0/step.json"
    edit_json(marker, device="npu")
    assert "there is no npu here" in check.again(check.run).apis[0].reason
    early = shutil.copytree(HERE.parent / "store/version1/bench", tmp_path / "early")
    assert any("does not hold its arguments" in api.reason for api in check.again(early).apis)

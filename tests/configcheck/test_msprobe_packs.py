"""Packs in msprobe's format: one written out here, and those that msprobe itself makes."""

import json
import subprocess
import sys
import zipfile

import pytest

from benchmarks import peer
from tests.configcheck.packs import ITEMS, check, messages, not_passed
from tests.runs import ROOT


def write(path, plant=None):
    def pick(item, usual, planted):
        return planted if plant == item else usual

    statistics = {"max": 1.0, "min": -1.0, "mean": 0.0, "norm": 9.0}
    stack = ["File /job/t.py, line 3, in <module>, x = np.random.rand()"]
    members = {
        "env": {"HCCL_DETERMINISTIC": pick("env", "false", "true"), "HF_TOKEN": f"hunter2-{plant}"},
        "hyperparameters/hyperparameters_static.json": {"lr": pick("hyperparameters", "1e-4", "2e-4")},
        "dataset/step0/rank1/dataset.json": {"args": {"0": statistics | pick("dataset", {}, {"mean": 0.1}), "1": ""}},
        "weights/step0/rank1/weight.json": {"module.w": statistics | pick("weights", {}, {"max": 1.1})},
        "random/rank1.json": {"np.random.rand": [{"count": pick("random", 1, 2), "stack": stack}]},
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("pip", f"PyYAML=6.0\nnumpy={pick('pip', '1.26.4', '2.0.0')}\n")
        for name, content in members.items():
            for member in {name, name.replace("rank1", "rank0")}:
                archive.writestr(member, json.dumps(content))
    return path


def expected(item):
    return {} if item == "same" else {item: "warning" if item == "random" else "error"}


@pytest.mark.parametrize("item", ["same", *ITEMS])
def test_each_item_is_read(item, tmp_path):
    _, result = check(write(tmp_path / "a.zip"), write(tmp_path / "b.zip", item))
    assert not_passed(result) == expected(item) and "not collected" not in result["summary"].values()
    assert "hunter2" not in (tmp_path / "result/cmp/env").read_text() + json.dumps(result)


@pytest.mark.acceptance
def test_packs_of_the_real_msprobe(tmp_path):
    job = (ROOT / "tests/jobs/checked.py").read_text()
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    for folder, python, text, names in (
        (
            theirs,
            peer.PYTHON,
            job.replace("from trainprobe", "from msprobe.core.config_check"),
            ["bench", "same", *ITEMS],
        ),
        (ours, sys.executable, job, ["same", "weights"]),
    ):
        folder.mkdir()
        (folder / "checked.py").write_text(text.replace('fmk=""', 'fmk="pytorch"'))
        for name in names:
            subprocess.run([python, folder / "checked.py", folder, name], check=True, capture_output=True, umask=0o27)
    for item in ("same", "env", "pip", "weights", "hyperparameters", "random"):
        assert not_passed(check(theirs / "bench.zip", theirs / f"{item}.zip")[1]) == expected(item)
    # The planted batch is a permutation, which four statistics cannot show.
    assert not_passed(check(theirs / "bench.zip", theirs / "dataset.zip")[1]) == {}
    _, result = check(theirs / "bench.zip", ours / "same.zip")
    assert not_passed(result).keys() <= {"pip"} and "not collected" not in result["summary"].values(), messages(result)
    assert check(theirs / "bench.zip", ours / "weights.zip")[1]["summary"]["weights"] == "error"

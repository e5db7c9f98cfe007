import json
import multiprocessing
import os
import zipfile

import openpyxl
import pytest

from tests.configcheck.packs import ITEMS, check, messages, not_passed, write_pack
from tests.runs import cli
from trainprobe.analysis.config.loading import load
from trainprobe.store import pack
from trainprobe.store.config import Config, Setting


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sheet(name, path="config_check_result/result.xlsx"):
    return list(openpyxl.load_workbook(path)[name].iter_rows(values_only=True))


def test_the_default_names_and_the_result_folder(tmp_path):
    (tmp_path / "train.sh").write_text("export HCCL_DETERMINISTIC=true\ntorchrun t.py --lr 1e-4")
    (tmp_path / "config.yaml").write_text("micro-batch-size: 2")
    assert cli("config_check", "-d")[0] == 0
    assert cli("config_check", "--dump", "train.sh", "config.yaml", "-o", "new/folder/b.zip")[0] == 0
    assert cli("config_check", "-c", "new/folder/b.zip", "new/folder/b.zip")[0] == 0
    statuses = ["pass", "pass", "not collected", "not collected", "pass", "not collected"]
    assert sheet("summary") == [("file_name", "pass_check"), *zip(ITEMS, statuses, strict=True)]
    assert os.listdir("config_check_result/bench") and os.listdir("config_check_result/cmp")
    code, out, _ = cli("config_check", "--compare", "config_check_pack.zip", "new/folder/b.zip")
    assert code == 1 and "HCCL_DETERMINISTIC: not set in bench, true in cmp" in out
    assert dict(sheet("summary"))["hyperparameters"] == "warning"
    assert sheet("env")[1][:5] == (None, "HCCL_DETERMINISTIC", None, "true", "error")


def test_a_script_and_a_yaml_of_the_same_settings_pass(tmp_path):
    (tmp_path / "a.sh").write_text("export LR=1e-4\npython t.py --lr $LR --micro-batch-size 2 --save /a/$(date +%s)")
    (tmp_path / "b.yaml").write_text("optimizer: {lr: 0.0001}\nmicro_batch_size: 2")
    collected = json.loads(cli("config_check", "-d", "a.sh", "-o", "a.zip", "--json")[1])
    assert collected["hyperparameters"]["lr"] == "1e-4" and "save is unresolved" in messages(collected)
    cli("config_check", "-d", "b.yaml", "-o", "b.zip")
    assert not_passed(check(tmp_path / "a.zip", tmp_path / "b.zip")[1]) == {}


def test_an_unresolved_value_never_passes(tmp_path):
    (tmp_path / "a.sh").write_text("python t.py --lr $(cat lr.txt)")
    cli("config_check", "-d", "a.sh", "-o", "a.zip")
    code, result = check(tmp_path / "a.zip", tmp_path / "a.zip")
    assert (code, not_passed(result)) == (0, {"hyperparameters": "warning"})
    assert messages(result) == "lr is unresolved in bench and cmp: it needs cat to run"


def test_a_repeated_comparison_replaces_only_its_own_results(tmp_path):
    writers = [pack.PackWriter("two.zip") for _ in range(2)]
    for rank, writer in enumerate(writers):
        writer.write(Config(rank, 2, variables={}))
    write_pack("one.zip")
    cli("config_check", "-c", "two.zip", "two.zip", "-o", "out")
    for name in ("out/notes.txt", "out/bench/mine.txt"):
        (tmp_path / name).write_text("keep")
    assert cli("config_check", "-c", "one.zip", "one.zip", "-o", "out")[0] == 0
    assert sorted(os.listdir("out/bench")) == ["mine.txt", "pack.json", "rank0.json"] and os.path.exists(
        "out/notes.txt"
    )
    (tmp_path / "other/bench").mkdir(parents=True)
    (tmp_path / "other/bench/pack.json").write_text("keep")
    assert cli("config_check", "-c", "one.zip", "one.zip", "-o", "other")[0] == 2
    assert (tmp_path / "other/bench/pack.json").read_text() == "keep"


@pytest.mark.parametrize("text", ["=1+1", "{=SUM(A1)}", "http://x/y z", "<r><t>&</r>"])
def test_a_value_stays_text_in_the_workbook(text):
    write_pack("a.zip", settings=[Setting("=name", text)])
    write_pack("b.zip", settings=[Setting("=name", "other")])
    cli("config_check", "-c", "a.zip", "b.zip")
    cells = openpyxl.load_workbook("config_check_result/result.xlsx")["hyperparameters"][2]
    assert [(c.value.strip(), c.data_type, c.hyperlink) for c in (cells[1], cells[3])] == [
        ("=name", "s", None),
        (text, "s", None),
    ]


def _zip(members, path="bad.zip"):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


MANIFEST = {"pack.json": '{"format": "trainprobe-config", "version": 1}'}
BAD_PACKS = {
    "leads outside": {**MANIFEST, "../escaped": "x"},
    "leads outside it, '/": {**MANIFEST, "/escaped": "x"},
    "not a configuration pack": {"readme.txt": "x"},
    "upgrade trainprobe": {"pack.json": '{"format": "trainprobe-config", "version": 99}'},
    "holds no rank": MANIFEST,
    "got `array`": {**MANIFEST, "rank0.json": '{"version": 1, "variables": []}'},
    "is damaged": {"env": "[" * 100_000},
    "unpacks past the limit": {**MANIFEST, "rank0.json": " " * 200_001},
}


@pytest.mark.parametrize("message", BAD_PACKS)
def test_a_bad_pack_gets_one_line_and_nothing_is_written(message, monkeypatch):
    monkeypatch.setattr(pack, "MAX_UNPACKED", 200_000)
    _zip(BAD_PACKS[message])
    code, out, err = cli("config_check", "-c", write_pack("good.zip"), "bad.zip")
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err
    assert sorted(os.listdir()) == ["bad.zip", "good.zip"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-d -o a.tar", "does not end in .zip"),
        ("-d notes.txt", "not a shell script or a config"),
        ("-d -o bad.zip", "is not a configuration pack"),
        ("-d gone.sh", "does not exist"),
        ("-d -o notes.txt/a.zip", "cannot write"),
        ("-c good.zip notes.txt", "does not end in .zip"),
        ("-c good.zip gone.zip", "does not exist"),
        ("-c good.zip cut.zip", "damaged or not a zip"),
        ("-c good.zip .", "not a trainprobe run"),
        ("-c good.zip good.zip -o notes.txt", "cannot write"),
        ("-c good.zip", "expected 2 arguments"),
        ("", "is required"),
    ],
)
def test_bad_input_gets_one_line(words, message, tmp_path):
    (tmp_path / "notes.txt").write_text("x")
    _zip({"photo.png": "x"})
    (tmp_path / "cut.zip").write_bytes(write_pack(tmp_path / "good.zip").read_bytes()[:-30])
    code, _, err = cli("config_check", *words.split())
    assert (code, err.count("\n")) == (2, 1) and message in err


def _write_rank(rank):
    writer = pack.PackWriter("shared.zip")
    for round_ in range(5):
        writer.write(Config(rank, 12, variables={"ROUND": str(round_)}))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_many_ranks_make_one_pack_and_a_new_job_replaces_it():
    workers = [multiprocessing.get_context("fork").Process(target=_write_rank, args=(rank,)) for rank in range(12)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert {rank: found.variables for rank, found in load("shared.zip").ranks.items()} == {
        n: {"ROUND": "4"} for n in range(12)
    }
    _write_rank(3)
    assert list(load("shared.zip").ranks) == [3] and os.listdir() == ["shared.zip"]

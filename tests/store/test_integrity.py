"""A damaged file is refused. It is never read as other data."""

import json
import os
import random
import shutil

import duckdb
import pyarrow as pa
import pytest

import trainprobe
from tests.runs import cli, fit, mlp
from trainprobe.errors import TrainprobeError
from trainprobe.store.folder import Folder
from trainprobe.store.run.batches import read_batch
from trainprobe.store.run.losses import read_losses
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.memory import read_timeline
from trainprobe.store.run.metrics import MetricsReader, MetricsWriter
from trainprobe.store.run.profile import check_files, read_window
from trainprobe.store.steps.whole import WholeFolder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    with trainprobe.record(root / "record", steps=[0], tensors=["0"]):
        fit(mlp(), 12)
    spiking = iter([1] * 12 + [1e4, 1])
    with trainprobe.monitor(root / "monitor", save_batch=True, recordings=0):
        fit(mlp(), 14, lambda model, x: model(x).square().mean() * next(spiking))
    with trainprobe.memory(root / "memory", steps=[1]):
        fit(mlp())
    with trainprobe.profile(root / "profile", steps=[1]):
        fit(mlp())
    writer = MetricsWriter(Folder(str(root / "killed/rank0")))
    for frame in list(MetricsReader(Folder(str(root / "monitor/rank0"))).frames())[:4]:
        writer.append(frame)
    return root


def frames(folder, _):
    found = MetricsReader(Folder(os.path.dirname(folder.path))).frames()
    return [(frame.step, {metric: frame.named(metric) for metric in frame.metrics}) for frame in found]


def whole(folder, name):
    data = folder.read(name)
    numbers = getattr(whole, "numbers", None) or json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    whole.numbers = [number for number in numbers if number.isdecimal()]
    return [WholeFolder(folder).read(name, number).tolist() for number in whole.numbers]


def profiled(folder, name):
    check_files(folder, read_window(folder))
    return folder.read(name)


def json_file(folder, name):
    """A flip in the name of the checksum leaves a key that nothing reads."""
    return {key: value for key, value in read_json(folder, name).items() if len(set(key) ^ set("checksum")) > 2}


READERS = {
    "record/run.json": json_file,
    "record/rank0/worker.json": json_file,
    "record/rank0/end.json": json_file,
    "record/rank0/config.json": json_file,
    "record/rank0/step0/step.json": json_file,
    "record/rank0/step0/whole0.safetensors": whole,
    "record/rank0/losses.csv": lambda folder, _: list(read_losses(folder).by_step.items())[:11],
    "monitor/rank0/metrics/0.parquet": frames,
    "killed/rank0/metrics/0.arrow": lambda *file: frames(*file)[:3],
    "monitor/rank0/batch12.safetensors": lambda folder, _: [
        (passes, {key: blob.tobytes() for key, blob in sorted(blobs.items())})
        for passes, blobs in [read_batch(folder, 12)]
    ],
    "memory/rank0/memory/memory.json": json_file,
    "memory/rank0/memory/step1/blocks.parquet": lambda f, _: read_timeline(Folder(os.path.dirname(f.path)), 1).blocks,
    "profile/rank0/profile1/trace.json": profiled,
    "profile/rank0/profile1/notes.json": profiled,
}


@pytest.mark.parametrize("name", READERS)
def test_a_flipped_bit_is_refused_or_changes_nothing(stored, name, tmp_path):
    run = name.partition("/")[0]
    shutil.copytree(stored / run, tmp_path / run)
    path, chance = tmp_path / name, random.Random(name)
    content, refused = path.read_bytes(), 0
    right = repr(READERS[name](Folder(str(path.parent)), path.name))
    for _ in range(100):
        changed = bytearray(content)
        changed[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        path.write_bytes(changed)
        try:
            assert repr(READERS[name](Folder(str(path.parent)), path.name)) == right
        except TrainprobeError as error:
            refused += "is damaged" in str(error)
    assert refused > 70


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def drop_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def grow_to_4_gb(path):
    os.truncate(path, 4 << 30)


def make_endless(path):
    path.unlink()
    os.mkfifo(path)


def renumber(path):
    path.rename(path.with_name("1.parquet"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("record/rank0/config.json", cut_in_half),
        ("record/rank0/config.json", grow_to_4_gb),
        ("record/run.json", grow_to_4_gb),
        ("record/run.json", make_endless),
        ("record/rank0/step0/calls.parquet", grow_to_4_gb),
        ("record/rank0/losses.csv", drop_last_line),
        ("record/rank0/losses.csv", os.unlink),
        ("monitor/rank0/metrics/0.parquet", cut_in_half),
        ("monitor/rank0/metrics/0.parquet", os.unlink),
        ("monitor/rank0/metrics/0.parquet", renumber),
    ],
)
def test_compare_refuses_a_damaged_run_in_one_line(stored, name, damage, tmp_path):
    run = name.partition("/")[0]
    shutil.copytree(stored / run, tmp_path / run)
    damage(tmp_path / name)
    code, _, error = cli("compare", stored / run, tmp_path / run)
    assert (code, error.count("\n")) == (2, 1) and "is damaged" in error


def test_other_line_ends_and_a_bom_are_no_damage(stored, tmp_path):
    run = shutil.copytree(stored / "record", tmp_path / "run")
    for path in [*run.rglob("*.json"), *run.rglob("*.csv")]:
        path.write_bytes(b"\xef\xbb\xbf" * (path.suffix == ".json") + path.read_bytes().replace(b"\n", b"\r\n"))
    assert trainprobe.compare(stored / "record", run).verdict == "match"


def test_other_programs_still_read_the_metrics(stored):
    assert duckdb.sql(f"select max(step) from '{stored}/monitor/rank0/metrics/*.parquet'").fetchall() == [(13,)]
    assert len(list(pa.ipc.open_stream((stored / "killed/rank0/metrics/0.arrow").read_bytes()))) == 4

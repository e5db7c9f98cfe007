"""`trainprobe monitor`, and the files that it writes."""

import csv
import json
import math
import pathlib
import shutil
import signal
import sys

import duckdb
import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainprobe
from tests.health.jobs import Job, findings, frames
from tests.launch.jobs import free_port
from tests.runs import ROOT, cli, edit_json, fit, mlp, run_command, steps
from trainprobe.store.folder import Folder
from trainprobe.store.run import metrics
from trainprobe.store.run.metrics import Frame, MetricsReader, MetricsWriter, Series

JOB = ROOT / "tests/jobs/monitored.py"


def test_a_killed_job_leaves_every_finished_step_and_its_exports(tmp_path):
    run, table, board = tmp_path / "run", tmp_path / "out/metrics.csv", tmp_path / "board"
    done = run_command("monitor", "-o", run, "--csv", table, "--tensorboard", board, JOB, "killed")
    assert done.returncode == -signal.SIGKILL
    assert "step 17, rank 0: the loss jumps" in done.stderr and "records step 18 in full" in done.stderr
    assert [frame.step for frame in frames(run)] == list(range(22)) and steps(run) == [18]

    losses = [frame.number("loss") for frame in frames(run)]
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [float(row["value"]) for row in rows if row["metric"] == "loss"] == pytest.approx(losses)
    assert "'=SUM(A1)" in {row["name"] for row in rows}
    events = EventAccumulator(str(board)).Reload()
    assert [event.value for event in events.Scalars("loss")] == losses
    assert [event.step for event in events.Scalars("update.ratio/0.weight")] == [0, 10, 18, 20]

    code, out, err = cli("monitor", run, "--json")
    result = json.loads(out)
    assert (code, result["findings"][0]["code"], result["findings"][0]["step"]) == (1, "loss-spike", 17)
    assert result["recorded"] == [18] and "UNHEALTHY" in err


@pytest.mark.acceptance
def test_the_wrapper_compares_the_ranks_of_a_torchrun_job(tmp_path):
    torchrun = pathlib.Path(sys.executable).with_name("torchrun")
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    done = run_command("monitor", "-o", tmp_path, "--", torchrun, *options, JOB, "raises")
    assert done.returncode == 1 and "ranks 0-1 read the same batch [same-batch]" in done.stderr
    *alarms, ending = findings(tmp_path)
    assert [finding.evidence["ranks"] for finding in alarms] == [[0, 1]] * 3 and ending.code == "job-failed"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return Job(steps=12).monitored(tmp_path_factory.mktemp("healthy"))


def test_a_healthy_run_exits_with_0_and_can_be_queried(healthy):
    code, out, _ = cli("monitor", healthy)
    assert code == 0 and "HEALTHY  no rule fired" in out and "12 steps of rank 0; layers in 2" in out
    query = f"select count(*) from '{healthy}/rank0/metrics/*.parquet' where metric = 'loss'"
    assert duckdb.sql(query).fetchall() == [(12,)]


def test_a_restarted_job_is_judged_in_both_attempts(healthy, tmp_path):
    run = Job(steps=21, zeroes=False).monitored(tmp_path / "run")
    shutil.move(run / "rank0", run / "rank0.1")
    shutil.copytree(healthy / "rank0", run / "rank0")
    assert [(finding.code, finding.evidence["attempt"]) for finding in findings(run)] == [("gradients-not-zeroed", 1)]


def test_a_run_in_an_object_store():
    Job(steps=3).monitored("memory://monitored")
    assert len(frames("memory://monitored")) == 3
    fsspec.filesystem("memory").rm("/monitored", recursive=True)


def test_bad_input_gets_one_line(healthy, tmp_path, record):
    cut = shutil.copytree(healthy, tmp_path / "cut") / "rank0/metrics/0.parquet"
    cut.write_bytes(cut.read_bytes()[:500])
    shutil.rmtree(shutil.copytree(healthy, tmp_path / "empty") / "rank0/metrics")
    edit_json(tmp_path / "empty/rank0/end.json", appended={})  # as if it had written none
    for words, cause in (
        (["monitor"], "name a RUN"),
        (["monitor", JOB], "give -o RUN"),
        (["monitor", "python", JOB], "give -o RUN"),
        (["monitor", tmp_path / "absent"], "does not exist"),
        (["monitor", record(fit, mlp())], "has no metrics"),
        (["monitor", tmp_path / "cut"], "0.parquet is damaged"),
        (["monitor", tmp_path / "empty"], "no monitored step"),
        (["monitor", healthy, "--interval", "5"], "--interval is for monitoring a job"),
        (["monitor", healthy, "--recordings", "0"], "--recordings is for monitoring a job"),
        (["monitor", healthy, "--csv", healthy], "choose another --csv"),
        (["monitor", "-o", tmp_path / "new", "--interval", "0", JOB], "give 1 or more"),
        (["monitor", "-o", healthy, JOB], "--overwrite"),
        (["monitor", "-o", healthy, "--overwrite", "--csv", healthy, JOB], "choose another --csv"),
        (["compare", healthy, tmp_path / "empty"], "no monitored step"),
        (["compare", healthy, healthy, "--mapping", "names.yaml"], "leave the mapping out"),
    ):
        code, out, err = cli(*words)
        assert (code, out, err.count("\n")) == (2, "", 1) and cause in err, words
    assert len(frames(healthy)) == 12
    with pytest.raises(trainprobe.TrainprobeError, match="--save-batch"):
        trainprobe.load_batch(healthy, 3)


SERIES = st.dictionaries(st.text(max_size=5), st.floats(), min_size=1, max_size=4)
FRAMES = st.lists(st.dictionaries(st.sampled_from(["loss", "a.b", "é"]), SERIES, min_size=1), min_size=1, max_size=7)


@settings(max_examples=25)
@given(FRAMES, st.integers(0, 60))
def test_frames_come_back_as_written_however_the_last_is_cut(tmp_path_factory, contents, cut):
    def plain(frame):
        return {m: {n: "nan" if math.isnan(v) else v for n, v in frame.named(m).items()} for m in frame.metrics}

    folder = Folder(str(tmp_path_factory.mktemp("frames")))
    written = [
        Frame(step, {m: Series(tuple(own), np.array([*own.values()])) for m, own in content.items()})
        for step, content in enumerate(contents)
    ]
    writer, follower, followed = MetricsWriter(folder), MetricsReader(folder), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_FRAMES", 3)
        for frame in written:
            writer.append(frame)
            followed += follower.frames()
    assert list(map(plain, followed)) == list(map(plain, written))
    for stream in pathlib.Path(folder.path).glob("metrics/*.arrow") if cut else ():
        stream.write_bytes(stream.read_bytes()[:-cut])
        written.pop()
    assert list(map(plain, MetricsReader(folder).frames())) == list(map(plain, written))

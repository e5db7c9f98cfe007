"""Each collector, killed at a random moment and on a disk that fills up."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.runs import ROOT, cli, command, on_small_disk, steps
from trainprobe.analysis.monitor.analysis import analyse, open_monitored

JOB = ROOT / "tests/jobs/endless.py"
# Its options, and the commands that read its run.
COLLECTORS = {
    "record": (["--steps=all"], ["overflow", "compare", "migrate"]),
    "precheck": (["--steps=all"], ["precheck"]),
    "monitor": (["--interval=2"], ["monitor"]),
    "profile": (["--steps=1-2,5-6,9-10,13-"], ["analyze"]),
    "memory": (["--steps=all"], ["memory"]),
}
SLOW = pytest.mark.acceptance


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    run = tmp_path_factory.mktemp("faulty") / "run"
    subprocess.run(command("record", "-o", run, JOB, 3, "tanh"), check=True, capture_output=True)
    return run


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[SLOW] * bool(seed or name not in ("record", "monitor")))
        for name in COLLECTORS
        for seed in range(8)
    ],
)
def test_a_killed_job_leaves_every_finished_step(name, seed, tmp_path, faulty):
    (options, readers), chance, run = COLLECTORS[name], random.Random(f"{name} {seed}"), tmp_path / "run"
    words = command(name, "-o", run, *options, JOB, 10**9)
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as job:
        lines = [job.stdout.readline() for _ in range(chance.randrange(1, 20))]
        time.sleep(chance.random() / 20)
        os.killpg(job.pid, signal.SIGKILL)
        finished = len(lines + job.stdout.readlines())
    for reader in [*readers, "view"]:
        code, out, error = cli(reader, run, *["--html", tmp_path / "page.html"] * (reader == "view"))
        assert code in (0, 1) or error.count("\n") == 1 or "INCONCLUSIVE" in out, (reader, error)
    if name in ("record", "precheck"):
        assert steps(run)[:finished] == list(range(finished))
    if name == "record":
        assert cli("compare", faulty, run)[0] == 1
    if name == "monitor":  # a step's numbers are read during the next
        assert analyse(open_monitored(run), []).steps >= finished - 1


@SLOW
@pytest.mark.parametrize("kilobytes", [8, 16, 32, 64, 128])
@pytest.mark.parametrize("name", ["record", "monitor", "profile", "memory"])
def test_a_full_disk_changes_no_loss(name, kilobytes, tmp_path):
    plain = subprocess.run([sys.executable, JOB, "200"], capture_output=True, text=True).stdout
    (options, readers), run = COLLECTORS[name], tmp_path / "run"
    collect = shlex.join(command(name, "-o", run, *options, JOB, 200))
    done = on_small_disk(tmp_path, kilobytes, f"{collect} && ({shlex.join(command(readers[0], run))} >&2; true)")
    assert (done.returncode, done.stdout) == (0, plain), done.stderr
    assert done.stderr.count("No space left") <= 1, done.stderr
    assert "Traceback" not in done.stderr and "internal error" not in done.stderr, done.stderr

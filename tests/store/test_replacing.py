"""`--overwrite` replaces a run only with a new one, and then all of it."""

import contextlib
import shutil
import sys

import pytest

import trainprobe
from tests.runs import cli, fit, mlp, steps
from trainprobe.collect import attach
from trainprobe.collect.preparing import PreparedRun
from trainprobe.collect.settings import Settings
from trainprobe.errors import TrainprobeError
from trainprobe.store.folder import open_folder


def files(run):
    return {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture
def old(record):
    run = record(fit, mlp())
    (run / "precheck").mkdir()
    (run / "precheck/result.json").write_text("{}")
    (run / "notes.txt").write_text("mine")
    return run


@pytest.mark.parametrize("name", ["record", "monitor", "profile", "memory", "precheck"])
@pytest.mark.parametrize("job", ["raise SystemExit(3)", "pass"])
def test_a_job_that_stores_nothing_leaves_the_old_run(old, name, job):
    before = files(old)
    code, _, error = cli(name, "-o", old, "--overwrite", "--", sys.executable, "-S", "-c", job)
    assert code == (2 if job == "pass" or name == "precheck" else 3) and "the earlier run is kept" in error
    assert {name: data for name, data in files(old).items() if name != "live/token"} == before


def test_a_job_that_fails_before_the_chosen_steps_leaves_the_old_run(old):
    before = files(old)
    with pytest.raises(KeyError), trainprobe.record(old, steps=[5], overwrite=True):
        fit(mlp(), 2)
        raise KeyError
    assert files(old) == before


@pytest.mark.parametrize("name", ["record", "monitor", "profile"])
def test_so_does_a_job_that_fails_in_its_first_step(old, name):
    before, options = files(old), {} if name == "monitor" else {"steps": [0]}
    with pytest.raises(RuntimeError), getattr(trainprobe, name)(old, overwrite=True, **options):
        fit(mlp(), 1, lambda model, x: model(x) @ x)
    assert {name: data for name, data in files(old).items() if name != "live/token"} == before


@pytest.mark.parametrize("name", ["record", "monitor", "profile", "memory"])
def test_nothing_of_the_old_run_outlives_a_new_one(old, name):
    shutil.copytree(old / "rank0", old / "rank1")
    with getattr(trainprobe, name)(old, overwrite=True, **({} if name == "monitor" else {"steps": [1]})):
        fit(mlp())
    assert {path.name for path in old.iterdir()} - {"live"} == {"run.json", "rank0", "notes.txt"}
    assert steps(old) == [1] * (name == "record")


def test_the_old_run_outlives_commands_that_are_killed(old):
    before = files(old)
    for _ in range(2):
        PreparedRun(Settings(str(old), [(0, 0)]), ["job"], overwrite=True)  # and never closed
    with pytest.raises(TrainprobeError, match=r"is in .*\.replaced"):
        trainprobe.compare(old, old)
    assert trainprobe.compare(old / ".replaced", old / ".replaced").verdict == "match"
    assert cli("record", "-o", old, "true")[0] == 2
    assert cli("record", "-o", old, "--overwrite", "false")[0] == 1 and files(old) == before


def test_a_job_in_the_background_replaces_the_run_that_was_put_back(old):
    settings = Settings(str(old), [(1, 1)], command_id="ab")
    PreparedRun(settings, ["job"], overwrite=True).close()
    attach.start(settings)
    fit(mlp())
    attach.stop(None)
    assert steps(old) == [1] and not (old / "rank0.1").exists() and not (old / "precheck").exists()


def test_ranks_that_prepare_for_themselves_never_mix_two_runs(old, monkeypatch):
    for rank in (1, 2):
        shutil.copytree(old / "rank0", old / f"rank{rank}")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":  # rank 1 has failed before rank 0 begins
        monkeypatch.setenv("RANK", rank)
        PreparedRun(Settings(str(old), [(0, 0)]), None, overwrite=True).close()
    assert {path.name for path in (old / ".replaced").iterdir()} == {"run.json", "precheck", "rank0", "rank1", "rank2"}
    with trainprobe.record(old, steps=[1], overwrite=True):
        fit(mlp())
    assert {path.name for path in old.iterdir()} == {"run.json", "rank0", "notes.txt"}


def test_a_run_in_an_object_store_is_replaced_alike(request):
    url = f"memory://{request.node.name}"
    for chosen, count in (([0], 3), ([7], 3), ([1], 3)):
        with trainprobe.record(url, steps=chosen, overwrite=True):
            fit(mlp(), count)
        assert trainprobe.compare(url, url).compared["steps"] == [chosen[0] % 7]
        assert open_folder(url).names() == ["rank0", "run.json"]
    with contextlib.suppress(OSError):
        open_folder(url).remove()

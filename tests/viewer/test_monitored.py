"""Monitored jobs and logged curves, in a browser."""

import contextlib
import os
import pathlib
import shutil
import sys
import time

import msgspec
import pytest
from playwright.sync_api import expect

import trainprobe
from tests.runs import cli, command, edit_json, fit, mlp
from tests.viewer.browser import address, button, painted, press, region, serving, settled, tip
from tests.watching.simulated import heartbeat
from tests.watching.test_live import eventually, started
from trainprobe.viewer.site import Site

STOPPING = pathlib.Path(__file__).with_name("stopping.py")
THREE_RANKS = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]


@pytest.mark.parametrize("names", [("short", "long"), ("long", "short")])
def test_runs_of_two_lengths_are_compared_step_by_step(view, samples, names):
    page = view(*names, at="#/health?scale=bench&layer=0")
    canvas = page.get_by_role("img", name="by layer and step")
    assert {tip(canvas, x, 30)[-1] for x in (0.1, 0.2, 0.3)} == {"1×"}
    assert not painted(canvas, "inherited") and not painted(canvas, "accent")
    ratios = Site([str(samples[name]) for name in names]).ask("against", metric="activation.rms")["ratios"]
    assert {ratio for row in ratios for ratio in row} - {None} == {1}
    _, bench, target = tip(page.get_by_role("img", name="RMS of 0"), 0.2, 0.5)
    assert bench.split() == ["benchmark", target.split()[1]]


def test_a_light_benchmark_leaves_the_targets_layers(view):
    page = view("light", "short", at="#/health?scale=bench&layer=0")
    assert tip(page.get_by_role("img", name="Loss", exact=True), 0.12, 0.5)[1].startswith("benchmark")
    assert tip(page.get_by_role("img", name="by layer and step"), 0.5, 30)[0] == "0"
    assert not page.get_by_role("alert").count()


def test_logged_curves_alone_and_against_a_run(view, samples, tmp_path):
    lines = [f"{step},{10 / (step + 1)},{step % 3}" for step in range(40)]
    (path := tmp_path / "curves.csv").write_text("\n".join(["step,loss,grad_norm", *lines]))
    page = view(path)
    assert address(page)["view"] == "health" and region(page, "Gradient norm").is_visible()
    assert tip(page.get_by_role("img", name="Loss", exact=True), 66, 0.5) == ["step 0", "10"]
    page = view(path, "calm")
    assert tip(page.get_by_role("img", name="Loss", exact=True), 66, 0.5)[:2] == ["step 0", "benchmark 10"]
    assert trainprobe.compare(path, samples["calm"]).findings[0].message[:20] in page.locator(".banner").inner_text()


@contextlib.contextmanager
def beating(samples, folder):
    """A copy of a run as another machine would leave it while it runs, and a function that writes its heartbeat."""
    run = shutil.copytree(samples["light"], folder / "run")
    (run / "rank0/end.json").unlink()
    (run / "rank0/worker.json").write_text('{"host": "elsewhere", "rank": 0, "world_size": 1}')

    def beat(step, age=0):
        own = msgspec.structs.replace(heartbeat(0, size=1, step=step), time=time.time() - age)
        (run / "rank0/pulse.json").write_bytes(msgspec.json.encode(own))

    yield run, beat


def test_the_live_view_outlasts_a_silence_and_a_restart_and_keeps_the_focus(samples, tmp_path, page):
    with beating(samples, tmp_path) as (run, beat):
        beat(7, age=100)
        with serving(run) as server:
            page.goto(server.link)
            assert "no rank has sent a heartbeat" in settled(page).locator(".banner").inner_text()
            region(page, "Last reported state").get_by_role("button", name="host", exact=True).focus()
            beat(8)
            expect(region(page, "Now").locator("tbody")).to_contain_text("8")
            assert page.evaluate("document.activeElement.textContent") == "host"
        page.context.set_offline(True)  # the connection that the browser keeps would outlive the server
        expect(page.get_by_role("alert")).to_contain_text("The server has stopped")
        page.context.set_offline(False)
        beat(9123)
        with serving(run, address=str(server.server_address[1])):
            expect(region(page, "Now").locator("tbody")).to_contain_text("9,123")
            page.goto("about:blank")
    page.faults[:] = [fault for fault in page.faults if "net::ERR_" not in fault]


def test_a_job_that_has_just_started_is_waited_for(page, tmp_path):
    (script := tmp_path / "job.py").write_text("import time\ntime.sleep(600)\n")
    with started(command("monitor", "-o", tmp_path / "run", script)):
        eventually((tmp_path / "run/run.json").exists)
        assert cli("view", tmp_path / "run", "--html", tmp_path / "report.html")[0] == 0
        with serving(tmp_path / "run") as server:
            page.goto(server.link)
            assert "No rank has reported its state yet" in settled(page).locator("main").inner_text()
            assert "not finished a step yet" in press(page, "7").get_by_role("alert").inner_text()
            assert "Nothing found so far" in press(page, "0").locator("main").inner_text()
            page.goto("about:blank")


def assert_rank_1_is_first(page):
    expect(press(page, "0").locator(".findings li").first.locator(".place")).to_contain_text("rank 1", timeout=30_000)
    expect(press(page, "4").locator(".finding .place").first).to_contain_text("rank 1", timeout=30_000)


@pytest.mark.acceptance
@pytest.mark.parametrize("how", ["raise", "exit", "kill", "kill early", "stall"])
def test_the_rank_that_stopped_comes_before_those_that_lost_it(page, tmp_path, how):
    with contextlib.ExitStack() as stack:
        words = command("monitor", "-o", tmp_path / "run", "--", *THREE_RANKS, STOPPING, how)
        job = stack.enter_context(started(words, env=os.environ | {"OMP_NUM_THREADS": "1"}))
        eventually(lambda: len(list(tmp_path.glob("run/rank*/metrics/*"))) == 3)
        server = stack.enter_context(serving(tmp_path / "run"))
        if how == "stall":  # while the others still wait
            page.goto(server.link)
            assert_rank_1_is_first(settled(page))
        job.wait(120)
        page.goto("about:blank")
        page.goto(server.link)
        assert_rank_1_is_first(settled(page))
        press(page, "7").get_by_label("Metric of ranks").select_option("gradient.norm")
        canvas = settled(page).get_by_role("img", name="by rank and step")
        assert tip(canvas, 80, 50)[:2] == ["rank 1", "step 0"]
        # The gradients have been reduced, so they are the same on all ranks.
        assert tip(button(page, "Relative to the median rank").get_by_role("img", name="by rank"), 80, 70)[-1] == "1×"


@pytest.mark.parametrize("stopped", [0, 2])
def test_of_two_silent_ranks_the_one_that_was_killed_comes_first(tmp_path, stopped):
    """The launcher has stopped one of its victims before that wrote its last heartbeat."""
    with trainprobe.monitor(run := tmp_path / "run", light=True):
        fit(mlp())
    for rank in (1, 2):
        shutil.copytree(run / "rank0", run / f"rank{rank}")
    for rank in range(3):
        folder, has_told = run / f"rank{rank}", rank == 2 - stopped
        edit_json(folder / "worker.json", rank=rank, world_size=3, pid=0)
        edit_json(folder / "end.json", how="exception", exception="RuntimeError")
        state = {"state": "failed", "activity": "communication"} if has_told else {"state": "running"}
        edit_json(folder / "pulse.json", rank=rank, world_size=3, time=time.time() - (90 if has_told else 91), **state)
    (run / "rank1/end.json").unlink()
    findings = Site([str(run)]).ask("live")["findings"]
    assert [own["rank"] for own in findings] == [1, stopped, 2 - stopped]

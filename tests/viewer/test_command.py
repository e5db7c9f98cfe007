"""The command, its server, its report, and the tab in TensorBoard."""

import http.client
import json
import re
import shutil
import signal
import subprocess
import sys
import urllib.parse

import pytest
import torch

import trainprobe
from tests.runs import cli, command, fit, mlp
from tests.train.ranks import on_ranks
from tests.viewer.browser import address, button, painted, press, rows, search, serving, settled
from tests.viewer.samples import MARKUP, STORED
from trainprobe.viewer.answers import accuracy, graph
from trainprobe.viewer.site import Site


def get(url, path, **headers):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc.replace("0.0.0.0", "127.0.0.1"))
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode(), response.headers


def test_it_serves_on_loopback_until_interrupted():
    words = command("view", STORED / "bench", "--no-browser", STORED / "target")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", url)
            assert json.loads(get(url, "/api/overview")[1])["comparison"]["verdict"] == "diverged"
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()


def test_another_host_name_is_refused():
    with serving(STORED / "bench") as server:
        for host in ("example.com", "127.0.0.1.example.com", "localhost.example.com:80", ""):
            assert get(server.url, "/api/overview", Host=host)[0] == get(server.url, "/", Host=host)[0] == 403
        status, _, headers = get(server.url, "/", Host="localhost:1234")
        assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]


def test_another_address_needs_the_token(page):
    with serving(STORED / "bench", address="0.0.0.0:0") as server:
        wrong = f"trainprobe{server.server_address[1]}=x"
        for path in ("/", "/page/start.js", "/api/overview", "/api/overview?token=", "/?token=%ff"):
            assert get(server.url, path)[0] == get(server.url, path, Cookie=wrong)[0] == 401
        page.goto(server.link.replace("0.0.0.0", "127.0.0.1"))
        assert settled(page).get_by_role("treeitem").count() and server.token not in page.url


def test_nothing_outside_the_runs_is_served(tmp_path):
    logs, outside = shutil.copytree(STORED / "launch", tmp_path / "logs"), tmp_path / "private.log"
    outside.write_text("kept to itself\n")
    for state in logs.glob("rank_*/state.json"):
        state.write_text(json.dumps(json.loads(state.read_text()) | {"log": str(outside)}))
    with serving(logs) as server:
        for path in ("/page/../site.py", "/page/%2e%2e/site.py", f"/{outside}", "/worker_0.log", "/api/__init__"):
            assert get(server.url, path)[0] == 404
        (finding,) = json.loads(get(server.url, "/api/failure")[1])["findings"]
        assert (finding["evidence"]["log"], finding["excerpt"]) == (str(outside), [])
        assert "refused" in json.loads(get(server.url, f"/api/failure?site={outside}")[1])


@pytest.mark.parametrize(
    "query",
    ["graph", "graph?rank=0&step=0&phase=forward", "slices?lanes=0.0.-1&start=0&end=1&columns=1", "tracks?source=7",
     "event?source=0&row=-1", "totals?sources=0&start=1e99&end=x", "shapes?rank=5", "memory", "heat?metric=x"],
)  # fmt: skip
def test_a_wrong_question_is_refused_in_words(query):
    with serving(STORED / "profile") as server:
        refusal = json.loads(get(server.url, f"/api/{query}")[1])["refused"]
    assert "internal" not in refusal and "; " in refusal


def test_bad_input_is_one_line(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "trace.json").write_text("[1, 2")
    (shutil.copytree(STORED / "bench", tmp_path / "cut") / "rank0/step0/calls.parquet").write_text("PAR1")
    for words, cause in [
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path / "empty"], "nothing to show"),
        ([tmp_path / "trace.json"], "trace.json"),
        ([tmp_path / "cut"], "damaged"),
        ([STORED / "bench"] * 3, "3 paths"),
        ([STORED / "bench", "--serve", "x"], "--serve"),
        ([STORED / "bench", "--html", tmp_path], "not a file name"),
        ([STORED / "bench", "--html", tmp_path / "trace.json/x.html"], "cannot write"),
    ]:
        code, out, err = cli("view", *words)
        assert (code, out) == (2, "") and cause in err.splitlines()[-1] and "Traceback" not in err


def test_a_damaged_part_leaves_the_rest(tmp_path):
    (shutil.copytree(STORED / "bench", tmp_path / "cut") / "rank0/step0/calls.parquet").write_text("PAR1")
    overview = Site([str(tmp_path / "cut"), str(STORED / "launch")]).ask("overview")
    assert [finding["view"] for finding in overview["findings"]] == ["failure", "graph"]
    assert overview["findings"][1]["code"] == "unreadable"


def test_answers_are_cached_until_a_run_changes(samples, tmp_path, cache, monkeypatch):
    paths = [str(shutil.copytree(samples[name], tmp_path / name)) for name in ("bench", "ported")]
    monkeypatch.setattr("trainprobe.viewer.site._WORTH_KEEPING_BYTES", 0)
    first = Site(paths).ask("graph", rank=0, step=0, phase="forward")
    with monkeypatch.context() as patch:
        patch.setattr(accuracy, "compare_paths", None)
        assert Site(paths).ask("graph", rank=0, step=0, phase="forward") == first
    for file in cache.glob("*.answer"):
        file.write_bytes(file.read_bytes()[:50])
    site = Site(paths)
    assert site.ask("graph", rank=0, step=0, phase="forward") == first
    shutil.rmtree(paths[1])
    shutil.copytree(paths[0], paths[1])
    site.refresh()
    assert site.ask("overview")["comparison"]["verdict"] == "match"


def test_the_page_finds_what_compare_has_left_in_the_cache(samples, monkeypatch):
    monkeypatch.setattr("trainprobe.viewer.site._WORTH_KEEPING_BYTES", 0)
    for names, place in ((("scaled", "masked"), {"step": 1}), (("bench", "accumulated"), {"step": 0})):
        paths, question = [str(samples[name]) for name in names], {"rank": 0, "phase": "backward", **place}
        with monkeypatch.context() as patch:
            patch.setenv("TRAINPROBE_CACHE", "off")
            expected = Site(paths).ask("overview"), Site(paths).ask("graph", **question)
        assert cli("compare", *paths)[0] == 1
        with monkeypatch.context() as patch:
            patch.setattr(accuracy, "compare_paths", None)
            patch.setattr(graph, "compare_rank", None)
            assert (Site(paths).ask("overview"), Site(paths).ask("graph", **question)) == expected
    assert cli("compare", *paths, "--tolerance", 0.1)[0] == 0
    assert Site(paths).ask("overview")["comparison"]["verdict"] == "diverged"


def train_rank(folder, is_faulty):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    model.module[1].approximate = "tanh" if is_faulty and torch.distributed.get_rank() == 1 else "none"
    with trainprobe.record(folder, steps="0-7"):
        fit(model, 8)


@pytest.mark.acceptance
def test_a_fault_on_another_rank_in_a_report_and_on_its_victim(tmp_path, page, view):
    runs = tmp_path / "bench", tmp_path / "target"
    for run in runs:
        on_ranks(2, train_rank, run, run is runs[1])
    assert cli("compare", *runs, "-o", tmp_path / "out")[0] == 1
    page.goto((tmp_path / "out/report.html").as_uri())
    press(settled(page), "0", "1")
    assert page.locator("[data-side=target].origin .name").inner_text() == "gelu" and address(page)["rank"] == "1"
    steps = page.get_by_label("Step").locator("option").all_text_contents()
    assert len(steps) == 6 and not page.get_by_label("Rank").count()
    page.get_by_label("Step").select_option(steps[-1])
    assert not settled(page).get_by_role("alert").count()
    victim = view(*runs, at="#/graph?rank=0&step=0&phase=optimizer")
    assert victim.locator(".node.inherited").count() and not victim.locator(".origin, .holds, .rounding").count()


def test_compare_writes_a_report_that_needs_nothing_else(samples, tmp_path, page):
    assert cli("compare", samples["markup_bench"], samples["markup_target"], "-o", tmp_path / "out")[0] == 1
    report = (tmp_path / "out/report.html").rename(tmp_path / "alone.html")
    page.context.set_offline(True)
    page.goto(report.as_uri())
    panel = settled(page).get_by_role("complementary", name="Node")
    assert page.locator("[data-side=target].origin .name").inner_text() == "sigmoid" and MARKUP in panel.text_content()
    assert "[12, 32]" in search(button(page, "Backward"), "gelu").get_by_role("complementary", name="Node").inner_text()
    assert "alert(" not in report.read_text()


def test_a_report_holds_every_view(samples, tmp_path, page):
    def opened(*paths):
        report = tmp_path / f"{paths[0].name}.html"
        assert cli("view", *paths, "--html", report)[0] == 0
        page.goto(report.as_uri())
        return settled(page)

    opened(samples["served"], samples["leak"])
    timeline = press(page, "2").get_by_role("img", name="Timeline")
    assert painted(timeline, "module") and "levels" not in page.locator(".labels").inner_text()
    whole = timeline.screenshot()
    press(page, "w")  # where the modules lie depends on the machine's load, but there is always a step
    assert painted(timeline, "range") and timeline.screenshot() != whole
    assert "trainprobe view" in press(page, "r").get_by_role("alert").inner_text()
    for key, name in (
        ("3", "Operators"),
        ("4", "A step on each rank"),
        ("5", "Latency"),
        ("6", "Source lines at the peak"),
    ):
        assert rows(press(page, key).get_by_role("region", name=name, exact=True))
    opened(samples["spike"], STORED / "launch")
    for key, name in (("9", "The cause is on rank 1"), ("7", "Layers by step"), ("4", "Last reported state")):
        assert press(page, key).get_by_role("region", name=name).is_visible()


def test_a_real_tensorboard_shows_the_graph(samples, tmp_path, page):
    for name in ("bench", "ported"):
        shutil.copytree(samples[name], tmp_path / "job" / name)
    options = ["--logdir", tmp_path, "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.PIPE) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\S+", line.decode())))
            page.goto(f"{url}#trainprobe")
            frame = page.frame_locator("iframe[src*=trainprobe]")
            assert frame.locator("[data-side=target].origin .name").inner_text() == "gelu"
            frame.get_by_text("none in the benchmark, tanh in the target").wait_for()
            frame.get_by_label("Benchmark").select_option("")
            frame.get_by_role("img", name="Largest magnitude").wait_for()
            assert "refused" in get(url, "/data/plugin/trainprobe/api/overview?target=..")[1]
        finally:
            process.terminate()

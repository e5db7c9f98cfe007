"""The other views, in a browser."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.profiling.simulated import Rank
from tests.runs import cli
from tests.viewer.browser import address, button, click, painted, press, region, rows, settled, tip
from tests.viewer.samples import MARKUP, STORED
from trainprobe.common.units import memory_text
from trainprobe.store.run.metrics import Series
from trainprobe.viewer.columns import Columns
from trainprobe.viewer.site import Site


def test_operators_by_name_shape_and_module(view, samples):
    page, tables = view("profile", at="#/operators"), trainprobe.analyze(samples["profile"]).tables
    shown = rows(region(page, "Operators"))
    assert [row["operator"] for row in shown] == [row["operator"] for row in tables["operators"]]
    assert (
        rows(region(button(page, "calls"), "Operators"))[0]["calls"]
        == f"{max(r['calls'] for r in tables['operators']):g}"
    )
    button(page, "Shapes").get_by_label("Filter").fill("aten::gelu")
    page.reload()
    (gelu,) = rows(region(settled(page), "Shapes"))
    assert re.findall(r"\d+", gelu["shapes"]) == ["4", "64", "384"] and gelu["calls"] == "3"
    assert "blocks.2.mlp" in {row["module"] for row in rows(region(button(page, "Modules"), "Modules"))}


def test_the_difference_between_two_profiles(view, samples):
    page = view("profile", "slower", at="#/operators")
    changes = trainprobe.analyze(samples["slower"], against=samples["profile"]).tables["changed_operators"]
    shown = rows(region(page, "What changed from the benchmark"))
    assert [row["operator"] for row in shown] == [row["operator"] for row in changes]
    assert shown[0]["change"].startswith("+") == (changes[0]["change_ms"] > 0)


def test_the_slow_rank_and_the_slow_link(view, tmp_path):
    for rank in range(3):
        job = Rank(rank, 3)
        for _ in job.steps():
            job.layers(time=1000 if rank == 1 else 500)
            job.collective(1000 if rank == 1 else 11_000)
            job.sync()
        job.write_kineto(tmp_path)
    page = view(tmp_path)
    ranks = region(page, "A step on each rank")
    assert address(page)["view"] == "cluster" and ranks.locator("tr.marked td").first.inner_text() == "1"
    assert [row["compute"] for row in rows(ranks)] == ["10 ms", "20 ms", "10 ms"]
    assert tip(page.get_by_role("img", name="Time in collectives"), 100, 20 + 26 + 13) == ["rank 1, all_reduce", "1 ms"]
    link = tip(view("npu").get_by_role("img", name="Traffic from the rank of each row"), 52 + 96 * 2 + 40, 20 + 30 + 15)
    assert link[0] == "rank 1 to 2, over HCCS" and link[1].endswith(": 5 GB/s")


def test_a_services_requests_batches_and_latencies(view):
    page = view("served", at="#/service")
    assert page.locator(".figure strong").all_text_contents()[:2] == ["24", "40"]
    latencies = rows(region(page, "Latency"))
    assert [row["latency"] for row in latencies] == ["queueing", "first token", "per output token", "whole request"]
    assert all(row["p99"].endswith("s") and row["requests"] == "24" for row in latencies)
    lives = page.get_by_role("img", name="Each request")
    assert all(painted(lives, colour) for colour in ("faint", "series-0", "series-1"))
    assert [line.split()[0] for line in tip(lives, 100, 8)] == ["request", "queueing", "prefill", "decode"]
    assert tip(page.get_by_role("img", name="Batch size"), 65, 0.5)[0] == "prefill of 4"


def test_memory_over_time_and_at_its_peak(view, samples):
    page, report = view("leak"), trainprobe.explain_memory(samples["leak"])
    peak = memory_text(report.peak["bytes"])
    assert address(page)["view"] == "memory" and page.locator(".figure strong").first.inner_text() == peak
    assert "leaky.py" in region(page, "Source lines at the peak").locator("tr.marked").first.inner_text()
    stacked = page.get_by_role("img", name="stacked by kind")
    assert painted(stacked, "series-1") > painted(stacked, "series-4") > painted(stacked, "series-0") > 1000
    assert tip(page.get_by_role("img", name="from step to step"), 0.985, 0.5)[:2] == ["step 11", f"peak {peak}"]
    flame, kinds = page.locator(".flame button"), {row["kind"]: row["bytes"] for row in report.tables["kinds"]}
    activations = flame.filter(has_text=f"activation · {memory_text(kinds['activation'])}")
    share = activations.bounding_box()["width"] / flame.first.bounding_box()["width"]
    assert flame.first.inner_text() == f"peak · {peak}"
    assert share == pytest.approx(kinds["activation"] / report.peak["bytes"], abs=0.01)
    assert address(click(activations))["focus"] == "activation" and not flame.filter(has_text="parameter").count()
    course = Site([str(samples["leak"])]).ask("memory")["course"]
    assert np.sum(list(course["kinds"].values()), axis=0).max() == report.peak["bytes"]


def test_health_curves_and_the_heat_map(view):
    page = view("calm", "spike")
    assert address(page)["view"] == "health" and "step 30" in page.locator(".banner").inner_text()
    step, bench, target = tip(page.get_by_role("img", name="Loss", exact=True), 0.78, 0.5)
    assert step == "step 30" and float(target.split()[1]) > float(bench.split()[1])
    layers = region(page, "Layers by step")
    assert layers.locator("h3").inner_text() == "blocks.1.mlp.down.weight"
    assert 0 < painted(layers.locator("canvas").first, "inherited") < 500  # one cell stands out
    assert press(page, "ArrowDown").locator("h3").inner_text() == "blocks.1.mlp.down.bias"
    page.get_by_label("Metric").select_option("activation.rms")
    assert tip(settled(page).get_by_role("img", name="by layer and step"), 0.995, 26)[:2] == ["bytes", "step 39"]
    calm = view("calm", at="#/health")
    assert not calm.locator(".count").count() and not painted(calm.get_by_role("img", name="Loss", exact=True), "error")


@given(st.lists(st.floats(0, 100) | st.just(np.nan), min_size=1, max_size=200))
def test_merged_steps_keep_their_largest_value(values):
    columns = Columns(16)
    for step, value in enumerate(values):
        columns.add(step, step, Series(("layer",), np.array([value])))
    found = list(columns.columns.values())
    assert len(found) <= 16 and [step for first, last, _ in found for step in range(first, last + 1)] == [
        *range(len(values))
    ]
    np.testing.assert_equal([own.values[0] for *_, own in found], [np.max(values[a : b + 1]) for a, b, _ in found])


def test_two_configurations_and_one(view):
    page = view(STORED / "bench.zip", STORED / "cmp.zip")
    (rate,) = rows(region(page, "Settings"))
    assert (rate["what"], rate["benchmark"], rate["target"]) == ("optimizer.group0.lr", "0.1", "1.1")
    assert "HCCL_DETERMINISTIC" in page.locator("tr.marked").inner_text()
    assert {"name": "numpy", "value": "2.1.0"} in rows(region(view(STORED / "cmp.zip"), "Packages"))


def test_a_failure_and_a_run_beside_its_logs(view):
    page = view("calm", STORED / "launch")
    assert address(page)["view"] == "failure" and "rank 1 skipped all_reduce" in page.locator(".banner").inner_text()
    cause = region(page, "The cause is on rank 1")
    assert "faulty.py" in cause.locator("summary").first.inner_text() and "step 3 loss" in cause.inner_text()
    assert region(press(page, "7"), "Loss").is_visible()


def test_a_traceback_is_shown_down_to_its_exception(view, tmp_path):
    frames = [f'  File "/job/layer{depth}.py", line 3, in forward\n    return inner(x)' for depth in range(40)]
    lines = ["step 1", "Traceback (most recent call last):", *frames, "ValueError: shapes differ", *["bye"] * 50]
    (tmp_path / "train.log").write_text("\n".join(lines))
    log = view(tmp_path).locator(".log")
    assert log.locator(".marked").inner_text().endswith("ValueError: shapes differ")
    assert "step 1" in log.inner_text() and log.inner_text().count("bye") == 8


def test_tokens_by_layers(view, samples, page, tmp_path):
    result, served = trainprobe.compare(samples["rollouts"], by_token=True), view("rollouts")
    assert cli("compare", samples["rollouts"], "--by-token", "-o", tmp_path)[0] == 1
    page.goto((tmp_path / "report.html").as_uri())
    token, point = result.origin["token"], result.findings[0].evidence["point"]
    own = [t for t in result.tokens if t["sequence"] == token["sequence"]]
    for shown in (served, settled(page)):
        assert address(shown)["view"] == "tokens"
        canvas, row = shown.get_by_role("img", name="by layer and token"), result.layers.index(point)
        left = max(map(len, result.layers)) * 6.2 + 14
        width = min(60, (canvas.bounding_box()["width"] - left) / len(own))
        before, at = (tip(canvas, int(left + (token["index"] + by) * width), 30 + 22 * row) for by in (-0.5, 0.5))
        assert at[:2] == [point, f"token {token['index']}, decoded"] and float(before[2]) < 1e-5
        assert float(at[2]) == pytest.approx(own[token["index"]]["errors"][row], rel=0.05)


@pytest.mark.acceptance
def test_the_checks_of_a_self_check(view, samples):
    page, result = view("selfchecked"), trainprobe.explain_selfcheck(samples["selfchecked"])
    shown = rows(region(page, "Checks"))
    assert {row["check"]: row["status"] for row in shown} == {own["name"]: own["status"] for own in result.checks}
    assert page.locator("tr.marked td").nth(1).inner_text() == shown[0]["check"] == "causal"
    assert press(page, "0").get_by_role("status").inner_text() == "A check fails."


def test_the_load_of_experts(view, samples):
    page, tables = view("mixture", at="#/experts"), trainprobe.analyze(samples["mixture"]).tables
    wanted = next(row for row in tables["experts"] if (row["module"], row["expert"]) == ("model.layers.1.mlp", 2))
    shown = tip(page.get_by_role("img", name="Tokens of each expert"), 126 + 96 * 2 + 40, 20 + 26 + 13)
    assert shown[:3] == ["model.layers.1.mlp", "expert 2", f"{wanted['tokens']:g} tokens a step"]
    assert not view("profile").get_by_role("link", name="Experts").count()


def test_each_finding_links_to_its_view_and_the_theme_switches(view):
    page = press(view("npu"), "0")
    links = page.locator(".findings a").evaluate_all("links => links.map(link => link.hash)")
    assert links[0] == "#/cluster?finding=0" and len(links) == page.locator(".findings li").count() > 1
    assert address(press(page, "n", "n"))["finding"] == "1"
    background = "getComputedStyle(document.body).backgroundColor"
    light, dark = page.evaluate(background), press(page, "t").evaluate(background)
    assert int(re.findall(r"\d+", light)[0]) > 200 > 50 > int(re.findall(r"\d+", dark)[0])
    assert press(page, "?").get_by_role("dialog").is_visible()


def test_a_view_without_data_says_which_command_collects_it(view):
    commands = {"1": "record", "2": "profile", "3": "profile", "4": "monitor", "5": "profile", "6": "memory"}
    page = view(STORED / "launch")
    for key, command in (commands | {"7": "monitor", "8": "config_check"}).items():
        assert f"trainprobe {command} " in press(page, key).locator(".empty").inner_text()
    assert "trainprobe launch " in view("profile", at="#/failure").locator(".empty").inner_text()


@pytest.mark.parametrize(
    "at", ["graph?step=9&rank=x&node=-4&phase=", "graph?node=99999&finding=77", "constructor", "%"]
)
def test_a_wrong_address_still_shows_the_graph(view, at):
    assert view("nan", at=f"#/{at}").get_by_role("treeitem").count() > 3


def test_markup_in_a_name_stays_text(view, tmp_path):
    (tmp_path / "<img src=x onerror=alert(3)>.log").write_text(
        f'Traceback (most recent call last):\n  File "/{MARKUP}.py", line 1, in <module>\nValueError: {MARKUP}\n'
    )
    for names, at in [
        (["markup_bench", "markup_target"], "graph"),
        (["markup_bench", "markup_target"], "findings"),
        (["markup_profile"], "operators?by=modules"),
        (["markup_memory"], "memory?by=module&focus=" + MARKUP),
        (["markup_health"], "health?layer=" + MARKUP),
        ([tmp_path], "failure"),
    ]:
        page = view(*names, at=f"#/{at}")
        assert MARKUP in page.locator("main").text_content() and not page.locator("body img, body script").count()

"""Pipelines, ranks by steps, and memory on several ranks: in a browser, served and as a report."""

import pytest
import torch

import trainprobe
from tests.profiling.simulated import Rank
from tests.utilisation.paper import write_pipeline
from tests.viewer.browser import address, button, click, painted, press, rows, settled, tip
from trainprobe.common.units import memory_text
from trainprobe.viewer.report import report
from trainprobe.viewer.site import Site


@pytest.fixture(params=["served", "report"])
def shown(request, tmp_path):
    """shown(path) opens it in one of the two ways."""
    if request.param == "served":
        return request.getfixturevalue("view")

    def open_report(path):
        page = request.getfixturevalue("page")
        (tmp_path / "report.html").write_bytes(report(Site([str(path)])))
        page.goto((tmp_path / "report.html").as_uri())
        return settled(page)

    return open_report


def choose(page, menu, value):
    page.get_by_label(menu, exact=True).select_option(value)
    assert not settled(page).get_by_role("alert").count()
    return page


def offered(page, menu):
    return page.get_by_label(menu, exact=True).locator("option").evaluate_all("all => all.map(own => own.value)")


def test_a_pipelines_passes_and_bubbles(shown, tmp_path):
    page = shown(write_pipeline(tmp_path / "job", "1F1B", [[10_000] * 2], 2))
    canvas = page.get_by_role("img", name="Each stage's passes")
    left, width = 111, canvas.bounding_box()["width"] - 111 - 44

    def at(stage, milliseconds):
        return tip(canvas, int(left + width * milliseconds / 90), 20 + 28 * stage + 12)[1:]

    assert at(0, 15) == ["forward of micro-batch 1, stage 0", "10 ms"]
    assert at(1, 5) == ["bubble in the warm-up", "10 ms", "before the forward of micro-batch 0, stage 1"]
    assert at(1, 80) == ["bubble in the cool-down", "20 ms"]
    assert [row["bubble"] for row in rows(page.get_by_role("region", name="Pipeline"))] == ["30 ms", "30 ms"]
    assert offered(page, "Step") == ["3", "4", "5", "6"] and choose(page, "Step", "5")
    assert at(1, 60) == ["backward of micro-batch 1, stage 1", "20 ms"]
    page.mouse.down()
    page.mouse.up()
    there = address(settled(page))
    assert (there["view"], there["rank"], int(there["to"]) - int(there["from"])) == ("timeline", "1", 20_000_000)


def test_ranks_by_steps_for_any_metric(view, tmp_path):
    for rank in range(3):
        job = Rank(rank, 3)
        for step in job.steps():
            job.layers(4, time=2500 if (rank, step) == (2, 5) else 1000)
            job.collective(7000 if step == 5 and rank != 2 else 1000)
            job.sync()
        job.write_kineto(tmp_path)
    page = choose(view(tmp_path, at="#/cluster"), "Metric", "compute_ms")

    def cell(rank, column):
        return tip(page.get_by_role("img", name="by rank and step"), 52 + 140 * column + 70, 20 + 22 * rank + 11)

    assert [cell(2, 2), cell(2, 1)] == [["rank 2, step 5", "10 ms"], ["rank 2, step 4", "4 ms"]]
    choose(page, "Metric", "exposed_ms")
    assert [cell(0, 2)[1], cell(2, 2)[1]] == ["7 ms", "1 ms"]


def test_a_report_has_the_rank_of_a_timeline_finding_and_offers_only_what_it_holds(tmp_path, page):
    for rank in range(10):
        job = Rank(rank, 10)
        for _ in job.steps(3):
            with job.inside("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
                job.host += 5000 + 100 * rank
            job.layers(2)
            job.sync()
        job.write_kineto(tmp_path / "job")
    site = Site([str(tmp_path / "job")])
    index = [(own["view"], own["rank"]) for own in site.ask("overview")["findings"]].index(("timeline", 9))
    (tmp_path / "report.html").write_bytes(report(site))
    page.goto(f"{(tmp_path / 'report.html').as_uri()}#/timeline?finding={index}")
    ranks = settled(page).locator(".labels .group")
    assert ranks.last.get_attribute("aria-expanded") == "true"
    assert [own.inner_text() for own in ranks.all() if own.is_disabled()] == ["Rank 7: left out", "Rank 8: left out"]
    assert painted(page.get_by_role("img", name="Timeline"), "range")
    assert not offered(button(press(page, "3"), "Shapes"), "Rank")
    click(page.locator("td a").first)
    assert page.get_by_role("region", name="Details").locator("h2").inner_text() == "aten::linear"


@pytest.fixture(scope="module")
def leak_on_rank_1(tmp_path_factory):
    """Rank 0 has the highest peak. Rank 1 leaks, and its own peak is in step 1."""

    def train(rank):
        model, kept = torch.nn.Linear(4, 4), []
        optimizer = torch.optim.SGD(model.parameters())
        for number in range(8):
            kept.append(torch.empty(rank << 16))
            torch.empty((4 - 2 * rank) << 20 if number == 1 else 0)
            model(torch.ones(4)).sum().backward()
            optimizer.step()

    run = tmp_path_factory.mktemp("memory") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        for rank in range(2):
            patch.setenv("RANK", str(rank))
            with trainprobe.memory(run):
                train(rank)
    return run


def test_a_leak_is_shown_on_its_rank_and_at_its_step(shown, leak_on_rank_1):
    page = shown(leak_on_rank_1)
    peak = trainprobe.explain_memory(leak_on_rank_1, rank=1, step=7).peak["bytes"]
    assert page.locator(".flame button").first.inner_text() == f"peak · {memory_text(peak)}"
    assert [page.get_by_label(name, exact=True).input_value() for name in ("Rank", "Step")] == ["1", "7"]
    assert painted(page.get_by_role("img", name="from step to step"), "error") and page.locator("tr.marked").count()
    for step in ("1", offered(page, "Step")[-2]):
        assert page.get_by_label("Rank", exact=True).input_value() == "1"
        assert choose(page, "Step", step).get_by_role("region", name=f"During step {step}").is_visible()
    assert not painted(choose(page, "Rank", "0").get_by_role("img", name="from step to step"), "error")


def test_a_step_that_was_not_kept_gives_way_to_the_nearest(view, leak_on_rank_1):
    page = view(leak_on_rank_1, at="#/memory?rank=1&step=9")
    assert page.locator(".toolbar .hint").inner_text() == "The blocks of step 9 were not kept, so this is step 7."

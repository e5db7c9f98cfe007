"""The timeline in a browser, and the lanes behind it."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.viewer.browser import address, button, click, painted, press, rows, search, settled, tip
from trainprobe.analysis.profile.exports.lanes import lay_out
from trainprobe.analysis.profile.trace.events import EventList, Kind
from trainprobe.analysis.profile.trace.facts import Facts
from trainprobe.viewer.site import Site

FIRST_LANE = 28 + 26 + 9


def details(page):
    return page.get_by_role("region", name="Details")


def window(page):
    page.wait_for_timeout(300)  # the address follows a little later
    return [int(address(page)[name]) for name in ("from", "to")]


def test_a_real_profile_zooms_pans_and_adds_up(view, samples):
    page = view("profile", at="#/timeline")
    canvas = page.get_by_role("img", name="Timeline")
    assert [tip(canvas, x, FIRST_LANE)[0] for x in (20, 0.99)] == ["ProfilerStep#2", "ProfilerStep#3"]
    assert painted(canvas, "module") > 500
    totals = {row["name"]: row["calls"] for row in rows(details(press(page, "r")))}
    truth = collections.Counter(record.name for record in trainprobe.records(samples["profile"]))
    assert (totals["aten::addmm"], totals["aten::gelu"]) == (str(truth["aten::addmm"]), "6")
    start, end = window(button(page, "Show everything"))
    quarter = window(press(page, "w", "w"))
    assert quarter[1] - quarter[0] == pytest.approx((end - start) / 4, abs=2)
    assert window(press(page, "d"))[0] > quarter[0]
    before, box = window(page), canvas.bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 400)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 400)
    page.mouse.up()
    assert window(settled(page))[0] == pytest.approx(before[0] - (before[1] - before[0]) * 200 / box["width"], rel=0.01)


def test_search_finds_each_call_and_the_address_keeps_it(view):
    page = press(search(view("profile", at="#/timeline"), "ATEN::SCALED_dot"), "Enter")
    text = details(page).inner_text()
    assert page.locator("output").inner_text() == "2 of 6" and "blocks.1.attention" in text and "train.py:" in text
    shown = window(page)
    page.reload()
    assert (details(settled(page)).inner_text(), window(page)) == (text, shown)
    assert search(page, "no such thing").locator("output").inner_text() == "no match"


def test_ranks_streams_arrows_and_a_dragged_range(view):
    page = view("gpu", at="#/timeline")
    tracks = ["thread 4242", "stream 7", "stream 20"]
    assert page.locator(".labels button").all_text_contents() == ["Rank 0", *tracks, "Rank 1", *tracks]
    canvas = page.get_by_role("img", name="Timeline")
    between = 128, 10  # the thread and the streams, where only an arrow passes
    assert not painted(canvas, "text", *between)
    assert "launched by" in details(search(page, "nccl")).inner_text() and painted(canvas, "text", *between)
    assert "launches" in details(click(details(page).get_by_role("button"))).inner_text()
    assert details(page).locator("h2").inner_text() == "cuLaunchKernelEx"
    button(button(page, "Rank 1"), "Show everything")
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 10)
    page.mouse.up()
    gemm = next(row for row in rows(details(settled(page))) if row["name"] == "sm90_gemm")
    assert (gemm["on"], gemm["calls"]) == ("device", "80")


def test_the_server_sends_only_what_the_zoom_needs(samples):
    site = Site([str(samples["gpu"])])
    start, end = site.ask("tracks", source=0)["extent"]
    stream = [track["title"] for track in site.ask("tracks", source=0)["tracks"]].index("stream 7")
    coarse, fine = (site.ask("slices", lanes=f"0.{stream}.0", start=start, end=end, columns=n) for n in (10, 1000))
    counts = [answer["lanes"][f"0.{stream}.0"]["count"] for answer in (coarse, fine)]
    assert len(counts[0]) <= 21 and counts[1] == [1] * 164 == [1] * sum(counts[0])
    assert (
        not coarse["arrows"]
        and len(site.ask("slices", lanes=f"0.{stream}.0", start=0, end=end // 5, columns=99)["arrows"]) > 20
    )


SPANS = st.lists(st.tuples(st.booleans(), st.integers(0, 300), st.integers(1, 120)), min_size=1, max_size=50)


def lanes_of(spans):
    found = EventList(Facts("", device="gpu"))
    for number, (is_kernel, start, duration) in enumerate(spans):
        found.add(Kind.KERNEL if is_kernel else Kind.OPERATOR, f"n{number % 3}", ("", str(is_kernel)), start, duration)
    events = found.finish()
    events.launch, events.module, events.phase = (np.full(len(spans), value, np.int32) for value in (-1, 0, 0))
    return lay_out(events)


@given(SPANS, st.integers(0, 300), st.integers(1, 40), st.integers(1, 6))
def test_slices_hold_each_event_of_the_window_once_and_a_wide_one_alone(spans, start, width, columns):
    lanes, edges, drawn = lanes_of(spans), start + width * np.arange(columns + 1), []
    for number, track in enumerate(lanes.legend.tracks):
        for depth, (first, stop) in enumerate(itertools.pairwise(track.bounds)):
            assert (lanes.start[first + 1 : stop] >= (lanes.start + lanes.duration)[first : stop - 1]).all()
            firsts, counts = lanes.slices(number, depth, edges)
            assert len(firsts) <= 2 * columns + 1
            for row, count in zip(firsts, counts, strict=True):
                assert count == 1 or lanes.duration[row : row + count].max() < width
                drawn += [(track.is_device, lanes.start[n], lanes.duration[n]) for n in range(row, row + count)]
    assert sorted(drawn) == sorted(span for span in spans if span[1] < edges[-1] and span[1] + span[2] > start)


@given(SPANS, st.integers(0, 300), st.integers(1, 200))
def test_totals_are_those_of_the_clipped_events(spans, start, length):
    expected = collections.defaultdict(lambda: np.zeros(2, int))
    for number, (is_kernel, begins, duration) in enumerate(spans):
        if (time := min(begins + duration, start + length) - max(begins, start)) > 0:
            expected[f"n{number % 3}", is_kernel] += 1, time
    totals = lanes_of(spans).totals(start, start + length)
    assert {key: own[:2] for key, own in totals.items()} == {key: tuple(own) for key, own in expected.items()}


def test_a_calls_own_time_leaves_out_those_inside():
    totals = lanes_of([(False, 0, 100), (False, 10, 50), (False, 20, 10)]).totals(15, 80)
    assert [totals[f"n{number}", False][1:] for number in range(3)] == [(65, 20), (45, 35), (10, 10)]

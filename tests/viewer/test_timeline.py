"""The timeline in a browser, and the lanes behind it."""

import collections
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.profiling.simulated import Rank, healthy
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
    assert "launches" in details(button(page, "cuLaunchKernelEx")).inner_text()
    assert details(page).locator("h2").inner_text() == "cuLaunchKernelEx"
    button(button(page, "Rank 1"), "Show everything")
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 10)
    page.mouse.up()
    gemm = next(row for row in rows(details(settled(page))) if row["name"] == "sm90_gemm")
    assert (gemm["on"], gemm["calls"]) == ("device", "80")


def write_thread(folder, calls):
    """Each call is a category, a name, a start and a duration in milliseconds."""
    fixed = {"ph": "X", "pid": 1, "tid": 1}
    events = [fixed | {"cat": cat, "name": name, "ts": at * 1000, "dur": time * 1000} for cat, name, at, time in calls]
    (folder / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return folder


def test_self_times_where_a_range_begins_and_ends_inside_python_calls(view, tmp_path):
    calls = [
        ("python_function", "train.py(1): train", 0, 100),
        ("python_function", "profiler.py(1): __enter__", 8, 4),
        ("user_annotation", "my range", 10, 80),
        ("cpu_op", "aten::mm", 20, 60),
        ("python_function", "profiler.py(2): __exit__", 87, 6),
    ]
    panel = details(press(view(write_thread(tmp_path, calls), at="#/timeline"), "r"))
    own = {row["name"].split()[-1]: row["self time"] for row in rows(panel)}
    assert own == {"aten::mm": "60 ms", "range": "17 ms", "train": "15 ms", "__exit__": "6 ms", "__enter__": "2 ms"}
    assert panel.locator(".sum").inner_text() == "5 names · host: 5 calls, 100 ms of self time"


def test_totals_hold_every_name_with_a_filter_and_a_sum(view, tmp_path):
    page = view(write_thread(tmp_path, [("cpu_op", f"aten::op{n:03}", n, 1) for n in range(845)]), at="#/timeline")
    assert details(press(page, "r")).locator(".sum").inner_text() == "845 names · host: 845 calls, 845 ms of self time"
    page.get_by_label("Filter").fill("op84")
    assert [row["name"] for row in rows(details(page))] == [f"aten::op{n}" for n in range(840, 845)]
    assert details(page).locator(".sum").inner_text() == "5 names · host: 5 calls, 5 ms of self time"
    page.get_by_label("Filter").fill("100")
    assert [row["name"] for row in rows(details(page))] == ["aten::op100"]


def test_totals_follow_the_open_ranks_and_the_address_keeps_them(view):
    def calls():
        return next(row["calls"] for row in rows(details(page)) if row["name"] == "sm90_gemm")

    page = press(view("gpu", at="#/timeline"), "r")
    assert calls() == "320"
    text = details(button(page, "Rank 0")).inner_text()
    page.reload()
    assert (details(settled(page)).inner_text(), calls()) == (text, "160")
    assert search(page, "no such thing").locator("output").inner_text() == "no match in the open ranks"


def fact(page, name):
    return details(page).locator(f"dt:text-is('{name}') + dd").inner_text()


@pytest.mark.parametrize(
    ("write", "launch"),
    [
        (Rank.write_kineto, "cudaLaunchKernel"),
        (Rank.write_ascend, "Node@launch"),
        (Rank.write_ascend_database, "launch"),
    ],
)
def test_a_kernel_names_its_operator_and_the_operator_its_kernels(view, tmp_path, write, launch):
    job = Rank()
    for _ in job.steps(2):
        with job.inside("aten::linear", "op"):
            job.op("aten::addmm", 300, kernel="gemm")
            job.op("aten::add", 100)
    write(job, tmp_path)
    page = search(view(tmp_path, at="#/timeline"), "gemm")
    assert (fact(page, "launched by"), fact(page, "through").split()[::2]) == ("aten::linear", ["aten::addmm", launch])
    assert fact(button(page, "aten::linear"), "launches").startswith("2 kernels that take 400 µs")
    own = {row["name"]: row["self time"] for row in rows(details(press(button(page, "Show everything"), "r")))}
    assert (own["aten::addmm"], own[launch]) == ("16 µs", "16 µs")


def test_the_longest_kernel_is_found_from_the_operators_and_from_a_range(view, tmp_path):
    healthy(0, 2).write_kineto(tmp_path)
    job = healthy(1, 2)
    next(event for event in job.events if event.name == "sm90_gemm" and event.step == 5).duration = 1234
    job.write_kineto(tmp_path)
    page = button(view(tmp_path, at="#/operators?by=kernels"), "longest call")
    assert rows(page)[0]["longest call"] == "1.23 ms"
    found = details(click(page.locator("td a").first)).inner_text()
    assert "rank 1" in found and [fact(page, name) for name in ("duration", "step")] == ["1.23 ms", "5"]
    assert details(button(press(button(page, "Show everything"), "r"), "1.23 ms")).inner_text() == found
    page.go_back()
    assert "sm90_gemm" in [row["name"] for row in rows(details(settled(page)))]
    click(press(page, "3").get_by_role("link", name="1.23 ms"))
    assert (details(page).locator("h2").inner_text(), fact(page, "step")) == ("aten::linear", "5")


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
    events.launch = events.unit = np.full(len(spans), -1, np.int32)
    events.module = events.phase = np.zeros(len(spans), np.int32)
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


@given(SPANS)
def test_a_call_lies_below_those_that_hold_it(spans):
    lanes = lanes_of([(False, start, duration) for _, start, duration in spans])
    calls = zip(lanes.start, lanes.start + lanes.duration, lanes.places(np.arange(len(spans)))[1], strict=True)
    for (start, end, depth), (inner_start, inner_end, inner_depth) in itertools.permutations(calls, 2):
        if start <= inner_start and inner_end <= end and (start, end) != (inner_start, inner_end):
            assert depth < inner_depth


@pytest.mark.parametrize("at_once", [2, 3, 8])
def test_a_chain_of_calls_that_outlast_each_other_goes_no_deeper(at_once):
    """As steps that end inside a server's ranges do, or requests that are served together."""
    ranges = [(False, 10 * n, 10 * at_once - 1) for n in range(500)]
    operators = [(False, 10 * n + 2, 5) for n in range(500)]
    assert len(lanes_of(ranges + operators).legend.tracks[0].bounds) - 1 <= at_once + 1


@given(SPANS, st.integers(0, 300), st.integers(1, 200), st.booleans())
def test_totals_are_those_of_the_clipped_events(spans, start, length, is_device):
    moments, durations = collections.defaultdict(list), collections.defaultdict(list)
    for number, (is_kernel, begins, duration) in enumerate(spans):
        if is_kernel == is_device and (inside := range(max(begins, start), min(begins + duration, start + length))):
            moments[f"n{number % 3}"] += inside
            durations[f"n{number % 3}"].append(duration)
    # On a thread, a moment in a recursive call counts once.
    expected = {
        name: (len(own), len(moments[name] if is_device else set(moments[name])), max(own))
        for name, own in durations.items()
    }
    lanes = lanes_of(spans)
    totals = lanes.totals(start, start + length, is_device=is_device)
    assert {name: (own.calls, own.time, lanes.duration[own.longest]) for name, own in totals.items()} == expected


@given(st.dictionaries(st.integers(0, 300), st.integers(1, 120), min_size=1), st.integers(0, 300), st.integers(1, 200))
def test_each_moment_is_the_own_time_of_the_call_that_began_last(durations, start, length):
    names = {begins: f"n{number % 3}" for number, begins in enumerate(durations)}
    open_at = ([own for own in durations if own <= now < own + durations[own]] for now in range(start, start + length))
    totals = lanes_of([(False, *call) for call in durations.items()]).totals(start, start + length, is_device=False)
    expected = collections.Counter(names[max(calls)] for calls in open_at if calls)
    assert {name: total.own for name, total in totals.items() if total.own} == expected

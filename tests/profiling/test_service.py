import contextlib
import csv
import dataclasses
import datetime
import json
import runpy
import sqlite3
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.runs import ROOT
from trainprobe.analysis.profile.service.analysis import holds_service, latencies_of, queueing_findings, read_service
from trainprobe.analysis.profile.service.model import Batch, Request
from trainprobe.analysis.profile.service.ranges import Range, follow_requests, meaning_of
from trainprobe.errors import TrainprobeError

MS = 10**6
EPOCH_US = 1_760_000_000 * 10**6


def event(name, start, end=None, cat="user_annotation", tid=1, **args):
    """Times in milliseconds."""
    times = {"ts": EPOCH_US + start * 1000, "dur": ((end or start) - start) * 1000}
    return {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, **times, "args": args}


def trace(folder, events, rank=0, name="trace"):
    content = {"distributedInfo": {"rank": rank}, "traceEvents": events}
    (folder / f"rank{rank}.{name}.json").write_text(json.dumps(content))
    return str(folder)


def request(name, *times, tokens=(None, None)):
    return Request(name, *(None if time is None else time * MS for time in times), *tokens)


def batches(*rows):
    return [Batch(start * MS, end * MS, kind, size) for start, end, kind, size in rows]


SERVED = [
    event("serve: arrive=a tokens=100", 0, tid=2),
    event("serve: prefill=a", 2, 10),
    event("serve: arrive=b tokens=7", 5, 12, tid=2),
    event("serve: prefill=b decode=a", 12, 20),
    event("serve: decode=a,b", 20, 24),
    event("serve: finish=a", 26),
    event("serve: decode=b", 27, 30),
]
REQUESTS = [request("a", 0, 2, 10, 26, tokens=(100, 3)), request("b", 5, 12, 20, None, tokens=(7, None))]
BATCHES = batches((2, 10, "prefill", 1), (12, 20, "mixed", 2), (20, 24, "decode", 2), (27, 30, "decode", 1))


def test_the_example_gives_every_request(tmp_path):
    threads = torch.get_num_threads()
    with trainprobe.profile(tmp_path, steps="all"):
        runpy.run_path(str(ROOT / "examples/serve.py"), run_name="__main__")
    torch.set_num_threads(threads)
    service = read_service(str(tmp_path))
    assert [each.name for each in service.requests] == [str(number) for number in range(24)]
    assert all(each.arrived < each.prefill_start < each.first_token < each.finished for each in service.requests)
    assert sum(batch.size for batch in service.batches) == sum(each.output_tokens for each in service.requests)
    assert (len(service.batches), max(batch.size for batch in service.batches)) == (40, 8)
    assert "profiler-pauses" not in [finding.code for finding in service.findings]
    assert not holds_service(str(tmp_path))


@pytest.mark.parametrize("ranks, cat", [(1, "user_annotation"), (3, "user_annotation"), (1, "cpu_op")])
def test_marked_ranges_count_once_however_many_ranks_share_the_model(tmp_path, ranks, cat):
    for rank in range(ranks):
        trace(tmp_path, [{**each, "cat": cat, "ts": each["ts"] + rank} for each in SERVED], rank)
    service = read_service(str(tmp_path))
    assert (service.requests, service.batches, service.findings) == (REQUESTS, BATCHES, [])
    assert (service.source, service.origin) == ("marked ranges", EPOCH_US * 1000)
    assert [(name, each.count, each.mean / MS) for name, each in service.latencies.items()] == [
        ("queueing", 2, 4.5), ("first token", 2, 12.5), ("per output token", 1, 8), ("whole request", 1, 26),
    ]  # fmt: skip


def test_arrivals_may_be_in_another_process(tmp_path):
    trace(tmp_path, [each for each in SERVED if each["tid"] == 1], 0)
    assert read_service(trace(tmp_path, [each for each in SERVED if each["tid"] == 2], 1)).requests == REQUESTS


def test_several_traces_in_a_row_are_joined_with_a_warning(tmp_path):
    trace(tmp_path, SERVED[:3], name="first.trace")
    service = read_service(trace(tmp_path, SERVED[3:], name="second.trace"))
    assert (service.requests, [finding.code for finding in service.findings]) == (REQUESTS, ["profiler-pauses"])


def test_chunks_preemption_a_reused_id_and_a_request_from_before():
    names = "decode=old;arrive=1;prefill=1;prefill=1;decode=1;prefill=1;finish=1,old tokens=9;arrive=1".split(";")
    ranges = [Range(10 * n * MS, (10 * n + 5) * MS, meaning_of(f"serve: {name}")) for n, name in enumerate(names)]
    expected = [request("1", 10, 20, 35, 65, tokens=(None, 9)), request("1", 70, None, None, None)]
    assert follow_requests(reversed(ranges)).requests == expected


def test_a_batch_lasts_until_its_kernels_end(tmp_path):
    events = [event("step[EXTEND bs=2 toks=64]", 0, 2), event("step[DECODE bs=2]", 3, 5)]
    for number, (launch, start, end) in enumerate([(1, 2, 30), (4, 30, 40), (6, 40, 90)], 1):
        events.append(event("cudaLaunchKernel", launch, cat="cuda_runtime", correlation=number))
        events.append(event("gemm", start, end, cat="kernel", tid=7, correlation=number))
    trace(tmp_path, events, 1)
    service = read_service(trace(tmp_path, events, 0))
    assert service.batches == batches((0, 30, "prefill", 2), (30, 40, "decode", 2))
    assert (service.source, service.requests, service.latencies) == ("SGLang's ranges", [], {})


def test_mstx_ranges_are_read_from_the_database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "ascend_pytorch_profiler_0.db")) as database, database:
        database.execute("CREATE TABLE STRING_IDS (id, value)")
        database.execute("CREATE TABLE MSTX_EVENTS (startNs, endNs, message)")
        for number, each in enumerate(SERVED):
            database.execute("INSERT INTO STRING_IDS VALUES (?, ?)", (number, each["name"]))
            times = each["ts"] * 1000, (each["ts"] + each["dur"]) * 1000
            database.execute("INSERT INTO MSTX_EVENTS VALUES (?, ?, ?)", (*times, number))
    assert read_service(str(tmp_path)).requests == REQUESTS


def test_other_ranges_are_no_service(tmp_path):
    names = ["decode image", "serve: forever", "execute_model", "step[IDLE bs=1]", "execute_new_0_cached_0"]
    assert read_service(trace(tmp_path, [event(name, n, n + 1) for n, name in enumerate(names)])) is None


@pytest.mark.parametrize(
    "name, kind, size",
    [
        ("execute_context_2(900)_generation_0(0)", "prefill", 2),
        ("execute_context_1(64)_generation_30(30)", "mixed", 31),
        ("execute_4_context_0(sq0sk0)_generation_4(sq4sk90)", "decode", 4),
        ("execute_new_0_cached_63", "decode", 63),
        ("step[MIXED bs=3 c=1 g=2]", "mixed", 3),
    ],
)
def test_the_engines_own_names(name, kind, size):
    assert meaning_of(name)[1:3] == (kind, size)


ids = st.lists(st.text("abXY019-_.:/", min_size=1, max_size=6), max_size=4, unique=True)


@given(ids, ids, st.sampled_from([",".join, " ".join, str, lambda names: str(tuple(names))]), st.integers(0, 10**6))
def test_a_name_gives_back_its_requests(prefill, decode, spell, tokens):
    meaning = meaning_of(f"serve: decode={spell(decode)} tokens={tokens} prefill={spell(prefill)} note=x")
    if prefill or decode:
        assert (list(meaning.prefill), list(meaning.decode), meaning.tokens) == (prefill, decode, tokens)
        assert meaning.size == len({*prefill, *decode}) and (meaning.kind == "mixed") == bool(prefill and decode)
    else:
        assert meaning is None


@given(st.lists(st.tuples(*[st.integers(0, 10**10)] * 4, st.integers(2, 99)), min_size=2, max_size=12))
def test_latencies_are_those_of_the_statistics_module(rows):
    found = latencies_of([Request("", a, a + q, a + q + p, a + q + p + d, 1, n) for a, q, p, d, n in rows])
    samples = zip(*[(q, q + p, d / (n - 1), q + p + d) for _, q, p, d, n in rows], strict=True)
    for latency, times in zip(found.values(), samples, strict=True):
        cuts = statistics.quantiles(times, n=100, method="inclusive")
        expected = (len(times), statistics.fmean(times), cuts[49], cuts[89], cuts[98], max(times))
        assert dataclasses.astuple(latency) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("count, wait, expected", [(10, 70, ["long-queue"]), (10, 30, []), (3, 70, [])])
def test_a_queue_that_takes_most_of_the_time_is_found(count, wait, expected):
    assert [finding.code for finding in queueing_findings([request("", 0, wait, 80, 100)] * count)] == expected


def date(time):
    return (datetime.datetime(2025, 10, 9, 16, 53) + datetime.timedelta(milliseconds=time)).strftime("%F %T:%f")


def exported(scale=1):
    """SERVED, in the columns and the mixed units of msServiceProfiler 26."""
    titles = "recv_token_size reply_token_size execution_time(ms) queue_wait_time(ms) first_token_latency(ms)"
    requests = [
        ["http_rid", "start_datetime", *titles.split(), "start_time(ms)"],
        ["a", date(0), 100.0, 3.0, 26.0, 1.5 / scale, 10 / scale, EPOCH_US / 1000],
        ["b", date(5), 7.0, None, None, 6.5 / scale, 15 / scale, EPOCH_US + 5000.0],
        ["early", None, 9.0, 9.0, None, 0, 0, None],
    ]
    rows = [["name", "res_list", "start_datetime", "during_time(ms)", "batch_type", "prof_id", "start_time(ms)"]]
    members = [{"a": 0}, {"a": 1, "b": 0}, {"a": 2, "b": 1}, {"b": 2}]
    for batch, turns, kind in zip(BATCHES, members, ["Prefill", "Prefill,Decode", None, "decode"], strict=True):
        listed = str([{"rid": name, "iter": turn} for name, turn in turns.items()])
        start, length = batch.start / MS, (batch.end - batch.start) / MS
        rows.append(["batchFrameworkProcessing", listed, date(start - 1), 0.5, kind, 0, EPOCH_US + start * 1000 - 1000])
        rows += [["modelExec", listed, date(start), length, kind, card, EPOCH_US + start * 1000] for card in (0, 1)]
    return {"request": requests, "batch": rows}


def save(folder, tables, encoding="utf-8", **dialect):
    folder.mkdir(exist_ok=True)
    for name, rows in tables.items():
        with open(folder / f"{name}.csv", "w", newline="", encoding=encoding) as file:
            csv.writer(file, **dialect).writerows(rows)
    return str(folder)


def without(title, rows):
    return [[cell for cell, own in zip(row, rows[0], strict=True) if own != title] for row in rows]


def as_a_spreadsheet_saves(folder):
    def cell(value):
        return (f"{value:.5E}" if value > 1e11 else str(value)).replace(".", ",") if isinstance(value, float) else value

    tables = {
        name.upper(): [["Service"], [title.upper() for title in titles], [], *(map(cell, row) for row in rows)]
        for name, (titles, *rows) in exported().items()
    }
    return save(folder, tables, "utf-8-sig", delimiter=";")


def as_a_database(folder):
    with contextlib.closing(sqlite3.connect(folder / "profiler.db")) as database, database:
        for name, (titles, *rows) in exported().items():
            columns = [title if title.startswith("start") else title.removesuffix("(ms)") for title in titles]
            database.execute(f"CREATE TABLE {name} ({', '.join(map(json.dumps, columns))})")
            database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(titles))})", rows)
    return str(folder)


FORMS = {
    "as exported": lambda folder: save(folder, exported()),
    "by the analyze command": lambda folder: save(folder, exported(scale=1000)),
    "one file named": lambda folder: save(folder, exported()) + "/batch.csv",
    "no dates": lambda folder: save(folder, {**exported(), "batch": without("start_datetime", exported()["batch"])}),
    "spreadsheet": as_a_spreadsheet_saves,
    "database": as_a_database,
}


@pytest.mark.parametrize("form", FORMS)
def test_ascends_tables_give_the_same_in_every_form(tmp_path, form):
    path = FORMS[form](tmp_path)
    service = read_service(path)
    assert holds_service(path) and (service.requests, service.batches) == (REQUESTS, BATCHES)


def test_early_requests_in_microseconds_and_without_batches(tmp_path):
    titles = "http_rid start_time_httpReq(microsecond) execution_time(microsecond) queue_wait_time(microsecond)"
    rows = [[*titles.split(), "first_token_latency"], [0.0, EPOCH_US, 26_000, 2000, 10_000]]
    rows.append([1.0, EPOCH_US + 5000, 40_000, 30_000, 15_000])
    expected = [request("0", 0, 2, 10, 26), request("1", 5, None, 20, 45)]
    assert read_service(save(tmp_path, {"request": rows})).requests == expected


def test_a_reply_that_is_not_streamed_has_its_first_token_from_the_batches(tmp_path):
    requests = [["http_rid", "start_datetime", "execution_time(ms)", "first_token_latency(ms)"], ["a", date(0), 61, 60]]
    rows = [["name", "res_list", "start_datetime", "during_time(ms)", "batch_type"]]
    rows += [["modelExec", ["a"], date(10 * n), 9, "decode" if n > 1 else "prefill"] for n in range(1, 6)]
    assert read_service(save(tmp_path, {"request": requests, "batch": rows})).requests == [request("a", 0, 10, 20, 61)]


def test_a_batch_may_list_thousands_of_requests(tmp_path):
    titles, row, *_ = exported()["batch"]
    row[1] = str([{"rid": f"cmpl-{number:032}", "iter": 0} for number in range(4000)])
    assert [batch.size for batch in read_service(save(tmp_path, {"batch": [titles, row]})).batches] == [4000]


HEADER = "http_rid,start_time(ms),execution_time(ms)\n"


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"request.csv": "url,status\n/,200\n"}, "has no column start_time"),
        ({"request.csv": HEADER}, "no request and no batch"),
        ({"request.csv": HEADER + "a,1.76E+12,5\n"}, "rounded"),
        ({"request.csv": HEADER + "a,1760000000000,soon\n"}, "where a number belongs"),
        ({"profiler.db": "not a database" * 10}, "cannot be read"),
        ({"ms_service_host-1.db": ""}, "ms_service_profiler.parse"),
        ({"a/request.csv": HEADER, "b/request.csv": HEADER}, "name one of them"),
        ({"trace.json": json.dumps([event("serve: arrive=1 tokens=many", 0)])}, "no whole number"),
    ],
)
def test_bad_input_is_one_line_with_a_remedy(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(TrainprobeError, match=rf"\A(?=.*; ).*{cause}.*\Z"):
        read_service(str(tmp_path))


def test_ranges_are_found_in_any_trace(tmp_path):
    for rank in range(6):
        trace(tmp_path, [event("serve: decode=1,2" if rank == 5 else "warm up", 1, 2)], rank)
    assert [batch.size for batch in read_service(str(tmp_path)).batches] == [2]

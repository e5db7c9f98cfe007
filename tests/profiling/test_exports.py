import collections
import csv
import json

import openpyxl
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

import trainprobe
from tests.profiling.simulated import healthy
from tests.runs import cli, run_command


def test_tables_are_written_and_names_stay_text(tmp_path):
    name = "=HYPERLINK(1)\x1b[2J[bold]"
    (tmp_path / "t.json").write_text(healthy().kineto_text().replace('"sm90_gemm"', json.dumps(name)))
    code, out, _ = cli("analyze", tmp_path / "t.json", "--against", tmp_path / "t.json", "-o", tmp_path / "report")
    assert code == 0 and "\x1b" not in out + cli("analyze", tmp_path / "t.json")[1]
    book = openpyxl.load_workbook(tmp_path / "report/analysis.xlsx")
    assert (book["kernels"]["A2"].data_type, book["kernels"]["C2"].value) == ("s", 30)
    assert {path.stem for path in (tmp_path / "report").glob("*.csv")} == set(book.sheetnames) > {"changed_modules"}
    with open(tmp_path / "report/kernels.csv", encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file)) == {
            "kernel": f"'{name}",
            "calls": "40.0",
            "time_ms": "30.0",
            "mean_us": "750.0",
        }


def test_the_timeline_holds_every_event_of_every_rank(tmp_path):
    for rank in range(2):
        job = healthy(rank, 2)
        job.add("range", "crosses the end of an operator", 105, 30)
        job.write_kineto(tmp_path / "traces")
    assert cli("analyze", tmp_path / "traces", "--perfetto", tmp_path / "all.pftrace")[0] == 0
    packets = Trace.FromString((tmp_path / "all.pftrace").read_bytes()).packet
    tracks = {p.track_descriptor.uuid: p.track_descriptor for p in packets if p.HasField("track_descriptor")}
    names, stacks, slices, flows = {}, collections.defaultdict(list), [], collections.Counter()
    for packet in packets:
        names |= {name.iid: name.name for name in packet.interned_data.event_names}
        event = packet.track_event
        flows.update(event.flow_ids)
        if event.type == event.TYPE_SLICE_BEGIN:
            stacks[event.track_uuid].append((names[event.name_iid], packet.timestamp))
        elif event.type == event.TYPE_SLICE_END:
            name, start = stacks[event.track_uuid].pop()
            rank = tracks[tracks[event.track_uuid].parent_uuid].process.process_name
            slices.append((rank, name, start, packet.timestamp - start))
    records = trainprobe.records(tmp_path / "traces")
    assert sorted(slices) == sorted((f"rank {r.rank}", r.name, r.start_ns, r.duration_ns) for r in records)
    assert list(flows.values()) == [2] * (2 * 4 * 45)


def test_processes_and_a_cluster_give_the_same_answers(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("TRAINPROBE_CACHE", "off")
    for rank in range(3):
        path = healthy(rank, 3, time=500 + 100 * rank).write_kineto(tmp_path)
        path.write_text(path.read_text() + " " * (3 << 20))  # large enough to be worth a process
    expected = trainprobe.analyze(tmp_path).to_json()
    assert json.loads(run_command("analyze", tmp_path, "--json").stdout) == expected
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        assert json.loads(cli("analyze", tmp_path, "--json", "--cluster", cluster.scheduler_address)[1]) == expected
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) == 3

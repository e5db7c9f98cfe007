import contextlib
import csv
import io
import json
import sqlite3

import pytest

import trainprobe
from tests.profiling.simulated import Rank, codes, healthy
from tests.runs import cli

STEP_TIMES = "Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage,Bubble\n"
PARTS = ("compute_ms", "exposed_ms", "overlapped_ms", "span_ms")


def parts(analysis):
    return [[row[name] for name in PARTS] for row in analysis.tables["steps"]]


def test_every_form_of_a_profile_gives_the_same_answers(tmp_path):
    job = healthy(1, 2)
    gpu = trainprobe.analyze(job.write_kineto(tmp_path / "gpu"))
    text, database = job.write_ascend(tmp_path / "text"), job.write_ascend_database(tmp_path / "db")
    for analysis in map(trainprobe.analyze, (text, text.parent, database)):
        for table in ("steps", "modules", "operators", "phases"):
            assert analysis.tables[table] == gpu.tables[table]
        assert analysis.tables["kernels"][0] == gpu.tables["kernels"][0] | {"kernel": "MatMulV2"}
        assert analysis.tables["collectives"][0]["bytes"] == 4 << 26
        use = {"kernel": "MatMulV2", "busiest_unit": "aic_mac", "aic_mac_ratio": 0.85, "aic_mte2_ratio": 0.5}
        assert analysis.tables["cores"][0] == use
    for path in (job.write_ascend(tmp_path / "csv", timeline=False), text / "kernel_details.csv"):
        assert parts(trainprobe.analyze(path)) == parts(gpu)


def test_a_database_of_an_older_release(tmp_path):
    (path,) = healthy(0, 2).write_ascend_database(tmp_path).glob("*.db")
    before = parts(trainprobe.analyze(path))
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("ALTER TABLE COMMUNICATION_OP DROP COLUMN dataType")
        database.execute("DROP TABLE TASK_PMU_INFO")
    assert parts(trainprobe.analyze(path)) == before


def test_msprofs_own_export(tmp_path):
    text = (healthy(steps=1).write_ascend(tmp_path / "pt") / "kernel_details.csv").read_text()
    titles = {"Name": "Op Name", ",Type": ",OP Type", "Accelerator Core": "Task Type", "Step Id": "Model ID"}
    for ours, theirs in (titles | {"Start T": "Task Start T", "Duration": "Task Duration"}).items():
        text = text.replace(ours, theirs, 1)
    (output := tmp_path / "PROF_000001/mindstudio_profiler_output").mkdir(parents=True)
    for exported in ("20250101120000", "20250101130000"):
        (output / f"op_summary_{exported}.csv").write_text(text)
    assert trainprobe.analyze(output.parent).step["compute_ms"] == 30.4


def as_a_spreadsheet_saves(text, separator=",", encoding="utf-8-sig", start=str.strip, title=str):
    rows = list(csv.reader(io.StringIO(text)))
    for row in rows[1:]:
        row[5] = start(row[5])
        if separator == ";":
            row[5:8], row[10:] = ([cell.replace(".", ",") for cell in cells] for cells in (row[5:8], row[10:]))
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([map(title, rows[0]), [], *rows[1:], [""] * 12])
    return out.getvalue().encode(encoding)


@pytest.mark.parametrize("timeline", [True, False])
@pytest.mark.parametrize(
    "way",
    [{}, {"separator": ";"}, {"separator": "\t", "encoding": "utf-16"}, {"encoding": "gbk", "title": str.upper}],
    ids=str,
)
def test_a_csv_saved_again_reads_the_same(tmp_path, way, timeline):
    output = healthy(0, 2, time=500.25).write_ascend(tmp_path, timeline=timeline)
    before, table = trainprobe.analyze(tmp_path).to_json(), output / "kernel_details.csv"
    table.write_bytes(as_a_spreadsheet_saves(table.read_text(), **way))
    assert trainprobe.analyze(tmp_path).to_json() == before


def test_start_times_that_a_spreadsheet_rounded(tmp_path):
    output = healthy().write_ascend(tmp_path)
    table = output / "kernel_details.csv"
    before, alone = trainprobe.analyze(tmp_path), trainprobe.analyze(table)
    table.write_bytes(as_a_spreadsheet_saves(table.read_text(), start=lambda cell: f"{float(cell):.5E}"))
    assert trainprobe.analyze(tmp_path).to_json() == before.to_json()
    assert (parts(after := trainprobe.analyze(table)), codes(after)) == (parts(alone), ["rounded-times"])


def test_a_rank_with_only_the_profilers_totals(tmp_path):
    rows = '13,"9 000,0",2000,500,2500,1000,11500,500\n14,#VALUE!,1,1,1,1,1,1\n'
    (tmp_path / "step_trace_time.csv").write_text(f"My notes\n{STEP_TIMES}{rows}")
    (tmp_path / "op_statistic.csv").write_text("OP Type,Core Type,Count,Total Time(us)\nMatMul,AI_CORE,3,9000\n")
    analysis = trainprobe.analyze(tmp_path)
    assert parts(analysis) == [[9, 2, 0.5, 12]] and analysis.step["bubble_ms"] == 0.5
    assert codes(analysis) == ["unreadable-events"]
    assert analysis.tables["kernels"] == [{"kernel": "MatMul", "calls": 3, "time_ms": 9, "mean_us": 3000}]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("kernel_details.csv", b"a,b\n1,2\n", "has no column Name"),
        ("kernel_details.csv", b"Name,Duration(us),Start Time(us)\n", "lists no kernel"),
        ("kernel_details.csv", b"PK\x03\x04\x00\x00", "has no column Name"),
        ("msprof_1.db", b"not a database, though long enough to look like one", "cannot be read as Ascend's database"),
    ],
)
def test_other_content_gets_one_line(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    code, _, err = cli("analyze", tmp_path)
    assert (code, err.count("\n")) == (2, 1) and cause in err


def test_files_that_are_cut_off(tmp_path):
    output = healthy().write_ascend(tmp_path, timeline=False)
    table = output / "kernel_details.csv"
    table.write_text(table.read_text()[:-70])
    (output / "communication.json").write_text('{"step3": {"collec')
    analysis = trainprobe.analyze(tmp_path)
    assert codes(analysis) == ["unreadable-events", "unreadable-file"] and parts(analysis)[0][0] == 30.4


def waiting_job(folder, rank, world_size, transit, bandwidths):
    job = Rank(rank, world_size)
    for _ in job.steps(1):
        job.layers()
        job.collective(20_000)
    output = job.write_ascend(folder)
    times = {"Elapse Time(ms)": 20, "Transit Time(ms)": transit}
    call = {"Communication Time Info": times, "Communication Bandwidth Info": {"SDMA": {"Transit Size(MB)": 100}}}
    calls = {"hcom_allReduce__586_0_1@17": call, "Total Op Info": call}
    links = {
        f"{rank}-{peer}": {"Transport Type": "HCCS", "Transit Size(MB)": 100, "Transit Time(ms)": 100 / bandwidth}
        for peer, bandwidth in enumerate(bandwidths)
    }
    (output / "communication.json").write_text(json.dumps({"step3": {"p2p": {}, "collective": calls}}))
    matrix = {"allreduce-top1@17": links, "allreduce-total@17": links}
    (output / "communication_matrix.json").write_text(json.dumps({"step3": {"collective": matrix}}))


@pytest.mark.parametrize("bandwidth", [5, 19])
def test_a_slow_link_is_named(tmp_path, bandwidth):
    for rank in range(3):
        waiting_job(tmp_path, rank, 3, 19, [20, 20, bandwidth if rank == 1 else 20])
    analysis = trainprobe.analyze(tmp_path)
    assert [row["bandwidth_gb_s"] for row in analysis.tables["links"]] == [20, 20, 20, bandwidth, 20, 20]
    found = [
        (f.evidence["source"], f.evidence["target"], f.evidence["saving_ms"])
        for f in analysis.findings
        if f.code == "slow-link"
    ]
    assert found == [(1, 2, 15)] * (bandwidth == 5)


@pytest.mark.parametrize("transit, code", [(1, "absent-straggler"), (19, "poor-overlap")])
def test_waiting_for_a_rank_that_was_not_profiled_is_told_from_moving_data(tmp_path, transit, code):
    waiting_job(tmp_path, 0, 3, transit, [20] * 3)
    analysis = trainprobe.analyze(tmp_path)
    assert codes(analysis) == [code] and analysis.tables["collectives"][0]["transfer_ms"] == transit


SLOW = {
    "ai-cpu": [("aten::index_put_", {"core": "AI_CPU", "type": "IndexPut", "dtype": "INT64"})],
    "format-conversion": [("aten::conv2d", {"kernel": "trans_TransData_0", "type": "TransData"})],
    "idle-cube": [("aten::bmm", {"type": "BatchMatMulV2", "mac": 0.1})],
    "unfused-rms-norm": [(f"aten::{name}", {}) for name in "to pow mean add rsqrt mul to mul".split()],
    "unfused-rotary": [(f"aten::{name}", {}) for name in "mul slice slice neg cat mul add".split()],
    "unfused-swiglu": [(f"aten::{name}", {}) for name in "chunk silu mul".split()],
}


@pytest.mark.parametrize("write", ["write_ascend", "write_ascend_database"])
@pytest.mark.parametrize("code", [*SLOW, None])
def test_advice_for_the_npu(tmp_path, code, write):
    job = Rank()
    for _ in job.steps():
        job.layers()
        with job.inside("module: head @ model.py:30", "op"):
            for name, details in SLOW.get(code, [("aten::mul", {}), ("aten::add", {})]):
                job.op(name, 4000 / len(SLOW.get(code, "ab")), **details)
    findings = trainprobe.analyze(getattr(job, write)(tmp_path)).findings
    assert [(f.code, f.module, f.file, f.line) for f in findings] == [(code, "head", "model.py", 30)] * bool(code)


def test_online_compilation(tmp_path):
    job = Rank()
    for _ in job.steps():
        with job.inside("aten::conv2d", "op"):
            job.launch("AscendCL@opCompile", 50_000)
        job.layers()
        job.sync()
    first = trainprobe.analyze(job.write_ascend(tmp_path)).findings[0]
    assert first.code == "recompilation" and "jit_compile=False" in first.advice

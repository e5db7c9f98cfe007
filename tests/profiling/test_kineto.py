import gzip
import json
import os

import fsspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trainprobe
from tests.profiling.simulated import EPOCH, Rank, codes, healthy
from tests.runs import cli
from trainprobe.analysis.profile.readers import reading
from trainprobe.formats import trace_files

with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def written(folder, data, name="trace.json"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


def test_a_step_is_split_as_worked_out_by_hand(tmp_path):
    job = Rank(0, 2)
    job.add("range", "ProfilerStep#1", 0, 10_000)
    job.add("range", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 0, 2000)
    work = [("copy", "Memcpy HtoD", 2000, 500), ("kernel", "gemm", 2500, 3000), ("kernel", "add", 5520, 480)]
    for link, (sort, name, start, duration) in enumerate(
        [*work, ("collective", "ncclKernel_AllReduce", 5700, 1300)], 1
    ):
        job.add("op", "aten::op", 2000 + link, 0.75)
        job.add("launch", "cudaLaunchKernel", 2000 + link, 0.5, link)
        job.add(sort, name, start, duration, link, op="allreduce", size=13_000_000)
    analysis = trainprobe.analyze(job.write_kineto(tmp_path))
    expected = {"duration": 10, "compute": 3.48, "overlapped": 0.3, "exposed": 1, "copies": 0.5, "idle": 5.02}
    expected |= {"idle_data": 2, "idle_queued": 0.02, "idle_python": 3, "span": 4.5, "lead": 2, "tail": 3}
    assert {name[:-3]: time for name, time in analysis.step.items() if time} == expected
    (traffic,) = analysis.tables["collectives"]
    assert (traffic["collective"], traffic["bandwidth_gb_s"], traffic["bus_bandwidth_gb_s"]) == ("all_reduce", 10, 10)
    assert analysis.tables["ranks"][0]["launch_latency_us"] == pytest.approx((497.5 + 3516.5 + 3695.5) / 4)


def test_kernels_are_credited_to_operators_modules_and_phases(tmp_path):
    tables = trainprobe.analyze(healthy().write_kineto(tmp_path, ".json.gz")).tables
    assert [(row["operator"], row["calls"], row["time_ms"]) for row in tables["operators"][:3]] == [
        ("AddmmBackward0", 20, 20), ("aten::linear", 20, 10), ("aten::_fused_adamw_", 1, 0.4)
    ]  # fmt: skip
    modules = {row["module"]: (row["time_ms"], row["self_ms"], row["backward_ms"]) for row in tables["modules"]}
    assert (modules["layers"], modules["layers.7"]) == ((30, 0, 20), (1.5, 1.5, 1))
    assert [(row["phase"], row["time_ms"]) for row in tables["phases"][:3]] == [
        ("backward", 20), ("forward", 10), ("optimizer", 0.4)
    ]  # fmt: skip
    assert tables["kernels"][0] == {"kernel": "sm90_gemm", "calls": 40, "time_ms": 30, "mean_us": 750}


def test_timestamps_keep_their_nanoseconds(tmp_path):
    (first, *_) = trainprobe.records(healthy().write_kineto(tmp_path), "step")
    assert first.start_ns == EPOCH * 1000 + 100_125


@pytest.mark.parametrize(
    "kernel, launch, op",
    [
        ("ncclAllReduceRingLLKernel_sum_f32(ncclColl)", "cudaLaunchKernel", "all_reduce"),
        ("ncclKernel_ReduceScatter_RING_LL_Sum_half(ncclWorkElem)", "cudaLaunchKernel", "reduce_scatter"),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevComm*, unsigned long)", "cuLaunchKernelEx", "all_gather"),
        ("ncclSymkDevKernel_AllReduce_AGxLL_R_sum_bf16(ncclSymkDevArgs)", "cudaLaunchKernelExC", "all_reduce"),
        ("ncclDevKernel_Generic(ncclDevComm*, channelMasks, ncclWork*)", "hipExtLaunchKernel", "collective"),
        ("void rccl_main_kernel<false>(ncclDevComm*, unsigned long)", "hipExtModuleLaunchKernel", "collective"),
        ("mscclKernel_Sum_half_LL(ncclDevComm*, mscclAlgo*)", "hipLaunchKernel", "collective"),
    ],
)
def test_collectives_and_launches_of_every_vendor_are_known(tmp_path, kernel, launch, op):
    text = healthy(0, 2, kernel=kernel).kineto_text().replace("cuLaunchKernelEx", launch)
    analysis = trainprobe.analyze(written(tmp_path, text.replace('cudaLaunchKernel"', f'{launch}"')))
    assert [(row["collective"], row["calls"]) for row in analysis.tables["collectives"]] == [(op, 4)]
    assert (analysis.step["exposed_ms"], analysis.tables["ranks"][0]["launches"]) == (0.25, 45)


def test_a_distributed_trace_without_communication_says_so(tmp_path):
    for rank in range(2):
        healthy(rank, 2, kernel="vendor_p2p_v9").write_kineto(tmp_path)
    (finding,) = trainprobe.analyze(tmp_path).findings
    assert finding.code == "no-communication" and "vendor_p2p_v9" in finding.advice


def test_a_missing_rank_is_named(tmp_path):
    for rank in (0, 1, 3):
        healthy(rank, 6).write_kineto(tmp_path)
    (finding,) = trainprobe.analyze(tmp_path).findings
    assert (finding.severity, finding.message) == ("warning", "rank 2,4-5 of 6 is missing from the profile")


@with_fixtures
@given(st.floats(0.3, 0.995), st.booleans())
def test_a_trace_cut_anywhere_is_read_as_far_as_it_goes(tmp_path, share, is_packed):
    job = healthy(steps=2)
    text = job.kineto_text().encode()
    data = gzip.compress(text, 0) if is_packed else text
    path = written(tmp_path, data[: int(len(data) * share)], f"{share}{is_packed}.json")
    closed = text[: int(len(data) * share) - 15 * is_packed].count(b"\n  }") - 1  # one is the device
    assert len(list(trainprobe.records(path))) == closed
    assert "trace-cut-off" in codes(analysis := trainprobe.analyze(path)) and not codes(analysis, "error")


@pytest.mark.parametrize(
    "raw, name",
    [
        (b'say "hi"', 'say "hi"'),
        (b'f("a", "b": 1)', 'f("a", "b": 1)'),
        (b'ends with "', 'ends with "'),
        (rb"C:\users\x.py", r"C:\users\x.py"),
        (b"two\nlines", "two\nlines"),
        (b"caf\xe9", "caf?"),
    ],
)
@pytest.mark.parametrize("block", [300, 1 << 20])
def test_names_that_pytorch_does_not_escape_survive(tmp_path, monkeypatch, raw, name, block):
    monkeypatch.setattr(trace_files, "_BLOCK_BYTES", block)
    job = healthy(steps=2)
    job.add("range", "@@@", 200, 1)  # the very last event too
    clean = job.kineto_text().encode()
    path = written(tmp_path, clean.replace(b"Optimizer.step#AdamW.step", raw).replace(b"@@@", raw))
    assert [record.name for record in trainprobe.records(path, "marker")] == [name] * 3
    analysis = trainprobe.analyze(path)
    assert not analysis.findings and analysis.step == trainprobe.analyze(written(tmp_path, clean, "clean.json")).step


json_values = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=5) | st.just('}, {"ph": "X"}]'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "ph", "id"]), inner),
    max_leaves=6,
)
ARGUMENTS = [
    "other",
    "bytes",
    "Input Dims",
    "Input type",
    "Call stack",
    "Collective name",
    "Group size",
    "count",
    "name",
]


@with_fixtures
@given(st.dictionaries(st.sampled_from(ARGUMENTS), json_values), st.integers(40, 3000), st.sampled_from([None, 1]))
def test_any_arguments_and_any_block_size_give_the_same_events(tmp_path, monkeypatch, arguments, block, indent):
    monkeypatch.setattr(trace_files, "_BLOCK_BYTES", block)
    monkeypatch.setenv("TRAINPROBE_CACHE", "off")
    events = [
        {
            "ph": "X",
            "cat": "cpu_op",
            "name": f"op{n}",
            "pid": 1,
            "tid": 1,
            "ts": 10 * n + 1,
            "dur": 5,
            "args": arguments,
        }
        for n in range(12)
    ]
    content = {"traceEvents": events, "deviceProperties": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}]}
    path = written(tmp_path, json.dumps(content, indent=indent))
    assert [record.name for record in trainprobe.records(path)] == [f"op{n}" for n in range(12)]
    assert not codes(trainprobe.analyze(path))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
        lambda text: gzip.compress(text[:5000].encode()) + gzip.compress(text[5000:].encode()),
        lambda text: text.replace('"cpu_op"', '"Operator"').replace('"cuda_runtime"', '"Runtime"').encode(),
    ],
)
def test_a_trace_saved_another_way_reads_the_same(tmp_path, saved):
    text = healthy(0, 2).kineto_text()
    other = trainprobe.analyze(written(tmp_path, saved(text), "OTHER.JSON"))
    assert other.to_json() == trainprobe.analyze(written(tmp_path, text)).to_json()


def test_steps_are_told_by_the_optimizer_where_none_is_marked(tmp_path):
    analysis = trainprobe.analyze(written(tmp_path, healthy().kineto_text().replace("ProfilerStep#", "loop ")))
    assert [row["compute_ms"] for row in analysis.tables["steps"]] == [30.4] * 4


@pytest.mark.parametrize("keeps_kernels", [True, False])
def test_a_device_that_is_still_busy_with_an_untraced_step(tmp_path, keeps_kernels):
    job = Rank()
    for _ in job.steps():
        job.layers()
    job.events = [event for event in job.events if event.step > 3 or (keeps_kernels and event.sort == "kernel")]
    steps = trainprobe.analyze(job.write_kineto(tmp_path)).tables["steps"]
    assert [(step["compute_ms"], round(step["duration_ms"])) for step in steps] == [(10, 10)] * 3


def test_a_step_that_was_only_begun_is_left_out(tmp_path):
    job = healthy()
    with job.inside("ProfilerStep#7"):
        job.op("aten::add", 5)
    assert [row["step"] for row in trainprobe.analyze(job.write_kineto(tmp_path)).tables["steps"]] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (b'{"model": "gpt"}', "is not a trace"),
        (b"\x89PNG\r\n", "is not a trace"),
        (b"\x1f\x8b\x08garbage", "is empty, or cannot be unpacked"),
        (b'{"traceEvents": []}', "holds no timed event"),
        (b'{"traceEvents": [{"ph": "X", "na', "ends before its first timed event"),
        (b"[1, 2, 3]", "holds no timed event"),
        (b"[" * 100_000, "ends before"),
        (b'[{"ph": "X", "cat": "chrome", "name": "paint", "ts": 1, "dur": 2}]', "no finished step"),
    ],
    ids=range(9),
)
def test_anything_else_gets_one_line(tmp_path, content, cause):
    code, out, err = cli("analyze", written(tmp_path, content), "--json")
    assert (code, err.count("\n"), json.loads(out)["findings"][0]["code"]) == (2, 1, "bad-input")
    assert cause in err


def test_wrong_folders_and_options_get_one_line(tmp_path, record):
    from tests.runs import fit, mlp

    for name in ("a", "b"):
        healthy().write_kineto(tmp_path / "two" / name)
    (tmp_path / "raw_ascend_pt/PROF_1").mkdir(parents=True)
    written(tmp_path / "raw_ascend_pt/PROF_1", "", "data.bin")
    (tmp_path / "empty").mkdir()
    for words, cause in [
        ([tmp_path / "nowhere"], "does not exist"),
        ([tmp_path / "empty"], "holds no trace"),
        ([tmp_path / "raw_ascend_pt"], "only Ascend's raw data"),
        ([record(fit, mlp(), steps=0)], "no profiled step"),
        ([tmp_path / "two"], "both hold step 3-6 of rank 0"),
        ([tmp_path / "two/a", "--steps", "90"], "it has step 3-6"),
        ([tmp_path / "two/a", "--perfetto", tmp_path / "two/a/worker0.pt.trace.json"], "a profile's own file"),
    ]:
        code, _, err = cli("analyze", *words)
        assert (code, err.count("\n")) == (2, 1) and cause in err


def test_an_event_past_the_limit_is_refused(tmp_path):
    with pytest.raises(trainprobe.TrainprobeError, match="more than 32 MB"):
        trainprobe.analyze(written(tmp_path, gzip.compress(b'[{"ph": "X", "name": "' + b"a" * (40 << 20), 1)))


def test_other_files_in_the_folder_are_passed_over_and_a_broken_trace_is_named(tmp_path):
    healthy(0, 2).write_kineto(tmp_path)
    written(tmp_path, '{"layers": 2}', "config.json")
    written(tmp_path, "", "worker1.pt.trace.json")
    findings = trainprobe.analyze(tmp_path).findings
    assert [finding.code for finding in findings] == ["unreadable-file", "missing-rank"]
    assert "worker1" in findings[0].message


def test_the_cache_is_used_until_the_trace_changes(tmp_path, cache, monkeypatch):
    path = healthy().write_kineto(tmp_path)
    first, records = trainprobe.analyze(path).to_json(), list(trainprobe.records(path))
    with monkeypatch.context() as patch:
        patch.setattr(reading, "read_source", None)
        assert trainprobe.analyze(path).to_json() == first
        assert trainprobe.analyze(path, steps=4).step["duration_ms"] == first["steps"][1]["duration_ms"]
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert (trainprobe.analyze(path).to_json(), list(trainprobe.records(path))) == (first, records)
    assert trainprobe.analyze(healthy(time=600).write_kineto(tmp_path)).step["compute_ms"] == 32.4


def test_old_entries_leave_the_cache_and_a_cache_that_cannot_be_written_is_no_error(tmp_path, cache, monkeypatch):
    trainprobe.analyze(healthy().write_kineto(tmp_path / "a"))
    old = [*cache.iterdir(), foreign := written(cache, "", "mine.parquet")]
    for file in old:
        os.utime(file, (0, 0))
    trainprobe.analyze(path := healthy().write_kineto(tmp_path / "b"))
    assert [file for file in old if file.exists()] == [foreign]
    monkeypatch.setenv("TRAINPROBE_CACHE", str(path))
    assert trainprobe.analyze(path).step["compute_ms"] == 30.4


def test_a_profile_behind_a_url(tmp_path):
    healthy(0, 2).write_kineto(tmp_path / "gpu", ".json.gz")
    healthy(0, 2).write_ascend_database(tmp_path / "npu")
    for name in ("gpu", "npu"):
        fsspec.filesystem("memory").put(str(tmp_path / name), f"/{tmp_path.name}/{name}", recursive=True)
        remote = trainprobe.analyze(f"memory://{tmp_path.name}/{name}")
        assert remote.to_json() == trainprobe.analyze(tmp_path / name).to_json()

"""Traces of devices that are not here, with times that are known exactly."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainprobe
from tests.runs import cli
from tests.utilisation.paper import played, write_gpu_trace, write_pipeline
from trainprobe.analysis.profile.pipeline.schedule import PERIODS, ideal_bubble
from trainprobe.devices.peaks import data_sheet_peaks

SQUARE, BF16 = [[4096, 4096], [4096, 4096]], "c10::BFloat16"
PRODUCT = 2 * 4096**3
STAGE = 10_000


def found(analysis):
    return [finding.code for finding in analysis.findings if finding.code not in ("poor-overlap", "missing-rank")]


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.sampled_from(["GPipe", "1F1B"]), st.integers(2, 4), st.integers(2, 8), st.booleans())
def test_equal_stages_have_the_ideal_bubble(tmp_path_factory, schedule, stages, count, is_marked):
    folder = write_pipeline(tmp_path_factory.mktemp("p"), schedule, [[STAGE] * stages], count, is_marked=is_marked)
    analysis, ideal = trainprobe.analyze(folder), ideal_bubble(stages, count)
    assert [analysis.pipeline[key] for key in ("schedule", "stages", "micro_batches")] == [schedule, stages, count]
    assert analysis.pipeline["bubble_share"] == analysis.pipeline["ideal_bubble_share"] == round(ideal, 4)
    for stage, row in enumerate(analysis.tables["stages"]):
        assert (row["stage"], row["forward_ms"], row["backward_ms"]) == (stage, 10 * count, 20 * count)
        assert row["warmup_bubble_ms"] + row["steady_bubble_ms"] + row["cooldown_bubble_ms"] == 30 * (stages - 1)
    assert found(analysis) == ["pipeline-bubble"] * (ideal > 0.3)


def test_each_micro_batch_has_its_wait(tmp_path):
    analysis = trainprobe.analyze(write_pipeline(tmp_path, "1F1B", [[STAGE] * 2], 3))
    rows = [
        (row["pass"][0], row["micro_batch"], row["period"], row["wait_ms"]) for row in analysis.tables["micro_batches"]
    ]
    assert rows[:6] == [
        ("f", 0, "warmup", 0),
        ("f", 1, "warmup", 0),
        ("b", 0, "warmup", 20),
        ("f", 2, "steady", 0),
        ("b", 1, "cooldown", 0),
        ("b", 2, "cooldown", 10),
    ]
    assert rows[6] == ("f", 0, "warmup", 10)


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("stage", range(4))
def test_a_stage_with_more_layers_and_what_moving_them_saves(tmp_path, stage, is_marked):
    times = [STAGE * (1.6 if own == stage else 1) for own in range(4)]
    sizes = [int(time // 100) for time in times]
    analysis = trainprobe.analyze(write_pipeline(tmp_path, "1F1B", [times], 16, is_marked=is_marked, sizes=sizes))
    saving = (played("1F1B", times, 16)[0][-1][3] - played("1F1B", [sum(times) / 4] * 4, 16)[0][-1][3]) / 1000
    first = analysis.findings[0]
    assert (found(analysis), first.severity, first.rank, first.evidence["stage"]) == (
        ["slow-stage"],
        "error",
        stage,
        stage,
    )
    assert first.evidence["saving_ms"] == pytest.approx(saving, rel=0.5) and "1.6 times the FLOPs" in first.message


@pytest.mark.parametrize("factor, expected", [(1.03, []), (1.1, ["slow-stage"])])
def test_a_slower_device_with_the_same_flops(tmp_path, factor, expected):
    analysis = trainprobe.analyze(write_pipeline(tmp_path, "1F1B", [[STAGE, STAGE * factor, STAGE]], 12))
    assert found(analysis) == expected
    assert all("check its device" in f.advice for f in analysis.findings if f.code == "slow-stage")


def test_one_slow_replica_is_a_straggler(tmp_path):
    analysis = trainprobe.analyze(write_pipeline(tmp_path, "1F1B", [[STAGE] * 2, [STAGE, 2 * STAGE]], 8))
    assert (found(analysis)[0], analysis.findings[0].rank) == ("straggler", 3) and "slow-stage" not in found(analysis)


def test_slow_links_are_more_than_the_schedules_bubble(tmp_path):
    analysis = trainprobe.analyze(write_pipeline(tmp_path, "1F1B", [[STAGE] * 4], 16, link=STAGE))
    assert found(analysis) == ["pipeline-bubble"] and "links" in analysis.findings[0].advice


def test_clocks_that_differ_do_not_change_the_bubble(tmp_path):
    analysis = trainprobe.analyze(write_pipeline(tmp_path, "1F1B", [[STAGE] * 3], 8, skew=5_000_000))
    assert [row["bubble_ms"] for row in analysis.tables["stages"]] == [60] * 3 and found(analysis) == []


def bubbles(analysis):
    return [[row[f"{period}_bubble_ms"] for period in PERIODS] for row in analysis.tables["stages"]]


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B"])
@pytest.mark.parametrize("skew, link", [(5_000_000, 0), (-5_000_000, 700), (4000, 0), (-4000, 700)])
def test_clocks_that_differ_move_no_bubble(tmp_path, schedule, skew, link):
    times = [[STAGE, 1.04 * STAGE, 0.98 * STAGE]]
    right, skewed = (
        trainprobe.analyze(write_pipeline(tmp_path / str(own), schedule, times, 8, link=link, skew=own))
        for own in (0, skew)
    )
    assert bubbles(skewed) == bubbles(right) and found(skewed) == []


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B"])
@pytest.mark.parametrize("only", [[1], [3], [1, 2, 3], [0, 2]])
def test_a_stages_bubbles_do_not_depend_on_the_others_traces(tmp_path, schedule, only):
    whole, part = (
        trainprobe.analyze(write_pipeline(tmp_path / name, schedule, [[STAGE] * 4], 8, only=ranks))
        for name, ranks in (("whole", None), ("part", only))
    )
    assert bubbles(part) == [pytest.approx(bubbles(whole)[stage], abs=1) for stage in only]


@pytest.mark.parametrize("last, expected", [(1, []), (2, ["pipeline-bubble"])])
def test_the_first_stage_alone_shows_that_another_is_slow(tmp_path, last, expected):
    analysis = trainprobe.analyze(write_pipeline(tmp_path, "1F1B", [[STAGE, STAGE, STAGE * last]], 12, only=[0]))
    assert found(analysis) == expected and analysis.pipeline["stages"] == 3
    assert all("not in the profile" in f.advice for f in analysis.findings if f.code == "pipeline-bubble")


def test_an_operators_time_is_that_of_its_kernels(tmp_path):
    calls = [("aten::mm", SQUARE, BF16, "nvjet_tst", 200), ("aten::add", SQUARE, BF16, "at::native::elementwise", 200)]
    analysis = trainprobe.analyze(write_gpu_trace(tmp_path / "trace.json", calls))
    product = next(row for row in analysis.tables["operators"] if row["operator"] == "aten::mm")
    assert product["mfu"] == pytest.approx(PRODUCT / 200e-6 / 989.5e12, abs=1e-6)
    assert analysis.utilisation["mfu"] == pytest.approx(product["mfu"] / 2, rel=0.01)
    assert (analysis.utilisation["peak_source"], analysis.utilisation["uncounted_share"]) == ("data sheet", 0)


@pytest.mark.parametrize(
    "kernel, peak", [("ampere_sgemm_128x64_nn", 19.5), ("cutlass::Kernel<cutlass_80_tensorop_s1688gemm_64x64>", 156)]
)
def test_the_kernel_tells_tf32_from_float32(tmp_path, kernel, peak):
    trace = write_gpu_trace(tmp_path / "trace.json", [("aten::mm", SQUARE, "float", kernel, 9000)], "NVIDIA A100-SXM4")
    assert trainprobe.analyze(trace).utilisation["peak_tflops"] == peak


@pytest.mark.parametrize(
    "operator, kernel, is_missed",
    [
        ("", "nvjet_tst_128x256", True),  # as from a CUDA graph
        ("triton_tem_fused_mm_0", "triton_tem_fused_mm_0", True),
        ("MyFunction", "_fwd_kernel", True),
        ("aten::_cudnn_rnn", "anything", True),
        ("aten::_flash_attention_forward", "flash_fwd_kernel", True),  # packed sequences
        ("triton_poi_fused_addmm_relu_0", "triton_poi_fused_addmm_relu_0", False),
        ("aten::cumsum", "anything", False),
        ("MyFunction", "rms_norm_kernel", False),
    ],
)
def test_kernels_that_may_multiply_are_reported(tmp_path, operator, kernel, is_missed):
    calls = [("aten::mm", SQUARE, BF16, "nvjet_tst", 300), (operator, [[64, 8, 16]] * 3, BF16, kernel, 100)]
    trace = write_gpu_trace(tmp_path / "trace.json", calls)
    found = trainprobe.analyze(trace).utilisation
    assert (found["model_flops"], found["uncounted_share"]) == (PRODUCT, 0.25 * is_missed)
    assert ("25% of the compute time is not counted" in cli("analyze", trace)[1]) == is_missed


def test_an_unknown_device_gets_a_rate_and_no_percentage(tmp_path):
    trace = write_gpu_trace(tmp_path / "trace.json", [("aten::mm", SQUARE, BF16, "gemm", 1000)], "Paper GPU")
    assert trainprobe.analyze(trace).utilisation["mfu"] is None
    assert "137 TFLOP/s" in (out := cli("analyze", trace)[1]) and "--peak-tflops gives the MFU" in out
    assert trainprobe.analyze(trace, peak_tflops=274.6).utilisation["mfu"] == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize(
    "name, tflops",
    [
        ("NVIDIA A10", 125),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H20", 148),
        ("NVIDIA H200", 989.5),
        ("NVIDIA H100 PCIe", 756.5),
        ("NVIDIA L40S", 362),
        ("NVIDIA A10G", 0),
        ("NVIDIA RTX A4000", 0),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0),
    ],
)
def test_similar_names_are_told_apart(name, tflops):
    assert data_sheet_peaks(name).get("bfloat16", 0) == tflops * 1e12


def test_ascends_kernel_list(tmp_path):
    titles = "Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,Input Data Types,Output Shapes"
    inputs, statistics = "512,2,1024;512,2,256;512,2,256", "2,8,512,8"
    rows = [
        [*titles.split(","), "aicore_time(us)", "aic_total_cycles"],
        ["a", "MatMulV3", "AI_CORE", 0, 100, '"512,64;512,256"', "DT_BF16;DT_BF16", '"64,256"', 90, 90 * 20 * 1800],
        ["b", "FlashAttentionScore", "MIX_AIC", 100, 100, inputs, "DT_BF16", f"{statistics};;", 90, 90 * 8 * 1800],
        ["c", "FlashAttentionScoreGrad", "MIX_AIC", 200, 100, f"{inputs};512,2,1024;{statistics}", "DT_BF16", "", 0, 0],
        ["d", "FusedThing", "MIX_AIC", 300, 100, "4,4", "DT_BF16", "4,4", 0, 0],
        ["e", "Add", "AI_VECTOR_CORE", 400, 100, "4,4", "DT_BF16", "4,4", 0, 0],
    ]
    with open(tmp_path / "kernel_details.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    analysis, attention = trainprobe.analyze(tmp_path), 4 * 2 * 8 * 512 * 512 * 128
    assert {row["operator"]: row["hardware_flops"] for row in analysis.tables["operators"]} == {
        "MatMulV3": 2 * 512 * 64 * 256,
        "FlashAttentionScore": attention,
        "FlashAttentionScoreGrad": 2.5 * attention,
        "FusedThing": None,
        "Add": 0,
    }
    assert [analysis.utilisation[key] for key in ("peak_tflops", "peak_source", "uncounted_share")] == [
        294.912,
        "clock",
        0.2,
    ]


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_pipeline_in_ascends_kernel_lists(tmp_path, recomputes):
    for stage, passes in enumerate(played("1F1B", [12_000, 24_000], 8, link=10)):
        rows, free = [["Name", "Type", "Start Time(us)", "Duration(us)"]], 0
        for kind, _, start, end in passes:
            rows.append(["hcom_batchSendRecv__1_0_1", "hcom_batchSendRecv_", free, start - free])
            layer = ["RmsNorm", "MatMul"] if kind == "forward" else ["RmsNorm"] * recomputes + ["RmsNormGrad"]
            time, free = (end - start) // (3 * len(layer)), end
            rows += [[name, name, start + place * time, time] for place, name in enumerate(layer * 3)]
        (tmp_path / f"rank{stage}").mkdir()
        with open(tmp_path / f"rank{stage}/kernel_details.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)
    analysis = trainprobe.analyze(tmp_path)
    assert [analysis.pipeline[key] for key in ("schedule", "stages", "micro_batches")] == ["1F1B", 2, 8]
    assert [row["busy_ms"] for row in analysis.tables["stages"]] == [288, 576]
    assert (found(analysis), analysis.findings[0].rank) == (["slow-stage"], 1)

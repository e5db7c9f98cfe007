"""Kernels that communicate under other names than NCCL's, and steps in which little is computed."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.profiling.simulated import Rank, codes, healthy
from tests.runs import cli
from trainprobe.analysis.profile.exports.lanes import load_lanes
from trainprobe.analysis.profile.readers.discovery import find_sources
from trainprobe.analysis.profile.trace.names import collective_of

COMMUNICATING = {
    "void deep_ep::internode::dispatch<false, 8>(int4*, float*)": "all_to_all",
    "void deep_ep::legacy::intranode::cached_notify_combine<8>(void**)": "all_to_all",
    "void dpsk::ep::internode::cached_notify<false>(int, int)": "all_to_all",
    "_ZN7deep_ep12internode_ll7combineILi7168EEEvPv": "all_to_all",
    "void deep_ep::elastic::pp_send_impl<2>(void*)": "send",
    "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<float, 16, 8>(float**)": "all_reduce",
    "void (anonymous namespace)::multimem_all_gather_kernel<16>(char*, char*)": "all_gather",
    "c10d::symmetric_memory::barrier_kernel(unsigned int**, int)": "barrier",
    "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)": "all_reduce",
    "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<0, half>(Params)": "all_reduce",
    "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(AllReduceParams)": "all_reduce",
    "void tensorrt_llm::kernels::moe_alltoall::moeA2ADispatchKernel<8>(int const*)": "all_to_all",
    "void mscclpp::executionKernel<half>(int)": "",
    "void fcollect_on_stream_kernel<char>(int, char*)": "all_gather",
    "void userbuffers_fp16_sum_inplace_gpu_mc_rs_oop<8>(int)": "reduce_scatter",
    "kuserbuffers_pushrecv(int, int)": "recv",
}
COMPUTING = [
    "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(at::native::ReduceOp<float>)",
    "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
    "void cutlass::device_kernel<flash::FlashAttnBwd<flash::CollectiveMainloopBwd<2>>>(Params)",
    "void flash::flash_fwd_splitkv_combine_kernel<Traits>(Flash_fwd_params)",
    "triton_poi_fused_add_all_reduce_wait_tensor_3",
    "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)",
    "void flashinfer::trtllm_allreduce::rms_norm_kernel<half>(AllReduceParams)",
    "void fused_norm<AllReduceParams>(ncclComm*)",
    "void small_reduce_kernel<float>(float*)",
    "aclnnMatmulAllReduce",
]


def test_kernels_by_their_names():
    assert {name: collective_of(name) for name in COMMUNICATING} == COMMUNICATING
    assert [name for name in COMPUTING if collective_of(name) is not None] == []


@given(st.text("_ZNL0123456789:<>() aek") | st.sampled_from(COMPUTING))
def test_types_and_arguments_never_make_a_kernel_communicate(text):
    assert collective_of(f"void copy_kernel<{text}>(ncclComm*, AllReduce)") is None
    assert collective_of(f"_Z{text}") is None or text in COMPUTING


def with_kernel(kernel, time=9000, **more):
    job = Rank(0, 1)
    for _ in job.steps():
        job.op("aten::linear", 1000, kernel="sm90_gemm")
        job.op("Dispatch", time, kernel=kernel, **more)
        job.sync()
    return job


def test_their_time_is_exposed_and_found(tmp_path):
    analysis = trainprobe.analyze(with_kernel(next(iter(COMMUNICATING))).write_kineto(tmp_path))
    assert (analysis.step["compute_ms"], analysis.step["exposed_ms"]) == (1, 9)
    assert [row["collective"] for row in analysis.tables["collectives"]] == ["all_to_all"]
    assert codes(analysis, "error") == ["communication-bound"]


def test_a_users_own_kernels_count_and_the_cache_keeps_both_answers_apart(tmp_path):
    path = with_kernel("void ours::RingPush<8>(char*)").write_kineto(tmp_path)
    for names, exposed in [((), 0), ("ringpush", 9), (["ours::*<8>"], 9), ((), 0)]:
        assert trainprobe.analyze(path, communication=names).step["exposed_ms"] == exposed
    code, out, _ = cli("analyze", path, "--communication", "ring_push", "--json")
    assert (code, [finding["code"] for finding in json.loads(out)["findings"]]) == (0, ["unknown-kernel"])
    assert cli("analyze", path, "--communication", "")[0] == 2


@pytest.mark.parametrize("cause", ["queued", "unknown", "launch"])
def test_a_mostly_idle_step_is_an_error_whatever_its_cause(tmp_path, cause):
    job = Rank()
    for _ in job.steps():
        job.op("aten::linear", 1000)
        job.device += 100_000 * (cause != "launch")
        for _ in range(200 * (cause == "launch")):  # too short for a stall, and with no launch
            with job.inside("aten::view", "op"):
                job.host += 1
            job.host += 500
        job.op("aten::linear", 1000)
        job.sync()
    if cause == "unknown":
        job.events = [event for event in job.events if event.sort == "kernel"]
    first = trainprobe.analyze(job.write_kineto(tmp_path)).findings[0]
    assert (first.severity, first.code) == ("error", "device-idle") and f"`{cause}`" in first.message


def test_a_step_of_copies_is_found_and_a_healthy_one_is_not(tmp_path):
    copying = with_kernel("Memcpy HtoD (Pinned -> Device)", sort="copy").write_kineto(tmp_path / "a")
    assert codes(trainprobe.analyze(copying)) == ["copy-bound"]
    assert trainprobe.analyze(healthy().write_kineto(tmp_path / "b")).findings == []


def test_no_flipped_bit_in_the_cache_changes_an_answer(tmp_path, cache):
    path, chance = healthy().write_kineto(tmp_path), random.Random(0)

    def answers():
        lanes = {name: column.tolist() for name, column in load_lanes(find_sources(path)[0]).columns.items()}
        return trainprobe.analyze(path).to_json(), list(trainprobe.records(path)), lanes

    expected = answers()
    for _ in range(8):
        for file in list(cache.iterdir()):
            content = bytearray(file.read_bytes())
            content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
            file.write_bytes(content)
        assert answers() == expected

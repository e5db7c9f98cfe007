"""Grouped and scaled matrix products, alone and in expert models."""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.precheck import experts
from tests.precheck.checking import blamed, call, checking, randn, statuses

OFFSETS = torch.tensor([16, 16, 48, 64], dtype=torch.int32)
FAULTS = {
    "a factor": lambda result: result.mul_(1.03),
    "the last columns": lambda result: result[..., -2:].zero_(),
    "one row": lambda result: result[..., 5, :].copy_(result[..., 6, :]),
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    with checking(tmp_path_factory.mktemp("experts")) as check:
        yield check


class Faulty(TorchDispatchMode):
    def __init__(self, name, phase, change):
        super().__init__()
        self.name, self.is_backward, self.change = name, phase == "backward", change

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **kwargs or {})
        if kernel.name() == self.name and (torch._C._current_autograd_node() is not None) == self.is_backward:
            self.change(result)
        return result


def unchecked(result):
    return [finding.message for finding in result.findings]


@pytest.mark.acceptance
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("implementation", experts.IMPLEMENTATIONS)
@pytest.mark.parametrize("name", experts.MODELS)
def test_every_call_of_an_expert_model_is_checked(check, name, implementation, dtype):
    result = check(experts.train, name, implementation, dtype)
    assert not unchecked(result) and result.checked == result.signatures
    assert all(verdict.has_backward for case, verdict in result.checks if "grouped" in case.call.op)
    offline = check(experts.train, name, implementation, dtype, online=False)
    assert not [message for message in unchecked(offline) if "histc" not in message]


@pytest.mark.sampled(24)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", experts.MODELS)
def test_a_wrong_product_of_the_experts_is_named(check, name, phase, fault):
    def train():
        with Faulty("aten::_grouped_mm", phase, FAULTS[fault]):
            experts.train(name, "grouped_mm", torch.bfloat16)

    assert blamed(check(train, only=["torch._grouped_mm"])) == {("torch._grouped_mm", phase)}


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("first", "second", "offsets"),
    [
        ((64, 16), (4, 16, 32), OFFSETS),
        ((80, 16), (4, 16, 32), OFFSETS),  # padding, which the kernel leaves unwritten
        ((16, 64), (64, 32), OFFSETS),
        ((4, 16, 32), (32, 64), OFFSETS),
        ((4, 16, 32), (4, 32, 16), None),
    ],
)
def test_each_form_of_a_grouped_product(check, first, second, offsets):
    def product(a, b):
        return torch._grouped_mm(a, b, offs=None if offsets is None else offsets * a.new_ones((), dtype=torch.int32))

    def pad(result):
        if len(result) == 80:
            result[64:] = 1e9

    tensors = randn(*first, dtype=torch.bfloat16), randn(*second, dtype=torch.bfloat16)
    for phase, change, wrong in [("forward", pad, 0), ("backward", pad, 0), ("backward", FAULTS["one row"], 1)]:
        around = functools.partial(Faulty, "aten::_grouped_mm", phase, change)
        result = check(functools.partial(call, product, *tensors, around=around))
        assert statuses(result)["_grouped_mm"] == ("error" if wrong else "pass")
    assert statuses(check(call, product, *tensors, online=False))["_grouped_mm"] == "pass"


def test_an_expert_without_tokens_must_get_no_gradient(check):
    around = functools.partial(Faulty, "aten::_grouped_mm", "backward", lambda r: r.dim() == 3 and r[1].fill_(0.5))
    product = functools.partial(call, torch._grouped_mm, randn(64, 16), randn(4, 16, 32), OFFSETS, around=around)
    assert blamed(check(product)) == {("torch._grouped_mm", "backward")}


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_scaled_product_is_held_to_more_than_eight_bits(check, is_wrong):
    def product(a, b):
        a, b = (x.detach().to(torch.float8_e4m3fn) for x in (a, b))
        return torch._scaled_mm(a, b.t(), torch.tensor(0.5), torch.tensor(3.0), out_dtype=torch.bfloat16)

    around = functools.partial(Faulty, "aten::_scaled_mm", "forward", FAULTS["a factor"])
    job = functools.partial(
        call, product, randn(32, 64), randn(16, 64), around=around if is_wrong else contextlib.nullcontext
    )
    assert statuses(check(job))["_scaled_mm"] == ("error" if is_wrong else "pass")


@pytest.mark.parametrize("kernel", ["aten::index_copy_", "aten::copy_"])
def test_a_call_that_fills_new_memory_is_checked(check, kernel):
    def function(x):
        rows = torch.empty_like(x).index_copy_(0, torch.arange(len(x)).flip(0), x)
        return torch.empty_like(x).copy_(rows).tanh()

    assert not unchecked(check(call, function, randn(12, 16)))
    around = functools.partial(Faulty, kernel, "forward", lambda result: result.data[3].zero_())
    result = check(functools.partial(call, function, randn(12, 16), around=around))
    assert blamed(result) == {(f"torch.Tensor.{kernel[6:]}", "forward")}


def test_references_agree_with_a_loop_over_the_groups():
    from trainprobe.replay.pytorch import grouped

    x, weight, rows, columns = randn(64, 16), randn(4, 16, 32), randn(64).abs(), randn(4, 32).abs()
    sizes = OFFSETS.diff(prepend=OFFSETS[:1] * 0)
    owner = torch.arange(4).repeat_interleave(sizes)
    expected = torch.einsum("ti,tio->to", x, weight[owner])
    found = [
        grouped.grouped_gemm(x, weight.mT, sizes, True),
        *grouped.npu_grouped_matmul([x], [weight], group_list=OFFSETS, split_item=2, group_type=0),
        *grouped.npu_grouped_matmul([x], weight.unbind(), group_list=sizes, split_item=3, group_list_type=1),
        torch.cat(grouped.npu_grouped_matmul(x.split(sizes.tolist()), weight.unbind())),
        grouped.scaled_grouped_mm(x, weight, rows, columns, OFFSETS, out_dtype=x.dtype)
        / rows[:, None]
        / columns[owner],
    ]
    for result in found:
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
    (gradient,) = grouped.npu_grouped_matmul([x.T], [expected], group_list=OFFSETS, split_item=3, group_type=2)
    torch.testing.assert_close(gradient, torch._grouped_mm(x.T.contiguous(), expected, OFFSETS), atol=1e-3, rtol=1e-4)

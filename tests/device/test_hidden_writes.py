"""Kernels that write in place without raising a tensor's version."""

import functools

import pytest
import torch

import trainprobe
from tests.device.kernels import assert_outcome, compared, model_with, plain, recorded, train, unseen, write
from tests.runs import calls, edit_json
from tests.simulated import on_device

FORWARD, BACKWARD = ("middle", "forward"), ("middle", "backward")


class Tanh(torch.autograd.Function):
    """As Liger's kernels, it puts its results where its arguments were."""

    @staticmethod
    def forward(ctx, x, forward_factor, backward_factor):
        ctx.factor, ctx.result = getattr(backward_factor, "factor", 1), x.detach()
        return write(x, lambda: x.tanh() * getattr(forward_factor, "factor", 1)).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        write(gradient, lambda: gradient * (1 - ctx.result**2) * ctx.factor)
        return gradient.view(gradient.shape), None, None


class Fault:
    """A factor that no recorded argument gives away."""

    def __init__(self, factor):
        self.factor = factor


def in_forward(factor, module, x):
    return Tanh.apply(x @ module.weight, Fault(factor), Fault(1))


def in_backward(factor, module, x):
    return Tanh.apply(x @ module.weight, Fault(1), Fault(factor))


class Scale(torch.autograd.Function):
    """It changes an argument that it does not return, as a fused addition and norm does with the residual."""

    @staticmethod
    def forward(ctx, x, other, fault):
        write(other, lambda: other * 1.5 * fault.factor)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None, None


def in_an_argument(factor, module, x):
    shift = x.detach().cos()
    return Scale.apply(x @ module.weight, shift, Fault(factor)) + shift


def between_calls(factor, module, x):
    y = x @ module.weight
    write(y, lambda: y * 1.02 * factor)
    return y.t().contiguous().t().tanh()


def at_the_end(factor, module, x):
    y = x @ module.weight
    return write(y, lambda: y * 1.02 * factor)


@functools.cache
def operators():
    library, fault = torch.library.Library("hidden", "DEF"), Fault(1)
    for name, schema in (("declared", "(Tensor(a!) x) -> ()"), ("silent", "(Tensor x) -> ()")):
        library.define(name + schema)
        library.impl(name, lambda x: write(x, lambda: x.sin() * fault.factor) is None or None, "PrivateUse1")
    return library, fault


def in_an_operator(name, factor, module, x):
    operators()[1].factor = factor
    shift = x.detach().cos()
    getattr(torch.ops.hidden, name)(shift)
    return x @ module.weight + shift


def in_a_declared_operator(factor, module, x):
    return in_an_operator("declared", factor, module, x)


def in_a_silent_operator(factor, module, x):
    return in_an_operator("silent", factor, module, x)


class Hidden(torch.autograd.Function):
    """Nothing tells whether it has a kink."""

    @staticmethod
    def forward(ctx, x, fault):
        with unseen():
            ctx.slope = x.cos() * fault.factor
        return write(torch.empty_like(x), lambda: x.sin())

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        return write(gradient, lambda: gradient * ctx.slope), None


def in_the_gradient_that_arrived(factor, module, x):
    return Hidden.apply(x @ module.weight, Fault(factor))


def job(function, factor=1.0):
    return lambda: train(model_with(functools.partial(function, factor)))


@on_device
@pytest.mark.parametrize(
    ("function", "place", "op"),
    [
        (in_forward, FORWARD, "Tanh"),
        (in_backward, BACKWARD, "Tanh"),
        (in_the_gradient_that_arrived, BACKWARD, "Hidden"),
        (in_an_argument, FORWARD, "Scale"),
        (between_calls, FORWARD, "Middle"),
        (at_the_end, FORWARD, "Middle"),
        (in_a_declared_operator, FORWARD, "declared"),
        (in_a_silent_operator, FORWARD, "silent"),
    ],
)
def test_a_write_is_judged_where_it_happens(tmp_path, function, place, op):
    assert_outcome(compared(tmp_path, job(function), job(function)), "match")
    faulty = compared(tmp_path, job(function), job(function, 1.01))
    assert_outcome(faulty, place)
    assert faulty.origin["op"].endswith(op)


@on_device
def test_a_kernel_in_place_matches_plain_code(tmp_path):
    assert_outcome(compared(tmp_path, lambda: train(model_with(plain)), job(in_backward)), "match")


@on_device
def test_a_write_in_one_run_only_is_blamed_on_its_module(tmp_path):
    def bench():
        train(model_with(lambda module, x: x @ module.weight))

    assert_outcome(compared(tmp_path, bench, job(at_the_end)), FORWARD)


@on_device
def test_later_steps_look_where_the_first_found_a_write_or_an_address_was_taken(tmp_path):
    def late(module, x):
        module.passes = getattr(module, "passes", 0) + 1
        y = x @ module.weight
        if module.passes > 1 and y.data_ptr():
            write(y, lambda: y * 2)
        return y.tanh()

    run = recorded(tmp_path, lambda: train(model_with(late)))
    assert [len(calls(run, step, kind="opaque")) for step in (0, 1)] == [0, 1]
    run = recorded(tmp_path, job(between_calls))
    assert [len(calls(run, step, kind="opaque", phase="forward")) for step in (0, 1)] == [1, 1]


def with_hook(factor, is_fused):
    def function(module, x):
        y = x @ module.weight
        y.register_hook(lambda g: (write(g, lambda: g * factor), None)[1] if is_fused else g * factor)
        return y.tanh()

    return lambda: train(model_with(function))


@on_device
@pytest.mark.parametrize("bench_is_fused", [False, True])
def test_a_kernel_in_a_gradients_hook(tmp_path, bench_is_fused):
    bench = with_hook(0.9, bench_is_fused)
    assert_outcome(compared(tmp_path, bench, with_hook(0.9, True)), "match")
    assert_outcome(compared(tmp_path, bench, with_hook(0.91, True)), BACKWARD)


def clipping(factor, is_fused):
    def clip(model):
        for weight in model.parameters():
            with unseen() if is_fused else torch.no_grad():
                (weight.grad.data if is_fused else weight.grad).mul_(factor)

    return lambda: train(model_with(), clip)


@on_device
@pytest.mark.parametrize("fuses", [(False, True), (True, False), (True, True)])
def test_fused_clipping(tmp_path, fuses):
    assert_outcome(compared(tmp_path, clipping(0.5, fuses[0]), clipping(0.5, fuses[1])), "match")
    assert compared(tmp_path, clipping(0.5, fuses[0]), clipping(0.51, fuses[1])).origin["phase"] == "optimizer"


@on_device
def test_a_run_from_before_hidden_writes_were_seen_still_compares(tmp_path):
    from trainprobe.collect.backends.pytorch.record.hidden_writes import HiddenWrites

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HiddenWrites, "read_again", lambda self, number, *others: number)
        old = recorded(tmp_path, clipping(0.9, True))
    for marker in old.glob("rank0/step*/step.json"):
        edit_json(marker, sees_hidden_writes=False)
    assert_outcome(trainprobe.compare(old, recorded(tmp_path, clipping(0.9, True))), "match")


@pytest.mark.parametrize(("factor", "expected"), [(1, "match"), (1.01, FORWARD)])
def test_a_write_to_a_large_tensor_in_host_memory(record, factor, expected):
    def job(function):
        train(model_with(lambda module, x: function(module, x.repeat(32, 1)), "cpu"))

    bench = record(job, functools.partial(between_calls, 1))
    target = record(job, functools.partial(between_calls, factor))
    assert_outcome(trainprobe.compare(bench, target), expected)
    assert calls(target, kind="opaque", module="middle")

"""Kernels that return or take memory which they do not write."""

import contextlib
import functools
import os
import sys
import types

import pytest
import torch
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

from tests.device.kernels import (
    ROWS,
    WIDTH,
    assert_outcome,
    batch,
    compared,
    model_with,
    recorded,
    train,
    unseen,
    write,
)
from tests.simulated import on_device

FORWARD, BACKWARD = ("middle", "forward"), ("middle", "backward")
FAULT = {"factor": 1.0}


@functools.cache
def operators():
    library = torch.library.Library("unwritten", "DEF")

    def with_state(x):
        return x.tanh() * FAULT["factor"], torch.empty(2, dtype=torch.int64, device=x.device), x.new_empty(100)

    library.define("with_state(Tensor x) -> (Tensor, Tensor, Tensor)")
    library.impl("with_state", with_state, "PrivateUse1")
    library.define("with_workspace(Tensor x, Tensor workspace) -> Tensor")
    library.impl("with_workspace", lambda x, workspace: x.tanh() * FAULT["factor"], "PrivateUse1")
    return library


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel):
        ctx.save_for_backward(x)
        return kernel(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient[: len(x)] * (1 - x.tanh() ** 2), None


def side_results(module, x):
    return Tanh.apply(x @ module.weight, lambda y: torch.ops.unwritten.with_state(y)[0])


def recomputed_side_results(module, x):
    return checkpoint(lambda y: side_results(module, y).sin(), x, use_reentrant=True)


def new_workspace(module, x):
    return Tanh.apply(x @ module.weight, lambda y: torch.ops.unwritten.with_workspace(y, y.new_empty(500)))


def lasting_workspace(module, x):
    if not hasattr(module, "workspace"):
        with unseen():
            module.workspace = x.new_empty(500)
    return Tanh.apply(x @ module.weight, lambda y: torch.ops.unwritten.with_workspace(y, module.workspace))


def _padded(y):
    result = y.new_empty(len(y) + 24, y.shape[1])
    with unseen():
        result.data[: len(y)] = y.tanh() * FAULT["factor"]
    return result


def sliced_padding(module, x):
    return Tanh.apply(x @ module.weight, _padded)[:ROWS]


def gathered_padding(module, x):
    return (Tanh.apply(x @ module.weight, _padded) * 2).index_select(0, torch.arange(ROWS, device=x.device))


def job(function, factor=1.0, **options):
    def run():
        operators()
        FAULT["factor"] = factor
        train(model_with(function), **options)

    return run


@on_device
@pytest.mark.parametrize(
    "function",
    [side_results, recomputed_side_results, new_workspace, lasting_workspace, sliced_padding, gathered_padding],
)
def test_garbage_is_no_fault_and_hides_none(tmp_path, function):
    for poison in (66, 255):
        assert_outcome(compared(tmp_path, job(function), job(function), poison), "match")
    faulty = compared(tmp_path, job(function), job(function, 1.01))
    assert_outcome(faulty, FORWARD)
    assert "Tanh" in faulty.origin["op"] or "unwritten" in faulty.origin["op"]


@on_device
def test_garbage_that_is_used_is_a_fault(tmp_path):
    def one_row_too_many(module, x):
        return Tanh.apply(x @ module.weight, _padded)[1 : ROWS + 1]

    faulty = compared(tmp_path, job(one_row_too_many), job(one_row_too_many))
    assert_outcome(faulty, FORWARD)
    assert faulty.origin["op"].endswith("Tanh")


class WithDummy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * 2


@on_device
def test_garbage_is_not_blamed_for_a_later_fault(tmp_path):
    def function(module, x):
        return Tanh.apply(WithDummy.apply(x @ module.weight)[0], _padded)[:ROWS]

    faulty = compared(tmp_path, job(function), job(function, 3.0))
    assert {finding.op.rpartition(".")[2] for finding in faulty.faults} == {"Tanh"}


class Choose(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with unseen():
            rows = torch.arange(50 * ROWS, device=x.device) % ROWS
            rows[0] = FAULT["factor"]
        return x.clone(), rows

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient


@on_device
def test_one_other_choice_is_not_taken_for_garbage(tmp_path):
    def routed(module, x):
        y, rows = Choose.apply((x @ module.weight).bfloat16() + 1)
        return y.index_select(0, rows).float()[:ROWS]

    assert_outcome(compared(tmp_path, job(routed, 0), job(routed, 2), poison=1), ("inconclusive", "near-tie"))


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        with unseen():
            result, state = x + state, x.cos() * FAULT["factor"]
        ctx.mark_non_differentiable(state)
        return result, state

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient, None


@on_device
def test_a_result_that_only_the_next_step_reads_is_judged(tmp_path):
    def recurrent(module, x):
        result, module.state = Recurrence.apply(x @ module.weight, getattr(module, "state", torch.zeros_like(x)))
        return result

    assert_outcome(compared(tmp_path, job(recurrent), job(recurrent)), "match")
    assert_outcome(compared(tmp_path, job(recurrent), job(recurrent, 1.5)), FORWARD)


class FusedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, how):
        ctx.x, ctx.weight, ctx.how = x.detach(), weight, how.pop()
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        weight, how = ctx.weight, ctx.how
        result = ctx.x.t() @ gradient
        if "fused" in how:
            kept = 0 if "overwrites" in how else 1
            write(weight.main_grad, lambda: weight.main_grad * kept + result * FAULT["factor"])
            weight.grad_added_to_main_grad = "marked" in how
            result = None if "none" in how else torch.empty_like(weight)
        return gradient @ weight.t(), result, None


def with_main_gradients(how, factor=1.0, passes=3):
    """As Megatron's DDP: one bucket, to which a hook adds what autograd gives."""

    def accumulate(weight):
        if weight.grad is not None and not (weight is model.middle.weight and "fused" in how):
            weight.main_grad.add_(weight.grad)
        weight.grad = None

    def run():
        FAULT["factor"] = factor
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            bucket.zero_()
            for number in range(passes):
                model(batch(step * passes + number)).square().mean().backward()
            bucket.mul_(1 / passes)
            for weight in model.parameters():
                weight.grad = weight.main_grad
            optimizer.step()
            optimizer.zero_grad()

    model = model_with(lambda module, x: FusedProduct.apply(x, module.weight, {how}).tanh())
    sizes = [weight.numel() for weight in model.parameters()]
    bucket = torch.zeros(sum(sizes), device="npu")
    for weight, part in zip(model.parameters(), bucket.split(sizes), strict=True):
        weight.main_grad = part.view(weight.shape)
        weight.register_post_accumulate_grad_hook(accumulate)
    return run


@on_device
@pytest.mark.parametrize("bench", ["plain", "fused marked"])
@pytest.mark.parametrize("how", ["fused marked", "fused none", "fused"])
def test_a_gradient_that_goes_to_main_grad(tmp_path, bench, how):
    assert_outcome(compared(tmp_path, with_main_gradients(bench), with_main_gradients(how)), "match")
    for wrong in (with_main_gradients(how, 1.01), with_main_gradients(f"{how} overwrites")):
        faulty = compared(tmp_path, with_main_gradients(bench), wrong)
        assert_outcome(faulty, BACKWARD)
        assert faulty.origin["op"].endswith("FusedProduct")


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * FAULT["factor"]


def with_freed_output(factor, is_last_stage):
    """As Megatron's `deallocate_output_tensor` and `custom_backward`."""

    def run():
        FAULT["factor"] = factor
        model = model_with(lambda module, x: WrongGradient.apply(x @ module.weight))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(2):
            output = model(batch(step)).square().mean() if is_last_stage else model(batch(step))
            output.data = torch.empty((1,), device="npu")
            if is_last_stage:
                output = output * torch.full((1,), 2.0, device="npu")
            seed = torch.ones_like(output) if is_last_stage else batch(9)
            Variable._execution_engine.run_backward(
                tensors=(output,),
                grad_tensors=(seed,),
                keep_graph=False,
                create_graph=False,
                inputs=(),
                allow_unreachable=True,
                accumulate_grad=True,
            )
            optimizer.step()
            optimizer.zero_grad()

    return run


@on_device
@pytest.mark.parametrize("is_last_stage", [False, True])
def test_a_backward_pass_from_a_freed_output(tmp_path, is_last_stage):
    healthy = with_freed_output(1.0, is_last_stage)
    for poison in (66, 255):
        assert_outcome(compared(tmp_path, healthy, healthy, poison), "match")
    assert_outcome(compared(tmp_path, healthy, with_freed_output(1.01, is_last_stage)), BACKWARD)
    losses = recorded(tmp_path, healthy, 66) / "rank0" / "losses.csv"
    assert not losses.exists() or len(losses.read_text().splitlines()) <= 1


def megatron_job(folder, *, fuses, factor=1.0, overlaps=False):
    """Megatron's own layers and DDP, with a stand-in for its CUDA kernel."""
    kernels = sys.modules.setdefault("fused_weight_gradient_mlp_cuda", types.ModuleType("kernels"))
    kernels.wgrad_gemm_accum_fp32 = lambda x, gradient, main: write(
        main, lambda: main + gradient.t().flip(1) @ x.flip(0) * FAULT["factor"]
    )
    torch.cuda.current_device = lambda: "cpu"
    from megatron.core import distributed, parallel_state, tensor_parallel
    from megatron.core.transformer.transformer_config import TransformerConfig

    if not torch.distributed.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=0, world_size=1)
        parallel_state.initialize_model_parallel(1)
        tensor_parallel.random.CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()

    def run():
        FAULT["factor"] = factor
        torch.manual_seed(0)
        sizes = {"num_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 4}
        config = TransformerConfig(**sizes, use_cpu_initialization=True, gradient_accumulation_fusion=fuses)
        model = model_with(lambda module, x: module.linear(x[:, None])[0][:, 0], "cpu")
        del model.middle.weight
        model.middle.linear = tensor_parallel.ColumnParallelLinear(
            WIDTH, WIDTH, config=config, init_method=config.init_method, bias=False
        )
        options = distributed.DistributedDataParallelConfig(overlap_grad_reduce=overlaps)
        wrapped = distributed.DistributedDataParallel(config, options, model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            wrapped.zero_grad_buffer()
            with wrapped.no_sync():
                wrapped(batch(2 * step, "cpu")).square().mean().backward()
            wrapped(batch(2 * step + 1, "cpu")).square().mean().backward()
            wrapped.finish_grad_sync()
            for weight in model.parameters():
                weight.grad = weight.main_grad
            optimizer.step()
            optimizer.zero_grad()

    return run


@on_device
def test_megatrons_fused_weight_gradients(tmp_path):
    for overlaps in (False, True):
        job = functools.partial(megatron_job, tmp_path, overlaps=overlaps)
        for bench in (job(fuses=False), job(fuses=True)):
            assert_outcome(compared(tmp_path, bench, job(fuses=True)), "match")
            assert_outcome(compared(tmp_path, bench, job(fuses=True, factor=1.01)), ("middle.linear", "backward"))

"""Correct kernels pass, however badly conditioned the call and however free its result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.precheck.checking import blamed, call, randn, statuses
from tests.precheck.kernels import MODELS, PRECISIONS, Wrong, WrongKernels, job, run_job
from tests.suite.kernels import OtherKernels

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def assert_healthy(result, share=0.95):
    assert [finding.message for finding in result.findings if finding.severity == "error"] == []
    assert result.checked >= share * result.signatures > 0, result.findings


def cases(quick):
    every = [(m, p, other) for m in MODELS for p in PRECISIONS for other in (False, True)]
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.acceptance) for case in every]


@pytest.mark.parametrize(
    ("model", "precision", "other_rounding"),
    cases({("gpt2", "float16", True), ("t5", "autocast", True), ("resnet", "bfloat16", False)}),
)
def test_healthy_models_pass_on_their_own_inputs(check, model, precision, other_rounding):
    result = check(run_job, job(model, precision, other_rounding=other_rounding, dropout=0.1, clip=True))
    assert_healthy(result)
    assert sum(verdict.has_backward for _, verdict in result.checks) >= 15


@pytest.mark.parametrize(
    ("model", "precision", "other_rounding"),
    [case for case in cases({("llama", "bfloat16", False), ("vit", "float32", False)}) if not case.values[2]],
)
def test_healthy_models_pass_on_generated_inputs(check, model, precision, other_rounding):
    result = check(run_job, job(model, precision), online=False)
    assert_healthy(result)
    assert not any(case.is_stored for case, _ in result.checks)


def write_through_views(x, y):
    z = x * 1
    z[:, :4] += y[:, :4]
    z[2] = y[3] * 2
    z.t()[5].mul_(y[:, 0])
    view = z[1:]
    z.relu_()
    return z, view * 3, x.detach() - x, x * x


def fill_empty(x, y):
    z = torch.empty_like(x)
    z[:8].copy_(x[:8])
    z[8:] = y[8:]
    return z.exp(), torch.add(x.detach(), y.detach(), out=torch.empty_like(x))


def zoo(x, y, index):
    """`x` and `y` are 16 by 48, and `index` holds 16 numbers below 16."""
    image, hidden = x.view(2, 6, 8, 8), torch.ones(16, 48).triu(40).bool()
    masked = x.masked_fill(hidden, torch.finfo(x.dtype).min)
    heads = (x * 6).view(1, 4, 16, 12)
    return (
        *(f(x * 4) for f in (F.gelu, F.silu, torch.tanh, torch.sigmoid, F.softplus, F.mish, F.elu, F.logsigmoid)),
        *(f(x * 20) for f in (torch.tanh, torch.sigmoid, torch.cos, torch.floor, torch.round, F.hardswish)),
        *(f(x.abs() + 1e-3) for f in (torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.log1p)),
        x / y, 2 / x, 1 - x, x**3, 2**x, x % 0.3, x.detach() // 0.1, (x > 0.1) * y, (x * 100).long(),
        x.clamp(-0.1, 0.7),
        (x + 300).var(-1), (x - x.mean()).sum(), x.cumsum(-1), (x / 8 + 1).prod(-1), x.norm(dim=0), x.logsumexp(0),
        F.layer_norm(x + 100, (48,), y[0], y[1]), F.group_norm(image, 2), F.normalize(x), F.rms_norm(x / 100, (48,)),
        (x * 30).softmax(-1), masked.softmax(-1), (x * 30).log_softmax(-1),
        x.masked_fill(hidden, -torch.inf).softmax(1),
        F.cross_entropy(x * 30, x.argmax(-1)), F.cross_entropy(x, index, label_smoothing=0.1), F.mse_loss(x, y),
        F.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach()),
        F.kl_div(x.log_softmax(1), y.softmax(1), reduction="sum"),
        x @ y.T, (x - x.mean(0)).T @ torch.ones_like(y), torch.einsum("ik,jk->ij", x, y), torch.outer(x[0], y[0]),
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        F.conv_transpose2d(image, y[:6, :36].reshape(6, 4, 3, 3)),
        F.interpolate(image, scale_factor=1.5, mode="bilinear"),
        F.avg_pool2d(image, 2), F.max_pool2d(image.relu(), 3, 2, 1), F.pad(image, (1, 2, 0, 1), "reflect"),
        *x.round().topk(5), *x.round().sort(), *x.round().max(1), x.round().amax(0), *x.topk(3, sorted=False),
        x[index], x[x > 0], x.gather(0, index[:, None]), x.index_add(0, index, y),
        x.scatter(1, index[:, None], y[:, :1]),
        torch.where(x > 0, x, y), torch.maximum(x, y), torch.cat([x, y, x]), *x.split([8, 40], 1), x.roll(1, 0),
        F.one_hot(index, 16), F.embedding(index, x), x.to("cpu", torch.float64), x.type_as(index), index / 3,
        torch.arange(0, 3000, dtype=x.dtype), *torch._foreach_pow(2.0, [x, y]), *torch._foreach_mul([x, y], [2, 3]),
        F.dropout(x.relu(), 0.3), *write_through_views(x, y), *fill_empty(x, y),
    )  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dtype", "how"),
    [
        pytest.param(dtype, how, marks=() if (dtype, how) == ("bfloat16", "other") else pytest.mark.acceptance)
        for dtype in DTYPES
        for how in ("online", "other", "generated")
    ],
)
def test_hard_calls_pass(check, dtype, how):
    x, y = (randn(16, 48, dtype=DTYPES[dtype], seed=seed) for seed in (0, 1))
    around = functools.partial(OtherKernels, None, rounds_differently=how == "other")
    run = functools.partial(call, zoo, x, y, torch.arange(16) * 5 % 7, around=around)
    assert_healthy(check(run, online=how != "generated"), share=0.9)


def device_with(kernel, corrupt, output=0, phase="forward"):
    return functools.partial(WrongKernels, Wrong(None, kernel, corrupt, "", phase, output))


def last_of_equals(result, args):
    return args[0].shape[-1] - 1 - args[0].flip(-1).argmax(-1)


@pytest.mark.parametrize(("corrupt", "status"), [(last_of_equals, "pass"), (lambda result, _: result // 2, "error")])
def test_either_of_two_equal_elements_may_be_chosen(check, corrupt, status):
    around = device_with("max", corrupt, output=1)
    result = check(functools.partial(call, lambda x: x.max(-1), randn(32, 40).round(), around=around))
    assert statuses(result) == {"max": status}
    assert result.checks[0][1].has_backward


def test_any_write_to_a_repeated_index_may_win(check):
    def first_wins(result, args):
        return args[0].index_copy(0, args[2].flip(0), args[3].flip(0))

    def run(index, corrupt):
        around = device_with("index_copy", corrupt)
        call(lambda x, index, y: x.index_copy(0, index, y), randn(8, 9), index, randn(4, 9), around=around)

    assert statuses(check(run, torch.tensor([1, 1, 3, 3]), first_wins)) == {"index_copy": "skipped"}
    assert statuses(check(run, torch.tensor([0, 1, 3, 5]), lambda result, _: result + 1)) == {"index_copy": "error"}


@pytest.mark.parametrize(("precision", "status"), [("medium", "pass"), ("highest", "error")])
def test_a_product_may_be_as_coarse_as_the_job_allows(check, precision, status):
    around = device_with("mm", lambda _, args: args[0].bfloat16().double() @ args[1].bfloat16().double())
    torch.set_float32_matmul_precision(precision)
    try:
        result = check(functools.partial(call, torch.mm, randn(32, 64), randn(64, 48), around=around))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert statuses(result) == {"mm": status}


def test_a_long_sum_may_be_taken_in_order_but_not_in_a_narrower_dtype(check):
    def in_order(dtype):
        around = device_with(
            "sum", lambda _, args: torch.as_tensor(args[0].detach().numpy().astype(dtype).cumsum()[-1])
        )
        return statuses(check(functools.partial(call, torch.sum, randn(50_000).abs(), around=around)))

    assert (in_order("float32"), in_order("float16")) == ({"sum": "pass"}, {"sum": "error"})


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_are_checked_through_recomputation(check, reentrant):
    around = device_with("silu_backward", lambda result, _: result * 1.01, phase="backward")
    function = functools.partial(checkpoint, lambda x: F.silu(x * 2).tanh(), use_reentrant=reentrant)
    result = check(functools.partial(call, function, randn(8, 32), around=around))
    assert blamed(result) == {("torch.nn.functional.silu", "backward")}


def test_losses_do_not_change(check):
    training = job("gpt2", "float16", dropout=0.1, clip=True, steps=2)
    check(run_job, training)
    assert check.returned == run_job(training)

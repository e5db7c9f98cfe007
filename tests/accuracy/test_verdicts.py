"""Cases in which a careless comparison gives the wrong verdict."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainprobe
from tests.runs import Lambda, codes, data, fit, mlp, place
from tests.suite.kernels import Kernel, OtherKernels


@pytest.fixture
def compare(record):
    """Compares two functions, each as the middle of a small model."""
    return lambda *functions, **options: trainprobe.compare(
        *(record(fit, mlp(Lambda(function)), **options) for function in functions)
    )


def _causal(scores):
    return torch.ones_like(scores, dtype=torch.bool).triu(1)


def _logging(seconds):
    return lambda x: (torch.tensor(seconds).item(), x.tanh())[1]


EQUIVALENT = {
    "scale-before-or-after": (
        lambda x: ((x * 0.125) @ x.t()).softmax(-1) @ x,
        lambda x: ((x @ x.t()) * 0.125).softmax(-1) @ x,
    ),
    "another-mask-value": (
        lambda x: (x @ x.t()).masked_fill(_causal(x @ x.t()), -1e4).softmax(-1) @ x,
        lambda x: (x @ x.t()).masked_fill(_causal(x @ x.t()), -torch.inf).softmax(-1) @ x,
    ),
    "boolean-or-additive-mask": (
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], torch.ones(12, 12).tril().bool())[0],
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], torch.full((12, 12), -1e9).triu(1))[0],
    ),
    "fused-or-spelled-out": (F.silu, lambda x: x * torch.sigmoid(x)),
    "norm-spelled-out": (
        lambda x: F.layer_norm(x, (32,)),
        lambda x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt(),
    ),
    "operands-swapped": (lambda x: x.tanh() * x + x, lambda x: x + x * x.tanh()),
    "factors-reordered": (
        lambda x: x * 0.9 * x.tanh() * 1.1,
        lambda x: x * 1.1 * x.tanh() * 0.9,
    ),
    "in-place": (lambda x: F.relu(x + 1), lambda x: F.relu(x.add_(1), inplace=True)),
    "higher-precision": (lambda x: x.softmax(-1), lambda x: x.double().softmax(-1).float()),
    "a-clock-that-is-only-logged": (_logging(0.1), _logging(0.9)),
    "a-clock-that-is-close": (_logging(0.9), _logging(0.901)),
    "a-clock-that-rounds-alike": (_logging(1.7e9), _logging(1.7e9 + 1)),
    "unstable-order-that-is-undone": (
        lambda x: (lambda order: x[order].tanh()[order.argsort()])(torch.arange(12)),
        lambda x: (lambda order: x[order].tanh()[order.argsort()])(torch.arange(12).flip(0)),
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_code_matches(name, compare):
    for functions in (EQUIVALENT[name], EQUIVALENT[name][::-1]):
        comparison = compare(*functions)
        assert comparison.verdict == "match", comparison.findings


DIFFERENT = {
    "a-constant-that-is-close": (
        lambda x: x * torch.tensor(0.9),
        lambda x: x * torch.tensor(0.901),
        ("forward", "torch.tensor"),
    ),
    "transposed-mask": (
        lambda x: (x @ x.t() + torch.full((12, 12), -torch.inf).triu(1)).softmax(-1) @ x,
        lambda x: (x @ x.t() + torch.full((12, 12), -torch.inf).triu(1).t()).softmax(-1) @ x,
        ("forward", "torch.Tensor.t"),
    ),
    "added-dropout": (torch.tanh, lambda x: F.dropout(x.tanh(), 0.1), ("forward", "torch.nn.functional.dropout")),
    "wrong-axis": (lambda x: x.softmax(-1), lambda x: x.softmax(0), ("forward", "torch.Tensor.softmax")),
    "skipped-call": (lambda x: x.tanh() * 0.9, lambda x: x.tanh(), ("forward", "torch.Tensor.mul")),
    "wrong-residual": (lambda x: x.tanh() + x, lambda x: (lambda y: y + y)(x.tanh()), ("forward", "torch.Tensor.add")),
    "detached-branch": (lambda x: x.tanh() + x, lambda x: x.tanh().detach() + x, ("backward", "torch.Tensor.detach")),
    "detached-altogether": (lambda x: x.tanh(), lambda x: x.tanh().detach(), ("backward", "torch.Tensor.detach")),
    "constant-below-the-noise": (lambda x: x + 1e-9, lambda x: x + 1e-12, ("forward", "torch.Tensor.add")),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_different_code_diverges(name, compare):
    *functions, expected = DIFFERENT[name]
    comparison = compare(*functions)
    assert place(comparison, "phase", "op", "module", "step") == (*expected, "1", 0)


def test_other_dropout_masks_are_named_and_are_no_fault(record):
    def job(seed):
        model = mlp(nn.Dropout(0.1))
        return fit(model, loss_of=lambda model, batch: (torch.manual_seed(seed), model(batch).square().mean())[1])

    for level in ("api", "module"):
        comparison = trainprobe.compare(record(job, 1, level=level), record(job, 2, level=level))
        assert (comparison.verdict, comparison.origin, codes(comparison)) == (
            "inconclusive",
            None,
            ["random-draw-differs"],
        )
        assert comparison.findings[0].module == "1" and "--no-dropout" in comparison.findings[0].advice
    assert trainprobe.compare(record(job, 1, dropout=False), record(job, 2, dropout=False)).verdict == "match"


def test_a_device_that_draws_other_masks_from_the_same_seed(record):
    def job(kernel):
        model = mlp(nn.Dropout(0.1))
        with OtherKernels(model, kernel):
            fit(model)

    other = Kernel("bernoulli_", "1", lambda mask, args: mask.copy_(mask.flip(0)))
    comparison = trainprobe.compare(record(job, None), record(job, other))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["random-draw-differs"])
    assert "from the same state" in comparison.findings[0].message


def _routed(nudge):
    def route(x):
        scores = torch.stack([x[:, 0], x[:, 0] * nudge], dim=1)
        return x * (1 + scores.argmax(1, keepdim=True))

    return route


def test_a_near_tie_is_neither_a_match_nor_a_fault(record):
    def job(kernel):
        model = mlp(Lambda(_routed(1.0)))
        with OtherKernels(model, kernel, rounds_differently=False):
            fit(model)

    last_place = Kernel("mul", "1", lambda result, args: result.nextafter(result + 1))
    comparison = trainprobe.compare(record(job, None), record(job, last_place))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["near-tie"])


def test_one_element_that_crosses_relus_kink_is_no_fault(record):
    def job(value):
        def nudge(result, args):
            result[2, 2] = value
            return result

        model = mlp(nn.ReLU())
        with OtherKernels(model, Kernel("addmm", "0", nudge)):
            fit(model)

    assert trainprobe.compare(record(job, 1e-9), record(job, -1e-9)).verdict == "match"


def test_a_wrong_argmax_is_a_fault(record):
    def job(kernel):
        model = mlp(Lambda(_routed(2.0)))
        with OtherKernels(model, kernel, rounds_differently=False):
            fit(model)

    comparison = trainprobe.compare(
        record(job, None), record(job, Kernel("argmax", "1", lambda found, args: 1 - found))
    )
    assert place(comparison, "op") == ("torch.Tensor.argmax",)


def test_an_independent_later_origin_is_listed_after_the_first(record):
    def model(approximate, slope):
        return mlp(nn.GELU(approximate), nn.LayerNorm(32), nn.LeakyReLU(slope))

    comparison = trainprobe.compare(record(fit, model("none", 0.1)), record(fit, model("tanh", 0.2)))
    assert [finding.module for finding in comparison.findings] == ["1", "3"]


def test_a_number_taken_from_a_tensor_brings_its_error_along(record):
    def job(other):
        model = mlp(Lambda(lambda x: x / x.abs().max().item()))
        with torch.autocast("cpu", enabled=other, cache_enabled=False):
            fit(model)

    assert trainprobe.compare(record(job, False), record(job, True)).verdict == "match"


def test_other_labels_are_an_input(record):
    def job(shift):
        return fit(mlp(), loss_of=lambda model, batch: F.cross_entropy(model(batch), (torch.arange(12) + shift) % 8))

    assert place(trainprobe.compare(record(job, 0), record(job, 1)), "phase", "step") == ("input", 0)


@pytest.mark.parametrize("level", ["api", "module"])
@pytest.mark.parametrize("name", ["Muon", "Adafactor", "RMSprop"])
def test_other_optimizers_match_under_other_rounding(name, level, record):
    def job(rounds_differently):
        model = mlp()
        with OtherKernels(model, rounds_differently=rounds_differently):
            fit(model, optimizer=getattr(torch.optim, name)([model[0].weight, model[2].weight], lr=0.02))

    assert codes(trainprobe.compare(record(job, False, level=level), record(job, True, level=level))) == []


def test_a_parameter_left_out_of_the_optimizer(record):
    def job(count):
        model = mlp()
        return fit(model, optimizer=torch.optim.Adam(list(model.parameters())[:count]))

    comparison = trainprobe.compare(record(job, 4), record(job, 3))
    assert place(comparison, "phase", "module", "step") == ("optimizer", "2", 0)


def test_a_weight_corrupted_between_steps(record):
    def job(corrupt):
        def loss_of(model, batch):
            if corrupt and torch.equal(batch, data(2)):
                model[2].weight.detach().numpy()[1, 1] = 30
            return model(batch).square().mean()

        return fit(mlp(), loss_of=loss_of)

    assert place(trainprobe.compare(record(job, False), record(job, True)), "phase", "step", "module") == (
        "weight",
        2,
        "2",
    )


def test_runs_that_parted_before_the_recorded_steps_are_no_match(record):
    def job(rate):
        model = mlp()
        fit(model, 4, optimizer=torch.optim.SGD(model.parameters(), rate))
        return fit(model, 2)

    comparison = trainprobe.compare(record(job, 0.1, steps="4-5"), record(job, 0.2, steps="4-5"))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["parted-earlier"])


def test_a_renamed_model_is_still_paired(record):
    wrapped = nn.Sequential(mlp())
    comparison = trainprobe.compare(record(fit, mlp()), record(fit, wrapped))
    assert codes(comparison) == []
    assert comparison.compared["target"]["not_compared"] == 0


def test_another_model_never_matches(record):
    torch.manual_seed(0)
    other = nn.Sequential(nn.Unflatten(1, (4, 4)), nn.Conv1d(4, 2, 1), nn.Flatten())
    assert trainprobe.compare(record(fit, mlp()), record(fit, other)).verdict != "match"


def test_a_higher_tolerance_lets_a_small_error_pass(record):
    def job(kernel):
        model = mlp()
        with OtherKernels(model, kernel):
            fit(model)

    runs = record(job, None), record(job, Kernel("gelu", "1", lambda result, args: result * 1.00002))
    assert [trainprobe.compare(*runs, tolerance=size).verdict for size in (1e-5, 1e-4)] == ["diverged", "match"]

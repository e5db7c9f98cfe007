"""Operators that the two frameworks spell differently: a right port matches, and a wrong one is told what differs."""

import pytest
import torch
import torch.nn.functional as F
from mindspore import nn, ops
from torch import nn as original

import trainprobe
from tests.mindspore.operator_ports import fit_original, fit_port
from tests.precheck.checking import checking
from tests.runs import calls, codes

IMAGES, SEQUENCES = (2, 3, 8, 8), (6, 6, 8)


def calling(function, *args, **kwargs):
    return lambda: lambda x: function(x, *args, **kwargs)


def padding(mode, *sides):
    return lambda: nn.Pad(((0, 0), (0, 0), *sides), mode)


PORTS = {
    # The input, PyTorch's block, a right port, a wrong one, and what is said of that.
    "max-pool-stride": (
        IMAGES, lambda: original.MaxPool2d(2), lambda: nn.MaxPool2d(2, 2), lambda: nn.MaxPool2d(2),
        "`stride` is 1 in the target and 2",
    ),
    "max-pool-padding": (
        IMAGES, lambda: original.MaxPool2d(3, 2, 1), lambda: nn.MaxPool2d(3, 2, "pad", 1),
        lambda: nn.MaxPool2d(3, 2, "same"), "`padding` is 0 before and 1 after in the target and 1",
    ),
    "lstm": (
        SEQUENCES, lambda: original.LSTM(8, 12, batch_first=True), lambda: nn.LSTM(8, 12, batch_first=True),
        lambda: nn.LSTM(8, 12), "`batch_first` is False in the target and True",
    ),
    "max-pool-1d": (
        SEQUENCES, lambda: original.MaxPool1d(2), lambda: nn.MaxPool1d(2, 2), lambda: nn.MaxPool1d(2), "`stride` is 1",
    ),
    "average-pool-padding": (
        IMAGES, lambda: original.AvgPool2d(3, 1, 1), lambda: nn.AvgPool2d(3, 1, "pad", 1),
        lambda: nn.AvgPool2d(3, 1, "same"), "`count_include_pad` is False in the target and True",
    ),
    "average-pool-function": (
        IMAGES, calling(F.avg_pool2d, 2), calling(ops.avg_pool2d, 2, 2), calling(ops.avg_pool2d, 2), "`stride` is 1",
    ),
    "padding-sides": (
        IMAGES, lambda: original.ZeroPad2d((0, 1, 1, 0)), padding("CONSTANT", (1, 0), (0, 1)),
        padding("CONSTANT", (0, 1), (1, 0)), "`pad` is [1, 0, 0, 1] in the target and [0, 1, 1, 0]",
    ),
    "padding-mode": (
        IMAGES, lambda: original.ReflectionPad2d(1), padding("REFLECT", (1, 1), (1, 1)),
        padding("SYMMETRIC", (1, 1), (1, 1)), "`mode` is symmetric in the target and reflect",
    ),
    "rnn": (
        SEQUENCES, lambda: original.RNN(8, 12), lambda: nn.RNN(8, 12), lambda: nn.RNN(8, 12, nonlinearity="relu"),
        "`mode` is RNN_RELU in the target and RNN_TANH",
    ),
    "transposed-convolution": (
        IMAGES, lambda: original.ConvTranspose2d(3, 4, 4, 2, 1, bias=False),
        lambda: nn.Conv2dTranspose(3, 4, 4, 2, "same"), lambda: nn.Conv2dTranspose(3, 4, 4, 2, "valid"),
        "`padding` is 0 in the target and 1",
    ),
    "interpolation": (
        IMAGES, calling(F.interpolate, (12, 12), mode="bilinear"), calling(ops.interpolate, (12, 12), mode="bilinear"),
        calling(ops.interpolate, (12, 12), mode="bilinear", align_corners=True), "`align_corners` is True",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PORTS)
@pytest.mark.sampled(2)
def test_a_right_port_matches_and_a_wrong_argument_is_named(name, record):
    shape, block, right, wrong, words = PORTS[name]
    bench, port = record(fit_original, block, shape), record(fit_port, right, shape)
    for comparison in (trainprobe.compare(bench, port), trainprobe.compare(port, bench)):
        assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings
    first = trainprobe.compare(bench, record(fit_port, wrong, shape, 1)).findings[0]
    assert first.code in ("argument-differs", "setting-differs") and words in first.message, first


SPLITS = {
    "by sizes": (lambda x: x.split([3, 5], -1), lambda x: ops.split(x, [3, 5], -1)),
    "at indices": (lambda x: x.split([1, 4, 3], -1), lambda x: ops.tensor_split(x, [1, 5], -1)),
    "unequal chunks": (lambda x: x.chunk(3, -1), lambda x: ops.chunk(x, 3, -1)),
    "with a remainder": (lambda x: x.split(4, 1), lambda x: ops.split(x, 4, 1)),
    "unbound": (lambda x: x.unbind(0), lambda x: ops.unbind(x, 0)),
}


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("used", [slice(None), slice(1, None)], ids=["all", "some"])
@pytest.mark.sampled(5)
def test_a_split_whose_parts_have_their_own_nodes_has_one_gradient(name, used, record):
    def block(split):
        return lambda: lambda x: sum((part * (n + 2)).tanh().square().mean() for n, part in enumerate(split(x)[used]))

    bench, port = (
        record(fit, block(split), SEQUENCES) for fit, split in zip((fit_original, fit_port), SPLITS[name], strict=True)
    )
    for comparison in (trainprobe.compare(bench, port), trainprobe.compare(port, bench)):
        assert comparison.verdict == "match", comparison.findings


@pytest.mark.acceptance
def test_the_pre_check_judges_an_lstm_and_not_its_workspace(tmp_path):
    with checking(tmp_path, framework="mindspore") as check:
        result = check(fit_port, lambda: nn.LSTM(8, 12, 2, bidirectional=True), SEQUENCES, only=["mindspore.ops.LSTM"])
    assert result.findings == [] and result.to_json()["checked"]
    assert {len(call["outputs"]) for call in calls(check.run, op="mindspore.ops.LSTM", phase="forward")} == {3}


class Experts(torch.nn.Module):
    """Each is given only its own tokens."""

    def __init__(self, is_dense=False):
        super().__init__()
        self.gate, self.is_dense = original.Linear(8, 4), is_dense
        parts = ((original.Linear(8, 12), original.ReLU(), original.Linear(12, 8)) for _ in range(4))
        self.experts = original.ModuleList(original.Sequential(*layers) for layers in parts)

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(-1).topk(2)
        shares, result = shares / shares.sum(-1, keepdim=True), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if self.is_dense:
                result = result + expert(x) * (shares * (chosen == number)).sum(-1, keepdim=True)
            else:
                rows, places = torch.where(chosen == number)
                result = result.index_add(0, rows, expert(x[rows]) * shares[rows, places, None])
        return result


class DenseExperts(nn.Cell):
    def __init__(self, mistake):
        super().__init__()
        self.gate, self.mistake = nn.Dense(8, 4), mistake
        kinds = [nn.ReLU, nn.ReLU, nn.SiLU if mistake == "activation" else nn.ReLU, nn.ReLU]
        self.experts = nn.CellList([nn.SequentialCell(nn.Dense(8, 12), kind(), nn.Dense(12, 8)) for kind in kinds])

    def construct(self, x):
        shares, chosen = ops.topk(ops.softmax(self.gate(x), -1), 2)
        total = shares.sum(-1, keepdims=True)
        if self.mistake != "not normalised":
            shares = shares / (ops.stop_gradient(total) if self.mistake == "detached" else total)
        weights = [(shares * (chosen == number).float()).sum(-1, keepdims=True) for number in range(4)]
        return sum(expert(x) * weight for expert, weight in zip(self.experts, weights, strict=True))


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (None, None),
        ("not normalised", ("forward", "block")),
        ("detached", ("backward", "block")),
        ("activation", ("forward", "block.experts.2.1")),
    ],
)
def test_dense_experts_are_judged_against_sparse_ones(mistake, expected, record):
    runs = record(fit_original, Experts, (24, 8)), record(fit_port, lambda: DenseExperts(mistake), (24, 8))
    comparison = trainprobe.compare(*runs)
    assert comparison.verdict == ("diverged" if mistake else "match"), comparison.findings
    assert expected is None or (comparison.origin["phase"], comparison.origin["module"]) == expected, (
        comparison.findings
    )


def test_dense_and_sparse_experts_match_in_one_framework(record):
    sparse, dense = (record(fit_original, lambda d=is_dense: Experts(d), (24, 8)) for is_dense in (False, True))
    for comparison in (trainprobe.compare(sparse, dense), trainprobe.compare(dense, sparse)):
        assert comparison.verdict == "match", comparison.findings
